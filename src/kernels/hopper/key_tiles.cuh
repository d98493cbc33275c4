// The loading side of backward kernels that keep a tile of keys and values, and stream the queries and dO of all the
// group's heads past it, so that dK and dV never leave registers.
#pragma once

#include "kernels/fragment/epilogue.cuh"
#include "kernels/hopper/pipeline.cuh"

// The fused schedule still needs one item's K for dQ while the next item's first step runs.
enum { FUSED = K_STAGES == 2, STATISTICS_BYTES = 2 * TILE_QUERIES * sizeof(float) };

typedef struct {
    Queues queues;
    Barrier k_full[K_STAGES], k_free[K_STAGES], v_full, v_free, rows_full[Q_STAGES], rows_free[Q_STAGES];
    __align__(16) float statistics[Q_STAGES][2][TILE_QUERIES];
    __align__(1024) char k[K_STAGES][KEY_TILE_BYTES];
    char v[VALUE_TILE_BYTES];
    char rows[Q_STAGES][2][QUERY_TILE_BYTES]; // Q and dO, or after an item's last step the staging for dK and dV
} KeyTiles;

#define TILES ((KeyTiles *)shared_memory)

INLINE void init_key_tiles(void) {
    init_barriers(TILES->queues.step_full, QUEUE, 1);
    init_barriers(TILES->k_full, K_STAGES, 1), init_barriers(TILES->k_free, K_STAGES, CONSUMER_WARPS);
    barrier_init(&TILES->v_full, 1), barrier_init(&TILES->v_free, CONSUMER_WARPS);
    init_barriers(TILES->rows_full, Q_STAGES, 1), init_barriers(TILES->rows_free, Q_STAGES, CONSUMER_WARPS);
    fence_shared();
}

typedef struct {
    Ring rows;
    uint32_t items, steps;
} Leader;

INLINE void hand_over_staging(Leader *leader) {
    barrier_wait(&TILES->rows_free[leader->rows.stage], leader->rows.parity);
    __syncwarp(); // or a lane could miss that phase
    release(&TILES->rows_full[leader->rows.stage]);
    advance(&leader->rows, Q_STAGES);
}

INLINE void load_values(const Arguments *a, const Leader *leader, const Item *item) {
    await_free(&TILES->v_free, ~leader->items & 1);
    if (!elected()) return;
    barrier_expect(&TILES->v_full, load_tile(TILES->v, TILE_KEYS, VALUE_BOXES, &a->v, tile_slab(item), &TILES->v_full));
}

INLINE void load_step(const Arguments *a, Leader *leader, const Item *item, QueryBlock block, uint32_t verdict) {
    const Sequence *s = &item->sequence;
    Slab slab = {item->batch, block.head, s->q_start + block.row, min(s->queries - block.row, TILE_QUERIES)};
    // Rows that straddle sectors keep the copy engine so busy that it has no time to ask for them twice.
    if (a->q.in_sectors && elected()) prefetch_tile(&a->q, slab), prefetch_tile(&a->d_out, slab);
    prefetch_bias(&a->work, slab, item->first, s->keys - item->first);
    if (verdict & STEP_FIRST) {
        if (leader->items) hand_over_staging(leader);
        load_values(a, leader, item);
    }
    uint32_t stage = leader->rows.stage, next_turn = (uint32_t)item->first / TILE_KEYS + 1;
    Step step = {slab, verdict % (1 << STEP_FLAG_BITS) | next_turn << STEP_FLAG_BITS, block.row,
                 origin_of(&a->work, item->batch, block.head)};
    step.slot = block.slot, step.turn = verdict >> STEP_FLAG_BITS;
    Barrier *full = &TILES->rows_full[stage];
    if (elected()) publish_step(&TILES->queues, leader->steps, step);
    if (FUSED) barrier_wait(&TILES->rows_free[stage], leader->rows.parity); // its consumers have fenced
    else await_free(&TILES->rows_free[stage], leader->rows.parity);
    if (elected()) {
        int bytes = load_tile(TILES->rows[stage][0], TILE_QUERIES, BOXES, &a->q, slab, full);
        bytes += load_tile(TILES->rows[stage][1], TILE_QUERIES, VALUE_BOXES, &a->d_out, slab, full);
        load_bytes(shared_address(TILES->statistics[stage]),
                   a->work.slots.statistics + (int64_t)block.slot * 2 * TILE_QUERIES, STATISTICS_BYTES, full);
        barrier_expect(full, bytes + STATISTICS_BYTES);
    }
    advance(&leader->rows, Q_STAGES), leader->steps++;
}

INLINE void lead_item(const Arguments *a, Leader *leader, const Item *item) {
    const Work *work = &a->work;
    Range blocks = query_blocks_of(work, item);
    Walk walk = start_walk(uniform(blocks.end - blocks.begin) * work->group);
    for (uint32_t verdict = 0; !(verdict & STEP_LAST);) {
        while (needs_verdicts(&walk)) {
            int mine = walk.next + lane();
            give_verdicts(&walk,
                          mine < walk.count
                              ? judge_queries(work, item, query_block(work, item, blocks.end - 1, mine), STEP_FLAG_BITS)
                              : 0);
        }
        int candidate;
        verdict = take_step(&walk, &candidate);
        if (!verdict) continue;
        QueryBlock block = query_block(work, item, blocks.end - 1, candidate);
        if (!(verdict & STEP_REAL)) { // no rows, so its dQ goes nowhere
            block.row = item->sequence.queries, block.slot = work->problem.heads * work->slots.slots_per_head;
            verdict |= STEP_OPENS_DQ | STEP_CLOSES_DQ;
        }
        load_step(a, leader, item, block, verdict);
    }
}

INLINE void lead(const Arguments *a) {
    Leader leader = {{0, 1}, 0, 0};
    await_previous_kernel();
    fence_global(); // the copy engine reads what that kernel wrote
    for (;; leader.items++) {
        // Even the first item is claimed: a block that has not started must not hold one that others wait for.
        uint32_t stage = leader.items % K_STAGES, claim = 0;
        if (lane() == 0) claim = atomicAdd(a->work.schedule.counter, 1);
        Item *item = &TILES->queues.items[leader.items % QUEUE];
        bool exists = describe_item(&a->work, uniform(claim), item);
        if (elected()) {
            if (exists) prefetch_tile(&a->k, tile_slab(item)), prefetch_tile(&a->v, tile_slab(item));
            else item->batch = -1;
        }
        await_free(&TILES->k_free[stage], ~(leader.items / K_STAGES) & 1);
        Barrier *full = &TILES->k_full[stage];
        if (elected())
            barrier_expect(full,
                           exists ? load_tile(TILES->k[stage], TILE_KEYS, BOXES, &a->k, tile_slab(item), full) : 0);
        if (!exists) break;
        lead_item(a, &leader, item);
    }
    if (leader.items) hand_over_staging(&leader);
    Step end = {{0, 0, 0, 0}, STEP_END};
    if (elected()) publish_step(&TILES->queues, leader.steps, end);
}

// Where a consumer warp stands.
typedef struct {
    int warp;
    Ring rows;
    uint32_t item, step, flags;
} Cursor;

INLINE const Item *item_at(const Cursor *at) { return &TILES->queues.items[at->item % QUEUE]; }
INLINE const Step *step_at(uint32_t step) { return &TILES->queues.steps[step % QUEUE]; }

INLINE Corner corner_at(const Cursor *at) {
    const Item *item = item_at(at);
    const Step *step = step_at(at->step);
    Corner corner = {
        &item->sequence, item->batch, step->slab.head, step->first, item->first + 16 * at->warp % TILE_KEYS,
        step->origin};
    return corner;
}

// Waits for an item's keys and values. Returns false if there is no item.
INLINE bool await_item(const Cursor *at) {
    barrier_wait(&TILES->k_full[at->item % K_STAGES], at->item / K_STAGES & 1);
    if (uniform(item_at(at)->batch) < 0) return false;
    barrier_wait(&TILES->v_full, at->item & 1);
    return true;
}

INLINE void await_rows(const Cursor *at) { barrier_wait(&TILES->rows_full[at->rows.stage], at->rows.parity); }
INLINE void release_rows(Cursor *at) { release(&TILES->rows_free[at->rows.stage]), advance(&at->rows, Q_STAGES); }
INLINE void read_flags(Cursor *at) { at->flags = uniform(step_at(at->step)->flags); }

INLINE int pieces_of(bool keys) { return keys ? (int)PIECES : VALUE_PIECES; }

// Stores dK or dV through the staging that follows an item's last step.
INLINE void store_gradient(const Arguments *a, const Cursor *at, bool of_keys, const float *sums, int boxes_before) {
    const Problem *p = &a->work.problem;
    note_lost_gradients(&a->work, sums, 8 * pieces_of(of_keys));
    float gain = of_keys ? a->work.scoring.after_gain : MAY_DROP ? p->dropout_gain : 1, factor[2] = {gain, gain};
    Slab slab = result_slab(item_at(at), 16 * at->warp % TILE_KEYS);
    store_rows(of_keys ? &a->dk : &a->dv, of_keys ? &p->dk : &p->dv, of_keys ? p->head_size : p->value_size, slab, sums,
               pieces_of(of_keys), factor, TILES->rows[at->rows.stage][0] + at->warp * STAGING_BYTES, boxes_before);
}
