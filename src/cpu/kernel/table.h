// Everything that is compiled once for each instruction set.
#ifndef EXA_CPU_KERNEL_TABLE_H
#define EXA_CPU_KERNEL_TABLE_H

#include "cpu/kernel/backward.h"
#include "cpu/kernel/bias_gradient.h"
#include "cpu/kernel/forward.h"
#include "cpu/kernel/tangent_backward.h"
#include "cpu/kernel/tangent_forward.h"

static int64_t scratch_bytes(const Job *job) {
    Arena arena = {NULL, 0};
    if (job->problem.backward) {
        take_backward_scratch(job, &arena);
    } else if (job->problem.tangents) {
        take_forward_tangents(job, &arena, &(ForwardTangents){0});
    } else {
        Walk walk = take_walk(job, &arena);
        take_forward_panels(job, &walk, &arena);
    }
    if (present(&job->problem.d_bias)) take(&arena, 1, sizeof(BiasSums));
    return arena.used;
}

#define KERNEL_TABLE(isa_name, per_cycle)                                                                              \
    {                                                                                                                  \
        .name = (isa_name), .panel_rows = PANEL_ROWS, .block_keys = BLOCK_KEYS, .operations_per_cycle = (per_cycle),   \
        .scratch_bytes = scratch_bytes, .forward_item = forward_item, .backward_task = backward_task,                  \
        .bias_gradient_region = bias_gradient_region, .count_bias_regions = count_bias_regions,                        \
        .load_rows = load_rows, .store_rows = store_rows, .forward_tangent_task = forward_tangent_task,                \
    }

#endif
