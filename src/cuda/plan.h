// How a problem runs on a GPU, as plain data. Planning calls no driver and reads no tensor.
#ifndef EXA_CUDA_PLAN_H
#define EXA_CUDA_PLAN_H

#include "cuda/staging.h"
#include "cuda/sweep.h"

typedef struct {
    Copies before;
    MaskCut cut; // of a dense mask, or of a bias that may hide whole tiles
    int32_t span_shape[3];
    int64_t key_span_words;
    Params params;
    int32_t family;
    Sweep recount;
    Sweep short_sequences;
    StagedKeys staged;
    Sweep staged_sweep;
    Sweep sweeps[2]; // forward: the tiled kernel, and the decoding one, which runs first; backward: for keys, for dQ
    const Variant *of_chunks; // instead of those, in the backward pass under key_indices
    Sweep bias_gradient, table_gradient;
    Score *staged_score; // in the workspace; the problem's own is the host's until it is launched
    ExactSums *table_sums;
    Copies after;
    bool only_zeroes; // a backward pass without queries
    size_t workspace_size;
} Plan;

// With no workspace, only the variants and the size mean anything.
exa_status exa_plan_on_gpu(const Problem *problem, const Gpu *gpu, void *workspace, Plan *plan);

#endif
