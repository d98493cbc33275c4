// Who sums what of the bias's gradient. A CTA of four warps owns a tile of it, and sums dS over whatever that tile
// was broadcast to, in a fixed order.
#pragma once

#include "kernels/fragment/score_tiles.cuh"

typedef float BiasSums[BIAS_TILE][BIAS_TILE + 1];

// Adds a warp's share of a tile of scores to its sums.
typedef void AddTile(const Params *params, Corner tile, Loads *loads, float *sums);

INLINE void add_visible(const Params *params, Corner at, const Early *early, Bits visible, const float *ds,
                        float *sums) {
    hide_if_lost(params, at, early, ds, &visible);
    UNROLLED_FOR (int i = 0; i < SCORES; i++) sums[i] += is_set(visible, i) ? ds[i] : 0;
}

INLINE void add_tile(const Params *params, Corner tile, Loads *loads, float *sums) {
    float s[SCORES], dp[SCORES], lse[2], delta[2];
    Corner at = my_fragment(tile);
    Early early;
    load_score_tile(params, tile, loads, true, false);
    load_statistics(params, at, false, lse, delta);
    Bits visible = visible_bits(&params->problem, at, true);
    start_early(params, at, &early);
    multiply_score_tile(params, tile, loads, s, dp);
    subtract_delta(params, &early, dp, delta);
    cap_products(params, s); // the bias is added after the soft cap, so its slope stays out
    finish_weights(params, at, &early, s, dp, lse);
    UNROLLED_FOR (int i = 0; i < SCORES; i++) s[i] *= dp[i];
    add_visible(params, at, &early, visible, s, sums);
}

// `extent` is the tile's rows and keys in d_bias, where an axis of size 1 takes the sum along it.
INLINE void store_sums(const Params *params, int64_t corner, const int *extent, const float *sums, BiasSums room) {
    const Problem *p = &params->problem;
    UNROLLED_FOR (int i = 0; i < SCORES; i++)
        room[threadIdx.x / 32 * 16 + first_row() + row_of(i)][first_key() + key_of(i)] = sums[i];
    __syncthreads();
    int rows = p->d_bias_shape[ROW] == 1 ? BIAS_TILE : 1, keys = p->d_bias_shape[COLUMN] == 1 ? BIAS_TILE : 1;
    for (int e = threadIdx.x; e < extent[0] * extent[1]; e += blockDim.x) {
        int row = e / extent[1], key = e % extent[1];
        float total = 0;
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < keys; j++) total += room[row + i][key + j];
        store_float(&p->d_bias, corner + index_of(&p->d_bias, 0, 0, row, key), __fdividef(total, params->scoring.gain));
    }
}

INLINE Range one_or_all(bool all, int one, int count) {
    Range range = {all ? 0 : one, all ? count : one + 1};
    return range;
}

// `room` is shared memory, which is still being read on return.
INLINE void own_tile(const Params *params, int64_t job, Loads *loads, BiasSums room, AddTile add) {
    const Problem *p = &params->problem;
    const int32_t *shape = p->d_bias_shape;
    int64_t tile = job % bias_tiles(p);
    int slice = job / bias_tiles(p), slices = params->bias_slices;
    int across = (int)ceil_div(shape[COLUMN], BIAS_TILE), down = (int)bias_row_tiles(p);
    int key_tile = tile % across, row_tile = tile / across % down;
    int head = tile / across / down % shape[HEAD], batch = tile / across / down / shape[HEAD];
    int q_start = 0, rows = shape[ROW];
    bool one_sequence = p->packed ? shape[ROW] > 1 : shape[BATCH] > 1;
    if (p->packed && one_sequence) {
        batch = sequence_of_row_block(p, row_tile, BIAS_TILE);
        Sequence s = sequence_at(p, batch);
        row_tile -= first_row_block(p, batch, s.q_start, BIAS_TILE), q_start = s.q_start, rows = s.queries;
    }
    int extent[2] = {min(rows - row_tile * BIAS_TILE, BIAS_TILE), min(shape[COLUMN] - key_tile * BIAS_TILE, BIAS_TILE)};
    if (row_tile < 0 || extent[0] <= 0) return;

    float sums[SCORES] = {0};
    Range batches = one_or_all(!one_sequence, batch, p->batch), heads = one_or_all(shape[HEAD] == 1, head, p->heads);
    // Slices take the broadcast planes in turn. If they are more, those of one plane take its tiles of rows in turn.
    uint32_t width = heads.end - heads.begin, planes = (batches.end - batches.begin) * width;
    int turn = slice / planes, turns = (slices - 1 - slice % planes) / planes + 1;
    for (uint32_t plane = slice % planes; plane < planes; plane += slices) {
        int b = batches.begin + plane / width, h = heads.begin + plane % width;
        Sequence s = sequence_at(p, b);
        Range keys = shape[COLUMN] == 1 ? Range{0, s.keys}
                                        : Range{key_tile * BIAS_TILE, min((key_tile + 1) * BIAS_TILE, s.keys)};
        if (keys.begin >= keys.end) continue;
        Range row_tiles =
            intersect(one_or_all(shape[ROW] == 1, row_tile, INT32_MAX), blocks_of(rows_of_any(&s, keys), BIAS_TILE));
        for (int i = row_tiles.begin + turn; i < row_tiles.end; i += turns) {
            Range key_tiles =
                blocks_of(intersect(keys, keys_of_any(&s, rows_of_block(&s, i * BIAS_TILE, BIAS_TILE))), BIAS_TILE);
            for (int j = key_tiles.begin; j < key_tiles.end; j++) {
                Corner at = {&s, b, h, i * BIAS_TILE, j * BIAS_TILE, origin_of(params, b, h)};
                if (uniform(sees_anything(p, at))) add(params, at, loads, sums);
            }
        }
    }
    if (slices > 1) batch = batch % shape[BATCH] + slice * shape[BATCH];
    store_sums(params, index_of(&p->d_bias, batch, head, q_start + row_tile * BIAS_TILE, key_tile * BIAS_TILE), extent,
               sums, room);
}
