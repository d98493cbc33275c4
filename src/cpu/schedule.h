// Tasks, and the order in which backward tasks add to a key's gradients.
//
// A panel is a few consecutive rows of one query head, or all rows of a short sequence for several heads. A task is a
// run of panels that read the same key head, so that it loads each block of keys once for all of them. The tasks of one
// key head of one sequence form a chain.
//
// In the forward pass a short sequence's keys may be split among several chains. Combines, which follow all the tasks,
// add up their partials.
//
// Under key_indices no two tokens share their keys, so a panel is one token's rows for several heads; see lists.h.
#ifndef EXA_CPU_SCHEDULE_H
#define EXA_CPU_SCHEDULE_H

#include "core/visible.h"
#include "cpu/job.h"

enum {
    TASKS_PER_THREAD = 4,
    MAX_SPLIT_PANELS = 128, // in a whole call, counted once for each split: it bounds the workspace
    MAX_NARROW_ROWS = 16,
};

static inline bool is_empty(Range range) { return range.end <= range.begin; }
static inline int32_t length_of(Range range) { return range.end - range.begin; }
static inline int32_t group_size(const Problem *p) { return p->heads / max32(p->kv_heads, 1); }

static inline Range hull(Range a, Range b) {
    if (is_empty(a) || is_empty(b)) return is_empty(a) ? b : a;
    return (Range){min32(a.begin, b.begin), max32(a.end, b.end)};
}

// No row meets more keys.
static inline int32_t longest_walk(const Problem *p) { return is_indexed(p) ? count_picks(p) : p->max_keys; }

// Whether so few rows read each key head that their products run along the head size. A narrow task is one panel, which
// may span several key heads.
static inline bool is_narrow(const Problem *p, int32_t queries) {
    return (int64_t)group_size(p) * (is_indexed(p) ? 1 : queries) <= MAX_NARROW_ROWS && !p->batch_invariant;
}

typedef enum { TASKS, COMBINES } ItemKind;

// How one sequence is cut into tasks.
struct Cut {
    int64_t first_item[2]; // of each kind
    int64_t first_partial;
    int64_t panels, chain; // the panels and the tasks of one chain
    Range keys;            // outside which no row sees any
    int32_t panel_heads;
    int32_t span; // the key heads of one chain
    int32_t splits;
    _Atomic int64_t unfinished; // tasks; counted down only if there are several splits
};

static inline int64_t count_spans(const Problem *p, const Cut *cut) { return ceil_div(p->kv_heads, cut->span); }

static inline Range blocks_in_view(const Job *job, const Cut *cut) {
    int32_t keys = job->kernels->block_keys;
    return (Range){cut->keys.begin / keys, (int32_t)ceil_div(cut->keys.end, keys)};
}

// The floats of a partial.
enum { PARTIAL_MAX, PARTIAL_SUM, PARTIAL_LARGEST, PARTIAL_VALUES = LINE_FLOATS };

static inline int64_t partial_floats(const Problem *p) { return PARTIAL_VALUES + round_up(p->value_size, LINE_FLOATS); }

typedef struct {
    Sequence sequence;
    int32_t batch, kv_head, kv_heads;
    int64_t first_panel; // panels count through the heads of the group, then through the rows
    int32_t panels;
    int64_t chain, rank; // the task's slot in the job's `progress` is chain + rank
    int32_t split;
    Range keys;          // of that split
    const int32_t *list; // under key_indices, once the task has made it
} Task;

typedef struct {
    Range heads, rows;
} PanelPlace;

typedef struct {
    int32_t batch, head;
} Combine;

// The panels, and the tasks, in one chain of a sequence with so many queries, at one head to a panel.
int64_t exa_count_panels(const Job *job, int32_t queries);
int64_t exa_chain_length(const Job *job, int32_t queries);
// Fills in job->cuts, clears job->progress, and returns the number of tasks and combines.
int64_t exa_cut_sequences(const Job *job);
// How it would cut a sequence if the whole batch were like it.
void exa_cut_one_of_equals(const Job *job, const Sequence *s, Cut *cut);
Task exa_task_at(const Job *job, int64_t index);
PanelPlace exa_panel_place(const Job *job, const Task *task, int32_t panel);

// Once the sequences are cut. The items after these are combines.
static inline int64_t count_tasks(const Job *job) { return job->cuts[job->problem.batch].first_item[TASKS]; }

// Returns when the tasks of the combine's sequence have finished. They have all started, so this cannot deadlock.
Combine exa_await_combine(const Job *job, int64_t index);

// A task's place in its chain. Each task walks up the keys, and adds to a block of dK and dV only when all before it
// have passed that block. Those have all started, so waiting for them cannot deadlock.
//
// With a task for each token, looking at all before it would cost the square of the queries. So those relay: each
// passes no key that the one before it has not, and looks at that one alone.
typedef struct {
    _Atomic int32_t *chain;
    int64_t rank;
    int64_t unfinished; // the tasks before this one have finished
    int32_t clear;      // the tasks before ours have passed the keys below this
    bool relays;
} Semaphore;

#define ALL_KEYS INT32_MAX

static inline Semaphore semaphore_of(const Job *job, const Task *task) {
    Semaphore semaphore = {.chain = job->progress + task->chain, .rank = task->rank};
    if (is_indexed(&job->problem)) semaphore.relays = true, semaphore.unfinished = max64(task->rank - 1, 0);
    return semaphore;
}

static inline void pass_keys_below(const Semaphore *semaphore, int32_t key) {
    if (semaphore->relays) key = min32(key, semaphore->clear);
    atomic_store_explicit(&semaphore->chain[semaphore->rank], key, memory_order_release);
}

void exa_await_semaphore(Semaphore *semaphore, int32_t first_key);

static inline void pass_all_keys(Semaphore *semaphore) {
    if (semaphore->relays) exa_await_semaphore(semaphore, ALL_KEYS - 1);
    pass_keys_below(semaphore, ALL_KEYS);
}

#endif
