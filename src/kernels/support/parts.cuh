// Joins the results of split tiles' parts, in their order: the output as a softmax does, and gradients by their sum.
#pragma once

#include "kernels/fragment/finish.cuh"
#include "kernels/support/unused.cuh"

typedef struct {
    int batch, head, token, column;
} Spot;

INLINE const char *in_part(const Work *work, const View *parts, Spot at, int part, int column) {
    return element(parts, at.batch, (at.head << work->schedule.part_bits) + part, at.token, column);
}

INLINE void join_columns(const Work *work, const View *parts, const View *result, Spot at) {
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
}

INLINE void join_parts(const Work *work, const View *parts, const View *result, int columns) {
    const Problem *p = &work->problem;
    bool of_keys = work->schedule.order.tiles_keys;
    uint32_t pieces = columns / PART_COLUMNS, rows = of_keys ? p->keys : p->queries, heads = work->schedule.order.heads;
    uint32_t count = pieces * rows * heads * (p->packed ? 1 : p->batch);
    for (uint32_t i = blockIdx.x * SUPPORT_THREADS + threadIdx.x; i < count; i += gridDim.x * SUPPORT_THREADS) {
        uint32_t line = i / pieces, plane = line / rows;
        Spot at = {(int)(plane / heads), (int)(plane % heads), (int)(line % rows), (int)(i % pieces) * PART_COLUMNS};
        if (is_used(p, of_keys, at.batch, at.token)) join_columns(work, parts, result, at);
    }
}

KERNEL __launch_bounds__(SUPPORT_THREADS, 4) exa_join_parts(const __grid_constant__ Work work) {
    const Problem *p = &work.problem;
    const View *parts = work.schedule.parts;
    await_previous_kernel();
    if (!work.schedule.order.tiles_keys)
        return join_parts(&work, parts, p->backward ? &p->dq : &p->out, p->backward ? p->head_size : p->value_size);
    ROLLED_FOR (int i = 0; i < 2; i++)
        join_parts(&work, parts + i, i ? &p->dv : &p->dk, i ? p->value_size : p->head_size);
}
