#include "explain/gpu.h"

#include <stdio.h>
#include <string.h>

#include "cuda/plan.h"
#include "cuda/refusals.h"
#include "explain/traffic.h"
#include "schedule/stream_k.h"

#define CYCLES 1.83e9 // in a second: the clock at which NVIDIA rates the tensor cores
enum {
    OPERATIONS_PER_CYCLE = 4096, // of an SM, in 16 bits
    L2_BYTES_PER_CYCLE = 5120,
    L2_COPIES = 2, // each half of L2 keeps what its own SMs read
};

typedef struct {
    const char *name;
    Gpu gpu;
    double bandwidth;
} NamedGpu;

// The SXM cards.
static const NamedGpu named_gpus[] = {
    {"h100", {.sms = 132, .l2_bytes = 50 << 20, .shared_bytes = HOPPER_SHARED_BYTES}, 3.35e12},
    {"h200", {.sms = 132, .l2_bytes = 60 << 20, .shared_bytes = HOPPER_SHARED_BYTES}, 4.8e12},
};

// Leaves the bandwidth alone unless the GPU is named.
static exa_status find_gpu(const Problem *p, const exa_context *context, Gpu *gpu, double *bandwidth) {
    const char *name = context->device_name;
    const Gpu *found = NULL;
    if (!name) TRY(exa_find_gpu(p->device, &found));
    for (size_t i = 0; name && i < sizeof named_gpus / sizeof *named_gpus; i++)
        if (strcmp(name, named_gpus[i].name) == 0) found = &named_gpus[i].gpu, *bandwidth = named_gpus[i].bandwidth;
    if (!found) return exa_fail(EXA_INVALID_VALUE, "device_name is \"%.40s\", but must be h100, h200 or cpu", name);
    return exa_leave_spare(found, context, gpu);
}

exa_status exa_size_gpu_workspace(const Problem *problem, const exa_context *context, size_t *bytes) {
    Gpu gpu;
    double unused = 0;
    Plan plan;
    TRY(find_gpu(problem, context, &gpu, &unused));
    TRY(exa_plan_on_gpu(problem, &gpu, NULL, &plan));
    *bytes = plan.workspace_size;
    return EXA_OK;
}

static void count_copies(const Account *account, const Copies *copies) {
    for (const Copy *copy = copies->copies; copy < copies->copies + copies->count; copy++)
        exa_count_bytes(account, (double)copy->batch * copy->heads * copy->rows *
                                     (copy->from_columns * (double)type_bytes(copy->from.type) +
                                      copy->to_columns * (double)type_bytes(copy->to.type)));
}

static bool is_sliced(const Variant *variant) {
    return variant->family == PORTABLE_FAMILY && variant->head_size > LARGEST_HEAD;
}

// Over all products. The scores are computed again for each slice of a result.
static double sum_sliced_columns(const Problem *p, Pass pass) {
    int64_t keys = p->head_size, values = p->value_size, slice = SLICE_BYTES / type_bytes(p->type);
    int64_t weighted = ceil_div(values, slice) * keys + values, sloped = ceil_div(keys, slice) * (keys + values) + keys;
    if (p->type == EXA_FLOAT32 && pass == BACKWARD_KEYS_PASS) // one walk serves dK and dV
        return (double)((ceil_div(max64(keys, values), slice) + 1) * (keys + values));
    return (double)(pass == BACKWARD_KEYS_PASS ? weighted + sloped : pass == BACKWARD_QUERIES_PASS ? sloped : weighted);
}

// Of one tile against one streamed token of one head.
static double count_operations(const Problem *p, const Variant *variant, int32_t tile_rows) {
    Pass pass = variant->pass;
    if (is_sliced(variant)) return 2.0 * sum_sliced_columns(p, pass) * tile_rows;
    bool makes_dq = pass == BACKWARD_FUSED_PASS || pass == BACKWARD_QUERIES_PASS;
    bool makes_dk_and_dv = pass == BACKWARD_FUSED_PASS || pass == BACKWARD_KEYS_PASS;
    if (pass == DECODE_LATENT_PASS || pass == DECODE_LATENT_THIN_PASS)
        return 2.0 * (MLA_KEYS + WIDEST_VALUES) * tile_rows;
    if (variant->head_size > LARGEST_HEAD) // the forward pass makes S twice, and the sweep for dK and dV S and dP
        return 2.0 * (makes_dk_and_dv ? 6 : 3) * WIDEST_VALUES * tile_rows;
    int32_t columns = (1 + makes_dk_and_dv) * (variant->head_size + value_size_of(variant));
    return 2.0 * (columns + makes_dq * variant->head_size) * tile_rows;
}

static double partial_bytes(const Partials *all) { return (double)all->lines * all->columns * sizeof(float); }

static void count_sweep(Account *account, const Plan *plan, const Sweep *sweep, const Gpu *gpu) {
    const Problem *p = &plan->params.problem;
    const Variant *variant = sweep->variant;
    const TileOrder *order = &sweep->schedule.order;
    double group = plan->params.group;
    int32_t section = planes_in_section(order, p->batch * order->planes, streamed_rows(order, &account->sequence));
    int32_t workers = (int32_t)min64(sweep->grid, sweep->schedule.ctas);
    Traversal traversal = {.tiles_keys = order->tiles_keys,
                           .tile_tokens = max32(order->tile_rows / order->pack, 1),
                           .step_tokens = order->tiles_keys ? variant->tile_queries : variant->tile_keys,
                           .readers = order->tiles_keys ? 1 : group / order->pack,
                           .operations =
                               (order->tiles_keys ? group : 1) * count_operations(p, variant, order->tile_rows),
                           .load_bytes = order->tiles_keys ? group * account->query_bytes : account->key_bytes,
                           .sums_in_l2 = true,
                           .workers = workers,
                           .units = fmin((double)section / order->section_unit, workers),
                           .cache_bytes = (double)gpu->l2_bytes / L2_COPIES};
    if (variant->pass == BACKWARD_FUSED_PASS && p->max_keys > variant->tile_keys)
        traversal.sum_bytes = group * columns_of_sums(variant) * sizeof(float);
    if (order->tiles_keys && variant->head_size == WIDEST_VALUES) traversal.load_bytes *= 2; // for each half
    if (variant->pass == BACKWARD_QUERIES_PASS)
        traversal.loads_again = true, traversal.tile_bytes = group * account->query_bytes;
    exa_count_traversal(account, &traversal);
    Cut cut = exa_typical_cut(p, sweep);
    Sequence s = account->sequence;
    double partials = (double)partials_of(cut, load_of(order, &s, p->batch * order->planes));
    account->explanation->splits = max64(account->explanation->splits, cut.splits);
    exa_count_bytes(account, 2 * partials * partial_bytes(&sweep->partials)); // both ways
}

static void count_decoding(Account *account, const Plan *plan, const Gpu *gpu) {
    const Problem *p = &plan->params.problem;
    const StreamKOrder *order = &plan->params.stream_k;
    double ctas = (double)order->teams * order->members, readers = (double)ceil_div(order->group, order->tile_rows);
    exa_count_traversal(account,
                        &(Traversal){.tile_tokens = max32(order->tile_rows / order->group, 1),
                                     .step_tokens = order->tile_keys,
                                     .readers = readers,
                                     .operations = count_operations(p, plan->sweeps[1].variant, order->tile_rows),
                                     .load_bytes = account->key_bytes,
                                     .workers = ctas,
                                     .units = fmin((double)p->batch * p->kv_heads, fmax(ctas / readers, 1)),
                                     .cache_bytes = (double)gpu->l2_bytes / L2_COPIES});
    if (!order->splits) return;
    Bundles each = bundles_of(order, p->kv_heads, &account->sequence, keys_in_reach(p, &account->sequence, 0, false));
    account->explanation->splits = min64(ceil_div(order->teams, max64((int64_t)p->batch * each.bundles, 1)), each.cost);
    // About one partial for each CTA is written, and read back before it leaves L2.
    account->explanation->l2_bytes += 2 * ctas * partial_bytes(&plan->sweeps[1].partials);
}

// Each tile of a token's heads gathers its own keys. The backward pass does so twice, and stores weights and shares.
static void count_lists(Account *account, const Plan *plan, const Variant *variant) {
    const Params *params = &plan->params;
    const Problem *p = &params->problem;
    double picks = (double)count_tokens(p) * p->kv_heads * count_picks(p);
    account->explanation->l2_bytes +=
        picks * account->key_bytes * (double)ceil_div(params->group, variant->tile_queries) * (1 + p->backward);
    if (!p->backward) return;
    double share_bytes = (double)params->chunk.shares.stride[ROW] * type_bytes(params->chunk.shares.type);
    exa_count_bytes(account, 2 * picks * (share_bytes + 2.0 * params->group * type_bytes(p->type)));
}

static void count_plan(Account *account, const Plan *plan, const Variant *variant, bool decodes, const Gpu *gpu) {
    const Problem *p = account->problem;
    count_copies(account, &plan->before), count_copies(account, &plan->after);
    if (is_indexed(p)) count_lists(account, plan, variant);
    else if (decodes) count_decoding(account, plan, gpu);
    else if (!plan->params.short_rows) count_sweep(account, plan, &plan->sweeps[0], gpu);
    if (p->backward && plan->sweeps[1].variant) count_sweep(account, plan, &plan->sweeps[1], gpu);
    exa_count_bytes(account, 2 * plan->params.dq_copies.count * partial_bytes(&plan->params.dq_copies));
    // The kernel that fills the row blocks reads d_out before the sweep does.
    double rows = (double)p->batch * p->heads * account->sequence.queries;
    if (p->backward) exa_count_bytes(account, rows * p->value_size * type_bytes(p->type));
}

exa_status exa_explain_on_gpu(const Problem *problem, const exa_context *context, exa_explanation *explanation) {
    Gpu found = {0}, *gpu = &found;
    Rates rates = {.l2_bytes = CYCLES * L2_BYTES_PER_CYCLE};
    Plan plan;
    TRY(find_gpu(problem, context, gpu, &rates.memory_bytes));
    if (!context->device_name) TRY(exa_read_bandwidth(gpu, &rates.memory_bytes));
    TRY(exa_plan_on_gpu(problem, gpu, NULL, &plan));
    rates.operations = CYCLES * OPERATIONS_PER_CYCLE * gpu->sms;

    Account account = exa_open_account(problem, explanation);
    bool decodes = plan.params.stream_k.teams && account.sequence.queries <= plan.params.stream_k.most_queries;
    bool is_short = plan.params.short_rows;
    const Variant *variant = is_short ? plan.short_sequences.variant : plan.sweeps[decodes].variant;
    if (plan.of_chunks) variant = plan.of_chunks;
    if (problem->score && plan.params.function.has_form && !decodes) explanation->score_path = EXA_SCORE_FUSED;
    if (variant) {
        (void)snprintf(explanation->kernel, sizeof explanation->kernel, "%s", variant->name);
        explanation->tile_queries = variant->tile_queries, explanation->tile_keys = variant->tile_keys;
        if (variant->conversion >= FP8_SCORES) rates.operations *= 4.0 / 3; // the first product runs twice as fast
        if (variant->type == EXA_FLOAT32) rates.operations /= 6; // three products in TF32, each at half the rate
    }
    if (variant && explanation->operations > 0) count_plan(&account, &plan, variant, decodes, gpu);
    exa_close_account(&account, rates);
    return EXA_OK;
}
