// The producer and scheduler warps of a kernel that keeps a tile of queries, and streams keys and values past it.
#pragma once

#include "kernels/hopper/query_tiles.cuh"
#include "kernels/scheduler/claims.cuh"

// The scout is a warp that claims and describes the leader's next item. That takes longer than a step, so the leader
// could not do it between two loads without starving the consumers.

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

// The leader of a kernel that keeps a tile of queries: it walks an item's keys, and loads what the copy engine can.

typedef struct {
    Ring q, k;
    uint32_t items, steps;
    float value_scale, largest_value_scale; // FP8: of the item's steps so far
} Leader;

INLINE Item *next_item(const Leader *leader) { return &TILES->queues.items[leader->items % QUEUE]; }

INLINE uint32_t judge_keys(const Work *work, const Item *item, Range seen_by_all, int block) {
    Range rows = rows_of_item(work, item);
    return judge_block(work, item, item->head, rows, seen_by_all, first_key_of(work, item, block));
}

INLINE void load_queries(const Arguments *a, Leader *leader, const Item *item) {
    if (!prefetches_early(item)) prefetch_queries(a, item);
    await_free(&TILES->q_free[leader->q.stage], leader->q.parity);
    if (elected()) {
        Barrier *full = &TILES->q_full[leader->q.stage];
        int bytes = 0;
        UNROLLED_FOR (int i = 0; i < KEPT_TILES; i++)
            bytes += load_tile(TILES->q[leader->q.stage][i], TILE_QUERIES, i ? (int)VALUE_BOXES : BOXES,
                               i ? &a->d_out : &a->q, tile_slab(item), full);
        barrier_expect(full, bytes);
    }
    advance(&leader->q, Q_STAGES);
}

// The output is kept in the unit of the latest values, so a block too small to be that unit is left out as zeros.
INLINE void find_scales(const Problem *p, Leader *leader, Step *step) {
    Slab keys = step->slab;
    if (step->flags & STEP_FIRST) leader->value_scale = 1, leader->largest_value_scale = 0;
    float scale = keys.rows > 0 ? scale_at(&p->v_scale, keys.batch, keys.head, keys.token) : 0;
    if (fabsf(scale) <= fmaxf(leader->largest_value_scale * 0x1p-60f, 0x1p-120f)) step->flags |= STEP_NO_VALUES;
    else leader->value_scale = scale, leader->largest_value_scale = fmaxf(leader->largest_value_scale, fabsf(scale));
    step->value_scale = leader->value_scale;
    step->key_scale = keys.rows > 0 ? scale_at(&p->k_scale, keys.batch, keys.head, keys.token) : 1;
}

// `seen` are the keys that some row may see.
INLINE void load_keys(const Arguments *a, Leader *leader, const Item *item, int key_head, Range seen, int key,
                      uint32_t flags) {
    const Sequence *s = &item->sequence;
    Step step = {
        {item->batch, key_head, s->k_start + key, min((GATHERS ? seen.end : s->keys) - key, TILE_KEYS)}, flags, key};
    step.origin = origin_of(&a->work, item->batch, item->head), step.skipped = seen.begin - key;
    if (FP8) find_scales(&a->work.problem, leader, &step);
    prefetch_bias(&a->work, tile_slab(item), key, step.slab.rows);
    barrier_wait(&TILES->k_free[leader->k.stage], leader->k.parity);
    if (elected()) {
        publish_step(&TILES->queues, leader->steps, step);
        if (!GATHERS) {
            Barrier *full = &TILES->k_full[leader->k.stage];
            char *room = TILES->k[leader->k.stage];
            int bytes = load_tile(room, TILE_KEYS, BOXES, &a->k, step.slab, full);
            if (FP8) bytes += load_tile(room + KEY_TILE_BYTES, TILE_KEYS, BOXES, &a->v, step.slab, full);
            barrier_expect(full, bytes);
        }
    }
    advance(&leader->k, K_STAGES), leader->steps++;
}

// Hands the consumers a buffer of K with nothing in it: room to stage dQ, or the news that the work has ended.
INLINE void hand_over_empty(Leader *leader, bool ends) {
    barrier_wait(&TILES->k_free[leader->k.stage], leader->k.parity);
    if (elected()) {
        Step end = {{0, 0, 0, 0}, STEP_END};
        if (ends) publish_step(&TILES->queues, leader->steps, end);
        if (!GATHERS) barrier_arrive(&TILES->k_full[leader->k.stage]);
    }
    advance(&leader->k, K_STAGES);
}

// Trained models often give the first keys the highest scores. If their block comes first, the late guard seldom fires.
// The other weights may then be tiny, and float16 would round them away.
INLINE bool takes_lowest_first(const Work *work, const Item *item, Range blocks, Range seen_by_all) {
    return LATE_GUARD && (int)TYPE == EXA_BFLOAT16 &&
           covers(seen_by_all, first_key_of(work, item, blocks.begin), TILE_KEYS);
}

// Otherwise candidates count down from the last block.
INLINE int block_of(Range blocks, bool lowest_first, int candidate) {
    return lowest_first && candidate == 0 ? blocks.begin : blocks.end - 1 + lowest_first - candidate;
}

// Walks the blocks that the next item sees.
INLINE void lead_item(const Arguments *a, Leader *leader, Reach reach) {
    const Work *work = &a->work;
    const Item *item = next_item(leader);
    Range blocks = key_blocks_of(work, item, reach.any);
    int key_head = PACKS_HEADS ? item->head : (uint32_t)item->head / work->group;
    bool lowest_first = takes_lowest_first(work, item, blocks, reach.all);
    Walk walk = start_walk(uniform(blocks.end - blocks.begin));
    bool has_asked = false;
    for (uint32_t flags = 0, taken = 0, resumes = 0; (flags & (STEP_LAST | STEP_CONTINUES)) != STEP_LAST;) {
        while (needs_verdicts(&walk)) {
            int mine = walk.next + lane();
            give_verdicts(
                &walk, mine < walk.count ? judge_keys(work, item, reach.all, block_of(blocks, lowest_first, mine)) : 0);
        }
        int candidate;
        flags = take_step(&walk, &candidate);
        if (!flags) continue;
        if (HAS_SCOUT && !has_asked && steps_beyond(&walk) < NOTICE) has_asked = true, ask_for_item();
        if (BACKWARD && flags & STEP_FIRST) load_queries(a, leader, item);
        int block = block_of(blocks, lowest_first, candidate);
        int key = flags & STEP_REAL ? first_key_of(work, item, block) : item->sequence.keys;
        if (!BACKWARD) {
            // To the consumers, each segment is like an item of its own.
            int next_key = first_key_of(work, item, block_of(blocks, lowest_first, walk.held));
            flags |= resumes;
            if (RARELY(!(flags & STEP_LAST) && ends_segment(work, ++taken, key, next_key)))
                flags |= STEP_LAST | STEP_CONTINUES, walk.held_flags |= STEP_FIRST, resumes = STEP_RESUMES;
        }
        load_keys(a, leader, item, key_head, reach.any, key, flags);
        if (!BACKWARD && !GATHERS && flags & STEP_FIRST) load_queries(a, leader, item);
    }
    if (BACKWARD) hand_over_empty(leader, false);
    leader->items++;
}

INLINE void follow_scout(const Arguments *a) {
    Leader leader = {{0, 1}, {0, 1}};
    await_previous_kernel();
    while (await_found_item(leader.items)) lead_item(a, &leader, TILES->reach);
    hand_over_empty(&leader, true);
}

// Values have a thread of their own, so that neither K nor V waits behind the other's buffer.
INLINE void follow_with_values(const Arguments *a) {
    Ring ring = {0, 1};
    for (uint32_t n = 0;; n++, advance(&ring, V_STAGES)) {
        const Step *step = await_step(&TILES->queues, n);
        if (step->flags & STEP_END) return;
        barrier_wait(&TILES->v_free[ring.stage], ring.parity);
        Barrier *full = &TILES->v_full[ring.stage];
        barrier_expect(full,
                       load_tile(TILES->v[ring.stage], TILE_KEYS, VALUE_BOXES << HALVES, &a->v, step->slab, full));
    }
}

INLINE void produce(const Arguments *a, int warp) {
    GIVE_UP_REGISTERS(PRODUCER_REGISTERS);
    if (warp == 0) follow_scout(a);
    else if (warp == 2) scout(a);
    else if (!LOADER_WARPS && warp == 1 && elected()) follow_with_values(a);
}
