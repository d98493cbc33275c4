#include "cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// A driver runs the machine code of any toolkit of its major version, but unpacks our images only since CUDA 12.4.
enum { OLDEST_DRIVER = CUDA_VERSION < 13000 ? 12040 : CUDA_VERSION / 1000 * 1000 };
#define MAJOR_AND_MINOR(version) (version) / 1000, (version) % 1000 / 10

// What EXATTN_GPU may name.
static const struct {
    const char *name;
    int32_t shared_bytes;
} chips[] = {
    {"sm_80", 163 << 10}, {"sm_86", 99 << 10}, {"sm_89", 99 << 10}, {"sm_100", 227 << 10}, {"sm_120", 99 << 10}};

Driver exa_driver;

static pthread_once_t opening = PTHREAD_ONCE_INIT;
static char failure_to_open[512], wanted_chip[32];
static int32_t wanted_shared_bytes; // 0 unless that is one of `chips`
static int driver_version, gpu_count;
static Gpu gpus[MOST_GPUS];
static _Atomic(CUcontext) primary_contexts[MOST_GPUS];

// The driver may load an image at any call that needs it.
static bool refuses_image(CUresult result) {
    return result == CUDA_ERROR_NO_BINARY_FOR_GPU || result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION ||
           result == CUDA_ERROR_JIT_COMPILER_NOT_FOUND || result == CUDA_ERROR_JIT_COMPILATION_DISABLED ||
           result == CUDA_ERROR_INVALID_PTX || result == CUDA_ERROR_INVALID_IMAGE;
}

exa_status exa_driver_status(CUresult result, const char *call) {
    if (result == CUDA_SUCCESS) return EXA_OK;
    const char *name = NULL;
    exa_driver.cuGetErrorName(result, &name);
    if (!name) name = "an unknown error";
    if (refuses_image(result))
        return exa_fail(EXA_DEVICE_ERROR,
                        "device: the driver, which supports CUDA %d.%d, refused a kernel with %s. This build has "
                        "machine code for %s, and other GPUs need a driver that compiles the PTX of CUDA %d.%d. Update "
                        "the driver, or build with this GPU in EXATTN_CUDA_ARCHITECTURES",
                        MAJOR_AND_MINOR(driver_version), name, exa_built_chips, MAJOR_AND_MINOR(CUDA_VERSION));
    if (result == CUDA_ERROR_NOT_FOUND)
        return exa_fail(EXA_UNSUPPORTED, "device: the call needs a kernel that EXATTN_KERNELS left out of this build");
    return exa_fail(EXA_DEVICE_ERROR, "device: the CUDA driver's %s failed with %s (%d)", call, name, (int)result);
}

static exa_status find_functions(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return exa_fail(
            EXA_DEVICE_ERROR,
            "device is cuda, but no NVIDIA driver could be opened (%s); one for CUDA %d.%d or later is needed",
            dlerror(), MAJOR_AND_MINOR(OLDEST_DRIVER));
    const char *missing = NULL;
#define FIND(name)                                                                                                     \
    *(void **)&exa_driver.name = dlsym(library, #name);                                                                \
    if (!exa_driver.name) missing = #name;
    DRIVER_FUNCTIONS(FIND)
#undef FIND
    if (exa_driver.cuDriverGetVersion) exa_driver.cuDriverGetVersion(&driver_version);
    if (driver_version < OLDEST_DRIVER)
        return exa_fail(
            EXA_DEVICE_ERROR,
            "device is cuda, but the NVIDIA driver is too old: it supports CUDA %d.%d, and this build needs "
            "%d.%d or later%s",
            MAJOR_AND_MINOR(driver_version), MAJOR_AND_MINOR(OLDEST_DRIVER),
            CUDA_VERSION < 13000 ? "" : ". A build with nvcc 12.9 needs only 12.4");
    if (missing) return exa_fail(EXA_DEVICE_ERROR, "device is cuda, but the NVIDIA driver lacks %s", missing);
    return EXA_OK;
}

static exa_status describe_gpus(void) {
    TRY(DRIVER(cuInit, 0));
    TRY(DRIVER(cuDeviceGetCount, &gpu_count));
    if (gpu_count > MOST_GPUS) gpu_count = MOST_GPUS;
    for (int i = 0; i < gpu_count; i++) {
        Gpu *gpu = &gpus[i];
        gpu->ordinal = i;
        TRY(DRIVER(cuDeviceGet, &gpu->handle, i));
        TRY(DRIVER(cuDeviceGetAttribute, &gpu->major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu->handle));
        TRY(DRIVER(cuDeviceGetAttribute, &gpu->minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu->handle));
        TRY(DRIVER(cuDeviceGetAttribute, &gpu->sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, gpu->handle));
        TRY(DRIVER(cuDeviceGetAttribute, &gpu->l2_bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, gpu->handle));
        TRY(DRIVER(cuDeviceGetAttribute, &gpu->shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                   gpu->handle));
        bool is_hopper = gpu->major == 9 && gpu->minor == 0 && !wanted_shared_bytes;
        gpu->family = is_hopper && exa_families[HOPPER_FAMILY].support_image ? HOPPER_FAMILY : PORTABLE_FAMILY;
        if (wanted_shared_bytes && wanted_shared_bytes < gpu->shared_bytes) gpu->shared_bytes = wanted_shared_bytes;
    }
    return EXA_OK;
}

static void read_wanted_chip(void) {
    const char *text = getenv("EXATTN_GPU");
    snprintf(wanted_chip, sizeof wanted_chip, "%s", text ? text : "");
    for (size_t i = 0; i < sizeof chips / sizeof *chips; i++)
        if (strcmp(wanted_chip, chips[i].name) == 0) wanted_shared_bytes = chips[i].shared_bytes;
}

static void open_driver(void) {
    read_wanted_chip();
    if (find_functions() != EXA_OK || describe_gpus() != EXA_OK)
        snprintf(failure_to_open, sizeof failure_to_open, "%s", exa_last_error());
}

exa_status exa_find_gpu(int32_t device, const Gpu **gpu) {
    pthread_once(&opening, open_driver);
    if (failure_to_open[0]) return exa_fail(EXA_DEVICE_ERROR, "%s", failure_to_open);
    int32_t ordinal = device - EXA_CUDA(0);
    if (ordinal >= gpu_count)
        return exa_fail(EXA_INVALID_VALUE, "device is cuda:%d, but the driver has %d GPUs", ordinal, gpu_count);
    *gpu = &gpus[ordinal];
    if ((*gpu)->major < 8)
        return exa_fail(EXA_UNSUPPORTED,
                        "device cuda:%d has compute capability %d.%d, but must have 8.0 (Ampere) or later", ordinal,
                        (*gpu)->major, (*gpu)->minor);
    if (*wanted_chip && !wanted_shared_bytes)
        return exa_fail(EXA_UNSUPPORTED,
                        "EXATTN_GPU is \"%s\", but must be one of: sm_80, sm_86, sm_89, sm_100, sm_120", wanted_chip);
    return EXA_OK;
}

exa_status exa_read_bandwidth(const Gpu *gpu, double *bandwidth) {
    static _Atomic int64_t known[MOST_GPUS];
    if (!known[gpu->ordinal]) {
        int kilohertz = 0, bits = 0;
        TRY(DRIVER(cuDeviceGetAttribute, &kilohertz, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, gpu->handle));
        TRY(DRIVER(cuDeviceGetAttribute, &bits, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, gpu->handle));
        known[gpu->ordinal] = (int64_t)kilohertz * 1000 * 2 * bits / 8; // two transfers in a cycle
    }
    *bandwidth = (double)known[gpu->ordinal];
    return EXA_OK;
}

exa_status exa_enter_gpu(const Gpu *gpu, bool *pushed) {
    CUdevice current = 0;
    *pushed = false;
    if (exa_driver.cuCtxGetDevice(&current) == CUDA_SUCCESS && current == gpu->handle) return EXA_OK;
    CUcontext primary = atomic_load(&primary_contexts[gpu->ordinal]);
    if (!primary) { // never released, so two threads that both retain it do no harm
        TRY(DRIVER(cuDevicePrimaryCtxRetain, &primary, gpu->handle));
        atomic_store(&primary_contexts[gpu->ordinal], primary);
    }
    TRY(DRIVER(cuCtxPushCurrent_v2, primary));
    *pushed = true;
    return EXA_OK;
}

void exa_leave_gpu(bool pushed) {
    CUcontext popped = NULL;
    if (pushed) exa_driver.cuCtxPopCurrent_v2(&popped);
}
