// The gradient of the bias, in the bias's own shape. Each region of it has one owner, which recomputes every tile that
// falls on the region, in a fixed order.
#ifndef EXA_CPU_KERNEL_BIAS_GRADIENT_H
#define EXA_CPU_KERNEL_BIAS_GRADIENT_H

#include "cpu/kernel/backward.h"

enum { BIAS_REGION_KEYS = 2 * BLOCK_KEYS };

// A row's gradients nearly cancel, and a broadcast bias may sum millions of them.
typedef double BiasSums[BIAS_REGION_KEYS][PANEL_ROWS];

typedef struct {
    int32_t batch, head; // in d_bias
    Range tokens, keys;  // in d_bias
    BiasSums *sums;      // [key - keys.begin][token - tokens.begin]; if rows are summed, any lane may hold a part
} BiasRegion;

static bool is_summed(const Problem *p, int32_t axis) { return p->d_bias_shape[axis] == 1; }

// The indices that fall on `own`, along an axis of the scores that has `size`.
static Range sources(const Problem *p, int32_t axis, Range own, int32_t size) {
    return is_summed(p, axis) ? (Range){0, size} : intersect(own, (Range){0, size});
}

static int64_t count_bias_regions(const Problem *p) {
    const int32_t *shape = p->d_bias_shape;
    return ceil_div(shape[COLUMN], BIAS_REGION_KEYS) * ceil_div(shape[ROW], PANEL_ROWS) * shape[HEAD] * shape[BATCH];
}

static BiasRegion bias_region_at(const Problem *p, int64_t index) {
    const int32_t *shape = p->d_bias_shape;
    int64_t across = ceil_div(shape[COLUMN], BIAS_REGION_KEYS), down = ceil_div(shape[ROW], PANEL_ROWS);
    int32_t key = (int32_t)(index % across) * BIAS_REGION_KEYS, token = (int32_t)(index / across % down) * PANEL_ROWS;
    int64_t plane = index / across / down;
    return (BiasRegion){.batch = (int32_t)(plane / shape[HEAD]),
                        .head = (int32_t)(plane % shape[HEAD]),
                        .tokens = {token, min32(token + PANEL_ROWS, shape[ROW])},
                        .keys = {key, min32(key + BIAS_REGION_KEYS, shape[COLUMN])}};
}

static void add_tile_to_region(const Problem *p, const Panel *panel, const Tile *tile, const BiasRegion *region) {
    int32_t lane = is_summed(p, ROW) ? 0 : panel->first_token - region->tokens.begin;
    const float *gradients = tile->gradients;
    for (int32_t key = tile->keys.begin; key < tile->keys.end; key++, gradients += PANEL_ROWS) {
        double *sums = &(*region->sums)[is_summed(p, COLUMN) ? 0 : key - region->keys.begin][lane];
        for (int32_t row = 0; row < panel->rows; row++) sums[row] += gradients[row];
    }
}

static void add_panel_to_region(const Job *job, BackwardScratch *scratch, const BiasRegion *region) {
    const Problem *p = &job->problem;
    Walk *walk = &scratch->walk;
    const Panel *panel = walk->panels;
    Range keys = intersect(sources(p, COLUMN, region->keys, p->max_keys), panel->seen_by_any);
    for (int32_t first_key = block_start(keys.begin); first_key < keys.end; first_key += BLOCK_KEYS) {
        if (is_interrupted(job)) break;
        open_block(&walk->block, first_key, keys);
        if (!find_tile(p, panel, &walk->block, walk->tile)) continue;
        if (!panel->started) load_backward_panel(p, scratch->states, scratch);
        load_block(walk);
        differentiate_tile(p, scratch->states, &walk->block, walk->tile);
        add_tile_to_region(p, panel, walk->tile, region);
    }
}

static void add_sequence_to_region(const Job *job, int32_t batch, BackwardScratch *scratch, const BiasRegion *region) {
    const Problem *p = &job->problem;
    Sequence s = sequence_at(p, batch);
    Range heads = sources(p, HEAD, (Range){region->head, region->head + 1}, p->heads);
    Range rows = sources(p, ROW, (Range){region->tokens.begin - s.q_start, region->tokens.end - s.q_start}, s.queries);
    for (int32_t head = heads.begin; head < heads.end; head++)
        for (int32_t row = rows.begin; row < rows.end && !is_interrupted(job); row += PANEL_ROWS) {
            scratch->walk.task = (Task){.sequence = s, .batch = batch, .kv_head = head / (p->heads / p->kv_heads)};
            place_panel(p, &s, batch, (PanelPlace){{head, head + 1}, {row, min32(row + PANEL_ROWS, rows.end)}},
                        scratch->walk.panels);
            add_panel_to_region(job, scratch, region);
        }
}

static void store_bias_region(const Problem *p, const BiasRegion *region) {
    int32_t keys = length_of(region->keys), parts = is_summed(p, ROW) ? PANEL_ROWS : 1;
    for (int32_t row = 0; row < length_of(region->tokens); row++) {
        float gradients[BIAS_REGION_KEYS];
        for (int32_t key = 0; key < keys; key++) {
            double sum = 0;
            for (int32_t part = 0; part < parts; part++) sum += (*region->sums)[key][row + part];
            gradients[key] = (float)sum;
        }
        Matrix to = matrix_at(&p->d_bias, region->batch, region->head, region->tokens.begin + row, region->keys.begin);
        store_rows(to, 1, keys, gradients, 0);
    }
}

static void bias_gradient_region(const void *argument, int64_t index, int32_t worker) {
    const Job *job = argument;
    const Problem *p = &job->problem;
    if (is_interrupted(job)) return;
    Arena arena = worker_arena(job, worker);
    BackwardScratch scratch = take_backward_scratch(job, &arena);
    BiasRegion region = bias_region_at(p, index);
    region.sums = take(&arena, 1, sizeof(BiasSums));
    memset(region.sums, 0, sizeof(BiasSums));
    Range batches = sources(p, BATCH, (Range){region.batch, region.batch + 1}, p->batch);
    open_products(scratch.walk.backlog);
    for (int32_t batch = batches.begin; batch < batches.end; batch++)
        add_sequence_to_region(job, batch, &scratch, &region);
    close_products(scratch.walk.backlog);
    store_bias_region(p, &region);
}

#endif
