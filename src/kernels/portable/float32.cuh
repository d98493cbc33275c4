// Products of float32, a box at a time. A float32 is nearly the sum of two TF32, and three of their four products
// matter.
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

INLINE void add_float32_scores(float *s, Factor lines, Factor positions) {
#pragma unroll BACKWARD ? 1 : BOX_PIECES / 2 // the backward pass is short of registers
    for (int k = 0; k < BOX_PIECES; k += 2) {
        uint32_t a[2][4], b[2][4];
        load_factor(a[0], lines, 0, k), load_factor(a[1], lines, 0, k + 1);
        UNROLLED_FOR (int j = 0; j < WIDTH / 16; j++) {
            load_factor(b[0], positions, j, k), load_factor(b[1], positions, j, k + 1);
            add_16_terms(s + 8 * j, a, b[0], b[1], true), add_16_terms(s + 8 * j + 4, a, b[0] + 2, b[1] + 2, true);
        }
    }
}

// ldmatrix cannot turn 32-bit elements. A lane reads the rows whose weights it holds.
INLINE void add_weighted_float32_rows(float *sums, const float *weights, Tile box) {
    uint32_t column = my_lane() / 4, row = my_lane() % 4 * 2;
    UNROLLED_FOR (int k = 0; k < WIDTH / 8; k += 2) {
        uint32_t a[2][4], b[4];
        UNROLLED_FOR (int i = 0; i < 8; i++)
            a[i / 4][i % 4] = __float_as_uint(weights[4 * (k + i / 4) + i % 2 * 2 + i / 2 % 2]);
        UNROLLED_FOR (int j = 0; j < BOX_ELEMENTS / 8; j++) {
            UNROLLED_FOR (int i = 0; i < 4; i++)
                b[i] = *(const uint32_t *)(shared_memory + chunk_offset(box, row + i % 2, 2 * j + column / 4) +
                                           8 * (k + i / 2) * ROW_BYTES + column % 4 * 4);
            add_16_terms(sums + 4 * j, a, b, b + 2, !BACKWARD); // nothing magnifies a gradient's last bits
        }
    }
}
