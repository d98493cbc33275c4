// Reading the operands of mma.sync from a tile. A piece is 16 rows of 32 bytes.
#pragma once

#include "kernels/fragment/fragment.cuh"
#include "kernels/portable/tiles.cuh"
#include "kernels/ptx/mma.cuh"

enum { BOX_K_STEPS = ROW_BYTES / 32, MOST_FRAGMENTS = 2 };

// The pieces of a tile that a warp multiplies. The product sums along the tile's rows, or if `transposed` down its
// columns.
typedef struct {
    uint32_t address; // where this lane points in the first piece
    int height;
    bool left, transposed;
} Factor;

// ldmatrix cannot turn float32, so a lane reads single words. It takes two neighbouring rows, as it does of a fragment,
// which also keeps the lanes in different banks. To match, a tile of weights has the even ones of each eight keys
// first.
INLINE int column_of_weight(int key) { return key / 8 * 8 + key % 2 * 4 + key % 8 / 2; }

INLINE Factor transposed_floats(Tile tile, bool left, uint32_t first) {
    uint32_t column = 16 * first + (left ? column_of_weight(my_lane() / 4) : my_lane() / 4);
    return Factor{chunk_address(tile, my_lane() % 4 * 2, column / 4) + column % 4 * 4, tile.height, left, true};
}

INLINE void load_transposed_floats(uint32_t *x, Factor factor, int i, int k) {
    UNROLLED_FOR (int n = 0; n < 4; n++) {
        int row = factor.left ? n / 2 : n % 2, chunk = i % 2 * 4 + (factor.left ? n % 2 : n / 2) * 2;
        x[n] = load_word((factor.address ^ (chunk ^ row) * 16) + (i / 2 * factor.height + 8 * k + row) * ROW_BYTES);
    }
}

// `first` is the piece at which the warp's share starts: a multiple of their number, if it is turned.
INLINE Factor factor_of(Tile tile, bool left, bool transposed, uint32_t first) {
    if (FLOAT32 && transposed) return transposed_floats(tile, left, first);
    uint32_t me = my_lane();
    bool down_first = left != transposed; // the order in which mma.sync wants a piece's four squares
    uint32_t row = down_first ? me % 16 : me % 8 + me / 16 * 8, chunk = down_first ? me / 16 : me / 8 % 2;
    return Factor{chunk_address(tile, row + (transposed ? 0 : 16 * first), chunk + (transposed ? 2 * first : 0)),
                  tile.height, left, transposed};
}

INLINE Factor left_factor(Tile tile, bool transposed, uint32_t first) {
    return factor_of(tile, true, transposed, first);
}
INLINE Factor right_factor(Tile tile, bool transposed, uint32_t first) {
    return factor_of(tile, false, transposed, first);
}

// The warp's i-th piece, at the k-th term of the sum.
INLINE void load_factor(uint32_t *x, Factor factor, int i, int k) {
    if (FLOAT32 && factor.transposed) return load_transposed_floats(x, factor, i, k);
    int down = factor.transposed ? k : i, across = factor.transposed ? i : k;
    uint32_t address =
        (factor.address ^ across % BOX_K_STEPS * 32) + (across / BOX_K_STEPS * factor.height + 16 * down) * ROW_BYTES;
    if (factor.transposed) load_matrix_transposed(x, address);
    else load_matrix(x, address);
}
