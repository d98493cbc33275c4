// Forward mode: O' = P V' + (P * S') V - LSE' O, with LSE' = rowsum(P * S'). That is six products for each tile.
//
// It runs the forward pass's online softmax again, which costs next to nothing beside them. So the weights add up to 1
// however coarse the LSE is.
#ifndef EXA_CPU_KERNEL_TANGENT_FORWARD_H
#define EXA_CPU_KERNEL_TANGENT_FORWARD_H

#include "cpu/kernel/forward.h"
#include "cpu/kernel/recount.h"
#include "cpu/kernel/tangent_scores.h"

// Sums over a row's keys. They follow the columns of the output's tangent, and are folded with them.
enum {
    SUM_OF_TERMS,   // P * S'
    SUM_OF_ROUNDED, // likewise, as products read them: O then cancels V where one key has all the weight
    SUM_OF_ZEROS,   // 0 * S': a NaN here is the formula's, and needs no rescue
    ROW_SUMS
};

typedef struct {
    Problem problem;  // with the tangent of v in place of v
    Walk walk, moved; // the second has that problem, and the tangents of the block, the tile and the queries
    ForwardPanel *states;
    Panel narrow; // see widen_panel
} ForwardTangents;

static int32_t summed_columns(const Problem *p) { return narrow_pitch(p->value_size) + ROW_SUMS; }

static float *row_sums(const Problem *p, const ForwardPanel *state, int32_t which) {
    return state->out + (int64_t)(narrow_pitch(p->value_size) + which) * PANEL_ROWS;
}

static void take_forward_tangents(const Job *job, Arena *arena, ForwardTangents *scratch) {
    scratch->problem = job->problem, scratch->problem.v = job->problem.tangents->v;
    scratch->walk = take_walk(job, arena), scratch->moved = take_walk(job, arena);
    scratch->moved.problem = &scratch->problem, scratch->moved.backlog = scratch->walk.backlog;
    scratch->moved.block.values_in_keys = false;
    scratch->narrow.q = take_transposed(arena, job->problem.head_size);
    scratch->states = take(arena, job->task_panels, sizeof(ForwardPanel));
    for (int32_t i = 0; i < job->task_panels; i++) {
        float *out = take_transposed(arena, summed_columns(&job->problem));
        float *folded = take_transposed(arena, summed_columns(&job->problem));
        if (scratch->states)
            scratch->states[i] = (ForwardPanel){.fold.sums = folded, .panel = &scratch->walk.panels[i], .out = out};
    }
}

// The output cancels only if the scores have the forward pass's bits. So a narrow panel, which is its task's only one,
// stays behind to make them, and a wide one does the rest.
static void widen_panel(ForwardTangents *scratch) {
    Panel *panel = scratch->walk.panels;
    float *q = scratch->narrow.q;
    scratch->narrow.narrow = false;
    if (scratch->walk.task.panels == 0 || !panel->narrow) return;
    scratch->narrow = *panel, scratch->narrow.q = q, panel->narrow = false;
    load_queries(scratch->walk.problem, &scratch->narrow, scratch->walk.staging);
}

static void start_tangent_panel(const ForwardTangents *scratch, int32_t index) {
    const Walk *walk = &scratch->walk;
    const Problem *p = walk->problem;
    ForwardPanel *state = &scratch->states[index];
    if (state->panel->started) return;
    start_forward_panel(walk, state);
    clear_floats(row_sums(p, state, 0), (int64_t)narrow_pitch(ROW_SUMS) * PANEL_ROWS);
    if (present(&p->tangents->q))
        load_scaled_panel(p, state->panel, &p->tangents->q, walk->staging, scratch->moved.panels[index].q);
}

// Before the scores become weights, as a key that is seen may weigh 0 too.
static void hide_score_tangents(const Panel *panel, const Tile *tile, float *tangents) {
    FOR_TILE(panel, tile)
    store(tangents + at, choose(load(tile->scores + at) != -INFINITY, load(tangents + at), splat(0)));
}

INLINE Floats as_operand(Floats a) { return PAIRED ? (Floats)(((Words)a + 0x8000) & 0xFFFF0000) : a; }

// Gives each tile the weights of its own block's values: P * S' to that of V, and P to that of V'.
static void exchange_weights(const Problem *p, const ForwardPanel *state, Tile *tile, Tile *moved,
                             const float *factors) {
    for (int32_t row = 0; row < state->panel->rows; row += LANES) {
        Floats sums[ROW_SUMS] = {0};
        FOR_KEYS_WITH_BACKLOG(state->panel, tile, row) {
            Floats weight = load(tile->scores + at), tangent = load(moved->scores + at), term = weight * tangent;
            store(tile->scores + at, as_operand(term)), store(moved->scores + at, weight);
            sums[SUM_OF_TERMS] += term, sums[SUM_OF_ROUNDED] += as_operand(term), sums[SUM_OF_ZEROS] += 0 * tangent;
        }
        for (int32_t i = 0; i < ROW_SUMS; i++) {
            float *sum = row_sums(p, state, i) + row;
            store(sum, multiply_add(load(sum), load(factors + row), sums[i]));
        }
    }
}

static void attend_tangent_tile(ForwardTangents *scratch, int32_t index) {
    Walk *walk = &scratch->walk, *moved = &scratch->moved;
    const Problem *p = walk->problem;
    ForwardPanel *state = &scratch->states[index];
    const Panel *panel = state->panel;
    _Alignas(CACHE_LINE) float row_max[PANEL_ROWS], factors[PANEL_ROWS];
    memcpy(row_max, state->rows.row_max, sizeof row_max);
    score_tile(p, scratch->narrow.narrow ? &scratch->narrow : panel, &walk->block, walk->tile, row_max);
    find_score_tangents(walk, panel, (MovingQueries){panel->q, moved->panels[index].q}, &moved->block, moved->tile);
    if (may_hide(p, panel, walk->tile)) hide_score_tangents(panel, walk->tile, moved->tile->scores);
    weigh_scores(&state->rows, panel, walk->tile, row_max, factors);
    exchange_weights(p, state, walk->tile, moved->tile, factors);
    if (moves_scores(p->tangents)) add_values(walk, state, factors);
    if (present(&p->tangents->v)) add_values(moved, state, moves_scores(p->tangents) ? NULL : factors);
}

// Turns a row's sums into the output's tangent, and returns whether that is finite. What is not becomes a NaN, as the
// panels that share a block could otherwise decide between that and an infinity.
static bool finish_tangent_row(int32_t columns, float *sums, const float *out, float terms, float total) {
    Ints finite = ~(Ints){0};
    for (int64_t c = 0; c < columns; c += LANES) {
        Floats sum = multiply_add(load(out + c), splat(-terms), load(sums + c));
        Floats mean = total == 0 ? splat(0) : multiply_add(sum, splat(1 / total), splat(0));
        store(sums + c, choose(is_finite(mean), mean, splat(NAN)));
        finite &= is_finite(mean) | (lane_numbers() >= (int32_t)(columns - c));
    }
    return !any_lane(~finite);
}

static void finish_tangent_panel(const ForwardTangents *scratch, int32_t index) {
    const Problem *p = scratch->walk.problem;
    const Tangents *t = p->tangents;
    ForwardPanel *state = &scratch->states[index];
    const Panel *panel = state->panel;
    const int64_t pitch = pitch_of(p->value_size);
    start_tangent_panel(scratch, index);
    unfold(&state->fold, panel, &state->rows, state->out, summed_columns(p));
    transpose(state->out, PANEL_ROWS, p->value_size, panel->rows, scratch->walk.staging, pitch);
    for (int32_t row = 0; row < panel->rows; row++) {
        int32_t head = head_of(panel, row), token = panel->first_token + panel->token_of[row];
        float *sums = scratch->walk.staging + row * pitch, *out = scratch->moved.staging;
        float total = state->rows.row_sum[row], *lse = panel_float(panel, &t->lse, row);
        load_rows(matrix_at(&p->out, panel->batch, head, token, 0), 1, p->value_size, out, pitch);
        if (present(&p->out_rest))
            move_rest(false, p->out.type, matrix_at(&p->out_rest, panel->batch, head, token, 0), 1, p->value_size, out,
                      pitch);
        float zero = row_sums(p, state, SUM_OF_ZEROS)[row], terms = row_sums(p, state, SUM_OF_ROUNDED)[row] + zero;
        bool finite = finish_tangent_row(p->value_size, sums, out, terms, total);
        store_rows(matrix_at(&t->out, panel->batch, head, token, 0), 1, p->value_size, sums, pitch);
        *lse = total == 0 ? 0 : row_sums(p, state, SUM_OF_TERMS)[row] / total + zero;
        if (!(finite && isfinite(*lse)) && !isnan(total + zero)) exa_rescue_output(p, panel->batch, head, token);
    }
}

static void prepare_tangent_tile(ForwardTangents *scratch, const Panel *panel) {
    Walk *walk = &scratch->walk;
    const Problem *p = walk->problem;
    if (!walk->block.loaded) {
        load_block(walk);
        load_block_tangents(walk, &scratch->moved.block);
        expect_block_tangents(walk);
        expect_next_block(walk);
    }
    const Panel *unstarted = expect_next_tile(walk, panel, &p->out, p->value_size);
    if (unstarted) expect_panel(unstarted, &p->q, p->head_size);
    if (unstarted && present(&p->tangents->q)) expect_panel(unstarted, &p->tangents->q, p->head_size);
}

// No keys are split, and a task reads one key head.
static void forward_tangent_task(const void *argument, int64_t index, int32_t worker) {
    const Job *job = argument;
    const Problem *p = &job->problem;
    Arena arena = worker_arena(job, worker);
    ForwardTangents scratch;
    take_forward_tangents(job, &arena, &scratch);
    Walk *walk = &scratch.walk;
    start_walk(job, index, walk);
    scratch.moved.task = walk->task;
    widen_panel(&scratch);
    open_products(walk->backlog);
    for (int32_t key = next_key(walk, 0); key < walk->keys.end; key = next_key(walk, walk->block.keys.end)) {
        if (is_interrupted(job)) break;
        bool folds = leaves_segment(&walk->block, key);
        open_block(&walk->block, key, walk->keys);
        for (int32_t i = 0; i < walk->task.panels; i++) {
            ForwardPanel *state = &scratch.states[i];
            if (folds && state->panel->started)
                fold_segment(&state->fold, state->panel, &state->rows, state->out, summed_columns(p));
            if (!find_tile(p, state->panel, &walk->block, walk->tile)) continue;
            start_tangent_panel(&scratch, i);
            prepare_tangent_tile(&scratch, state->panel);
            attend_tangent_tile(&scratch, i);
        }
    }
    settle(walk->backlog);
    close_products(walk->backlog);
    for (int32_t i = 0; i < walk->task.panels && !is_interrupted(job); i++) finish_tangent_panel(&scratch, i);
}

#endif
