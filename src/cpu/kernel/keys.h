// Finding and loading rows of q, k and v. Pages, lists, scales and tails end here.
#ifndef EXA_CPU_KERNEL_KEYS_H
#define EXA_CPU_KERNEL_KEYS_H

#include "core/visible.h"
#include "cpu/kernel/operands.h"
#include "cpu/lists.h"

typedef struct {
    const View *view;
    const Scales *scales; // may be NULL
    int32_t columns;
    bool as_operands;    // not as floats
    int32_t own_columns; // the tail has the others
    const View *tail;    // NULL unless the rows are blockwise; it may still be absent
} Source;

static Source whole_source(const View *view, const Scales *scales, int32_t columns) {
    return (Source){.view = view, .scales = scales, .columns = columns, .own_columns = columns};
}

static Source query_source(const Problem *p) { return whole_source(&p->q, &p->q_scale, p->head_size); }

static Source key_source(const Problem *p) {
    return (Source){&p->k, &p->k_scale, p->head_size, false, p->k_columns, is_blockwise(p, false) ? &p->k_tail : NULL};
}

static Source value_source(const Problem *p) {
    return (Source){&p->v, &p->v_scale, p->value_size, false, p->v_columns, is_blockwise(p, true) ? &p->v_tail : NULL};
}

static Source as_operands(Source source) {
    source.as_operands = true;
    return source;
}

// Operands are floats wherever there are 8 bits. Blocks and the tail start at whole vectors.
static void load_blockwise(Source source, Place place, int32_t head, int32_t count, float *to, int64_t pitch) {
    const Scales *scales = source.scales;
    const int32_t columns = source.own_columns, width = scales->column_shift ? 1 << scales->column_shift : columns;
    load_rows(matrix_at(source.view, place.batch, head, place.row, 0), count, columns, to, pitch);
    for (int32_t row = 0; present(&scales->view) && row < count; row++)
        for (int32_t column = 0; column < columns; column += width) {
            float scale = scale_of_column(scales, head, (Place){place.batch, place.row + row}, column);
            scale_rows(to + row * pitch + column, 1, min32(width, columns - column), 0, scale);
        }
    if (present(source.tail))
        load_rows(matrix_at(source.tail, place.batch, head, place.row, 0), count, source.columns - columns,
                  to + columns, pitch);
}

// Up to BLOCK_KEYS rows of one head, times their scales.
static void load_tokens(Source source, Place place, int32_t head, int32_t count, float *to, int64_t pitch) {
    if (source.tail) {
        load_blockwise(source, place, head, count, to, pitch);
        return;
    }
    float scales[BLOCK_KEYS];
    bool scaled = source.scales && present(&source.scales->view);
    for (int32_t row = 0; scaled && row < count; row++)
        scales[row] = scale_at(source.scales, place.batch, head, place.row + row);
    Matrix from = matrix_at(source.view, place.batch, head, place.row, 0);
    (source.as_operands ? load_operands : load_scaled_rows)(from, count, source.columns, scaled ? scales : NULL, to,
                                                            pitch);
}

// Keys that follow one another in one page, or in a cache without pages.
typedef struct {
    Place place;
    Range keys;
} Run;

static Run first_run(const Problem *p, const Task *task, Range keys) {
    Run run = {.keys = keys};
    if (is_empty(keys)) return run;
    run.place = place_of_key(p, task->batch, task->sequence.k_start, (uint32_t)key_at(task->list, keys.begin));
    if (present(&p->page_table)) run.keys.end = keys.begin + min32(length_of(keys), p->page_size - run.place.row);
    for (int32_t at = keys.begin + 1; task->list && at < run.keys.end; at++)
        if (task->list[at] != task->list[at - 1] + 1) run.keys.end = at;
    return run;
}

// Runs the statement after it for each `run` of the keys.
#define FOR_RUNS(p, task, all)                                                                                         \
    for (Run run = first_run(p, task, all); !is_empty(run.keys);                                                       \
         run = first_run(p, task, (Range){run.keys.end, (all).end}))

static bool is_missing(Run run) { return run.place.batch < 0; }

// Missing keys become zeros.
static void load_keys(const Problem *p, const Task *task, Source source, int32_t head, Range keys, float *to) {
    int64_t pitch = pitch_of(source.columns);
    FOR_RUNS(p, task, keys) {
        float *rows = to + (run.keys.begin - keys.begin) * pitch;
        if (is_missing(run)) clear_floats(rows, length_of(run.keys) * pitch);
        else load_tokens(source, run.place, head, length_of(run.keys), rows, pitch);
    }
}

#endif
