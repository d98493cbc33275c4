// What the GPU's kernels cannot serve.
#ifndef EXA_CUDA_REFUSALS_H
#define EXA_CUDA_REFUSALS_H

#include "cuda/gpu.h"

exa_status exa_check_gpu_limits(const Problem *problem);

// Gives the GPU as a plan sees it.
exa_status exa_leave_spare(const Gpu *gpu, const exa_context *context, Gpu *rest);

#endif
