// Cutting each sequence into tasks, once its lengths are known.
#include "cpu/schedule.h"

enum {
    READ_COST = 4,       // of an element of a key, in multiply-adds
    MIN_PIECE = 5 << 16, // multiply-adds: a smaller task would be mostly its own start and end
    SPAN_BYTES = 4096,   // of one token's keys or values: a longer run streams no faster
};

static double work_per_key(const Problem *p, int32_t queries) {
    return ((double)group_size(p) * queries + READ_COST) * ((double)p->head_size + p->value_size);
}

static Range keys_in_window(const Problem *p, const Sequence *s) {
    if (is_indexed(p)) return (Range){0, longest_walk(p)};
    Range keys = s->queries ? keys_of_any(s, (Range){0, s->queries}) : (Range){0, 0};
    return is_empty(keys) ? (Range){0, 0} : keys;
}

// Splits should share the keys that are seen, not the cache. Only a short sequence has any, so few ranges are read.
static Range keys_in_view(const Job *job, const Sequence *s, int32_t batch) {
    const Problem *p = &job->problem;
    bool has_ranges = present(&p->key_start) || present(&p->key_end);
    if (!has_ranges || is_indexed(p) || s->queries >= job->kernels->panel_rows) return keys_in_window(p, s);
    Range keys = {0, 0};
    for (int32_t row = 0; row < s->queries; row++) keys = hull(keys, keys_of_row(p, s, batch, row));
    return is_empty(keys) ? (Range){0, 0} : keys;
}

static double work_of(const Problem *p, const Sequence *s, const Cut *cut) {
    return work_per_key(p, s->queries) * p->kv_heads * length_of(cut->keys);
}

// The size of the parts when `count` is divided as evenly as it can be into the fewest parts of at most `most`.
static int32_t even_part(int32_t count, double most) {
    int32_t limit = (int32_t)fmax(fmin(most, count), 1);
    return count ? (int32_t)ceil_div(count, ceil_div(count, limit)) : 1;
}

// Neighbouring key heads usually lie side by side, and memory streams only if one task reads them together.
static int32_t choose_span(const Job *job, int32_t queries, double piece) {
    const Problem *p = &job->problem;
    int32_t bytes = max32(p->head_size * type_bytes(p->k.type), p->value_size * type_bytes(p->v.type));
    double lanes = (double)job->kernels->panel_rows / max32(group_size(p) * queries, 1);
    double affordable = piece / (work_per_key(p, queries) * job->kernels->block_keys);
    return even_part(p->kv_heads, fmin(fmin(lanes, affordable), (double)SPAN_BYTES / max32(bytes, 1)));
}

static void share_panels(const Job *job, const Sequence *s, double piece, Cut *cut) {
    const Problem *p = &job->problem;
    if (is_narrow(p, s->queries) && !p->tangents) {
        cut->span = choose_span(job, s->queries, piece);
        cut->panel_heads = max32(cut->span * group_size(p), 1);
    } else {
        cut->panel_heads = even_part(group_size(p), (double)job->kernels->panel_rows / s->queries);
    }
    cut->panels = ceil_div(group_size(p), cut->panel_heads);
    cut->chain = ceil_div(cut->panels, job->task_panels);
}

// Too few queries to fill a panel share it with other heads, and their keys are split instead. This decides how sums
// are rounded, so the number of threads has no say.
static void cut_short_sequence(const Job *job, const Sequence *s, double total, Cut *cut) {
    const Problem *p = &job->problem;
    double piece = fmax(total / MAX_SPLIT_PANELS, MIN_PIECE);
    if (!is_indexed(p)) share_panels(job, s, piece, cut);
    if (p->batch_invariant || p->tangents) return;
    // Rounding down keeps the panels of all split sequences within MAX_SPLIT_PANELS.
    int64_t pieces = (int64_t)(work_of(p, s, cut) / piece), panels = max64(cut->panels * count_spans(p, cut), 1);
    cut->splits = clamp(pieces / panels, 1, length_of(blocks_in_view(job, cut)));
}

// Where lengths differ, a sequence with many keys gets smaller tasks, so that none ends long after the others.
static void shorten_tasks(const Job *job, const Sequence *s, double total, Cut *cut) {
    const Problem *p = &job->problem;
    double tasks = work_of(p, s, cut) / fmax(total / (TASKS_PER_THREAD * job->workers), MIN_PIECE);
    int64_t chain = (int64_t)(tasks / (double)max64(count_spans(p, cut) * cut->splits, 1));
    cut->chain = max64(cut->chain, min64(chain, cut->panels));
}

static void cut_sequence(const Job *job, const Sequence *s, double total, Cut *cut) {
    const Problem *p = &job->problem;
    cut->panels = exa_count_panels(job, s->queries), cut->chain = exa_chain_length(job, s->queries);
    cut->panel_heads = cut->span = cut->splits = 1;
    if (is_indexed(p)) cut->panel_heads = job->kernels->panel_rows;
    if (p->backward || s->queries == 0) return;
    if (s->queries < job->kernels->panel_rows) cut_short_sequence(job, s, total, cut);
    if (p->batch > 1 && !is_indexed(p) && (p->packed || present(&p->kv_lengths))) shorten_tasks(job, s, total, cut);
}

void exa_cut_one_of_equals(const Job *job, const Sequence *s, Cut *cut) {
    cut->keys = keys_in_window(&job->problem, s);
    cut_sequence(job, s, work_of(&job->problem, s, cut) * job->problem.batch, cut);
}

int64_t exa_cut_sequences(const Job *job) {
    const Problem *p = &job->problem;
    double total = 0;
    for (int32_t batch = 0; batch < p->batch; batch++) {
        Sequence s = sequence_at(p, batch);
        job->cuts[batch].keys = keys_in_view(job, &s, batch);
        total += work_of(p, &s, &job->cuts[batch]);
    }
    int64_t items = 0, parts = 0;
    for (int32_t batch = 0; batch < p->batch; batch++) {
        Sequence s = sequence_at(p, batch);
        Cut *cut = &job->cuts[batch];
        cut_sequence(job, &s, total, cut);
        int64_t tasks = cut->chain * count_spans(p, cut) * cut->splits;
        cut->first_item[TASKS] = items, cut->first_partial = parts;
        atomic_init(&cut->unfinished, tasks);
        items += tasks;
        if (cut->splits > 1) parts += (int64_t)cut->splits * p->heads * s.queries;
    }
    job->cuts[p->batch].first_item[TASKS] = items;
    for (int64_t task = 0; p->backward && task < items; task++) atomic_init(&job->progress[task], 0);
    for (int32_t batch = 0; batch < p->batch; batch++) {
        job->cuts[batch].first_item[COMBINES] = items;
        if (job->cuts[batch].splits > 1) items += p->heads;
    }
    return items;
}
