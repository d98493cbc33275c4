// Products of float32. A float32 is nearly the sum of two TF32, and three of their four products matter.
#pragma once

#include "kernels/portable/factors.cuh"

// Rounding the high part halves the low one, but costs an instruction.
INLINE uint32_t part_of_float(uint32_t x, bool low, bool rounds) {
    uint32_t high = (rounds ? x + 0x1000U : x) & 0xffffe000U;
    return low ? __float_as_uint(__uint_as_float(x) - __uint_as_float(high)) & 0xffffe000U : high;
}

INLINE void add_parts(float *d, const uint32_t *a, bool low_a, const uint32_t *b, bool low_b, bool rounds_b) {
    uint32_t left[4], right[2];
    UNROLLED_FOR (int i = 0; i < 4; i++) left[i] = part_of_float(a[i], low_a, true);
    UNROLLED_FOR (int i = 0; i < 2; i++) right[i] = part_of_float(b[i], low_b, rounds_b);
    mma_warp_tf32(d, left, right[0], right[1]);
}

// Adds 16 terms to 16 x 8 sums. The tensor cores round towards zero, so they take the small parts first, and longer
// sums are kept outside them. A score must have the same bits with keys down, or its weight would not match its LSE.
INLINE void add_16_terms(float *d, const uint32_t (*a)[4], const uint32_t *b0, const uint32_t *b1, bool rounds_b) {
    float terms[4] = {0, 0, 0, 0};
    UNROLLED_FOR (int k = 0; k < 2; k++) {
        add_parts(terms, a[k], !KEYS_DOWN, k ? b1 : b0, KEYS_DOWN, rounds_b);
        add_parts(terms, a[k], KEYS_DOWN, k ? b1 : b0, !KEYS_DOWN, rounds_b);
    }
    UNROLLED_FOR (int k = 0; k < 2; k++) add_parts(terms, a[k], false, k ? b1 : b0, false, rounds_b);
    UNROLLED_FOR (int i = 0; i < 4; i++) d[i] += terms[i];
}

// Adds 16 terms, from the k-th piece on, to a row of 16 x 16 sums for each of `down` left factors.
INLINE void add_across(float *d, const uint32_t (*a)[2][4], int down, Factor right, int across, int k) {
    bool rounds = !BACKWARD || !right.transposed; // nothing magnifies a gradient's last bits
    UNROLLED_FOR (int j = 0; j < across; j++) {
        uint32_t b[2][4];
        load_factor(b[0], right, j, k), load_factor(b[1], right, j, k + 1);
        UNROLLED_FOR (int i = 0; i < 2 * down; i++)
            add_16_terms(d + 8 * (i / 2 * across + j) + i % 2 * 4, a[i / 2], b[0] + i % 2 * 2, b[1] + i % 2 * 2,
                         rounds);
    }
}

INLINE void multiply_floats(float *d, Factor left, int down, Factor right, int across, int terms) {
#pragma unroll BACKWARD ? 1 : 2 // the backward pass is short of registers
    for (int k = 0; k < terms / 8; k += 2) {
        uint32_t a[MOST_FRAGMENTS][2][4];
        UNROLLED_FOR (int i = 0; i < 2 * down; i++) load_factor(a[i / 2][i % 2], left, i / 2, k + i % 2);
        add_across(d, a, down, right, across, k);
    }
}

// Which of a fragment's values serves as the i-th register of a left factor, whose lines alternate.
INLINE int value_of_register(int i) { return i / 4 * 4 + i % 2 * 2 + i / 2 % 2; }

INLINE void add_weighted_floats(float *sums, const float *weights, Tile box) {
    UNROLLED_FOR (int k = 0; k < WIDTH / 8; k += 2) {
        uint32_t a[1][2][4];
        UNROLLED_FOR (int i = 0; i < 8; i++)
            a[0][i / 4][i % 4] = __float_as_uint(weights[4 * k + value_of_register(i)]);
        add_across(sums, a, 1, right_factor(box, true, 0), BOX_ELEMENTS / 16, k);
    }
}
