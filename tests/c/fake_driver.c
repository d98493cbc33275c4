#include "fake_driver.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

enum { MOST_KERNELS = 512, DEFAULT_SHARED_BYTES = 48 * 1024 };

struct CUkern_st {
    const char *name;
    unsigned shared_bytes[FAKE_GPUS];
};

// NOLINTNEXTLINE(misc-use-internal-linkage): the test looks it up
FakeDriver fake_driver = {.version = CUDA_VERSION, .gpus = FAKE_GPUS, .major = 9};

static bool initialized;
static struct CUctx_st primary_contexts[FAKE_GPUS] = {{0}, {1}};
static CUcontext covered_context;
static struct CUkern_st kernels[MOST_KERNELS];
static int kernel_count;

static CUresult enter(const char *function) {
    fake_driver.calls++;
    if (--fake_driver.calls_until_failure != 0) return initialized ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
    fake_driver.failed = function;
    return CUDA_ERROR_UNKNOWN;
}

#define ENTER()                                                                                                        \
    CUresult entered = enter(__func__);                                                                                \
    if (entered != CUDA_SUCCESS) return entered

#define REQUIRE(condition)                                                                                             \
    if (!(condition)) return fprintf(stderr, "%s requires %s\n", __func__, #condition), CUDA_ERROR_INVALID_VALUE

static bool is_current(CUstream stream) {
    return fake_driver.current && (!stream || stream->device == fake_driver.current->device);
}

static int most_shared_bytes(CUdevice device) {
    int capability = device ? 90 : 10 * fake_driver.major + fake_driver.minor;
    return (capability == 90 || capability == 100 ? 227 : capability == 80 ? 163 : 99) * 1024;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): cuda.h names parameters in another style

CUresult cuDriverGetVersion(int *version) { return *version = fake_driver.version, CUDA_SUCCESS; }

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : NULL;
    if (error == CUDA_ERROR_UNSUPPORTED_PTX_VERSION) *name = "CUDA_ERROR_UNSUPPORTED_PTX_VERSION";
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned flags) {
    initialized = true;
    ENTER();
    REQUIRE(flags == 0);
    return fake_driver.gpus ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER();
    return *count = fake_driver.gpus, CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER();
    REQUIRE(ordinal >= 0 && ordinal < fake_driver.gpus);
    return *device = ordinal, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER();
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = device ? 9 : fake_driver.major; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = device ? 0 : fake_driver.minor; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = most_shared_bytes(device); break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = device ? 3 : 132; break;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = 50 << 20; break;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: *value = 2619000; break;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: *value = 5120; break;
    default: return CUDA_ERROR_NOT_SUPPORTED;
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER();
    return *context = &primary_contexts[device], CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    if (!fake_driver.current) return CUDA_ERROR_INVALID_CONTEXT;
    return *device = fake_driver.current->device, CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ENTER();
    REQUIRE(context && !fake_driver.pushed);
    covered_context = fake_driver.current, fake_driver.current = context, fake_driver.pushed++;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    *context = fake_driver.current, fake_driver.current = covered_context, fake_driver.pushed--;
    return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *jit_options, void **jit_values,
                           unsigned jit_count, CUlibraryOption *options, void **values, unsigned count) {
    ENTER();
    REQUIRE(!jit_count || (jit_options && jit_values));
    REQUIRE(!count || (options && values));
    REQUIRE((uintptr_t)image % 8 == 0 && *(const uint32_t *)image == 0xBA55ED50); // a fatbin
    if (fake_driver.refusal) return fake_driver.refusal;
    fake_driver.loads++;
    return *library = (CUlibrary)image, CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    ENTER();
    REQUIRE(library && kernel_count < MOST_KERNELS);
    *kernel = &kernels[kernel_count++];
    **kernel = (struct CUkern_st){name, {DEFAULT_SHARED_BYTES, DEFAULT_SHARED_BYTES}};
    return CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice device) {
    ENTER();
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value >= 0 &&
            value <= most_shared_bytes(device));
    kernel->shared_bytes[device] = (unsigned)value;
    return CUDA_SUCCESS;
}

// cuda.h also draws each stride as enclosing the axis before it. Drivers do not ask for that, and neither does this.
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    ENTER();
    REQUIRE(is_current(NULL) && (uintptr_t)map % 64 == 0 && address && (uintptr_t)address % 16 == 0);
    REQUIRE(type == CU_TENSOR_MAP_DATA_TYPE_UINT16 && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    REQUIRE(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && promotion <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
    REQUIRE(rank >= 1 && rank <= 5 && 2 * box[0] % 16 == 0);
    REQUIRE(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ||
            (swizzle <= CU_TENSOR_MAP_SWIZZLE_128B && 2 * box[0] <= 16U << swizzle));
    FakeMap contents = {.address = (uintptr_t)address};
    for (cuuint32_t axis = 0; axis < rank; axis++) {
        REQUIRE(sizes[axis] >= 1 && sizes[axis] <= 1ULL << 32);
        REQUIRE(box[axis] >= 1 && box[axis] <= 256 && steps[axis] >= 1 && steps[axis] <= 8);
        contents.sizes[axis] = sizes[axis];
        if (axis + 1 == rank) break;
        REQUIRE(strides[axis] % 16 == 0 && strides[axis] < 1ULL << 40);
        contents.strides[axis] = strides[axis];
    }
    memcpy(map, &contents, sizeof contents);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    ENTER();
    const struct CUkern_st *kernel = (const struct CUkern_st *)function;
    unsigned threads = config->blockDimX * config->blockDimY * config->blockDimZ;
    REQUIRE(kernel && arguments && !extra && is_current(config->hStream));
    REQUIRE(config->gridDimX >= 1 && config->gridDimX <= INT32_MAX && threads >= 1 && threads <= 1024);
    REQUIRE(config->gridDimY >= 1 && config->gridDimY <= 65535 && config->gridDimZ >= 1 && config->gridDimZ <= 65535);
    REQUIRE(config->sharedMemBytes <= kernel->shared_bytes[fake_driver.current->device]);
    REQUIRE(!config->numAttrs || fake_driver.current->device || fake_driver.major >= 9); // launches that overlap
    fake_driver.launches++;
    if (fake_driver.on_launch) fake_driver.on_launch(kernel->name, config, arguments[0]);
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode before = fake_driver.capture_mode;
    fake_driver.capture_mode = *mode, *mode = before;
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *address, size_t bytes, unsigned flags) {
    ENTER();
    REQUIRE(is_current(NULL) && !fake_driver.registered && fake_driver.capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
    REQUIRE((uintptr_t)address % 4096 == 0 && bytes % 4096 == 0 && flags & CU_MEMHOSTREGISTER_PORTABLE);
    return fake_driver.registered = address, CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *mapped, void *address, unsigned flags) {
    if (address != fake_driver.registered || flags) return CUDA_ERROR_INVALID_VALUE;
    return *mapped = (uintptr_t)address + DEVICE_BIT, CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) { return cuStreamSynchronize(NULL); }

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    ENTER();
    REQUIRE(is_current(stream) && from & DEVICE_BIT);
    memcpy(to, (const void *)(uintptr_t)(from - DEVICE_BIT), bytes); // NOLINT(performance-no-int-to-ptr)
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER();
    REQUIRE(is_current(stream));
    fake_driver.waits++;
    return CUDA_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
