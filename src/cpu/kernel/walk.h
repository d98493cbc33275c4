// What both passes do around their tiles: a task walks up the blocks of keys, and meets each with all of its panels.
#ifndef EXA_CPU_KERNEL_WALK_H
#define EXA_CPU_KERNEL_WALK_H

#include "cpu/kernel/scores.h"

typedef struct {
    const Problem *problem;
    Task task;
    Range keys; // that some panel may see
    KeyBlock block;
    Panel *panels;
    Tile *tile;
    Lookahead *ahead;
    Backlog *backlog;
    float *staging; // a panel's rows on their way in or out
    int32_t *list;  // room for the task's
} Walk;

static Walk take_walk(const Job *job, Arena *arena) {
    const Problem *p = &job->problem;
    Walk walk = {.problem = p, .panels = take(arena, job->task_panels, sizeof(Panel))};
    walk.tile = take_tile(p, arena);
    walk.ahead = take(arena, 1, sizeof(Lookahead));
    if (walk.ahead) forget_spans(walk.ahead);
    walk.backlog = take(arena, 1, sizeof(Backlog));
    walk.block.values_in_keys = values_lie_in_keys(p);
    walk.block.k = take_block_rows(arena, p->head_size);
    walk.block.v = take_block_rows(arena, p->value_size);
    walk.block.summands_room = take_rows(arena, PAIRED * BLOCK_KEYS, p->backward ? p->head_size : p->value_size);
    walk.block.weights_room = take_floats(arena, p->backward ? MOST_DEFERRED : 2, WEIGHT_WORDS);
    walk.staging = take_rows(arena, PANEL_ROWS, max32(p->head_size, p->value_size));
    walk.list = take(arena, list_room(p), sizeof(int32_t));
    for (int32_t i = 0; i < job->task_panels; i++) {
        float *q = take_transposed(arena, p->head_size);
        Panel *panel = walk.panels ? &walk.panels[i] : NULL;
        if (panel) panel->q = q, panel->ahead = walk.ahead, panel->backlog = walk.backlog;
    }
    return walk;
}

static void start_list(Walk *walk) {
    walk->keys = (Range){0, exa_list_keys(walk->problem, &walk->task, walk->panels->first_row, walk->list)};
    walk->task.list = walk->list;
    for (Panel *panel = walk->panels; panel < walk->panels + walk->task.panels; panel++)
        panel->list = walk->list, panel->seen_by_any = panel->seen_by_all = walk->keys;
}

// Loads nothing: a panel is started at its first tile, by when its rows have been prefetched.
static void start_walk(const Job *job, int64_t index, Walk *walk) {
    const Task *task = &walk->task;
    walk->task = exa_task_at(job, index);
    for (int32_t i = 0; i < task->panels; i++) {
        place_panel(walk->problem, &task->sequence, task->batch, exa_panel_place(job, task, i), &walk->panels[i]);
        walk->keys = hull(walk->keys, walk->panels[i].seen_by_any);
    }
    walk->keys = intersect(walk->keys, task->keys);
    if (is_indexed(walk->problem)) start_list(walk);
}

// The next key, at or after `from`, that some panel may see, or else the end of the walk's. `from` never falls.
static int32_t next_key(const Walk *walk, int32_t from) {
    Range rest = {max32(from, walk->keys.begin), walk->keys.end};
    if (walk->task.list) return rest.begin;
    int32_t next = rest.end;
    for (Panel *panel = walk->panels; panel < walk->panels + walk->task.panels && next > rest.begin; panel++) {
        if (panel->next_shown < rest.begin) {
            bool shares_lines = panel > walk->panels && !memcmp(&panel->lines, &panel[-1].lines, sizeof(MaskLines));
            panel->next_shown =
                shares_lines ? panel[-1].next_shown : first_shown_key(&walk->problem->tile_mask, &panel->lines, rest);
        }
        int32_t key = max32(panel->next_shown, panel->seen_by_any.begin);
        if (key < panel->seen_by_any.end) next = min32(next, key);
    }
    return next;
}

// Likewise for one panel on its own, within `keys`.
static int32_t next_key_of(const Problem *p, const Panel *panel, int32_t from, Range keys) {
    if (panel->list) return from;
    return first_shown_key(&p->tile_mask, &panel->lines, (Range){max32(from, keys.begin), keys.end});
}

static Range next_block(const Walk *walk) {
    int32_t key = next_key(walk, walk->block.keys.end);
    return (Range){key, min32(block_start(key) + BLOCK_KEYS, walk->keys.end)};
}

static void expect_source(const Walk *walk, Range keys, const View *view, int32_t columns) {
    FOR_RUNS(walk->problem, &walk->task, keys) {
        if (is_missing(run)) continue;
        expect_rows(walk->ahead, matrix_at(view, run.place.batch, walk->task.kv_head, run.place.row, 0),
                    length_of(run.keys), columns);
    }
}

static void find_missing_keys(Walk *walk) {
    KeyBlock *block = &walk->block;
    FOR_RUNS(walk->problem, &walk->task, block->keys) {
        memset(block->missing + (run.keys.begin - block->keys.begin), is_missing(run), (size_t)length_of(run.keys));
        block->any_missing |= is_missing(run);
    }
}

static void load_block(Walk *walk) {
    const Problem *p = walk->problem;
    const Task *task = &walk->task;
    KeyBlock *block = &walk->block;
    float *k = rows_for(block->keys, block->k, p->head_size).data, *v = values_for(p, block, block->keys).data;
    load_keys(p, task, as_operands(key_source(p)), task->kv_head, block->keys, k);
    if (!block->values_in_keys) load_keys(p, task, as_operands(value_source(p)), task->kv_head, block->keys, v);
    block->loaded = true;
    forget_spans(walk->ahead);
}

// Lists the next block's keys, under whatever each tile of this block will list for itself.
static void expect_next_block(const Walk *walk) {
    const Problem *p = walk->problem;
    Range keys = next_block(walk);
    if (!walk->block.values_in_keys) expect_source(walk, keys, &p->v, spanned_columns(value_source(p)));
    expect_source(walk, keys, &p->k, spanned_columns(key_source(p)));
    walk->ahead->lasting = walk->ahead->count;
}

static void expect_panel(const Panel *panel, const View *view, int32_t columns) {
    for (int32_t head = 0; head < panel->heads; head++)
        expect_rows(panel->ahead, panel_matrix(panel, view, head, 0), panel->tokens, columns);
}

// Lists what follows a panel's tile: its `result` if the tile is its last, and the next tile's bias. Returns the next
// panel if that has yet to be loaded.
static const Panel *expect_next_tile(const Walk *walk, const Panel *panel, const View *result, int32_t columns) {
    const View *bias = &walk->problem->bias;
    bool wraps = panel + 1 == walk->panels + walk->task.panels;
    const Panel *next = wraps ? walk->panels : panel + 1;
    walk->ahead->count = walk->ahead->lasting;
    if (walk->block.keys.end >= panel->seen_by_any.end) expect_panel(panel, result, columns);
    if (present(bias) && bias->stride[ROW] && !panel->list) {
        Range keys = intersect(wraps ? next_block(walk) : walk->block.keys, next->seen_by_any);
        for (int32_t head = 0; head < next->heads && !is_empty(keys); head++)
            expect_rows(walk->ahead, panel_matrix(next, bias, head, keys.begin), next->tokens, length_of(keys));
    }
    return next->started ? NULL : next;
}

#endif
