// Finding results that are not finite, for core/rescue/.
#pragma once

#include "core/rescue/output.h"
#include "kernels/arguments.h"
#include "kernels/ptx/basics.cuh"

// A small kernel calls its rescue as a function, which may spill where the kernel may not.
#define SELDOM_CALLED static __device__ __noinline__

// It may also say so of numbers past 2^60, which costs only a second look.
INLINE bool may_be_lost(const float *x, int count) {
    float sums[4] = {-0.0f, -0.0f, -0.0f, -0.0f};
    UNROLLED_FOR (int i = 0; i < count; i += 2) sums[i / 2 % 4] = fmaf(x[i], x[i + 1], sums[i / 2 % 4]);
    return !isfinite(sums[0] + sums[1] + (sums[2] + sums[3]));
}

// A row whose sum of weights is NaN has seen a NaN, unless a bias of -inf was to hide it.
INLINE bool may_be_rescued(const Work *work, float sum) { return !isnan(sum) || present(&work->problem.bias); }

// A whole warp calls it, once its stores of these columns can be read.
INLINE void rescue_row(const Work *work, const Sequence *s, int batch, int head, int row, Range columns) {
    const Problem *p = &work->problem;
    const int32_t *loose = work->loose_columns;
    Rescue rescue = {p, s, batch, loose[0] ? loose[0] : p->head_size, loose[1] ? loose[1] : p->value_size};
    __syncwarp();
    // L1 may hold what was there before. Volatile loads would cost the whole kernel its uniform registers.
    __threadfence();
    rescue_output(&rescue, head, row, columns);
    __syncwarp();
}

// A backward kernel leaves them to a later one.
INLINE void note_lost_gradients(const Work *work, const float *x, int count) {
    if (may_be_lost(x, count)) work->slots.signals->lost = 1;
}
