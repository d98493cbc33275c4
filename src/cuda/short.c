#include "cuda/short.h"

#include "cuda/choice.h"

enum { FEW_HEADS = 4 }; // of a group, which one CTA takes in turn

// The host knows only the mean length of packed sequences. Those that turn out longer are left to the tiled kernels.
static int64_t longest_expected(const Problem *p) {
    if (!p->packed) return max32(p->queries, p->max_keys);
    bool is_square = p->shares_bounds && !present(&p->q_lengths) && !present(&p->kv_lengths) && p->max_keys >= p->keys;
    return is_square ? ceil_div(p->queries, p->batch) * 3 / 2 : INT32_MAX;
}

bool exa_plan_short(Params *params, int32_t family, const Gpu *gpu, Sweep *sweep) {
    const Problem *p = &params->problem;
    if (p->batch == 0 || p->batch_invariant || longest_expected(p) > SHORT_ROWS) return false;
    int32_t rows = FRAGMENT_LINES;
    while (rows < longest_expected(p)) rows *= 2;
    int64_t ctas = ceil_div((int64_t)p->batch * (p->backward ? p->kv_heads : p->heads), SHORT_ROWS / rows);
    bool is_starved = params->group > FEW_HEADS && (2 * ctas < gpu->sms || params->group * rows > SEGMENT_TERMS);
    if (p->backward ? is_starved : p->queries <= p->max_keys / 4) return false; // the latter is decoding
    sweep->variant = exa_choose_variant(params, p->backward ? SHORT_BACKWARD_PASS : SHORT_FORWARD_PASS, family, gpu);
    if (!sweep->variant) return false;
    params->short_rows = rows, sweep->grid = ctas;
    return !p->packed || p->queries <= rows;
}
