#include "cuda/reports.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "cuda/driver.h"

// The library's own memory, as the driver's would go with its context. It shares no page with what others register.
enum { LARGEST_PAGE = 1 << 16 };
static char room[2 * LARGEST_PAGE];
_Static_assert(MOST_GPUS * sizeof(Report) <= LARGEST_PAGE, "a report for each GPU");

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool was_registered;

static Report *all_reports(void) { return (Report *)(room + -(uintptr_t)room % LARGEST_PAGE); }

// Asked at each call, since a reset of the device undoes the registration.
static bool is_mapped(CUdeviceptr *address) {
    return was_registered && exa_driver.cuMemHostGetDevicePointer_v2(address, all_reports(), 0) == CUDA_SUCCESS;
}

// It is no work on a stream, so it may happen while a graph is captured.
static exa_status register_reports(CUdeviceptr *address) {
    if (is_mapped(address)) return EXA_OK;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    TRY(DRIVER(cuThreadExchangeStreamCaptureMode, &mode));
    exa_status status = DRIVER(cuMemHostRegister_v2, all_reports(), LARGEST_PAGE,
                               CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    was_registered = status == EXA_OK;
    TRY(DRIVER(cuThreadExchangeStreamCaptureMode, &mode));
    TRY(status);
    return DRIVER(cuMemHostGetDevicePointer_v2, address, all_reports(), 0);
}

exa_status exa_map_report(const Gpu *gpu, Report **report) {
    CUdeviceptr address = 0;
    exa_status status = EXA_OK;
    if (!is_mapped(&address)) {
        pthread_mutex_lock(&lock);
        status = register_reports(&address);
        pthread_mutex_unlock(&lock);
    }
    *report = (Report *)(address + gpu->ordinal * sizeof(Report)); // NOLINT(performance-no-int-to-ptr)
    return status;
}

static uint32_t read_word(const uint32_t *word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }

exa_status exa_raise_report(const Gpu *gpu) {
    Report *report = all_reports() + gpu->ordinal;
    if (read_word(&report->state) != REPORT_WRITTEN && !read_word(&report->bad_tile) && !read_word(&report->bad_index))
        return EXA_OK;
    Fault fault = {0};
    pthread_mutex_lock(&lock);
    bool bad_tile = __atomic_exchange_n(&report->bad_tile, 0, __ATOMIC_RELAXED);
    bool bad_index = __atomic_exchange_n(&report->bad_index, 0, __ATOMIC_RELAXED);
    if (read_word(&report->state) == REPORT_WRITTEN) {
        fault = report->fault;
        __atomic_store_n(&report->state, REPORT_EMPTY, __ATOMIC_RELEASE);
    }
    pthread_mutex_unlock(&lock);

    char remark[80];
    snprintf(remark, sizeof remark, ". That was in an earlier call on cuda:%d, whose results are wrong", gpu->ordinal);
    if (fault.kind || !(bad_tile || bad_index)) return exa_raise(fault, remark);
    if (bad_index) return exa_fail(EXA_INVALID_VALUE, "key_indices holds an index below -1 or past the keys%s", remark);
    return exa_fail(EXA_INVALID_VALUE,
                    "block_mask.tiles holds what is not EXA_TILE_EMPTY, EXA_TILE_FULL or an index into the bits%s",
                    remark);
}
