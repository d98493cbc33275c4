// The plan of a backward call.
#ifndef EXA_CUDA_BACKWARD_H
#define EXA_CUDA_BACKWARD_H

#include "cuda/plan.h"

exa_status exa_plan_backward(Plan *plan, const Gpu *gpu, Arena *arena);

// Without queries there are only zeros to write.
void exa_plan_zero_gradients(Plan *plan);

#endif
