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
    for (int32_t key = next_key_of(p, panel, 0, keys); key < keys.end;
         key = next_key_of(p, panel, walk->block.keys.end, keys)) {
        if (is_interrupted(job)) break;
        open_block(&walk->block, key, keys);
        if (!find_tile(p, panel, &walk->block, walk->tile)) continue;
        if (!panel->started) load_backward_panel(p, scratch->states, scratch);
        load_block(walk);
        differentiate_tile(p, scratch->states, &walk->block, walk->tile);
        apply_slopes(panel, walk->tile);
        if (p->tangents) {
            load_tangent_block(p, scratch);
            differentiate_tile_again(p, scratch->states, scratch);
        }
        add_tile_to_region(p, panel, walk->tile, region);
    }
}

// The tokens of a batch, or of all packed sequences, that may add to the region.
static Range find_tokens(const Job *job, int32_t batch, const BiasRegion *region) {
    const Problem *p = &job->problem;
    Range tokens = sources(p, ROW, region->tokens, p->queries);
    if (!job->readers) return tokens;
    return intersect(tokens, readers_of(job, batch, sources(p, COLUMN, region->keys, p->max_keys)));
}

// The number of packed sequences that start below `token`.
static int32_t sequences_below(const Problem *p, int32_t token) {
    int32_t low = 0, high = p->batch;
    while (low < high) {
        int32_t middle = low + (high - low) / 2;
        if (allotted_rows(&p->cu_seqlens, middle, p->queries).begin < token) low = middle + 1;
        else high = middle;
    }
    return low;
}

static Range find_sequences(const Job *job, const BiasRegion *region) {
    const Problem *p = &job->problem;
    if (!p->packed) return sources(p, BATCH, (Range){region->batch, region->batch + 1}, p->batch);
    Range tokens = find_tokens(job, 0, region);
    if (is_empty(tokens)) return (Range){0, 0};
    return (Range){max32(sequences_below(p, tokens.begin + 1) - 1, 0), sequences_below(p, tokens.end)};
}

static void add_sequence_to_region(const Job *job, int32_t batch, BackwardScratch *scratch, const BiasRegion *region) {
    const Problem *p = &job->problem;
    Sequence s = sequence_at(p, batch);
    Range heads = sources(p, HEAD, (Range){region->head, region->head + 1}, p->heads);
    Range tokens = intersect(find_tokens(job, batch, region), (Range){s.q_start, s.q_start + s.queries});
    Range keys = sources(p, COLUMN, region->keys, s.keys);
    for (int32_t head = heads.begin; head < heads.end; head++)
        for (int32_t token = tokens.begin; token < tokens.end && !is_interrupted(job); token += PANEL_ROWS) {
            Range own = {token, min32(token + PANEL_ROWS, tokens.end)};
            PanelPlace place = {{head, head + 1}, {own.begin - s.q_start, own.end - s.q_start}};
            // A few rows that see every key stretch the readers over many that the mask hides.
            MaskLines lines = mask_lines(&p->tile_mask, batch, place.heads, own);
            if (first_shown_key(&p->tile_mask, &lines, keys) == keys.end) continue;
            scratch->walk.task = (Task){.sequence = s, .batch = batch, .kv_head = head / (p->heads / p->kv_heads)};
            place_panel(p, &s, batch, place, scratch->walk.panels);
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
    Range batches = find_sequences(job, &region);
    open_products(scratch.walk.backlog);
    for (int32_t batch = batches.begin; batch < batches.end; batch++)
        add_sequence_to_region(job, batch, &scratch, &region);
    close_products(scratch.walk.backlog);
    store_bias_region(p, &region);
}

#endif
