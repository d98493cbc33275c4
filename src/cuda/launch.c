#include "cuda/launch.h"

#include <pthread.h>
#include <stdatomic.h>

#include "kernels/arguments.h"

static const struct {
    const char *name;
    int threads;
} support[SUPPORT_KERNELS] = {
    [COPY] = {"exa_copy", SUPPORT_THREADS},
    [ADD_TERMS] = {"exa_add_terms", SUPPORT_THREADS},
    [WIDEN] = {"exa_widen", SUPPORT_THREADS},
    [STAGE_KEYS] = {"exa_stage_keys", SUPPORT_THREADS},
    [CUT_MASK] = {"exa_cut_mask", SUPPORT_THREADS},
    [SIFT_BIAS] = {"exa_sift_bias", SUPPORT_THREADS},
    [NUMBER_TILES] = {"exa_number_tiles", SCAN_THREADS},
    [MERGE_ROWS] = {"exa_merge_rows", SUPPORT_THREADS},
    [PREPARE] = {"exa_prepare", SCAN_THREADS},
    [CLEAR_COUNTER] = {"exa_clear_counter", 32},
    [COMBINE] = {"exa_combine", COMBINE_THREADS},
    [COMBINE_GRADIENTS] = {"exa_combine_gradients", COMBINE_THREADS},
    [PREPROCESS] = {"exa_preprocess", SUPPORT_THREADS},
    [PREPROCESS_WITH_REST] = {"exa_preprocess_with_rest", SUPPORT_THREADS},
    [PREPROCESS_FLOAT32] = {"exa_preprocess_float32", SUPPORT_THREADS},
    [SORT_MENTIONS] = {"exa_sort_mentions", SCAN_THREADS},
    [ADD_SHARES] = {"exa_add_shares", SUPPORT_THREADS},
    [RESCUE_GRADIENTS] = {"exa_rescue_gradients", SUPPORT_THREADS},
    [RESCUE_TANGENTS] = {"exa_rescue_tangents", SUPPORT_THREADS},
    [STAGE_SCORE] = {"exa_stage_score", SUPPORT_THREADS},
    [FINISH_TABLES] = {"exa_finish_tables", SUPPORT_THREADS},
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

static Module variant_modules[MOST_VARIANTS], support_modules[FAMILIES];
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

static exa_status fill_module(Module *module, const Gpu *gpu, const Variant *variant) {
    const void *image = variant ? variant->image : exa_families[gpu->family].support_image;
    if (!module->library) TRY(DRIVER(cuLibraryLoadData, &module->library, image, NULL, NULL, 0, NULL, NULL, 0));
    for (int i = 0; i < (variant ? 1 : SUPPORT_KERNELS); i++)
        if (!module->kernels[i])
            TRY(DRIVER(cuLibraryGetKernel, &module->kernels[i], module->library,
                       variant ? variant->name : support[i].name));
    if (variant)
        TRY(DRIVER(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, variant->shared_bytes,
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

exa_status exa_load_support(const Gpu *gpu) { return load(&support_modules[gpu->family], gpu, NULL); }

static exa_status launch(Stream stream, CUkernel kernel, int32_t family, int64_t ctas, int threads, int shared,
                         const void *argument) {
    if (ctas == 0) return EXA_OK;
    // A kernel that may start while its predecessor ends waits for that one itself.
    CUlaunchAttribute overlap = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                 .value.programmaticStreamSerializationAllowed = 1};
    CUlaunchConfig config = {
        (unsigned)ctas, 1, 1, threads, 1, 1, shared, stream.handle, &overlap, exa_families[family].overlaps};
    void *arguments[] = {(void *)argument};
    return DRIVER(cuLaunchKernelEx, &config, (CUfunction)kernel, arguments, NULL);
}

exa_status exa_launch_variant(Stream stream, const Variant *variant, int64_t ctas, const void *argument) {
    TRY(exa_load_variant(stream.gpu, variant));
    CUkernel kernel = variant_modules[variant - exa_variants].kernels[0];
    return launch(stream, kernel, variant->family, ctas, variant->threads, variant->shared_bytes, argument);
}

exa_status exa_launch_support_of(Stream stream, SupportKernel kernel, int64_t ctas, int32_t threads,
                                 const void *argument) {
    TRY(exa_load_support(stream.gpu));
    int32_t family = stream.gpu->family;
    return launch(stream, support_modules[family].kernels[kernel], family, ctas, threads, 0, argument);
}

exa_status exa_launch_support(Stream stream, SupportKernel kernel, int64_t ctas, const void *argument) {
    return exa_launch_support_of(stream, kernel, ctas, support[kernel].threads, argument);
}

int64_t exa_striding_ctas(const Gpu *gpu, int64_t threads) {
    return min64(ceil_div(threads, SUPPORT_THREADS), (int64_t)64 * gpu->sms);
}
