#include "cuda/splits.h"

#include "cuda/staging.h"

enum {
    MOST_PART_BYTES = 64 << 20, // of a sweep
    MOST_WAVES = 8,             // of whole tiles; with more, the last one hardly matters
    // Costs, counted in steps, as measured on an H100.
    TILE_STEPS = 2,          // loading a tile, and storing its results
    JOIN_STEPS = 4,          // starting the kernel that joins the parts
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

static double estimate_steps(const Work *work, const Variant *variant, bool tiles_keys, double waves, int32_t parts) {
    const Problem *p = &work->problem;
    double sequences = p->packed ? p->batch : 1, queries = p->queries / sequences;
    double keys = p->packed && !present(&p->page_table) ? p->keys / sequences : p->max_keys;
    // A cache's capacity says nothing of its lengths, and must not size the workspace. It holds a fresh prompt at
    // least.
    if (present(&p->kv_lengths) && !p->backward) keys = fmin(keys, queries);
    double streamed = tiles_keys ? queries : keys, window = (double)(p->left + p->right) + variant->tile_keys;
    double steps = ceil(fmin(streamed, window) / (tiles_keys ? variant->tile_queries : variant->tile_keys) / parts);
    double longest = steps * (tiles_keys ? work->group : 1), mean = longest;
    if (is_windowed(p) && streamed < window) mean *= 1 - fmin(keys, queries) / keys / 2;
    else waves = ceil(waves);
    return fmax(waves * (mean + TILE_STEPS), longest + TILE_STEPS);
}

static int32_t choose_bits(const Work *work, const Variant *variant, const TileOrder *order, double waves) {
    double bytes = (double)exa_count_results(&work->problem, order) * sizeof(float);
    double best = estimate_steps(work, variant, order->tiles_keys, waves, 1);
    int32_t chosen = 0;
    for (int32_t bits = 1, parts = 2; bytes * parts <= MOST_PART_BYTES && parts <= best; bits++, parts *= 2) {
        double steps = estimate_steps(work, variant, order->tiles_keys, waves * parts, parts) + JOIN_STEPS +
                       bytes * parts / BYTES_IN_STEP;
        if (steps < LEAST_GAIN * best) best = steps, chosen = bits;
    }
    return chosen;
}

void exa_plan_parts(const Work *work, const Variant *variant, int64_t tiles, const Gpu *gpu, Arena *arena,
                    Schedule *schedule) {
    const Problem *p = &work->problem;
    double waves = (double)tiles / (gpu->multiprocessors * variant->residents);
    if (p->batch_invariant || p->max_keys == 0 || tiles == 0 || waves > MOST_WAVES) return;
    schedule->part_bits = choose_bits(work, variant, &schedule->order, waves);
    for (int i = 0; i < 2 && schedule->part_bits; i++) {
        Shape shape = shape_of_result(p, &schedule->order, i);
        shape.heads <<= schedule->part_bits;
        if (shape.columns) schedule->parts[i] = exa_take_view(arena, EXA_FLOAT32, shape);
    }
}

void exa_redirect_to_parts(Work *work) {
    Problem *p = &work->problem;
    const View *parts = work->schedule.parts;
    if (work->schedule.order.tiles_keys) p->dk = parts[0], p->dv = parts[1];
    else if (p->backward) p->dq = parts[0];
    else p->out = parts[0], p->out_rest = (View){0};
}
