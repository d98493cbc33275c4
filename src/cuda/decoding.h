// Which sequences of a forward call the decoding kernel takes, and how its CTAs share them.
#ifndef EXA_CUDA_DECODING_H
#define EXA_CUDA_DECODING_H

#include "core/arena.h"
#include "cuda/choice.h"

// Whether K and V are a cache, which may be far larger than what the call reads of it.
bool exa_reads_cache(const Problem *p);

// Fills work->runs and returns the variant, or NULL if all sequences are left to the forward kernel.
const Variant *exa_plan_decoding(Params *params, int32_t family, const Gpu *gpu, Arena *arena);

#endif
