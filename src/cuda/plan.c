#include "cuda/plan.h"

#include <string.h>

#include "core/dense_mask.h"
#include "core/fine_lse.h"
#include "cuda/choice.h"
#include "cuda/decoding.h"
#include "cuda/refusals.h"
#include "cuda/splits.h"

enum {
    // Streamed tensors get one such share. L2 keeps a copy in each of its halves, and the other tensors need room too.
    L2_SHARES = 3,
    // Neighbouring key tiles add to the same dQ one after the other. Other heads between them give each the time.
    INTERLEAVED_HEADS = 8,
    // Over longer walks the tiles of many heads drift apart, and no longer share L2. This bounds heads times the mean
    // walk's steps.
    INTERLEAVED_STEPS = 1024,
    // Under a block mask a block of queries meets few key tiles. With as many heads it would leave L2 between them.
    SPARSE_HEADS = 4,
    RECOUNTING_CTAS = 3, // on an SM
};

static bool has_pairs(const View *bias, int32_t type) {
    const int64_t *stride = bias->stride;
    return bias->type == type && type != EXA_FLOAT32 && stride[COLUMN] == 1 && (uintptr_t)bias->data % 4 == 0 &&
           (stride[BATCH] | stride[HEAD] | stride[ROW]) % 2 == 0;
}

static Scoring scoring_of(const Problem *p) {
    Scoring scoring = {.before_tanh = p->softcap != 0 ? p->scale / p->softcap : 0,
                       .to_unit = 1,
                       .unit = 1,
                       .textbook = (p->batch_invariant || p->type == EXA_FLOAT32) && !p->backward,
                       .bias_in_pairs = has_pairs(&p->bias, p->type)};
    // A maximum can be taken before the factor only if that is positive, and of a size that leaves it room.
    float factor = p->softcap != 0 ? p->softcap : p->scale;
    // In float32 a score must also be rounded as its LSE is, for a row's only weight to be exactly 1.
    bool whole = present(&p->alibi) || present(&p->bias) || p->type == EXA_FLOAT32;
    if (whole || !(factor > 0x1p-40F && factor < 0x1p40F)) scoring.to_unit = factor;
    else scoring.unit = factor;
    scoring.unit_log2 = scoring.unit * LOG2_E;
    bool narrows = p->type == EXA_FLOAT16 && fabsf(p->scale) > 0x1p-40F && fabsf(p->scale) < 1;
    scoring.gain = narrows ? p->scale : 1, scoring.after_gain = narrows ? 1 : p->scale;
    scoring.recounts = p->backward && whole;
    return scoring;
}

static int32_t count_interleaved_heads(const Params *params, const Variant *variant) {
    const Problem *p = &params->problem;
    if (has_row_lists(p)) return present(&p->tile_mask.tiles) && !present(&p->mask) ? SPARSE_HEADS : INTERLEAVED_HEADS;
    int64_t rows = min64(p->queries / (p->packed ? p->batch : 1), p->left + p->right + variant->tile_keys);
    if ((p->left == OPEN_WINDOW) != (p->right == OPEN_WINDOW)) rows /= 2;
    int64_t steps = ceil_div(max64(rows, 1), variant->tile_queries) * params->group;
    return clamp(INTERLEAVED_STEPS / steps, 1, INTERLEAVED_HEADS);
}

static TileOrder order_of(const Params *params, const Variant *variant, const Gpu *gpu) {
    const Problem *p = &params->problem;
    int32_t rows = gpu->l2_bytes / L2_SHARES / (4 * variant->head_size); // of K and V, or of Q and dO
    TileOrder order = {.tile_rows = variant->tile_queries, .section_unit = 1, .fewest_units = 1};
    if (variant->pass == FORWARD_PASS || variant->pass == BACKWARD_QUERIES_PASS) {
        order.heads = p->heads, order.section_unit = params->group, order.descending = p->right != OPEN_WINDOW;
        // Tiles of equal cost go head by head. Others go longest first, over as many heads as L2 holds.
        order.fewest_queries = params->stream_k.order.most_queries + 1;
        order.section_rows = is_windowed(p) || has_row_lists(p) ? rows : 0;
    } else {
        order.heads = p->kv_heads, order.tile_rows = variant->tile_keys, order.tiles_keys = true;
        order.section_rows = rows / 2 / params->group; // the sums of dQ take as much again
        order.fewest_units = count_interleaved_heads(params, variant);
    }
    return order;
}

static void add_sweep(Plan *plan, const Variant *variant, const Gpu *gpu, Arena *arena) {
    const Problem *p = &plan->params.problem;
    Sweep *sweep = &plan->sweeps[plan->sweep_count];
    Schedule *schedule = &sweep->schedule;
    const TileOrder *order = &schedule->order;
    sweep->variant = variant;
    schedule->order = order_of(&plan->params, variant, gpu);
    schedule->tiles = (int32_t)ceil_div(order->tiles_keys ? p->keys : p->queries, order->tile_rows);
    int64_t work_tiles =
        (p->packed ? (int64_t)schedule->tiles + p->batch : (int64_t)schedule->tiles * p->batch) * order->heads;
    if (!plan->decoding_variant) exa_plan_splits(&plan->params, variant, work_tiles, gpu, arena, schedule);
    work_tiles <<= schedule->split_bits;
    sweep->ctas = (int32_t)(family_of(variant)->is_persistent ? min64(work_tiles, gpu->sms) : work_tiles);
    if (plan->ragged) {
        schedule->sequences = take(arena, p->batch, sizeof(int32_t));
        schedule->tiles_before = take(arena, p->batch + (int64_t)1, sizeof(int32_t));
        plan->schedules = true;
    } else {
        schedule->section = planes_in_section(order, p->batch * order->heads, order->tiles_keys ? p->queries : p->keys);
    }
    if (p->backward) {
        schedule->counter =
            plan->params.row_blocks.signals ? plan->params.row_blocks.signals->claims + plan->sweep_count : NULL;
    } else if (work_tiles > sweep->ctas && (plan->ragged || is_windowed(p) || has_row_lists(p))) {
        schedule->counter = take(arena, 1, sizeof(uint32_t));
        plan->schedules = true;
    }
    plan->sweep_count++;
}

static void take_row_blocks(Params *params, const Variant *variant, Arena *arena) {
    Problem *p = &params->problem;
    RowBlocks *row_blocks = &params->row_blocks;
    row_blocks->rows = variant->tile_queries;
    row_blocks->row_blocks_per_head = (int32_t)row_blocks_per_head(p, row_blocks->rows);
    int64_t count = (int64_t)row_blocks->row_blocks_per_head * p->heads;
    row_blocks->signals = take(arena, 1, sizeof(Signals));
    row_blocks->statistics = take(arena, (count + 1) * 2 * row_blocks->rows, sizeof(float));
    if (variant->pass == BACKWARD_FUSED_PASS) {
        row_blocks->semaphores = take(arena, 2 * count, sizeof(uint32_t));
        // A lone key tile both opens and closes each dQ.
        if (p->max_keys > variant->tile_keys)
            row_blocks->dq_sums = take(arena, count * row_blocks->rows * columns_of_sums(variant), sizeof(float));
    }
    // If only the rescue keeps records, it finds room where the sums of dQ were.
    bool reuses = variant->pass == BACKWARD_FUSED_PASS && p->max_keys > variant->tile_keys &&
                  !params->scoring.recounts && !present(&p->d_sinks);
    p->record_rows = row_blocks->rows;
    p->records =
        reuses ? (RowRecord *)row_blocks->dq_sums : take(arena, (count + 1) * row_blocks->rows, sizeof(RowRecord));
    if (has_row_lists(p)) row_blocks->reaches = take(arena, count, sizeof(Reach));
    if (present(&p->tile_mask.tiles)) {
        row_blocks->contributor_words = (int32_t)ceil_div(p->max_keys, (int64_t)32 * EXA_MASK_TILE);
        row_blocks->contributors = take(arena, count * row_blocks->contributor_words, sizeof(uint32_t));
    }
}

static Shape bias_shape(const Problem *p) {
    const int32_t *shape = p->d_bias_shape;
    return (Shape){shape[BATCH], shape[HEAD], shape[ROW], shape[COLUMN]};
}

static void plan_backward(Plan *plan, const Gpu *gpu, Arena *arena) {
    Params *params = &plan->params;
    const Variant *fused = exa_choose_variant(params, BACKWARD_FUSED_PASS, plan->family, gpu),
                  *keys = fused ? fused : exa_choose_variant(params, BACKWARD_KEYS_PASS, plan->family, gpu);
    take_row_blocks(params, keys, arena);
    // Scores that large are rare unless something is added to them, and are then left to the rescue.
    Problem *p = &params->problem;
    p->coarse_lse = params->scoring.recounts ? COARSE_IN_FLOAT32 : p->type == EXA_FLOAT16 ? 0x1p13F : 0x1p16F;
    if (params->scoring.recounts) plan->recount_variant = exa_choose_variant(params, RECOUNT_PASS, plan->family, gpu);
    plan->recount_ctas = (int32_t)min64(count_records(p) / BIAS_TILE, (int64_t)RECOUNTING_CTAS * gpu->sms);
    add_sweep(plan, keys, gpu, arena);
    if (!fused) add_sweep(plan, exa_choose_variant(params, BACKWARD_QUERIES_PASS, plan->family, gpu), gpu, arena);
    if (!present(&p->d_bias) || bias_tiles(p) == 0) return;
    plan->bias_variant = exa_choose_variant(params, BIAS_GRADIENT_PASS, plan->family, gpu);
    // No tile covers the tokens between packed sequences.
    if (p->packed) exa_add_zeroing(&plan->before, &p->d_bias, bias_shape(p));
}

// Such heads otherwise go to a decoding kernel, which does not keep a long prefill's keys in L2.
static bool prefills_wide_heads(const Problem *p, int32_t family) {
    return family == PORTABLE_FAMILY && p->head_size > LARGEST_HEAD && !p->packed && !present(&p->q_lengths) &&
           p->queries > max32(p->keys / 4, LARGEST_HEAD);
}

static exa_status plan_forward(Plan *plan, const Gpu *gpu, Arena *arena) {
    Params *params = &plan->params;
    if (!prefills_wide_heads(&params->problem, plan->family))
        plan->decoding_variant = exa_plan_decoding(params, plan->family, gpu, arena);
    if (plan->decoding_variant && params->stream_k.order.most_queries >= params->problem.queries) return EXA_OK;
    const Variant *tiled = exa_choose_variant(params, FORWARD_PASS, gpu->family, gpu);
    if (!tiled) tiled = exa_choose_variant(params, FORWARD_PASS, plan->family, gpu);
    if (!tiled && params->problem.batch == 0) return EXA_OK;
    if (!tiled)
        return exa_fail(EXA_UNSUPPORTED,
                        "q and k have too many rows for one call of latent attention; split the batch");
    add_sweep(plan, tiled, gpu, arena);
    return EXA_OK;
}

static void plan_without_rows(const Problem *p, Plan *plan) {
    exa_add_zeroing(&plan->after, &p->dq, exa_query_shape(p, p->head_size));
    exa_add_zeroing(&plan->after, &p->dk, exa_key_shape(p, p->head_size));
    exa_add_zeroing(&plan->after, &p->dv, exa_key_shape(p, p->value_size));
    exa_add_zeroing(&plan->after, &p->d_bias, bias_shape(p));
    exa_add_zeroing(&plan->after, &p->d_sinks, (Shape){1, p->heads, 1, 1});
}

static void take_offsets(const Problem *p, View *offsets, Arena *arena) {
    if (present(offsets))
        *offsets = (View){take(arena, p->batch + (int64_t)1, sizeof(int32_t)), EXA_INT32, {[BATCH] = 1}};
}

exa_status exa_plan_on_gpu(const Problem *problem, const Gpu *gpu, void *workspace, Plan *plan) {
    TRY(exa_check_gpu_limits(problem));
    memset(plan, 0, sizeof *plan);
    if (problem->backward && (problem->batch == 0 || problem->heads == 0 || problem->queries == 0)) {
        plan_without_rows(problem, plan);
        return EXA_OK;
    }
    plan->family = exa_choose_family(problem, gpu);
    Arena arena = {workspace, 0};
    Problem *p = &plan->params.problem;
    *p = *problem;
    plan->params.group = p->heads / p->kv_heads;
    plan->params.scoring = scoring_of(p);
    plan->ragged = has_lists(p);
    exa_stage_tensors(&plan->params, &arena, &plan->before, &plan->after);
    if (present(&p->mask)) plan->cut = (MaskCut){take_dense_mask(p, &arena), .writes_tiles = true};
    if (p->backward) plan_backward(plan, gpu, &arena);
    else TRY(plan_forward(plan, gpu, &arena));
    take_offsets(p, &p->cu_seqlens, &arena), take_offsets(p, &p->cu_seqlens_k, &arena);
    plan->schedules |= p->packed;
    if (arena.used >= ARENA_LIMIT || plan->cut.job.tile_mask.mixed > INT32_MAX)
        return exa_fail(EXA_UNSUPPORTED, "workspace for these sizes would be larger than any device's memory");
    plan->workspace_size = (size_t)arena.used;
    return EXA_OK;
}
