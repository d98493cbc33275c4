// Running a plan.
#ifndef EXA_CUDA_ATTEND_H
#define EXA_CUDA_ATTEND_H

#include "core/problem.h"
#include "cuda/launch.h"

// One of the GPU's contexts is current.
exa_status exa_attend_on_gpu(Stream stream, const Problem *problem, void *workspace);

#endif
