// A cache that TMA cannot load, or that must be widened, is slow to read for each tile. So a long prefill's share of it
// is copied once, within a fixed bound, and gets a sweep of its own.
#ifndef EXA_CUDA_STAGED_KEYS_H
#define EXA_CUDA_STAGED_KEYS_H

#include "cuda/plan.h"

// After the sweep that reads the cache itself has been planned.
void exa_plan_staged_keys(Plan *plan, const Gpu *gpu, Arena *arena);

// Makes a problem that of the staged sweep.
void exa_read_staged_keys(const StagedKeys *staged, Problem *p);

#endif
