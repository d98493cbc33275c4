// The GPU back end: each call finds its GPU, makes a context current and queues kernels on the caller's stream.
#include "core/backend.h"

#include <stdatomic.h>

#include "cuda/attend.h"
#include "cuda/refusals.h"
#include "cuda/reports.h"
#include "explain/gpu.h"
#include "kernels/params.h"

typedef exa_status Action(Stream stream, const void *job, const exa_context *context);

static atomic_bool has_run[MOST_GPUS];

static exa_status on_gpu(int32_t device, Action *action, const void *job, const exa_context *context) {
    Stream stream = {NULL, context->stream};
    bool pushed = false;
    TRY(exa_find_gpu(device, &stream.gpu));
    TRY(exa_raise_report(stream.gpu));
    TRY(exa_enter_gpu(stream.gpu, &pushed));
    atomic_store_explicit(&has_run[stream.gpu->ordinal], true, memory_order_relaxed);
    exa_status status = action(stream, job, context);
    exa_leave_gpu(pushed);
    return status;
}

static exa_status queue_attention(Stream stream, const void *problem, const exa_context *context) {
    Gpu rest;
    TRY(exa_leave_spare(stream.gpu, context, &rest));
    return exa_attend_on_gpu((Stream){&rest, stream.handle}, problem, context->workspace);
}

static exa_status attend(const Problem *problem, const exa_context *context) {
    return on_gpu(problem->device, queue_attention, problem, context);
}

static exa_status queue_merge(Stream stream, const void *job, const exa_context *context) {
    (void)context;
    const Merge *merge = job;
    int64_t rows = min64((int64_t)merge->batch * merge->heads * merge->rows, INT32_MAX);
    return exa_launch_support(stream, MERGE_ROWS, exa_striding_ctas(stream.gpu, 32 * rows), merge);
}

static exa_status merge(const Merge *job, const exa_context *context) {
    return on_gpu(job->device, queue_merge, job, context);
}

static exa_status queue_block_mask(Stream stream, const void *job, const exa_context *context) {
    (void)context;
    MaskCut cut = {*(const MaskJob *)job, .writes_tiles = !((const MaskJob *)job)->writes_bits};
    Report *report = NULL;
    TRY(exa_map_report(stream.gpu, &report));
    cut.job.tile_mask.bad_tile = &report->bad_tile;
    TRY(exa_launch_support(stream, CUT_MASK, mask_tile_count(&cut.job), &cut));
    return cut.writes_tiles ? exa_launch_support(stream, NUMBER_TILES, 1, job) : EXA_OK;
}

static exa_status build_block_mask(const MaskJob *job, const exa_context *context) {
    return on_gpu(job->device, queue_block_mask, job, context);
}

static exa_status queue_append(Stream stream, const void *argument, const exa_context *context) {
    (void)context;
    Append job = *(const Append *)argument;
    TRY(exa_map_report(stream.gpu, &job.report));
    int64_t rows = min64((int64_t)job.batch * job.tokens * job.heads * job.tensors, INT32_MAX);
    return exa_launch_support(stream, APPEND_ROWS, slot_auditors(&job) + exa_striding_ctas(stream.gpu, 32 * rows),
                              &job);
}

static exa_status append(const Append *job, const exa_context *context) {
    return on_gpu(job->device, queue_append, job, context);
}

static exa_status queue_quantize(Stream stream, const void *argument, const exa_context *context) {
    (void)context;
    const Quantize *job = argument;
    int64_t ctas = exa_striding_ctas(stream.gpu, 32 * min64(count_quantized_rows(job), INT32_MAX));
    if (!rows_share_scales(job))
        return exa_launch_support(stream, QUANTIZE_ROWS, ctas, &(QuantizeStep){*job, SCALE_AND_CONVERT_ROWS});
    TRY(exa_launch_support(stream, QUANTIZE_ROWS, exa_striding_ctas(stream.gpu, count_scales(job)),
                           &(QuantizeStep){*job, ZERO_SCALES}));
    TRY(exa_launch_support(stream, QUANTIZE_ROWS, ctas, &(QuantizeStep){*job, RAISE_SCALES}));
    return exa_launch_support(stream, QUANTIZE_ROWS, ctas, &(QuantizeStep){*job, CONVERT_ROWS});
}

static exa_status quantize(const Quantize *job, const exa_context *context) {
    return on_gpu(job->device, queue_quantize, job, context);
}

typedef struct {
    const void *from;
    void *to;
    size_t bytes;
} Transfer;

static exa_status await_transfer(Stream stream, const void *job, const exa_context *context) {
    (void)context;
    const Transfer *transfer = job;
    TRY(DRIVER(cuMemcpyDtoHAsync_v2, transfer->to, (CUdeviceptr)transfer->from, transfer->bytes, stream.handle));
    return DRIVER(cuStreamSynchronize, stream.handle);
}

static exa_status read_back(int32_t device, const exa_context *context, const void *from, void *to, size_t bytes) {
    return on_gpu(device, await_transfer, &(Transfer){from, to, bytes}, context);
}

// A report that is there already must not be raised before the wait, or the work in flight could leave another.
static exa_status check_gpu(int32_t device) {
    const Gpu *gpu = NULL;
    bool pushed = false;
    TRY(exa_find_gpu(device, &gpu));
    TRY(exa_enter_gpu(gpu, &pushed));
    exa_status status = exa_driver_status(exa_driver.cuCtxSynchronize(), "cuCtxSynchronize");
    exa_leave_gpu(pushed);
    return status == EXA_OK ? exa_raise_report(gpu) : status;
}

static exa_status check(int32_t device) {
    if (device != EXA_EVERY_DEVICE) return check_gpu(device);
    for (int32_t ordinal = 0; ordinal < MOST_GPUS; ordinal++)
        if (has_run[ordinal]) TRY(check_gpu(EXA_CUDA(ordinal)));
    return EXA_OK;
}

const Backend exa_cuda_backend = {
    exa_size_gpu_workspace, exa_explain_on_gpu, attend, merge, build_block_mask, append, quantize, read_back, check};
