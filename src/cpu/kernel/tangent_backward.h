// Second derivatives: the backward pass, with each tile's weights P and gradients dS replaced by their tangents
//   P'  = P * (S' - LSE')
//   dS' = dS * (S' - LSE') + P * (dO V'^T - rowsum(dO * O'))
// and with dS K' added to dQ, and dS^T Q' to dK. That is ten products for each tile.
#ifndef EXA_CPU_KERNEL_TANGENT_BACKWARD_H
#define EXA_CPU_KERNEL_TANGENT_BACKWARD_H

#include "cpu/kernel/backward.h"
#include "cpu/kernel/tangent_scores.h"

typedef struct {
    _Alignas(CACHE_LINE) float lse[PANEL_ROWS]; // its tangent
    float deltas[PANEL_ROWS];                   // d_out . the output's tangent
    float *q, *q_rows;                          // the tangent: transposed, and arranged for the sums over rows
    float *wide_q;                              // the queries themselves, transposed, if the panel is narrow
} TangentPanel;

struct BackwardTangents {
    Tile tile;
    KeyBlock block;
    TangentPanel *panels;
    atomic_bool *lost_gradients;
};

static BackwardTangents *take_backward_tangents(const Job *job, Arena *arena) {
    const Problem *p = &job->problem;
    BackwardTangents *tangents = take(arena, 1, sizeof(BackwardTangents));
    TangentPanel *panels = take(arena, job->task_panels, sizeof(TangentPanel));
    KeyBlock block = {0};
    block.k = take_block_rows(arena, p->head_size);
    block.v = take_block_rows(arena, p->value_size);
    block.summands_room = take_rows(arena, PAIRED * BLOCK_KEYS, p->head_size);
    block.weights_room = take_floats(arena, MOST_DEFERRED, WEIGHT_WORDS);
    if (tangents) tangents->block = block, tangents->panels = panels, tangents->lost_gradients = job->lost_gradients;
    for (int32_t i = 0; i < job->task_panels; i++) {
        TangentPanel measured, *own = panels ? &panels[i] : &measured;
        own->q = take_transposed(arena, p->head_size);
        own->q_rows = take_rows(arena, PANEL_ROWS, p->head_size);
        own->wide_q = take_transposed(arena, p->head_size);
    }
    return tangents;
}

static TangentPanel *tangents_of(const BackwardPanel *state, const BackwardScratch *scratch) {
    return &scratch->tangents->panels[state - scratch->states];
}

static void load_result_tangents(const Problem *p, const BackwardPanel *state, const BackwardScratch *scratch) {
    const Panel *panel = state->panel;
    TangentPanel *own = tangents_of(state, scratch);
    BackwardPanel moved = *state;
    float *out = scratch->walk.staging;
    load_panel_rows(panel, whole_source(&p->tangents->out, NULL, p->value_size), out, pitch_of(p->value_size));
    transpose(out, pitch_of(p->value_size), panel->rows, p->value_size, scratch->out, PANEL_ROWS);
    find_deltas(p, &moved, scratch->out);
    for (int32_t row = 0; row < PANEL_ROWS; row++) {
        bool is_used = state->lse[row] != INFINITY;
        own->lse[row] = is_used ? *panel_float(panel, &p->tangents->lse, row) : 0;
        own->deltas[row] = is_used ? moved.deltas[row] : 0;
        // A row that sees only its sink has a finite dQ, whatever its d_out does to dV.
        if (!isfinite(own->deltas[row])) *scratch->tangents->lost_gradients = true;
    }
}

// A NaN in a tangent that a row sees is already in the tangents of its LSE or its output. So here, as in the block,
// such values become zeros, which do no harm where they are hidden.
static void load_tangent_panel(const Problem *p, const BackwardPanel *state, const BackwardScratch *scratch) {
    const Panel *panel = state->panel;
    const TangentPanel *own = tangents_of(state, scratch);
    const int64_t pitch = pitch_of(p->head_size);
    load_result_tangents(p, state, scratch);
    if (panel->narrow) load_scaled_panel(p, panel, &p->q, scratch->walk.staging, own->wide_q);
    if (!present(&p->tangents->q)) return;
    load_scaled_panel(p, panel, &p->tangents->q, own->q_rows, own->q);
    keep_finite(own->q_rows, panel->rows, p->head_size, pitch, own->q_rows);
    arrange_rows(own->q_rows, pitch, panel->rows, p->head_size);
}

static void load_tangent_block(const Problem *p, const BackwardScratch *scratch) {
    KeyBlock *moved = &scratch->tangents->block;
    load_block_tangents(&scratch->walk, moved);
    KeyRows k = rows_for(moved->keys, moved->k, p->head_size);
    if (present(&p->tangents->k)) keep_finite(k.data, k.count, k.columns, k.pitch, k.data);
}

// Follows differentiate_tile, and replaces both of its results by their tangents. dS moves to the tangents' tile.
static void differentiate_tile_again(const Problem *p, const BackwardPanel *state, const BackwardScratch *scratch) {
    const Panel *panel = state->panel;
    const TangentPanel *own = tangents_of(state, scratch);
    const KeyBlock *block = &scratch->tangents->block;
    const bool moves_values = present(&p->tangents->v);
    Tile *tile = scratch->walk.tile, *moved = &scratch->tangents->tile;
    MovingQueries queries = {panel->narrow ? own->wide_q : panel->q, own->q};
    find_score_tangents(&scratch->walk, panel, queries, block, moved);
    if (moves_values) dot_keys(panel, values_for(p, block, tile->keys), state->d_out, 1, moved->gradients, NULL);
    FOR_TILE(panel, tile) {
        Floats weight = load(tile->scores + at), gradient = load(tile->gradients + at);
        Floats centred = load(moved->scores + at) - load(own->lse + row);
        Floats product = (moves_values ? load(moved->gradients + at) : splat(0)) - load(own->deltas + row);
        store(tile->scores + at, choose(weight != 0, weight * centred, splat(0)));
        store(tile->gradients + at, choose(weight != 0, multiply_add(gradient, centred, weight * product), splat(0)));
        store(moved->gradients + at, gradient);
    }
}

// Comes before accumulate_tile.
static void accumulate_tangent_tile(const Problem *p, const BackwardPanel *state, const BackwardScratch *scratch) {
    const Panel *panel = state->panel;
    KeyBlock *block = &scratch->tangents->block;
    const Tile *tile = &scratch->tangents->tile;
    settle(panel->backlog);
    if (present(&p->tangents->q))
        sum_over_rows(panel, block, tangents_of(state, scratch)->q_rows, tile->gradients,
                      rows_for(tile->keys, scratch->dk, p->head_size));
    if (!present(&p->tangents->k)) return;
    if (!block->arranged) {
        choose_summands(block, block->keys, rows_for(block->keys, block->k, p->head_size));
        block->arranged = true;
    }
    sum_over_keys(panel, block, tile->keys, as_weights(panel, block, tile->keys, tile->gradients), p->head_size,
                  state->dq, NULL);
}

#endif
