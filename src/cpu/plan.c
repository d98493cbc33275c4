// From a problem's shapes to the size of its tasks, its workers and its workspace.
#include "core/arena.h"
#include "core/dense_mask.h"
#include "core/error.h"
#include "core/fine_lse.h"
#include "core/score.h"
#include "cpu/readers.h"

enum {
    MAX_TASK_ROWS = 512,     // beyond this, loading the keys costs nothing that shows
    MIN_TASK_ROWS = 128,     // below this it costs more than an uneven finish does
    TASK_FLOATS = 512 * 256, // rows times head and value size: what a task keeps should fit in L2
    // Where a backward task ends decides how dK and dV are rounded, so it is sized for this many threads, always.
    BACKWARD_THREADS = 16,
};

static double count_rows(const Problem *p) { return (double)(p->packed ? 1 : p->batch) * p->heads * p->queries; }

static int32_t choose_task_panels(const Problem *p, const Kernels *kernels, int32_t threads) {
    const int32_t panel_rows = kernels->panel_rows;
    // The faster the products, the more rows it takes to pay for loading a block.
    const double fewest = p->backward ? MIN_TASK_ROWS : fmax(MIN_TASK_ROWS, kernels->operations_per_cycle / 5.0);
    double per_thread = count_rows(p) / (p->backward ? BACKWARD_THREADS : threads);
    double rows = fmax(per_thread / TASKS_PER_THREAD, fmin(per_thread, fewest));
    double fitting = TASK_FLOATS / ((double)p->head_size + p->value_size + (p->head_size == 0)) / (1 + p->backward);
    if (p->tangents) fitting /= 2;
    if (is_indexed(p)) rows = fmin(rows, (double)round_up(group_size(p), panel_rows));
    return max32((int32_t)fmin(fmin(rows, fitting), MAX_TASK_ROWS) / panel_rows, 1);
}

// Packed sequences may each end in a partial panel and a partial task.
static int64_t most_tasks(const Job *job) {
    const Problem *p = &job->problem;
    int64_t chain = exa_chain_length(job, p->queries);
    if (!p->packed) return chain * p->batch * p->kv_heads;
    return (chain + (exa_chain_length(job, 1) + 1) * p->batch) * p->kv_heads;
}

// Lengths are read later, and any of them may be short.
static bool may_split(const Job *job) {
    const Problem *p = &job->problem;
    bool may_be_short = p->packed || present(&p->q_lengths) || p->queries < job->kernels->panel_rows;
    return may_be_short && !p->backward && !p->batch_invariant && !p->tangents;
}

static float *take_partials(const Job *job, Arena *arena) {
    const Problem *p = &job->problem;
    int64_t panel_rows = min64((int64_t)p->heads * p->queries, job->kernels->panel_rows);
    return take_floats(arena, MAX_SPLIT_PANELS * panel_rows, partial_floats(p));
}

static View take_tensor(Arena *arena, const Problem *p, int64_t heads, int64_t rows, int64_t columns) {
    int64_t head = rows * columns;
    char *data = (char *)take_floats(arena, (p->packed ? 1 : p->batch) * heads, head);
    return (View){data, EXA_FLOAT32, {p->packed ? 0 : heads * head, head, columns, 1}};
}

static View place_sums(const Job *job, Arena *arena, const View *gradient, int32_t columns) {
    const Problem *p = &job->problem;
    bool rounds_once = gradient->type == EXA_FLOAT32 || (exa_chain_length(job, p->queries) == 1 && !is_indexed(p));
    return rounds_once ? *gradient : take_tensor(arena, p, p->kv_heads, p->keys, columns);
}

// Each task's addition may round the same way, and together they must stay within a step of the inputs' type.
static void take_errors(Job *job, Arena *arena) {
    const Problem *p = &job->problem;
    double additions = (double)exa_chain_length(job, p->queries) * (is_indexed(p) ? p->index_count : 1);
    if (additions <= (p->type == EXA_FLOAT32 ? 1 << 9 : SEGMENT_TERMS)) return;
    job->dk_errors = take_tensor(arena, p, p->kv_heads, p->keys, p->head_size);
    job->dv_errors = take_tensor(arena, p, p->kv_heads, p->keys, p->value_size);
}

// The sums are named in the score, so the job gets a copy of that.
static void take_table_sums(Problem *p, Arena *arena) {
    Score *copy = take(arena, 1, sizeof(Score));
    ExactSums *sums = take(arena, groups_of_sums(p->score->sum_count), sizeof(ExactSums));
    if (copy) *copy = *p->score, copy->sums = sums, p->score = copy;
}

exa_status exa_plan_job(const Problem *p, const exa_context *context, void *workspace, Job *job) {
    *job = (Job){.problem = *p};
    int32_t threads = 0;
    TRY(exa_choose_kernels_for(p, &job->kernels));
    TRY(exa_thread_limit(context, &threads));

    // A panel costs the same however few of its first lanes are in use.
    double rows = fmax(count_rows(p), (double)p->batch * p->heads * LINE_FLOATS);
    double multiply_adds = rows * ((double)longest_walk(p) + LINE_FLOATS) * ((double)p->head_size + p->value_size);
    threads = exa_workers_for_arithmetic(threads, multiply_adds * (p->backward ? 2.5 : 1) * (p->tangents ? 2.5 : 1));
    job->task_panels = choose_task_panels(p, job->kernels, threads);
    job->workers = may_split(job) ? threads : clamp(most_tasks(job), 1, threads);
    job->scratch_bytes = job->kernels->scratch_bytes(job);

    Arena arena = {workspace, 0};
    job->scratch = take(&arena, job->workers, job->scratch_bytes);
    job->cuts = take(&arena, (int64_t)p->batch + 1, sizeof(Cut));
    if (may_split(job)) job->partials = take_partials(job, &arena);
    if (present(&p->mask)) job->mask_job = take_dense_mask(&job->problem, &p->mask, &arena);
    if (job->mask_job.tile_mask.mixed > INT32_MAX)
        return exa_fail(EXA_UNSUPPORTED, "mask has %lld tiles; at most %d fit",
                        (long long)job->mask_job.tile_mask.mixed, INT32_MAX);
    if (p->backward) {
        job->progress = take(&arena, most_tasks(job), sizeof(int32_t));
        job->dk_sums = place_sums(job, &arena, &p->dk, p->head_size);
        job->dv_sums = place_sums(job, &arena, &p->dv, p->value_size);
        take_errors(job, &arena);
        job->problem.coarse_lse = COARSE_IN_FLOAT32, job->problem.record_rows = 1;
        job->problem.records = take(&arena, count_records(&job->problem), sizeof(RowRecord));
        if (p->score && p->score->sum_count) take_table_sums(&job->problem, &arena);
        if (present(&p->d_sinks)) job->sink_terms = take_tensor(&arena, p, p->heads, p->queries, 1);
        if (present(&p->d_bias) && p->d_bias_shape[COLUMN] > 1 && count_rows(p) > 0)
            job->readers = take(&arena, count_readers(job), sizeof(Readers));
    }
    job->workspace_bytes = arena.used;
    if (arena.used < ARENA_LIMIT) return EXA_OK;
    return exa_fail(EXA_UNSUPPORTED, "workspace would exceed %lld bytes; the problem must be smaller",
                    (long long)ARENA_LIMIT);
}
