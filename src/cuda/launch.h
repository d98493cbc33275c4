// Loading kernels on first use, and launching them.
#ifndef EXA_CUDA_LAUNCH_H
#define EXA_CUDA_LAUNCH_H

#include "cuda/driver.h"
#include "kernels/support/jobs.h"
#include "kernels/table.h"

typedef enum {
    COPY,
    ADD_TERMS,
    WIDEN,
    STAGE_KEYS,
    CUT_MASK,
    SIFT_BIAS,
    NUMBER_TILES,
    MERGE_ROWS,
    PREPARE,
    CLEAR_COUNTER,
    COMBINE,
    COMBINE_GRADIENTS,
    PREPROCESS,
    PREPROCESS_WITH_REST,
    PREPROCESS_FLOAT32,
    SORT_MENTIONS,
    ADD_SHARES,
    RESCUE_GRADIENTS,
    RESCUE_TANGENTS,
    SINK_GRADIENT,
    STAGE_SCORE,
    FINISH_TABLES,
    APPEND_ROWS,
    QUANTIZE_ROWS,
    SUPPORT_KERNELS,
} SupportKernel;

typedef struct {
    const Gpu *gpu;
    CUstream handle;
} Stream;

// A launch loads its kernel if need be. A call of several launches loads all first, so that a bad image writes nothing.
// The driver may still put off moving the code to the device until the first launch.
exa_status exa_load_variant(const Gpu *gpu, const Variant *variant);
exa_status exa_load_support(const Gpu *gpu);

// Each kernel takes one argument, by value. No CTAs means no launch.
exa_status exa_launch_variant(Stream stream, const Variant *variant, int64_t ctas, const void *argument);
exa_status exa_launch_support(Stream stream, SupportKernel kernel, int64_t ctas, const void *argument);
exa_status exa_launch_support_of(Stream stream, SupportKernel kernel, int64_t ctas, int32_t threads,
                                 const void *argument);

// The CTAs for a support kernel that strides over this many threads' worth of work.
int64_t exa_striding_ctas(const Gpu *gpu, int64_t threads);

#endif
