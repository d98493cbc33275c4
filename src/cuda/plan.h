// How a problem runs on a GPU, as plain data. Planning calls no driver and reads no tensor.
#ifndef EXA_CUDA_PLAN_H
#define EXA_CUDA_PLAN_H

#include "cuda/gpu.h"
#include "cuda/staging.h"
#include "kernels/table.h"

// One run of a kernel over all tiles. A portable one has a CTA for each.
typedef struct {
    const Variant *variant;
    Schedule schedule;
    int32_t ctas;
} Sweep;

// The fields stand in the order in which their kernels run.
typedef struct {
    Copies before;
    MaskCut cut;    // if the caller gave a dense mask
    bool schedules; // a kernel must make the schedules ready
    bool ragged;    // lengths differ, and some rows may be unused
    Params params;
    int32_t family;
    const Variant *recount_variant;
    int32_t recount_ctas;
    const Variant *decoding_variant; // if some sequences may have few queries
    Sweep sweeps[2];
    int32_t sweep_count;
    const Variant *bias_variant;
    Copies after;
    size_t workspace_size;
} Plan;

// With no workspace, only the variants and the size mean anything.
exa_status exa_plan_on_gpu(const Problem *problem, const Gpu *gpu, void *workspace, Plan *plan);

#endif
