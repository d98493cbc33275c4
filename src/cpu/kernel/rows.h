// Moving rows between the caller's tensors and scratch. Every type and stride ends here: the rest sees dense floats.
#ifndef EXA_CPU_KERNEL_ROWS_H
#define EXA_CPU_KERNEL_ROWS_H

#include "cpu/kernel/vector.h"
#include "cpu/matrix.h"

enum { E4M3_SHRINK = 1 << 8 };

// With its exponent and fraction moved into place, an e4m3 is a float16 that is E4M3_SHRINK times too small. The
// exponent's top bit starts as a copy of the sign. Only the NaN carries into it, and with that bit it is a NaN again.
INLINE Floats shrunk_e4m3(Halves bytes) {
    Halves bits = bytes << 7;
    return from_float16(bits ^ ((bits + 0x80) & 0x4000));
}

INLINE Floats load_as(int32_t type, const char *from) {
    if (type == EXA_FLOAT32) return load(from);
    if (type == EXA_BFLOAT16) return load_bfloat16(from);
    if (type == EXA_INT8) return __builtin_convertvector(load_bytes_as_ints(from), Floats);
    if (type == EXA_FLOAT8_E4M3) return shrunk_e4m3(load_bytes_as_halves(from)) * (float)E4M3_SHRINK;
    if (type == EXA_FLOAT8_E5M2) return from_float16(load_bytes_as_halves(from) << 8);
    Halves halves;
    memcpy(&halves, from, sizeof halves);
    return from_float16(halves);
}

INLINE Halves to_bfloat16(Floats a) {
    Words bits = (Words)a, nearest_even = bits + 0x7FFF + (bits >> 16 & 1);
    return __builtin_convertvector((Words)choose(is_nan(a), splat(NAN), (Floats)nearest_even) >> 16, Halves);
}

INLINE void store_as(int32_t type, char *to, Floats a) {
    if (type == EXA_FLOAT32) {
        store(to, a);
        return;
    }
    Halves halves = type == EXA_FLOAT16 ? to_float16(a) : to_bfloat16(a);
    memcpy(to, &halves, sizeof halves);
}

INLINE void copy_elements(int32_t type, int32_t count, char *to, int64_t to_stride, const char *from,
                          int64_t from_stride) {
    for (int32_t i = 0; i < count; i++)
        if (type == EXA_FLOAT32) memcpy(to + i * to_stride, from + i * from_stride, 4);
        else if (is_eight_bit(type)) to[i * to_stride] = from[i * from_stride];
        else memcpy(to + i * to_stride, from + i * from_stride, 2);
}

// Up to LANES elements at any stride. The other lanes are zero.
static __attribute__((noinline)) Floats gather(int32_t type, const char *from, int64_t stride, int32_t count) {
    char dense[sizeof(Floats)] = {0};
    copy_elements(type, count, dense, type_bytes(type), from, stride);
    return load_as(type, dense);
}

static void scatter(int32_t type, char *to, int64_t stride, int32_t count, Floats a) {
    char dense[sizeof(Floats)] = {0};
    store_as(type, dense, a);
    copy_elements(type, count, to, stride, dense, type_bytes(type));
}

// The leading columns that can move as whole vectors.
static int32_t dense_columns(Matrix matrix, int32_t columns) {
    return matrix.column_stride == type_bytes(matrix.type) ? columns / LANES * LANES : 0;
}

static char *entry(Matrix matrix, int32_t row, int64_t column) {
    return matrix.data + row * matrix.row_stride + column * matrix.column_stride;
}

static float load_scalar(const View *view, int32_t batch, int32_t head) {
    return gather(view->type, element(view, batch, head, 0, 0), 0, 1)[0];
}

INLINE void load_rows_as(int32_t type, Matrix from, int32_t rows, int32_t columns, const float *scales, float *to,
                         int64_t pitch) {
    int32_t dense = dense_columns(from, columns);
    for (int32_t row = 0; row < rows; row++, to += pitch) {
        float scale = is_eight_bit(type) && scales ? scales[row] : 1;
        const char *start = entry(from, row, 0);
        int64_t c = 0;
        UNROLLED_BY_4 for (; c < dense; c += LANES) store(to + c, load_as(type, start + c * type_bytes(type)) * scale);
        for (; c < columns; c += LANES)
            store(to + c, gather(type, entry(from, row, c), from.column_stride, clamp(columns - c, 0, LANES)) * scale);
    }
}

// Pads each row with zeros to whole vectors. 8-bit rows are multiplied by `scales`, unless that is NULL.
static __attribute__((noinline)) void load_scaled_rows(Matrix from, int32_t rows, int32_t columns, const float *scales,
                                                       float *to, int64_t pitch) {
    switch (from.type) {
    case EXA_FLOAT32: load_rows_as(EXA_FLOAT32, from, rows, columns, scales, to, pitch); break;
    case EXA_FLOAT16: load_rows_as(EXA_FLOAT16, from, rows, columns, scales, to, pitch); break;
    case EXA_BFLOAT16: load_rows_as(EXA_BFLOAT16, from, rows, columns, scales, to, pitch); break;
    case EXA_FLOAT8_E4M3: load_rows_as(EXA_FLOAT8_E4M3, from, rows, columns, scales, to, pitch); break;
    case EXA_FLOAT8_E5M2: load_rows_as(EXA_FLOAT8_E5M2, from, rows, columns, scales, to, pitch); break;
    default: load_rows_as(EXA_INT8, from, rows, columns, scales, to, pitch);
    }
}

static void load_rows(Matrix from, int32_t rows, int32_t columns, float *to, int64_t pitch) {
    load_scaled_rows(from, rows, columns, NULL, to, pitch);
}

static void store_rows(Matrix to, int32_t rows, int32_t columns, const float *from, int64_t pitch) {
    int32_t dense = dense_columns(to, columns);
    for (int32_t row = 0; row < rows; row++, from += pitch) {
        int64_t c = 0;
        for (; c < dense; c += LANES) store_as(to.type, entry(to, row, c), load(from + c));
        for (; c < columns; c += LANES) {
            int32_t count = clamp(columns - c, 0, LANES);
            scatter(to.type, entry(to, row, c), to.column_stride, count,
                    gather(EXA_FLOAT32, (const char *)(from + c), sizeof(float), count));
        }
    }
}

// `to` is float32. The products prefetch its rows too, but a small L2 may have lost them since.
static void add_rows(Matrix to, int32_t rows, int32_t columns, const float *from, int64_t pitch) {
    enum { ROWS_AHEAD = 6 };
    int32_t dense = dense_columns(to, columns);
    for (int32_t row = 0; row < rows; row++, from += pitch) {
        for (int64_t c = 0; c < dense && row + ROWS_AHEAD < rows; c += LINE_FLOATS)
            __builtin_prefetch(entry(to, row + ROWS_AHEAD, c), 1);
        int64_t c = 0;
        for (; c < dense; c += LANES) store(entry(to, row, c), load(entry(to, row, c)) + load(from + c));
        for (; c < columns; c++) *(float *)entry(to, row, c) += from[c];
    }
}

static void clear_floats(float *to, int64_t count) { memset(to, 0, (size_t)count * sizeof(float)); }

// These two work in whole vectors.
static bool all_finite_floats(const float *from, int64_t count) {
    Ints finite = ~(Ints){0};
    for (int64_t at = 0; at < count; at += LANES) finite &= is_finite(load(from + at));
    return !any_lane(~finite);
}

static void keep_finite_floats(float *from, int64_t count) {
    for (int64_t at = 0; at < count; at += LANES)
        store(from + at, choose(is_finite(load(from + at)), load(from + at), splat(0)));
}

static void scale_rows(float *at, int32_t rows, int32_t columns, int64_t pitch, float factor) {
    for (int32_t row = 0; row < rows; row++, at += pitch)
        for (int64_t c = 0; c < columns; c += LANES) store(at + c, load(at + c) * factor);
}

// Each round of interleaving rotates the bits of an element's index by one, so log2(LANES) swap its row and column.
INLINE void transpose_square(Floats square[LANES]) {
    UNROLLED for (int32_t round = 0; round < __builtin_ctz(LANES); round++) {
        Floats next[LANES];
        UNROLLED for (int64_t i = 0; i < LANES / 2; i++) {
            interleave(square[i], square[i + LANES / 2], &next[2 * i], &next[2 * i + 1]);
        }
        UNROLLED for (int32_t i = 0; i < LANES; i++) square[i] = next[i];
    }
}

// Works in whole squares: it reads whole vectors of `rows` rows, and writes zeros in place of the rows after them.
static void transpose(const float *from, int64_t from_pitch, int32_t rows, int32_t columns, float *to,
                      int64_t to_pitch) {
    for (int64_t row = 0; row < rows; row += LANES)
        for (int64_t column = 0; column < columns; column += LANES) {
            const float *source = from + row * from_pitch + column;
            float *target = to + column * to_pitch + row;
            Floats square[LANES];
            UNROLLED for (int32_t i = 0; i < LANES; i++) {
                square[i] = row + i < rows ? load(source + i * from_pitch) : splat(0);
            }
            transpose_square(square);
            UNROLLED for (int32_t i = 0; i < LANES; i++) store(target + i * to_pitch, square[i]);
        }
}

#endif
