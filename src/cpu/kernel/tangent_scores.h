// The tangents of a tile's scores, for both tangent passes: S' = scale (Q' K^T + Q K'^T) + bias'. They get the same
// bits in both, so that the LSE's tangent cancels them exactly where one key has all the weight.
#ifndef EXA_CPU_KERNEL_TANGENT_SCORES_H
#define EXA_CPU_KERNEL_TANGENT_SCORES_H

#include "cpu/kernel/walk.h"

static bool moves_scores(const Tangents *tangents) {
    return present(&tangents->q) || present(&tangents->k) || present(&tangents->bias);
}

// A panel's rows of q or of its tangent, as scaled operands: in `rows`, and transposed.
static void load_scaled_panel(const Problem *p, const Panel *panel, const View *view, float *rows, float *transposed) {
    int64_t pitch = pitch_of(p->head_size);
    load_panel_rows(panel, as_operands(whole_source(view, NULL, p->head_size)), rows, pitch);
    scale_operands(rows, panel->rows, p->head_size, pitch, p->scale);
    transpose(rows, pitch, panel->rows, words_of(p->head_size), transposed, PANEL_ROWS);
}

// Makes `moved` the tangent of the walk's block. What is absent is not loaded, and must not be multiplied.
static void load_block_tangents(const Walk *walk, KeyBlock *moved) {
    const Problem *p = walk->problem;
    Range keys = walk->block.keys;
    open_block(moved, keys.begin, keys);
    for (int32_t of_values = 0; of_values < 2; of_values++) {
        const View *view = of_values ? &p->tangents->v : &p->tangents->k;
        KeyRows rows = of_values ? rows_for(keys, moved->v, p->value_size) : rows_for(keys, moved->k, p->head_size);
        if (!present(view)) continue;
        load_keys(p, &walk->task, as_operands(whole_source(view, NULL, rows.columns)), walk->task.kv_head, keys,
                  rows.data);
    }
}

static void expect_block_tangents(const Walk *walk) {
    const Problem *p = walk->problem;
    Range keys = next_block(walk);
    if (present(&p->tangents->v)) expect_source(walk, keys, &p->tangents->v, p->value_size);
    if (present(&p->tangents->k)) expect_source(walk, keys, &p->tangents->k, p->head_size);
    walk->ahead->lasting = walk->ahead->count;
}

static void add_elements(const Panel *panel, const Tile *tile, float *sums, const float *terms) {
    FOR_TILE(panel, tile) store(sums + at, load(sums + at) + load(terms + at));
}

// A panel's queries and their tangents, from load_scaled_panel.
typedef struct {
    const float *q, *q_tangent;
} MovingQueries;

// Leaves them in to->scores, for the keys of the walk's tile. Hidden ones hold anything.
static void find_score_tangents(const Walk *walk, const Panel *panel, MovingQueries queries, const KeyBlock *moved,
                                Tile *to) {
    const Problem *p = walk->problem;
    const Tangents *t = p->tangents;
    const int64_t floats = (int64_t)length_of(walk->tile->keys) * PANEL_ROWS;
    to->keys = walk->tile->keys, to->mixed = walk->tile->mixed;
    if (present(&t->q))
        dot_keys(panel, rows_for(to->keys, walk->block.k, p->head_size), queries.q_tangent, rest_of_scale(p->scale),
                 to->scores, NULL);
    if (present(&t->k))
        dot_keys(panel, rows_for(to->keys, moved->k, p->head_size), queries.q, rest_of_scale(p->scale),
                 present(&t->q) ? to->gradients : to->scores, NULL);
    if (present(&t->q) && present(&t->k)) add_elements(panel, to, to->scores, to->gradients);
    if (!present(&t->q) && !present(&t->k)) clear_floats(to->scores, floats);
    if (!present(&t->bias)) return;
    if (read_bias(&t->bias, panel, to)) add_elements(panel, to, to->scores, to->bias);
    else FOR_TILE(panel, to) store(to->scores + at, splat(-INFINITY));
}

#endif
