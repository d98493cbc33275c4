#include "cpu/row_passes.h"

#include <string.h>

#include "core/score.h"
#include "core/visible.h"

enum { ROWS_PER_SHARE = 256, SUMS_PER_SHARE = 4096 };

static void clear_rows(const View *view, int32_t batch, int32_t head, Range rows, int32_t columns) {
    size_t bytes = (size_t)type_bytes(view->type);
    int32_t run = view->stride[COLUMN] == 1 ? columns : 1;
    for (int32_t row = rows.begin; row < rows.end; row++)
        for (int32_t column = 0; column < columns; column += run)
            memset(element(view, batch, head, row, column), 0, (size_t)run * bytes);
}

typedef struct {
    Range queries, keys;
} Gap;

// The rows between a sequence's last used one and the next sequence. Packed calls have one more gap, before the first.
static Gap gap_after(const Problem *p, int32_t batch) {
    Gap gap = {{0, p->queries}, {0, p->keys}};
    if (batch >= 0) {
        Sequence s = sequence_at(p, batch);
        gap.queries.begin = s.q_start + s.queries, gap.keys.begin = s.k_start + s.keys;
    }
    if (p->packed && batch + 1 < p->batch) {
        Sequence next = sequence_at(p, batch + 1);
        gap.queries.end = next.q_start, gap.keys.end = next.k_start;
    }
    return gap;
}

static int32_t gap_heads(const Problem *p) { return max32(p->heads, p->kv_heads); }

static void clear_gap(const void *argument, int64_t item, int32_t worker) {
    (void)worker;
    const Problem *p = argument;
    int32_t batch = (int32_t)(item / gap_heads(p) - p->packed), head = (int32_t)(item % gap_heads(p));
    Gap gap = gap_after(p, batch);
    if (p->backward && head < p->kv_heads) {
        clear_rows(&p->dk, batch, head, gap.keys, p->head_size);
        clear_rows(&p->dv, batch, head, gap.keys, p->value_size);
    }
    if (head >= p->heads) return;
    if (p->backward) {
        clear_rows(&p->dq, batch, head, gap.queries, p->head_size);
        return;
    }
    if (p->tangents) {
        clear_rows(&p->tangents->out, batch, head, gap.queries, p->value_size);
        clear_rows(&p->tangents->lse, batch, head, gap.queries, 1);
        return;
    }
    clear_rows(&p->out, batch, head, gap.queries, p->value_size);
    if (present(&p->out_rest)) clear_rows(&p->out_rest, batch, head, gap.queries, p->value_size);
    for (int32_t row = gap.queries.begin; row < gap.queries.end; row++) {
        if (present(&p->lse)) *float_at(&p->lse, batch, head, row) = -INFINITY;
        if (present(&p->row_max)) *float_at(&p->row_max, batch, head, row) = -INFINITY;
    }
}

void exa_clear_unused_rows(const Job *job, const exa_context *context) {
    const Problem *p = &job->problem;
    if (p->packed || present(&p->q_lengths) || (p->backward && present(&p->kv_lengths)))
        exa_for_each(context, job->workers, ((int64_t)p->batch + p->packed) * gap_heads(p), clear_gap, p);
}

static void round_rows(const Job *job, const View *sums, const View *gradient, int32_t columns, int32_t batch,
                       int32_t head, Range rows) {
    if (sums->type == gradient->type || rows.end <= rows.begin) return;
    job->kernels->store_rows(matrix_at(gradient, batch, head, rows.begin, 0), rows.end - rows.begin, columns,
                             float_at(sums, batch, head, rows.begin), sums->stride[ROW]);
}

// Each key head of each sequence is cut into this many shares.
static int64_t rounding_shares(const Problem *p) {
    return ceil_div(p->keys, (int64_t)ROWS_PER_SHARE * (p->packed ? max32(p->batch, 1) : 1));
}

typedef struct {
    int32_t batch, head;
    Range rows;
} Share;

static Share share_at(const Problem *p, int64_t item) {
    int64_t shares = rounding_shares(p), share = item % shares;
    int32_t head = (int32_t)(item / shares % p->kv_heads), batch = (int32_t)(item / shares / p->kv_heads);
    Sequence s = sequence_at(p, batch);
    Range rows = {s.k_start + (int32_t)(s.keys * share / shares), s.k_start + (int32_t)(s.keys * (share + 1) / shares)};
    return (Share){batch, head, rows};
}

static void clear_share(const void *argument, int64_t item, int32_t worker) {
    (void)worker;
    const Job *job = argument;
    const Problem *p = &job->problem;
    Share share = share_at(p, item);
    const View *sums[] = {&job->dk_sums, &job->dv_sums, &job->dk_errors, &job->dv_errors};
    for (int32_t i = 0; i < 4 && present(sums[i]); i++)
        clear_rows(sums[i], share.batch, share.head, share.rows, i % 2 ? p->value_size : p->head_size);
}

void exa_clear_sums(const Job *job, const exa_context *context) {
    const Problem *p = &job->problem;
    exa_for_each(context, job->workers, rounding_shares(p) * p->batch * p->kv_heads, clear_share, job);
}

static void round_share(const void *argument, int64_t item, int32_t worker) {
    (void)worker;
    const Job *job = argument;
    const Problem *p = &job->problem;
    Share share = share_at(p, item);
    round_rows(job, &job->dk_sums, &p->dk, p->head_size, share.batch, share.head, share.rows);
    round_rows(job, &job->dv_sums, &p->dv, p->value_size, share.batch, share.head, share.rows);
}

void exa_round_sums(const Job *job, const exa_context *context) {
    const Problem *p = &job->problem;
    if (job->dk_sums.type != p->dk.type || job->dv_sums.type != p->dv.type)
        exa_for_each(context, job->workers, rounding_shares(p) * p->batch * p->kv_heads, round_share, job);
}

static void sum_head_terms(const void *argument, int64_t head, int32_t worker) {
    (void)worker;
    const Job *job = argument;
    const Problem *p = &job->problem;
    double sum = 0;
    for (int32_t batch = 0; batch < p->batch; batch++) {
        Sequence s = sequence_at(p, batch);
        for (int32_t row = 0; row < s.queries; row++) sum += *float_at(&job->sink_terms, batch, head, s.q_start + row);
    }
    float gradient = (float)sum;
    job->kernels->store_rows(matrix_at(&p->d_sinks, 0, head, 0, 0), 1, 1, &gradient, 0);
}

void exa_sum_sink_terms(const Job *job, const exa_context *context) {
    if (present(&job->problem.d_sinks)) exa_for_each(context, job->workers, job->problem.heads, sum_head_terms, job);
}

static void for_shares_of_sums(const Job *job, const exa_context *context, ItemFunction *function) {
    const Score *score = job->problem.score;
    if (score && score->sum_count)
        exa_for_each(context, job->workers, ceil_div(score->sum_count, SUMS_PER_SHARE), function, score);
}

static void clear_table_share(const void *argument, int64_t share, int32_t worker) {
    (void)worker;
    const Score *score = argument;
    int64_t first = share * SUMS_PER_SHARE;
    memset(score->sums + first / SUMS_TOGETHER, 0,
           (size_t)groups_of_sums(min64(SUMS_PER_SHARE, score->sum_count - first)) * sizeof(ExactSums));
}

static void round_table_share(const void *argument, int64_t share, int32_t worker) {
    (void)worker;
    const Score *score = argument;
    for (int64_t n = share * SUMS_PER_SHARE; n < min64((share + 1) * SUMS_PER_SHARE, score->sum_count); n++)
        finish_sum(score, n);
}

void exa_clear_table_sums(const Job *job, const exa_context *context) {
    for_shares_of_sums(job, context, clear_table_share);
}

void exa_round_table_sums(const Job *job, const exa_context *context) {
    for_shares_of_sums(job, context, round_table_share);
}
