// Kernels in which four warps take one square tile of scores at a time, with no pipeline.
#pragma once

#include "kernels/fragment/gradients.cuh"

static_assert(TILE_QUERIES == BIAS_TILE && TILE_KEYS == BIAS_TILE && GENERAL, "four warps' fragments");

// Each family has its own: the state of its loads, their start, and a warp's products. Without `dp` it needs only Q and
// K. A tile that has the `same_rows` as the one before may keep their Q and dO.
typedef struct Loads Loads;
INLINE void load_score_tile(const Params *params, Corner tile, Loads *loads, bool with_dp, bool same_rows);
INLINE void multiply_score_tile(const Params *params, Corner tile, Loads *loads, float *s, float *dp);

INLINE Corner my_fragment(Corner tile) { return tile.row += threadIdx.x / 32 * 16, tile; }

// Tiles are numbered as the row blocks' rows are. `s` gets the sequence.
INLINE Corner corner_of_rows(const Params *params, uint32_t tile, Sequence *s) {
    const Problem *p = &params->problem;
    const RowBlocks *all = &params->row_blocks;
    uint32_t per_row_block = all->rows / BIAS_TILE, row_block = tile / per_row_block % all->row_blocks_per_head;
    int head = tile / per_row_block / all->row_blocks_per_head, batch = sequence_of_row_block(p, row_block, all->rows);
    *s = sequence_at(p, batch);
    int row = ((row_block - first_row_block(p, batch, s->q_start, all->rows)) * per_row_block + tile % per_row_block) *
              BIAS_TILE;
    return Corner{s, batch, head, row, 0, origin_of(params, batch, head)};
}

INLINE bool sees_anything(const Problem *p, Corner tile) {
    Range rows = rows_of_block(tile.sequence, tile.row, BIAS_TILE), keys = {tile.key, tile.key + BIAS_TILE};
    if (rows.begin >= rows.end) return false;
    keys = intersect(keys, keys_of_any(tile.sequence, rows));
    if (keys.begin >= keys.end) return false;
    return !present(&p->tile_mask.tiles) ||
           mask_class(&p->tile_mask, tile.sequence, tile.batch, tile.head, rows, tile.key) != EXA_TILE_EMPTY;
}
