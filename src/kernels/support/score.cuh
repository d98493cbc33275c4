// What comes before and after the kernels that apply a score function.
#pragma once

#include "kernels/ptx/basics.cuh"
#include "kernels/support/jobs.h"

// Its programs travel as the kernel's argument, which a captured graph keeps. It also clears the tables' sums.
KERNEL __launch_bounds__(SUPPORT_THREADS) exa_stage_score(const __grid_constant__ ScoreStaging job) {
    int64_t thread = blockIdx.x * SUPPORT_THREADS + threadIdx.x, threads = (int64_t)gridDim.x * SUPPORT_THREADS;
    int64_t words = offsetof(Score, instructions) / 8 + job.score.instruction_count;
    await_previous_kernel();
    for (int64_t i = thread; i < words; i += threads) ((uint64_t *)job.to)[i] = ((const uint64_t *)&job.score)[i];
    for (int64_t i = thread; i < groups_of_sums(job.score.sum_count) * (int64_t)(sizeof(ExactSums) / 8); i += threads)
        ((uint64_t *)job.score.sums)[i] = 0;
}

KERNEL __launch_bounds__(SUPPORT_THREADS) exa_finish_tables(const Score *score) {
    await_previous_kernel();
    for (int64_t i = blockIdx.x * SUPPORT_THREADS + threadIdx.x; i < score->sum_count;
         i += (int64_t)gridDim.x * SUPPORT_THREADS)
        finish_sum(score, i);
}
