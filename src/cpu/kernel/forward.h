// The forward pass: an online softmax over the blocks of keys, for each panel of a task.
#ifndef EXA_CPU_KERNEL_FORWARD_H
#define EXA_CPU_KERNEL_FORWARD_H

#include "cpu/kernel/decode.h"
#include "cpu/kernel/results.h"
#include "cpu/kernel/softmax.h"

typedef struct {
    Softmax rows;
    float largest[PANEL_ROWS]; // of the keys' scores; the softmax's maximum counts the sink too
    Fold fold;
    Panel *panel;
    float *out; // laid out like the panel's queries, and not yet divided by the row sums
} ForwardPanel;

static ForwardPanel *take_forward_panels(const Job *job, const Walk *walk, Arena *arena) {
    ForwardPanel *states = take(arena, job->task_panels, sizeof(ForwardPanel));
    for (int32_t i = 0; i < job->task_panels; i++) {
        float *out = take_transposed(arena, job->problem.value_size);
        if (states) states[i].panel = &walk->panels[i], states[i].out = out;
    }
    for (int32_t i = 0; i < job->task_panels; i++) { // apart, as most calls never touch them
        float *sums = take_transposed(arena, job->problem.value_size);
        if (states) states[i].fold.sums = sums;
    }
    return states;
}

// The sinks belong to the first split.
static void start_forward_panel(const Walk *walk, ForwardPanel *state) {
    const Problem *p = walk->problem;
    Panel *panel = state->panel;
    if (panel->started) return;
    panel->started = true, state->fold.used = false;
    load_queries(p, panel, walk->staging);
    clear_floats(state->out, (int64_t)narrow_pitch(p->value_size) * (panel->narrow ? panel->rows : PANEL_ROWS));
    start_softmax(&state->rows, panel, walk->task.split == 0 ? &p->sinks : &(View){0});
    for (int32_t row = 0; row < PANEL_ROWS; row++) state->largest[row] = -INFINITY;
}

// Nothing may wait in the backlog.
static void add_weighted_values(Walk *walk, ForwardPanel *state, const float *weights, float *factors) {
    const Problem *p = walk->problem;
    KeyBlock *block = &walk->block;
    screen_values(walk, state->panel);
    if (!block->arranged) choose_summands(block, block->keys, values_for(p, block, block->keys));
    block->arranged = true;
    sum_over_keys(state->panel, block, walk->tile->keys, weights, p->value_size, state->out, factors);
    if (block->spoiled) add_spoiled_values(walk, state->panel, state->out);
}

static void add_values(Walk *walk, ForwardPanel *state, float *factors) {
    settle(walk->backlog);
    add_weighted_values(walk, state, as_weights(state->panel, &walk->block, walk->tile->keys, walk->tile->scores),
                        factors);
}

// Beside products of pairs, each pass over the scores shows. So one pass scales, weighs and rounds them, and the
// maximum is taken before the scale, which is positive.
static void attend_tile_in_words(Walk *walk, ForwardPanel *state) {
    const Problem *p = walk->problem;
    const Panel *panel = state->panel;
    const float rest = rest_of_scale(p->scale), late = changes_scores(p) ? 1 : rest;
    _Alignas(CACHE_LINE) float row_max[PANEL_ROWS], factors[PANEL_ROWS];
    for (int32_t row = 0; row < PANEL_ROWS; row++) row_max[row] = -INFINITY;
    score_tile_at_scale(p, panel, &walk->block, walk->tile, changes_scores(p) ? rest : 1, row_max);
    for (int32_t row = 0; row < PANEL_ROWS; row += LANES) {
        store(state->largest + row, larger(load(row_max + row) * late, load(state->largest + row)));
        store(row_max + row, larger(load(state->largest + row), load(state->rows.row_max + row)));
    }
    float *weights = other_weights_room(&walk->block, panel);
    if (late == 1) weigh_into_words(&state->rows, panel, walk->tile, 1, row_max, factors, weights);
    else weigh_into_words(&state->rows, panel, walk->tile, late, row_max, factors, weights);
    settle(walk->backlog);
    add_weighted_values(walk, state, weights, factors);
}

static void attend_tile(Walk *walk, ForwardPanel *state) {
    const Problem *p = walk->problem;
    const Panel *panel = state->panel;
    Tile *tile = walk->tile;
    _Alignas(CACHE_LINE) float row_max[PANEL_ROWS], factors[PANEL_ROWS];
    if (panel->narrow) {
        decode_scores(walk);
        apply_options(p, panel, &walk->block, tile, state->largest);
    } else {
        score_tile(p, panel, &walk->block, tile, state->largest);
    }
    for (int32_t row = 0; row < panel->rows; row += LANES)
        store(row_max + row, larger(load(state->largest + row), load(state->rows.row_max + row)));
    weigh_scores(&state->rows, panel, tile, row_max, factors);
    if (p->dropout_threshold) {
        draw_dropout(p, panel, tile, 1); // the gain comes last, so that a row's top weight is not rounded
        multiply_elements(panel, tile, tile->scores, tile->dropout_factors);
    }
    if (panel->narrow) decode_values(walk, state->out, factors);
    else add_values(walk, state, factors);
}

static void finish_forward_panel(const Job *job, const Walk *walk, ForwardPanel *state) {
    const Problem *p = walk->problem;
    const Panel *panel = state->panel;
    start_forward_panel(walk, state);
    unfold(&state->fold, panel, &state->rows, state->out, p->value_size);
    float *sums = panel->narrow ? state->out : walk->staging;
    int64_t pitch = panel->narrow ? narrow_pitch(p->value_size) : pitch_of(p->value_size);
    if (!panel->narrow) transpose(state->out, PANEL_ROWS, p->value_size, panel->rows, sums, pitch);
    for (int32_t head = 0, row = 0; head < panel->heads; head++, row += panel->tokens) {
        Results results = {
            panel->batch, panel->head + head,        panel->first_token,        panel->tokens,       sums + row * pitch,
            pitch,        state->rows.row_max + row, state->rows.row_sum + row, state->largest + row};
        if (job->cuts[panel->batch].splits > 1) write_partials(job, &walk->task, &results);
        else write_output(p, &results);
    }
}

// A wide panel reads a copy of the block, and prefetches for the tiles after it.
static void prepare_wide_tile(Walk *walk, const Panel *panel) {
    const Problem *p = walk->problem;
    if (!walk->block.loaded) {
        load_block(walk);
        expect_next_block(walk);
    }
    const Panel *unstarted = expect_next_tile(walk, panel, &p->out, p->value_size);
    if (unstarted) expect_panel(unstarted, &p->q, p->head_size);
}

static void forward_task(const Job *job, Walk *walk, ForwardPanel *states) {
    const Problem *p = &job->problem;
    const bool is_wide = !walk->panels->narrow;
    if (is_wide) open_products(walk->backlog);
    else *walk->backlog = (Backlog){0};
    for (int32_t key = next_key(walk, 0); key < walk->keys.end; key = next_key(walk, walk->block.keys.end)) {
        if (is_interrupted(job)) break;
        bool folds = leaves_segment(&walk->block, key);
        open_block(&walk->block, key, walk->keys);
        if (present(&p->page_table)) find_missing_keys(walk);
        for (ForwardPanel *state = states; folds && state < states + walk->task.panels; state++)
            if (state->panel->started)
                fold_segment(&state->fold, state->panel, &state->rows, state->out, p->value_size);
        for (int32_t i = 0; i < walk->task.panels; i++) {
            if (!find_tile(p, &walk->panels[i], &walk->block, walk->tile)) continue;
            start_forward_panel(walk, &states[i]);
            if (is_wide) prepare_wide_tile(walk, &walk->panels[i]);
            (PAIRED && is_wide && !p->dropout_threshold ? attend_tile_in_words : attend_tile)(walk, &states[i]);
            forget_screening(&walk->block);
        }
    }
    settle(walk->backlog);
    if (is_wide) close_products(walk->backlog);
    for (int32_t i = 0; i < walk->task.panels && !is_interrupted(job); i++) finish_forward_panel(job, walk, &states[i]);
    Cut *cut = &job->cuts[walk->task.batch];
    if (cut->splits > 1) cut->unfinished--;
}

static void forward_item(const void *argument, int64_t index, int32_t worker) {
    const Job *job = argument;
    Arena arena = worker_arena(job, worker);
    Walk walk = take_walk(job, &arena);
    if (index >= count_tasks(job)) {
        combine_head(job, index, walk.staging);
        return;
    }
    start_walk(job, index, &walk);
    forward_task(job, &walk, take_forward_panels(job, &walk, &arena));
}

#endif
