// What each kind of device offers. The arguments have been checked, and the context is never NULL.
#ifndef EXA_CORE_BACKEND_H
#define EXA_CORE_BACKEND_H

#include "core/encoding.h"

enum { WORKSPACE_ALIGNMENT = 256 };

typedef struct {
    // Each plans the problem, or refuses it, and reads no tensor. The size leaves out the room to align the workspace.
    exa_status (*size_workspace)(const Problem *problem, const exa_context *context, size_t *bytes);
    exa_status (*explain)(const Problem *problem, const exa_context *context, exa_explanation *explanation);
    // Runs either pass. The workspace is as large as was asked, and aligned to WORKSPACE_ALIGNMENT.
    exa_status (*attend)(const Problem *problem, const exa_context *context);
    exa_status (*merge)(const Merge *merge, const exa_context *context);
    exa_status (*build_block_mask)(const MaskJob *job, const exa_context *context);
    exa_status (*append)(const Append *job, const exa_context *context);
    exa_status (*quantize)(const Quantize *job, const exa_context *context);
    // Copies device memory to the host once the stream has reached this point, for EXATTN_CHECK. NULL on the CPU.
    exa_status (*read)(int32_t device, const exa_context *context, const void *from, void *to, size_t bytes);
    // Waits for the device, or for every one in use, and raises what its kernels have reported. NULL on the CPU.
    exa_status (*check)(int32_t device);
} Backend;

extern const Backend exa_cpu_backend, exa_cuda_backend;

#endif
