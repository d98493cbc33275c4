// Operands as floats, for inputs of any type. Products read them as they lie.
#ifndef EXA_CPU_KERNEL_FLOATS_H
#define EXA_CPU_KERNEL_FLOATS_H

#include "cpu/kernel/operands.h"

// NOLINTBEGIN(misc-unused-parameters, readability-non-const-parameter): pairs need them
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"

INLINE Floats multiply_words(float a, Floats b, Floats sums) { return multiply_add(splat(a), b, sums); }
INLINE Ints finite_elements(Floats words) { return is_finite(words); }
INLINE Floats element_of(Floats words, int32_t index) { return words; }
INLINE Floats weight_of(Floats x) { return exponential(x); }
INLINE Floats word_of(const Floats *weights) { return *weights; }

static void load_operands(Matrix from, int32_t rows, int32_t columns, float *to, int64_t pitch) {
    load_rows(from, rows, columns, to, pitch);
}

static void scale_operands(float *rows, int32_t count, int32_t columns, int64_t pitch, float scale) {
    scale_rows(rows, count, columns, pitch, scale);
}

static float rest_of_scale(float scale) { return 1; }

static Summands arrange_keys(const float *rows, int64_t pitch, Range keys, int32_t columns, float *room) {
    return (Summands){rows, 1, pitch};
}

static void arrange_rows(float *rows, int64_t pitch, int32_t count, int32_t columns) {}
static const float *weights_by_key(const float *tile, Range keys, int32_t rows, float *room) { return tile; }
static const float *weights_by_row(const float *tile, int32_t keys, int32_t rows, float *room) { return tile; }

#pragma GCC diagnostic pop
// NOLINTEND(misc-unused-parameters, readability-non-const-parameter)

#endif
