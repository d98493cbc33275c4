#include "cuda/score.h"

#include "core/fine_lse.h"
#include "cuda/choice.h"

enum { TABLE_CTAS = 8 }; // for each SM: a few waves

static Term term_of(const Lookup *lookup, float factor) {
    const int64_t *stride = lookup->table.stride, bytes = sizeof(float);
    Term term = {lookup->table.data,
                 stride[BATCH] * bytes,
                 stride[HEAD] * bytes,
                 (int32_t)(stride[COLUMN] * bytes),
                 lookup->entries - 1,
                 lookup->offset,
                 factor,
                 true,
                 lookup->in_tokens};
    if (lookup->along != ALONG_NOTHING) return term;
    if (term.entries) term.entries += (int64_t)clamp(lookup->offset, 0, term.last) * term.stride;
    term.last = 0;
    return term;
}

static void take_form(const Score *score, ScoreFunction *function) {
    Term *terms = function->terms;
    for (int32_t i = 0; i < TERMS; i++)
        if (score->form.lookups[i] >= 0)
            terms[i] = term_of(&score->lookups[score->form.lookups[i]], score->form.factors[i]);
    bool has_sides = terms[ROW_TERM].exists || terms[KEY_TERM].exists;
    bool has_others = terms[GAINS_TERM].exists || terms[PAIR_TERM].exists || terms[DISTANCE_TERM].factor < 0;
    function->has_form = true, function->slope = score->form.factors[GAINS_TERM];
    function->is_simple = !has_others && !(has_sides && terms[DISTANCE_TERM].exists);
}

void exa_plan_score(Plan *plan, Arena *arena) {
    Params *params = &plan->params;
    const Problem *p = &params->problem;
    const Score *score = p->score;
    ScoreFunction *function = &params->function;
    *function = (ScoreFunction){.to_score = 1, .value = score->value, .sloped = score->sloped};
    // Decoding kernels interpret, which rounds in another order.
    if (score->form.matches && !is_indexed(p) && !p->batch_invariant) take_form(score, function);
    if (!present(&p->alibi) && !present(&p->bias))
        function->to_score = params->scoring.to_unit, params->scoring.to_unit = 1;
    plan->staged_score = take(arena, 1, sizeof(Score));
    plan->table_sums = take(arena, groups_of_sums(score->sum_count), sizeof(ExactSums));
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
