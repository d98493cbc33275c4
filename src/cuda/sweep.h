// One run of a kernel over all tiles: their order, which of them are split, and where the splits go.
#ifndef EXA_CUDA_SWEEP_H
#define EXA_CUDA_SWEEP_H

#include "core/arena.h"
#include "cuda/gpu.h"
#include "schedule/cost.h"

typedef struct {
    const Variant *variant; // NULL if there is no such sweep
    int64_t grid;
    Schedule schedule;
    Partials partials; // none if no tile can be split
} Sweep;

// Whether a forward pass can give a tile several heads of a group.
bool exa_can_pack(const Params *params);

// The steps that a call would take if its sequences were alike.
float exa_estimate_steps(const Params *params, const Variant *variant, const Gpu *gpu);

// Leaves the counters of a backward sweep to its caller.
void exa_plan_sweep(const Params *params, const Variant *variant, const Gpu *gpu, Arena *arena, Sweep *sweep);

// The cut of a sweep, or that which it would have if its sequences were alike.
Cut exa_typical_cut(const Problem *p, const Sweep *sweep);

// Gives room to a pool whose other fields are set.
void exa_take_partials(Partials *partials, Arena *arena);

#endif
