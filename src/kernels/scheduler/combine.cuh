// Combines the splits of tiles in a fixed order: the output as a softmax does, and gradients by their sum. The CTAs of
// all of a tile's partials share its lines.
//
// A short call waits for this, so the work is spread thinly: a lane has eight columns of a few splits, and the more
// threads there are for a line, the fewer splits each has.
#pragma once

#include "kernels/fragment/epilogue.cuh"
#include "kernels/support/audit.cuh"

enum { PARTIALS_IN_FLIGHT = 4 };

typedef struct {
    float top, total, sums[COLUMN_MULTIPLE];
} Combined;

// How a tile is dealt to warps. A piece is eight columns of one line, and a task as many pieces as a warp takes at
// once.
typedef struct {
    int depth, per_line;     // as logarithms: the lanes that share a piece, and a line's pieces
    int first, apart, count; // this warp's tasks among all
} Spread;

// Lanes with the same piece take its splits in turn.
INLINE Combined sum_partials(const Params *params, const Partials *all, bool weighs, const Partial *partial, int line,
                             int column, bool exists, int depth) {
    Combined combined = {-INFINITY};
    ROLLED_FOR (int base = 0; base < partial->splits; base += PARTIALS_IN_FLIGHT << depth) {
        float2 statistics[PARTIALS_IN_FLIGHT];
        float4 x[PARTIALS_IN_FLIGHT][2];
        UNROLLED_FOR (int i = 0; i < PARTIALS_IN_FLIGHT; i++) {
            if (i == 2 && base + (i << depth) >= partial->splits) break;
            int n = base + (i << depth) + (lane() >> (5 - depth));
            int kept = partial_of_split(all, partial->first_partial, n) * all->lines + line;
            bool is_real = exists && n < partial->splits;
            statistics[i] = weighs && is_real ? ((const float2 *)all->statistics)[kept] : make_float2(-INFINITY, 0);
            UNROLLED_FOR (int j = 0; j < 2; j++)
                x[i][j] = is_real ? ((const float4 *)(all->values + (kept * all->columns + column)))[j] : float4{};
        }
        UNROLLED_FOR (int i = 0; i < PARTIALS_IN_FLIGHT; i++) {
            if (i == 2 && base + (i << depth) >= partial->splits) break;
            float top = fmaxf(combined.top, statistics[i].x);
            float values[] = {x[i][0].x, x[i][0].y, x[i][0].z, x[i][0].w, x[i][1].x, x[i][1].y, x[i][1].z, x[i][1].w};
            float earlier = weighs ? weight_below(params, combined.top, top) : 1;
            float own = weighs ? weight_below(params, statistics[i].x, top) : 1;
            combined.top = top, combined.total = fold(combined.total, earlier, statistics[i].y, own);
            UNROLLED_FOR (int j = 0; j < COLUMN_MULTIPLE; j++)
                combined.sums[j] = fold(combined.sums[j], earlier, values[j], own);
        }
    }
    return combined;
}

// Lanes that are `width` apart have the same piece.
INLINE void combine_lanes(const Params *params, bool weighs, int width, Combined *combined) {
    ROLLED_FOR (; width < 32; width *= 2) {
        float top = fmaxf(combined->top, __shfl_xor_sync(ALL_LANES, combined->top, width));
        float weight = weighs ? weight_below(params, combined->top, top) : 1;
        combined->top = top, combined->total *= weight;
        combined->total += __shfl_xor_sync(ALL_LANES, combined->total, width);
        UNROLLED_FOR (int j = 0; j < COLUMN_MULTIPLE; j++)
            combined->sums[j] *= weight, combined->sums[j] += __shfl_xor_sync(ALL_LANES, combined->sums[j], width);
    }
}

INLINE int ceil_log2(int x) { return 32 - __clz(max(x, 1) - 1); }

// A tile with fewer rows than a fragment has them at the start of each. Only those count as lines here.
INLINE int bits_of_rows(const Partials *all, const Partial *partial) {
    return ceil_log2(min(partial->rows, all->height));
}

// `share` says which of the partial's CTAs this is.
INLINE Spread spread_of(const Params *params, const Partials *all, const Partial *partial, int share) {
    int height = all->height,
        lines = min(((partial->rows - 1 | height - 1) + 1) * all->pack - partial->first, all->lines);
    lines = lines >> highest_bit(height) << bits_of_rows(all, partial);
    int sharing = combine_share_bits(all), ctas = partial->splits << sharing;
    int per_line = ceil_log2(all->columns / COLUMN_MULTIPLE);
    int spare = highest_bit(ctas * COMBINE_THREADS) - ceil_log2(lines) - per_line;
    int depth = max(min(min(ceil_log2((partial->splits + PARTIALS_IN_FLIGHT - 1) / PARTIALS_IN_FLIGHT), spare), 4), 0);
    if (params->problem.batch_invariant) depth = 0; // one lane folds all splits in turn
    return {depth, per_line, uniform((partial->split << sharing) + share + threadIdx.x / 32 * ctas),
            COMBINE_THREADS / 32 * ctas, ((lines << (per_line + depth)) + 31) / 32};
}

typedef struct {
    int line, column;
    HeadRow at;
    bool exists;
} Piece;

// The i-th of a task.
INLINE Piece piece_at(const Partials *all, const Partial *partial, Spread spread, int task, int i) {
    int n = (task << (5 - spread.depth)) + i, counted = n >> spread.per_line, bits = bits_of_rows(all, partial);
    Piece piece = {(int)((counted >> bits) * all->height + (counted & low_bits(bits))),
                   (int)(COLUMN_MULTIPLE * (n & low_bits(spread.per_line)))};
    piece.at = locate_line(all->pack, all->height, partial->plane, partial->first + piece.line);
    piece.exists = piece.line < all->lines && piece.at.row < partial->rows && piece.column < all->columns;
    return piece;
}

INLINE void store_piece(const View *view, const Partial *partial, HeadRow at, int column, bool writes,
                        const float *sums, float factor) {
    int64_t index = index_of(view, partial->batch, at.head, partial->start + at.row, 0) + column;
    float x[COLUMN_MULTIPLE];
    UNROLLED_FOR (int j = 0; j < COLUMN_MULTIPLE; j++) x[j] = sums[j] * factor;
    if (view->type == EXA_FLOAT32) {
        float4 *to = (float4 *)((float *)view->data + index);
        if (writes) to[0] = make_float4(x[0], x[1], x[2], x[3]), to[1] = make_float4(x[4], x[5], x[6], x[7]);
        return;
    }
    uint4 pairs = {pack_pair(view->type, x[0], x[1]), pack_pair(view->type, x[2], x[3]),
                   pack_pair(view->type, x[4], x[5]), pack_pair(view->type, x[6], x[7])};
    if (writes) *(uint4 *)((uint16_t *)view->data + index) = pairs;
}

// Returns whether it needs a rescue.
INLINE bool store_combined_output(const Params *params, const Partial *partial, Piece piece, bool writes,
                                  const Combined *combined) {
    const Problem *p = &params->problem;
    int head = piece.at.head, token = partial->start + piece.at.row;
    float lse, factor = writes ? finish_row(params, head, combined->top, combined->total, &lse) : 0;
    if (writes && piece.column == 0) {
        store_lse(p, partial->batch, head, token, lse);
        store_maximum(params, partial->batch, head, token, combined->top, lse);
    }
    store_piece(&p->out, partial, piece.at, piece.column, writes, combined->sums, factor);
    if (RARELY(present(&p->out_rest)) && writes)
        UNROLLED_FOR (int j = 0; j < COLUMN_MULTIPLE; j += 2)
            store_rest_of_pair(p, partial->batch, head, token, piece.column + j, combined->sums + j, factor);
    return writes && may_be_lost(combined->sums, COLUMN_MULTIPLE) && may_be_rescued(params, combined->total);
}

// Returns whether something needs a rescue.
INLINE bool combine_share(const Params *params, const Partials *all, bool weighs, const Partial *partial, int share) {
    const Problem *p = &params->problem;
    Spread spread = spread_of(params, all, partial, share);
    bool lost = false;
    ROLLED_FOR (int task = spread.first; task < spread.count; task += spread.apart) {
        int across = 32 >> spread.depth;
        Piece piece = piece_at(all, partial, spread, task, lane() & (across - 1));
        Combined combined =
            sum_partials(params, all, weighs, partial, piece.line, piece.column, piece.exists, spread.depth);
        __syncwarp();
        combine_lanes(params, weighs, across, &combined);
        bool writes = piece.exists && lane() < across, is_dv = piece.column >= p->head_size;
        if (weighs) lost |= store_combined_output(params, partial, piece, writes, &combined);
        else
            store_piece(is_dv                  ? &p->dv
                        : all->summed == OF_DQ ? &p->dq
                                               : &p->dk,
                        partial, piece.at, piece.column - (is_dv ? p->head_size : 0), writes, combined.sums, 1);
    }
    return __any_sync(ALL_LANES, lost);
}

// A unit is one CTA's share of one partial. A pool's CTAs take its units in turn.
typedef struct {
    uint32_t first, apart;
} Units;

INLINE Units units_of_cta(const Combining *job, int pool) {
    return {blockIdx.x - job->starts[pool], job->starts[pool + 1] - job->starts[pool]};
}

INLINE bool is_unit(const Partials *all, uint32_t unit) {
    return unit >> combine_share_bits(all) < (uint32_t)(all->used ? *all->used : all->count);
}

// Looks again at all that this warp has stored.
SELDOM_CALLED void rescue_units(const Combining *job) {
    const Params *params = &job->params;
    const Partials *all = &job->pools[blockIdx.x >= job->starts[1]];
    Units units = units_of_cta(job, blockIdx.x >= job->starts[1]);
    ROLLED_FOR (uint32_t unit = units.first; is_unit(all, unit); unit += units.apart) {
        const Partial *partial = &all->records[unit >> combine_share_bits(all)];
        if (!partial->splits) continue;
        Spread spread = spread_of(params, all, partial, unit & low_bits(combine_share_bits(all)));
        Sequence s = sequence_at(&params->problem, partial->batch);
        int across = 32 >> spread.depth, together = min(across, 1 << spread.per_line); // in one line
        ROLLED_FOR (int task = spread.first; task < spread.count; task += spread.apart)
            ROLLED_FOR (int i = 0; i < across; i += together) {
                Piece piece = piece_at(all, partial, spread, task, i);
                if (piece.exists)
                    rescue_row(params, &s, partial->batch, piece.at.head, piece.at.row,
                               Range{piece.column, piece.column + COLUMN_MULTIPLE * together}, true, true, true);
            }
    }
}

// Returns whether something needs a rescue. `pool` is a constant, so that its fields take no registers.
INLINE bool combine_pool(const Combining *job, int pool, bool weighs) {
    const Partials *all = &job->pools[pool];
    Units units = units_of_cta(job, pool);
    int sharing = combine_share_bits(all);
    bool lost = false;
    await_previous_kernel();
    ROLLED_FOR (uint32_t unit = units.first; is_unit(all, unit); unit += units.apart) {
        Partial partial = all->records[unit >> sharing];
        if (partial.splits) lost |= combine_share(&job->params, all, weighs, &partial, unit & low_bits(sharing));
    }
    return lost;
}

KERNEL __launch_bounds__(COMBINE_THREADS, COMBINING_CTAS) exa_combine(const __grid_constant__ Combining job) {
    if (blockIdx.x < job.starts[0]) {
        if (!job.follows_decoding) await_previous_kernel();
        audit_sequences(&job.params.problem, blockIdx.x, job.starts[0]);
        return await_previous_kernel();
    }
    if (RARELY(blockIdx.x < job.starts[1] ? combine_pool(&job, 0, true) : combine_pool(&job, 1, true)))
        rescue_units(&job);
}

KERNEL __launch_bounds__(COMBINE_THREADS, COMBINING_CTAS) exa_combine_gradients(const __grid_constant__ Combining job) {
    if (blockIdx.x < job.starts[1]) combine_pool(&job, 0, false);
    else combine_pool(&job, 1, false);
}
