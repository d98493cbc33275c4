// A GPU call's plan, run on the host by the kernels' own scheduling code, with a warp of one lane.
#ifndef EXA_TESTS_REPLAY_H
#define EXA_TESTS_REPLAY_H

#include "cuda/plan.h"
#include "schedule/steps.h"

typedef struct {
    int32_t head;
    Range rows; // if the tile holds keys
    int32_t key;
    uint32_t flags, semaphore;
    int32_t row_block, sums;
} Step;

typedef struct {
    WorkTile tile;
    int32_t cta; // under stream-K
    int32_t count;
    Step *steps;
} Walk;

// The work tiles of a sweep, in the order of their claims.
typedef struct {
    Params params;
    Tiling tiling;
    int32_t count;
    Walk *walks;
} Replay;

// Also does what the kernels before the sweeps would, in a poisoned workspace.
void plan_call(const Problem *p, int32_t family, int32_t sms, Plan *plan);
Replay replay_sweep(const Plan *plan, const Sweep *sweep);
void free_replay(Replay *replay);

// Takes the next step of a key tile, unless it has to wait for an earlier tile to add to dQ.
bool add_in_turn(const Replay *replay, const Walk *walk, const Step *step);

#endif
