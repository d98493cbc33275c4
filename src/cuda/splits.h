// Splitting a sweep's tiles into parts, where they are too few to fill the GPU.
#ifndef EXA_CUDA_SPLITS_H
#define EXA_CUDA_SPLITS_H

#include "core/arena.h"
#include "cuda/choice.h"

// Fills in the schedule's parts, unless whole tiles are faster. The sweep has so many over all heads and sequences.
void exa_plan_splits(const Params *params, const Variant *variant, int64_t tiles, const Gpu *gpu, Arena *arena,
                     Schedule *schedule);

// The float32 elements of a sweep's results, of which each part has a copy.
int64_t exa_count_results(const Problem *p, const TileOrder *order);

// Makes a sweep's kernel write to its parts.
void exa_redirect_to_partials(Params *params);

#endif
