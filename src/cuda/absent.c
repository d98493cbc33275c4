// Stands in for the GPU back end in a build without nvcc, which can only plan for a GPU that is named.
#include "core/backend.h"
#include "cuda/gpu.h"
#include "explain/gpu.h"

static exa_status refuse(void) {
    return exa_fail(EXA_UNSUPPORTED,
                    "device is cuda, but this exattn was built for the CPU alone; build it where nvcc is found");
}

exa_status exa_find_gpu(int32_t device, const Gpu **gpu) {
    (void)device, (void)gpu;
    return refuse();
}

exa_status exa_read_bandwidth(const Gpu *gpu, double *bandwidth) { // NOLINT(readability-non-const-parameter)
    (void)gpu, (void)bandwidth;
    return refuse();
}

static exa_status attend(const Problem *problem, const exa_context *context) {
    (void)problem, (void)context;
    return refuse();
}

static exa_status merge(const Merge *merge, const exa_context *context) {
    (void)merge, (void)context;
    return refuse();
}

static exa_status build_block_mask(const MaskJob *job, const exa_context *context) {
    (void)job, (void)context;
    return refuse();
}

static exa_status append(const Append *job, const exa_context *context) {
    (void)job, (void)context;
    return refuse();
}

static exa_status quantize(const Quantize *job, const exa_context *context) {
    (void)job, (void)context;
    return refuse();
}

static exa_status read_back(int32_t device, const exa_context *context, const void *from, void *to, size_t bytes) {
    (void)device, (void)context, (void)from, (void)to, (void)bytes;
    return refuse();
}

static exa_status check(int32_t device) { return device == EXA_EVERY_DEVICE ? EXA_OK : refuse(); }

const Backend exa_cuda_backend = {
    exa_size_gpu_workspace, exa_explain_on_gpu, attend, merge, build_block_mask, append, quantize, read_back, check};
