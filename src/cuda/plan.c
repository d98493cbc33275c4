#include "cuda/plan.h"

#include <string.h>

#include "core/dense_mask.h"
#include "cuda/backward.h"
#include "cuda/choice.h"
#include "cuda/decoding.h"
#include "cuda/refusals.h"
#include "cuda/score.h"
#include "cuda/short.h"
#include "cuda/staged_keys.h"

enum { WIDENING_READERS = 2048 }; // rows of q that see a value
enum { FEW_MASK_TILES = 64 }; // across; a tile of queries judges so many sooner than a kernel could tell it their span

static bool has_pairs(const View *bias, int32_t type) {
    const int64_t *stride = bias->stride;
    return bias->type == type && type != EXA_FLOAT32 && stride[COLUMN] == 1 && (uintptr_t)bias->data % 4 == 0 &&
           (stride[BATCH] | stride[HEAD] | stride[ROW]) % 2 == 0;
}

// A bias that all rows share is quicker to read from L1.
static bool has_boxes(const Problem *p) {
    return !p->backward && p->bias.type == p->type && p->bias.stride[ROW] && !present(&p->page_table) &&
           exa_is_addressable(&p->bias, 0);
}

static Scoring scoring_of(const Problem *p) {
    Scoring scoring = {.before_tanh = p->softcap != 0 ? p->scale / p->softcap : 0,
                       .to_unit = 1,
                       .unit = 1,
                       .textbook =
                           (p->batch_invariant || p->type == EXA_FLOAT32 || present(&p->row_max)) && !p->backward,
                       .bias_in_boxes = has_boxes(p),
                       .bias_in_pairs = has_pairs(&p->bias, p->type)};
    // A maximum can be taken before the factor only if that is positive, and of a size that leaves it room.
    float factor = p->softcap != 0 ? p->softcap : p->scale;
    // In float32 a score must also be rounded as its LSE is, for a row's only weight to be exactly 1.
    bool whole = present(&p->alibi) || present(&p->bias) || p->score || p->type == EXA_FLOAT32;
    if (whole || !(factor > 0x1p-40F && factor < 0x1p40F)) scoring.to_unit = factor;
    else scoring.unit = factor;
    scoring.unit_log2 = scoring.unit * LOG2_E;
    bool narrows = p->type == EXA_FLOAT16 && fabsf(p->scale) > 0x1p-40F && fabsf(p->scale) < 1;
    scoring.gain = narrows ? p->scale : 1, scoring.after_gain = narrows ? 1 : p->scale;
    scoring.recounts = p->backward && whole && !is_indexed(p);
    return scoring;
}

// Frameworks say most masks as a bias of 0 and -inf. One that is trained seldom hides whole tiles, and a score
// function may bring them back.
static bool is_worth_sifting(const Problem *p) {
    return present(&p->bias) && !p->score && !present(&p->d_bias) && !present(&p->tile_mask.tiles) &&
           p->bias.stride[COLUMN] && p->max_keys > 2 * EXA_MASK_TILE && !exa_reads_cache(p) && !is_indexed(p);
}

static void plan_mask(Plan *plan, Arena *arena) {
    Problem *p = &plan->params.problem;
    plan->params.has_block_mask = present(&p->tile_mask.tiles);
    if (present(&p->mask) || is_worth_sifting(p))
        plan->cut = (MaskCut){take_dense_mask(p, present(&p->mask) ? &p->mask : &p->bias, arena), .writes_tiles = true};
    const int64_t *stride = p->tile_mask.tiles.stride;
    if (is_indexed(p) || !stride[COLUMN] ||
        min64(p->max_keys, p->left + p->right) <= (int64_t)FEW_MASK_TILES * EXA_MASK_TILE)
        return;
    int32_t *shape = plan->span_shape;
    shape[BATCH] = stride[BATCH] ? p->batch : 1, shape[HEAD] = stride[HEAD] ? p->heads : 1;
    shape[ROW] = stride[ROW] ? (int32_t)ceil_div(p->queries, EXA_MASK_TILE) : 1;
    plan->params.mask_spans = exa_take_view(arena, EXA_INT32, (Shape){shape[BATCH], shape[HEAD], shape[ROW], 2});
}

// Such heads otherwise go to a decoding kernel, which does not keep a long prefill's keys in L2.
static bool prefills_wide_heads(const Problem *p, int32_t family) {
    return family == PORTABLE_FAMILY && p->head_size > LARGEST_HEAD && !is_indexed(p) && !p->packed &&
           !present(&p->q_lengths) && p->queries > max32(p->keys / 4, LARGEST_HEAD);
}

// Each tile of queries would otherwise widen them again.
static bool widens_values_once(const Params *params, const Variant *variant) {
    const Problem *p = &params->problem;
    Sequence s = typical_sequence(p);
    double chunks = (double)(p->packed ? 1 : p->batch) * p->kv_heads * p->keys * p->value_size / COLUMN_MULTIPLE;
    return variant->conversion == FP8_CONVERSION && !exa_reads_cache(p) && chunks < INT32_MAX &&
           min64(s.queries, p->left + p->right) * params->group >= WIDENING_READERS;
}

static exa_status plan_forward(Plan *plan, const Gpu *gpu, Arena *arena) {
    Params *params = &plan->params;
    // Only the portable kernels apply a score function over any cache, and so with the same bits over all.
    bool is_portable = params->problem.score && params->problem.batch_invariant;
    const Variant *tiled = is_portable ? NULL : exa_choose_variant(params, FORWARD_PASS, gpu->family, gpu);
    if (!exa_can_decode(params, plan->family, gpu) || (params->problem.score && !tiled)) plan->family = PORTABLE_FAMILY;
    if (exa_plan_short(params, plan->family, gpu, &plan->short_sequences)) return EXA_OK;
    if (!tiled) tiled = exa_choose_variant(params, FORWARD_PASS, plan->family, gpu);
    if (!params->short_rows && !prefills_wide_heads(&params->problem, plan->family))
        exa_plan_decoding(params, tiled, plan->family, gpu, arena, &plan->sweeps[1]);
    if (plan->sweeps[1].variant && params->stream_k.most_queries >= params->problem.queries) return EXA_OK;
    if (params->problem.batch == 0) return EXA_OK;
    if (!tiled && params->problem.queries == 0) return EXA_OK;
    if (!tiled)
        return exa_fail(EXA_UNSUPPORTED,
                        "q and k have too many rows for one call of latent or indexed attention; split the batch");
    if (!plan->sweeps[1].variant && widens_values_once(params, tiled)) {
        exa_widen_values(&params->problem, arena, &plan->before);
        tiled = exa_choose_variant(params, FORWARD_PASS, gpu->family, gpu);
    }
    exa_plan_sweep(params, tiled, gpu, arena, &plan->sweeps[0]);
    exa_plan_staged_keys(plan, gpu, arena);
    return EXA_OK;
}

static void take_offsets(const Problem *p, View *offsets, Arena *arena) {
    if (present(offsets))
        *offsets = (View){take(arena, p->batch + (int64_t)1, sizeof(int32_t)), EXA_INT32, {[BATCH] = 1}};
}

static exa_status plan_pass(Plan *plan, const Gpu *gpu, Arena *arena) {
    Problem *p = &plan->params.problem;
    plan->family = exa_choose_family(p, gpu);
    plan->params.group = p->heads / p->kv_heads;
    exa_stage_tensors(&plan->params, arena, &plan->before, &plan->after);
    plan_mask(plan, arena);
    if (p->backward) TRY(exa_plan_backward(plan, gpu, arena));
    else TRY(plan_forward(plan, gpu, arena));
    take_offsets(p, &p->cu_seqlens, arena), take_offsets(p, &p->cu_seqlens_k, arena);
    return EXA_OK;
}

exa_status exa_plan_on_gpu(const Problem *problem, const Gpu *gpu, void *workspace, Plan *plan) {
    TRY(exa_check_gpu_limits(problem));
    memset(plan, 0, sizeof *plan);
    Arena arena = {workspace, 0};
    Problem *p = &plan->params.problem;
    *p = *problem;
    if (p->tangents) plan->params.tangents = *p->tangents;
    if (is_jvp(p)) p->backward = true, p->dq = p->tangents->out;
    plan->params.scoring = scoring_of(p);
    if (p->score) exa_plan_score(plan, &arena);
    if (p->backward && (p->batch == 0 || p->heads == 0 || p->queries == 0)) exa_plan_zero_gradients(plan);
    else TRY(plan_pass(plan, gpu, &arena));
    if (arena.used >= ARENA_LIMIT || plan->cut.job.tile_mask.mixed > INT32_MAX)
        return exa_fail(EXA_UNSUPPORTED, "workspace for these sizes would be larger than any device's memory");
    plan->workspace_size = (size_t)arena.used;
    return EXA_OK;
}
