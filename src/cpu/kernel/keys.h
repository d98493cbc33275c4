// Finding and loading rows of q, k and v. Pages, lists, scales, gaps and tails end here.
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
    const View *tail;
} Source;

static Source whole_source(const View *view, const Scales *scales, int32_t columns) {
    return (Source){.view = view, .scales = scales, .columns = columns, .own_columns = columns};
}

static Source query_source(const Problem *p) { return whole_source(&p->q, &p->q_scale, p->head_size); }

static Source key_source(const Problem *p) {
    return (Source){&p->k, &p->k_scale, p->head_size, false, p->k_columns, &p->k_tail};
}

static Source value_source(const Problem *p) {
    return (Source){&p->v, &p->v_scale, p->value_size, false, p->v_columns, &p->v_tail};
}

static Source as_operands(Source source) {
    source.as_operands = true;
    return source;
}

// Of a row of the view, from its first column to its last.
static int32_t spanned_columns(Source source) {
    return source.scales ? with_gaps(source.scales, source.own_columns - 1) + 1 : source.own_columns;
}

// Up to BLOCK_KEYS rows of one head, times their scales. Blocks and the tail start at whole vectors.
static void load_tokens(Source source, Place place, int32_t head, int32_t count, float *to, int64_t pitch) {
    const Scales *scales = source.scales;
    const int32_t columns = source.own_columns;
    if (!scales || !present(&scales->view)) {
        Matrix from = matrix_at(source.view, place.batch, head, place.row, 0);
        (source.as_operands ? load_operands : load_rows)(from, count, columns, to, pitch);
    } else { // operands are floats wherever there are 8 bits
        const int32_t width = scales->column_shift ? 1 << scales->column_shift : columns;
        for (int32_t column = 0; column < columns; column += width) {
            float factors[BLOCK_KEYS];
            for (int32_t row = 0; row < count; row++)
                factors[row] = scale_of_column(scales, head, (Place){place.batch, place.row + row}, column);
            load_scaled_rows(matrix_at(source.view, place.batch, head, place.row, with_gaps(scales, column)), count,
                             min32(width, columns - column), factors, to + column, pitch);
        }
    }
    if (columns < source.columns)
        load_rows(matrix_at(source.tail, place.batch, head, place.row, 0), count, source.columns - columns,
                  to + columns, pitch);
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
