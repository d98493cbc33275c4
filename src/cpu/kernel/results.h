// Where the forward pass's sums go: to the output, or to parts that are joined once every split has finished.
#ifndef EXA_CPU_KERNEL_RESULTS_H
#define EXA_CPU_KERNEL_RESULTS_H

#include "cpu/kernel/rest.h"
#include "cpu/kernel/walk.h"
#include "cpu/rescue.h"

// Consecutive tokens of one head.
typedef struct {
    int32_t batch, head, first_token, count;
    float *sums; // not yet divided by the totals
    int64_t pitch;
    const float *peaks, *totals;
} Results;

static void write_output(const Problem *p, const Results *r) {
    Ints spoiled = {0};
    for (int32_t row = 0; row < r->count; row++) {
        float *sums = r->sums + row * r->pitch, total = r->totals[row];
        // Adding 0 drops the sign of a zero, which hidden keys in the row's tiles could change.
        if (total == 0) clear_floats(sums, p->value_size);
        else
            for (int64_t c = 0; c < p->value_size; c += LANES) {
                Floats mean = multiply_add(load(sums + c), splat(p->dropout_gain / total), splat(0));
                store(sums + c, mean);
                spoiled |= ~is_finite(mean);
            }
        if (present(&p->lse)) *float_at(&p->lse, r->batch, r->head, r->first_token + row) = r->peaks[row] + logf(total);
    }
    store_rows(matrix_at(&p->out, r->batch, r->head, r->first_token, 0), r->count, p->value_size, r->sums, r->pitch);
    if (present(&p->out_rest))
        move_rest(true, p->out.type, matrix_at(&p->out_rest, r->batch, r->head, r->first_token, 0), r->count,
                  p->value_size, r->sums, r->pitch);
    for (int32_t row = 0; any_lane(spoiled) && row < r->count; row++)
        if (!isnan(r->totals[row])) exa_rescue_output(p, r->batch, r->head, r->first_token + row);
}

// A part is a row's sums over one split. A row's parts lie together, in the order of the keys.
static float *part_at(const Job *job, int32_t batch, int32_t queries, int32_t head, int32_t row, int32_t split) {
    const Cut *cut = &job->cuts[batch];
    int64_t index = cut->first_part + ((int64_t)head * queries + row) * cut->splits + split;
    return job->parts + index * part_floats(&job->problem);
}

static void write_parts(const Job *job, const Task *task, const Results *r) {
    for (int32_t row = 0; row < r->count; row++) {
        float *part = part_at(job, task->batch, task->sequence.queries, r->head, row, task->split);
        part[PART_PEAK] = r->peaks[row], part[PART_TOTAL] = r->totals[row];
        memcpy(part + PART_SUMS, r->sums + row * r->pitch,
               (size_t)narrow_pitch(job->problem.value_size) * sizeof(float));
    }
}

static void join_row(const Problem *p, const float *parts, int32_t splits, float *sums, float *peak, float *total) {
    const int64_t pitch = part_floats(p);
    *peak = -FLT_MAX, *total = 0;
    for (int64_t split = 0; split < splits; split++)
        if (parts[split * pitch + PART_PEAK] > *peak) *peak = parts[split * pitch + PART_PEAK];
    clear_floats(sums, narrow_pitch(p->value_size));
    for (const float *part = parts; part < parts + splits * pitch; part += pitch) {
        Floats factor = exponential(splat(part[PART_PEAK] - *peak));
        *total = multiply_add(factor, splat(part[PART_TOTAL]), splat(*total))[0];
        for (int64_t c = 0; c < p->value_size; c += LANES)
            store(sums + c, multiply_add(factor, load(part + PART_SUMS + c), load(sums + c)));
    }
}

static void join_head(const Job *job, int64_t index, float *staging) {
    const Problem *p = &job->problem;
    Join join = exa_await_join(job, index);
    Sequence s = sequence_at(p, join.batch);
    for (int32_t row = 0; row < s.queries && !is_interrupted(job); row++) {
        float peak = 0, total = 0;
        join_row(p, part_at(job, join.batch, s.queries, join.head, row, 0), job->cuts[join.batch].splits, staging,
                 &peak, &total);
        write_output(p, &(Results){join.batch, join.head, s.q_start + row, 1, staging, 0, &peak, &total});
    }
}

#endif
