#include "cuda/attend.h"

#include "cuda/plan.h"
#include "cuda/reports.h"
#include "cuda/splits.h"
#include "cuda/tensor_map.h"

static exa_status encode_inputs(Arguments *a, const Variant *variant) {
    const Problem *p = &a->work.problem;
    if (variant->loader != TMA_LOADER && variant->loader != FP8_LOADER) return EXA_OK;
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
    const Problem *p = &a->work.problem;
    Pass pass = variant->pass;
    a->work = plan->work;
    if (schedule) a->work.schedule = *schedule;
    if (a->work.schedule.part_bits) exa_redirect_to_parts(&a->work);
    TRY(exa_load_variant(gpu, variant));
    if (variant->portable) return EXA_OK;
    TRY(encode_inputs(a, variant));
    if (pass == FORWARD_PASS) TRY(encode_output(&a->out, &p->out, exa_query_shape(p, p->value_size)));
    if (pass == BACKWARD_FUSED_PASS || pass == BACKWARD_QUERIES_PASS)
        TRY(encode_output(&a->dq, &p->dq, exa_query_shape(p, p->head_size)));
    if (pass != BACKWARD_FUSED_PASS && pass != BACKWARD_KEYS_PASS) return EXA_OK;
    TRY(encode_output(&a->dk, &p->dk, exa_key_shape(p, p->head_size)));
    return encode_output(&a->dv, &p->dv, exa_key_shape(p, p->value_size));
}

// A portable kernel has no use for tensor maps.
static exa_status launch_variant(Queue queue, const Variant *variant, int64_t blocks, const Arguments *a) {
    return exa_launch_variant(queue, variant, blocks, variant->portable ? (const void *)&a->work : a);
}

static exa_status launch_copies(Queue queue, const Copies *copies) {
    for (const Copy *copy = copies->copies; copy < copies->copies + copies->count; copy++) {
        int64_t pieces = ceil_div(copy->to_columns, COLUMN_MULTIPLE) * copy->rows * copy->heads * copy->batch;
        TRY(exa_launch_support(queue, COPY, exa_striding_blocks(queue.gpu, pieces), copy));
    }
    return EXA_OK;
}

static exa_status launch_scheduling(Queue queue, const Problem *given, const Plan *plan) {
    Scheduling job = {plan->work.problem,      given->cu_seqlens, given->cu_seqlens_k,
                      !plan->decoding_variant, plan->sweep_count, {plan->sweeps[0].schedule, plan->sweeps[1].schedule}};
    return exa_launch_support(queue, SCHEDULE, 1, &job);
}

static exa_status launch_preparations(Queue queue, const Problem *given, const Plan *plan) {
    const Work *work = &plan->work;
    const Problem *p = &work->problem;
    TRY(launch_copies(queue, &plan->before));
    if (present(&p->mask)) TRY(exa_launch_support(queue, CUT_MASK, mask_tile_count(&plan->cut.job), &plan->cut));
    if (plan->schedules) TRY(launch_scheduling(queue, given, plan));
    if (p->packed || present(&p->q_lengths) || (p->backward && present(&p->kv_lengths))) {
        int64_t tokens = (int64_t)max32(p->queries, p->backward ? p->keys : 0) * (p->packed ? 1 : p->batch);
        TRY(exa_launch_support(queue, CLEAR_UNUSED, exa_striding_blocks(queue.gpu, tokens), p));
    }
    if (!p->backward) return EXA_OK;
    SupportKernel fill = p->type == EXA_FLOAT32  ? FILL_FLOAT32_SLOTS
                         : present(&p->out_rest) ? FILL_SLOTS_WITH_REST
                                                 : FILL_SLOTS;
    return exa_launch_support(queue, fill, (int64_t)work->slots.slots_per_head * p->heads + 1, work);
}

static exa_status launch_decoding(Queue queue, const Variant *variant, const Arguments *a) {
    const RunOrder *order = &a->work.runs.order;
    int64_t blocks = (int64_t)order->teams * order->members;
    TRY(launch_variant(queue, variant, blocks, a));
    return exa_launch_support(queue, JOIN_PIECES,
                              (order->splits ? 2 * blocks : 0) + sequence_auditors(&a->work.problem), &a->work);
}

static exa_status launch_sweep(Queue queue, const Plan *plan, const Sweep *sweep, const Arguments *a) {
    TRY(launch_variant(queue, sweep->variant, sweep->blocks, a));
    if (!sweep->schedule.part_bits) return EXA_OK;
    Work work = plan->work;
    work.schedule = sweep->schedule;
    int64_t threads = exa_count_results(&work.problem, &work.schedule.order) / PART_COLUMNS;
    return exa_launch_support(queue, JOIN_PARTS, exa_striding_blocks(queue.gpu, threads), &work);
}

static exa_status give_report(const Gpu *gpu, Problem *p) {
    if (!has_lists(p) && !present(&p->tile_mask.tiles)) return EXA_OK;
    TRY(exa_map_report(gpu, &p->report));
    p->tile_mask.bad_tile = &p->report->bad_tile;
    return EXA_OK;
}

exa_status exa_attend_on_gpu(Queue queue, const Problem *problem, void *workspace) {
    Plan plan;
    Arguments decoding, sweeps[2], recount, bias;
    TRY(exa_plan_on_gpu(problem, queue.gpu, workspace, &plan));
    TRY(give_report(queue.gpu, &plan.work.problem));
    TRY(exa_load_support(queue.gpu));
    if (plan.decoding_variant) TRY(prepare_variant(queue.gpu, &plan, plan.decoding_variant, NULL, &decoding));
    for (int i = 0; i < plan.sweep_count; i++)
        TRY(prepare_variant(queue.gpu, &plan, plan.sweeps[i].variant, &plan.sweeps[i].schedule, &sweeps[i]));
    if (plan.recount_variant) TRY(prepare_variant(queue.gpu, &plan, plan.recount_variant, NULL, &recount));
    if (plan.bias_variant) TRY(prepare_variant(queue.gpu, &plan, plan.bias_variant, NULL, &bias));

    const Problem *p = &plan.work.problem;
    TRY(launch_preparations(queue, problem, &plan));
    if (plan.recount_variant) TRY(launch_variant(queue, plan.recount_variant, plan.recount_blocks, &recount));
    if (plan.decoding_variant) TRY(launch_decoding(queue, plan.decoding_variant, &decoding));
    for (int i = 0; i < plan.sweep_count; i++) TRY(launch_sweep(queue, &plan, &plan.sweeps[i], &sweeps[i]));
    if (plan.bias_variant) TRY(launch_variant(queue, plan.bias_variant, min64(bias_tiles(p), INT32_MAX), &bias));
    if (p->backward) TRY(exa_launch_support(queue, RESCUE_GRADIENTS, queue.gpu->multiprocessors, &plan.work));
    if (present(&p->d_sinks)) TRY(exa_launch_support(queue, SINK_GRADIENT, p->heads, &plan.work));
    return launch_copies(queue, &plan.after);
}
