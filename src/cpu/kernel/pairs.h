// Operands as pairs of bfloat16, the first in the word's lower half. Inputs of that type move as they are, and weights
// are rounded to it.
#ifndef EXA_CPU_KERNEL_PAIRS_H
#define EXA_CPU_KERNEL_PAIRS_H

#include "cpu/kernel/operands.h"

enum { PAIR_LANES = 2 * LANES, SUMMANDS_PITCH = BLOCK_KEYS / 2 + LINE_FLOATS };

// The instruction set defines these, multiply_words, weight_of and word_of.
INLINE Floats round_in_turn(Floats a, Floats b);     // a0 a1 ... b0 b1 ...
INLINE Floats round_alternately(Floats a, Floats b); // a0 b0 a1 b1 ...
// Reads `count` elements, from 1 to PAIR_LANES, and gives zeros after them.
INLINE Floats load_pairs(const void *from, int32_t count);

typedef int16_t Elements __attribute__((vector_size(LANES * 4)));

INLINE Ints finite_elements(Floats words) { return (Ints)(((Elements)words & 0x7F80) != 0x7F80); }

INLINE Floats element_of(Floats words, int32_t index) {
    return (Floats)(index ? (Words)words & 0xFFFF0000 : (Words)words << 16);
}

static Floats gather_pairs(Matrix from, int32_t row, int32_t column, int32_t count) {
    Floats halves[2] = {splat(0), splat(0)};
    for (int32_t i = 0; count > 0; i++, column += LANES, count -= LANES) {
        const char *start = entry(from, row, column);
        bool is_whole = dense_columns(from, count) > 0;
        halves[i] =
            is_whole ? load_as(from.type, start) : gather(from.type, start, from.column_stride, min32(count, LANES));
    }
    return round_in_turn(halves[0], halves[1]);
}

static void load_operands(Matrix from, int32_t rows, int32_t columns, float *to, int64_t pitch) {
    bool as_they_are = from.type == EXA_BFLOAT16 && from.column_stride == 2;
    const int32_t whole = as_they_are ? columns / PAIR_LANES * PAIR_LANES : 0;
    for (int32_t row = 0; row < rows; row++, to += pitch) {
        const char *start = entry(from, row, 0);
        for (int64_t c = 0; c < whole; c += PAIR_LANES) store(to + c / 2, load_pairs(start + 2 * c, PAIR_LANES));
        for (int32_t c = whole; c < columns; c += PAIR_LANES) {
            int32_t count = min32(columns - c, PAIR_LANES);
            store(to + c / 2, as_they_are ? load_pairs(entry(from, row, c), count) : gather_pairs(from, row, c, count));
        }
    }
}

// The sign and the exponent. With those in q, a sum of products leaves float32's range only if the score does.
static float power_of_two_in(float scale) { return ((Floats)((Words)splat(scale) & 0xFF800000))[0]; }

static void scale_operands(float *rows, int32_t count, int32_t columns, int64_t pitch, float scale) {
    float power = power_of_two_in(scale);
    for (int32_t row = 0, words = words_of(columns); row < count; row++, rows += pitch)
        for (int64_t c = 0; c < words; c += LANES)
            store(rows + c,
                  round_alternately(element_of(load(rows + c), 0) * power, element_of(load(rows + c), 1) * power));
}

static float rest_of_scale(float scale) { return power_of_two_in(scale) != 0 ? scale / power_of_two_in(scale) : 1; }

// Row `index` of a matrix that has only the rows of `range`, and starts at row `first`.
INLINE Floats row_or_zero(const float *matrix, int64_t pitch, int32_t first, Range range, int32_t index) {
    return index >= range.begin && index < range.end ? load(matrix + (index - first) * pitch) : splat(0);
}

// From pairs along two rows to pairs across them: of their even columns, and of their odd ones.
INLINE void pair_across(Floats upper, Floats lower, Floats *even, Floats *odd) {
    *even = (Floats)(((Words)upper & 0xFFFF) | (Words)lower << 16);
    *odd = (Floats)((Words)upper >> 16 | ((Words)lower & 0xFFFF0000));
}

// A row for each column. Transposing the even keys and the odd ones apart leaves them ready to be paired.
static Summands arrange_keys(const float *rows, int64_t pitch, Range keys, int32_t columns, float *room) {
    for (int32_t key = keys.begin / PAIR_LANES * PAIR_LANES; key < keys.end; key += PAIR_LANES)
        for (int64_t column = 0; column < columns; column += PAIR_LANES) {
            Floats squares[2][LANES];
            for (int32_t odd = 0; odd < 2; odd++) {
                Floats square[LANES];
                UNROLLED for (int32_t i = 0; i < LANES; i++) {
                    square[i] = row_or_zero(rows + column / 2, pitch, 0, keys, key + 2 * i + odd);
                }
                transpose_square(square);
                memcpy(squares[odd], square, sizeof square);
            }
            float *to = room + column * SUMMANDS_PITCH + key / 2;
            for (int32_t i = 0; i < LANES && column + (int64_t)2 * i < round_up(columns, LANES); i++) {
                Floats even, odd;
                pair_across(squares[0][i], squares[1][i], &even, &odd);
                store(to, even), store(to + SUMMANDS_PITCH, odd);
                to += (int64_t)2 * SUMMANDS_PITCH;
            }
        }
    return (Summands){room, SUMMANDS_PITCH, 1};
}

// Two rows end in the first, which grows to twice its length, and so is filled from its end.
static void arrange_rows(float *rows, int64_t pitch, int32_t count, int32_t columns) {
    for (int32_t row = 0; row < 2 * words_of(count); row += 2)
        for (int64_t column = round_up(columns, PAIR_LANES) - PAIR_LANES; column >= 0; column -= PAIR_LANES) {
            Floats even, odd, low, high;
            pair_across(row_or_zero(rows + column / 2, pitch, 0, (Range){0, count}, row),
                        row_or_zero(rows + column / 2, pitch, 0, (Range){0, count}, row + 1), &even, &odd);
            interleave(even, odd, &low, &high);
            store(rows + row * pitch + column, low);
            if (column + LANES < columns) store(rows + row * pitch + column + LANES, high);
        }
}

static const float *weights_by_key(const float *tile, Range keys, int32_t rows, float *room) {
    Range words = words_of_keys(keys);
    float *to = room;
    for (int32_t key = 2 * words.begin; key < 2 * words.end; key += 2, to += PANEL_ROWS)
        for (int32_t row = 0; row < rows; row += LANES)
            store(to + row, round_alternately(row_or_zero(tile + row, PANEL_ROWS, keys.begin, keys, key),
                                              row_or_zero(tile + row, PANEL_ROWS, keys.begin, keys, key + 1)));
    return room;
}

static const float *weights_by_row(const float *tile, int32_t keys, int32_t rows, float *room) {
    for (int32_t row = 0; row < rows; row += PAIR_LANES) {
        Ints firsts = lane_numbers() * 2 + row;
        Ints in_use = (Ints)(((Words)(firsts < rows) & 0xFFFF) | (Words)(firsts + 1 < rows) << 16);
        const float *from = tile + row;
        float *to = room + row / 2;
        for (int32_t key = 0; key < keys; key++, from += PANEL_ROWS, to += PANEL_ROWS / 2)
            store(to, choose(in_use, round_in_turn(load(from), load(from + LANES)), splat(0)));
    }
    clear_floats(room + (int64_t)keys * PANEL_ROWS / 2, (round_up(keys, DEPTH_STEP) - keys) * PANEL_ROWS / 2);
    return room;
}

#endif
