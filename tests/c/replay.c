#include "replay.h"

#include "tensors.h"

#include "core/faults.h"
#include "schedule/stream_k.h"

#include <stdlib.h>

enum { PLANNER_THREADS = 1, FLAG_BITS = 4 };
static int32_t planner_thread(void) { return 0; }
static void sync_planners(void) {}
static int32_t add_before(int32_t x, int32_t *carry) { return *carry += x; }
static void add_to_total(int32_t *total, int32_t x) { *total += x; }
static int32_t take_place(int32_t key, int32_t *next) { return key < 0 ? 0 : next[key]++; }

#include "schedule/planner.h"

static void copy_offsets(const Problem *p, const View *given, const View *copy) {
    for (int32_t i = 0; present(given) && i <= p->batch; i++)
        ((int32_t *)copy->data)[i] = (int32_t)integer_at(given, i, 0);
}

static void preprocess(const Plan *plan) {
    Params params = plan->params;
    const Problem *p = &params.problem;
    const RowBlocks *all = &params.row_blocks;
    params.schedule = plan->sweeps[0].schedule;
    if (all->key_spans) memset(all->key_spans, 0, plan->key_span_words * sizeof(int32_t));
    for (int32_t index = 0; index < p->heads * all->row_blocks_per_head; index++) {
        int32_t head = index / all->row_blocks_per_head, within = index % all->row_blocks_per_head;
        int32_t batch = sequence_of_row_block(p, within, all->rows);
        Sequence s = sequence_at(p, batch);
        int32_t block = within - first_row_block(p, batch, s.q_start, all->rows);
        Range rows = block >= 0 ? rows_of_block(&s, block * all->rows, all->rows) : (Range){0, 0}, keys = {0, 0};
        if (rows.begin < rows.end) keys = prepare_row_block(&params, &s, batch, head, rows, index);
        if (params.dq_copies.count) record_copies(&params, &s, batch, head, rows.begin, index, keys);
    }
}

void plan_call(const Problem *p, int32_t family, int32_t sms, Plan *plan) {
    Gpu gpu = {.sms = sms, .l2_bytes = 50 << 20, .shared_bytes = HOPPER_SHARED_BYTES, .family = family};
    EXPECT_OK(exa_plan_on_gpu(p, &gpu, NULL, plan));
    size_t size = plan->workspace_size;
    char *workspace = new_sparse_memory(size);
    memset(workspace, 0x7f, size < 1 << 20 ? size : 1 << 20);
    EXPECT_OK(exa_plan_on_gpu(p, &gpu, workspace, plan));
    EXPECT(plan->workspace_size == size);
    const Problem *planned = &plan->params.problem;
    copy_offsets(p, &p->cu_seqlens, &planned->cu_seqlens), copy_offsets(p, &p->cu_seqlens_k, &planned->cu_seqlens_k);
    for (const Sweep *sweep = plan->sweeps; sweep < plan->sweeps + 2; sweep++)
        if (sweep->schedule.ranking) plan_sweep(planned, &sweep->schedule, sweep->partials.count, &(Planner){0});
    if (p->backward) preprocess(plan);
}

static void walk_keys(const Replay *replay, Walk *walk) {
    const WorkTile *tile = &walk->tile;
    Reach reach = reach_of_tile(&replay->params, replay->tiling, tile);
    Candidates blocks = key_blocks_of(&replay->params, replay->tiling, tile, reach.any);
    Range rows = rows_of_tile(&replay->params, replay->tiling, tile);
    walk->steps = calloc(blocks.count + 1, sizeof(Step));
    for (int32_t n = 0; n < blocks.count; n++) {
        Step step = {.key = block_of_candidate(blocks, n) * replay->tiling.keys};
        step.flags = judge_block(&replay->params, replay->tiling, tile, tile->head, rows, reach.all, step.key);
        if (step.flags) walk->steps[walk->count++] = step;
    }
}

static void walk_queries(const Replay *replay, Walk *walk) {
    const WorkTile *tile = &walk->tile;
    Candidates blocks = query_blocks_of(&replay->params, replay->tiling, tile);
    walk->steps = calloc(blocks.count + 1, sizeof(Step));
    for (int32_t n = 0; n < blocks.count; n++) {
        QueryBlock block = query_block(&replay->params, replay->tiling, tile, block_of_candidate(blocks, n));
        uint32_t verdict = judge_queries(&replay->params, replay->tiling, tile, block, FLAG_BITS);
        if (verdict)
            walk->steps[walk->count++] = (Step){block.head,
                                                rows_of_block(&tile->sequence, block.row, replay->tiling.queries),
                                                tile->first,
                                                verdict % (1 << FLAG_BITS),
                                                verdict >> FLAG_BITS,
                                                block.row_block,
                                                sums_of_block(&replay->params, replay->tiling, tile, block)};
    }
}

static void add_walk(Replay *replay, const WorkTile *tile, int32_t cta) {
    if ((replay->count & (replay->count - 1)) == 0) {
        Walk *more = realloc(replay->walks, 2 * (replay->count + (size_t)1) * sizeof(Walk));
        EXPECT(more);
        replay->walks = more;
    }
    Walk *walk = &replay->walks[replay->count++];
    *walk = (Walk){*tile, .cta = cta};
    if (replay->tiling.tiles_keys) walk_queries(replay, walk);
    else walk_keys(replay, walk);
}

static Bundles bundles_at(const Replay *replay, int32_t batch, const Sequence *s) {
    const Problem *p = &replay->params.problem;
    return bundles_of(&replay->params.stream_k, p->kv_heads, s, keys_in_reach(p, s, batch, replay->tiling.row_lists));
}

static void replay_stream_k(Replay *replay, int64_t ctas) {
    const Params *params = &replay->params;
    const StreamKOrder *order = &params->stream_k;
    uint32_t total = 0, longest = 1;
    for (int32_t i = 0; i < params->partials.count; i++) params->partials.records[i].splits = 0;
    for (int32_t batch = 0; batch < params->problem.batch; batch++) {
        Sequence s = sequence_at(&params->problem, batch);
        Bundles all = bundles_at(replay, batch, &s);
        total += all.bundles * all.cost;
        if (all.bundles && all.cost > longest) longest = all.cost;
    }
    int32_t length = run_length(order, total, longest);
    for (int32_t cta = 0; cta < ctas; cta++)
        for (int32_t batch = 0, start = 0; batch < params->problem.batch; batch++) {
            WorkTile tile = {sequence_at(&params->problem, batch), .batch = batch};
            Bundles all = bundles_at(replay, batch, &tile.sequence);
            for (Range left = bundles_in_run(&all, start, length, cta / order->members); left.begin < left.end;)
                if (take_share(order, &all, left.begin++, start, length, cta, &params->partials, NULL, &tile))
                    add_walk(replay, &tile, cta);
            start += (int32_t)(all.bundles * all.cost);
        }
}

Replay replay_sweep(const Plan *plan, const Sweep *sweep) {
    const Variant *variant = sweep->variant;
    Replay replay = {.params = plan->params};
    if (!variant) return replay;
    const TileOrder *order = &sweep->schedule.order;
    replay.params.schedule = sweep->schedule, replay.params.partials = sweep->partials;
    replay.tiling = (Tiling){variant->tile_queries,
                             variant->tile_keys,
                             order->tiles_keys,
                             variant->pass == FORWARD_PASS,
                             variant->pass >= DECODE_PASS && variant->pass <= DECODE_LATENT_PASS,
                             variant->kind != PLAIN_KIND,
                             variant->pass == BACKWARD_FUSED_PASS,
                             variant->kind >= BIASED_KIND,
                             variant->addressing == BY_INDEX};
    if (replay.tiling.streams_k) {
        replay_stream_k(&replay, sweep->grid);
        return replay;
    }
    int32_t claims = count_claims(&sweep->schedule);
    EXPECT_THAT(claims <= sweep->grid || (family_of(variant)->is_persistent && sweep->schedule.counters),
                "no CTA takes some tile");
    for (int32_t claim = 0; claim < claims; claim++) {
        WorkTile tile;
        describe_tile(&replay.params, replay.tiling, claim, &tile);
        EXPECT(tile.partial < sweep->partials.count);
        record_split(&replay.params, &tile);
        add_walk(&replay, &tile, 0);
    }
    return replay;
}

void free_replay(Replay *replay) {
    for (int32_t n = 0; n < replay->count; n++) free(replay->walks[n].steps);
    free(replay->walks);
}

bool add_in_turn(const Replay *replay, const Walk *walk, const Step *step) {
    if (!replay->tiling.orders_dq) return true;
    uint32_t tile = walk->tile.first / replay->tiling.keys;
    uint32_t *semaphore =
        replay->params.row_blocks.semaphores + 2 * (int64_t)copy_of(&replay->params, step->row_block, tile);
    if (step->flags & STEP_OPENS_DQ) EXPECT_THAT(*semaphore == 0, "a sum of dQ is opened twice");
    else if (*semaphore != step->semaphore) return false;
    *semaphore = step->flags & STEP_CLOSES_DQ ? UINT32_MAX : tile + 1;
    return true;
}
