// The CUDA driver, opened on first use, and the GPUs that it has.
#ifndef EXA_CUDA_DRIVER_H
#define EXA_CUDA_DRIVER_H

#include <cuda.h>
#include <stdbool.h>

#include "cuda/gpu.h"

// Each is looked up by its exported name, which fixes its signature whatever the driver's version.
#define DRIVER_FUNCTIONS(X)                                                                                            \
    X(cuInit)                                                                                                          \
    X(cuDriverGetVersion)                                                                                              \
    X(cuGetErrorName)                                                                                                  \
    X(cuDeviceGetCount)                                                                                                \
    X(cuDeviceGet)                                                                                                     \
    X(cuDeviceGetAttribute)                                                                                            \
    X(cuDevicePrimaryCtxRetain)                                                                                        \
    X(cuCtxGetDevice)                                                                                                  \
    X(cuCtxPushCurrent_v2)                                                                                             \
    X(cuCtxPopCurrent_v2)                                                                                              \
    X(cuLibraryLoadData)                                                                                               \
    X(cuLibraryGetKernel)                                                                                              \
    X(cuKernelSetAttribute)                                                                                            \
    X(cuTensorMapEncodeTiled)                                                                                          \
    X(cuLaunchKernelEx)                                                                                                \
    X(cuThreadExchangeStreamCaptureMode)                                                                               \
    X(cuMemHostRegister_v2)                                                                                            \
    X(cuMemHostGetDevicePointer_v2)                                                                                    \
    X(cuCtxSynchronize)                                                                                                \
    X(cuMemcpyDtoHAsync_v2)                                                                                            \
    X(cuStreamSynchronize)

typedef struct {
#define DECLARE(name) __typeof__(name) *(name);
    DRIVER_FUNCTIONS(DECLARE)
#undef DECLARE
} Driver;

// Valid once exa_find_gpu has succeeded.
extern Driver exa_driver;

enum { MOST_GPUS = 64 };

// Makes one of the GPU's contexts current, unless one is. If `*pushed`, exa_leave_gpu undoes that.
exa_status exa_enter_gpu(const Gpu *gpu, bool *pushed);
void exa_leave_gpu(bool pushed);

exa_status exa_driver_status(CUresult result, const char *call);
#define DRIVER(function, ...) exa_driver_status(exa_driver.function(__VA_ARGS__), #function)

#endif
