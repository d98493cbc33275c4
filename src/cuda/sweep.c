#include "cuda/sweep.h"

#include "core/faults.h"

enum {
    // Streamed tensors get one such share. L2 keeps a copy in each of its halves, and the other tensors need room too.
    L2_SHARES = 3,
    // Neighbouring key tiles add to the same dQ one after the other. Other heads between them give each the time.
    INTERLEAVED_HEADS = 8,
    // Over longer walks the tiles of many heads drift apart, and no longer share L2. This bounds heads times the mean
    // walk's steps. It is tuned on full and causal attention; under wide windows no other value is better throughout.
    INTERLEAVED_STEPS = 1024,
    // Under a block mask a block of queries meets few key tiles. With as many heads it would leave L2 between them.
    SPARSE_HEADS = 4,
    MOST_PARTIAL_BYTES = 72 << 20,
    MOST_WAVES = 8, // with more, tiles are split only if some may be far longer than the others
    MOST_LINES = 1 << 30,
};

static bool tiles_keys(const Variant *variant) {
    return variant->pass == BACKWARD_FUSED_PASS || variant->pass == BACKWARD_KEYS_PASS;
}

// A step has one random origin, one block of the bias and one tile of the mask.
bool exa_can_pack(const Params *params) {
    const Problem *p = &params->problem;
    return !p->dropout_threshold && !present(&p->bias) && !p->tile_mask.tiles.stride[HEAD] &&
           ((int64_t)p->queries + FRAGMENT_LINES) * params->group < MOST_LINES;
}

static int32_t choose_pack(const Params *params, const Variant *variant) {
    const Problem *p = &params->problem;
    bool is_able = variant->family == HOPPER_FAMILY || variant->addressing == BY_GATHER;
    if (variant->pass != FORWARD_PASS || !is_able || !exa_can_pack(params)) return 1;
    // Several boxes of Q take a little longer than one.
    int64_t packed = ceil_div(round_up(p->queries, FRAGMENT_LINES) * params->group, variant->tile_queries);
    return has_lists(p) || 50 * packed <= 49 * ceil_div(p->queries, variant->tile_queries) * params->group
               ? params->group
               : 1;
}

static int32_t count_interleaved_heads(const Params *params, const Variant *variant) {
    const Problem *p = &params->problem;
    if (has_row_lists(p)) return params->has_block_mask ? SPARSE_HEADS : INTERLEAVED_HEADS;
    if (variant->family == HOPPER_FAMILY && (p->nondeterministic || variant->pass != BACKWARD_FUSED_PASS))
        return 1; // no chain of waits
    int64_t rows = min64(p->queries / (p->packed ? p->batch : 1), p->left + p->right + variant->tile_keys);
    if ((p->left == OPEN_WINDOW) != (p->right == OPEN_WINDOW)) rows /= 2;
    int64_t steps = ceil_div(max64(rows, 1), variant->tile_queries) * params->group;
    return clamp(INTERLEAVED_STEPS / steps, 1, INTERLEAVED_HEADS);
}

static TileOrder order_of(const Params *params, const Variant *variant, const Gpu *gpu) {
    const Problem *p = &params->problem;
    int32_t rows = gpu->l2_bytes / L2_SHARES / (4 * variant->head_size); // of K and V, or of Q and dO
    if (tiles_keys(variant))
        return (TileOrder){.planes = p->kv_heads,
                           .pack = 1,
                           .tile_rows = variant->tile_keys,
                           .step_rows = variant->tile_queries,
                           .step_heads = params->group,
                           .section_rows = rows / 2 / params->group, // the sums of dQ take as much again
                           .section_unit = 1,
                           .fewest_units = count_interleaved_heads(params, variant),
                           .fewest_rows = params->short_rows + 1,
                           .tiles_keys = true};
    int32_t pack = choose_pack(params, variant);
    return (TileOrder){.planes = p->heads / pack,
                       .pack = pack,
                       .tile_rows = variant->tile_queries,
                       .step_rows = variant->tile_keys,
                       .step_heads = 1,
                       // Tiles of equal cost go head by head. Others go longest first, over as many heads as L2 holds.
                       .section_rows = is_windowed(p) || has_row_lists(p) ? rows : 0,
                       .section_unit = params->group / pack,
                       .fewest_units = 1,
                       .fewest_rows = max32(params->stream_k.most_queries, params->short_rows) + 1,
                       .descending = p->right != OPEN_WINDOW};
}

static Partials form_of_partials(const Problem *p, const TileOrder *order) {
    Summed summed = order->tiles_keys ? OF_DK_AND_DV : p->backward ? OF_DQ : OF_OUT;
    return (Partials){.summed = summed,
                      .lines = order->tile_rows,
                      .columns = (summed == OF_OUT ? 0 : p->head_size) + (summed == OF_DQ ? 0 : p->value_size),
                      .pack = order->pack,
                      .height = FRAGMENT_LINES,
                      .stride = 1,
                      .wrap = -1};
}

void exa_take_partials(Partials *partials, Arena *arena) {
    int64_t lines = (int64_t)partials->count * partials->lines;
    partials->records = take(arena, partials->count, sizeof(Partial));
    if (partials->summed == OF_OUT) partials->statistics = take(arena, lines, 2 * sizeof(float));
    partials->values = take(arena, lines * partials->columns, sizeof(float));
}

static int32_t count_most_partials(const Problem *p, const TileOrder *order, int32_t ctas) {
    Partials form = form_of_partials(p, order);
    int32_t fitting = MOST_PARTIAL_BYTES / (int32_t)sizeof(float) / form.lines / max32(form.columns, 1);
    if (is_jvp(p)) return 0; // nothing would add up the splits' LSE'
    return p->batch_invariant ? (p->backward ? 0 : fitting) : min32(PARTIALS_PER_CTA * ctas, fitting);
}

static Load typical_load(const Problem *p, const TileOrder *order) {
    Sequence s = typical_sequence(p);
    return load_of(order, &s, p->batch * order->planes);
}

static Choice choose_typical_cut(const Problem *p, const TileOrder *order, int32_t ctas, int32_t most_partials) {
    Sequence s = typical_sequence(p);
    Load load = typical_load(p, order);
    return choose_cut(load, (Budget){0, cost_of(load) / (float)ctas, ctas, most_partials, fixed_splits_of(p, &s)});
}

float exa_estimate_steps(const Params *params, const Variant *variant, const Gpu *gpu) {
    TileOrder order = order_of(params, variant, gpu);
    int32_t ctas = gpu->sms * variant->residents;
    return choose_typical_cut(&params->problem, &order, ctas, count_most_partials(&params->problem, &order, ctas)).end;
}

// The last section's longest tile starts late, unless that section has enough other work to go with it.
static int32_t choose_section(const Problem *p, const Schedule *schedule, Load load) {
    TileOrder order = schedule->order;
    Sequence s = typical_sequence(p);
    int32_t planes = p->batch * order.planes, units = planes / order.section_unit;
    float each = cost_of(load) / (float)units / (float)schedule->ctas;
    float split_steps = (float)load.longest / (float)(schedule->cut.whole ? 1 : schedule->cut.splits);
    if (!runs_in_waves(load))
        order.fewest_units =
            (int32_t)fmaxf(ceilf(split_steps / each - (1 - LEAST_GAIN) * (float)units), (float)order.fewest_units);
    return planes_in_section(&order, planes, streamed_rows(&order, &s));
}

// Without lengths the host knows all that the planner kernel would.
static void plan_equal_sequences(const Problem *p, Sweep *sweep) {
    Schedule *schedule = &sweep->schedule;
    const TileOrder *order = &schedule->order;
    Sequence s = typical_sequence(p);
    Load load = typical_load(p, order);
    schedule->tiles = tiles_in_plane(order, &s);
    schedule->cut = choose_typical_cut(p, order, schedule->ctas, count_most_partials(p, order, schedule->ctas)).cut;
    schedule->section = choose_section(p, schedule, load);
    sweep->partials.count = partials_of(schedule->cut, load);
    sweep->grid = schedule->claims = schedule->cut.whole + sweep->partials.count;
}

static int64_t count_most_tiles(const Problem *p, const TileOrder *order) {
    int64_t rows = order->tiles_keys ? p->keys : p->queries;
    if (!p->packed)
        return ceil_div(round_up(rows, FRAGMENT_LINES) * order->pack, order->tile_rows) * p->batch * order->planes;
    if (order->pack > 1) rows += (int64_t)(FRAGMENT_LINES - 1) * p->batch;
    return (rows * order->pack / order->tile_rows + p->batch) * order->planes;
}

// The grid and the workspace must do for any lengths.
static void plan_any_lengths(const Problem *p, Arena *arena, Sweep *sweep) {
    Schedule *schedule = &sweep->schedule;
    const TileOrder *order = &schedule->order;
    int64_t tiles = count_most_tiles(p, order);
    int64_t steps = ceil_div(order->tiles_keys ? p->queries : p->max_keys, order->step_rows) * order->step_heads;
    bool is_lopsided = !order->tiles_keys && (present(&p->page_table) || p->keys > p->queries);
    bool may_pay = steps > (int64_t)2 * COMBINE_STEPS && (is_lopsided || tiles <= (int64_t)MOST_WAVES * schedule->ctas);
    if (may_pay && (double)tiles * (double)(steps + TILE_STEPS) < INT32_MAX)
        sweep->partials.count = (int32_t)min64(count_most_partials(p, order, schedule->ctas), tiles * (steps / 2));
    schedule->has_queues = !p->backward && family_of(sweep->variant)->is_persistent && sweep->partials.count;
    schedule->ranking = take(arena, 1, sizeof(Ranking));
    schedule->ranked = take(arena, p->batch, sizeof(RankedSequence));
    if (schedule->ranking) sweep->partials.used = &schedule->ranking->partials;
    sweep->grid = tiles + sweep->partials.count;
}

void exa_plan_sweep(const Params *params, const Variant *variant, const Gpu *gpu, Arena *arena, Sweep *sweep) {
    const Problem *p = &params->problem;
    Schedule *schedule = &sweep->schedule;
    sweep->variant = variant;
    schedule->order = order_of(params, variant, gpu), schedule->ctas = gpu->sms * variant->residents;
    sweep->partials = form_of_partials(p, &schedule->order);
    if (has_lists(p)) plan_any_lengths(p, arena, sweep);
    else plan_equal_sequences(p, sweep);
    if (sweep->partials.count) exa_take_partials(&sweep->partials, arena);
    if (!family_of(variant)->is_persistent) return;
    if (!p->backward && (has_lists(p) || sweep->grid > schedule->ctas))
        schedule->counters = take(arena, 2, sizeof(uint32_t));
    sweep->grid = min64(sweep->grid, schedule->ctas);
}

Cut exa_typical_cut(const Problem *p, const Sweep *sweep) {
    if (!has_lists(p)) return sweep->schedule.cut;
    return choose_typical_cut(p, &sweep->schedule.order, sweep->schedule.ctas, sweep->partials.count).cut;
}
