// A libcuda.so.1 that runs nothing, and refuses what cuda.h says that the real one refuses. It cannot allocate.
#ifndef EXA_TESTS_FAKE_DRIVER_H
#define EXA_TESTS_FAKE_DRIVER_H

#include <cuda.h>
#include <stdint.h>

// Added to a host address, it gives a device address, which the host cannot read.
#define DEVICE_BIT ((uintptr_t)1 << 56)

enum { FAKE_GPUS = 2 };

struct CUctx_st {
    CUdevice device;
};

struct CUstream_st {
    CUdevice device;
};

// What a tensor map holds.
typedef struct {
    uintptr_t address;
    cuuint64_t sizes[5], strides[4];
} FakeMap;

typedef struct {
    // Set by the test.
    int version, gpus, major, minor; // the second GPU is always a Hopper
    int calls_until_failure;         // the call that counts it down to 0 fails
    CUresult refusal;                // of every image
    CUcontext current;
    void (*on_launch)(const char *kernel, const CUlaunchConfig *config, const void *argument);

    void *registered; // host memory that kernels can write; a reset of the device would clear this
    CUstreamCaptureMode capture_mode;
    int calls, loads, launches, waits, pushed;
    const char *failed; // the function that was made to fail
} FakeDriver;

#endif
