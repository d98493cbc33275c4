// Products of pairs on AMX. A register tile is two by two tile registers of sums, beside two for each operand.
#ifndef EXA_CPU_KERNEL_AMX_H
#define EXA_CPU_KERNEL_AMX_H

#include "cpu/kernel/product.h"

enum { SIDE = 16, REGISTER_SIDE = 2 * SIDE, REGISTERS = 8 };

_Static_assert(SIDE - LANES == 0 && SIDE - DEPTH_STEP == 0, "a register is a square of whole vectors");

// GCC's intrinsics do not tell the compiler that these read memory.
#define LOAD_TILE(t, from, pitch) __asm__ volatile("tileloadd (%0,%1,4), %%tmm" #t ::"r"(from), "r"(pitch) : "memory")
#define STORE_TILE(t, to, pitch) __asm__ volatile("tilestored %%tmm" #t ", (%0,%1,4)" ::"r"(to), "r"(pitch) : "memory")
#define ZERO_TILE(t) __asm__ volatile("tilezero %tmm" #t)
#define MULTIPLY_TILES(c, a, b) __asm__ volatile("tdpbf16ps %tmm" #b ", %tmm" #a ", %tmm" #c)

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TileShapes;

static void shape_tiles(const void *shapes) { __asm__ volatile("ldtilecfg (%0)" ::"r"(shapes) : "memory"); }

// The thread may be borrowed from a host that has shapes of its own. Putting back none releases the unit.
static void open_products(Backlog *backlog) {
    *backlog = (Backlog){0};
    __asm__ volatile("sttilecfg (%0)" ::"r"(backlog->callers_state) : "memory");
    TileShapes shapes = {.palette = 1};
    for (int32_t i = 0; i < REGISTERS; i++) shapes.row_bytes[i] = sizeof(Floats), shapes.rows[i] = SIDE;
    shape_tiles(&shapes);
}

static void close_products(Backlog *backlog) { shape_tiles(backlog->callers_state); }

// C passes through the cache once, and not a second time to be rescaled. `sums` is a register tile.
static void rescale_and_add(const Product *p, int64_t row, int64_t column, const float *sums) {
    const int64_t pitch = p->c_pitch, rows = min64(p->rows - row, REGISTER_SIDE);
    for (int64_t at = 0; at < REGISTER_SIDE && column + at < p->columns; at += LANES) {
        const Floats factor = load(p->per_column + column + at);
        float *c = p->c + row * pitch + column + at;
        UNROLLED_BY_4 for (int64_t r = 0; r < rows; r++, c += pitch)
            store(c, multiply_add(load(c), factor, load(sums + r * REGISTER_SIDE + at)));
    }
}

// Sums lie in registers 0 and 1 above 2 and 3, A in 4 above 5, and B in 6 and 7. A's depth must be dense.
static void multiply_register_tile(const Product *p, int64_t row, int64_t column) {
    const bool tall = row + SIDE < p->rows, wide = column + SIDE < p->columns;
    const int64_t a_pitch = p->a_row_stride, b_pitch = p->b_pitch;
    const bool rescales = p->ending == RESCALE_AND_ADD;
    _Alignas(CACHE_LINE) float sums[REGISTER_SIDE * REGISTER_SIDE];
    const int64_t c_pitch = rescales ? REGISTER_SIDE : p->c_pitch;
    const float *a = p->a + row * a_pitch, *b = p->b + column;
    float *c = rescales ? sums : p->c + row * c_pitch + column;
    if (p->ending != ADD) {
        ZERO_TILE(0);
        ZERO_TILE(1);
        ZERO_TILE(2);
        ZERO_TILE(3);
    } else {
        LOAD_TILE(0, c, c_pitch);
        if (wide) LOAD_TILE(1, c + SIDE, c_pitch);
        if (tall) LOAD_TILE(2, c + SIDE * c_pitch, c_pitch);
        if (tall && wide) LOAD_TILE(3, c + SIDE * c_pitch + SIDE, c_pitch);
    }
    for (int32_t left = p->depth; left > 0; left -= SIDE, a += SIDE, b += SIDE * b_pitch) {
        look_ahead(p->ahead, SIDE * REGISTER_SIDE * REGISTER_SIDE);
        LOAD_TILE(4, a, a_pitch);
        LOAD_TILE(6, b, b_pitch);
        MULTIPLY_TILES(0, 4, 6);
        if (wide) {
            LOAD_TILE(7, b + SIDE, b_pitch);
            MULTIPLY_TILES(1, 4, 7);
        }
        if (!tall) continue;
        LOAD_TILE(5, a + SIDE * a_pitch, a_pitch);
        MULTIPLY_TILES(2, 5, 6);
        if (wide) MULTIPLY_TILES(3, 5, 7);
    }
    STORE_TILE(0, c, c_pitch);
    if (wide) STORE_TILE(1, c + SIDE, c_pitch);
    if (tall) STORE_TILE(2, c + SIDE * c_pitch, c_pitch);
    if (tall && wide) STORE_TILE(3, c + SIDE * c_pitch + SIDE, c_pitch);
    if (rescales) rescale_and_add(p, row, column, sums);
}

// Scales the stored rows of one register tile's height, and raises the row maxima.
static void end_rows(const Product *p, int64_t row) {
    const int64_t pitch = p->c_pitch;
    const int32_t count = (int32_t)min64(p->rows - row, REGISTER_SIDE);
    float *c = p->c + row * pitch;
    if (p->scale != 1) scale_rows(c, count, p->columns, pitch, p->scale);
    for (int64_t column = 0; p->ending == STORE_ROW_MAX && column < p->columns; column += LANES)
        store(p->per_column + column, largest_of(c + column, count, pitch, load(p->per_column + column)));
}

// The vector unit stays one register tile's height behind, so that it need not wait for a store.
static void multiply(const Product *p) {
    for (int64_t row = 0; row < p->rows + REGISTER_SIDE; row += REGISTER_SIDE) {
        for (int64_t column = 0; row < p->rows && column < p->columns; column += REGISTER_SIDE)
            multiply_register_tile(p, row, column);
        if (row > 0) end_rows(p, row - REGISTER_SIDE);
    }
}

static void defer(Backlog *backlog, const Product *p) {
    if (p->rows == 0 || p->columns == 0) return;
    Product *waiting = &backlog->products[backlog->count];
    *waiting = *p;
    if (p->ending == RESCALE_AND_ADD)
        waiting->per_column = memcpy(backlog->factors[backlog->count], p->per_column, sizeof *backlog->factors);
    backlog->count++;
    backlog->patches += (int32_t)(ceil_div(p->rows, REGISTER_SIDE) * ceil_div(p->columns, REGISTER_SIDE));
}

static void run_next_register_tile(Backlog *backlog) {
    const Product *p = &backlog->products[backlog->done];
    multiply_register_tile(p, backlog->row, backlog->column);
    backlog->column += REGISTER_SIDE;
    if (backlog->column >= p->columns) backlog->column = 0, backlog->row += REGISTER_SIDE;
    if (backlog->row >= p->rows) backlog->row = 0, backlog->done++;
}

INLINE void advance(Backlog *backlog) {
    backlog->credit += backlog->patches;
    for (; backlog->credit > 0 && backlog->done < backlog->count; backlog->credit -= ADVANCES_PER_TILE)
        run_next_register_tile(backlog);
}

static void settle(Backlog *backlog) {
    while (backlog->done < backlog->count) run_next_register_tile(backlog);
    backlog->count = backlog->done = backlog->patches = backlog->credit = 0;
}

#endif
