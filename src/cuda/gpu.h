// All that a plan knows of a GPU.
#ifndef EXA_CUDA_GPU_H
#define EXA_CUDA_GPU_H

#include <stdbool.h>

#include "core/error.h"
#include "kernels/table.h"

typedef struct {
    int32_t ordinal, sms, l2_bytes;
    int32_t major, minor; // compute capability
    int handle;           // a CUdevice
    int32_t shared_bytes; // the most that a CTA may have
    int32_t family;       // of the kernels that suit it best
} Gpu;

// `device` is EXA_CUDA(ordinal). Refuses a GPU that no kernel is built for.
exa_status exa_find_gpu(int32_t device, const Gpu **gpu);
// Of its memory, in bytes a second. The driver is slow to answer the first time, so no call that runs asks.
exa_status exa_read_bandwidth(const Gpu *gpu, double *bandwidth);

#endif
