#include "cuda/attend.h"

#include "cuda/plan.h"
#include "cuda/reports.h"
#include "cuda/splits.h"
#include "cuda/tensor_map.h"

static exa_status encode_inputs(Arguments *a, const Variant *variant) {
    const Problem *p = &a->params.problem;
    if (variant->addressing != BY_TMA) return EXA_OK;
    int32_t queries = variant->tile_queries, keys = variant->tile_keys, narrow = narrow_columns(variant->head_size);
    TRY(exa_encode_input(&a->q, &p->q, exa_query_shape(p, p->head_size), queries, narrow));
    TRY(exa_encode_input(&a->k, &p->k, exa_key_shape(p, p->head_size), keys, narrow));
    TRY(exa_encode_input(&a->v, &p->v, exa_key_shape(p, p->value_size), keys, narrow));
    return p->backward ? exa_encode_input(&a->d_out, &p->d_out, exa_query_shape(p, p->value_size), queries, narrow)
                       : EXA_OK;
}

static exa_status encode_output(TensorMap *map, const View *view, Shape shape) {
    return view->type == EXA_FLOAT32 ? EXA_OK : exa_encode_map(map, view, shape, STORE_ROWS);
}

// Only a sweep has a schedule.
static exa_status prepare_variant(const Gpu *gpu, const Plan *plan, const Variant *variant, const Schedule *schedule,
                                  Arguments *a) {
    const Problem *p = &a->params.problem;
    Pass pass = variant->pass;
    a->params = plan->params;
    if (schedule) a->params.schedule = *schedule;
    if (a->params.schedule.split_bits) exa_redirect_to_partials(&a->params);
    TRY(exa_load_variant(gpu, variant));
    if (!family_of(variant)->takes_maps) return EXA_OK;
    TRY(encode_inputs(a, variant));
    if (pass == FORWARD_PASS) TRY(encode_output(&a->out, &p->out, exa_query_shape(p, p->value_size)));
    if (pass == BACKWARD_FUSED_PASS || pass == BACKWARD_QUERIES_PASS)
        TRY(encode_output(&a->dq, &p->dq, exa_query_shape(p, p->head_size)));
    if (pass != BACKWARD_FUSED_PASS && pass != BACKWARD_KEYS_PASS) return EXA_OK;
    TRY(encode_output(&a->dk, &p->dk, exa_key_shape(p, p->head_size)));
    return encode_output(&a->dv, &p->dv, exa_key_shape(p, p->value_size));
}

static exa_status launch_variant(Stream stream, const Variant *variant, int64_t ctas, const Arguments *a) {
    return exa_launch_variant(stream, variant, ctas, family_of(variant)->takes_maps ? (const void *)a : &a->params);
}

static exa_status launch_copies(Stream stream, const Copies *copies) {
    for (const Copy *copy = copies->copies; copy < copies->copies + copies->count; copy++) {
        int64_t chunks = ceil_div(copy->to_columns, COLUMN_MULTIPLE) * copy->rows * copy->heads * copy->batch;
        TRY(exa_launch_support(stream, COPY, exa_striding_ctas(stream.gpu, chunks), copy));
    }
    return EXA_OK;
}

static exa_status launch_scheduling(Stream stream, const Problem *given, const Plan *plan) {
    Scheduling job = {plan->params.problem,    given->cu_seqlens, given->cu_seqlens_k,
                      !plan->decoding_variant, plan->sweep_count, {plan->sweeps[0].schedule, plan->sweeps[1].schedule}};
    return exa_launch_support(stream, PREPARE, 1, &job);
}

static exa_status launch_preparations(Stream stream, const Problem *given, const Plan *plan) {
    const Params *params = &plan->params;
    const Problem *p = &params->problem;
    TRY(launch_copies(stream, &plan->before));
    if (present(&p->mask)) TRY(exa_launch_support(stream, CUT_MASK, mask_tile_count(&plan->cut.job), &plan->cut));
    if (plan->schedules) TRY(launch_scheduling(stream, given, plan));
    if (p->packed || present(&p->q_lengths) || (p->backward && present(&p->kv_lengths))) {
        int64_t tokens = (int64_t)max32(p->queries, p->backward ? p->keys : 0) * (p->packed ? 1 : p->batch);
        TRY(exa_launch_support(stream, CLEAR_UNUSED, exa_striding_ctas(stream.gpu, tokens), p));
    }
    if (!p->backward) return EXA_OK;
    SupportKernel fill = p->type == EXA_FLOAT32  ? PREPROCESS_FLOAT32
                         : present(&p->out_rest) ? PREPROCESS_WITH_REST
                                                 : PREPROCESS;
    return exa_launch_support(stream, fill, (int64_t)params->row_blocks.row_blocks_per_head * p->heads + 1, params);
}

static exa_status launch_decoding(Stream stream, const Variant *variant, const Arguments *a) {
    const StreamKOrder *order = &a->params.stream_k.order;
    int64_t ctas = (int64_t)order->teams * order->members;
    TRY(launch_variant(stream, variant, ctas, a));
    return exa_launch_support(stream, COMBINE, (order->splits ? 2 * ctas : 0) + sequence_auditors(&a->params.problem),
                              &a->params);
}

static exa_status launch_sweep(Stream stream, const Plan *plan, const Sweep *sweep, const Arguments *a) {
    TRY(launch_variant(stream, sweep->variant, sweep->ctas, a));
    if (!sweep->schedule.split_bits) return EXA_OK;
    Params params = plan->params;
    params.schedule = sweep->schedule;
    int64_t threads = exa_count_results(&params.problem, &params.schedule.order) / COMBINED_COLUMNS;
    return exa_launch_support(stream, COMBINE_SPLITS, exa_striding_ctas(stream.gpu, threads), &params);
}

static exa_status give_report(const Gpu *gpu, Problem *p) {
    if (!has_lists(p) && !present(&p->tile_mask.tiles)) return EXA_OK;
    TRY(exa_map_report(gpu, &p->report));
    p->tile_mask.bad_tile = &p->report->bad_tile;
    return EXA_OK;
}

exa_status exa_attend_on_gpu(Stream stream, const Problem *problem, void *workspace) {
    Plan plan;
    Arguments decoding, sweeps[2], recount, bias;
    TRY(exa_plan_on_gpu(problem, stream.gpu, workspace, &plan));
    TRY(give_report(stream.gpu, &plan.params.problem));
    TRY(exa_load_support(stream.gpu));
    if (plan.decoding_variant) TRY(prepare_variant(stream.gpu, &plan, plan.decoding_variant, NULL, &decoding));
    for (int i = 0; i < plan.sweep_count; i++)
        TRY(prepare_variant(stream.gpu, &plan, plan.sweeps[i].variant, &plan.sweeps[i].schedule, &sweeps[i]));
    if (plan.recount_variant) TRY(prepare_variant(stream.gpu, &plan, plan.recount_variant, NULL, &recount));
    if (plan.bias_variant) TRY(prepare_variant(stream.gpu, &plan, plan.bias_variant, NULL, &bias));

    const Problem *p = &plan.params.problem;
    TRY(launch_preparations(stream, problem, &plan));
    if (plan.recount_variant) TRY(launch_variant(stream, plan.recount_variant, plan.recount_ctas, &recount));
    if (plan.decoding_variant) TRY(launch_decoding(stream, plan.decoding_variant, &decoding));
    for (int i = 0; i < plan.sweep_count; i++) TRY(launch_sweep(stream, &plan, &plan.sweeps[i], &sweeps[i]));
    if (plan.bias_variant) TRY(launch_variant(stream, plan.bias_variant, min64(bias_tiles(p), INT32_MAX), &bias));
    if (p->backward) TRY(exa_launch_support(stream, RESCUE_GRADIENTS, stream.gpu->sms, &plan.params));
    if (present(&p->d_sinks)) TRY(exa_launch_support(stream, SINK_GRADIENT, p->heads, &plan.params));
    return launch_copies(stream, &plan.after);
}
