#include "attention.h"

#include <exattn.h>

#include <sched.h>
#include <stdatomic.h>

enum { Q, K, V, WORKSPACE, MASK, SOURCES };
// A block of Q8_0 is a float16 scale, and then its codes.
enum { SCALE_BYTES = 2, BLOCK_BYTES = SCALE_BYTES + 32 };
enum { WAIT, WORK, LEAVE };

// ggml runs an operation on all of its threads. The first calls exattn, and gives the others their orders.
typedef struct {
    float scale;
    int planned_threads, threads;
    void (*task)(void *argument, int32_t worker);
    void *argument;
    int32_t workers;
    atomic_int orders[GGML_MAX_N_THREADS];
} Operation;

static void require(exa_status status) {
    if (status != EXA_OK) GGML_ABORT("exattn: %s", exa_last_error());
}

// ggml lists axes from the innermost, and counts strides in bytes.
static exa_tensor view_of(const struct ggml_tensor *t, exa_type type, int64_t bytes) {
    exa_tensor view = {.data = t->data, .type = type, .rank = 4, .has_strides = 1};
    for (int axis = 0; axis < 4; axis++)
        view.shape[3 - axis] = t->ne[axis], view.strides[3 - axis] = (int64_t)t->nb[axis] / bytes;
    return view;
}

static exa_tensor floats_of(const struct ggml_tensor *t) {
    if (t->type == GGML_TYPE_F32) return view_of(t, EXA_FLOAT32, 4);
    if (t->type == GGML_TYPE_F16) return view_of(t, EXA_FLOAT16, 2);
    if (t->type == GGML_TYPE_BF16) return view_of(t, EXA_BFLOAT16, 2);
    GGML_ABORT("exattn: %s has type %s, which is not read", t->name, ggml_type_name(t->type));
}

// Q8_0 is two views of one buffer: the scales, and the codes with a gap where each scale lies.
static void describe_cache(const struct ggml_tensor *t, exa_tensor *cache, exa_tensor *scales, int64_t *gap) {
    if (t->type != GGML_TYPE_Q8_0) {
        *cache = floats_of(t);
        return;
    }
    int64_t blocks = t->ne[0] / ggml_blck_size(t->type);
    *scales = view_of(t, EXA_FLOAT16, SCALE_BYTES), scales->shape[3] = blocks;
    *cache = view_of(t, EXA_INT8, 1), cache->shape[3] = blocks * BLOCK_BYTES - SCALE_BYTES, cache->strides[3] = 1;
    if (t->data) cache->data = (char *)t->data + SCALE_BYTES;
    *gap = SCALE_BYTES;
}

static exa_problem describe(const struct ggml_tensor *out, float scale) {
    exa_problem p = {.size = sizeof p, .layout = EXA_BHSD, .has_scale = 1, .scale = scale};
    p.q = floats_of(out->src[Q]);
    describe_cache(out->src[K], &p.k, &p.k_scale, &p.k_gap);
    describe_cache(out->src[V], &p.v, &p.v_scale, &p.v_gap);
    // The result has its heads inside its tokens.
    exa_tensor by_token = p.out = floats_of(out);
    for (int axis = 1; axis <= 2; axis++)
        p.out.shape[axis] = by_token.shape[3 - axis], p.out.strides[axis] = by_token.strides[3 - axis];
    // ggml's mask is added to the scores, and may have spare rows.
    if (out->src[MASK]) p.bias = floats_of(out->src[MASK]);
    if (p.bias.shape[2] > p.q.shape[2]) p.bias.shape[2] = p.q.shape[2];
    return p;
}

static void work(const Operation *op, int thread) {
    for (int32_t worker = thread; worker < op->workers; worker += op->threads) op->task(op->argument, worker);
}

static void run_on_ggml_threads(void *pool, int32_t workers, void (*task)(void *, int32_t), void *argument) {
    Operation *op = pool;
    op->task = task, op->argument = argument, op->workers = workers;
    for (int thread = 1; thread < op->threads; thread++) op->orders[thread] = WORK;
    work(op, 0);
    for (int thread = 1; thread < op->threads; thread++)
        while (op->orders[thread] == WORK) sched_yield();
}

static void follow_orders(Operation *op, int thread) {
    for (int order = WORK; order == WORK; op->orders[thread] = WAIT) {
        while ((order = op->orders[thread]) == WAIT) sched_yield();
        if (order == WORK) work(op, thread);
    }
}

static void compute(struct ggml_tensor *out, int thread, int threads, void *data) {
    Operation *op = data;
    if (thread > 0) {
        follow_orders(op, thread);
        return;
    }
    op->threads = threads;
    exa_problem problem = describe(out, op->scale);
    exa_context context = {.size = sizeof context,
                           .workspace = out->src[WORKSPACE]->data,
                           .workspace_size = ggml_nbytes(out->src[WORKSPACE]),
                           .threads = op->planned_threads,
                           .parallel_for = run_on_ggml_threads,
                           .pool = op};
    require(exa_forward(&problem, &context));
    for (int other = 1; other < threads; other++) op->orders[other] = LEAVE;
}

struct ggml_tensor *exattn_ggml_attention(struct ggml_context *ctx, struct ggml_tensor *q, struct ggml_tensor *k,
                                          struct ggml_tensor *v, struct ggml_tensor *mask, float scale, int threads) {
    GGML_ASSERT(threads > 0);
    Operation *op = ggml_new_buffer(ctx, sizeof *op);
    *op = (Operation){.scale = scale, .planned_threads = threads};
    struct ggml_tensor *sources[SOURCES] = {[Q] = q, [K] = k, [V] = v, [MASK] = mask};
    struct ggml_tensor *out = ggml_custom_4d(ctx, GGML_TYPE_F32, v->ne[0], q->ne[2], q->ne[1], q->ne[3], sources,
                                             SOURCES, compute, GGML_N_TASKS_MAX, op);
    // The workspace is a tensor of the graph, so ggml allocates it.
    exa_problem problem = describe(out, scale);
    size_t bytes = 0;
    require(
        exa_workspace_size(&problem, NULL, &(exa_context){.size = sizeof(exa_context), .threads = threads}, &bytes));
    out->src[WORKSPACE] = ggml_new_tensor_1d(ctx, GGML_TYPE_I8, (int64_t)bytes);
    return out;
}
