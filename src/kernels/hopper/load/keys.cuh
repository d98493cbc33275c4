// The producer and scheduler warps of a kernel that keeps a tile of queries, and streams keys and values past it.
#pragma once

#include "kernels/hopper/load/pages.cuh"

// The scheduler warp claims and describes the producer's next work tile. That takes longer than a step, so the producer
// could not do it between two loads without starving the consumers.
enum {
    NOTICE = 2, // the producer asks so many steps before its own tile ends; late claims keep the CTAs balanced
    SHORT_KEYS = 512,
};

INLINE void ask_for_tile(void) {
    __syncwarp(); // all lanes have read the reach
    if (elected()) barrier_arrive(&TILES->tile_wanted);
}

// Returns false if there is no n-th work tile.
INLINE bool await_found_tile(uint32_t n) {
    barrier_wait(&TILES->tile_found, n & 1);
    return uniform(work_tile_at(n)->batch) >= 0;
}

// Short sequences are bound by memory, and lose a twentieth if their queries are fetched before the producer wants
// them.
INLINE bool prefetches_early(const WorkTile *work_tile) { return !BACKWARD && work_tile->sequence.keys > SHORT_KEYS; }

// Under packed GQA, a box holds the same 16 rows of one or more heads.
INLINE int lines_in_box(const Arguments *a) { return PACKS ? a->q.box_lines : TILE_QUERIES; }
INLINE Slab box_at(const Arguments *a, uint32_t work_tile, int line) {
    return slab_at(work_tile, line, pack_of(&a->params, TILING) > 1 ? FRAGMENT_LINES : (int)TILE_QUERIES);
}

INLINE void prefetch_queries(const Arguments *a, uint32_t work_tile) {
    if (elected())
        ROLLED_FOR (int line = 0; line < TILE_QUERIES; line += lines_in_box(a))
            UNROLLED_FOR (int i = 0; i < KEPT_TILES; i += D_OUT_TILE)
                prefetch_tile(i ? &a->d_out : &a->q, box_at(a, work_tile, line));
    __syncwarp();
}

// Takes tiles in the order of the schedule. Prefetching their first keys as well costs 1%.
INLINE void schedule_tiles(const Arguments *a) {
    const Params *params = &a->params;
    const Schedule *schedule = &params->schedule;
    await_previous_kernel();
    uint32_t queue = !BACKWARD && schedule->has_queues && (int)blockIdx.x >= uniform(schedule->ranking->first_ctas);
    for (uint32_t n = 0;; n++) {
        WorkTile *work_tile = &TILES->queues.work_tiles[n % QUEUE];
        // Even the first is claimed, so that a CTA which waits for its SM holds nothing.
        uint32_t claim = blockIdx.x;
        if (!(schedule->counters ? take_claim(schedule, &queue, &claim)
                                 : n == 0 && (int)claim < count_claims(schedule))) {
            if (elected()) work_tile->batch = -1, barrier_arrive(&TILES->tile_found);
            return;
        }
        describe_tile(params, TILING, claim, work_tile);
        if (PACKS && lane() < TILE_QUERIES / FRAGMENT_LINES)
            TILES->fragments[n % QUEUE][lane()] = line_of_tile(params, TILING, work_tile, lane() * FRAGMENT_LINES);
        __syncwarp();
        if (!GATHERS && uniform(prefetches_early(work_tile))) prefetch_queries(a, n);
        Reach reach = reach_of_tile(params, TILING, work_tile);
        if (elected()) TILES->reach = reach, barrier_arrive(&TILES->tile_found);
        record_split(params, work_tile);
        barrier_wait(&TILES->tile_wanted, n & 1);
    }
}

// The producer walks a work tile's keys, and loads what TMA can.
typedef struct {
    PipelineState q, k;
    uint32_t work_tiles, steps;
    float value_scale, largest_value_scale; // FP8: of the work tile's steps so far
} Producer;

INLINE WorkTile *next_tile(const Producer *producer) { return &TILES->queues.work_tiles[producer->work_tiles % QUEUE]; }

INLINE uint32_t judge_keys(const Params *params, const WorkTile *work_tile, Range seen_by_all, int block) {
    return judge_block(params, TILING, work_tile, work_tile->head, rows_of_tile(params, TILING, work_tile), seen_by_all,
                       block * TILE_KEYS);
}

INLINE void load_queries(const Arguments *a, Producer *producer, const WorkTile *work_tile) {
    if (!uniform(prefetches_early(work_tile))) prefetch_queries(a, producer->work_tiles);
    await_empty(&TILES->q_empty[producer->q.stage], producer->q.phase);
    if (elected()) {
        Barrier *full = &TILES->q_full[producer->q.stage];
        int bytes = TANGENT ? load_tangent(TILES->q[producer->q.stage][TANGENT], TILE_QUERIES, &a->q,
                                           box_at(a, producer->work_tiles, 0), full)
                            : 0;
        ROLLED_FOR (int line = 0; line < TILE_QUERIES; line += lines_in_box(a))
            UNROLLED_FOR (int i = 0; i < KEPT_TILES; i += D_OUT_TILE)
                bytes += load_rows(TILES->q[producer->q.stage][i] + line * ROW_BYTES, TILE_QUERIES, lines_in_box(a),
                                   Range{HELD_BOXES, i ? VALUE_BOXES << HALVES : BOXES}, i ? &a->d_out : &a->q,
                                   box_at(a, producer->work_tiles, line), full);
        barrier_expect(full, bytes);
    }
    advance(&producer->q, Q_STAGES);
}

// The output is kept in the unit of the latest values, so a block too small to be that unit is left out as zeros.
INLINE void find_scales(const Problem *p, Producer *producer, Step *step) {
    Slab keys = step->slab;
    if (step->flags & STEP_FIRST) producer->value_scale = 1, producer->largest_value_scale = 0;
    float scale = keys.rows > 0 ? scale_at(&p->v_scale, keys.batch, keys.head, keys.token) : 0;
    if (fabsf(scale) <= fmaxf(producer->largest_value_scale * 0x1p-60f, 0x1p-120f)) step->flags |= STEP_NO_VALUES;
    else
        producer->value_scale = scale,
        producer->largest_value_scale = fmaxf(producer->largest_value_scale, fabsf(scale));
    step->value_scale = producer->value_scale;
    step->key_scale = keys.rows > 0 ? scale_at(&p->k_scale, keys.batch, keys.head, keys.token) : 1;
}

// MLA has only two buffers, so its loaders learn of a step before its buffer is free, and look up its rows meanwhile.
// The step then also waits for the producer, which could otherwise miss this phase.
INLINE void await_room(const Producer *producer) {
    barrier_wait(&TILES->k_empty[producer->k.stage], producer->k.phase);
    if (MLA) release(&TILES->k_full[producer->k.stage]);
}

// `seen` are the keys that some row may see.
INLINE void load_keys(const Arguments *a, Producer *producer, const WorkTile *work_tile, int key_head, Range seen,
                      int key, uint32_t flags) {
    const Sequence *s = &work_tile->sequence;
    Step step = {{work_tile->batch, key_head, s->k_start + key, min((GATHERS ? seen.end : s->keys) - key, TILE_KEYS)},
                 flags,
                 key};
    step.origin = origin_of(&a->params, work_tile->batch, work_tile->head), step.skipped = seen.begin - key;
    if (FP8) find_scales(&a->params.problem, producer, &step);
    prefetch_bias(&a->params, tile_slab(work_tile), key, step.slab.rows);
    if (!MLA) await_room(producer);
    if (elected()) {
        publish_step(&TILES->queues, producer->steps, step);
        if (!GATHERS && !has_pages(&a->params)) {
            Barrier *full = &TILES->k_full[producer->k.stage];
            char *room = TILES->k[producer->k.stage];
            int bytes = load_key_tile(room, BOXES, &a->k, step.slab, full);
            if (WIDENS) bytes += load_tile(room + KEY_TILE_BYTES, TILE_KEYS, BOXES, &a->v, step.slab, full);
            barrier_expect(full, bytes);
        }
    }
    if (MLA) await_room(producer);
    advance(&producer->k, K_STAGES), producer->steps++;
}

// Hands the consumers a buffer of K with nothing in it: room to stage dQ, or the news that the work has ended.
INLINE void hand_over_empty(Producer *producer, bool ends) {
    await_room(producer);
    if (elected()) {
        Step end = {{0, 0, 0, 0}, STEP_END};
        if (ends) publish_step(&TILES->queues, producer->steps, end);
        if (!GATHERS) barrier_arrive(&TILES->k_full[producer->k.stage]);
    }
    advance(&producer->k, K_STAGES);
}

// Trained models often give the first keys the highest scores. If their block comes first, the late guard seldom fires.
// The other weights may then be tiny, and float16 would round them away.
INLINE bool takes_lowest_first(Candidates blocks, Range seen_by_all) {
    return LATE_GUARD && !FORMED && (int)TYPE == EXA_BFLOAT16 &&
           covers(seen_by_all, block_of_candidate(blocks, blocks.count - 1) * TILE_KEYS, TILE_KEYS);
}

// Otherwise candidates count down from the last block.
INLINE int block_of(Candidates blocks, bool lowest_first, int candidate) {
    return block_of_candidate(blocks, lowest_first && candidate == 0 ? blocks.count - 1 : candidate - lowest_first);
}

// Walks the blocks that the next work tile sees.
INLINE void produce_tile(const Arguments *a, Producer *producer, Reach reach) {
    const Params *params = &a->params;
    const WorkTile *work_tile = next_tile(producer);
    Candidates blocks = key_blocks_of(params, TILING, work_tile, reach.any);
    int key_head = key_head_of_tile(params, TILING, work_tile);
    bool lowest_first = takes_lowest_first(blocks, reach.all), has_asked = false;
    Walk walk = start_walk(uniform(blocks.count));
    // The flags that all of its later steps have.
    uint32_t lasting =
        (int)PASS == FORWARD_PASS && uniform(work_tile->partial >= 0 || params->problem.out.type == EXA_FLOAT32)
            ? STEP_DRAINS
            : 0;
    for (uint32_t flags = 0, taken = 0; (flags & (STEP_LAST | (int)STEP_CONTINUES)) != STEP_LAST;) {
        while (needs_verdicts(&walk)) {
            int mine = walk.next + lane();
            give_verdicts(&walk, mine < walk.count
                                     ? judge_keys(params, work_tile, reach.all, block_of(blocks, lowest_first, mine))
                                     : 0);
        }
        int candidate;
        flags = take_step(&walk, &candidate);
        if (!flags) continue;
        if (HAS_SCHEDULER && !has_asked && steps_beyond(&walk) < NOTICE) has_asked = true, ask_for_tile();
        if (BACKWARD && flags & STEP_FIRST) load_queries(a, producer, work_tile);
        int block = block_of(blocks, lowest_first, candidate);
        int key = flags & STEP_REAL ? block * TILE_KEYS : INDEXED ? reach.any.end : work_tile->sequence.keys;
        if (!BACKWARD) {
            // To the consumers, each segment is like a work tile of its own.
            int next_key = block_of(blocks, lowest_first, walk.held) * TILE_KEYS;
            flags |= lasting;
            if (RARELY(!(flags & STEP_LAST) && ends_segment(params, ++taken, key, next_key)))
                flags |= STEP_LAST | (int)STEP_CONTINUES, walk.held_flags |= STEP_FIRST, lasting |= STEP_RESUMES;
        }
        load_keys(a, producer, work_tile, key_head, reach.any, key, flags);
        if (!BACKWARD && !GATHERS && flags & STEP_FIRST) load_queries(a, producer, work_tile);
    }
    if (BACKWARD) hand_over_empty(producer, false);
    producer->work_tiles++;
}

INLINE void follow_scheduler(const Arguments *a) {
    Producer producer = {{0, 1}, {0, 1}};
    await_previous_kernel();
    while (await_found_tile(producer.work_tiles)) produce_tile(a, &producer, TILES->reach);
    hand_over_empty(&producer, true);
}

// Values have a thread of their own, so that neither K nor V waits behind the other's buffer.
INLINE void follow_with_values(const Arguments *a) {
    PipelineState state = {0, 1};
    for (uint32_t n = 0;; n++, advance(&state, V_STAGES)) {
        const Step *step = await_step(&TILES->queues, n);
        if (step->flags & STEP_END) return;
        barrier_wait(&TILES->v_empty[state.stage], state.phase);
        Barrier *full = &TILES->v_full[state.stage];
        Slab slab = step->slab;
        if (FP8 && step->flags & STEP_NO_VALUES) slab.rows = 0;
        barrier_expect(full, load_key_tile(TILES->v[state.stage], VALUE_BOXES << HALVES, &a->v, slab, full));
    }
}

// One buffer is enough for the bias, as the consumers take it into registers at the start of a step.
INLINE void follow_with_bias(const Arguments *a) {
    for (uint32_t n = 0, work_tiles = 0;; n++) {
        const Step *step = await_step(&TILES->queues, n);
        if (step->flags & STEP_END) return;
        work_tiles += (step->flags & (STEP_FIRST | (int)STEP_RESUMES)) == STEP_FIRST;
        Slab rows = slab_at(work_tiles - 1, 0, TILE_QUERIES);
        int first_box = (uint32_t)step->first / BOX_COLUMNS;
        UNROLLED_FOR (int box = first_box; box < first_box + TILE_KEYS / BOX_COLUMNS; box++)
            if (has_box(&a->bias.map, rows, box)) prefetch_box(&a->bias.map.encoded, rows, box);
        await_empty(&TILES->bias_empty, ~n & 1);
        int bytes = 0;
        UNROLLED_FOR (int box = 0; box < TILE_KEYS / BOX_COLUMNS; box++)
            if (has_box(&a->bias.map, rows, first_box + box)) {
                load_box(shared_address(BIAS_ROOM) + box * TILE_QUERIES * ROW_BYTES, &a->bias.map.encoded, rows,
                         first_box + box, &TILES->bias_full);
                bytes += TILE_QUERIES * ROW_BYTES;
            }
        barrier_expect(&TILES->bias_full, bytes); // what is missing lies past the keys, and is hidden
    }
}

INLINE void run_producer_warps(const Arguments *a, int warp) {
    GIVE_UP_REGISTERS(PRODUCER_REGISTERS);
    if (warp == 0) follow_scheduler(a);
    else if (warp == 2) schedule_tiles(a);
    else if (BIASED && warp == 3 && elected()) follow_with_bias(a);
    else if (has_pages(&a->params) && (warp == 3 || !WIDENS)) follow_with_pages(a, warp == 1);
    else if (!LOADER_WARPS && warp == 1 && elected()) follow_with_values(a);
}
