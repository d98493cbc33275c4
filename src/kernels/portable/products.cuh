// A warp's products, on mma.sync. A result is laid out like fragments, one after the other.
#pragma once

#include "kernels/portable/float32.cuh"

INLINE void clear(float *x, int count) {
    UNROLLED_FOR (int i = 0; i < count; i++) x[i] = 0;
}

INLINE void multiply_pairs(float *d, Factor left, int down, Factor right, int across, int terms) {
    UNROLLED_FOR (int k = 0; k < terms / 16; k++) {
        uint32_t a[MOST_FRAGMENTS][4], b[4];
        UNROLLED_FOR (int i = 0; i < down; i++) load_factor(a[i], left, i, k);
        UNROLLED_FOR (int j = 0; j < across; j++) {
            load_factor(b, right, j, k);
            UNROLLED_FOR (int i = 0; i < down; i++) {
                mma_warp(d + 8 * (i * across + j), a[i], b[0], b[1]);
                mma_warp(d + 8 * (i * across + j) + 4, a[i], b[2], b[3]);
            }
        }
    }
}

// Adds a product of `down` by `across` squares of 16 x 16.
INLINE void multiply(float *d, Factor left, int down, Factor right, int across, int terms) {
    if (FLOAT32) multiply_floats(d, left, down, right, across, terms);
    else multiply_pairs(d, left, down, right, across, terms);
}

// Adds one band's share to the scores of the warp's fragments. General variants serve many head sizes, so they leave
// out the boxes past `columns`.
INLINE void add_scores(float *s, int fragments, Tile lines, Tile positions, int columns) {
    Factor left = left_factor(lines, false, my_warp() * fragments), right = right_factor(positions, false, 0);
    ROLLED_FOR (int done = 0; done < (GENERAL ? min(columns, (int)BAND) : 1); done += BOX_ELEMENTS) {
        multiply(s, left, fragments, right, WIDTH / 16, GENERAL ? BOX_ELEMENTS : BAND);
        left.address += lines.height * ROW_BYTES, right.address += positions.height * ROW_BYTES;
    }
}

// Only the first `positions` have weights.
INLINE void add_weighted_matrices(float *sums, int fragments, const uint32_t *pairs, Factor rows, Range pieces,
                                  int positions) {
    UNROLLED_FOR (int k = 0; k < WIDTH / 16; k++) {
        if (k > 0 && 16 * k >= positions) return;
        UNROLLED_FOR (int j = pieces.begin; j < pieces.end; j++) {
            uint32_t b[4];
            load_factor(b, rows, j, k);
            UNROLLED_FOR (int f = 0; f < fragments; f++) {
                mma_warp(sums + f * SLICE / 2 + 8 * j, pairs + f * SCORES / 2 + 4 * k, b[0], b[1]);
                mma_warp(sums + f * SLICE / 2 + 8 * j + 4, pairs + f * SCORES / 2 + 4 * k, b[2], b[3]);
            }
        }
    }
}

// Adds the rows of a slice, weighted by the fragments.
INLINE void add_weighted_rows(float *sums, int fragments, const float *weights, Tile slice, int columns) {
    uint32_t pairs[MOST_FRAGMENTS * SCORES / 2];
    Factor rows = right_factor(slice, true, 0);
    UNROLLED_FOR (int f = 0; f < fragments; f++) pack_fragment(pairs + f * SCORES / 2, weights + f * SCORES);
    int boxes = GENERAL ? 1 : SLICE_BOXES; // at a time
    UNROLLED_FOR (int box = 0; box < SLICE_BOXES; box += boxes) {
        if (box > 0 && box * BOX_ELEMENTS >= columns) break;
        if (FLOAT32) add_weighted_floats(sums + box * BOX_ELEMENTS / 2, weights, from_box(slice, box));
        else
            add_weighted_matrices(sums, fragments, pairs, rows, Range{box * BOX_K_STEPS, (box + boxes) * BOX_K_STEPS},
                                  WIDTH);
    }
}
