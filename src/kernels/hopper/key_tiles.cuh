// The loading side of backward kernels that keep a tile of keys and values, and stream the queries and dO of all the
// group's heads past it, so that dK and dV never leave registers.
#pragma once

#include "kernels/fragment/epilogue.cuh"
#include "kernels/hopper/pipeline.cuh"

// The fused schedule still needs one work tile's K for dQ while the next work tile's first step runs.
enum { FUSED = K_STAGES == 2, STATISTICS_BYTES = 2 * TILE_QUERIES * sizeof(float) };

typedef struct {
    Queues queues;
    Barrier k_full[K_STAGES], k_empty[K_STAGES], v_full, v_empty, rows_full[Q_STAGES], rows_empty[Q_STAGES];
    __align__(16) float statistics[Q_STAGES][2 + 2 * TANGENT][TILE_QUERIES];
    __align__(1024) char k[K_STAGES][PRIMAL_OFFSET + KEY_TILE_BYTES - HELD_BYTES];
    char v[PRIMAL_OFFSET + (VALUE_TILE_BYTES << HALVES) - HELD_BYTES];
    char rows[Q_STAGES][D_OUT_TILE + 1]
             [QUERY_TILE_BYTES]; // Q and dO, or after a work tile's last step the staging for dK and dV
} KeyTiles;

#define TILES ((KeyTiles *)shared_memory)

INLINE void init_key_tiles(void) {
    init_barriers(TILES->queues.step_full, QUEUE, 1);
    init_barriers(TILES->k_full, K_STAGES, 1), init_barriers(TILES->k_empty, K_STAGES, CONSUMER_WARPS);
    barrier_init(&TILES->v_full, 1), barrier_init(&TILES->v_empty, CONSUMER_WARPS);
    init_barriers(TILES->rows_full, Q_STAGES, 1), init_barriers(TILES->rows_empty, Q_STAGES, CONSUMER_WARPS);
    fence_shared();
}

typedef struct {
    PipelineState rows;
    uint32_t work_tiles, steps;
} Producer;

INLINE void hand_over_staging(Producer *producer) {
    barrier_wait(&TILES->rows_empty[producer->rows.stage], producer->rows.phase);
    __syncwarp(); // or a lane could miss that phase
    release(&TILES->rows_full[producer->rows.stage]);
    advance(&producer->rows, Q_STAGES);
}

INLINE void load_values(const Arguments *a, const Producer *producer, const WorkTile *work_tile) {
    await_empty(&TILES->v_empty, ~producer->work_tiles & 1);
    if (!elected()) return;
    barrier_expect(&TILES->v_full,
                   load_key_tile(TILES->v, VALUE_BOXES << HALVES, &a->v, tile_slab(work_tile), &TILES->v_full));
}

INLINE void load_step(const Arguments *a, Producer *producer, const WorkTile *work_tile, QueryBlock block,
                      uint32_t verdict) {
    const Sequence *s = &work_tile->sequence;
    Slab slab = {work_tile->batch, block.head, s->q_start + block.row, min(s->queries - block.row, TILE_QUERIES)};
    // Rows that straddle sectors keep TMA so busy that it has no time to ask for them twice.
    if (a->q.in_sectors && elected()) prefetch_tile(&a->q, slab), prefetch_tile(&a->d_out, slab);
    prefetch_bias(&a->params, slab, work_tile->first, s->keys - work_tile->first);
    if (verdict & STEP_FIRST) {
        if (producer->work_tiles) hand_over_staging(producer);
        load_values(a, producer, work_tile);
    }
    uint32_t stage = producer->rows.stage, next_semaphore = (uint32_t)work_tile->first / TILE_KEYS + 1;
    Step step = {slab, verdict % (1 << STEP_FLAG_BITS) | next_semaphore << STEP_FLAG_BITS, block.row,
                 origin_of(&a->params, work_tile->batch, block.head)};
    step.row_block = block.row_block, step.semaphore = verdict >> STEP_FLAG_BITS;
    step.sums = sums_of_block(&a->params, TILING, work_tile, block);
    Barrier *full = &TILES->rows_full[stage];
    if (elected()) publish_step(&TILES->queues, producer->steps, step);
    if (FUSED) barrier_wait(&TILES->rows_empty[stage], producer->rows.phase); // its consumers have fenced
    else await_empty(&TILES->rows_empty[stage], producer->rows.phase);
    if (elected()) {
        int bytes = load_tile(TILES->rows[stage][0], TILE_QUERIES, BOXES, &a->q, slab, full);
        bytes += load_tangent(TILES->rows[stage][1], TILE_QUERIES, &a->q, slab, full);
        bytes += load_tile(TILES->rows[stage][D_OUT_TILE], TILE_QUERIES, VALUE_BOXES << HALVES, &a->d_out, slab, full);
        const RowBlocks *all = &a->params.row_blocks;
        UNROLLED_FOR (int i = 0; i <= TANGENT; i++)
            load_bytes(shared_address(TILES->statistics[stage][2 * i]),
                       (i ? all->tangent_statistics : all->statistics) + (int64_t)block.row_block * 2 * TILE_QUERIES,
                       STATISTICS_BYTES, full);
        barrier_expect(full, bytes + (1 + TANGENT) * STATISTICS_BYTES);
    }
    advance(&producer->rows, Q_STAGES), producer->steps++;
}

INLINE void produce_tile(const Arguments *a, Producer *producer, const WorkTile *work_tile) {
    const Params *params = &a->params;
    Candidates blocks = query_blocks_of(params, TILING, work_tile);
    Walk walk = start_walk(uniform(blocks.count));
    for (uint32_t verdict = 0; !(verdict & STEP_LAST);) {
        while (needs_verdicts(&walk)) {
            int mine = walk.next + lane();
            QueryBlock block = query_block(params, TILING, work_tile, block_of_candidate(blocks, mine));
            give_verdicts(&walk,
                          mine < walk.count ? judge_queries(params, TILING, work_tile, block, STEP_FLAG_BITS) : 0);
        }
        int candidate;
        verdict = take_step(&walk, &candidate);
        if (!verdict) continue;
        QueryBlock block = query_block(params, TILING, work_tile, block_of_candidate(blocks, candidate));
        if (!(verdict & STEP_REAL)) { // no rows, so its dQ goes nowhere
            block.row = work_tile->sequence.queries, block.head = 0;
            block.row_block = params->problem.heads * params->row_blocks.row_blocks_per_head;
            verdict |= STEP_OPENS_DQ | STEP_CLOSES_DQ;
        }
        load_step(a, producer, work_tile, block, verdict);
    }
}

// One gradient of head size 512 would fill both warpgroups' registers. So each claim makes two work tiles, which sum a
// half of the columns each.
INLINE int half_of(uint32_t work_tile) { return HALVES ? work_tile % 2 : 0; }

INLINE void produce(const Arguments *a) {
    Producer producer = {{0, 1}, 0, 0};
    await_previous_kernel();
    fence_global(); // TMA reads what that kernel wrote
    for (;; producer.work_tiles++) {
        // Even the first work tile is claimed: a CTA that has not started must not hold one that others wait for.
        uint32_t stage = producer.work_tiles % K_STAGES, queue = 0, claim;
        WorkTile *work_tile = &TILES->queues.work_tiles[producer.work_tiles % QUEUE];
        bool repeats = half_of(producer.work_tiles),
             exists = repeats || take_claim(&a->params.schedule, &queue, &claim);
        if (repeats) {
            if (lane() == 0) *work_tile = work_tile[-1];
            __syncwarp();
        } else if (exists) {
            describe_tile(&a->params, TILING, claim, work_tile), record_split(&a->params, work_tile);
        }
        if (elected()) {
            if (exists) prefetch_tile(&a->k, tile_slab(work_tile)), prefetch_tile(&a->v, tile_slab(work_tile));
            else work_tile->batch = -1;
        }
        await_empty(&TILES->k_empty[stage], ~(producer.work_tiles / K_STAGES) & 1);
        Barrier *full = &TILES->k_full[stage];
        if (elected())
            barrier_expect(full, exists ? load_key_tile(TILES->k[stage], BOXES, &a->k, tile_slab(work_tile), full) : 0);
        if (!exists) break;
        produce_tile(a, &producer, work_tile);
    }
    if (producer.work_tiles) hand_over_staging(&producer);
    Step end = {{0, 0, 0, 0}, STEP_END};
    if (elected()) publish_step(&TILES->queues, producer.steps, end);
}

// Where a consumer warp stands.
typedef struct {
    int warp;
    PipelineState rows;
    uint32_t work_tile, step, flags;
} Cursor;

INLINE const WorkTile *work_tile_at(const Cursor *at) { return &TILES->queues.work_tiles[at->work_tile % QUEUE]; }
INLINE const Step *step_at(uint32_t step) { return &TILES->queues.steps[step % QUEUE]; }

INLINE Corner corner_at(const Cursor *at) {
    const WorkTile *work_tile = work_tile_at(at);
    const Step *step = step_at(at->step);
    Corner corner = {&work_tile->sequence,
                     work_tile->batch,
                     step->slab.head,
                     step->first,
                     work_tile->first + 16 * at->warp % TILE_KEYS,
                     step->origin};
    return corner;
}

// Waits for a work tile's keys and values. Returns false if there is no work tile.
INLINE bool await_work_tile(const Cursor *at) {
    barrier_wait(&TILES->k_full[at->work_tile % K_STAGES], at->work_tile / K_STAGES & 1);
    if (uniform(work_tile_at(at)->batch) < 0) return false;
    barrier_wait(&TILES->v_full, at->work_tile & 1);
    return true;
}

INLINE void await_rows(const Cursor *at) { barrier_wait(&TILES->rows_full[at->rows.stage], at->rows.phase); }
INLINE void release_rows(Cursor *at) { release(&TILES->rows_empty[at->rows.stage]), advance(&at->rows, Q_STAGES); }
INLINE void read_flags(Cursor *at) { at->flags = uniform(step_at(at->step)->flags); }

// Of a warpgroup's dK or dV.
INLINE int k_steps_of(bool keys) { return keys ? K_STEPS >> HALVES : VALUE_K_STEPS; }

// Stores dK or dV through the staging that follows a work tile's last step.
INLINE void store_gradient(const Arguments *a, const Cursor *at, bool of_keys, const float *sums, int boxes_before) {
    const Problem *p = &a->params.problem;
    note_lost_gradients(&a->params, sums, 8 * k_steps_of(of_keys));
    float gain = of_keys ? a->params.scoring.after_gain : MAY_DROP ? p->dropout_gain : 1, factor[2] = {gain, gain};
    int line = 16 * at->warp % TILE_KEYS;
    Slab slab = warp_slab(tile_slab(work_tile_at(at)), line);
    Destination to = destination_of_warp(&a->params, work_tile_at(at), line, of_keys ? 0 : p->head_size,
                                         of_keys ? &p->dk : &p->dv, slab);
    store_rows(of_keys ? &a->dk : &a->dv, to, of_keys ? p->head_size : p->value_size, slab,
               half_of(at->work_tile) * VALUE_BOXES, sums, k_steps_of(of_keys), factor,
               TILES->rows[at->rows.stage][0] + at->warp * STAGING_BYTES, boxes_before);
}
