// Combines the splits of tiles in a fixed order: the output as a softmax does, and gradients by their sum. The CTAs of
// all of a tile's partials share its lines.
//
// A short call waits for this, so the work is spread thinly: a lane has four columns of a few splits, and the more
// warps there are for a line, the fewer columns each has.
#pragma once

#include "kernels/fragment/epilogue.cuh"
#include "kernels/support/audit.cuh"

enum { PARTIALS_IN_FLIGHT = 4, COMBINE_WARPS = COMBINE_THREADS / 32 };

typedef struct {
    float top, total, sums[4];
} Combined;

// Takes every `stride`-th split, from `first`.
INLINE Combined sum_partials(const Params *params, const Partials *all, bool weighs, const Partial *partial, int line,
                             int column, int first, int stride) {
    Combined combined = {-INFINITY};
    int count = column < all->columns ? partial->splits : 0;
    ROLLED_FOR (int base = first; base == first || base < count; base += PARTIALS_IN_FLIGHT * stride) {
        float2 statistics[PARTIALS_IN_FLIGHT];
        float4 x[PARTIALS_IN_FLIGHT];
        UNROLLED_FOR (int i = 0; i < PARTIALS_IN_FLIGHT; i++) {
            int n = base + i * stride, kept = partial_of_split(all, partial->first_partial, n) * all->lines + line;
            statistics[i] = weighs && n < count ? ((const float2 *)all->statistics)[kept] : make_float2(-INFINITY, 0);
            x[i] = n < count ? *(const float4 *)(all->values + (kept * all->columns + column)) : float4{};
        }
        UNROLLED_FOR (int i = 0; i < PARTIALS_IN_FLIGHT; i++) {
            float top = fmaxf(combined.top, statistics[i].x), values[4] = {x[i].x, x[i].y, x[i].z, x[i].w};
            float earlier = weighs ? weight_below(params, combined.top, top) : 1;
            float own = weighs ? weight_below(params, statistics[i].x, top) : 1;
            combined.top = top, combined.total = fold(combined.total, earlier, statistics[i].y, own);
            UNROLLED_FOR (int j = 0; j < 4; j++) combined.sums[j] = fold(combined.sums[j], earlier, values[j], own);
        }
    }
    return combined;
}

// Lanes that are `width` apart have the same columns.
INLINE void combine_lanes(const Params *params, bool weighs, int width, Combined *combined) {
    ROLLED_FOR (; width < 32; width *= 2) {
        float top = fmaxf(combined->top, __shfl_xor_sync(ALL_LANES, combined->top, width));
        float weight = weighs ? weight_below(params, combined->top, top) : 1;
        combined->top = top, combined->total *= weight;
        combined->total += __shfl_xor_sync(ALL_LANES, combined->total, width);
        UNROLLED_FOR (int j = 0; j < 4; j++)
            combined->sums[j] *= weight, combined->sums[j] += __shfl_xor_sync(ALL_LANES, combined->sums[j], width);
    }
}

// How a tile's tasks are dealt to warps. A task is some columns of one line.
typedef struct {
    int depth, across,
        per_line;            // as logarithms: the lanes that share four columns, those side by side, and a line's tasks
    int first, apart, count; // this warp's tasks among all
} Spread;

INLINE int ceil_log2(int x) { return 32 - __clz(max(x, 1) - 1); }

// `share` says which of the partial's CTAs this is.
INLINE Spread spread_of(const Params *params, const Partials *all, const Partial *partial, int share) {
    int height = all->height,
        lines = min(((partial->rows - 1 | height - 1) + 1) * all->pack - partial->first, all->lines);
    int sharing = combine_share_bits(all), ctas = max(partial->splits, 1) << sharing;
    int wide = ceil_log2(all->columns / 4),
        spare = highest_bit(ctas * COMBINE_WARPS) - ceil_log2(lines) - max(wide - 5, 0);
    int depth = max(min(min(ceil_log2((partial->splits + PARTIALS_IN_FLIGHT - 1) / PARTIALS_IN_FLIGHT), spare), 4), 0);
    if (params->problem.batch_invariant) depth = 0; // one lane folds all splits in turn
    int per_line = max(wide - (5 - depth), 0);
    return {depth,
            5 - depth,
            per_line,
            uniform((partial->split << sharing) + share + threadIdx.x / 32 * ctas),
            COMBINE_WARPS * ctas,
            lines << per_line};
}

typedef struct {
    int line, column;
    HeadRow at;
} Task;

INLINE Task task_at(const Partials *all, const Partial *partial, Spread spread, int n) {
    int line = n >> spread.per_line;
    return {line, (int)(4 * (n & low_bits(spread.per_line)) << spread.across),
            locate_line(all->pack, all->height, partial->plane, partial->first + line)};
}

INLINE void store_four(const View *view, const Partial *partial, HeadRow at, int column, bool writes, const float *x,
                       float factor) {
    bool wide = view->type == EXA_FLOAT32;
    char *first =
        view->data + index_of(view, partial->batch, at.head, partial->start + at.row, column) * (wide ? 4 : 2);
    UNROLLED_FOR (int j = 0; j < 4; j += 2)
        store_pair(first, j, writes, wide, view->type, x[j] * factor, x[j + 1] * factor);
}

// Returns whether it needs a rescue.
INLINE bool store_combined_output(const Params *params, const Partial *partial, HeadRow at, int column, bool writes,
                                  const Combined *combined) {
    const Problem *p = &params->problem;
    int token = partial->start + at.row;
    float lse, factor = writes ? finish_row(params, at.head, combined->top, combined->total, &lse) : 0;
    if (writes && column == 0) store_lse(p, partial->batch, at.head, token, lse);
    store_four(&p->out, partial, at, column, writes, combined->sums, factor);
    if (RARELY(present(&p->out_rest)) && writes)
        UNROLLED_FOR (int j = 0; j < 4; j += 2)
            store_rest_of_pair(p, partial->batch, at.head, token, column + j, combined->sums + j, factor);
    return writes && may_be_lost(combined->sums, 4) && may_be_rescued(params, combined->total);
}

// Returns whether something needs a rescue.
INLINE bool combine_share(const Params *params, const Partials *all, bool weighs, const Partial *partial, int share) {
    const Problem *p = &params->problem;
    Spread spread = spread_of(params, all, partial, share);
    bool lost = false;
    ROLLED_FOR (int n = spread.first; n < spread.count; n += spread.apart) {
        Task task = task_at(all, partial, spread, n);
        if (task.at.row >= partial->rows) continue;
        int column = task.column + 4 * (lane() & low_bits(spread.across)), first_split = lane() >> spread.across;
        Combined combined =
            sum_partials(params, all, weighs, partial, task.line, column, first_split, 1 << spread.depth);
        __syncwarp();
        combine_lanes(params, weighs, 1 << spread.across, &combined);
        bool writes = partial->splits && first_split == 0 && column < all->columns, is_dv = column >= p->head_size;
        if (weighs) lost |= store_combined_output(params, partial, task.at, column, writes, &combined);
        else if (is_dv) store_four(&p->dv, partial, task.at, column - p->head_size, writes, combined.sums, 1);
        else store_four(all->summed == OF_DQ ? &p->dq : &p->dk, partial, task.at, column, writes, combined.sums, 1);
    }
    return __any_sync(ALL_LANES, lost);
}

// A unit is one CTA's share of one partial. A pool's CTAs take its units in turn.
typedef struct {
    uint32_t first, apart;
} Units;

INLINE Units units_of_cta(const Combining *job, int pool) {
    uint32_t first_cta = pool ? job->ends[0] : 0;
    return {blockIdx.x - first_cta, job->ends[pool] - first_cta};
}

INLINE bool is_unit(const Partials *all, uint32_t unit) {
    return unit >> combine_share_bits(all) < (uint32_t)(all->used ? *all->used : all->count);
}

// Looks again at all that this warp has stored.
SELDOM_CALLED void rescue_units(const Combining *job) {
    const Params *params = &job->params;
    const Partials *all = &job->pools[blockIdx.x >= job->ends[0]];
    Units units = units_of_cta(job, blockIdx.x >= job->ends[0]);
    ROLLED_FOR (uint32_t unit = units.first; is_unit(all, unit); unit += units.apart) {
        const Partial *partial = &all->records[unit >> combine_share_bits(all)];
        if (!partial->splits) continue;
        Spread spread = spread_of(params, all, partial, unit & low_bits(combine_share_bits(all)));
        Sequence s = sequence_at(&params->problem, partial->batch);
        ROLLED_FOR (int n = spread.first; n < spread.count; n += spread.apart) {
            Task task = task_at(all, partial, spread, n);
            if (task.at.row < partial->rows)
                rescue_row(params, &s, partial->batch, task.at.head, task.at.row,
                           Range{task.column, task.column + (4 << spread.across)}, true, true);
        }
    }
}

// Returns whether something needs a rescue. `pool` is a constant, so that its fields take no registers.
INLINE bool combine_pool(const Combining *job, int pool, bool weighs) {
    const Partials *all = &job->pools[pool];
    Units units = units_of_cta(job, pool);
    int sharing = combine_share_bits(all);
    bool lost = false;
    // A first round with nothing to combine fetches the instructions while the previous kernel still runs.
    Partial partial = {0, 0, 0, 1};
    ROLLED_FOR (bool has_work = weighs, is_real = false;; is_real = true) {
        if (has_work)
            lost |= combine_share(&job->params, all, weighs, &partial, is_real ? units.first & low_bits(sharing) : 0);
        if (is_real) units.first += units.apart;
        else await_previous_kernel();
        if (!is_unit(all, units.first)) return lost;
        partial = all->records[units.first >> sharing], has_work = partial.splits;
    }
}

KERNEL __launch_bounds__(COMBINE_THREADS, 8) exa_combine(const __grid_constant__ Combining job) {
    if (blockIdx.x >= job.ends[1]) {
        await_previous_kernel();
        return audit_sequences(&job.params.problem, blockIdx.x - job.ends[1], gridDim.x - job.ends[1]);
    }
    if (RARELY(blockIdx.x < job.ends[0] ? combine_pool(&job, 0, true) : combine_pool(&job, 1, true)))
        rescue_units(&job);
}

KERNEL __launch_bounds__(COMBINE_THREADS, 8) exa_combine_gradients(const __grid_constant__ Combining job) {
    if (blockIdx.x < job.ends[0]) combine_pool(&job, 0, false);
    else combine_pool(&job, 1, false);
}
