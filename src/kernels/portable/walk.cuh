// A block's item, and its steps: the blocks of keys or queries that its tile meets, from the last one down. A tile of
// keys meets each block of queries once for every head of the group. The first warp lists up to 32 steps at a time.
#pragma once

#include "kernels/fragment/claims.cuh"
#include "kernels/fragment/keep.cuh"
#include "kernels/fragment/reach.cuh"
#include "kernels/portable/tiles.cuh"

enum {
    STEP_REAL = 1,
    STEP_EDGE = 2,     // some of its scores are hidden
    STEP_OPENS_DQ = 4, // no key tile adds to these rows before this one
    STEP_CLOSES_DQ = 8,
    STEP_FLAG_BITS = 4, // above them, the turn that a key tile waits for
};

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
            Range keys = {item->first, min(item->first + TILE_KEYS, item->sequence.keys)};
            blocks = blocks_of(rows_of_any(&item->sequence, keys), TILE_QUERIES);
        } else {
            reach = reach_of_rows(&work->problem, &item->sequence, item->batch, rows_of_item(work, item));
            blocks = blocks_of(reach.any, TILE_KEYS);
        }
        if (PACKS_HEADS) blocks = intersect(blocks, item->blocks);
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

INLINE Step step_at(const Work *work, uint32_t candidate) {
    const Item *item = &own.item;
    if (!TILES_KEYS) return Step{0, (own.top - (int)candidate) * TILE_KEYS, item->head};
    uint32_t group = work->group;
    int block = own.top - candidate / group, head = item->head * group + candidate % group;
    int slot = head * work->slots.slots_per_head + block +
               first_slot(&work->problem, item->batch, item->sequence.q_start, TILE_QUERIES);
    return Step{0, block * TILE_QUERIES, head, slot};
}

INLINE uint32_t judge_tile(const Work *work, int head, Range rows, Range seen_by_all, int key) {
    const TileMask *mask = &work->problem.tile_mask;
    uint32_t flags = STEP_REAL | (covers(seen_by_all, key, TILE_KEYS) ? 0 : STEP_EDGE);
    if (!present(&mask->tiles)) return flags;
    if (PACKS_HEADS && work->group > 1 && mask->tiles.stride[HEAD]) return flags | STEP_EDGE;
    int kind = mask_class(mask, &own.item.sequence, own.item.batch, head, rows, key);
    return kind == EXA_TILE_EMPTY ? 0 : kind == EXA_TILE_FULL ? flags : flags | STEP_EDGE;
}

// 1 + the key tile that adds to a slot's dQ just before `tile`. Contributors are listed by tiles of the mask.
INLINE uint32_t turn_before(const Slots *slots, int64_t slot, uint32_t tile) {
    uint32_t parts = EXA_MASK_TILE / TILE_KEYS;
    if (!slots->contributors || tile % parts) return tile;
    return (previous_contributor(slots->contributors + slot * slots->contributor_words, tile / parts) + 1) * parts;
}

INLINE uint32_t judge_step(const Work *work, Step step) {
    const Item *item = &own.item;
    if (!TILES_KEYS) return judge_tile(work, step.head, rows_of_item(work, item), own.reach.all, step.first);
    Range rows = rows_of_block(&item->sequence, step.first, TILE_QUERIES);
    Reach reach = work->slots.reaches ? work->slots.reaches[step.slot] : window_reach(&item->sequence, rows);
    Range tiles = blocks_of(reach.any, TILE_KEYS);
    int tile = (uint32_t)item->first / TILE_KEYS;
    uint32_t flags = covers(tiles, tile, 1) ? judge_tile(work, step.head, rows, reach.all, item->first) : 0;
    if (!flags || (int)PASS != BACKWARD_FUSED_PASS) return flags;
    if (tile == tiles.end - 1) flags |= STEP_CLOSES_DQ;
    return flags | (tile == tiles.begin ? STEP_OPENS_DQ : turn_before(&work->slots, step.slot, tile) << STEP_FLAG_BITS);
}

INLINE void list_steps(const Work *work, int judged) {
    uint32_t found = 0;
    ROLLED_FOR (; !found && judged < own.candidates; judged += 32) {
        int mine = judged + my_lane();
        Step step = step_at(work, mine);
        if (mine < own.candidates) step.flags = judge_step(work, step);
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
