// Runs the operation as llama.cpp would, and compares it with float64 and with ggml's own flash attention.
#include "attention.h"

#include <ggml-alloc.h>
#include <ggml-cpu.h>

#include <glob.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH = 2, HEADS = 8, KEY_HEADS = 2, SIZE = 128, KEYS = 768, MASK_ROWS = 128, THREADS = 3, RUNS = 2 };

typedef struct {
    struct ggml_tensor *q, *k, *v, *mask; // the first three by token, as a model writes them
    float *queries, *keys, *values;       // what those stand for
    int tokens;
} Inputs;

static float *fill(struct ggml_tensor *t) {
    static uint32_t state = 1;
    const int64_t count = ggml_nelements(t);
    float *numbers = malloc((size_t)count * sizeof *numbers);
    GGML_ASSERT(numbers);
    for (int64_t i = 0; i < count; i++) // neighbouring blocks get very different scales
        numbers[i] = ((float)((state = state * 1664525 + 1013904223) >> 8) * 0x1p-23F - 1) * (float)(1 + i / 32 % 3);
    ggml_quantize_chunk(t->type, numbers, t->data, 0, count / SIZE, SIZE, NULL);
    if (t->type != GGML_TYPE_F32) ggml_get_type_traits(t->type)->to_float(t->data, numbers, count);
    return numbers;
}

// Causal, over a cache that is not full and has lost some cells.
static bool sees(const Inputs *in, int sequence, int token, int key) {
    return !in->mask || (key <= KEYS - 150 * (sequence + 1) - in->tokens + token && key % 7 != 3);
}

static void fill_mask(const Inputs *in) {
    ggml_fp16_t *to = in->mask->data;
    for (int row = 0; row < BATCH * MASK_ROWS; row++)
        for (int key = 0; key < KEYS; key++)
            *to++ = ggml_fp32_to_fp16(sees(in, row / MASK_ROWS, row % MASK_ROWS, key) ? 0 : -INFINITY);
}

static void attend_in_float64(const Inputs *in, int row, double out[SIZE]) {
    const int head = row % HEADS, token = row / HEADS % in->tokens, sequence = row / HEADS / in->tokens;
    double total = 0;
    memset(out, 0, SIZE * sizeof *out);
    for (int key = 0; key < KEYS; key++) {
        if (!sees(in, sequence, token, key)) continue;
        const int at = ((sequence * KEYS + key) * KEY_HEADS + head / (HEADS / KEY_HEADS)) * SIZE;
        double score = 0;
        for (int i = 0; i < SIZE; i++) score += (double)in->queries[row * SIZE + i] * in->keys[at + i];
        const double weight = exp(score / sqrt(SIZE));
        for (int i = 0; i < SIZE; i++) out[i] += weight * in->values[at + i];
        total += weight;
    }
    for (int i = 0; i < SIZE; i++) out[i] /= total;
}

static size_t count_threads(void) {
    glob_t found;
    GGML_ASSERT(glob("/proc/self/task/*", 0, NULL, &found) == 0);
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

// Returns a copy of the result. The graph's own tensors have no memory until its allocator has placed them.
static float *evaluate(const Inputs *in, bool with_exattn, ggml_backend_t backend) {
    struct ggml_context *ctx = ggml_init((struct ggml_init_params){.mem_size = 1 << 20, .no_alloc = true});
    struct ggml_tensor *q = ggml_permute(ctx, in->q, 0, 2, 1, 3), *k = ggml_permute(ctx, in->k, 0, 2, 1, 3);
    struct ggml_tensor *v = ggml_permute(ctx, in->v, 0, 2, 1, 3);
    const float scale = 1 / sqrtf(SIZE);
    struct ggml_tensor *out = with_exattn ? exattn_ggml_attention(ctx, q, k, v, in->mask, scale, THREADS)
                                          : ggml_flash_attn_ext(ctx, q, k, v, in->mask, scale, 0, 0);
    struct ggml_cgraph *graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, out);
    ggml_gallocr_t allocator = ggml_gallocr_new(ggml_backend_cpu_buffer_type());
    float *result = malloc(ggml_nbytes(out));
    GGML_ASSERT(result && ggml_gallocr_alloc_graph(allocator, graph));
    for (int run = 0; run < RUNS; run++) {
        memset(out->data, 0xFF, ggml_nbytes(out));
        GGML_ASSERT(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
    }
    memcpy(result, out->data, ggml_nbytes(out));
    ggml_gallocr_free(allocator), ggml_free(ctx);
    return result;
}

static bool check(ggml_backend_t backend, enum ggml_type k_type, enum ggml_type v_type, int tokens, bool masked) {
    struct ggml_context *ctx = ggml_init((struct ggml_init_params){.mem_size = 1 << 16, .no_alloc = true});
    Inputs in = {.q = ggml_new_tensor_4d(ctx, GGML_TYPE_F32, SIZE, HEADS, tokens, BATCH),
                 .k = ggml_new_tensor_4d(ctx, k_type, SIZE, KEY_HEADS, KEYS, BATCH),
                 .v = ggml_new_tensor_4d(ctx, v_type, SIZE, KEY_HEADS, KEYS, BATCH),
                 .mask = masked ? ggml_new_tensor_4d(ctx, GGML_TYPE_F16, KEYS, MASK_ROWS, 1, BATCH) : NULL,
                 .tokens = tokens};
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(ctx, backend);
    in.queries = fill(in.q), in.keys = fill(in.k), in.values = fill(in.v);
    if (masked) fill_mask(&in);
    float *theirs = evaluate(&in, false, backend);
    const size_t threads = count_threads();
    float *ours = evaluate(&in, true, backend);
    const bool started_none = count_threads() <= threads;

    double size = 0, our_error = 0, their_error = 0, difference = 0, exact[SIZE];
    for (int row = 0; row < BATCH * tokens * HEADS; row++) {
        attend_in_float64(&in, row, exact);
        for (int i = 0, at = row * SIZE; i < SIZE; i++, at++) {
            size += fabs(exact[i]), difference += fabsf(ours[at] - theirs[at]);
            our_error += fabs(ours[at] - exact[i]), their_error += fabs(theirs[at] - exact[i]);
        }
    }
    printf("%-4s %-4s %2d tokens, %-8s relative error: exattn %.1e, ggml %.1e%s\n", ggml_type_name(k_type),
           ggml_type_name(v_type), tokens, masked ? "masked," : "no mask,", our_error / size, their_error / size,
           started_none ? "" : "; threads were started");
    free(ours), free(theirs), free(in.queries), free(in.keys), free(in.values);
    ggml_backend_buffer_free(buffer), ggml_free(ctx);
    // ggml may round q to the keys' type, and sum in float16.
    return our_error < 2e-6 * size && difference < 2e-2 * size && started_none;
}

int main(void) {
    const enum ggml_type f16 = GGML_TYPE_F16, q8_0 = GGML_TYPE_Q8_0;
    ggml_backend_t backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(backend, THREADS);
    bool passed = check(backend, q8_0, f16, 1, false) && check(backend, GGML_TYPE_F32, GGML_TYPE_BF16, 1, true);
    for (int tokens = 1; tokens < MASK_ROWS; tokens *= 9)
        passed = check(backend, f16, f16, tokens, true) && check(backend, q8_0, q8_0, tokens, true) && passed;
    ggml_backend_free(backend);
    return passed ? 0 : 1;
}
