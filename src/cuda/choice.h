// Which kernel variant serves a problem.
#ifndef EXA_CUDA_CHOICE_H
#define EXA_CUDA_CHOICE_H

#include "cuda/gpu.h"

// The GPU's own, if that has a kernel for all of the problem.
int32_t exa_choose_family(const Problem *p, const Gpu *gpu);
// NULL if the family has none for this pass.
const Variant *exa_choose_variant(const Params *params, Pass pass, int32_t family, const Gpu *gpu);

#endif
