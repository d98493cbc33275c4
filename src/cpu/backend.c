// The CPU back end: the phases of a call, in order.
#include "core/backend.h"

#include "core/error.h"
#include "cpu/convert.h"
#include "cpu/readers.h"
#include "cpu/rescue.h"
#include "cpu/row_passes.h"
#include "cpu/schedule.h"
#include "explain/cpu.h"

static exa_status size_workspace(const Problem *p, const exa_context *context, size_t *bytes) {
    Job job;
    TRY(exa_plan_job(p, context, NULL, &job));
    *bytes = (size_t)job.workspace_bytes;
    return EXA_OK;
}

static void run_backward(const Job *job, const exa_context *context, int64_t tasks) {
    const Problem *p = &job->problem;
    const Kernels *kernels = job->kernels;
    if (job->readers) clear_readers(job);
    if (is_indexed(p)) exa_clear_sums(job, context);
    exa_clear_table_sums(job, context);
    exa_for_each(context, job->workers, tasks, kernels->backward_task, job);
    if (is_interrupted(job)) return;
    exa_round_sums(job, context);
    exa_sum_sink_terms(job, context);
    exa_round_table_sums(job, context);
    if (present(&p->d_bias))
        exa_for_each(context, job->workers, kernels->count_bias_regions(p), kernels->bias_gradient_region, job);
    if (*job->lost_gradients) exa_rescue_gradients(job, context);
}

static exa_status attend(const Problem *p, const exa_context *context) {
    Job job;
    atomic_bool left_work = false, lost_gradients = false;
    TRY(exa_plan_job(p, context, context->workspace, &job));
    job.interrupt = context->interrupt, job.left_work = &left_work, job.lost_gradients = &lost_gradients;
    if (present(&p->mask)) exa_cut_dense_mask(&job.mask_job, context, job.workers);
    exa_clear_unused_rows(&job, context);
    int64_t items = exa_cut_sequences(&job);
    if (p->backward) run_backward(&job, context, items);
    else if (p->tangents) exa_for_each(context, job.workers, items, job.kernels->forward_tangent_task, &job);
    else exa_for_each_at_home(context, job.workers, items, count_tasks(&job), job.kernels->forward_item, &job);
    return left_work ? exa_fail(EXA_INTERRUPTED, "interrupt was set, so the outputs are unfinished") : EXA_OK;
}

const Backend exa_cpu_backend = {
    .size_workspace = size_workspace,
    .explain = exa_explain_on_cpu,
    .attend = attend,
    .merge = exa_cpu_merge,
    .build_block_mask = exa_cpu_build_block_mask,
    .append = exa_cpu_append,
    .quantize = exa_cpu_quantize,
};
