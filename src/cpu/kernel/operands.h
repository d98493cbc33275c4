// What products read: matrices of 32-bit words. A word is a float (floats.h), or two bfloat16 that are neighbours along
// the product's depth (pairs.h). A row of words has the same pitch in both.
#ifndef EXA_CPU_KERNEL_OPERANDS_H
#define EXA_CPU_KERNEL_OPERANDS_H

#include "core/visible.h"
#include "cpu/kernel/functions.h"
#include "cpu/kernel/rows.h"

enum { WORD_ELEMENTS = 1 + PAIRED, STEP_ELEMENTS = WORD_ELEMENTS * DEPTH_STEP };

// The depth of a product that sums over so many elements.
static int32_t words_of(int32_t elements) { return (int32_t)ceil_div(elements, STEP_ELEMENTS) * DEPTH_STEP; }

// The depth of one that sums over keys, which count from the start of their block.
static Range words_of_keys(Range keys) { return (Range){keys.begin / STEP_ELEMENTS * DEPTH_STEP, words_of(keys.end)}; }

// A block's rows as the A of a product that sums over keys.
typedef struct {
    const float *data;
    int64_t column_stride, depth_stride;
} Summands;

// sums + a . b in each lane
INLINE Floats multiply_words(float a, Floats b, Floats sums);
// Ones over the elements that are finite.
INLINE Ints finite_elements(Floats words);
// exp(x) for x <= 0, as closely as a word can keep it. It is exactly 1 at 0 and 0 at -inf.
INLINE Floats weight_of(Floats x);
// A word of WORD_ELEMENTS weights.
INLINE Floats word_of(const Floats *weights);
// As load_rows.
static void load_operands(Matrix from, int32_t rows, int32_t columns, float *to, int64_t pitch);
// Multiplies by as much of `scale` as the words can take without being rounded again. Products apply the rest.
static void scale_operands(float *rows, int32_t count, int32_t columns, int64_t pitch, float scale);
static float rest_of_scale(float scale);
// One element of each word, as a float.
INLINE Floats element_of(Floats words, int32_t index);

// Those that take `room` may build their result there. What they add to fill a step is zeros.

// `rows` and `room` have a row for each key of a block.
static Summands arrange_keys(const float *rows, int64_t pitch, Range keys, int32_t columns, float *room);
// In place, into the B of a product that sums over these rows. Its pitch is WORD_ELEMENTS times theirs.
static void arrange_rows(float *rows, int64_t pitch, int32_t count, int32_t columns);
// A tile as the B of a product that sums over keys.
static const float *weights_by_key(const float *tile, Range keys, int32_t rows, float *room);
// A tile as the A of one that sums over rows, with PANEL_ROWS / WORD_ELEMENTS words for each key.
static const float *weights_by_row(const float *tile, int32_t keys, int32_t rows, float *room);

static bool all_finite(const float *from, int32_t rows, int32_t columns, int64_t pitch) {
    Ints finite = ~(Ints){0};
    for (int32_t row = 0, words = words_of(columns); row < rows; row++, from += pitch)
        for (int64_t c = 0; c < words; c += LANES) finite &= finite_elements(load(from + c));
    return !any_lane(~finite);
}

// Copies, with zeros in place of NaN and infinity. `to` may be `from`.
static void keep_finite(const float *from, int32_t rows, int32_t columns, int64_t pitch, float *to) {
    for (int32_t row = 0, words = words_of(columns); row < rows; row++, from += pitch, to += pitch)
        for (int64_t c = 0; c < words; c += LANES)
            store(to + c, choose(finite_elements(load(from + c)), load(from + c), splat(0)));
}

#endif
