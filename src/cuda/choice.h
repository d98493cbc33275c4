// Which variant of a kernel serves a problem.
#ifndef EXA_CUDA_CHOICE_H
#define EXA_CUDA_CHOICE_H

#include "cuda/gpu.h"
#include "kernels/params.h"
#include "kernels/table.h"

// If not, Hopper too runs the portable ones.
bool exa_has_hopper_kernels(const Problem *problem);

// The smallest head size that fits, then the narrowest kind, then the quickest tile. NULL if the pass has none.
const Variant *exa_choose_variant(const Params *params, Pass pass, const Gpu *gpu);

#endif
