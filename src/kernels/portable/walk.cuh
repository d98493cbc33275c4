// A block's item, and its steps: the blocks of keys or queries that its tile meets, from the last one down. The first
// warp lists up to 32 steps at a time.
#pragma once

#include "kernels/fragment/masking.cuh"
#include "kernels/fragment/softmax.cuh"
#include "kernels/portable/tiles.cuh"
#include "kernels/scheduler/claims.cuh"

enum { STEP_FLAG_BITS = 4 }; // above them, the turn that a key tile waits for

typedef struct __align__(16) {
    uint32_t flags; // 0 past the last step
    int first;      // key or row
    int head;       // of the queries; a key head if PACKS_HEADS
    int slot;       // of the queries, if the tile holds keys
}
Step;

// In shared memory, where it takes no registers.
static __shared__ struct {
    bool exists;
    Item item;
    Reach reach;         // of a tile of queries
    int top, candidates; // the last block, and how many steps there may be
    Step steps[32 + 1];  // one without flags ends the list, and its `first` is the next candidate
} own;

// The first warp completes `own`, once it has filled in the item.
INLINE bool share_item(const Work *work, bool exists) {
    const Item *item = &own.item;
    if (my_warp() == 0 && exists) {
        Reach reach = {};
        Range blocks;
        if (TILES_KEYS) {
            blocks = query_blocks_of(work, item);
        } else {
            reach = reach_of_rows(&work->problem, &item->sequence, item->batch, rows_of_item(work, item));
            blocks = key_blocks_of(work, item, reach.any);
        }
        if (my_lane() == 0)
            own.reach = reach, own.top = blocks.end - 1,
            own.candidates = (blocks.end - blocks.begin) * (TILES_KEYS ? work->group : 1);
    }
    if (threadIdx.x == 0) own.exists = exists;
    __syncthreads();
    return uniform(own.exists);
}

// Only the first warp's claim counts. Returns false past the last item.
INLINE bool take_item(const Work *work, uint32_t claim) {
    return share_item(work, my_warp() == 0 && describe_item(work, claim, &own.item));
}

INLINE Step judge_step(const Work *work, int candidate) {
    const Item *item = &own.item;
    if (TILES_KEYS) {
        QueryBlock block = query_block(work, item, own.top, candidate);
        return Step{judge_queries(work, item, block, STEP_FLAG_BITS), block.row, block.head, block.slot};
    }
    int key = first_key_of(work, item, own.top - candidate);
    return Step{judge_block(work, item, item->head, rows_of_item(work, item), own.reach.all, key), key, item->head};
}

INLINE void list_steps(const Work *work, int judged) {
    uint32_t found = 0;
    ROLLED_FOR (; !found && judged < own.candidates; judged += 32) {
        int mine = judged + my_lane();
        Step step = mine < own.candidates ? judge_step(work, mine) : Step{};
        found = __ballot_sync(ALL_LANES, step.flags);
        if (step.flags) own.steps[__popc(found & low_bits(my_lane()))] = step;
    }
    if (my_lane() == 0) own.steps[__popc(found)] = Step{0, judged};
}

// The whole block calls it. `taken` counts the steps of the present list, and starts as 0.
INLINE Step next_step(const Work *work, int *taken) {
    Step step = *taken ? own.steps[*taken] : Step{};
    step.flags = uniform(step.flags);
    if (RARELY(!step.flags) && uniform(step.first < own.candidates)) {
        if (*taken) __syncthreads();
        if (my_warp() == 0) list_steps(work, step.first);
        __syncthreads();
        step = own.steps[0], step.flags = uniform(step.flags), *taken = 0;
    }
    ++*taken;
    return step;
}

// Of a fragment that lies so many rows and keys into a step.
INLINE Corner corner_at(const Work *work, Step step, int rows, int keys) {
    const Item *item = &own.item;
    int head = TILES_KEYS ? step.head : item->head; // which then takes no register
    return Corner{&item->sequence,
                  item->batch,
                  head,
                  (TILES_KEYS ? step.first : item->first) + rows,
                  (TILES_KEYS ? item->first : step.first) + keys,
                  origin_of(work, item->batch, head),
                  (uint32_t)work->group};
}
