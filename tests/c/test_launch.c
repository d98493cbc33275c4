// The GPU's host code, against the fake driver. The library opens the driver once, so each test runs in a child.
#include "fake_driver.h"
#include "scene.h"

#include "kernels/arguments.h"
#include "kernels/support/jobs.h"
#include "kernels/table.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static FakeDriver *driver;
static Scene scene;
static exa_context context;
static struct CUstream_st stream;
static const Recipe simple = {EXA_BFLOAT16, 2, 4, 2, 200, 300, 64, 64, CAUSAL};

static void move_to_gpu(exa_tensor *t) {
    if (t->type) t->device = EXA_CUDA(stream.device);
    if (t->data) t->data = (char *)t->data + DEVICE_BIT;
}

static void make_gpu_scene(Recipe recipe, int ordinal) {
    free_all_memory();
    make_scene(&scene, recipe);
    stream.device = ordinal;
    exa_problem *p = &scene.problem;
    exa_gradients *g = &scene.gradients;
    exa_tensor *tensors[] = {&p->q,
                             &p->k,
                             &p->v,
                             &p->out,
                             &p->lse,
                             &p->sequence_offsets,
                             &p->q_lengths,
                             &p->kv_lengths,
                             &p->cu_seqlens,
                             &p->cu_seqlens_k,
                             &p->key_start,
                             &p->key_end,
                             &p->mask,
                             &p->alibi,
                             &p->sinks,
                             &p->bias,
                             &p->device_seed,
                             &g->d_out,
                             &g->d_lse,
                             &g->dq,
                             &g->dk,
                             &g->dv,
                             &g->d_bias,
                             &g->d_sinks,
                             &scene.mask,
                             &scene.block_mask.tiles,
                             &scene.block_mask.bits};
    for (size_t n = 0; n < COUNT(tensors); n++) move_to_gpu(tensors[n]);
}

static exa_status run_pass(bool backward) {
    const exa_gradients *gradients = backward ? &scene.gradients : NULL;
    context = (exa_context){.size = sizeof context, .stream = &stream};
    exa_status status = exa_workspace_size(&scene.problem, gradients, &context, &context.workspace_size);
    if (status != EXA_OK) return status;
    context.workspace = (char *)new_sparse_memory(context.workspace_size) + DEVICE_BIT;
    return backward ? exa_backward(&scene.problem, gradients, &context) : exa_forward(&scene.problem, &context);
}

static void test_unusable_drivers(int n) {
    static const struct {
        int version, gpus, major;
        exa_status status;
        const char *words;
    } drivers[] = {
        {12030, 2, 9, EXA_DEVICE_ERROR, "too old"},
        {13000, 0, 9, EXA_DEVICE_ERROR, "CUDA_ERROR_NO_DEVICE"},
        {13000, 2, 7, EXA_UNSUPPORTED, "7.0, but must have 8.0"},
    };
    driver->version = drivers[n].version, driver->gpus = drivers[n].gpus, driver->major = drivers[n].major;
    make_gpu_scene(simple, 0);
    for (int repeat = 0; repeat < 2; repeat++) {
        EXPECT_FAILURE(run_pass(repeat), drivers[n].status, "device");
        EXPECT_THAT(strstr(exa_last_error(), drivers[n].words), "the message is \"%s\"", exa_last_error());
    }
    EXPECT(driver->launches == 0);
    make_gpu_scene(simple, 1); // always a Hopper
    if (drivers[n].status == EXA_UNSUPPORTED) EXPECT_OK(run_pass(false));
}

static void test_refused_image(int unused) {
    (void)unused;
    driver->major = 13, driver->refusal = CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    make_gpu_scene(simple, 0);
    EXPECT_FAILURE(run_pass(false), EXA_DEVICE_ERROR, "device");
    EXPECT(strstr(exa_last_error(), "CUDA_ERROR_UNSUPPORTED_PTX_VERSION") && strstr(exa_last_error(), exa_built_chips));
    EXPECT(driver->launches == 0);
}

static void test_refusals(int unused) {
    (void)unused;
    make_scene(&scene, simple);
    run_both_passes(&scene, (exa_context){.threads = 1});
    EXPECT_THAT(driver->calls == 0, "a CPU call started the driver");
    make_gpu_scene(simple, FAKE_GPUS);
    EXPECT_FAILURE(run_pass(false), EXA_INVALID_VALUE, "device is cuda:2");
    make_gpu_scene((Recipe){EXA_FLOAT16, 1, 1, 1, 8, 8, 577, 64, 0}, 0);
    EXPECT_FAILURE(run_pass(true), EXA_UNSUPPORTED, "q has head size 577");
    make_gpu_scene((Recipe){EXA_FLOAT32, 1, 1, 1, 8, 8, 64, 584, 0}, 0);
    EXPECT_FAILURE(run_pass(false), EXA_UNSUPPORTED, "v has head size 584");
    make_gpu_scene(simple, 0);
    scene.problem.k.data = (void *)4096; // NOLINT(performance-no-int-to-ptr): its map would start below address 0
    EXPECT_FAILURE(run_pass(false), EXA_UNSUPPORTED, "data is 0x1000");
    EXPECT(driver->launches == 0);
}

static void test_explaining(int unused) {
    (void)unused;
    make_gpu_scene(simple, 0);
    exa_explanation named = {.size = sizeof named}, found = named;
    EXPECT_OK(exa_explain(&scene.problem, NULL, &(exa_context){sizeof context, .device_name = "h100"}, &named));
    EXPECT_THAT(driver->calls == 0, "a named GPU started the driver");
    EXPECT_OK(exa_explain(&scene.problem, NULL, NULL, &found));
    EXPECT(strcmp(found.kernel, named.kernel) == 0 && found.memory_bytes == named.memory_bytes);
    EXPECT(fabs(found.memory_seconds / named.memory_seconds - 1) < 0.01 && driver->launches == 0);
}

// The n-th call of the driver fails. Only a failed launch may leave anything queued, and the next call is unharmed.
static void test_failing_call(int n) {
    make_gpu_scene((Recipe){EXA_BFLOAT16, 2, 2, 1, 70, 90, 250, 250, PACKED | MASK | BIAS | SINKS}, 1);
    driver->calls_until_failure = n + 1;
    exa_status status = run_pass(true);
    EXPECT(driver->pushed == 0 && !driver->current);
    if (!driver->failed) {
        EXPECT_OK(status);
        return;
    }
    EXPECT_FAILURE(status, EXA_DEVICE_ERROR, "device");
    EXPECT(strstr(exa_last_error(), driver->failed));
    EXPECT(driver->launches == 0 || strcmp(driver->failed, "cuLaunchKernelEx") == 0);
    bool starting = strcmp(driver->failed, "cuInit") == 0 || strstr(driver->failed, "cuDeviceGet");
    if (!starting) EXPECT_OK(run_pass(true));
    EXPECT_THAT(n < 99, "the call takes more steps than this test makes fail");
}

static CUcontext expected_context;

static void expect_callers_queue(const char *kernel, const CUlaunchConfig *config, const void *argument) {
    (void)argument;
    EXPECT_THAT(config->hStream == &stream && driver->current->device == stream.device, "%s went astray", kernel);
    EXPECT(!expected_context || driver->current == expected_context);
}

static void queue_every_function(void) {
    int before = driver->launches;
    EXPECT_OK(run_pass(false));
    EXPECT_OK(run_pass(true));
    EXPECT_OK(exa_build_block_mask(&scene.mask, &scene.block_mask, &context));
    exa_parts parts = {sizeof parts,     1, EXA_BSHD, &scene.gradients.d_out, &scene.gradients.d_lse, scene.problem.out,
                       scene.problem.lse};
    EXPECT_OK(exa_merge(&parts, &context));
    EXPECT(driver->launches >= before + 4);
}

static void test_streams_and_contexts(int unused) {
    (void)unused;
    static struct CUctx_st callers_context = {1};
    driver->on_launch = expect_callers_queue;
    for (int n = 0; n < 4; n++) {
        make_gpu_scene((Recipe){EXA_FLOAT16, 2, 2, 1, 200, 300, 64, 64, BLOCK_MASK | D_LSE | KV_LENGTHS}, n % 2);
        CUcontext current = driver->current = n < 2 ? NULL : &callers_context;
        expected_context = n == 3 ? current : NULL;
        int loads = driver->loads;
        queue_every_function();
        EXPECT(driver->current == current && driver->pushed == 0 && driver->waits == 0);
        EXPECT(n == 0 ? driver->loads < exa_variant_count / 2 : driver->loads == loads);
    }
}

static void test_checking_on_request(int unused) {
    (void)unused;
    for (int n = 0; n < 20; n++) {
        unsetenv("EXATTN_CHECK");
        make_gpu_scene((Recipe){EXA_FLOAT16, 3, 2, 1, 200, 300, 64, 64, EVERY_OPTION & ~(n % 2 ? PACKED : 0)}, n % 2);
        exa_tensor spoiled = n % 4 < 2 ? scene.problem.kv_lengths : scene.block_mask.tiles;
        if (!spoiled.data || scene.block_mask.keys == 0) continue;
        setenv("EXATTN_CHECK", "1", 1);
        EXPECT_OK(run_pass(false));
        spoiled.data = (char *)spoiled.data - DEVICE_BIT;
        set(&spoiled, nth_index(&spoiled, count_elements(&spoiled) - 1), 301);
        int launches = driver->launches;
        EXPECT_FAILURE(run_pass(true), EXA_INVALID_VALUE,
                       n % 4 < 2 ? "kv_lengths[2] is 301" : "block_mask.tiles holds 301");
        EXPECT(driver->launches == launches && driver->pushed == 0);
        int waits = driver->waits;
        setenv("EXATTN_CHECK", "0", 1);
        EXPECT_OK(run_pass(true));
        EXPECT(waits > 0 && driver->waits == waits);
    }
}

// Plays the kernel that audits the lengths.
static void report_a_length(const char *kernel, const CUlaunchConfig *config, const void *argument) {
    (void)config;
    if (strcmp(kernel, "exa_prepare") != 0) return;
    const Preparation *job = argument;
    EXPECT(driver->registered && driver->capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
    Report *report = (Report *)((char *)job->problem.report - DEVICE_BIT);
    *report = (Report){REPORT_WRITTEN, .fault = judge_value(BAD_KEY_LENGTH, 1, 0, 301, 0, 300)};
}

// A report fails the next call on its GPU, or the check, once. Only the check waits.
static void test_late_errors(int by_check) {
    const Recipe ragged = {EXA_BFLOAT16, 2, 4, 2, 2000, 300, 64, 64, KV_LENGTHS};
    EXPECT_OK(exa_check(EXA_EVERY_DEVICE));
    EXPECT_THAT(driver->calls == 0, "a check started the driver");
    for (int resets = 0; resets < 2; resets++, driver->registered = NULL) {
        make_gpu_scene(ragged, 1);
        driver->on_launch = report_a_length;
        EXPECT_OK(run_pass(false));
        driver->on_launch = NULL, driver->waits = 0;
        make_gpu_scene(ragged, 0);
        EXPECT_OK(run_pass(false));
        make_gpu_scene(simple, 1);
        int launches = driver->launches;
        EXPECT_FAILURE(by_check ? exa_check(EXA_EVERY_DEVICE) : run_pass(false), EXA_INVALID_VALUE,
                       "kv_lengths[1] is 301");
        EXPECT(strstr(exa_last_error(), "cuda:1") && driver->launches == launches && driver->waits == 2 * by_check);
        EXPECT_OK(run_pass(false));
        EXPECT_OK(exa_check(EXA_CUDA(1)));
    }
}

// The map shows the kernel's view, which is the caller's tensor or lies wholly in the workspace.
static void expect_map(const TensorMap *given, const View *view, const exa_tensor *tensor) {
    if (view->type == EXA_FLOAT32) return;
    EXPECT((given->boxes == 0) == (count_elements(tensor) == 0));
    if (given->boxes == 0) return;
    FakeMap map;
    memcpy(&map, &given->encoded, sizeof map);
    int64_t rows = (int64_t)map.sizes[2] - 1;
    EXPECT(map.sizes[4] >= (uint64_t)scene.recipe.batch &&
           given->boxes == ceil_div((int64_t)map.sizes[0], BOX_COLUMNS));
    EXPECT(map.address + COUNTDOWN * map.strides[0] == (uintptr_t)view->data && view->stride[COLUMN] == 1);
    const int64_t strides[] = {view->stride[ROW], view->stride[ROW], view->stride[HEAD], view->stride[BATCH]};
    for (int axis = 0; axis < 4; axis++) EXPECT(map.strides[axis] == 2 * (uint64_t)strides[axis]);
    Index last = {{scene.recipe.batch - 1, (int64_t)map.sizes[3] - 1, rows - 1, (int64_t)map.sizes[0] - 1}};
    const char *end = element(view, last.i[BATCH], last.i[HEAD], last.i[ROW], last.i[COLUMN]);
    const char *workspace = context.workspace;
    if (view->data == tensor->data) EXPECT(end == address_of(tensor, nth_index(tensor, count_elements(tensor) - 1)));
    else EXPECT(view->data >= workspace && end + 2 <= workspace + context.workspace_size);
}

// NULL for a support kernel.
static const Variant *variant_named(const char *kernel) {
    for (const Variant *variant = exa_variants; variant < exa_variants + exa_variant_count; variant++)
        if (strcmp(variant->name, kernel) == 0) return variant;
    return NULL;
}

static void expect_maps(const char *kernel, const CUlaunchConfig *config, const void *argument) {
    expect_callers_queue(kernel, config, argument);
    const Variant *variant = variant_named(kernel);
    if (!variant) return;
    EXPECT(variant->family == HOPPER_FAMILY);
    const Arguments *a = argument;
    const Params *params = takes_maps(variant) ? &a->params : argument;
    const Problem *p = &params->problem;
    Pass pass = variant->pass;
    EXPECT(variant->type == p->type && variant->head_size >= p->head_size && value_size_of(variant) >= p->value_size);
    if (pass >= DECODE_PASS && pass <= DECODE_LATENT_PASS) {
        EXPECT(params->stream_k.teams * params->stream_k.members == (int32_t)config->gridDimX);
        return; // it has no maps
    }
    if (pass == SHORT_FORWARD_PASS || pass == SHORT_BACKWARD_PASS) return;
    if (pass == FORWARD_PASS) expect_map(&a->out, &p->out, &scene.problem.out);
    if (has_unaligned_rows(&a->params)) {
        EXPECT(pass == FORWARD_PASS && variant->addressing == BY_GATHER && variant->kind == GENERAL_KIND);
        EXPECT(p->k.data == scene.problem.k.data && p->v.data == scene.problem.v.data);
        return;
    }
    expect_map(&a->q.map, &p->q, &scene.problem.q);
    expect_map(&a->k.map, &p->k, &scene.problem.k);
    expect_map(&a->v.map, &p->v, &scene.problem.v);
    if (pass != FORWARD_PASS) expect_map(&a->d_out.map, &p->d_out, &scene.gradients.d_out);
    if (pass == BACKWARD_FUSED_PASS || pass == BACKWARD_QUERIES_PASS) expect_map(&a->dq, &p->dq, &scene.gradients.dq);
    if (pass != BACKWARD_FUSED_PASS && pass != BACKWARD_KEYS_PASS) return;
    expect_map(&a->dk, &p->dk, &scene.gradients.dk);
    expect_map(&a->dv, &p->dv, &scene.gradients.dv);
}

static void test_odd_shapes_and_strides(int unused) {
    (void)unused;
    driver->on_launch = expect_maps;
    for (int n = 0; n < 1000; n++) {
        Recipe r = {.type = (int32_t)ONE_OF(EXA_FLOAT16, EXA_BFLOAT16), .options = random_options()};
        r.batch = ONE_OF(0, 1, 1, 2, 2, 3), r.kv_heads = ONE_OF(0, 1, 1, 2, 2, 3),
        r.heads = r.kv_heads * ONE_OF(0, 1, 1, 1, 2, 3);
        r.queries = ONE_OF(0, 1, 5, 17, 40, 130), r.keys = ONE_OF(0, 1, 5, 17, 40, 130);
        r.head_size = one_in(2) ? ONE_OF(64, 128, 256) : between(1, 130),
        r.value_size = one_in(4) ? between(1, 256) : r.head_size;
        describe("case %d: batch %d, heads %d/%d, %d x %d, sizes %d/%d, options %#x", n, (int)r.batch, (int)r.heads,
                 (int)r.kv_heads, (int)r.queries, (int)r.keys, (int)r.head_size, (int)r.value_size,
                 (unsigned)r.options);
        make_gpu_scene(r, n % 2);
        exa_tensor *k = &scene.problem.k;
        if (one_in(5)) k->strides[between(0, k->rank - 1)] = 0;
        if (one_in(5) && k->data)
            k->data = (char *)new_sparse_memory(1 << 24) + DEVICE_BIT + (1 << 23) + 2 * between(1, 7);
        EXPECT_OK(run_pass(false));
        EXPECT_OK(run_pass(true));
    }
    EXPECT(driver->waits == 0);
}

static unsigned most_shared_bytes;

static void expect_portable(const char *kernel, const CUlaunchConfig *config, const void *argument) {
    const Variant *variant = variant_named(kernel);
    if (!variant) return;
    const Problem *p = &((const Params *)argument)->problem;
    EXPECT_THAT(variant->family == PORTABLE_FAMILY && config->numAttrs == 0, "%s was launched, or with overlap",
                kernel);
    EXPECT(variant->type == scene.recipe.type && variant->head_size >= max32(p->head_size, p->value_size));
    if (config->sharedMemBytes > most_shared_bytes) most_shared_bytes = config->sharedMemBytes;
}

// Every call finds kernels that fit, and a chip with more room uses it.
static void test_portable_kernels(int n) {
    static const struct {
        int major, minor;
        const char *setting;
        unsigned least, most; // KB
    } chips[] = {{8, 0, "", 100, 163},      {8, 6, "", 1, 99},       {10, 0, "", 100, 227},  {12, 0, "", 1, 99},
                 {9, 0, "sm_80", 100, 163}, {9, 0, "sm_120", 1, 99}, {8, 9, "sm_100", 1, 99}};
    driver->major = chips[n].major, driver->minor = chips[n].minor, driver->on_launch = expect_portable;
    setenv("EXATTN_GPU", chips[n].setting, 1);
    for (int i = 0; i < 30; i++) {
        Recipe r = {.batch = 2, .heads = 2, .kv_heads = 1, .keys = 40};
        r.type = (int32_t)ONE_OF(EXA_FLOAT32, EXA_FLOAT16, EXA_BFLOAT16), r.queries = ONE_OF(1, 70);
        r.head_size = ONE_OF(64, 100, 256, 576), r.value_size = ONE_OF(8, 128, 300), r.options = random_options();
        make_gpu_scene(i ? r : (Recipe){EXA_FLOAT16, 1, 1, 1, 70, 70, 128, 128, 0}, 0);
        EXPECT_OK(run_pass(false));
        EXPECT_OK(run_pass(true));
    }
    EXPECT(most_shared_bytes >= chips[n].least << 10 && most_shared_bytes < chips[n].most << 10);
}

// An SM of 99 KB holds two CTAs of 48 KB, and a larger one two of the larger tiles.
static void test_two_ctas(int n) {
    bool is_small = n % 2, backward = n / 2;
    driver->major = 8, driver->minor = is_small ? 6 : 0, driver->on_launch = expect_portable;
    make_gpu_scene((Recipe){EXA_BFLOAT16, 1, 2, 2, 500, 500, backward ? 64 : 128, backward ? 64 : 128, CAUSAL}, 0);
    EXPECT_OK(run_pass(backward));
    EXPECT(most_shared_bytes > 0 && (most_shared_bytes <= 48 << 10) == is_small);
}

static void test_what_hopper_leaves_to_them(int n) {
    driver->on_launch = expect_portable;
    make_gpu_scene((Recipe){n ? EXA_FLOAT32 : EXA_BFLOAT16, 1, 2, 1, 70, 70, 64, n ? 64 : 257, BIAS}, 0);
    EXPECT_OK(run_pass(false));
    EXPECT_OK(run_pass(true));
    EXPECT(most_shared_bytes > 0);
}

static void test_unknown_chip(int unused) {
    (void)unused;
    setenv("EXATTN_GPU", "sm_75", 1);
    make_gpu_scene(simple, 0);
    EXPECT_FAILURE(run_pass(false), EXA_UNSUPPORTED, "EXATTN_GPU is \"sm_75\"");
    EXPECT(driver->launches == 0);
}

static void in_children(const char *name, void (*test)(int), int count) {
    for (int n = 0; n < count; n++) {
        describe("%s %d", name, n);
        pid_t child = fork();
        if (child == 0) test(n), _exit(0);
        int status = 0;
        EXPECT(waitpid(child, &status, 0) == child);
        EXPECT_THAT(status == 0, "the child ended with status %#x", status);
    }
}

int main(int count, char **arguments) {
    if (count > 1 && strcmp(arguments[1], "no_driver") == 0) {
        make_gpu_scene(simple, 0);
        EXPECT_FAILURE(run_pass(false), EXA_DEVICE_ERROR, "device is cuda, but no NVIDIA driver");
        return 0;
    }
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    driver = library ? dlsym(library, "fake_driver") : NULL;
    EXPECT_THAT(driver, "LD_LIBRARY_PATH must lead to the fake driver");
    in_children("unusable driver", test_unusable_drivers, 3);
    in_children("refused image", test_refused_image, 1);
    in_children("refusals", test_refusals, 1);
    in_children("explaining", test_explaining, 1);
    in_children("failing call", test_failing_call, 100);
    in_children("streams and contexts", test_streams_and_contexts, 1);
    in_children("EXATTN_CHECK", test_checking_on_request, 1);
    in_children("late errors", test_late_errors, 2);
    in_children("odd shapes and strides", test_odd_shapes_and_strides, 1);
    in_children("portable kernels", test_portable_kernels, 7);
    in_children("two CTAs", test_two_ctas, 4);
    in_children("what Hopper leaves to them", test_what_hopper_leaves_to_them, 2);
    in_children("unknown chip", test_unknown_chip, 1);
    return 0;
}
