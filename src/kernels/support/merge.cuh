// Joins attention over separate keys, and the gradient of that. One warp for each row.
#pragma once

#include "kernels/arguments.h"
#include "kernels/ptx/basics.cuh"
#include "kernels/support/jobs.h"

typedef struct {
    int64_t batch, head, row;
} Row;

INLINE float read_at(const View *view, Row at, int column) {
    return load_float(view, index_of(view, at.batch, at.head, at.row, column));
}
INLINE void write_at(const View *view, Row at, int column, float x) {
    store_float(view, index_of(view, at.batch, at.head, at.row, column), x);
}

// A part that saw no key has no weight, and whatever its output holds is ignored. FlashAttention-2 gives it +inf.
INLINE bool saw_keys(const Part *part, Row at) { return !isinf(read_at(&part->lse, at, 0)); }

INLINE float weight_of(const Part *part, Row at, float top) {
    return saw_keys(part, at) ? expf(read_at(&part->lse, at, 0) - top) : 0;
}

// The parts' weights are exp(LSE - top) / total. This is exact however coarsely a huge joined LSE is rounded.
INLINE float total_weight(const Merge *m, Row at, float *top) {
    float total = 0;
    *top = -INFINITY;
    for (int i = 0; i < m->count; i++)
        if (saw_keys(&m->parts[i], at)) *top = fmaxf(*top, read_at(&m->parts[i].lse, at, 0));
    for (int i = 0; i < m->count; i++) total += weight_of(&m->parts[i], at, *top);
    return total;
}

INLINE void join(const Merge *m, Row at) {
    float top, total = total_weight(m, at, &top);
    for (int column = lane(); column < m->columns; column += 32) {
        float sum = 0;
        for (const Part *part = m->parts; part < m->parts + m->count; part++)
            if (saw_keys(part, at)) sum = fmaf(weight_of(part, at, top), read_at(&part->out, at, column), sum);
        write_at(&m->whole.out, at, column, total == 0 ? 0 : sum / total);
    }
    if (lane() == 0) write_at(&m->whole.lse, at, 0, top + logf(total));
}

INLINE void split_gradient(const Merge *m, Row at) {
    const Part *whole = &m->whole;
    float top, total = total_weight(m, at, &top), d_lse = present(&whole->d_lse) ? read_at(&whole->d_lse, at, 0) : 0;
    for (int i = 0; i < m->count; i++) {
        const Part *part = &m->parts[i];
        float weight = weight_of(part, at, top), lead = 0;
        if (weight != 0) weight /= total;
        for (int column = lane(); column < m->columns; column += 32) {
            float d_out = read_at(&whole->d_out, at, column);
            lead = fmaf(d_out, read_at(&part->out, at, column) - read_at(&whole->out, at, column), lead);
            write_at(&part->d_out, at, column, weight == 0 ? 0 : weight * d_out);
        }
        lead = warp_sum(lead);
        if (lane() == 0) write_at(&part->d_lse, at, 0, weight == 0 ? 0 : weight * (lead + d_lse));
    }
}

KERNEL __launch_bounds__(SUPPORT_THREADS) exa_merge_rows(const __grid_constant__ Merge merge) {
    const Merge *m = &merge;
    int64_t count = (int64_t)m->batch * m->rows * m->heads, warps = SUPPORT_THREADS / 32;
    await_previous_kernel();
    for (int64_t i = blockIdx.x * warps + threadIdx.x / 32; i < count; i += gridDim.x * warps) {
        Row at = {i / m->heads / m->rows, i % m->heads, i / m->heads % m->rows};
        if (m->backward) split_gradient(m, at);
        else join(m, at);
    }
}
