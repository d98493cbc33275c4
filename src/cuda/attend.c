#include "cuda/attend.h"

#include "cuda/chunks.h"
#include "cuda/plan.h"
#include "cuda/reports.h"
#include "cuda/staged_keys.h"
#include "cuda/tensor_map.h"

enum { STAGING_CTAS = 4, PREPROCESSING_THREADS = 3072 }; // on an SM

// Under packed GQA, a box has as many heads as always lie together in a tile.
static Box box_of_queries(const Variant *variant, int32_t pack) {
    if (pack <= 1) return (Box){variant->tile_queries, 1};
    int32_t heads = pack;
    while (pack % heads || variant->tile_queries / FRAGMENT_LINES % heads) heads--;
    return (Box){FRAGMENT_LINES, heads};
}

static exa_status encode_inputs(Arguments *a, const Variant *variant) {
    const Problem *p = &a->params.problem;
    if (variant->addressing != BY_TMA) return EXA_OK;
    Box queries = box_of_queries(variant, a->params.schedule.order.pack);
    Box keys = {present(&p->page_table) ? rows_in_page_box(p, variant->tile_keys) : variant->tile_keys, 1};
    int32_t narrow = narrow_columns(variant->head_size);
    TRY(exa_encode_input(&a->q, &p->q, exa_query_shape(p, p->head_size), queries, narrow));
    TRY(exa_encode_input(&a->k, &p->k, exa_key_shape(p, p->head_size), keys, narrow));
    TRY(exa_encode_input(&a->v, &p->v, exa_key_shape(p, p->value_size), keys, narrow));
    if (variant->kind >= JVP_KIND) {
        const Tangents *t = &a->params.tangents;
        TRY(exa_encode_tangent(&a->q, &t->q, exa_query_shape(p, p->head_size), queries));
        TRY(exa_encode_tangent(&a->k, &t->k, exa_key_shape(p, p->head_size), keys));
        TRY(exa_encode_tangent(&a->v, &t->v, exa_key_shape(p, p->value_size), keys));
    }
    if (variant->kind == BIASED_KIND)
        return exa_encode_input(&a->bias, &p->bias, exa_query_shape(p, p->max_keys), queries, 0);
    return present(&p->d_out)
               ? exa_encode_input(&a->d_out, &p->d_out, exa_query_shape(p, p->value_size), queries, narrow)
               : EXA_OK;
}

static exa_status encode_output(TensorMap *map, const View *view, Shape shape) {
    return view->type == EXA_FLOAT32 ? EXA_OK : exa_encode_map(map, view, shape, (Box){STORE_ROWS, 1});
}

static exa_status prepare_sweep(const Gpu *gpu, const Plan *plan, const Sweep *sweep, Arguments *a) {
    const Problem *p = &a->params.problem;
    const Variant *variant = sweep->variant;
    if (!variant) return EXA_OK;
    Pass pass = variant->pass;
    a->params = plan->params, a->params.schedule = sweep->schedule, a->params.partials = sweep->partials;
    if (sweep->schedule.takes_staged) exa_read_staged_keys(&plan->staged, &a->params.problem);
    TRY(exa_load_variant(gpu, variant));
    if (!takes_maps(variant)) return EXA_OK;
    TRY(encode_inputs(a, variant));
    if (pass == FORWARD_PASS) TRY(encode_output(&a->out, &p->out, exa_query_shape(p, p->value_size)));
    if (pass == BACKWARD_FUSED_PASS || pass == BACKWARD_QUERIES_PASS)
        TRY(encode_output(&a->dq, &p->dq, exa_query_shape(p, columns_of_dq(p))));
    if (pass != BACKWARD_FUSED_PASS && pass != BACKWARD_KEYS_PASS) return EXA_OK;
    TRY(encode_output(&a->dk, &p->dk, exa_key_shape(p, p->head_size)));
    return encode_output(&a->dv, &p->dv, exa_key_shape(p, p->value_size));
}

static exa_status launch_sweep(Stream stream, const Sweep *sweep, const Arguments *a) {
    const Variant *variant = sweep->variant;
    if (!variant) return EXA_OK;
    return exa_launch_variant(stream, variant, sweep->grid, takes_maps(variant) ? (const void *)a : &a->params);
}

static exa_status launch_copies(Stream stream, const Copies *copies) {
    for (const Copy *copy = copies->copies; copy < copies->copies + copies->count; copy++) {
        int64_t chunks = ceil_div(copy->to_columns, COLUMN_MULTIPLE) * copy->rows * copy->heads * copy->batch;
        bool widens = is_eight_bit(copy->from.type) && !is_eight_bit(copy->to.type);
        SupportKernel kernel = widens ? WIDEN : copy->more_terms ? ADD_TERMS : COPY;
        int64_t threads = widens ? chunks / 4 + 1 : copy->more_terms ? chunks * COLUMN_MULTIPLE : chunks;
        TRY(exa_launch_support(stream, kernel, exa_striding_ctas(stream.gpu, threads), copy));
    }
    return EXA_OK;
}

// A decoding kernel plans for itself, and the combine kernel then looks for bad lengths.
static bool needs_preparation(const Plan *plan) {
    const Params *params = &plan->params;
    return (has_lists(&params->problem) && (plan->sweeps[0].variant || params->short_rows || plan->of_chunks)) ||
           has_unused_rows(&params->problem) || plan->key_span_words || present(&params->mask_spans);
}

static exa_status launch_preparation(Stream stream, const Problem *given, const Plan *plan) {
    const Params *params = &plan->params;
    const Problem *p = &params->problem;
    const int32_t *spans = plan->span_shape;
    const Sweep *second = p->backward ? &plan->sweeps[1] : &plan->staged_sweep; // a decoding kernel plans for itself
    Preparation job = {*p,
                       *p,
                       plan->staged,
                       {plan->sweeps[0].schedule, second->schedule},
                       {plan->sweeps[0].partials.count, second->partials.count},
                       params->mask_spans,
                       {spans[BATCH], spans[HEAD], spans[ROW]},
                       params->row_blocks.key_spans,
                       (uint32_t)plan->key_span_words};
    job.given.cu_seqlens = given->cu_seqlens, job.given.cu_seqlens_k = given->cu_seqlens_k;
    int64_t tokens = (int64_t)max32(p->queries, p->backward ? p->keys : 0) * (p->packed ? 1 : p->batch);
    int64_t threads = max64(max64(auditing_threads(p), has_unused_rows(p) ? tokens : 0),
                            max64((int64_t)32 * spans[BATCH] * spans[HEAD] * spans[ROW], plan->key_span_words));
    // The planner has a thread for each sequence, and more would only slow it.
    int32_t each = clamp(round_up(p->batch + (int64_t)1, FEWEST_SCAN_THREADS), FEWEST_SCAN_THREADS, SCAN_THREADS);
    int64_t helpers = clamp(ceil_div(threads, each), 1, stream.gpu->sms * (SCAN_THREADS / each));
    return exa_launch_support_of(stream, PREPARE, 1 + helpers, each, &job);
}

static exa_status launch_preprocess(Stream stream, const Params *params) {
    const Problem *p = &params->problem;
    SupportKernel fill = p->type == EXA_FLOAT32  ? PREPROCESS_FLOAT32
                         : present(&p->out_rest) ? PREPROCESS_WITH_REST
                                                 : PREPROCESS;
    // Each warp takes as long to find its rows as to read a few, so CTAs are small where there are enough of them.
    int64_t ctas = (int64_t)params->row_blocks.row_blocks_per_head * p->heads + 1;
    int32_t threads = min32(SUPPORT_THREADS, 4 * params->row_blocks.rows); // eight lanes take two rows
    while (threads > 64 && ctas * threads >= (int64_t)PREPROCESSING_THREADS * stream.gpu->sms) threads /= 2;
    return exa_launch_support_of(stream, fill, ctas, threads, params);
}

// A JVP needs no delta. A Hessian-vector product needs its tangent too, which is the delta of the output's tangent.
static exa_status launch_statistics(Stream stream, const Plan *plan) {
    Params told = plan->params;
    Problem *p = &told.problem;
    told.schedule = plan->sweeps[0].schedule;
    if (is_jvp(p)) p->value_size = 0;
    TRY(launch_preprocess(stream, &told));
    if (!told.row_blocks.tangent_statistics) return EXA_OK;
    p->out = told.tangents.out, p->lse = told.tangents.lse, p->out_rest = p->d_lse = (View){0};
    told.row_blocks.statistics = told.row_blocks.tangent_statistics, told.row_blocks.of_tangents = true;
    return launch_preprocess(stream, &told);
}

static exa_status launch_preparations(Stream stream, const Problem *given, const Plan *plan) {
    const Params *params = &plan->params;
    const Problem *p = &params->problem;
    const MaskJob *cut = &plan->cut.job;
    uint32_t *counters = plan->sweeps[0].schedule.counters;
    TRY(launch_copies(stream, &plan->before));
    if (present(&p->mask)) TRY(exa_launch_support(stream, CUT_MASK, mask_tile_count(cut), &plan->cut));
    else TRY(exa_launch_support(stream, SIFT_BIAS, ceil_div(32 * mask_tile_count(cut), SUPPORT_THREADS), cut));
    if (needs_preparation(plan)) TRY(launch_preparation(stream, given, plan));
    else if (counters && !p->backward) TRY(exa_launch_support(stream, CLEAR_COUNTER, 1, (const void *)&counters));
    if (plan->staged.rows) {
        int64_t ctas = min64(exa_striding_ctas(stream.gpu, (int64_t)32 * plan->staged.rows),
                             (int64_t)STAGING_CTAS * stream.gpu->sms);
        TRY(exa_launch_support(stream, STAGE_KEYS, ctas, &(KeyStaging){*p, plan->staged}));
    }
    return params->row_blocks.rows ? launch_statistics(stream, plan) : EXA_OK;
}

static exa_status launch_combine(Stream stream, const Plan *plan, Partials first, Partials second) {
    const Params *params = &plan->params;
    const Problem *p = &params->problem;
    Combining job = {*params, .pools = {first, second}, .follows_decoding = plan->sweeps[1].variant};
    if (!needs_preparation(plan))
        job.starts[0] = (uint32_t)min64(ceil_div(auditing_threads(p), COMBINE_THREADS), AUDITING_CTAS);
    for (int i = 0; i < 2; i++) {
        int64_t units = (int64_t)job.pools[i].count << combine_share_bits(&job.pools[i]);
        job.starts[i + 1] = job.starts[i] + (uint32_t)min64(units, (int64_t)COMBINING_CTAS * stream.gpu->sms);
    }
    return exa_launch_support(stream, p->backward ? COMBINE_GRADIENTS : COMBINE, job.starts[2], &job);
}

static exa_status launch_chunks(Stream stream, const Plan *plan) {
    Params params = plan->params;
    const Problem *p = &params.problem;
    Chunk *chunk = &params.chunk;
    TRY(exa_launch_support(stream, SORT_MENTIONS, ceil_div(count_tokens(p), chunk->most_tokens), &params));
    for (; chunk->first_token < count_tokens(p); chunk->first_token += chunk->tokens) {
        chunk->tokens = (int32_t)min64(chunk->most_tokens, count_tokens(p) - chunk->first_token);
        for (int i = 0; i < 2; i++) {
            chunk->has_weights = i;
            TRY(exa_launch_variant(stream, plan->of_chunks, exa_chunk_ctas(&params), &params));
        }
        int64_t warps =
            ceil_div((int64_t)chunk->tokens * p->kv_heads * p->index_count, 32) * p->key_block * count_share_slices(p);
        TRY(exa_launch_support(stream, ADD_SHARES, ceil_div(32 * warps, SUPPORT_THREADS), &params));
    }
    return EXA_OK;
}

static exa_status give_report(const Gpu *gpu, Problem *p) {
    if (!has_lists(p) && !present(&p->tile_mask.tiles) && !is_indexed(p)) return EXA_OK;
    TRY(exa_map_report(gpu, &p->report));
    p->tile_mask.bad_tile = &p->report->bad_tile, p->bad_index = &p->report->bad_index;
    return EXA_OK;
}

static exa_status launch_score_staging(Stream stream, const Score *score, const Plan *plan) {
    ScoreStaging job = {plan->staged_score, *score};
    job.score.sums = plan->table_sums;
    int64_t threads = max64(score->sum_count * DIGITS, SUPPORT_THREADS);
    return exa_launch_support(stream, STAGE_SCORE, exa_striding_ctas(stream.gpu, threads), &job);
}

static exa_status launch_pass(Stream stream, const Problem *problem, const Plan *plan) {
    const Problem *p = &plan->params.problem;
    enum { KERNELS = 7 };
    // A decoding kernel that started beside a tiled one would find L1 given to shared memory, and lose a fifth.
    const Sweep *first = &plan->sweeps[!p->backward], *second = &plan->sweeps[p->backward];
    const Sweep *sweeps[KERNELS] = {&plan->recount,       &plan->short_sequences, first, &plan->staged_sweep, second,
                                    &plan->bias_gradient, &plan->table_gradient};
    Arguments arguments[KERNELS];
    for (int i = 0; i < KERNELS; i++) TRY(prepare_sweep(stream.gpu, plan, sweeps[i], &arguments[i]));
    if (plan->of_chunks) TRY(exa_load_variant(stream.gpu, plan->of_chunks));

    if (p->score) TRY(launch_score_staging(stream, problem->score, plan));
    if (plan->only_zeroes) return EXA_OK;
    TRY(launch_preparations(stream, problem, plan));
    for (int i = 0; i < KERNELS; i++) TRY(launch_sweep(stream, sweeps[i], &arguments[i]));
    if (plan->of_chunks) TRY(launch_chunks(stream, plan));
    if (plan->staged.rows) TRY(launch_combine(stream, plan, plan->staged_sweep.partials, (Partials){0}));
    const Partials *copies = &plan->params.dq_copies;
    TRY(launch_combine(stream, plan, plan->sweeps[0].partials, copies->count ? *copies : plan->sweeps[1].partials));
    if (p->backward)
        TRY(exa_launch_support(stream, p->tangents ? RESCUE_TANGENTS : RESCUE_GRADIENTS, stream.gpu->sms,
                               &plan->params));
    return present(&p->d_sinks) ? exa_launch_support(stream, SINK_GRADIENT, p->heads, &plan->params) : EXA_OK;
}

exa_status exa_attend_on_gpu(Stream stream, const Problem *problem, void *workspace) {
    Plan plan;
    TRY(exa_plan_on_gpu(problem, stream.gpu, workspace, &plan));
    TRY(give_report(stream.gpu, &plan.params.problem));
    TRY(exa_load_support(stream.gpu));
    plan.params.problem.score = plan.staged_score;
    TRY(launch_pass(stream, problem, &plan));
    int64_t sums = problem->score ? problem->score->sum_count : 0;
    TRY(exa_launch_support(stream, FINISH_TABLES, exa_striding_ctas(stream.gpu, sums),
                           (const void *)&plan.staged_score));
    return launch_copies(stream, &plan.after);
}
