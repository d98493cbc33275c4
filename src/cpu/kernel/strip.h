// The two products for a handful of rows, too few to fill the lanes. Vectors run along the head size instead, and keys
// and values are widened in registers, from wherever they lie.
#ifndef EXA_CPU_KERNEL_STRIP_H
#define EXA_CPU_KERNEL_STRIP_H

#include "cpu/kernel/queue.h"
#include "cpu/kernel/rows.h"

enum { STRIP_KEYS = 16, STRIP_REGISTER_ROWS = 4, STRIP_REGISTER_VECTORS = 4 };

_Static_assert(STRIP_KEYS % LANES == 0 && BLOCK_KEYS % STRIP_KEYS == 0, "a patch of scores never leaves its tile");

// A few keys or values of neighbouring heads, with dense columns.
typedef struct {
    const char *const *keys; // of the first head. STRIP_KEYS of them: those past `count` repeat an earlier one
    int64_t head_bytes;
    int32_t type, count, heads;
    int32_t columns;   // whole vectors
    float *rows;       // the queries or the sums, `columns` apart
    int32_t row_count; // for each head
    float *tile;       // [key][row]
    Queue *queue;
    // [head][block][key], for int8 or e4m3. Without them, e4m3 is read as E4M3_SHRINK times too small.
    const float *scales;
    int32_t blocks, block_shift, gap;
} Strip;

// What is constant wherever a product is inlined.
typedef struct {
    int32_t type, rows;
    bool scaled;
} Form;

// Up to STRIP_REGISTER_ROWS rows, and the head that they read.
typedef struct {
    int64_t offset;
    const float *scales;
    float *rows, *tile;
} Group;

INLINE Floats load_key(const Strip *s, Form form, Group group, int64_t key, int64_t column) {
    const int64_t block = form.scaled ? column >> s->block_shift : 0;
    const char *at = s->keys[key] + (group.offset + column * type_bytes(form.type) + block * s->gap);
    if (form.scaled) return load_as(form.type, at) * (group.scales + block * STRIP_KEYS)[key];
    return form.type == EXA_FLOAT8_E4M3 ? shrunk_e4m3(load_bytes_as_halves(at)) : load_as(form.type, at);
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

INLINE int32_t lines_read(Form form, int32_t vectors) { return vectors * LANES * type_bytes(form.type) / CACHE_LINE; }

// A register tile has up to LANES scores.
INLINE void dot_patches(const Strip *s, Form form, Group group) {
    const int32_t rows = form.rows, keys = keys_per_patch(rows), lines = lines_read(form, keys);
    const int64_t columns = s->columns;
    for (int64_t first = 0; first < s->count; first += keys) {
        const bool spreads = spread_share(s->queue, lines, columns / LANES);
        Floats sums[LANES];
        UNROLLED for (int32_t i = 0; i < LANES; i++) sums[i] = splat(0);
        for (int64_t column = 0; column < columns; column += LANES) {
            if (spreads) fetch_lines(s->queue, lines);
            Floats queries[STRIP_REGISTER_ROWS];
            UNROLLED for (int32_t r = 0; r < rows; r++) queries[r] =
                in_register(load(group.rows + r * columns + column));
            UNROLLED for (int32_t k = 0; k < keys; k++) {
                Floats key = load_key(s, form, group, first + k, column);
                UNROLLED for (int32_t r = 0; r < rows; r++) {
                    sums[k * rows + r] = multiply_add(key, queries[r], sums[k * rows + r]);
                }
            }
        }
        float scores[LANES];
        store(scores, sum_each(sums));
        UNROLLED for (int64_t k = 0; k < keys; k++) {
            memcpy(group.tile + (first + k) * PANEL_ROWS, scores + k * rows, (size_t)rows * sizeof(float));
        }
    }
}

INLINE void sum_register_tile(const Strip *s, Form form, Group group, int64_t column, int32_t vectors) {
    const int32_t rows = form.rows, lines = lines_read(form, vectors);
    const bool spreads = spread_share(s->queue, lines, s->count);
    const int64_t columns = s->columns;
    float *out = group.rows + column;
    Floats sums[STRIP_REGISTER_ROWS][STRIP_REGISTER_VECTORS];
    UNROLLED for (int32_t r = 0; r < rows; r++) {
        UNROLLED for (int64_t v = 0; v < vectors; v++) sums[r][v] = load(out + r * columns + v * LANES);
    }
    const float *weights = group.tile;
    for (int64_t key = 0; key < s->count; key++, weights += PANEL_ROWS) {
        if (spreads) fetch_lines(s->queue, lines);
        Floats values[STRIP_REGISTER_VECTORS];
        UNROLLED for (int64_t v = 0; v < vectors; v++) values[v] = load_key(s, form, group, key, column + v * LANES);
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

INLINE void sum_patches(const Strip *s, Form form, Group group) {
    const int32_t vectors = sum_register_vectors(form.rows);
    int32_t column = 0;
    for (; column + vectors * LANES <= s->columns; column += vectors * LANES)
        sum_register_tile(s, form, group, column, vectors);
    for (; column < s->columns; column += LANES) sum_register_tile(s, form, group, column, 1);
}

typedef enum {
    DOT_KEYS,  // tile[key][row] = the key's dot product with the row
    SUM_VALUES // row += tile[key][row] times the key's values
} StripProduct;

// Takes each head's whole groups, or else the rows that those leave.
INLINE void multiply_groups(const Strip *s, StripProduct product, Form form) {
    const int64_t first = form.rows == STRIP_REGISTER_ROWS ? 0 : s->row_count - form.rows;
    for (int64_t head = 0; head < s->heads; head++)
        for (int64_t row = head * s->row_count + first; row + form.rows <= (head + 1) * s->row_count;
             row += form.rows) {
            Group group = {head * s->head_bytes, form.scaled ? s->scales + head * s->blocks * STRIP_KEYS : NULL,
                           s->rows + row * s->columns, s->tile + row};
            if (product == DOT_KEYS) dot_patches(s, form, group);
            else sum_patches(s, form, group);
        }
}

// The strip and its queue are copied, so that no store can be thought to change them.
INLINE void multiply_strip_as(const Strip *strip, StripProduct product, int32_t type, bool scaled) {
    Strip s = *strip;
    Queue queue = *s.queue;
    s.queue = &queue;
    if (s.row_count >= STRIP_REGISTER_ROWS) multiply_groups(&s, product, (Form){type, STRIP_REGISTER_ROWS, scaled});
    UNROLLED for (int32_t rows = 1; rows < STRIP_REGISTER_ROWS; rows++) {
        if (s.row_count % STRIP_REGISTER_ROWS == rows) multiply_groups(&s, product, (Form){type, rows, scaled});
    }
    *strip->queue = queue;
}

// Apart, these get better registers, and compile faster.
#define STRIP_PRODUCTS(name, type, scaled)                                                                             \
    static __attribute__((noinline)) void name(const Strip *s, StripProduct product) {                                 \
        if (product == DOT_KEYS) multiply_strip_as(s, DOT_KEYS, type, scaled);                                         \
        else multiply_strip_as(s, SUM_VALUES, type, scaled);                                                           \
    }

STRIP_PRODUCTS(multiply_float32, EXA_FLOAT32, false)
STRIP_PRODUCTS(multiply_float16, EXA_FLOAT16, false)
STRIP_PRODUCTS(multiply_bfloat16, EXA_BFLOAT16, false)
STRIP_PRODUCTS(multiply_int8, EXA_INT8, false)
STRIP_PRODUCTS(multiply_scaled_int8, EXA_INT8, true)
STRIP_PRODUCTS(multiply_e4m3, EXA_FLOAT8_E4M3, false)
STRIP_PRODUCTS(multiply_scaled_e4m3, EXA_FLOAT8_E4M3, true)

static void multiply_narrow(const Strip *s, StripProduct product) {
    if (s->type == EXA_FLOAT32) multiply_float32(s, product);
    else if (PAIRED || s->type == EXA_BFLOAT16) multiply_bfloat16(s, product);
    else if (s->type == EXA_FLOAT16) multiply_float16(s, product);
    else if (s->type == EXA_INT8) (s->scales ? multiply_scaled_int8 : multiply_int8)(s, product);
    else (s->scales ? multiply_scaled_e4m3 : multiply_e4m3)(s, product);
}

// Those of one head of a whole strip.
static int32_t count_register_tiles(StripProduct product, int32_t rows, int32_t columns) {
    int32_t patches = 0;
    for (int32_t size = STRIP_REGISTER_ROWS; size > 0; rows %= size, size = rows) {
        int32_t across = (int32_t)ceil_div(columns, (int64_t)sum_register_vectors(size) * LANES);
        patches += rows / size * (product == DOT_KEYS ? STRIP_KEYS / keys_per_patch(size) : across);
    }
    return max32(patches, 1);
}

// Points at up to STRIP_KEYS rows of scratch.
static void list_scratch_rows(const float *rows, int32_t count, int64_t pitch, const char *list[STRIP_KEYS]) {
    for (int32_t key = 0; key < STRIP_KEYS; key++) list[key] = (const char *)(rows + min32(key, count - 1) * pitch);
}

#endif
