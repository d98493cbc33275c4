// Kernels in which four warps take one square tile of scores at a time, with no pipeline.
#pragma once

#include "kernels/fragment/gradients.cuh"

static_assert(TILE_QUERIES == BIAS_TILE && TILE_KEYS == BIAS_TILE && GENERAL, "four warps' fragments");

// Each family has its own: the state of its loads, their start, and a warp's products. Without `dp` it needs only Q and
// K.
typedef struct Loads Loads;
INLINE void load_score_tile(const Params *params, Corner tile, Loads *loads, bool with_dp);
INLINE void multiply_score_tile(const Params *params, Corner tile, Loads *loads, float *s, float *dp);

INLINE Corner my_fragment(Corner tile) { return tile.row += threadIdx.x / 32 * 16, tile; }

INLINE bool sees_anything(const Problem *p, Corner tile) {
    Range rows = rows_of_block(tile.sequence, tile.row, BIAS_TILE), keys = {tile.key, tile.key + BIAS_TILE};
    if (rows.begin >= rows.end) return false;
    keys = intersect(keys, keys_of_any(tile.sequence, rows));
    if (keys.begin >= keys.end) return false;
    return !present(&p->tile_mask.tiles) ||
           mask_class(&p->tile_mask, tile.sequence, tile.batch, tile.head, rows, tile.key) != EXA_TILE_EMPTY;
}
