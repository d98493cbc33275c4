// The backward pass under key_indices, which takes a chunk of tokens at a time.
#ifndef EXA_CUDA_CHUNKS_H
#define EXA_CUDA_CHUNKS_H

#include "core/arena.h"
#include "cuda/gpu.h"

exa_status exa_plan_chunks(Params *params, const Gpu *gpu, Arena *arena, const Variant **variant);

// The CTAs of the variant's launch that params->chunk describes.
int64_t exa_chunk_ctas(const Params *params);

#endif
