// The two products for a handful of rows, too few to fill the lanes. Vectors run along the head size instead, and keys
// and values are widened in registers, from wherever they lie.
#ifndef EXA_CPU_KERNEL_STRIP_H
#define EXA_CPU_KERNEL_STRIP_H

#include "cpu/kernel/rows.h"

enum { STRIP_KEYS = 16, STRIP_REGISTER_ROWS = 4, STRIP_REGISTER_VECTORS = 4 };

_Static_assert(STRIP_KEYS % LANES == 0 && BLOCK_KEYS % STRIP_KEYS == 0, "a patch of scores never leaves its tile");

// Rows to prefetch, in the order of memory. Each register tile takes a few.
typedef struct {
    const char *const *next, *const *end;
    int32_t bytes, per_register_tile;
} Queue;

// A few keys or values of one head, with dense columns.
typedef struct {
    const char *const *keys; // STRIP_KEYS of them: those past `count` repeat an earlier one
    int64_t offset;          // from each of those to this head
    int32_t type, count;     // the type has 16 or 32 bits
    int32_t columns;         // whole vectors
    float *rows;             // the queries or the sums, `columns` apart
    int32_t row_count;
    float *tile; // [key][row]
    Queue *queue;
} Strip;

INLINE void fetch_rows(Queue *queue, int32_t count) {
    const char *const *next = queue->next;
    for (; count > 0 && next < queue->end; count--, next++) {
        const char *end = *next + queue->bytes;
        for (const char *line = *next - (uintptr_t)*next % CACHE_LINE; line < end; line += CACHE_LINE)
            __builtin_prefetch(line, 0, 2);
    }
    queue->next = next;
}

// Lane i of the result is the sum of vector i, in an order that is the same for every i.
INLINE Floats sum_each(Floats vectors[LANES]) {
    UNROLLED for (int32_t round = 1; round <= __builtin_ctz(LANES); round++) {
        const int32_t half = LANES >> round;
        UNROLLED for (int32_t i = 0; i < half; i++) {
            Floats low, high;
            interleave(vectors[i], vectors[i + half], &low, &high);
            vectors[i] = low + high;
        }
    }
    return vectors[0];
}

INLINE int32_t keys_per_patch(int32_t rows) { return LANES / (rows == 3 ? STRIP_REGISTER_ROWS : rows); }

// A register tile has up to LANES scores. `type` and `rows` are constants wherever this is inlined.
INLINE void dot_patches(const Strip *s, int32_t type, int64_t row, int32_t rows) {
    const int32_t keys = keys_per_patch(rows);
    const int64_t columns = s->columns, bytes = type_bytes(type);
    for (int64_t first = 0; first < s->count; first += keys) {
        fetch_rows(s->queue, s->queue->per_register_tile);
        Floats sums[LANES];
        UNROLLED for (int32_t i = 0; i < LANES; i++) sums[i] = splat(0);
        const float *q = s->rows + row * columns;
        UNROLLED_BY_2 for (int64_t at = s->offset, end = at + columns * bytes; at < end;
                           at += LANES * bytes, q += LANES) {
            Floats queries[STRIP_REGISTER_ROWS];
            UNROLLED for (int32_t r = 0; r < rows; r++) queries[r] = in_register(load(q + r * columns));
            UNROLLED for (int32_t k = 0; k < keys; k++) {
                Floats key = load_as(type, s->keys[first + k] + at);
                UNROLLED for (int32_t r = 0; r < rows; r++) {
                    sums[k * rows + r] = multiply_add(key, queries[r], sums[k * rows + r]);
                }
            }
        }
        float scores[LANES];
        store(scores, sum_each(sums));
        UNROLLED for (int64_t k = 0; k < keys; k++) {
            memcpy(s->tile + (first + k) * PANEL_ROWS + row, scores + k * rows, (size_t)rows * sizeof(float));
        }
    }
}

INLINE void sum_register_tile(const Strip *s, int32_t type, int64_t row, int32_t rows, int64_t column,
                              int32_t vectors) {
    fetch_rows(s->queue, s->queue->per_register_tile);
    const int64_t columns = s->columns, bytes = type_bytes(type), at = s->offset + column * bytes;
    float *out = s->rows + row * columns + column;
    Floats sums[STRIP_REGISTER_ROWS][STRIP_REGISTER_VECTORS];
    UNROLLED for (int32_t r = 0; r < rows; r++) {
        UNROLLED for (int64_t v = 0; v < vectors; v++) sums[r][v] = load(out + r * columns + v * LANES);
    }
    const float *weights = s->tile + row;
    UNROLLED_BY_2 for (int32_t key = 0; key < s->count; key++, weights += PANEL_ROWS) {
        Floats values[STRIP_REGISTER_VECTORS];
        UNROLLED for (int64_t v = 0; v < vectors; v++) values[v] = load_as(type, s->keys[key] + at + v * LANES * bytes);
        UNROLLED for (int32_t r = 0; r < rows; r++) {
            Floats weight = splat(weights[r]);
            UNROLLED for (int32_t v = 0; v < vectors; v++) sums[r][v] = multiply_add(weight, values[v], sums[r][v]);
        }
    }
    UNROLLED for (int32_t r = 0; r < rows; r++) {
        UNROLLED for (int64_t v = 0; v < vectors; v++) store(out + r * columns + v * LANES, sums[r][v]);
    }
}

INLINE int32_t sum_register_vectors(int32_t rows) {
    return rows >= 3 ? (int32_t)REGISTER_VECTORS : STRIP_REGISTER_VECTORS;
}

INLINE void sum_patches(const Strip *s, int32_t type, int64_t row, int32_t rows) {
    const int32_t vectors = sum_register_vectors(rows);
    int32_t column = 0;
    for (; column + vectors * LANES <= s->columns; column += vectors * LANES)
        sum_register_tile(s, type, row, rows, column, vectors);
    for (; column < s->columns; column += LANES) sum_register_tile(s, type, row, rows, column, 1);
}

typedef enum {
    DOT_KEYS,  // tile[key][row] = the key's dot product with the row
    SUM_VALUES // row += tile[key][row] times the key's values
} StripProduct;

INLINE void multiply_rows(const Strip *s, StripProduct product, int32_t type, int32_t row, int32_t rows) {
    if (product == DOT_KEYS) dot_patches(s, type, row, rows);
    else sum_patches(s, type, row, rows);
}

INLINE void multiply_strip_as(const Strip *s, StripProduct product, int32_t type) {
    int32_t row = 0;
    for (; row + STRIP_REGISTER_ROWS <= s->row_count; row += STRIP_REGISTER_ROWS)
        multiply_rows(s, product, type, row, STRIP_REGISTER_ROWS);
    UNROLLED for (int32_t rows = 1; rows < STRIP_REGISTER_ROWS; rows++) {
        if (s->row_count - row == rows) multiply_rows(s, product, type, row, rows);
    }
}

// The strip and its queue are copied, so that no store can be thought to change them.
static __attribute__((noinline)) void multiply_narrow(const Strip *strip, StripProduct product) {
    Strip s = *strip;
    Queue queue = *s.queue;
    s.queue = &queue;
    if (s.type == EXA_FLOAT32) multiply_strip_as(&s, product, EXA_FLOAT32);
    else if (PAIRED || s.type == EXA_BFLOAT16) multiply_strip_as(&s, product, EXA_BFLOAT16);
    else multiply_strip_as(&s, product, EXA_FLOAT16);
    strip->queue->next = queue.next;
}

// The rows to fetch with each register tile, so that a strip's product fetches about as many as it reads.
static int32_t rows_per_register_tile(StripProduct product, int32_t rows, int32_t columns) {
    int32_t patches = 0;
    for (int32_t size = STRIP_REGISTER_ROWS; size > 0; rows %= size, size = rows) {
        int32_t across = (int32_t)ceil_div(columns, (int64_t)sum_register_vectors(size) * LANES);
        patches += rows / size * (product == DOT_KEYS ? STRIP_KEYS / keys_per_patch(size) : across);
    }
    return (int32_t)ceil_div(STRIP_KEYS, max32(patches, 1));
}

// Points at up to STRIP_KEYS rows of scratch.
static void list_scratch_rows(const float *rows, int32_t count, int64_t pitch, const char *list[STRIP_KEYS]) {
    for (int32_t key = 0; key < STRIP_KEYS; key++) list[key] = (const char *)(rows + min32(key, count - 1) * pitch);
}

#endif
