// The work around the tasks, which only moves memory.
#ifndef EXA_CPU_ROW_PASSES_H
#define EXA_CPU_ROW_PASSES_H

#include "cpu/job.h"

// Gives the rows that no sequence uses their zeros, and an LSE of -inf.
void exa_clear_unused_rows(const Job *job, const exa_context *context);
// Under key_indices no task meets every key, so the sums of dK and dV start from here.
void exa_clear_sums(const Job *job, const exa_context *context);
// Rounds dK and dV to their type, if they were summed in the workspace.
void exa_round_sums(const Job *job, const exa_context *context);
void exa_sum_sink_terms(const Job *job, const exa_context *context);

// Writes the tiles of a job from take_dense_mask and the bits of the mixed ones, in one pass over the mask.
void exa_cut_dense_mask(const MaskJob *job, const exa_context *context, int32_t threads);
exa_status exa_cpu_build_block_mask(const MaskJob *job, const exa_context *context);

exa_status exa_cpu_merge(const Merge *merge, const exa_context *context);

// Before and after the tasks that add to the gradients of a score function's tables.
void exa_clear_table_sums(const Job *job, const exa_context *context);
void exa_round_table_sums(const Job *job, const exa_context *context);

#endif
