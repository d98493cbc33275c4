// Combines the results of split tiles' parts, in their order: the output as a softmax does, and gradients by their sum.
#pragma once

#include "kernels/fragment/epilogue.cuh"
#include "kernels/support/unused.cuh"

typedef struct {
    int batch, head, token, column;
} Spot;

INLINE const char *in_partial(const Params *params, const View *partials, Spot at, int split, int column) {
    return element(partials, at.batch, (at.head << params->schedule.split_bits) + split, at.token, column);
}

// Returns whether they need a rescue.
INLINE bool combine_columns(const Params *params, const View *partials, const View *result, Spot at) {
    const View *statistics = &params->schedule.partials[1];
    bool weighs = !params->problem.backward;
    int count = 1 << params->schedule.split_bits;
    float top = -INFINITY, total = 0, factor = 1, lse, sums[COMBINED_COLUMNS] = {0};
    for (int split = 0; weighs && split < count; split++)
        top = fmaxf(top, *(const float *)in_partial(params, statistics, at, split, 0));
#pragma unroll 4
    for (int split = 0; split < count; split++) {
        float4 x = *(const float4 *)in_partial(params, partials, at, split, at.column);
        float2 row = weighs ? *(const float2 *)in_partial(params, statistics, at, split, 0) : make_float2(top, 0);
        float weight = weight_below(params, row.x, top), values[COMBINED_COLUMNS] = {x.x, x.y, x.z, x.w};
        total += weight * row.y;
        UNROLLED_FOR (int j = 0; j < COMBINED_COLUMNS; j++) sums[j] += weight * values[j];
    }
    if (weighs) factor = finish_row(params, at.head, top, total, &lse);
    if (weighs && at.column == 0) store_lse(&params->problem, at.batch, at.head, at.token, lse);
    char *first = element(result, at.batch, at.head, at.token, at.column);
    UNROLLED_FOR (int j = 0; j < COMBINED_COLUMNS; j += 2)
        store_pair(first, j, true, result->type == EXA_FLOAT32, result->type, sums[j] * factor, sums[j + 1] * factor);
    if (!weighs) return false;
    if (present(&params->problem.out_rest))
        UNROLLED_FOR (int j = 0; j < COMBINED_COLUMNS; j += 2)
            store_rest_of_pair(&params->problem, at.batch, at.head, at.token, at.column + j, sums + j, factor);
    return may_be_lost(sums, COMBINED_COLUMNS) && may_be_rescued(params, total);
}

INLINE uint32_t count_spots(const Params *params, int columns) {
    const Problem *p = &params->problem;
    const TileOrder *order = &params->schedule.order;
    return columns / COMBINED_COLUMNS * (order->tiles_keys ? p->keys : p->queries) * order->heads *
           (p->packed ? 1 : p->batch);
}

INLINE Spot spot_at(const Params *params, int columns, uint32_t i) {
    const TileOrder *order = &params->schedule.order;
    uint32_t chunks = columns / COMBINED_COLUMNS,
             rows = order->tiles_keys ? params->problem.keys : params->problem.queries;
    uint32_t line = i / chunks, plane = line / rows, heads = order->heads;
    return {(int)(plane / heads), (int)(plane % heads), (int)(line % rows), (int)(i % chunks) * COMBINED_COLUMNS};
}

// Returns whether something needs a rescue.
INLINE bool combine_splits(const Params *params, const View *partials, const View *result, int columns) {
    bool lost = false;
    for (uint32_t i = blockIdx.x * SUPPORT_THREADS + threadIdx.x, count = count_spots(params, columns); i < count;
         i += gridDim.x * SUPPORT_THREADS) {
        Spot at = spot_at(params, columns, i);
        if (is_used(&params->problem, params->schedule.order.tiles_keys, at.batch, at.token))
            lost |= combine_columns(params, partials, result, at);
    }
    return __any_sync(ALL_LANES, lost);
}

// Of each row, the columns that this warp has combined.
SELDOM_CALLED void rescue_splits(const Params *params) {
    const Problem *p = &params->problem;
    uint32_t count = count_spots(params, p->value_size);
    for (uint32_t first = blockIdx.x * SUPPORT_THREADS + threadIdx.x - lane(); first < count;
         first += gridDim.x * SUPPORT_THREADS)
        for (uint32_t i = first; i < min(first + 32, count); i++) {
            Spot at = spot_at(params, p->value_size, i);
            if ((i > first && at.column) || !is_used(p, false, at.batch, at.token)) continue;
            int batch = sequence_of_token(p, false, at.batch, at.token);
            Sequence s = sequence_at(p, batch);
            rescue_row(params, &s, batch, at.head, at.token - s.q_start,
                       Range{at.column, at.column + (int)(first + 32 - i) * COMBINED_COLUMNS});
        }
}

KERNEL __launch_bounds__(SUPPORT_THREADS, 4) exa_combine_splits(const __grid_constant__ Params params) {
    const Problem *p = &params.problem;
    const View *partials = params.schedule.partials;
    await_previous_kernel();
    if (params.schedule.order.tiles_keys) {
        ROLLED_FOR (int i = 0; i < 2; i++)
            combine_splits(&params, partials + i, i ? &p->dv : &p->dk, i ? p->value_size : p->head_size);
    } else if (combine_splits(&params, partials, p->backward ? &p->dq : &p->out,
                              p->backward ? p->head_size : p->value_size)) {
        rescue_splits(&params);
    }
}
