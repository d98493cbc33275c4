// Finding and loading rows of q, k and v. Pages and scales end here.
#ifndef EXA_CPU_KERNEL_KEYS_H
#define EXA_CPU_KERNEL_KEYS_H

#include "core/visible.h"
#include "cpu/kernel/operands.h"
#include "cpu/schedule.h"

typedef struct {
    const View *view;
    const Scales *scales; // may be NULL
    int32_t columns;
    bool as_operands; // not as floats
} Source;

static Source query_source(const Problem *p) { return (Source){&p->q, &p->q_scale, p->head_size, false}; }
static Source key_source(const Problem *p) { return (Source){&p->k, &p->k_scale, p->head_size, false}; }
static Source value_source(const Problem *p) { return (Source){&p->v, &p->v_scale, p->value_size, false}; }
static Source as_operands(Source source) { return (Source){source.view, source.scales, source.columns, true}; }

// Up to BLOCK_KEYS rows of one head, times their scales.
static void load_tokens(Source source, Place place, int32_t head, int32_t count, float *to, int64_t pitch) {
    float scales[BLOCK_KEYS];
    bool scaled = source.scales && present(&source.scales->view);
    for (int32_t row = 0; scaled && row < count; row++)
        scales[row] = scale_at(source.scales, place.batch, head, place.row + row);
    Matrix from = matrix_at(source.view, place.batch, head, place.row, 0);
    (source.as_operands ? load_operands : load_scaled_rows)(from, count, source.columns, scaled ? scales : NULL, to,
                                                            pitch);
}

// Keys that lie in one page, or in a cache without pages.
typedef struct {
    Place place;
    Range keys;
} Run;

static Run first_run(const Problem *p, const Task *task, Range keys) {
    Run run = {.keys = keys};
    if (is_empty(keys)) return run;
    run.place = place_of_key(p, task->batch, task->sequence.k_start, (uint32_t)keys.begin);
    if (present(&p->page_table)) run.keys.end = keys.begin + min32(length_of(keys), p->page_size - run.place.row);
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
