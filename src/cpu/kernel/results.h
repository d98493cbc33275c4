// Where the forward pass's sums go: to the output, or to partials that are combined once every split has finished.
#ifndef EXA_CPU_KERNEL_RESULTS_H
#define EXA_CPU_KERNEL_RESULTS_H

#include "cpu/kernel/rest.h"
#include "cpu/kernel/walk.h"
#include "cpu/rescue.h"

// Consecutive tokens of one head.
typedef struct {
    int32_t batch, head, first_token, count;
    float *sums; // not yet divided by the row sums
    int64_t pitch;
    const float *row_max, *row_sum, *largest; // the last without the sink
} Results;

static void write_output(const Problem *p, const Results *r) {
    Ints spoiled = {0};
    for (int32_t row = 0; row < r->count; row++) {
        float *sums = r->sums + row * r->pitch, total = r->row_sum[row];
        // Adding 0 drops the sign of a zero, which hidden keys in the row's tiles could change.
        if (total == 0) clear_floats(sums, p->value_size);
        else
            for (int64_t c = 0; c < p->value_size; c += LANES) {
                Floats mean = multiply_add(load(sums + c), splat(p->dropout_gain / total), splat(0));
                store(sums + c, mean);
                spoiled |= ~is_finite(mean);
            }
        if (present(&p->lse))
            *float_at(&p->lse, r->batch, r->head, r->first_token + row) = r->row_max[row] + logf(total);
        if (present(&p->row_max))
            *float_at(&p->row_max, r->batch, r->head, r->first_token + row) = isnan(total) ? NAN : r->largest[row];
    }
    store_rows(matrix_at(&p->out, r->batch, r->head, r->first_token, 0), r->count, p->value_size, r->sums, r->pitch);
    if (present(&p->out_rest))
        move_rest(true, p->out.type, matrix_at(&p->out_rest, r->batch, r->head, r->first_token, 0), r->count,
                  p->value_size, r->sums, r->pitch);
    for (int32_t row = 0; any_lane(spoiled) && row < r->count; row++)
        if (!isnan(r->row_sum[row])) exa_rescue_output(p, r->batch, r->head, r->first_token + row);
}

// A partial is a row's sums over one split. A row's partials lie together, in the order of the keys.
static float *partial_at(const Job *job, int32_t batch, int32_t queries, int32_t head, int32_t row, int32_t split) {
    const Cut *cut = &job->cuts[batch];
    int64_t index = cut->first_partial + ((int64_t)head * queries + row) * cut->splits + split;
    return job->partials + index * partial_floats(&job->problem);
}

static void write_partials(const Job *job, const Task *task, const Results *r) {
    int32_t first_row = r->first_token - task->sequence.q_start;
    for (int32_t row = 0; row < r->count; row++) {
        float *partial = partial_at(job, task->batch, task->sequence.queries, r->head, first_row + row, task->split);
        partial[PARTIAL_MAX] = r->row_max[row], partial[PARTIAL_SUM] = r->row_sum[row];
        partial[PARTIAL_LARGEST] = r->largest[row];
        memcpy(partial + PARTIAL_VALUES, r->sums + row * r->pitch,
               (size_t)narrow_pitch(job->problem.value_size) * sizeof(float));
    }
}

static void combine_row(const Problem *p, const float *partials, int32_t splits, float *sums, float *peak,
                        float *total) {
    const int64_t pitch = partial_floats(p);
    *peak = -FLT_MAX, *total = 0;
    for (int64_t split = 0; split < splits; split++)
        if (partials[split * pitch + PARTIAL_MAX] > *peak) *peak = partials[split * pitch + PARTIAL_MAX];
    clear_floats(sums, narrow_pitch(p->value_size));
    for (const float *partial = partials; partial < partials + splits * pitch; partial += pitch) {
        Floats factor = exponential(splat(partial[PARTIAL_MAX] - *peak));
        *total = multiply_add(factor, splat(partial[PARTIAL_SUM]), splat(*total))[0];
        for (int64_t c = 0; c < p->value_size; c += LANES)
            store(sums + c, multiply_add(factor, load(partial + PARTIAL_VALUES + c), load(sums + c)));
    }
}

static float largest_of_splits(const Problem *p, const float *partials, int32_t splits) {
    float largest = -INFINITY;
    for (int64_t split = 0; split < splits; split++)
        if (partials[split * partial_floats(p) + PARTIAL_LARGEST] > largest)
            largest = partials[split * partial_floats(p) + PARTIAL_LARGEST];
    return largest;
}

static void combine_head(const Job *job, int64_t index, float *staging) {
    const Problem *p = &job->problem;
    Combine combine = exa_await_combine(job, index);
    Sequence s = sequence_at(p, combine.batch);
    for (int32_t row = 0; row < s.queries && !is_interrupted(job); row++) {
        const float *partials = partial_at(job, combine.batch, s.queries, combine.head, row, 0);
        int32_t splits = job->cuts[combine.batch].splits;
        float peak = 0, total = 0, largest = largest_of_splits(p, partials, splits);
        combine_row(p, partials, splits, staging, &peak, &total);
        write_output(p,
                     &(Results){combine.batch, combine.head, s.q_start + row, 1, staging, 0, &peak, &total, &largest});
    }
}

#endif
