// Reading the operands of mma.sync from a tile. A piece is 16 rows of 32 bytes.
#pragma once

#include "kernels/fragment/fragment.cuh"
#include "kernels/portable/tiles.cuh"
#include "kernels/ptx/warp_matrix.cuh"

enum { BOX_PIECES = ROW_BYTES / 32 };

// The pieces of a tile that a warp multiplies. The product sums along the tile's rows, or if `turned` down its columns.
typedef struct {
    uint32_t address; // where this lane points in the first piece
    int height;
    bool turned;
} Factor;

// `first` is the piece at which the warp's share starts: a multiple of their number, if it is turned.
INLINE Factor factor_of(Tile tile, bool left, bool turned, uint32_t first) {
    uint32_t me = my_lane();
    bool down_first = left != turned; // the order in which mma.sync wants a piece's four squares
    uint32_t row = down_first ? me % 16 : me % 8 + me / 16 * 8, chunk = down_first ? me / 16 : me / 8 % 2;
    return Factor{chunk_address(tile, row + (turned ? 0 : 16 * first), chunk + (turned ? 2 * first : 0)), tile.height,
                  turned};
}

INLINE Factor left_factor(Tile tile, bool turned, uint32_t first) { return factor_of(tile, true, turned, first); }
INLINE Factor right_factor(Tile tile, bool turned, uint32_t first) { return factor_of(tile, false, turned, first); }

// The warp's i-th piece, at the k-th term of the sum.
INLINE void load_factor(uint32_t *x, Factor factor, int i, int k) {
    int down = factor.turned ? k : i, across = factor.turned ? i : k;
    uint32_t address =
        (factor.address ^ across % BOX_PIECES * 32) + (across / BOX_PIECES * factor.height + 16 * down) * ROW_BYTES;
    if (factor.turned) load_piece_transposed(x, address);
    else load_piece(x, address);
}
