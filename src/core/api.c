// The exported functions: read the structs, check the call, and hand it to the back end of its device.
#include "core/check.h"

#include <inttypes.h>
#include <string.h>

#include "core/score.h"

enum { MOST_THREADS_ASKED = 1 << 16 }; // the CPU back end uses at most its MAX_THREADS of them

// The arguments of an attention call in this version's structs, and what the checks make of them.
typedef struct {
    exa_problem problem;
    exa_gradients gradients;
    exa_tangents tangents;
    exa_block_mask block_mask;
    exa_context context;
    exa_tensor workspace;
    Operand operands[PROBLEM_OPERANDS];
    Call call;
    Problem checked;
    Score score;
    Tangents checked_tangents;
    const Backend *backend;
    size_t workspace_bytes; // without the room to align
} Attention;

static const Backend *backend_of(int32_t device) { return device == EXA_CPU ? &exa_cpu_backend : &exa_cuda_backend; }

static exa_status read_context(const exa_context *from, bool runs, exa_context *context) {
    static const exa_context defaults = {.size = sizeof defaults};
    TRY(exa_read_struct("context", from ? from : &defaults, context, sizeof *context));
    if (runs && context->device_name)
        return exa_fail(EXA_INVALID_VALUE, "device_name is set, but only exa_explain and exa_workspace_size take it");
    if (context->threads >= 0 && context->threads <= MOST_THREADS_ASKED) return EXA_OK;
    return exa_fail(EXA_INVALID_VALUE, "threads is %" PRId64 ", but must be from 1 to %d, or 0 for every core",
                    context->threads, MOST_THREADS_ASKED);
}

static exa_status check_and_plan(const exa_problem *problem, const exa_gradients *gradients,
                                 const exa_tangents *tangents, const exa_context *context, bool runs, Attention *a) {
    TRY(exa_read_struct("problem", problem, &a->problem, sizeof a->problem));
    if (gradients) TRY(exa_read_struct("gradients", gradients, &a->gradients, sizeof a->gradients));
    if (tangents) TRY(exa_read_struct("tangents", tangents, &a->tangents, sizeof a->tangents));
    if (a->problem.block_mask) {
        TRY(exa_read_struct("block_mask", a->problem.block_mask, &a->block_mask, sizeof a->block_mask));
        a->problem.block_mask = &a->block_mask;
    }
    TRY(read_context(context, runs, &a->context));
    a->call = (Call){.runs = runs, .backward = tangents != NULL, .operands = a->operands};
    TRY(exa_check_problem(&a->call, &a->problem, gradients ? &a->gradients : NULL, &a->checked));
    if (tangents) TRY(exa_check_tangents(&a->call, &a->problem, &a->tangents, &a->checked, &a->checked_tangents));
    if (a->problem.score) {
        TRY(exa_check_score(&a->call, a->problem.score, gradients ? a->gradients.d_tables : NULL, &a->score));
        a->checked.score = &a->score;
    }
    const char *name = a->context.device_name;
    a->backend = !name ? backend_of(a->call.device) : strcmp(name, "cpu") == 0 ? &exa_cpu_backend : &exa_cuda_backend;
    if (a->backend != &exa_cpu_backend && (a->checked.k_scale.gap || a->checked.v_scale.gap))
        return exa_fail(EXA_UNSUPPORTED, "%c_gap is given, but only the CPU reads rows with gaps",
                        a->checked.k_scale.gap ? 'k' : 'v');
    a->workspace_bytes = 0;
    return a->call.writes ? a->backend->size_workspace(&a->checked, &a->context, &a->workspace_bytes) : EXA_OK;
}

static size_t with_room_to_align(size_t bytes) { return bytes ? bytes + WORKSPACE_ALIGNMENT - 1 : 0; }

// Leaves in the context the aligned part of the workspace that the back end asked for, and lists it as an output.
static exa_status take_workspace(Attention *a) {
    exa_context *context = &a->context;
    size_t bytes = a->workspace_bytes, asked = with_room_to_align(bytes);
    if (context->workspace_size < asked)
        return exa_fail(EXA_INVALID_VALUE,
                        "workspace_size is %zu, but this call needs %zu bytes, as exa_workspace_size reports",
                        context->workspace_size, asked);
    uintptr_t address = (uintptr_t)context->workspace, padding = -address % WORKSPACE_ALIGNMENT;
    if (asked && (!address || address > UINTPTR_MAX - asked))
        return exa_fail(EXA_INVALID_VALUE, "workspace is %p, but must point to %zu bytes", context->workspace, asked);
    context->workspace = bytes ? (char *)context->workspace + padding : NULL;
    context->workspace_size = bytes;
    if (!bytes) return EXA_OK;
    a->workspace = (exa_tensor){.data = context->workspace, .type = EXA_BOOL, .rank = 1, .shape = {(int64_t)bytes}};
    a->operands[a->call.count++] = (Operand){.name = "workspace",
                                             .tensor = &a->workspace,
                                             .first = address + padding,
                                             .last = address + padding + bytes - 1,
                                             .index = -1,
                                             .written = true};
    return EXA_OK;
}

static exa_status attend(const exa_problem *problem, const exa_gradients *gradients, const exa_tangents *tangents,
                         const exa_context *context) {
    Attention a;
    TRY(check_and_plan(problem, gradients, tangents, context, true, &a));
    TRY(take_workspace(&a));
    TRY(exa_check_overlaps(&a.call));
    TRY(exa_check_problem_values(a.backend, &a.context, &a.checked));
    return a.call.writes ? a.backend->attend(&a.checked, &a.context) : EXA_OK;
}

exa_status exa_forward(const exa_problem *problem, const exa_context *context) {
    return attend(problem, NULL, NULL, context);
}

exa_status exa_backward(const exa_problem *problem, const exa_gradients *gradients, const exa_context *context) {
    TRY(exa_check_struct_size("gradients", gradients, sizeof *gradients));
    return attend(problem, gradients, NULL, context);
}

exa_status exa_forward_tangent(const exa_problem *problem, const exa_tangents *tangents, const exa_context *context) {
    TRY(exa_check_struct_size("tangents", tangents, sizeof *tangents));
    return attend(problem, NULL, tangents, context);
}

exa_status exa_backward_tangent(const exa_problem *problem, const exa_gradients *gradients,
                                const exa_tangents *tangents, const exa_context *context) {
    TRY(exa_check_struct_size("gradients", gradients, sizeof *gradients));
    TRY(exa_check_struct_size("tangents", tangents, sizeof *tangents));
    return attend(problem, gradients, tangents, context);
}

exa_status exa_explain(const exa_problem *problem, const exa_gradients *gradients, const exa_context *context,
                       exa_explanation *explanation) {
    TRY(exa_check_struct_size("explanation", explanation, sizeof *explanation));
    Attention a;
    TRY(check_and_plan(problem, gradients, NULL, context, false, &a));
    size_t size = explanation->size;
    exa_explanation whole = {
        .size = size, .kernel = "none", .splits = 1, .workspace_size = with_room_to_align(a.workspace_bytes)};
    if (a.checked.score) whole.score_path = EXA_SCORE_INTERPRETED; // unless the back end knows better
    if (a.call.writes) TRY(a.backend->explain(&a.checked, &a.context, &whole));
    memset(explanation, 0, size);
    memcpy(explanation, &whole, size < sizeof whole ? size : sizeof whole);
    return EXA_OK;
}

static exa_status size_workspace(const exa_problem *problem, const exa_gradients *gradients,
                                 const exa_tangents *tangents, const exa_context *context, size_t *bytes) {
    if (!bytes) return exa_fail(EXA_INVALID_VALUE, "bytes is NULL, but must point to where the size goes");
    Attention a;
    TRY(check_and_plan(problem, gradients, tangents, context, false, &a));
    *bytes = with_room_to_align(a.workspace_bytes);
    return EXA_OK;
}

exa_status exa_workspace_size(const exa_problem *problem, const exa_gradients *gradients, const exa_context *context,
                              size_t *bytes) {
    return size_workspace(problem, gradients, NULL, context, bytes);
}

exa_status exa_tangent_workspace_size(const exa_problem *problem, const exa_gradients *gradients,
                                      const exa_tangents *tangents, const exa_context *context, size_t *bytes) {
    TRY(exa_check_struct_size("tangents", tangents, sizeof *tangents));
    return size_workspace(problem, gradients, tangents, context, bytes);
}

static exa_status merge(const exa_parts *parts, const exa_part_gradients *gradients, const exa_context *context) {
    exa_parts own_parts;
    exa_part_gradients own_gradients;
    exa_context own_context;
    TRY(exa_read_struct("parts", parts, &own_parts, sizeof own_parts));
    if (gradients) TRY(exa_read_struct("gradients", gradients, &own_gradients, sizeof own_gradients));
    TRY(read_context(context, true, &own_context));
    Operand operands[MERGE_OPERANDS];
    Call call = {.runs = true, .operands = operands};
    Merge checked;
    TRY(exa_check_merge(&call, &own_parts, gradients ? &own_gradients : NULL, &checked));
    TRY(exa_check_overlaps(&call));
    return call.writes ? backend_of(call.device)->merge(&checked, &own_context) : EXA_OK;
}

exa_status exa_merge(const exa_parts *parts, const exa_context *context) { return merge(parts, NULL, context); }

exa_status exa_merge_backward(const exa_parts *parts, const exa_part_gradients *gradients, const exa_context *context) {
    TRY(exa_check_struct_size("gradients", gradients, sizeof *gradients));
    return merge(parts, gradients, context);
}

exa_status exa_build_block_mask(const exa_tensor *mask, const exa_block_mask *blocks, const exa_context *context) {
    exa_block_mask own_blocks;
    exa_context own_context;
    TRY(exa_read_struct("blocks", blocks, &own_blocks, sizeof own_blocks));
    TRY(read_context(context, true, &own_context));
    Operand operands[MASK_JOB_OPERANDS];
    Call call = {.runs = true, .operands = operands};
    MaskJob job;
    TRY(exa_check_mask_job(&call, mask, &own_blocks, &job));
    const Backend *backend = backend_of(call.device);
    TRY(exa_check_overlaps(&call));
    TRY(exa_check_mask_job_values(backend, &own_context, &job));
    return call.writes && has_elements(mask) ? backend->build_block_mask(&job, &own_context) : EXA_OK;
}

exa_status exa_append(const exa_cache_update *update, const exa_context *context) {
    exa_cache_update own_update;
    exa_context own_context;
    TRY(exa_read_struct("update", update, &own_update, sizeof own_update));
    TRY(read_context(context, true, &own_context));
    Operand operands[APPEND_OPERANDS];
    Call call = {.runs = true, .operands = operands};
    Append job;
    TRY(exa_check_append(&call, &own_update, &job));
    const Backend *backend = backend_of(call.device);
    TRY(exa_check_overlaps(&call));
    TRY(exa_check_append_values(backend, &own_context, &job));
    return call.writes ? backend->append(&job, &own_context) : EXA_OK;
}

exa_status exa_quantize(const exa_quantization *quantization, const exa_context *context) {
    exa_quantization own_quantization;
    exa_context own_context;
    TRY(exa_read_struct("quantization", quantization, &own_quantization, sizeof own_quantization));
    TRY(read_context(context, true, &own_context));
    Operand operands[QUANTIZE_OPERANDS];
    Call call = {.runs = true, .operands = operands};
    Quantize job;
    TRY(exa_check_quantize(&call, &own_quantization, &job));
    TRY(exa_check_overlaps(&call));
    return call.writes ? backend_of(call.device)->quantize(&job, &own_context) : EXA_OK;
}

exa_status exa_check(int32_t device) {
    if (device < EXA_EVERY_DEVICE)
        return exa_fail(EXA_INVALID_VALUE, "device is %d, but must be EXA_CPU, EXA_CUDA(ordinal) or EXA_EVERY_DEVICE",
                        device);
    return device == EXA_CPU ? EXA_OK : exa_cuda_backend.check(device);
}

const char *exa_version(void) { return EXA_VERSION; }
