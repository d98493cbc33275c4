// Products in vector registers: single words of A are broadcast against vectors of B, so A can be read along either
// axis.
#ifndef EXA_CPU_KERNEL_REGISTER_TILES_H
#define EXA_CPU_KERNEL_REGISTER_TILES_H

#include "cpu/kernel/operands.h"
#include "cpu/kernel/product.h"

// Hides how the address was made. GCC would otherwise work out each vector's own beforehand, and spill them.
INLINE float *next_row(float *row, int64_t pitch) {
    row += pitch;
    __asm__("" : "+r"(row));
    return row;
}

INLINE void add_register_tile(const Product *p, Floats sums[REGISTER_ROWS][REGISTER_VECTORS], float *c, int64_t column,
                              int32_t rows, int32_t vectors) {
    const int64_t pitch = p->c_pitch;
    Floats factors[REGISTER_VECTORS];
    UNROLLED for (int64_t v = 0; v < vectors; v++) {
        factors[v] = p->ending == ADD ? splat(1) : load(p->per_column + column + v * LANES);
    }
    UNROLLED for (int32_t r = 0; r < rows; r++, c = next_row(c, pitch)) {
        UNROLLED for (int64_t v = 0; v < vectors; v++) {
            store(c + v * LANES, multiply_add(load(c + v * LANES), factors[v], sums[r][v]));
        }
    }
}

INLINE void store_register_tile(const Product *p, Floats sums[REGISTER_ROWS][REGISTER_VECTORS], float *c,
                                int64_t column, int32_t rows, int32_t vectors) {
    const int64_t pitch = p->c_pitch;
    const float scale = PAIRED ? p->scale : 1;
    UNROLLED for (int32_t r = 0; r < rows; r++, c = next_row(c, pitch)) {
        UNROLLED for (int64_t v = 0; v < vectors; v++) {
            sums[r][v] *= scale;
            store(c + v * LANES, sums[r][v]);
        }
    }
    if (p->ending != STORE_ROW_MAX) return;
    float *row_max = p->per_column + column;
    UNROLLED for (int64_t v = 0; v < vectors; v++) {
        Floats peak = load(row_max + v * LANES);
        UNROLLED for (int32_t r = 0; r < rows; r++) peak = larger(sums[r][v], peak);
        store(row_max + v * LANES, peak);
    }
}

// `count` register tiles, one below the other. `rows` and `vectors` are constants wherever this is inlined.
INLINE void multiply_register_tiles(const Product *p, int64_t row, int64_t column, int32_t count, int32_t rows,
                                    int32_t vectors) {
    const int64_t across = p->a_row_stride, along = p->a_depth_stride, b_pitch = p->b_pitch;
    for (; count > 0; count--, row += rows) {
        look_ahead(p->ahead, p->depth * rows * vectors * LANES);
        const float *a = p->a + row * across, *b = p->b + column;
        Floats sums[REGISTER_ROWS][REGISTER_VECTORS];
        UNROLLED for (int32_t r = 0; r < rows; r++) {
            UNROLLED for (int32_t v = 0; v < vectors; v++) sums[r][v] = splat(0);
        }
        UNROLLED_BY_4 for (int32_t left = p->depth; left > 0; left--, a += along, b += b_pitch) {
            Floats b_row[REGISTER_VECTORS];
            UNROLLED for (int64_t v = 0; v < vectors; v++) b_row[v] = load(b + v * LANES);
            UNROLLED for (int32_t r = 0; r < rows; r++) {
                const float word = a[r * across];
                UNROLLED for (int32_t v = 0; v < vectors; v++) sums[r][v] = multiply_words(word, b_row[v], sums[r][v]);
            }
        }
        float *c = p->c + row * p->c_pitch + column;
        if (p->ending == STORE || p->ending == STORE_ROW_MAX) store_register_tile(p, sums, c, column, rows, vectors);
        else add_register_tile(p, sums, c, column, rows, vectors);
    }
}

_Static_assert(REGISTER_ROWS <= 6 && REGISTER_VECTORS <= 4, "every patch shape has a case below");

// These two turn each register tile shape into constants, and so into a loop of its own.
INLINE void multiply_strip_of(const Product *p, int64_t row, int64_t column, int32_t count, int32_t rows,
                              int32_t vectors) {
    if (rows > REGISTER_ROWS || vectors > REGISTER_VECTORS) return; // drops the shapes that this instruction set lacks
    switch (rows) {
    case 1: multiply_register_tiles(p, row, column, count, 1, vectors); break;
    case 2: multiply_register_tiles(p, row, column, count, 2, vectors); break;
    case 3: multiply_register_tiles(p, row, column, count, 3, vectors); break;
    case 4: multiply_register_tiles(p, row, column, count, 4, vectors); break;
    case 5: multiply_register_tiles(p, row, column, count, 5, vectors); break;
    default: multiply_register_tiles(p, row, column, count, REGISTER_ROWS, vectors);
    }
}

static __attribute__((noinline)) void multiply_strip(const Product *p, int64_t row, int64_t column, int32_t count,
                                                     int32_t rows, int32_t vectors) {
    switch (vectors) {
    case 1: multiply_strip_of(p, row, column, count, rows, 1); break;
    case 2: multiply_strip_of(p, row, column, count, rows, 2); break;
    case 3: multiply_strip_of(p, row, column, count, rows, 3); break;
    default: multiply_strip_of(p, row, column, count, rows, 4);
    }
}

// The size of the next piece. The last two share what is left, as a thin register tile cannot hide the multiplier's
// latency.
static int32_t next_piece(int64_t left, int32_t most) {
    if (left <= most) return (int32_t)left;
    return left < (int64_t)2 * most ? (int32_t)(left + 1) / 2 : most;
}

static void multiply(const Product *p) {
    for (int64_t column = 0; column < p->columns;) {
        int32_t vectors = next_piece(ceil_div(p->columns - column, LANES), REGISTER_VECTORS);
        for (int32_t row = 0; row < p->rows;) {
            int32_t left = p->rows - row, rows = next_piece(left, REGISTER_ROWS);
            int32_t count = max32(left / REGISTER_ROWS - 1, 1);
            multiply_strip(p, row, column, count, rows, vectors);
            row += count * rows;
        }
        column += (int64_t)vectors * LANES;
    }
}

// The softmax wants the same units, so nothing is gained by waiting.
static void defer(Backlog *backlog, const Product *p) { (void)backlog, multiply(p); }
static void open_products(Backlog *backlog) { backlog->count = 0; }
static void close_products(Backlog *backlog) { (void)backlog; }
INLINE void advance(Backlog *backlog) { (void)backlog; }
static void settle(Backlog *backlog) { (void)backlog; }

#endif
