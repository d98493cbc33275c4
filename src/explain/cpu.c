#include "explain/cpu.h"

#include <stdio.h>

#include "core/error.h"
#include "cpu/schedule.h"
#include "explain/traffic.h"

// Round figures for one core of a server. No system reports them, and they only have to tell the limits apart.
#define CYCLES 3e9        // in a second
#define MEMORY_BYTES 10e9 // likewise
#define L2_BYTES 40e9     // likewise
#define CACHE_BYTES 0x2p20

static void count_tasks_traffic(const Job *job, const Cut *cut, Account *account) {
    const Problem *p = &job->problem;
    int32_t queries = account->sequence.queries, panel_rows = job->kernels->panel_rows;
    // A task's panels count through the heads of the group first.
    double task_panels = (double)cut->panels / (double)cut->chain;
    double across = (double)ceil_div(group_size(p), cut->panel_heads), readers = fmax(across / task_panels, 1);
    Traversal traversal = {.tile_tokens = (int32_t)fmin(panel_rows * task_panels * readers / across, queries),
                           .step_tokens = job->kernels->block_keys,
                           .readers = readers,
                           .load_bytes = account->key_bytes,
                           .workers = job->workers,
                           .units = fmin(p->kv_heads, job->workers),
                           .cache_bytes = CACHE_BYTES * job->workers};
    if (is_indexed(p)) traversal.tile_tokens = 1;
    double sums = sizeof(float) * ((double)p->head_size + p->value_size);
    if (p->backward && cut->chain > 1) {
        traversal.sum_bytes = sums, traversal.sums_in_place = p->dk.type == EXA_FLOAT32;
        if (!traversal.sums_in_place) exa_count_bytes(account, sums * p->batch * p->kv_heads * account->sequence.keys);
    }
    exa_count_traversal(account, &traversal);
}

exa_status exa_explain_on_cpu(const Problem *p, const exa_context *context, exa_explanation *explanation) {
    Job job;
    TRY(exa_plan_job(p, context, NULL, &job));
    const char *forward = is_narrow(p, p->queries) ? "decode" : "forward";
    (void)snprintf(explanation->kernel, sizeof explanation->kernel, "cpu %s %s", job.kernels->name,
                   p->backward ? "backward" : forward);
    explanation->tile_queries = job.kernels->panel_rows;
    explanation->tile_keys = job.kernels->block_keys;

    Account account = exa_open_account(p, explanation);
    if (explanation->operations > 0) {
        Cut cut;
        exa_cut_one_of_equals(&job, &account.sequence, &cut);
        explanation->splits = cut.splits;
        count_tasks_traffic(&job, &cut, &account);
    }
    double cores = job.workers;
    exa_close_account(
        &account, (Rates){cores * CYCLES * job.kernels->operations_per_cycle, cores * MEMORY_BYTES, cores * L2_BYTES});
    return EXA_OK;
}
