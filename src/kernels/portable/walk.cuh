// A CTA's work tile, and its steps: the blocks of keys or queries that its tile meets, from the last one down. The
// first warp lists up to 32 steps at a time.
#pragma once

#include "kernels/fragment/masking.cuh"
#include "kernels/fragment/softmax.cuh"
#include "kernels/portable/tiles.cuh"

enum { STEP_FLAG_BITS = 4 }; // above them, the semaphore's value that a key tile waits for

typedef struct __align__(16) {
    uint32_t flags; // 0 past the last step
    int first;      // key or row
    int head;       // of the queries; a key head if DECODES
    int row_block;  // of the queries, if the tile holds keys
}
Step;

// In shared memory, where it takes no registers.
static __shared__ struct {
    bool exists;
    WorkTile work_tile;
    Reach reach; // of a tile of queries
    Candidates candidates;
    HeadRow fragments[TILE_QUERIES / FRAGMENT_LINES]; // if it PACKS
    Step steps[32 + 1]; // one without flags ends the list, and its `first` is the next candidate
} own;

// The first warp completes `own`, once it has filled in the work tile.
INLINE bool share_tile(const Params *params, bool exists) {
    const WorkTile *work_tile = &own.work_tile;
    if (my_warp() == 0 && exists) {
        Reach reach = TILES_KEYS ? Reach{} : reach_of_tile(params, TILING, work_tile);
        Candidates candidates = TILES_KEYS ? query_blocks_of(params, TILING, work_tile)
                                           : key_blocks_of(params, TILING, work_tile, reach.any);
        if (my_lane() == 0) own.reach = reach, own.candidates = candidates;
        if (PACKS && my_lane() < TILE_QUERIES / FRAGMENT_LINES)
            own.fragments[my_lane()] = line_of_tile(params, TILING, work_tile, my_lane() * FRAGMENT_LINES);
    }
    if (threadIdx.x == 0) own.exists = exists;
    __syncthreads();
    return uniform(own.exists);
}

// Only the first warp's claim counts. Returns false past the last work tile.
INLINE bool take_tile(const Params *params, uint32_t claim) {
    bool exists = my_warp() == 0 && claim < (uint32_t)count_claims(&params->schedule);
    if (exists) describe_tile(params, TILING, claim, &own.work_tile), record_split(params, &own.work_tile);
    return share_tile(params, exists);
}

INLINE Step judge_step(const Params *params, int candidate) {
    const WorkTile *work_tile = &own.work_tile;
    int number = block_of_candidate(own.candidates, candidate), key = number * TILE_KEYS;
    if (TILES_KEYS) {
        QueryBlock block = query_block(params, TILING, work_tile, number);
        return Step{judge_queries(params, TILING, work_tile, block, STEP_FLAG_BITS), block.row, block.head,
                    block.row_block};
    }
    Range rows = rows_of_tile(params, TILING, work_tile);
    return Step{judge_block(params, TILING, work_tile, work_tile->head, rows, own.reach.all, key), key,
                work_tile->head};
}

INLINE void list_steps(const Params *params, int judged) {
    uint32_t found = 0;
    ROLLED_FOR (; !found && judged < own.candidates.count; judged += 32) {
        int mine = judged + my_lane();
        Step step = mine < own.candidates.count ? judge_step(params, mine) : Step{};
        found = __ballot_sync(ALL_LANES, step.flags);
        if (step.flags) own.steps[__popc(found & low_bits(my_lane()))] = step;
    }
    if (my_lane() == 0) own.steps[__popc(found)] = Step{0, judged};
}

// The whole CTA calls it. `taken` counts the steps of the present list, and starts as 0.
INLINE Step next_step(const Params *params, int *taken) {
    Step step = *taken ? own.steps[*taken] : Step{};
    step.flags = uniform(step.flags);
    if (RARELY(!step.flags) && uniform(step.first < own.candidates.count)) {
        if (*taken) __syncthreads();
        if (my_warp() == 0) list_steps(params, step.first);
        __syncthreads();
        step = own.steps[0], step.flags = uniform(step.flags), *taken = 0;
    }
    ++*taken;
    return step;
}

// Of a fragment that lies so many rows and keys into a step.
INLINE Corner corner_at(const Params *params, Step step, int rows, int keys) {
    const WorkTile *work_tile = &own.work_tile;
    HeadRow at = TILES_KEYS ? HeadRow{step.head, step.first + rows}
                 : PACKS    ? own.fragments[rows / FRAGMENT_LINES]
                            : HeadRow{work_tile->head, work_tile->first + rows};
    return Corner{&work_tile->sequence,
                  work_tile->batch,
                  at.head,
                  at.row,
                  (TILES_KEYS ? work_tile->first : step.first) + keys,
                  origin_of(params, work_tile->batch, at.head),
                  (uint32_t)params->group};
}
