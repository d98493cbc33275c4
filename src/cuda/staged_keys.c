#include "cuda/staged_keys.h"

#include "cuda/choice.h"

enum {
    MOST_STAGED_BYTES = 64 << 20,
    // Rows of q that must see a key for its copy to pay, by what the other sweep would do with it.
    READERS_OF_DEQUANTIZED = 1024,
    READERS_OF_GATHERED = 2048,
    READERS_OF_WIDENED = 16384,
};

void exa_read_staged_keys(const StagedKeys *staged, Problem *p) {
    p->k = staged->k, p->v = staged->v, p->keys = staged->rows, p->max_keys = min32(p->max_keys, staged->rows);
    p->page_table = (View){0};
    if (staged->takes_scales) p->k_scale = p->v_scale = (Scales){0};
}

static bool has_scale_for_head(const Scales *scales) {
    return !scales->view.stride[BATCH] && !scales->view.stride[ROW];
}

// The variant that would read copies in these types, if it is a fast one.
static const Variant *try_types(Params *params, int32_t k_type, int32_t v_type, const Gpu *gpu, StagedKeys *staged) {
    Problem *p = &params->problem;
    int64_t row_bytes = (int64_t)p->kv_heads * (p->head_size * type_bytes(k_type) + p->value_size * type_bytes(v_type));
    staged->rows =
        (int32_t)min64(min64(MOST_STAGED_BYTES / max64(row_bytes, 1), (int64_t)p->batch * p->max_keys), 1 << 20);
    staged->k.type = k_type, staged->v.type = v_type, staged->takes_scales = !is_eight_bit(k_type);
    exa_read_staged_keys(staged, p);
    const Variant *variant = exa_choose_variant(params, FORWARD_PASS, gpu->family, gpu);
    return variant && variant->addressing == BY_TMA && staged->rows > 1 ? variant : NULL;
}

void exa_plan_staged_keys(Plan *plan, const Gpu *gpu, Arena *arena) {
    const Problem *p = &plan->params.problem;
    const Variant *direct = plan->sweeps[0].variant;
    int32_t readers = direct->conversion == FP8_CONVERSION                 ? READERS_OF_WIDENED
                      : direct->addressing != BY_GATHER                    ? 0
                      : is_eight_bit(p->k.type) || is_eight_bit(p->v.type) ? READERS_OF_DEQUANTIZED
                                                                           : READERS_OF_GATHERED;
    StagedKeys staged = {.fewest_queries = max32(readers / plan->params.group, plan->params.stream_k.most_queries + 1)};
    if (!readers || min64(p->queries, p->left + p->right) < staged.fewest_queries) return;
    if (direct->family != HOPPER_FAMILY || !has_lists(p) || p->batch_invariant || has_unaligned_rows(&plan->params))
        return;
    bool is_fp8 = p->q.type == EXA_FLOAT8_E4M3 && p->k.type == EXA_FLOAT8_E4M3 && p->v.type == EXA_FLOAT8_E4M3 &&
                  has_scale_for_head(&p->k_scale) && has_scale_for_head(&p->v_scale);
    Params params = plan->params;
    const Variant *variant =
        try_types(&params, is_fp8 ? EXA_FLOAT8_E4M3 : p->type, is_fp8 ? EXA_FLOAT16 : p->type, gpu, &staged);
    if (!variant) return;
    staged.k = exa_take_view(arena, staged.k.type, (Shape){1, p->kv_heads, staged.rows, p->head_size});
    staged.v = exa_take_view(arena, staged.v.type, (Shape){1, p->kv_heads, staged.rows, p->value_size});
    staged.bounds = take(arena, p->batch + (int64_t)1, sizeof(int32_t));
    exa_plan_sweep(&params, variant, gpu, arena, &plan->staged_sweep);
    plan->staged = staged, plan->staged_sweep.schedule.takes_staged = true;
    plan->staged_sweep.schedule.staged_bounds = plan->sweeps[0].schedule.staged_bounds = staged.bounds;
}
