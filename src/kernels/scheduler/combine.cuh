// Combines the pieces of tiles whose keys were split, in a fixed order. One CTA for each room; the rooms that hold a
// tile's pieces share its lines.
//
// A short call waits for this, so the work is spread thinly: a lane has four columns of a few pieces, and the more
// pieces there are, the fewer columns a warp has.
#pragma once

#include "kernels/fragment/epilogue.cuh"
#include "kernels/support/audit.cuh"
#include "schedule/stream_k.h"

enum { PARTIALS_IN_FLIGHT = 4 };

typedef struct {
    float top, total, sums[4];
} Combined;

// Takes every `stride`-th piece, from `first`.
INLINE Combined sum_partials(const Params *params, const Partial *partial, int line, int column, int first,
                             int stride) {
    const StreamK *stream_k = &params->stream_k;
    Combined combined = {-INFINITY};
    int count = column < params->problem.value_size ? partial->count : 0;
    ROLLED_FOR (int base = first; base == first || base < count; base += PARTIALS_IN_FLIGHT * stride) {
        float2 statistics[PARTIALS_IN_FLIGHT];
        float4 x[PARTIALS_IN_FLIGHT];
        float top = combined.top;
        UNROLLED_FOR (int i = 0; i < PARTIALS_IN_FLIGHT; i++) {
            int n = base + i * stride,
                kept = partial_of_split(&stream_k->order, partial->first_partial, n) * stream_k->rows + line;
            statistics[i] = n < count ? ((const float2 *)stream_k->statistics)[kept] : make_float2(-INFINITY, 0);
            x[i] =
                n < count ? *(const float4 *)(stream_k->sums + (kept * params->problem.value_size + column)) : float4{};
            top = fmaxf(top, statistics[i].x);
        }
        float shrink = weight_below(params, combined.top, top);
        combined.top = top, combined.total *= shrink;
        UNROLLED_FOR (int j = 0; j < 4; j++) combined.sums[j] *= shrink;
        UNROLLED_FOR (int i = 0; i < PARTIALS_IN_FLIGHT; i++) {
            float weight = weight_below(params, statistics[i].x, top), values[4] = {x[i].x, x[i].y, x[i].z, x[i].w};
            combined.total += weight * statistics[i].y;
            UNROLLED_FOR (int j = 0; j < 4; j++) combined.sums[j] += weight * values[j];
        }
    }
    return combined;
}

// Lanes that are `width` apart have the same columns.
INLINE void combine_lanes(const Params *params, int width, Combined *combined) {
    ROLLED_FOR (; width < 32; width *= 2) {
        float top = fmaxf(combined->top, __shfl_xor_sync(ALL_LANES, combined->top, width));
        float weight = weight_below(params, combined->top, top);
        combined->top = top, combined->total *= weight,
        combined->total += __shfl_xor_sync(ALL_LANES, combined->total, width);
        UNROLLED_FOR (int j = 0; j < 4; j++)
            combined->sums[j] *= weight, combined->sums[j] += __shfl_xor_sync(ALL_LANES, combined->sums[j], width);
    }
}

// Powers of two, as their logarithms: the lanes that share four columns, those side by side, and a line's tasks.
typedef struct {
    int depth, across, partials;
} Spread;

INLINE Spread spread_of(const Params *params, const Partial *partial) {
    int depth = min(32 - __clz(max(partial->count - 1, 0) / PARTIALS_IN_FLIGHT), 4), across = 5 - depth;
    return {depth, across, max(32 - __clz(params->problem.value_size / 4 - 1) - across, 0)};
}

// A warp's task is some columns of one line.
typedef struct {
    int line, head, row, column;
} Task;

INLINE Task task_at(const Params *params, const Partial *partial, Spread spread, int n) {
    uint32_t line = n >> spread.partials, place = partial->first + line, group = params->group;
    return {(int)line, (int)(partial->kv_head * group + place % group), (int)(place / group),
            (int)(4 * (n & low_bits(spread.partials)) << spread.across)};
}

#define FOR_OWN_TASKS(n, partial, spread)                                                                              \
    ROLLED_FOR (int apart = max((partial)->count, 1), n = uniform((partial)->rank + threadIdx.x / 32 * apart);         \
                n < (partial)->lines << (spread).partials; n += COMBINE_THREADS / 32 * apart)

// Returns whether something needs a rescue.
INLINE bool combine_partials(const Params *params, const Partial *partial) {
    const Problem *p = &params->problem;
    Spread spread = spread_of(params, partial);
    bool lost = false;
    FOR_OWN_TASKS (n, partial, spread) {
        Task task = task_at(params, partial, spread, n);
        int head = task.head, token = partial->q_start + task.row;
        int column = task.column + 4 * (lane() & low_bits(spread.across)), first_split = lane() >> spread.across;
        Combined combined = sum_partials(params, partial, task.line, column, first_split, 1 << spread.depth);
        __syncwarp();
        combine_lanes(params, 1 << spread.across, &combined);
        bool writes = partial->count && first_split == 0 && column < p->value_size, wide = p->out.type == EXA_FLOAT32;
        float lse, factor = writes ? finish_row(params, head, combined.top, combined.total, &lse) : 0;
        if (writes && column == 0) store_lse(p, partial->batch, head, token, lse);
        char *first = p->out.data + index_of(&p->out, partial->batch, head, token, column) * (wide ? 4 : 2);
        UNROLLED_FOR (int j = 0; j < 4; j += 2)
            store_pair(first, j, writes, wide, p->type, combined.sums[j] * factor, combined.sums[j + 1] * factor);
        if (RARELY(present(&p->out_rest)) && writes)
            UNROLLED_FOR (int j = 0; j < 4; j += 2)
                store_rest_of_pair(p, partial->batch, head, token, column + j, combined.sums + j, factor);
        lost |= writes && may_be_lost(combined.sums, 4) && may_be_rescued(params, combined.total);
    }
    return __any_sync(ALL_LANES, lost);
}

SELDOM_CALLED void rescue_combined(const Params *params) {
    const Partial *partial = &params->stream_k.partials[blockIdx.x];
    Spread spread = spread_of(params, partial);
    Sequence s = sequence_at(&params->problem, partial->batch);
    FOR_OWN_TASKS (n, partial, spread) {
        Task task = task_at(params, partial, spread, n);
        rescue_row(params, &s, partial->batch, task.head, task.row,
                   Range{task.column, task.column + (4 << spread.across)});
    }
}

KERNEL __launch_bounds__(COMBINE_THREADS, 8) exa_combine(const __grid_constant__ Params params) {
    uint32_t auditors = sequence_auditors(&params.problem), rooms = gridDim.x - auditors;
    // A first round with nothing to combine fetches the instructions while the decoding kernel still runs.
    Partial partial = {0, 0, 0, 0, 1};
    ROLLED_FOR (int round = 0; blockIdx.x < rooms; round++) {
        if (RARELY(combine_partials(&params, &partial))) return rescue_combined(&params);
        if (round) return;
        await_previous_kernel();
        const int4 *record = (const int4 *)&params.stream_k.partials[blockIdx.x];
        int4 halves[2] = {record[0], record[1]};
        memcpy(&partial, halves, sizeof partial);
        if (!partial.count) return;
    }
    await_previous_kernel();
    audit_sequences(&params.problem, blockIdx.x - rooms, auditors);
}
