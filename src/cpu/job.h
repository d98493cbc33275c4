// A planned call, and the kernels of one instruction set that run it.
#ifndef EXA_CPU_JOB_H
#define EXA_CPU_JOB_H

#include <stdatomic.h>

#include "core/problem.h"
#include "cpu/matrix.h"
#include "cpu/threads.h"

typedef struct Job Job;
typedef struct Cut Cut;
typedef struct Readers Readers;

typedef struct {
    const char *name;
    int32_t panel_rows, block_keys;
    int32_t operations_per_cycle;             // of a typical core at its best
    int64_t (*scratch_bytes)(const Job *job); // of one worker
    // The argument of these four is a Job.
    ItemFunction *forward_item, *forward_tangent_task, *backward_task, *bias_gradient_region;
    int64_t (*count_bias_regions)(const Problem *problem);
    // Copies between any floating type at any strides and rows of floats. Those rows have room for whole cache lines.
    void (*load_rows)(Matrix from, int32_t rows, int32_t columns, float *to, int64_t pitch);
    void (*store_rows)(Matrix to, int32_t rows, int32_t columns, const float *from, int64_t pitch);
} Kernels;

struct Job {
    Problem problem; // with a dense mask's tiles in `tile_mask`
    const Kernels *kernels;
    int32_t workers;
    int32_t task_panels; // the most that one task holds
    int64_t workspace_bytes, scratch_bytes;
    const volatile int32_t *interrupt; // the caller's, or NULL
    atomic_bool *left_work;            // some task has obeyed it
    atomic_bool *lost_gradients;       // some are not finite

    // These lie in the workspace.
    char *scratch;             // `scratch_bytes` for each worker
    Cut *cuts;                 // (batch + 1)
    float *partials;           // the sums of each split of the keys
    MaskJob mask_job;          // if the problem has a dense mask
    _Atomic int32_t *progress; // for each backward task: it will touch no key below this again
    View dk_sums, dv_sums;     // float32; the gradients themselves, where summing there rounds only once
    View dk_errors, dv_errors; // what those sums have lost to rounding, if very many tasks add to them
    Readers *readers;          // if the bias has a gradient for each key
    View sink_terms;           // (BATCH, HEAD, ROW): each row's share of d_sinks
};

// A task that hears yes skips the rest of its work, but still releases those that wait for it.
static inline bool is_interrupted(const Job *job) {
    if (!job->interrupt) return false;
    if (__atomic_load_n(job->interrupt, __ATOMIC_RELAXED)) *job->left_work = true;
    return *job->left_work;
}

extern const Kernels exa_plain_kernels, exa_neon_kernels, exa_avx2_kernels, exa_avx512_kernels;
extern const Kernels exa_avx512_bf16_kernels, exa_amx_kernels; // for q, k and v of bfloat16 alone

// The best kernels that this CPU runs, or those that EXATTN_CPU names: for any types, and for this problem's.
exa_status exa_choose_kernels(const Kernels **kernels);
exa_status exa_choose_kernels_for(const Problem *problem, const Kernels **kernels);

// Plans the problem from its shapes. With `workspace` NULL it only measures, and the job cannot run.
exa_status exa_plan_job(const Problem *problem, const exa_context *context, void *workspace, Job *job);

#endif
