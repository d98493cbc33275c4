#include "cuda/splits.h"

#include "cuda/staging.h"

enum {
    MOST_PARTIAL_BYTES = 64 << 20, // of a sweep
    MOST_WAVES = 8,                // of whole tiles; with more, the last one hardly matters
    // Costs, counted in steps, as measured on an H100.
    TILE_STEPS = 2,          // loading a tile, and storing its results
    COMBINE_STEPS = 4,       // starting the kernel that combines the parts
    BYTES_IN_STEP = 3 << 20, // of parts, written and read back
};
#define LEAST_GAIN 0.92 // the estimate is rough

static Shape shape_of_result(const Problem *p, const TileOrder *order, bool second) {
    if (order->tiles_keys) return exa_key_shape(p, second ? p->value_size : p->head_size);
    if (p->backward) return exa_query_shape(p, second ? 0 : p->head_size);
    return exa_query_shape(p, second ? 2 : p->value_size);
}

int64_t exa_count_results(const Problem *p, const TileOrder *order) {
    Shape first = shape_of_result(p, order, false), second = shape_of_result(p, order, true);
    return (int64_t)first.batch * first.heads * first.rows * (first.columns + second.columns);
}

static double estimate_steps(const Params *params, const Variant *variant, bool tiles_keys, double waves,
                             int32_t splits) {
    const Problem *p = &params->problem;
    double sequences = p->packed ? p->batch : 1, queries = p->queries / sequences;
    double keys = p->packed && !present(&p->page_table) ? p->keys / sequences : p->max_keys;
    // A cache's capacity says nothing of its lengths, and must not size the workspace. It holds a fresh prompt at
    // least.
    if (present(&p->kv_lengths) && !p->backward) keys = fmin(keys, queries);
    double streamed = tiles_keys ? queries : keys, window = (double)(p->left + p->right) + variant->tile_keys;
    double steps = ceil(fmin(streamed, window) / (tiles_keys ? variant->tile_queries : variant->tile_keys) / splits);
    double longest = steps * (tiles_keys ? params->group : 1), mean = longest;
    if (is_windowed(p) && streamed < window) mean *= 1 - fmin(keys, queries) / keys / 2;
    else waves = ceil(waves);
    return fmax(waves * (mean + TILE_STEPS), longest + TILE_STEPS);
}

static int32_t choose_bits(const Params *params, const Variant *variant, const TileOrder *order, double waves) {
    double bytes = (double)exa_count_results(&params->problem, order) * sizeof(float);
    double best = estimate_steps(params, variant, order->tiles_keys, waves, 1);
    int32_t chosen = 0;
    for (int32_t bits = 1, splits = 2; bytes * splits <= MOST_PARTIAL_BYTES && splits <= best; bits++, splits *= 2) {
        double steps = estimate_steps(params, variant, order->tiles_keys, waves * splits, splits) + COMBINE_STEPS +
                       bytes * splits / BYTES_IN_STEP;
        if (steps < LEAST_GAIN * best) best = steps, chosen = bits;
    }
    return chosen;
}

void exa_plan_splits(const Params *params, const Variant *variant, int64_t tiles, const Gpu *gpu, Arena *arena,
                     Schedule *schedule) {
    const Problem *p = &params->problem;
    double waves = (double)tiles / (gpu->sms * variant->residents);
    if (p->batch_invariant || p->max_keys == 0 || tiles == 0 || waves > MOST_WAVES) return;
    schedule->split_bits = choose_bits(params, variant, &schedule->order, waves);
    for (int i = 0; i < 2 && schedule->split_bits; i++) {
        Shape shape = shape_of_result(p, &schedule->order, i);
        shape.heads <<= schedule->split_bits;
        if (shape.columns) schedule->partials[i] = exa_take_view(arena, EXA_FLOAT32, shape);
    }
}

void exa_redirect_to_partials(Params *params) {
    Problem *p = &params->problem;
    const View *splits = params->schedule.partials;
    if (params->schedule.order.tiles_keys) p->dk = splits[0], p->dv = splits[1];
    else if (p->backward) p->dq = splits[0];
    else p->out = splits[0], p->out_rest = (View){0};
}
