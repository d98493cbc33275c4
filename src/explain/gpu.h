// Questions about a GPU call that run nothing. The GPU is the tensors', or the one that the context names.
#ifndef EXA_EXPLAIN_GPU_H
#define EXA_EXPLAIN_GPU_H

#include "core/problem.h"

exa_status exa_size_gpu_workspace(const Problem *problem, const exa_context *context, size_t *bytes);
exa_status exa_explain_on_gpu(const Problem *problem, const exa_context *context, exa_explanation *explanation);

#endif
