#include "cpu/schedule.h"

int64_t exa_count_panels(const Job *job, int32_t queries) {
    if (is_indexed(&job->problem)) return queries * ceil_div(group_size(&job->problem), job->kernels->panel_rows);
    return ceil_div(queries, job->kernels->panel_rows) * group_size(&job->problem);
}

// Keys that no query reads still need a task to clear their gradients.
int64_t exa_chain_length(const Job *job, int32_t queries) {
    if (is_indexed(&job->problem)) return queries * ceil_div(exa_count_panels(job, 1), job->task_panels);
    return max64(ceil_div(exa_count_panels(job, queries), job->task_panels), job->problem.backward);
}

static int32_t sequence_of_item(const Job *job, ItemKind kind, int64_t index) {
    int32_t low = 0, high = job->problem.batch;
    while (high - low > 1) {
        int32_t middle = low + (high - low) / 2;
        if (job->cuts[middle].first_item[kind] <= index) low = middle;
        else high = middle;
    }
    return low;
}

static Range keys_of_split(const Job *job, const Cut *cut, int32_t split) {
    Range blocks = blocks_in_view(job, cut);
    int64_t count = length_of(blocks), keys = job->kernels->block_keys, splits = cut->splits;
    return (Range){(int32_t)((blocks.begin + count * split / splits) * keys),
                   (int32_t)((blocks.begin + count * (split + 1) / splits) * keys)};
}

// The last rows go first: under a causal mask they take longest. Neighbours belong to different chains, so that they
// seldom wait for one another.
Task exa_task_at(const Job *job, int64_t index) {
    const Problem *p = &job->problem;
    Task task = {.batch = sequence_of_item(job, TASKS, index)};
    const Cut *cut = &job->cuts[task.batch];
    task.sequence = sequence_at(p, task.batch);
    int64_t first = cut->first_item[TASKS], spans = count_spans(p, cut), length = cut->chain;
    task.kv_head = (int32_t)((index - first) % spans) * cut->span;
    task.kv_heads = min32(cut->span, p->kv_heads - task.kv_head);
    task.rank = (index - first) / spans % length;
    task.chain = first + task.kv_head * length;
    task.split = (int32_t)((index - first) / spans / length);
    task.keys = keys_of_split(job, cut, task.split);

    // The tasks share the panels evenly: those of the sequence, or those of each token.
    int64_t lots = is_indexed(p) ? task.sequence.queries : 1, panels = cut->panels / lots, sharers = length / lots;
    int64_t share = panels / sharers, spare = panels % sharers, turn = task.rank % sharers;
    task.panels = (int32_t)(share + (turn < spare));
    task.first_panel = cut->panels - task.rank / sharers * panels - turn * share - min64(turn, spare) - task.panels;
    return task;
}

PanelPlace exa_panel_place(const Job *job, const Task *task, int32_t panel) {
    int32_t group = group_size(&job->problem), rows = is_indexed(&job->problem) ? 1 : job->kernels->panel_rows;
    int32_t heads = job->cuts[task->batch].panel_heads;
    int64_t index = task->first_panel + panel, across = ceil_div(group, heads);
    int32_t first_row = (int32_t)(index / across) * rows;
    int32_t first_head = task->kv_head * group + (int32_t)(index % across) * heads;
    return (PanelPlace){{first_head, min32(first_head + heads, (task->kv_head + task->kv_heads) * group)},
                        {first_row, min32(first_row + rows, task->sequence.queries)}};
}

Combine exa_await_combine(const Job *job, int64_t index) {
    int32_t batch = sequence_of_item(job, COMBINES, index);
    const Cut *cut = &job->cuts[batch];
    for (int64_t attempt = 0; cut->unfinished > 0; attempt++) exa_back_off(attempt);
    return (Combine){batch, (int32_t)(index - cut->first_item[COMBINES])};
}

void exa_await_semaphore(Semaphore *semaphore, int32_t first_key) {
    for (int64_t attempt = 0; semaphore->clear <= first_key; attempt++) {
        if (attempt > 0) exa_back_off(attempt);
        semaphore->clear = ALL_KEYS;
        for (int64_t rank = semaphore->unfinished; rank < semaphore->rank; rank++) {
            semaphore->clear =
                min32(semaphore->clear, atomic_load_explicit(&semaphore->chain[rank], memory_order_acquire));
            if (semaphore->clear == ALL_KEYS) semaphore->unfinished = rank + 1;
        }
    }
}
