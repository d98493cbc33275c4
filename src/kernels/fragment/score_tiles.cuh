// Kernels in which four warps take one square tile of scores at a time, with no pipeline.
#pragma once

#include "kernels/fragment/gradients.cuh"

static_assert(TILE_QUERIES == BIAS_TILE && TILE_KEYS == BIAS_TILE && (GENERAL || FORMED), "four warps' fragments");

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

// The flags of its step, or 0 if its rows see nothing of it.
INLINE uint32_t judge_tile(const Problem *p, Corner tile) {
    const Sequence *s = tile.sequence;
    Range rows = rows_of_block(s, tile.row, BIAS_TILE), keys = {tile.key, tile.key + BIAS_TILE};
    if (rows.begin >= rows.end) return 0;
    keys = intersect(keys, keys_of_any(s, rows));
    if (keys.begin >= keys.end) return 0;
    int kind = present(&p->tile_mask.tiles) ? mask_class(&p->tile_mask, s, tile.batch, tile.head, rows, tile.key)
                                            : EXA_TILE_FULL;
    bool is_whole = kind == EXA_TILE_FULL && covers(rows, tile.row, BIAS_TILE) &&
                    covers(keys_of_all(s, rows), tile.key, BIAS_TILE) && !present(&p->key_start) &&
                    !present(&p->key_end);
    return kind == EXA_TILE_EMPTY ? 0 : is_whole ? STEP_REAL : STEP_REAL | STEP_EDGE;
}

INLINE bool sees_anything(const Problem *p, Corner tile) { return judge_tile(p, tile); }
