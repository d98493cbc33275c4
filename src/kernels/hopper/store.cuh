// Writing a warp's 16 rows of accumulators to a tensor. Warps store on their own, so no block-wide barrier is needed.
#pragma once

#include "kernels/hopper/products.cuh"

INLINE Slab warp_slab(Slab tile, int first_row) {
    Slab mine = {tile.batch, tile.head, tile.token + first_row, min(max(tile.rows - first_row, 0), STORE_ROWS)};
    return mine;
}

// One box of float32 output goes straight from the registers. A thread's two lines have a factor each.
INLINE void store_float32_box(const View *view, int columns, Slab slab, int box, const float *x, int pieces,
                              const float *factor) {
    int column = box * BOX_COLUMNS + first_position();
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        int line = first_line() + 8 * r;
        float *row = (float *)view->data + index_of(view, slab.batch, slab.head, slab.token + line, 0) + column;
        UNROLLED_FOR (int i = 2 * r; i < 8 * pieces; i += 4)
            if (line < slab.rows && column + position_of(i) < columns)
                *(float2 *)(row + position_of(i)) = make_float2(x[i] * factor[r], x[i + 1] * factor[r]);
    }
}

INLINE void stage_box(uint32_t staging, const float *x, int pieces, const float *factor) {
    UNROLLED_FOR (int k = 0; k < pieces; k++) {
        uint32_t piece[4];
        UNROLLED_FOR (int i = 0; i < 4; i++)
            piece[i] = pack_pair(OUT_TYPE, x[8 * k + 2 * i] * factor[i % 2], x[8 * k + 2 * i + 1] * factor[i % 2]);
        store_piece(piece_address(staging, k), piece);
    }
}

// This warp's own room for boxes on their way out, used in turn. One variant needs half of it for keys.
enum { STAGING_BOXES = D == 192 ? 1 : 2, STAGING_BYTES = STAGING_BOXES * WARP_BOX_BYTES };

INLINE void store_float32_rows(const View *view, int columns, Slab slab, int first_box, const float *x, int pieces,
                               const float *factor) {
    UNROLLED_FOR (int box = 0; 4 * box < pieces; box++)
        store_float32_box(view, columns, slab, first_box + box, x + 32 * box, min(pieces - 4 * box, 4), factor);
    __syncwarp();
}

// `boxes_before` have gone through this staging since it was last known to be idle, or any even number more.
INLINE void store_staged_rows(const TensorMap *map, Slab slab, int first_box, const float *x, int pieces,
                              const float *factor, void *staging, int boxes_before) {
    UNROLLED_FOR (int box = 0; 4 * box < pieces; box++) {
        uint32_t room = shared_address(staging) + (uint32_t)(boxes_before + box) % STAGING_BOXES * WARP_BOX_BYTES;
        AWAIT_STORES_READ(STAGING_BOXES - 1);
        __syncwarp();
        stage_box(room, x + 32 * box, min(pieces - 4 * box, 4), factor);
        fence_shared();
        __syncwarp();
        if (lane() == 0) store_tile_box(map, slab, first_box + box, room);
        commit_stores();
    }
}

INLINE void store_rows(const TensorMap *map, const View *view, int columns, Slab slab, const float *x, int pieces,
                       const float *factor, void *staging, int boxes_before) {
    if (RARELY(view->type == EXA_FLOAT32)) store_float32_rows(view, columns, slab, 0, x, pieces, factor);
    else store_staged_rows(map, slab, 0, x, pieces, factor, staging, boxes_before);
}

INLINE void await_staging_idle(void) {
    AWAIT_STORES_READ(0);
    __syncwarp();
}
