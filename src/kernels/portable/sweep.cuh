// The backward pass in two sweeps, which mirror each other: a tile of keys sums dK and dV, and a tile of queries dQ.
// Each slice of a gradient takes a walk of its own, so any head size fits the registers and any chip's shared memory.
#pragma once

#include "kernels/portable/store.cuh"
#include "kernels/portable/tangents.cuh"
#include "kernels/portable/walk.cuh"

// Of the scores, or of dP if `second`.
INLINE Bands factors_of(const Params *params, Step step, bool second) {
    const WorkTile *work_tile = &own.work_tile;
    int key_head = KEYS_DOWN ? work_tile->head : (uint32_t)work_tile->head / params->group;
    Rows queries = query_rows(&params->problem, &work_tile->sequence, work_tile->batch, step.head, second);
    Rows keys = key_rows(&params->problem, &work_tile->sequence, work_tile->batch, key_head, second);
    return Bands{from_row(KEYS_DOWN ? keys : queries, work_tile->first),
                 from_row(KEYS_DOWN ? queries : keys, step.first)};
}

// Leaves the weights in `s`, and dS in `dp`.
INLINE void make_gradients(const Params *params, Step step, float *s, float *dp) {
    int line = 16 * my_warp();
    Corner at = corner_at(params, step, KEYS_DOWN ? 0 : line, KEYS_DOWN ? line : 0);
    float my_lse[2], my_delta[2];
    const float *lse = KEYS_DOWN ? params->row_blocks.statistics + (int64_t)step.row_block * 2 * TILE_QUERIES : my_lse;
    const float *delta = KEYS_DOWN ? lse + TILE_QUERIES : my_delta;
    if (!KEYS_DOWN) load_statistics(params, at, false, my_lse, my_delta);
    Early early;
    start_early(params, at, &early);
    Bits visible = visible_bits(&params->problem, at, step.flags & STEP_EDGE);
    start_gradients(params, at, &early, s, lse);
    finish_gradients(params, at, &early, step.flags & STEP_EDGE, visible, s, dp, lse, delta);
}

// Two slices of float32 fit the registers, so one walk can sum both dK and dV.
enum { SUMS_BOTH = FLOAT32 && KEYS_DOWN && !TANGENT };

// Sums the slice that starts at `column`: of dV if `of_values`, which needs no dP. With SUMS_BOTH, dV's goes to `dv`.
INLINE void sum_slice(const Params *params, bool of_values, int column, float *sums, float *dv) {
    const Problem *p = &params->problem;
    int taken = 0;
    Step step = next_step(params, &taken);
    uint32_t stage = 0;
    clear(sums, SLICE / 2);
    if (SUMS_BOTH) clear(dv, SLICE / 2);
    if (step.flags) load_bands(stage, factors_of(params, step, false));
    float4 earlier[1 + SUMS_BOTH][SLICE / 8];
    ROLLED_FOR (uint32_t steps = 1; step.flags; steps++) {
        float s[SCORES], dp[SCORES];
        clear(s, SCORES);
        // One loop serves both products, which halves the code.
        ROLLED_FOR (int second = 0; second <= !of_values; second++) {
            Bands after = factors_of(params, step, SUMS_BOTH || !second);
            if (second || of_values) after = bands_of_slice(after.positions, column);
            stream_scores(dp, &stage, factors_of(params, step, second), after);
            if (!second)
                UNROLLED_FOR (int i = 0; i < SCORES; i++) s[i] = dp[i];
        }
        make_gradients(params, step, s, dp);
        UNROLLED_FOR (int i = 0; i < SCORES; i++) dp[i] = of_values ? s[i] : dp[i];
        if (SUMS_BOTH) {
            Tile d_out = await_bands(&stage);
            load_bands(stage, bands_of_slice(factors_of(params, step, false).positions, column));
            add_weighted_rows(dv, 1, s, d_out, p->value_size - column);
        }
        Tile slice = await_bands(&stage);
        step = next_step(params, &taken);
        if (step.flags) load_bands(stage, factors_of(params, step, false));
        add_weighted_rows(sums, 1, dp, slice, (of_values ? p->value_size : p->head_size) - column);
        fold_after_step(earlier[0], steps, !step.flags, sums, SLICE / 2);
        if (SUMS_BOTH) fold_after_step(earlier[SUMS_BOTH], steps, !step.flags, dv, SLICE / 2);
    }
    note_lost_gradients(params, sums, SLICE / 2);
    if (SUMS_BOTH) note_lost_gradients(params, dv, SLICE / 2);
    __syncthreads();
}

INLINE RowStatistics statistics_of_step(const Params *params, Step step, float *room) {
    if (!KEYS_DOWN) return load_row_statistics(params, corner_at(params, step, 16 * my_warp(), 0), room);
    int64_t first = (int64_t)step.row_block * 2 * TILE_QUERIES;
    const float *own = params->row_blocks.statistics + first, *tangents = params->row_blocks.tangent_statistics + first;
    return RowStatistics{own, own + TILE_QUERIES, tangents, tangents + TILE_QUERIES};
}

// Likewise a slice of a gradient's tangent. The output's is `of_values` too.
INLINE void sum_tangent_slice(const Params *params, bool of_values, int column, float *sums) {
    const Problem *p = &params->problem;
    int taken = 0, columns = (of_values ? p->value_size : p->head_size) - column;
    int of_moved = of_values ? D_OUT_BY_V : Q_BY_K, of_base = JVP         ? D_OUT_BY_MOVED_V
                                                              : KEYS_DOWN ? MOVED_Q_BY_K
                                                                          : Q_BY_MOVED_K;
    bool has_base = JVP || !of_values;
    Step step = next_step(params, &taken);
    uint32_t stage = 0;
    float lse_tangents[2] = {0, 0};
    float4 earlier[SLICE / 8];
    clear(sums, SLICE / 2);
    if (step.flags) load_bands(stage, factors_of(params, step, false));
    ROLLED_FOR (uint32_t steps = 1; step.flags; steps++) {
        float base[SCORES], moved[SCORES], statistics[8];
        Corner tile = corner_at(params, step, 0, 0);
        stream_tangents(params, tile, step.flags & STEP_EDGE, statistics_of_step(params, step, statistics), !of_values,
                        &stage, bands_of_slice(factors_of_product(params, tile, of_moved).positions, column), base,
                        moved);
        if (JVP) add_to_lse_tangents(moved, lse_tangents);
        // One loop serves both fragments, which halves the code.
        ROLLED_FOR (int left = has_base; left >= 0; left--) {
            Tile slice = await_bands(&stage);
            if (!left) step = next_step(params, &taken);
            if (step.flags)
                load_bands(stage, left ? bands_of_slice(factors_of_product(params, tile, of_base).positions, column)
                                       : factors_of(params, step, false));
            add_weighted_rows(sums, 1, moved, slice, columns);
            UNROLLED_FOR (int i = 0; i < SCORES; i++) moved[i] = base[i];
        }
        fold_after_step(earlier, steps, !step.flags, sums, SLICE / 2);
    }
    if (JVP)
        finish_output_tangent(params, corner_at(params, Step{}, 16 * my_warp(), 0), lse_tangents, column, sums, SLICE);
    note_lost_gradients(params, sums, SLICE / 2);
    __syncthreads();
}
