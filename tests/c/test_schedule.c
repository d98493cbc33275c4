// The GPU's schedule over drawn problems: each visible pair is met once, each result is written once, the combine
// kernel finds every split, and the ordered sums of dQ finish however few CTAs are resident.
#include "replay.h"
#include "scene.h"

#include "core/check.h"

#include <stdlib.h>

enum { MOST_CTAS = 6, KEY_UNIT = 32 };

static Scene scene;
static Problem p;
static Plan plan;
static uint8_t *met, *written; // by row and KEY_UNIT keys; by row, or by key

static int64_t units_across(void) { return ceil_div(p.max_keys, 128) * 128 / KEY_UNIT; }

static int64_t place_of_row(int32_t batch, int32_t head, int32_t token) {
    return ((int64_t)(p.packed ? 0 : batch) * p.heads + head) * max32(p.queries, p.keys) + token;
}

static int32_t count_visible(const Sequence *s, int32_t batch, HeadRow at, Range keys) {
    int32_t count = 0;
    for (Range seen = intersect(keys, keys_of_row(&p, s, batch, at.row)); seen.begin < seen.end; seen.begin++)
        count += !scene.mask.type || get(&scene.mask, AT(batch, at.head, s->q_start + at.row, seen.begin)) != 0;
    return count;
}

static void meet(const Replay *replay, const WorkTile *tile, const Step *step, HeadRow at) {
    const Sequence *s = &tile->sequence;
    int32_t keys = replay->tiling.keys;
    EXPECT_THAT(step->flags & STEP_EDGE ||
                    count_visible(s, tile->batch, at, (Range){step->key, step->key + keys}) == keys,
                "a step hides nothing, but should");
    for (int32_t key = step->key; key < step->key + keys; key += KEY_UNIT)
        EXPECT(met[place_of_row(tile->batch, at.head, s->q_start + at.row) * units_across() + key / KEY_UNIT]++ == 0);
}

static void meet_pairs(const Replay *replay, const Walk *walk) {
    const WorkTile *tile = &walk->tile;
    for (const Step *step = walk->steps; step < walk->steps + walk->count; step++)
        for (int32_t line = 0; line < replay->tiling.queries; line++) {
            HeadRow at = replay->tiling.tiles_keys ? (HeadRow){step->head, step->rows.begin + line}
                                                   : line_of_tile(&replay->params, replay->tiling, tile, line);
            if (at.row < tile->sequence.queries) meet(replay, tile, step, at);
        }
}

static void write_whole_tile(const Replay *replay, const WorkTile *tile) {
    const Sequence *s = &tile->sequence;
    bool of_keys = replay->tiling.tiles_keys;
    for (int32_t line = 0; line < (of_keys ? replay->tiling.keys : replay->tiling.queries); line++) {
        HeadRow at = of_keys ? (HeadRow){tile->head, tile->first + line}
                             : line_of_tile(&replay->params, replay->tiling, tile, line);
        if (at.row < (of_keys ? s->keys : s->queries))
            written[place_of_row(tile->batch, at.head, (of_keys ? s->k_start : s->q_start) + at.row)]++;
    }
}

// As the combine kernel reads the pool. Returns how many partials it sums.
static int32_t write_split_tiles(const Partials *pool) {
    int32_t summed = 0;
    for (int32_t i = 0; i < (pool->used ? min32(*pool->used, pool->count) : pool->count); i++) {
        const Partial *partial = &pool->records[i];
        if (partial->splits == 0) continue;
        const Partial *first = &pool->records[partial->first_partial];
        EXPECT(partial_of_split(pool, partial->first_partial, partial->split) == i && partial->split < partial->splits);
        EXPECT(first->batch == partial->batch && first->plane == partial->plane && first->first == partial->first);
        EXPECT(first->split == 0 && first->splits == partial->splits);
        if (partial->split) continue;
        summed += partial->splits;
        for (int32_t line = 0; line < pool->lines; line++) {
            HeadRow at = locate_line(pool->pack, pool->height, partial->plane, partial->first + line);
            if (at.row < partial->rows) written[place_of_row(partial->batch, at.head, partial->start + at.row)]++;
        }
    }
    return summed;
}

static void run_sweep(const Replay *replay) {
    int32_t splits = 0;
    for (const Walk *walk = replay->walks; walk < replay->walks + replay->count; walk++) {
        meet_pairs(replay, walk);
        if (walk->tile.partial < 0) write_whole_tile(replay, &walk->tile);
        else splits++;
    }
    EXPECT(write_split_tiles(&replay->params.partials) == splits);
}

static void expect_all_done(bool of_keys) {
    for (int32_t plane = 0; plane < p.batch * p.heads; plane++) {
        int32_t batch = plane / p.heads, head = plane % p.heads;
        Sequence s = sequence_at(&p, batch);
        if (plan.params.short_rows && s.queries <= plan.params.short_rows) {
            EXPECT(s.keys <= plan.params.short_rows);
            continue;
        }
        for (int32_t row = 0; row < (!of_keys ? s.queries : head < p.kv_heads ? s.keys : 0); row++)
            EXPECT(written[place_of_row(batch, head, (of_keys ? s.k_start : s.q_start) + row)] == 1);
        for (int32_t row = 0; row < s.queries; row++)
            for (int32_t key = 0; key < s.keys; key += KEY_UNIT)
                EXPECT(met[place_of_row(batch, head, s.q_start + row) * units_across() + key / KEY_UNIT] ||
                       !count_visible(&s, batch, (HeadRow){head, row}, (Range){key, key + KEY_UNIT}));
    }
}

// Resident CTAs claim work tiles by counting, and run in any order.
static void sum_dq(const Replay *replay, int32_t resident) {
    const Walk *held[MOST_CTAS] = {0};
    int32_t done[MOST_CTAS] = {0}, claims = 0;
    for (bool moved = true; moved;) {
        moved = false;
        for (int32_t n = 0, start = (int32_t)between(0, resident - 1); n < resident && !moved; n++) {
            int32_t cta = (start + n) % resident;
            if (held[cta] && done[cta] < held[cta]->count)
                done[cta] += moved = add_in_turn(replay, held[cta], &held[cta]->steps[done[cta]]);
            else if (claims < replay->count) held[cta] = &replay->walks[claims++], done[cta] = 0, moved = true;
        }
    }
    for (int32_t cta = 0; cta < resident; cta++)
        EXPECT_THAT(!held[cta] || done[cta] == held[cta]->count, "a key tile waits for ever");
}

// Each sum that a tile adds to is closed, has room of its own, and is combined if it is one of several copies.
static void expect_dq_closed(const Replay *replay) {
    const Params *params = &replay->params;
    const RowBlocks *all = &params->row_blocks;
    int32_t *owners = new_memory(((size_t)all->sums_per_head * (size_t)p.heads + 1) * sizeof(int32_t)), closed = 0;
    memset(owners, -1, (size_t)all->sums_per_head * p.heads * sizeof(int32_t));
    for (const Walk *walk = replay->walks; walk < replay->walks + replay->count; walk++)
        for (const Step *step = walk->steps; step < walk->steps + walk->count; step++) {
            int32_t copy = copy_of(params, step->row_block, step->key / replay->tiling.keys);
            EXPECT(all->semaphores[2 * (int64_t)copy] == UINT32_MAX);
            EXPECT(all->copies == 1 || params->dq_copies.records[copy].splits > 0);
            closed += (step->flags & STEP_CLOSES_DQ) != 0;
            if (step->flags & STEP_CLOSES_DQ) continue;
            EXPECT(step->sums < all->sums_per_head * p.heads);
            EXPECT(owners[step->sums] < 0 || owners[step->sums] == step->row_block);
            owners[step->sums] = step->row_block;
        }
    EXPECT(all->copies == 1 || write_split_tiles(&params->dq_copies) == closed);
}

static void test_call(int32_t family, int32_t sms) {
    size_t rows = (size_t)place_of_row(p.batch - 1, p.heads, 0);
    met = new_memory(rows * units_across() + 1), written = new_memory(rows);
    plan_call(&p, family, sms, &plan);
    for (int i = 0; i < 2; i++) {
        if (i == 0 || p.backward) memset(met, 0, rows * units_across()), memset(written, 0, rows);
        Replay replay = replay_sweep(&plan, &plan.sweeps[i]);
        run_sweep(&replay);
        if (p.backward ? plan.sweeps[i].variant != NULL : i == 1) expect_all_done(replay.tiling.tiles_keys);
        if (replay.tiling.orders_dq) sum_dq(&replay, (int32_t)between(1, MOST_CTAS)), expect_dq_closed(&replay);
        free_replay(&replay);
    }
}

// What a GPU call cannot refuse. Packed offsets are made to rise before any of this runs.
static void spoil_lengths(void) {
    const exa_problem *given = &scene.problem;
    const exa_tensor *lists[] = {&given->q_lengths, &given->kv_lengths, &given->sequence_offsets};
    for (size_t n = 0; n < COUNT(lists); n++)
        if (lists[n]->type) set(lists[n], AT(0, 0, 0, 0), (double)ONE_OF(INT32_MIN, -1, 5000, INT32_MAX));
}

static void test_drawn_calls(void) {
    const uint32_t positions =
        CAUSAL | WINDOW | OFFSET | SEQUENCE_OFFSETS | Q_LENGTHS | KV_LENGTHS | PACKED | KEY_RANGE | BLOCK_MASK;
    int32_t splits = 0, copies = 0, packs = 0, streams = 0, spans = 0;
    for (int trial = 0; trial < count_cases(600); trial++) {
        Recipe r = {EXA_FLOAT16, ONE_OF(1, 1, 2, 5), .kv_heads = between(1, 2), .head_size = 1, .value_size = 1};
        r.heads = r.kv_heads * ONE_OF(1, 1, 2, 3, 16), r.options = random_options() & positions;
        r.queries = one_in(2) ? between(1, 70) : between(1, r.batch == 1 ? 700 : 300);
        r.keys = between(1, r.queries * r.heads * r.batch < 600 ? 6000 : 700);
        if (one_in(20))
            r.batch = r.kv_heads = 1, r.heads = 16, r.queries = between(520, 1100), r.keys = between(1, 700);
        describe("call %d: batch %d, heads %d/%d, %d x %d, options %#x", trial, (int)r.batch, (int)r.heads,
                 (int)r.kv_heads, (int)r.queries, (int)r.keys, (unsigned)r.options);
        make_scene(&scene, r);
        Operand operands[PROBLEM_OPERANDS];
        const exa_gradients *gradients = trial % 2 ? &scene.gradients : NULL;
        EXPECT_OK(exa_check_problem(&(Call){.operands = operands}, &scene.problem, gradients, &p));
        p.batch_invariant = one_in(4);
        if (one_in(4)) spoil_lengths();
        p.head_size = p.value_size = (int32_t)ONE_OF(64, 128, 256, 512); // no kernel runs, so no tensor is read
        test_call(one_in(4) ? PORTABLE_FAMILY : HOPPER_FAMILY, (int32_t)ONE_OF(3, 20, 132));
        splits += plan.sweeps[0].partials.count > 0, copies += plan.params.dq_copies.count > 0;
        packs += plan.sweeps[0].schedule.order.pack > 1, streams += plan.params.stream_k.splits;
        spans += plan.key_span_words > 0;
        free_all_memory();
    }
    EXPECT_THAT(count_cases(600) < 600 || min32(min32(splits, copies), min32(min32(packs, streams), spans)) > 0,
                "drawn: %d with splits, %d with copies, %d packed, %d under stream-K, %d with spans", splits, copies,
                packs, streams, spans);
}

int main(void) {
    test_drawn_calls();
    return 0;
}
