#include "cuda/backward.h"

#include "core/fine_lse.h"
#include "cuda/choice.h"
#include "cuda/chunks.h"
#include "cuda/score.h"
#include "cuda/short.h"

enum {
    RECOUNTING_CTAS = 3, // on an SM
    BIAS_CTAS = 8,       // for each SM: about two waves
    MOST_COPIES = 128,
    MOST_COPY_BYTES = 48 << 20,
    FEW_CANDIDATES = 128, // a key tile judges so many row blocks sooner than a kernel could tell it which to skip
};
#define LINK_STEPS 0.8F // from one key tile's adding to a block of dQ to the next one's

// How far the last of the key tiles that run together falls behind the first.
static float count_lag(const Problem *p, const Sweep *sweep, Load load, int32_t tiles, int32_t copies) {
    const Schedule *schedule = &sweep->schedule;
    if (p->left != OPEN_WINDOW) return 0; // each tile starts on rows that the one before never meets
    Sequence s = typical_sequence(p);
    int32_t planes = planes_in_section(&schedule->order, p->batch * p->kv_heads, s.queries);
    Cut cut = exa_typical_cut(p, sweep);
    int32_t splits = cut.whole ? 1 : cut.splits;
    float links = fminf((float)tiles, (float)schedule->ctas / (float)(planes * splits)) / (float)copies - 1;
    // Under a causal mask each tile is shorter than the one before, and can afford to wait.
    return fmaxf(links, 0) * fmaxf(LINK_STEPS - 2.0F * (float)(load.longest - load.mean) / (float)tiles, 0);
}

static int32_t choose_copies(const Params *params, const Sweep *sweep, int64_t row_blocks) {
    const Problem *p = &params->problem;
    const Schedule *schedule = &sweep->schedule;
    Sequence s = typical_sequence(p);
    Load load = load_of(&schedule->order, &s, p->batch * p->kv_heads);
    int32_t tiles = tiles_in_plane(&schedule->order, &s), best = 1;
    if (present(&p->tile_mask.tiles) || params->short_rows || p->batch_invariant || tiles < 2) return 1;
    int64_t bytes = row_blocks * sweep->variant->tile_queries * (p->head_size + columns_of_sums(sweep->variant)) * 4;
    float later_waves = fmaxf((float)load.tiles / (float)schedule->ctas - 1, 0), cost = (float)load.mean + TILE_STEPS;
    float least = INFINITY;
    for (int32_t copies = 1; copies <= MOST_COPIES && (copies == 1 || bytes * copies <= MOST_COPY_BYTES); copies *= 2) {
        float lag = count_lag(p, sweep, load, tiles, copies), end = later_waves * hypotf(cost, lag) + cost + lag;
        if (copies > 1) end += COMBINE_STEPS + (float)(row_blocks * copies) * PARTIAL_STEPS / 2;
        if (end < LEAST_GAIN * least) least = end, best = copies;
    }
    return best;
}

// Returns the bytes of the sums.
static int64_t take_sums_of_dq(Params *params, const Sweep *sweep, int64_t row_blocks, Arena *arena) {
    const Problem *p = &params->problem;
    const Variant *variant = sweep->variant;
    RowBlocks *all = &params->row_blocks;
    all->copies = choose_copies(params, sweep, row_blocks);
    all->semaphores = take(arena, 2 * row_blocks * all->copies, sizeof(uint32_t));
    if (all->copies > 1) {
        params->dq_copies =
            (Partials){OF_DQ,     (int32_t)row_blocks * all->copies, all->rows,   p->head_size,
                       .pack = 1, .height = FRAGMENT_LINES,          .stride = 1, .wrap = all->copies - 1};
        exa_take_partials(&params->dq_copies, arena);
    }
    // A key tile that is alone on its copy both opens and closes it.
    if (p->max_keys <= (int64_t)variant->tile_keys * all->copies) return 0;
    all->sums_per_head = p->packed ? p->queries / all->rows + min32(p->batch, p->keys / variant->tile_keys) + 1
                                   : all->row_blocks_per_head;
    int64_t sums = (int64_t)all->sums_per_head * p->heads * all->copies;
    int64_t each = (int64_t)all->rows * columns_of_sums(variant) * (int64_t)sizeof(float);
    all->dq_sums = take(arena, sums, each);
    return sums * each;
}

static void take_lists(Plan *plan, int64_t row_blocks, Arena *arena) {
    const Problem *p = &plan->params.problem;
    RowBlocks *all = &plan->params.row_blocks;
    all->reaches = take(arena, row_blocks, sizeof(Reach));
    if (present(&p->tile_mask.tiles)) {
        all->contributor_words = (int32_t)ceil_div(p->max_keys, (int64_t)32 * EXA_MASK_TILE);
        all->contributors = take(arena, row_blocks * all->contributor_words, sizeof(uint32_t));
    }
    int64_t rows = min64(p->queries, p->left + p->right + EXA_MASK_TILE);
    if (ceil_div(rows, all->rows) * plan->params.group <= FEW_CANDIDATES) return;
    plan->key_span_words =
        2 * (p->packed ? p->keys / EXA_MASK_TILE + (int64_t)p->batch : ceil_div(p->keys, EXA_MASK_TILE) * p->batch);
    all->key_spans = take(arena, plan->key_span_words, sizeof(int32_t));
}

static void take_row_blocks(Plan *plan, Arena *arena) {
    Params *params = &plan->params;
    Problem *p = &params->problem;
    RowBlocks *all = &params->row_blocks;
    const Sweep *sweep = plan->sweeps[0].variant ? &plan->sweeps[0] : &plan->short_sequences;
    all->rows = is_indexed(p) ? BIAS_TILE : sweep->variant->tile_queries, all->copies = 1;
    all->row_blocks_per_head = (int32_t)row_blocks_per_head(p, all->rows);
    int64_t count = (int64_t)all->row_blocks_per_head * p->heads, records = (count + 1) * all->rows;
    all->signals = take(arena, 1, sizeof(Signals));
    all->statistics = take(arena, 2 * records, sizeof(float));
    if (p->tangents && !is_jvp(p)) all->tangent_statistics = take(arena, 2 * records, sizeof(float));
    bool is_fused = sweep->variant && sweep->variant->pass == BACKWARD_FUSED_PASS;
    int64_t sum_bytes = is_fused ? take_sums_of_dq(params, sweep, count, arena) : 0;
    // If only the rescue keeps records, it finds room where the sums of dQ were.
    bool reuses =
        sum_bytes >= records * (int64_t)sizeof(RowRecord) && !params->scoring.recounts && !present(&p->d_sinks);
    p->record_rows = all->rows;
    p->records = reuses ? (RowRecord *)all->dq_sums : take(arena, records, sizeof(RowRecord));
    if (has_row_lists(p) && !is_indexed(p)) take_lists(plan, count, arena);
}

static Shape bias_shape(const Problem *p) {
    const int32_t *shape = p->d_bias_shape;
    return (Shape){shape[BATCH], shape[HEAD], shape[ROW], shape[COLUMN]};
}

// A tile of the gradient sums over all that it was broadcast to. If tiles are few, each slice of that gets its own CTA.
static void plan_bias_gradient(Plan *plan, const Gpu *gpu, Arena *arena) {
    Params *params = &plan->params;
    Problem *p = &params->problem;
    Shape shape = bias_shape(p);
    plan->bias_gradient.variant =
        exa_choose_variant(params, BIAS_GRADIENT_PASS, p->score || p->tangents ? PORTABLE_FAMILY : plan->family, gpu);
    bool has_packed_rows = p->packed && shape.rows > 1;
    int64_t terms = (int64_t)(p->batch / shape.batch) * (p->heads / shape.heads) *
                    (shape.rows == 1 ? ceil_div(typical_sequence(p).queries, BIAS_TILE) : 1);
    params->bias_slices =
        has_packed_rows ? 1 : clamp(min64((int64_t)BIAS_CTAS * gpu->sms / bias_tiles(p), terms), 1, INT32_MAX);
    plan->bias_gradient.grid = min64(bias_tiles(p) * params->bias_slices, INT32_MAX);
    // No tile covers the tokens between packed sequences.
    if (has_packed_rows) exa_add_zeroing(&plan->before, &p->d_bias, shape);
    if (params->bias_slices > 1) exa_stage_terms(&p->d_bias, shape, params->bias_slices, arena, &plan->after);
}

static void plan_sweeps(Plan *plan, const Gpu *gpu, Arena *arena) {
    const Params *params = &plan->params;
    // Some calls have Hopper's sweeps above LARGEST_HEAD too.
    if (exa_choose_variant(params, BACKWARD_KEYS_PASS, gpu->family, gpu)) plan->family = gpu->family;
    const Variant *only = exa_choose_variant(
        params, is_jvp(&params->problem) ? BACKWARD_QUERIES_PASS : BACKWARD_FUSED_PASS, plan->family, gpu);
    for (int i = 0; i < (only ? 1 : 2); i++) {
        Pass pass = i ? BACKWARD_QUERIES_PASS : BACKWARD_KEYS_PASS;
        const Variant *variant = only ? only : exa_choose_variant(params, pass, plan->family, gpu);
        exa_plan_sweep(params, variant, gpu, arena, &plan->sweeps[i]);
    }
}

static void zero_lse_tangents(const Params *params, Copies *copies) {
    if (is_jvp(&params->problem)) exa_add_zeroing(copies, &params->tangents.lse, exa_query_shape(&params->problem, 1));
}

exa_status exa_plan_backward(Plan *plan, const Gpu *gpu, Arena *arena) {
    Params *params = &plan->params;
    Problem *p = &params->problem;
    if (is_indexed(p)) TRY(exa_plan_chunks(params, gpu, arena, &plan->of_chunks));
    else if (!exa_plan_short(params, plan->family, gpu, &plan->short_sequences)) plan_sweeps(plan, gpu, arena);
    take_row_blocks(plan, arena);
    for (int i = 0; i < 2 && params->row_blocks.signals; i++)
        plan->sweeps[i].schedule.counters = &params->row_blocks.signals->claims[i];
    // Scores that large are rare unless something is added to them, and are then left to the rescue.
    bool is_fine = params->scoring.recounts || p->type == EXA_FLOAT32;
    p->coarse_lse = is_fine ? COARSE_IN_FLOAT32 : p->type == EXA_FLOAT16 ? 0x1p13F : 0x1p16F;
    if (params->scoring.recounts) plan->recount.variant = exa_choose_variant(params, RECOUNT_PASS, plan->family, gpu);
    plan->recount.grid = min64(count_records(p) / BIAS_TILE, (int64_t)RECOUNTING_CTAS * gpu->sms);
    if (present(&p->d_bias) && bias_tiles(p) > 0) plan_bias_gradient(plan, gpu, arena);
    if (p->score && p->score->gradient_count) exa_plan_table_gradients(plan, gpu);
    if (has_unused_rows(p)) zero_lse_tangents(params, &plan->before);
    return EXA_OK;
}

void exa_plan_zero_gradients(Plan *plan) {
    const Problem *p = &plan->params.problem;
    plan->only_zeroes = true;
    zero_lse_tangents(&plan->params, &plan->after);
    exa_add_zeroing(&plan->after, &p->dq, exa_query_shape(p, columns_of_dq(p)));
    exa_add_zeroing(&plan->after, &p->dk, exa_key_shape(p, p->head_size));
    exa_add_zeroing(&plan->after, &p->dv, exa_key_shape(p, p->value_size));
    exa_add_zeroing(&plan->after, &p->d_bias, bias_shape(p));
    exa_add_zeroing(&plan->after, &p->d_sinks, (Shape){1, p->heads, 1, 1});
}
