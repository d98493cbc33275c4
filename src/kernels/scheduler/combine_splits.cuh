// Joins the results of split tiles' parts, in their order: the output as a softmax does, and gradients by their sum.
#pragma once

#include "kernels/fragment/epilogue.cuh"
#include "kernels/support/unused.cuh"

typedef struct {
    int batch, head, token, column;
} Spot;

INLINE const char *in_part(const Work *work, const View *parts, Spot at, int part, int column) {
    return element(parts, at.batch, (at.head << work->schedule.part_bits) + part, at.token, column);
}

// Returns whether they need a rescue.
INLINE bool join_columns(const Work *work, const View *parts, const View *result, Spot at) {
    const View *statistics = &work->schedule.parts[1];
    bool weighs = !work->problem.backward;
    int count = 1 << work->schedule.part_bits;
    float top = -INFINITY, total = 0, factor = 1, lse, sums[PART_COLUMNS] = {0};
    for (int part = 0; weighs && part < count; part++)
        top = fmaxf(top, *(const float *)in_part(work, statistics, at, part, 0));
#pragma unroll 4
    for (int part = 0; part < count; part++) {
        float4 x = *(const float4 *)in_part(work, parts, at, part, at.column);
        float2 row = weighs ? *(const float2 *)in_part(work, statistics, at, part, 0) : make_float2(top, 0);
        float weight = weight_below(work, row.x, top), values[PART_COLUMNS] = {x.x, x.y, x.z, x.w};
        total += weight * row.y;
        UNROLLED_FOR (int j = 0; j < PART_COLUMNS; j++) sums[j] += weight * values[j];
    }
    if (weighs) factor = finish_row(work, at.head, top, total, &lse);
    if (weighs && at.column == 0) store_lse(&work->problem, at.batch, at.head, at.token, lse);
    char *first = element(result, at.batch, at.head, at.token, at.column);
    UNROLLED_FOR (int j = 0; j < PART_COLUMNS; j += 2)
        store_pair(first, j, true, result->type == EXA_FLOAT32, result->type, sums[j] * factor, sums[j + 1] * factor);
    if (!weighs) return false;
    if (present(&work->problem.out_rest))
        UNROLLED_FOR (int j = 0; j < PART_COLUMNS; j += 2)
            store_rest_of_pair(&work->problem, at.batch, at.head, at.token, at.column + j, sums + j, factor);
    return may_be_lost(sums, PART_COLUMNS) && may_be_rescued(work, total);
}

INLINE uint32_t count_spots(const Work *work, int columns) {
    const Problem *p = &work->problem;
    const TileOrder *order = &work->schedule.order;
    return columns / PART_COLUMNS * (order->tiles_keys ? p->keys : p->queries) * order->heads *
           (p->packed ? 1 : p->batch);
}

INLINE Spot spot_at(const Work *work, int columns, uint32_t i) {
    const TileOrder *order = &work->schedule.order;
    uint32_t pieces = columns / PART_COLUMNS, rows = order->tiles_keys ? work->problem.keys : work->problem.queries;
    uint32_t line = i / pieces, plane = line / rows, heads = order->heads;
    return {(int)(plane / heads), (int)(plane % heads), (int)(line % rows), (int)(i % pieces) * PART_COLUMNS};
}

// Returns whether something needs a rescue.
INLINE bool join_parts(const Work *work, const View *parts, const View *result, int columns) {
    bool lost = false;
    for (uint32_t i = blockIdx.x * SUPPORT_THREADS + threadIdx.x, count = count_spots(work, columns); i < count;
         i += gridDim.x * SUPPORT_THREADS) {
        Spot at = spot_at(work, columns, i);
        if (is_used(&work->problem, work->schedule.order.tiles_keys, at.batch, at.token))
            lost |= join_columns(work, parts, result, at);
    }
    return __any_sync(ALL_LANES, lost);
}

// Of each row, the columns that this warp has joined.
SELDOM_CALLED void rescue_parts(const Work *work) {
    const Problem *p = &work->problem;
    uint32_t count = count_spots(work, p->value_size);
    for (uint32_t first = blockIdx.x * SUPPORT_THREADS + threadIdx.x - lane(); first < count;
         first += gridDim.x * SUPPORT_THREADS)
        for (uint32_t i = first; i < min(first + 32, count); i++) {
            Spot at = spot_at(work, p->value_size, i);
            if ((i > first && at.column) || !is_used(p, false, at.batch, at.token)) continue;
            int batch = sequence_of_token(p, false, at.batch, at.token);
            Sequence s = sequence_at(p, batch);
            rescue_row(work, &s, batch, at.head, at.token - s.q_start,
                       Range{at.column, at.column + (int)(first + 32 - i) * PART_COLUMNS});
        }
}

KERNEL __launch_bounds__(SUPPORT_THREADS, 4) exa_join_parts(const __grid_constant__ Work work) {
    const Problem *p = &work.problem;
    const View *parts = work.schedule.parts;
    await_previous_kernel();
    if (work.schedule.order.tiles_keys) {
        ROLLED_FOR (int i = 0; i < 2; i++)
            join_parts(&work, parts + i, i ? &p->dv : &p->dk, i ? p->value_size : p->head_size);
    } else if (join_parts(&work, parts, p->backward ? &p->dq : &p->out, p->backward ? p->head_size : p->value_size)) {
        rescue_parts(&work);
    }
}
