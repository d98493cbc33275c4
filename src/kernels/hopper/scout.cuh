// The scout is a warp that claims and describes the leader's next item. That takes longer than a step, so the leader
// could not do it between two loads without starving the consumers.
#pragma once

#include "kernels/fragment/reach.cuh"
#include "kernels/hopper/query_tiles.cuh"

enum {
    NOTICE = 2, // the leader asks for an item so many steps before its own ends; late claims keep the blocks balanced
    SHORT_KEYS = 512,
};

INLINE void ask_for_item(void) {
    __syncwarp(); // all lanes have read the reach
    if (elected()) barrier_arrive(&TILES->item_wanted);
}

// Returns false if there is no n-th item.
INLINE bool await_found_item(uint32_t n) {
    barrier_wait(&TILES->item_found, n & 1);
    return uniform(item_at(n)->batch) >= 0;
}

INLINE Reach reach_of_item(const Work *work, const Item *item) {
    Range rows = rows_of_item(work, item);
    return ROW_LISTS ? reach_of_rows(&work->problem, &item->sequence, item->batch, rows)
                     : window_reach(&item->sequence, rows);
}

// Short sequences are bound by memory, and lose a twentieth if their queries are fetched before the leader wants them.
INLINE bool prefetches_early(const Item *item) { return !BACKWARD && item->sequence.keys > SHORT_KEYS; }

INLINE void prefetch_queries(const Arguments *a, const Item *item) {
    if (elected())
        UNROLLED_FOR (int i = 0; i < KEPT_TILES; i++) prefetch_tile(i ? &a->d_out : &a->q, tile_slab(item));
}

// Takes tiles in the order of the schedule. Prefetching their first keys as well costs 1%.
INLINE void scout(const Arguments *a) {
    const Work *work = &a->work;
    await_previous_kernel();
    for (uint32_t n = 0, claim = blockIdx.x;; n++) {
        Item *item = &TILES->queues.items[n % QUEUE];
        if (!describe_item(work, claim, item)) {
            if (elected()) item->batch = -1, barrier_arrive(&TILES->item_found);
            return;
        }
        if (!GATHERS && prefetches_early(item)) prefetch_queries(a, item);
        Reach reach = reach_of_item(work, item);
        if (elected()) TILES->reach = reach, barrier_arrive(&TILES->item_found);
        barrier_wait(&TILES->item_wanted, n & 1);
        if (work->schedule.counter && lane() == 0) claim = atomicAdd(work->schedule.counter, 1);
        claim = uniform(claim) + gridDim.x;
    }
}
