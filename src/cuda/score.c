#include "cuda/score.h"

#include "core/fine_lse.h"
#include "cuda/choice.h"

enum { TABLE_CTAS = 8 }; // for each SM: a few waves

// Returns false if its entries lie too far apart.
static bool take_term(const Lookup *lookup, float factor, Term *term) {
    const int64_t *stride = lookup->table.stride, bytes = sizeof(float);
    *term = (Term){lookup->table.data,
                   stride[BATCH] * bytes,
                   stride[HEAD] * bytes,
                   (int32_t)(stride[COLUMN] * bytes),
                   lookup->entries - 1,
                   lookup->offset,
                   factor,
                   true,
                   lookup->in_tokens};
    if (lookup->along == ALONG_NOTHING) {
        if (term->entries) term->entries += clamp(lookup->offset, 0, term->last) * stride[COLUMN] * bytes;
        term->last = 0;
    }
    return term->stride == stride[COLUMN] * bytes;
}

void exa_plan_score(Plan *plan, Arena *arena) {
    Params *params = &plan->params;
    const Problem *p = &params->problem;
    const Score *score = p->score;
    ScoreFunction *function = &params->function;
    // Decoding kernels interpret, which rounds in another order.
    bool has_form = score->form.matches && !is_indexed(p) && !p->batch_invariant;
    *function = (ScoreFunction){has_form, 1, score->form.factors[GAINS_TERM], score->value, score->sloped, .slices = 0};
    for (int32_t i = 0; i < TERMS && has_form; i++)
        if (score->form.lookups[i] >= 0)
            function->has_form &=
                take_term(&score->lookups[score->form.lookups[i]], score->form.factors[i], &function->terms[i]);
    if (!present(&p->alibi) && !present(&p->bias))
        function->to_score = params->scoring.to_unit, params->scoring.to_unit = 1;
    plan->staged_score = take(arena, 1, sizeof(Score));
    plan->table_sums = take(arena, score->sum_count, sizeof(ExactSum));
}

void exa_plan_table_gradients(Plan *plan, const Gpu *gpu) {
    Params *params = &plan->params;
    const Problem *p = &params->problem;
    int64_t tiles = count_records(p) / BIAS_TILE;
    params->function.slices =
        clamp(min64((int64_t)TABLE_CTAS * gpu->sms / tiles, p->max_keys / BIAS_TILE), 1, INT32_MAX);
    if (is_indexed(p)) return; // the kernel that makes its weights adds them too
    plan->table_gradient.variant = exa_choose_variant(params, TABLE_GRADIENT_PASS, plan->family, gpu);
    plan->table_gradient.grid = tiles * params->function.slices;
}
