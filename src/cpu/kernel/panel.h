// A panel: up to PANEL_ROWS rows, each with a lane of its own in a tile of scores. A row's maximum, sum and rescaling
// are then plain vector operations. The rows count through the panel's tokens, then through its heads. A "transposed"
// matrix below has PANEL_ROWS floats for each of its columns.
#ifndef EXA_CPU_KERNEL_PANEL_H
#define EXA_CPU_KERNEL_PANEL_H

#include "core/arena.h"
#include "core/dropout.h"
#include "cpu/kernel/keys.h"
#include "cpu/kernel/product.h"
#include "cpu/kernel/skipping.h"

typedef struct {
    int32_t key_begin[PANEL_ROWS], key_end[PANEL_ROWS]; // what the window and the key range leave each row
    int32_t token_of[PANEL_ROWS];                       // from the panel's first
    float slopes[PANEL_ROWS];
    RandomPair dropout_origins[PANEL_ROWS];
    Range seen_by_any, seen_by_all;
    MaskLines lines;
    int32_t next_shown;  // the mask hides the keys from its walk's block up to this one
    const int32_t *list; // its task's
    int32_t batch, head;
    int32_t first_row, first_token; // within the sequence, and within q
    int32_t k_start;                // its sequence's
    int32_t heads, tokens, rows;
    int64_t position; // of the first token, among the keys
    bool narrow;
    bool started;     // its rows have been loaded
    float *q;         // transposed operands, or rows of floats if the panel is narrow; scaled
    Lookahead *ahead; // the worker's
    Backlog *backlog; // likewise
} Panel;

static float *take_transposed(Arena *arena, int32_t columns) {
    return take_floats(arena, round_up(columns, LANES), PANEL_ROWS);
}

static float *take_rows(Arena *arena, int32_t rows, int32_t columns) {
    return take_floats(arena, rows, pitch_of(columns));
}

// The floats from one row of a narrow panel to the next. Its rows fit wherever their transpose would.
static int32_t narrow_pitch(int32_t columns) { return (int32_t)round_up(columns, LANES); }

static Arena worker_arena(const Job *job, int32_t worker) {
    return (Arena){job->scratch + worker * job->scratch_bytes, 0};
}

static Range tokens_of(const Panel *panel) { return (Range){panel->first_token, panel->first_token + panel->tokens}; }

static void place_heads(const Problem *p, Panel *panel) {
    for (int32_t row = 0, head = panel->head; row < panel->rows; head++) {
        float slope = present(&p->alibi) ? load_scalar(&p->alibi, panel->batch, head) : 0;
        RandomPair origin = p->dropout_threshold ? dropout_origin(p, panel->batch, head) : (RandomPair){0, 0};
        for (int32_t token = 0; token < panel->tokens; token++, row++)
            panel->token_of[row] = token, panel->slopes[row] = slope, panel->dropout_origins[row] = origin;
    }
}

static void place_panel(const Problem *p, const Sequence *s, int32_t batch, PanelPlace place, Panel *panel) {
    panel->batch = batch, panel->head = place.heads.begin, panel->k_start = s->k_start;
    panel->first_row = place.rows.begin, panel->first_token = s->q_start + place.rows.begin;
    panel->heads = length_of(place.heads), panel->tokens = length_of(place.rows);
    panel->rows = panel->heads * panel->tokens;
    panel->narrow = is_narrow(p, s->queries), panel->started = false, panel->list = NULL;
    panel->position = (int64_t)place.rows.begin + s->offset;
    panel->lines = mask_lines(&p->tile_mask, batch, place.heads, tokens_of(panel)), panel->next_shown = -1;
    place_heads(p, panel);
    panel->seen_by_any = (Range){0, 0}, panel->seen_by_all = (Range){0, s->keys};
    for (int32_t row = 0; row < panel->rows; row++) {
        Range keys = keys_of_row(p, s, batch, panel->first_row + panel->token_of[row]);
        panel->key_begin[row] = keys.begin, panel->key_end[row] = keys.end;
        panel->seen_by_any = hull(panel->seen_by_any, keys);
        panel->seen_by_all = intersect(panel->seen_by_all, keys);
    }
    const Range all = panel->seen_by_all;
    for (int32_t row = panel->rows; row < PANEL_ROWS; row++)
        panel->key_begin[row] = all.begin, panel->key_end[row] = all.end;
}

// The rows of one of the panel's heads, which count from 0.
static Matrix panel_matrix(const Panel *panel, const View *view, int32_t head, int32_t column) {
    return matrix_at(view, panel->batch, panel->head + head, panel->first_token, column);
}

// All rows of a panel that has one head or one token, as in the backward pass.
static Matrix whole_panel_matrix(const Panel *panel, const View *view) {
    Matrix matrix = panel_matrix(panel, view, 0, 0);
    if (panel->heads > 1) matrix.row_stride = view->stride[HEAD] * type_bytes(view->type);
    return matrix;
}

static int32_t head_of(const Panel *panel, int32_t row) { return panel->head + row / panel->tokens; }

static void load_panel_rows(const Panel *panel, Source source, float *rows, int64_t pitch) {
    for (int32_t head = 0; head < panel->heads; head++, rows += panel->tokens * pitch)
        load_tokens(source, (Place){panel->batch, panel->first_token}, panel->head + head, panel->tokens, rows, pitch);
}

// Leaves the queries in the panel and, unless it is narrow in the forward pass, as operands in `rows`.
static void load_queries(const Problem *p, const Panel *panel, float *rows) {
    if (panel->narrow) {
        load_panel_rows(panel, query_source(p), panel->q, narrow_pitch(p->head_size));
        scale_rows(panel->q, panel->rows, p->head_size, narrow_pitch(p->head_size), p->scale);
        if (!p->backward) return;
    }
    int64_t pitch = pitch_of(p->head_size);
    load_panel_rows(panel, as_operands(query_source(p)), rows, pitch);
    scale_operands(rows, panel->rows, p->head_size, pitch, p->scale);
    if (!panel->narrow) transpose(rows, pitch, panel->rows, words_of(p->head_size), panel->q, PANEL_ROWS);
}

#endif
