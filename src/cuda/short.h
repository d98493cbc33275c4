// Which sequences the short kernels take.
#ifndef EXA_CUDA_SHORT_H
#define EXA_CUDA_SHORT_H

#include "cuda/sweep.h"

// Fills params->short_rows and the sweep, if they take any. Returns whether they take all.
bool exa_plan_short(Params *params, int32_t family, const Gpu *gpu, Sweep *sweep);

#endif
