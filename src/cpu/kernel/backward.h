// The backward pass: five products for each tile, in the forward pass's order of work. A task owns its rows' dQ, and
// adds its share of each block of dK and dV in its turn.
#ifndef EXA_CPU_KERNEL_BACKWARD_H
#define EXA_CPU_KERNEL_BACKWARD_H

#include "cpu/kernel/recount.h"
#include "cpu/kernel/rest.h"
#include "cpu/kernel/table_gradients.h"
#include "cpu/readers.h"

// No score exceeds its own LSE. But one computed elsewhere may lie far below a huge score by rounding alone.
#define MAX_LOG_WEIGHT 8.0F

typedef struct {
    _Alignas(CACHE_LINE) float lse[PANEL_ROWS]; // +inf for a row with no key, which makes its weights 0
    float shifts[PANEL_ROWS];                   // of a FineLse
    float deltas[PANEL_ROWS];                   // d_out . out - d_lse
    Fold fold;                                  // of dq
    bool careful;                               // some row has a shift, or an LSE of NaN
    Panel *panel;
    float *d_out, *dq;          // transposed
    float *q_rows, *d_out_rows; // arranged for the sums over rows
} BackwardPanel;

typedef struct BackwardTangents BackwardTangents;

typedef struct {
    Walk walk;
    BackwardPanel *states;
    float *dk, *dv;  // this task's share for the block
    float *finite_k; // a copy of the block's keys, if they have a NaN or an infinity
    float *out;
    Subtotals *subtotals;       // if a table has a gradient
    BackwardTangents *tangents; // only for second derivatives
} BackwardScratch;

// What second derivatives add to the pass; see tangent_backward.h.
static BackwardTangents *take_backward_tangents(const Job *job, Arena *arena);
static void load_tangent_panel(const Problem *p, const BackwardPanel *state, const BackwardScratch *scratch);
static void load_tangent_block(const Problem *p, const BackwardScratch *scratch);
static void differentiate_tile_again(const Problem *p, const BackwardPanel *state, const BackwardScratch *scratch);
static void accumulate_tangent_tile(const Problem *p, const BackwardPanel *state, const BackwardScratch *scratch);

static BackwardScratch take_backward_scratch(const Job *job, Arena *arena) {
    const Problem *p = &job->problem;
    BackwardScratch scratch = {.walk = take_walk(job, arena)};
    scratch.states = take(arena, job->task_panels, sizeof(BackwardPanel));
    scratch.dk = take_block_rows(arena, p->head_size);
    scratch.dv = take_block_rows(arena, p->value_size);
    scratch.finite_k = take_block_rows(arena, p->head_size);
    scratch.out = take_transposed(arena, p->value_size);
    scratch.subtotals = take(arena, trains_tables(p), sizeof(Subtotals));
    for (int32_t i = 0; i < job->task_panels; i++) {
        BackwardPanel measured, *state = scratch.states ? &scratch.states[i] : &measured;
        state->panel = scratch.states ? &scratch.walk.panels[i] : NULL;
        state->d_out = take_transposed(arena, p->value_size);
        state->q_rows = take_rows(arena, PANEL_ROWS, p->head_size);
        state->d_out_rows = take_rows(arena, PANEL_ROWS, p->value_size);
        state->dq = take_transposed(arena, p->head_size);
        state->fold.sums = longest_walk(p) > SEGMENT_TERMS ? take_transposed(arena, p->head_size) : NULL;
    }
    if (p->tangents) scratch.tangents = take_backward_tangents(job, arena);
    return scratch;
}

static void load_outputs(const Problem *p, BackwardPanel *state, const BackwardScratch *scratch) {
    const Panel *panel = state->panel;
    int64_t pitch = pitch_of(p->value_size);
    float *out = scratch->walk.staging;
    load_panel_rows(panel, as_operands(whole_source(&p->d_out, NULL, p->value_size)), state->d_out_rows, pitch);
    transpose(state->d_out_rows, pitch, panel->rows, words_of(p->value_size), state->d_out, PANEL_ROWS);
    load_panel_rows(panel, whole_source(&p->out, NULL, p->value_size), out, pitch);
    if (present(&p->out_rest))
        move_rest(false, p->out.type, whole_panel_matrix(panel, &p->out_rest), panel->rows, p->value_size, out, pitch);
    transpose(out, pitch, panel->rows, p->value_size, scratch->out, PANEL_ROWS);
}

static void store_panel(const Panel *panel, const View *view, int32_t columns, const float *transposed,
                        float *staging) {
    transpose(transposed, PANEL_ROWS, columns, panel->rows, staging, pitch_of(columns));
    store_rows(whole_panel_matrix(panel, view), panel->rows, columns, staging, pitch_of(columns));
}

// Summed in the order in which vectors sum d_out . v, a pair's second element first, so that the two cancel exactly
// where one key has all the weight.
static void find_deltas(const Problem *p, BackwardPanel *state, const float *out) {
    int64_t end = ceil_div(p->value_size, WORD_ELEMENTS) * PANEL_ROWS;
    for (int32_t row = 0; row < state->panel->rows; row += LANES) {
        Floats sum = splat(0);
        for (int64_t at = 0; at < end; at += PANEL_ROWS) {
            Floats words = load(state->d_out + at + row);
            UNROLLED for (int32_t i = WORD_ELEMENTS - 1; i >= 0; i--) {
                sum = multiply_add(load(out + at * WORD_ELEMENTS + (int64_t)i * PANEL_ROWS + row), element_of(words, i),
                                   sum);
            }
        }
        store(state->deltas + row, sum);
    }
}

// Loads what differentiate_tile reads.
static void load_backward_panel(const Problem *p, BackwardPanel *state, const BackwardScratch *scratch) {
    Panel *panel = state->panel;
    panel->started = true, state->careful = state->fold.used = false;
    load_queries(p, panel, state->q_rows);
    load_outputs(p, state, scratch);
    find_deltas(p, state, scratch->out);
    for (int32_t row = 0; row < PANEL_ROWS; row++) {
        float lse = row < panel->rows ? *panel_float(panel, &p->lse, row) : -INFINITY;
        FineLse fine = is_coarse(p, lse) ? panel_record(&scratch->walk, panel, row)->lse : as_fine_lse(lse);
        state->shifts[row] = fine.shift, state->lse[row] = fine.log_sum;
        state->careful |= fine.shift != 0 || isnan(fine.log_sum);
        if (lse == -INFINITY) {
            state->deltas[row] = 0;
            clear_floats(state->d_out_rows + row * pitch_of(p->value_size), p->value_size);
        } else if (present(&p->d_lse)) {
            state->deltas[row] -= *panel_float(panel, &p->d_lse, row);
        }
    }
    if (p->tangents) load_tangent_panel(p, state, scratch);
}

INLINE void weigh_gradients(const BackwardPanel *state, Tile *tile, bool careful) {
    for (int32_t row = 0; row < state->panel->rows; row += LANES) {
        Floats lse = load(state->lse + row), shift = load(state->shifts + row), delta = load(state->deltas + row);
        FOR_KEYS_WITH_BACKLOG(state->panel, tile, row) {
            Floats score = load(tile->scores + at);
            Floats weight = exponential(smaller(splat(MAX_LOG_WEIGHT), (careful ? score - shift : score) - lse));
            if (careful) weight = choose(score != -INFINITY, weight, splat(0));
            store(tile->scores + at, weight);
            store(tile->gradients + at, choose(weight != 0, weight * (load(tile->gradients + at) - delta), splat(0)));
        }
    }
}

// Leaves the weights in tile->scores, and the gradients of the final scores in tile->gradients.
static void differentiate_tile(const Problem *p, const BackwardPanel *state, const KeyBlock *block, Tile *tile) {
    const Panel *panel = state->panel;
    score_tile(p, panel, block, tile, NULL);
    dot_keys(panel, values_for(p, block, tile->keys), state->d_out, 1, tile->gradients, NULL);
    if (p->dropout_threshold) {
        draw_dropout(p, panel, tile, p->dropout_gain);
        multiply_elements(panel, tile, tile->gradients, tile->dropout_factors);
    }
    if (state->careful) weigh_gradients(state, tile, true);
    else weigh_gradients(state, tile, false);
}

// Turns the gradients of a score function's results into those of its operands, and of the bias.
static void apply_slopes(const Panel *panel, Tile *tile) {
    if (!tile->has_slopes) return;
    FOR_TILE(panel, tile) store(tile->gradients + at, chained(load(tile->gradients + at), load(tile->slopes + at)));
}

static void accumulate_tile(const Problem *p, const BackwardPanel *state, const BackwardScratch *scratch) {
    const Panel *panel = state->panel;
    const KeyBlock *block = &scratch->walk.block;
    Tile *tile = scratch->walk.tile;
    if (trains_tables(p)) add_table_gradients(p, panel, tile, scratch->subtotals);
    apply_slopes(panel, tile);
    if (p->dropout_threshold) multiply_elements(panel, tile, tile->scores, tile->dropout_factors);
    if (p->softcap != 0) multiply_elements(panel, tile, tile->gradients, tile->cap_derivatives);
    settle(panel->backlog);
    sum_over_rows(panel, block, state->d_out_rows, tile->scores, rows_for(tile->keys, scratch->dv, p->value_size));
    sum_over_rows(panel, block, state->q_rows, tile->gradients, rows_for(tile->keys, scratch->dk, p->head_size));
    sum_over_keys(panel, block, tile->keys, as_weights(panel, block, tile->keys, tile->gradients), p->head_size,
                  state->dq, NULL);
}

// Where a row sees a key, a NaN in either is already in the score's gradient. Where it does not, that gradient is 0
// and must not meet the NaN. So the products for dQ and dK read keys and queries with such values set to zero.
static void start_backward_panel(const Problem *p, BackwardPanel *state, const BackwardScratch *scratch) {
    if (state->panel->started) return;
    load_backward_panel(p, state, scratch);
    keep_finite(state->q_rows, state->panel->rows, p->head_size, pitch_of(p->head_size), state->q_rows);
    arrange_rows(state->q_rows, pitch_of(p->head_size), state->panel->rows, p->head_size);
    arrange_rows(state->d_out_rows, pitch_of(p->value_size), state->panel->rows, p->value_size);
    clear_floats(state->dq, (int64_t)p->head_size * PANEL_ROWS);
}

static void clear_shares(const Problem *p, const BackwardScratch *scratch) {
    Range keys = scratch->walk.block.keys;
    KeyRows dk = rows_for(keys, scratch->dk, p->head_size), dv = rows_for(keys, scratch->dv, p->value_size);
    clear_floats(dk.data, dk.count * dk.pitch);
    clear_floats(dv.data, dv.count * dv.pitch);
}

static void start_backward_block(const Job *job, BackwardScratch *scratch) {
    const Problem *p = &job->problem;
    KeyBlock *block = &scratch->walk.block;
    load_block(&scratch->walk);
    if (p->tangents) load_tangent_block(p, scratch);
    KeyRows k = rows_for(block->keys, block->k, p->head_size),
            copy = rows_for(block->keys, scratch->finite_k, k.columns);
    bool finite = all_finite(k.data, k.count, k.columns, k.pitch);
    if (!finite) keep_finite(k.data, k.count, k.columns, k.pitch, copy.data);
    choose_summands(block, block->keys, finite ? k : copy);
    clear_shares(p, scratch);
    expect_source(&scratch->walk, block->keys, &job->dv_sums, p->value_size);
    expect_source(&scratch->walk, block->keys, &job->dk_sums, p->head_size);
    expect_next_block(&scratch->walk);
}

// Kahan's sum, which takes what the last addition lost into the next.
INLINE Floats add_with_error(Floats sum, Floats term, Floats *error) {
    term += *error;
    Floats total = sum + term;
    *error = choose(is_finite(total), term - (total - sum), splat(0));
    return total;
}

static void add_rows_exactly(Matrix sums, Matrix errors, KeyRows share) {
    int32_t dense = dense_columns(sums, share.columns);
    for (int32_t row = 0; row < share.count; row++) {
        const float *terms = share.data + row * share.pitch;
        float *lost = (float *)entry(errors, row, 0);
        int64_t c = 0;
        for (; c < dense; c += LANES) {
            Floats error = load(lost + c);
            store(entry(sums, row, c), add_with_error(load(entry(sums, row, c)), load(terms + c), &error));
            store(lost + c, error);
        }
        for (; c < share.columns; c++) {
            float *sum = (float *)entry(sums, row, c);
            Floats error = splat(lost[c]);
            *sum = add_with_error(splat(*sum), splat(terms[c]), &error)[0], lost[c] = error[0];
        }
    }
}

// The first task of a chain writes every key's gradients, even if only with zeros. The others add, as all do that
// have a list.
static bool writes_first(const Task *task) { return task->rank == 0 && !task->list; }

static void deliver_share(const Walk *walk, const View *sums, const View *errors, int32_t columns, float *share,
                          float scale) {
    const Task *task = &walk->task;
    bool first = writes_first(task);
    FOR_RUNS(walk->problem, task, walk->block.keys) {
        KeyRows rows = rows_for(run.keys, share, columns);
        if (scale != 1) scale_rows(rows.data, rows.count, columns, rows.pitch, scale);
        Matrix to = matrix_at(sums, task->batch, task->kv_head, run.place.row, 0);
        Matrix lost = matrix_at(errors, task->batch, task->kv_head, run.place.row, 0);
        if (first && present(errors)) clear_floats((float *)lost.data, (int64_t)rows.count * columns);
        if (!first && present(errors)) add_rows_exactly(to, lost, rows);
        else (first ? store_rows : add_rows)(to, rows.count, columns, rows.data, rows.pitch);
    }
}

static void finish_backward_panel(const Job *job, BackwardPanel *state, const BackwardScratch *scratch) {
    const Problem *p = &job->problem;
    const Panel *panel = state->panel;
    start_backward_panel(p, state, scratch);
    unfold(&state->fold, panel, NULL, state->dq, p->head_size);
    scale_rows(state->dq, p->head_size, panel->rows, PANEL_ROWS, p->scale);
    store_panel(panel, &p->dq, p->head_size, state->dq, scratch->walk.staging);
    for (int32_t row = 0; row < panel->rows; row++) // whatever spoils dK or dV spoils some delta or dQ too
        if (!isfinite(state->deltas[row]) ||
            !all_finite_floats(scratch->walk.staging + row * pitch_of(p->head_size), p->head_size))
            *job->lost_gradients = true;
    if (!present(&p->d_sinks)) return;
    for (int32_t row = 0; row < panel->rows; row++) {
        float log_weight = load_scalar(&p->sinks, 0, head_of(panel, row)) - state->shifts[row] - state->lse[row];
        float weight = expf(log_weight > MAX_LOG_WEIGHT ? MAX_LOG_WEIGHT : log_weight);
        *panel_float(panel, &job->sink_terms, row) = -weight * state->deltas[row];
    }
}

static void expect_backward_rows(const Walk *walk, const Panel *panel) {
    const Problem *p = walk->problem;
    const Panel *unstarted = expect_next_tile(walk, panel, &p->dq, p->head_size);
    if (!unstarted) return;
    expect_panel(unstarted, &p->q, p->head_size);
    expect_panel(unstarted, &p->d_out, p->value_size);
    expect_panel(unstarted, &p->out, p->value_size);
    if (present(&p->out_rest)) expect_panel(unstarted, &p->out_rest, p->value_size);
}

static void backward_task(const void *argument, int64_t index, int32_t worker) {
    const Job *job = argument;
    const Problem *p = &job->problem;
    Arena arena = worker_arena(job, worker);
    BackwardScratch scratch = take_backward_scratch(job, &arena);
    Walk *walk = &scratch.walk;
    start_walk(job, index, walk);
    Semaphore semaphore = semaphore_of(job, &walk->task);
    if (trains_tables(p)) open_subtotals(scratch.subtotals);
    open_products(walk->backlog);
    for (int32_t i = 0; i < walk->task.panels; i++) recount_panel(job, walk, &walk->panels[i]);

    bool first = writes_first(&walk->task);
    Range keys = first ? (Range){0, walk->task.sequence.keys} : walk->keys;
    for (int32_t key = first ? 0 : next_key(walk, 0); key < keys.end;
         key = first ? walk->block.keys.end : next_key(walk, walk->block.keys.end)) {
        if (is_interrupted(job)) break;
        pass_keys_below(&semaphore, key_at(walk->task.list, block_start(key)));
        bool folds = leaves_segment(&walk->block, key);
        open_block(&walk->block, key, keys);
        for (BackwardPanel *state = scratch.states; folds && state < scratch.states + walk->task.panels; state++)
            if (state->panel->started) fold_segment(&state->fold, state->panel, NULL, state->dq, p->head_size);
        for (int32_t i = 0; i < walk->task.panels; i++) {
            if (!find_tile(p, &walk->panels[i], &walk->block, walk->tile)) continue;
            if (job->readers) note_readers(job, walk->task.batch, key, tokens_of(&walk->panels[i]));
            if (!walk->block.loaded) start_backward_block(job, &scratch);
            start_backward_panel(p, &scratch.states[i], &scratch);
            expect_backward_rows(walk, &walk->panels[i]);
            differentiate_tile(p, &scratch.states[i], &walk->block, walk->tile);
            if (p->tangents) {
                differentiate_tile_again(p, &scratch.states[i], &scratch);
                accumulate_tangent_tile(p, &scratch.states[i], &scratch);
            }
            accumulate_tile(p, &scratch.states[i], &scratch);
        }
        settle(walk->backlog);
        if (!walk->block.loaded && !first) continue;
        if (!walk->block.loaded) clear_shares(p, &scratch);
        exa_await_semaphore(&semaphore, key_at(walk->task.list, walk->block.keys.end - 1));
        deliver_share(walk, &job->dk_sums, &job->dk_errors, p->head_size, scratch.dk, rest_of_scale(p->scale));
        deliver_share(walk, &job->dv_sums, &job->dv_errors, p->value_size, scratch.dv, 1);
    }
    pass_all_keys(&semaphore);
    close_products(walk->backlog);
    if (trains_tables(p)) close_subtotals(p->score, scratch.subtotals);
    for (int32_t i = 0; i < walk->task.panels && !is_interrupted(job); i++)
        finish_backward_panel(job, &scratch.states[i], &scratch);
}

#endif
