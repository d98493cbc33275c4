#include "cuda/launch.h"

#include <pthread.h>
#include <stdatomic.h>

#include "kernels/arguments.h"

static const struct {
    const char *name;
    int threads;
} support[SUPPORT_KERNELS] = {
    [COPY] = {"exa_copy", SUPPORT_THREADS},
    [CUT_MASK] = {"exa_cut_mask", SUPPORT_THREADS},
    [NUMBER_TILES] = {"exa_number_tiles", SCAN_THREADS},
    [MERGE_ROWS] = {"exa_merge_rows", SUPPORT_THREADS},
    [PREPARE] = {"exa_prepare", SCAN_THREADS},
    [COMBINE] = {"exa_combine", COMBINE_THREADS},
    [CLEAR_UNUSED] = {"exa_clear_unused", SUPPORT_THREADS},
    [PREPROCESS] = {"exa_preprocess", SUPPORT_THREADS},
    [PREPROCESS_WITH_REST] = {"exa_preprocess_with_rest", SUPPORT_THREADS},
    [PREPROCESS_FLOAT32] = {"exa_preprocess_float32", SUPPORT_THREADS},
    [COMBINE_SPLITS] = {"exa_combine_splits", SUPPORT_THREADS},
    [RESCUE_GRADIENTS] = {"exa_rescue_gradients", SUPPORT_THREADS},
    [SINK_GRADIENT] = {"exa_sink_gradient", SCAN_THREADS},
    [APPEND_ROWS] = {"exa_append_rows", SUPPORT_THREADS},
    [QUANTIZE_ROWS] = {"exa_quantize_rows", SUPPORT_THREADS},
};

// A library serves every context; only a kernel's limit on shared memory is set for each GPU.
typedef struct {
    CUlibrary library;
    CUkernel kernels[SUPPORT_KERNELS]; // a variant has one
    _Atomic uint64_t ready;            // a bit for each GPU
} Module;

static Module variant_modules[MOST_VARIANTS], support_modules[2]; // Hopper's, then the portable one
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

static int shared_bytes(const Variant *variant) {
    if (variant->portable) return variant->shared_bytes;
    if (variant->pass == DECODE_THIN_PASS) return 0; // its loads in flight need L1
    // Without a pipeline, a kernel takes only its four tiles and a barrier, so that several CTAs fit.
    return variant->pass >= BIAS_GRADIENT_PASS ? 4 * BIAS_TILE * variant->head_size * 2 + 16 : HOPPER_SHARED_BYTES;
}

static exa_status fill_module(Module *module, const Gpu *gpu, const Variant *variant) {
    const void *image = variant ? variant->image : gpu->portable ? exa_portable_support_image : exa_support_image;
    if (!module->library) TRY(DRIVER(cuLibraryLoadData, &module->library, image, NULL, NULL, 0, NULL, NULL, 0));
    for (int i = 0; i < (variant ? 1 : SUPPORT_KERNELS); i++)
        if (!module->kernels[i])
            TRY(DRIVER(cuLibraryGetKernel, &module->kernels[i], module->library,
                       variant ? variant->name : support[i].name));
    if (variant)
        TRY(DRIVER(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes(variant),
                   module->kernels[0], gpu->handle));
    atomic_fetch_or(&module->ready, (uint64_t)1 << gpu->ordinal);
    return EXA_OK;
}

static exa_status load(Module *module, const Gpu *gpu, const Variant *variant) {
    if (atomic_load(&module->ready) >> gpu->ordinal & 1) return EXA_OK;
    pthread_mutex_lock(&loading);
    exa_status status = fill_module(module, gpu, variant);
    pthread_mutex_unlock(&loading);
    return status;
}

exa_status exa_load_variant(const Gpu *gpu, const Variant *variant) {
    return load(&variant_modules[variant - exa_variants], gpu, variant);
}

exa_status exa_load_support(const Gpu *gpu) { return load(&support_modules[gpu->portable], gpu, NULL); }

static exa_status launch(Stream stream, CUkernel kernel, bool portable, int64_t ctas, int threads, int shared,
                         const void *argument) {
    if (ctas == 0) return EXA_OK;
    // A Hopper kernel may start while its predecessor ends; it waits for that one itself.
    CUlaunchAttribute overlap = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                 .value.programmaticStreamSerializationAllowed = 1};
    CUlaunchConfig config = {(unsigned)ctas, 1, 1, threads, 1, 1, shared, stream.handle, &overlap, portable ? 0 : 1};
    void *arguments[] = {(void *)argument};
    return DRIVER(cuLaunchKernelEx, &config, (CUfunction)kernel, arguments, NULL);
}

exa_status exa_launch_variant(Stream stream, const Variant *variant, int64_t ctas, const void *argument) {
    TRY(exa_load_variant(stream.gpu, variant));
    CUkernel kernel = variant_modules[variant - exa_variants].kernels[0];
    return launch(stream, kernel, variant->portable, ctas, variant->threads, shared_bytes(variant), argument);
}

exa_status exa_launch_support(Stream stream, SupportKernel kernel, int64_t ctas, const void *argument) {
    TRY(exa_load_support(stream.gpu));
    bool portable = stream.gpu->portable;
    return launch(stream, support_modules[portable].kernels[kernel], portable, ctas, support[kernel].threads, 0,
                  argument);
}

int64_t exa_striding_ctas(const Gpu *gpu, int64_t threads) {
    return min64(ceil_div(threads, SUPPORT_THREADS), (int64_t)64 * gpu->sms);
}
