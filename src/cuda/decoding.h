// Which sequences of a forward call the decoding kernel takes, and how its CTAs share them.
#ifndef EXA_CUDA_DECODING_H
#define EXA_CUDA_DECODING_H

#include "cuda/sweep.h"

// Whether K and V are a cache, which may be far larger than what the call reads of it.
bool exa_reads_cache(const Problem *p);

// Fills params->stream_k and the sweep, unless all sequences are left to the `tiled` variant, which may be NULL.
void exa_plan_decoding(Params *params, const Variant *tiled, int32_t family, const Gpu *gpu, Arena *arena,
                       Sweep *sweep);

// The most queries that a sequence has, if each has some. There is one.
int32_t exa_longest_likely_chunk(const Problem *p);

// Hopper's loaders leave some latent, indexed and blockwise rows to the portable family.
bool exa_can_decode(const Params *params, int32_t family, const Gpu *gpu);

#endif
