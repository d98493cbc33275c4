#include "cpu/rescue.h"

#include "core/rescue.h"
#include "core/rescue_gradients.h"
#include "core/rescue_tangents.h"

enum { SHARES = 64 }; // of a head's rows or keys, which take them in turn

void exa_rescue_output(const Problem *p, int32_t batch, int32_t head, int32_t token) {
    Sequence s = sequence_at(p, batch);
    Rescue r = {p, &s, batch, p->head_size, p->value_size, false, false, false};
    if (p->tangents) rescue_output_tangent(&r, head, token - s.q_start);
    else rescue_output(&r, head, token - s.q_start, (Range){0, p->value_size});
}

static void rescue_share(const Job *job, int64_t item, bool of_keys) {
    const Problem *p = &job->problem;
    int32_t heads = of_keys ? p->kv_heads : p->heads;
    int32_t head = (int32_t)(item / SHARES % heads), batch = (int32_t)(item / SHARES / heads);
    Sequence s = sequence_at(p, batch);
    Rescue r = {p, &s, batch, p->head_size, p->value_size, false, false, false};
    for (int32_t i = (int32_t)(item % SHARES); i < (of_keys ? s.keys : s.queries) && !is_interrupted(job); i += SHARES)
        if (p->tangents) (of_keys ? rescue_key_tangent : rescue_query_tangent)(&r, head, i);
        else (of_keys ? rescue_key : rescue_query)(&r, head, i);
}

static void rescue_queries(const void *job, int64_t item, int32_t worker) {
    (void)worker, rescue_share(job, item, false);
}
static void rescue_keys(const void *job, int64_t item, int32_t worker) { (void)worker, rescue_share(job, item, true); }

void exa_rescue_gradients(const Job *job, const exa_context *context) {
    const Problem *p = &job->problem;
    exa_for_each(context, job->workers, (int64_t)p->batch * p->heads * SHARES, rescue_queries, job);
    exa_for_each(context, job->workers, (int64_t)p->batch * p->kv_heads * SHARES, rescue_keys, job);
}
