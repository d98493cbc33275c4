#include "cuda/staged_keys.h"

#include "cuda/choice.h"
#include "cuda/decoding.h"

enum { MOST_STAGED_BYTES = 64 << 20 };

// In nanoseconds of the whole GPU at head size 128: for a key of one head, and for the launches.
#define COPYING_TIME 0.4F
#define FIXED_TIME 25000.0F

// What a tile of queries loses on a key, if it reads the cache itself.
static float count_loss(const Problem *p, const Variant *direct) {
    if (direct->conversion == FP8_CONVERSION) return 0.008F;
    if (direct->addressing != BY_GATHER) return 0;
    return is_eight_bit(p->k.type) || is_eight_bit(p->v.type) ? 0.15F : 0.044F;
}

// The fewest queries of a sequence whose keys are worth staging, or 0 if the call is too small for any.
static int32_t count_fewest_queries(const Params *params, const Variant *direct) {
    const Problem *p = &params->problem;
    float chunk = (float)exa_longest_likely_chunk(p), readers = fminf(chunk, (float)(p->left + p->right));
    float loss = count_loss(p, direct) * (float)params->group / (float)direct->tile_queries; // for each query
    float keys = fminf(fmaxf(chunk, (float)p->max_keys / 2), (float)p->max_keys) * (float)(p->packed ? 1 : p->batch);
    float gain = (loss * readers * fmaxf(1 - chunk / keys / 2, 0.5F) - COPYING_TIME) * keys * (float)p->kv_heads *
                 (float)p->head_size / 128;
    return gain > FIXED_TIME ? max32((int32_t)(COPYING_TIME / loss), params->stream_k.most_queries) + 1 : 0;
}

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
    StagedKeys staged = {.fewest_queries = count_fewest_queries(&plan->params, direct)};
    if (!staged.fewest_queries) return;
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
