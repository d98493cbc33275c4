// Counts the rows whose LSE is too coarse for the backward pass again; see core/fine_lse.h.
#pragma once

#include <float.h>

#include "core/fine_lse.h"
#include "kernels/fragment/score_tiles.cuh"
#include "kernels/fragment/softmax.cuh"

INLINE void count_tile(const Params *params, Corner tile, Loads *loads, float *top, double *sum) {
    float s[SCORES];
    Corner at = my_fragment(tile);
    Early early;
    load_score_tile(params, tile, loads, false, false);
    Bits visible = visible_bits(&params->problem, at, true);
    start_early(params, at, &early);
    multiply_score_tile(params, tile, loads, s, NULL);
    cap_products(params, s);
    finish_scores(params, at, &early, s, NULL);
    if (has_form(params)) hide_if_lost(params, at, &early, s, &visible);
    replace_unset(s, visible, -INFINITY);
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        float before = top[r], added = 0;
        top[r] = fmaxf(top[r], line_maximum(s, r));
        UNROLLED_FOR (int i = 0; i < SCORES; i++)
            if (line_of(i) == r) added += __expf(s[i] - top[r]);
        sum[r] = sum[r] * __expf(before - top[r]) + added;
    }
}

INLINE float *statistics_of_tile(const RowBlocks *row_blocks, int64_t tile) {
    int per_row_block = row_blocks->rows / BIAS_TILE;
    return row_blocks->statistics + (tile + (tile - tile % per_row_block)) * BIAS_TILE;
}

INLINE void recount_rows(const Params *params, uint32_t tile, Loads *loads) {
    const Problem *p = &params->problem;
    const RowBlocks *row_blocks = &params->row_blocks;
    Sequence s;
    Corner at = corner_of_rows(params, tile, &s);
    int batch = at.batch, head = at.head;
    float sink = present(&p->sinks) ? load_float(&p->sinks, index_of(&p->sinks, 0, head, 0, 0)) : -INFINITY;
    float top[2] = {fmaxf(sink, -FLT_MAX), fmaxf(sink, -FLT_MAX)};
    double sum[2];
    sum[0] = sum[1] = lane() % 4 ? 0 : __expf(sink - top[0]);
    Range blocks = blocks_of(keys_of_any(&s, rows_of_block(&s, at.row, BIAS_TILE)), BIAS_TILE);
    ROLLED_FOR (at.key = blocks.begin * BIAS_TILE; at.key < blocks.end * BIAS_TILE; at.key += BIAS_TILE)
        if (uniform(sees_anything(p, at))) count_tile(params, at, loads, top, sum);
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        UNROLLED_FOR (int distance = 1; distance < 4; distance *= 2)
            sum[r] += __shfl_xor_sync(ALL_LANES, sum[r], distance);
        int line = threadIdx.x / 32 * 16 + first_line() + 8 * r;
        if (lane() % 4 || at.row + line >= s.queries) continue;
        float lse = *(const float *)element(&p->lse, batch, head, s.q_start + at.row + line, 0);
        if (!is_coarse(p, lse)) continue;
        FineLse fine = refine_lse(lse, FineLse{top[r], logf((float)sum[r])}, SAME_SCORES_SLACK);
        p->records[(int64_t)tile * BIAS_TILE + line].lse = fine;
        statistics_of_tile(row_blocks, tile)[line] = fine.log_sum * ((int)TYPE == EXA_FLOAT32 ? 1 : LOG2_E);
        row_blocks->signals->shifted = 1;
    }
}

// A thread looks at each of the CTA's tiles, since most calls have no such row.
INLINE void recount_tiles(const Params *params, Loads *loads) {
    uint32_t count = count_records(&params->problem) / BIAS_TILE;
    ROLLED_FOR (uint32_t first = blockIdx.x; first < count; first += blockDim.x * gridDim.x) {
        uint32_t mine = first + threadIdx.x * gridDim.x;
        bool marked = false;
        if (mine < count)
            UNROLLED_FOR (int i = 0; i < BIAS_TILE / 4; i++) {
                float4 x = ((const float4 *)statistics_of_tile(&params->row_blocks, mine))[i];
                marked |= isnan(x.x) | isnan(x.y) | isnan(x.z) | isnan(x.w);
            }
        ROLLED_FOR (int n = 0; uniform(__syncthreads_or(marked && threadIdx.x >= n)); n++)
            if (uniform(__syncthreads_or(marked && threadIdx.x == n)))
                recount_rows(params, first + n * gridDim.x, loads);
    }
}
