// Each bad argument gets its status and a message that starts with its name, and no output is touched.
#include "scene.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static Scene valid;
static exa_context valid_context;

// The arguments of the next call, and which of the passes must refuse them.
static exa_problem p;
static exa_gradients g;
static exa_context context;
enum { FORWARD = 1, BACKWARD = 2, BOTH = 3 };

static void reset(void) { p = valid.problem, g = valid.gradients, context = valid_context; }

static void start_from(uint32_t options) {
    free_all_memory();
    do make_scene(&valid, (Recipe){EXA_BFLOAT16, 3, 4, 2, 20, 30, 16, 8, options});
    while (!key_rows(&valid, 0).count); // or a packed mask might have no elements to spoil
    exa_context forward = with_workspace((exa_context){0}, &valid.problem, NULL);
    valid_context = with_workspace((exa_context){0}, &valid.problem, &valid.gradients);
    if (forward.workspace_size > valid_context.workspace_size) valid_context = forward;
    reset();
    EXPECT_OK(exa_forward(&p, &context));
    EXPECT_OK(exa_backward(&p, &g, &context));
    poison_outputs(&valid);
}

static void expect_refusal(int line, int passes, exa_status status, const char *start) {
    if (passes & FORWARD) expect_status(__FILE__, line, exa_forward(&p, &context), status, start);
    if (passes & BACKWARD) expect_status(__FILE__, line, exa_backward(&p, &g, &context), status, start);
    if (!outputs_are_poisoned(&valid)) fail(__FILE__, line, "an output was touched");
    reset();
}

#define BAD_VALUE(passes, start, ...) (__VA_ARGS__, expect_refusal(__LINE__, passes, EXA_INVALID_VALUE, start))
#define BAD_TYPE(passes, start, ...) (__VA_ARGS__, expect_refusal(__LINE__, passes, EXA_INVALID_TYPE, start))
#define ABSENT ((exa_tensor){0})

static void spoil_tensor(const char *name, exa_tensor *t, int passes) {
    describe("spoiling %s", name);
    BAD_TYPE(passes, name, t->type = EXA_FLOAT8_E8M0 + 1);
    BAD_TYPE(passes, name, t->type = -1);
    BAD_TYPE(passes, name, t->type = 0);
    BAD_TYPE(passes, name, t->type = t->type <= EXA_BFLOAT16 ? EXA_INT32 : EXA_FLOAT32);
    BAD_VALUE(passes, name, t->rank = EXA_MAX_RANK + 1);
    BAD_VALUE(passes, name, t->rank = -1);
    BAD_VALUE(passes, name, t->device = -1);
    BAD_VALUE(passes, name, t->data = NULL);
    if (t->type != EXA_BOOL) BAD_VALUE(passes, name, t->data = (char *)t->data + 1);
    if (t != &p.q) BAD_VALUE(passes, name, t->device = EXA_CUDA(0));
    for (int32_t axis = 0; axis < t->rank; axis++) {
        BAD_VALUE(passes, name, t->shape[axis] = -1);
        BAD_VALUE(passes, name, t->shape[axis] = INT64_MAX);
        BAD_VALUE(passes, name, t->shape[axis] += (int64_t)1 << 32);
        if (t->shape[axis] == 1) continue;
        BAD_VALUE(passes, name, t->strides[axis] = INT64_MAX);
        BAD_VALUE(passes, name, t->strides[axis] = INT64_MIN);
        BAD_VALUE(passes, name, t->strides[axis] = -((int64_t)1 << 48)); // reaches below address 0
    }
    // These are the first to state their last size, so it is another tensor that would disagree.
    if (t->rank && t != &p.q && t != &p.v && t != &p.cu_seqlens &&
        !(p.cu_seqlens.type && (t == &p.mask || t == &p.bias)))
        BAD_VALUE(passes, name, t->shape[t->rank - 1] += 7);
}

#define SPOIL(owner, field, passes) ((owner).field.type ? spoil_tensor(#field, &(owner).field, passes) : (void)0)

static void test_every_tensor(void) {
    for (int round = 0; round < 12; round++) {
        start_from(EVERY_OPTION & ~(BLOCK_MASK | (round & 1 ? PACKED : 0) | (round & 2 ? HEADS_FIRST : 0)));
        SPOIL(p, q, BOTH), SPOIL(p, k, BOTH), SPOIL(p, v, BOTH), SPOIL(p, out, BOTH), SPOIL(p, lse, BOTH);
        SPOIL(p, sequence_offsets, BOTH), SPOIL(p, q_lengths, BOTH), SPOIL(p, kv_lengths, BOTH);
        SPOIL(p, cu_seqlens, BOTH), SPOIL(p, cu_seqlens_k, BOTH), SPOIL(p, key_start, BOTH), SPOIL(p, key_end, BOTH);
        SPOIL(p, mask, BOTH), SPOIL(p, alibi, BOTH), SPOIL(p, sinks, BOTH), SPOIL(p, bias, BOTH);
        SPOIL(p, device_seed, BOTH), SPOIL(g, d_out, BACKWARD), SPOIL(g, d_lse, BACKWARD), SPOIL(g, dq, BACKWARD);
        SPOIL(g, dk, BACKWARD), SPOIL(g, dv, BACKWARD), SPOIL(g, d_bias, BACKWARD), SPOIL(g, d_sinks, BACKWARD);
    }
}

static void test_shapes_and_types(void) {
    describe("shapes and types");
    start_from(0);
    BAD_VALUE(BOTH, "q is missing", p.q = ABSENT);
    BAD_VALUE(BOTH, "out is missing", p.out = ABSENT);
    BAD_VALUE(BACKWARD, "lse is missing", p.lse = ABSENT);
    BAD_VALUE(BACKWARD, "dk is missing", g.dk = ABSENT);
    BAD_VALUE(BOTH, "q has rank 3", p.q.rank = 3);
    BAD_VALUE(BOTH, "k has shape (2, 30, 2, 16)", p.k.shape[0] = 2);
    BAD_VALUE(BOTH, "v has shape (3, 29, 2, 8)", p.v.shape[1] = 29);
    BAD_VALUE(BOTH, "v has shape (3, 30, 1, 8)", p.v.shape[2] = 1);
    BAD_VALUE(BOTH, "k has 3 heads", p.k.shape[2] = p.v.shape[2] = 3);
    BAD_VALUE(BOTH, "k has 8 heads", p.k.shape[2] = p.v.shape[2] = 8);
    BAD_VALUE(BOTH, "k has 0 heads", p.k.shape[2] = p.v.shape[2] = 0);
    BAD_VALUE(BOTH, "q has shape", p.q.shape[3] = p.k.shape[3] = 0);
    BAD_VALUE(BOTH, "q has shape", p.q.shape[3] = p.k.shape[3] = 16385);
    BAD_VALUE(BOTH, "q has shape", p.q.shape[1] = EXA_MAX_LENGTH);
    BAD_VALUE(BOTH, "k has shape", p.k.shape[1] = p.v.shape[1] = EXA_MAX_LENGTH);
    BAD_VALUE(BOTH, "q has shape", p.q.shape[0] = p.q.shape[1] = p.q.shape[2] = 1 << 29);
    exa_tensor many = {.data = p.q.data, .type = EXA_BFLOAT16, .rank = 4, .shape = {1 << 16, 0, 1 << 15, 8}};
    BAD_VALUE(BOTH, "q has a batch of 65536 and 32768 heads", p.q = p.k = p.v = p.out = many, p.lse.shape[0] = 1 << 16,
              p.lse.shape[1] = 1 << 15, p.lse.shape[2] = 0);
    BAD_VALUE(BOTH, "layout is 2", p.layout = 2);
    BAD_TYPE(BOTH, "k has type float16, but must be bfloat16", p.k.type = EXA_FLOAT16);
    BAD_TYPE(BOTH, "out has type float16, but must be float32 or bfloat16", p.out.type = EXA_FLOAT16);
    BAD_TYPE(BOTH, "lse has type bfloat16", p.lse.type = EXA_BFLOAT16);
    BAD_VALUE(BOTH, "mask has shape (2, 20, 30)", p.mask = TENSOR(EXA_BOOL, DENSE, 2, 20, 30));
    BAD_VALUE(BOTH, "bias has shape (30, 20)", p.bias = TENSOR(EXA_FLOAT32, DENSE, 30, 20));
    BAD_VALUE(BOTH, "key_end has shape (3)", p.key_end = TENSOR(EXA_INT32, DENSE, 3));
    BAD_VALUE(BOTH, "kv_lengths has shape (1)", p.kv_lengths = TENSOR(EXA_INT32, DENSE, 1));
    BAD_VALUE(BOTH, "q has rank 4", p.cu_seqlens = TENSOR(EXA_INT32, DENSE, 4));
}

static void test_numbers(void) {
    describe("numbers");
    start_from(0);
    static const double not_finite[] = {NAN, INFINITY, -INFINITY, 1e39};
    for (size_t n = 0; n < COUNT(not_finite); n++) {
        BAD_VALUE(BOTH, "scale", p.scale = not_finite[n]);
        BAD_VALUE(BOTH, "softcap", p.softcap = not_finite[n]);
        BAD_VALUE(BOTH, "dropout", p.dropout = not_finite[n]);
    }
    BAD_VALUE(BOTH, "softcap is -1", p.softcap = -1);
    BAD_VALUE(BOTH, "softcap is 1e-60", p.softcap = 1e-60);
    BAD_VALUE(BOTH, "dropout is 1", p.dropout = 1);
    BAD_VALUE(BOTH, "dropout is -0.1", p.dropout = -0.1);
    BAD_VALUE(BOTH, "window is (-2, 0)", p.window[0] = -2);
    BAD_VALUE(BOTH, "window is (-1, -3)", p.causal = 1, p.window[0] = -1, p.window[1] = -3);
    BAD_VALUE(BOTH, "offset", p.offset = EXA_MAX_LENGTH);
    BAD_VALUE(BOTH, "offset", p.offset = INT64_MIN);
    BAD_VALUE(BOTH, "threads is -1", context.threads = -1);
    BAD_VALUE(BOTH, "threads", context.threads = (int64_t)1 << 32);
}

static void test_combinations(void) {
    describe("options that do not go together");
    start_from(Q_LENGTHS | KV_LENGTHS | SINKS | BIAS);
    exa_tensor flags = TENSOR(EXA_BOOL, DENSE, 30), numbers = TENSOR(EXA_FLOAT32, DENSE, 30);
    BAD_TYPE(BOTH, "bias has type bool", p.bias = flags);
    EXPECT(strstr(exa_last_error(), "as mask"));
    BAD_TYPE(BOTH, "mask has type float32", p.mask = numbers);
    EXPECT(strstr(exa_last_error(), "as bias"));
    BAD_VALUE(BOTH, "q_lengths alone", p.kv_lengths = ABSENT, p.causal = 1);
    BAD_VALUE(BOTH, "q_lengths alone", p.kv_lengths = ABSENT, p.window[0] = 4, p.window[1] = -1);
    BAD_VALUE(BOTH, "q_lengths alone", p.kv_lengths = ABSENT, p.alibi = p.sinks);
    BAD_VALUE(BOTH, "offset is 0", p.has_offset = 1, p.sequence_offsets = p.q_lengths);
    BAD_VALUE(BOTH, "cu_seqlens_k", p.cu_seqlens_k = p.q_lengths);
    BAD_VALUE(BACKWARD, "d_bias is given without bias", p.bias = ABSENT);
    BAD_VALUE(BACKWARD, "d_sinks is given without sinks", p.sinks = ABSENT);
    BAD_VALUE(BACKWARD, "d_bias has shape (20, 30)", p.bias = numbers, g.d_bias = TENSOR(EXA_FLOAT32, DENSE, 20, 30));
}

static exa_tensor list_of(int32_t count, const int64_t *values) {
    exa_tensor list = TENSOR(EXA_INT64, ODD_STRIDES, count);
    for (int32_t n = 0; n < count; n++) memcpy(address_of(&list, AT(0, 0, 0, n)), &values[n], sizeof *values);
    return list;
}

#define LIST(...) list_of((int32_t)COUNT(((const int64_t[]){__VA_ARGS__})), (const int64_t[]){__VA_ARGS__})

static void test_offsets_and_lengths(void) {
    describe("offsets and lengths");
    const int64_t wraps = (int64_t)1 << 32;
    start_from(Q_LENGTHS | KV_LENGTHS | SEQUENCE_OFFSETS);
    BAD_VALUE(BOTH, "q_lengths[1] is 21", p.q_lengths = LIST(20, 21, 0));
    BAD_VALUE(BOTH, "kv_lengths[2] is -1", p.kv_lengths = LIST(30, 0, -1));
    BAD_VALUE(BOTH, "kv_lengths[0]", p.kv_lengths = LIST(wraps + 1, 1, 1));
    BAD_VALUE(BOTH, "sequence_offsets[1]", p.sequence_offsets = LIST(0, INT64_MIN, 0));
    BAD_VALUE(BOTH, "sequence_offsets[2]", p.sequence_offsets = LIST(0, 0, EXA_MAX_LENGTH));

    start_from(PACKED | Q_LENGTHS | KV_LENGTHS);
    BAD_VALUE(BOTH, "cu_seqlens[2] is 4", p.cu_seqlens = LIST(0, 6, 4, 20));
    BAD_VALUE(BOTH, "cu_seqlens[3] is 21", p.cu_seqlens = LIST(0, 6, 6, 21));
    BAD_VALUE(BOTH, "cu_seqlens[0] is -1", p.cu_seqlens = LIST(-1, 6, 6, 20));
    BAD_VALUE(BOTH, "cu_seqlens[3]", p.cu_seqlens = LIST(0, 6, 6, wraps + 20));
    BAD_VALUE(BOTH, "cu_seqlens_k[3] is 31", p.cu_seqlens_k = LIST(0, 6, 6, 31));
    BAD_VALUE(BOTH, "cu_seqlens has shape (0)", p.cu_seqlens.shape[0] = 0);
    BAD_VALUE(BOTH, "q_lengths[1] is 3", p.cu_seqlens = LIST(0, 6, 8, 20), p.q_lengths = LIST(6, 3, 0));
    // Without offsets of their own, the keys must hold the queries' too.
    BAD_VALUE(FORWARD, "cu_seqlens[3] is 20", p.cu_seqlens = LIST(0, 6, 8, 20), p.cu_seqlens_k = ABSENT,
              p.k.shape[0] = p.v.shape[0] = 19);

    start_from(PACKED);
    p.cu_seqlens_k = LIST(0, 5, 20, 30), p.bias = TENSOR(EXA_FLOAT32, DENSE, 20, 14);
    BAD_VALUE(BACKWARD, "cu_seqlens_k gives sequence 1 15 keys", context = with_workspace(context, &p, &g));

    describe("planning reads no tensor");
    size_t bytes = 0;
    p.cu_seqlens = LIST(9, 6, 4, 99), p.q.data = p.cu_seqlens_k.data = NULL;
    EXPECT_OK(exa_workspace_size(&p, &g, NULL, &bytes));
}

static void test_pages_and_scales(void) {
    describe("pages and scales");
    start_from(0);
    exa_problem paged = valid.problem;
    paged.k = TENSOR(EXA_FLOAT8_E4M3, DENSE, 7, 12, 2, 16), paged.v = TENSOR(EXA_INT8, DENSE, 7, 12, 2, 8);
    paged.page_table = TENSOR(EXA_INT64, DENSE, 3, 4), paged.kv_lengths = LIST(48, 0, 13);
    paged.k_scale = TENSOR(EXA_FLOAT32, DENSE, 7, 3, 2, 1), paged.v_scale = TENSOR(EXA_FLOAT32, DENSE, 2, 1);
    for (int64_t n = 0; n < 6; n++) set(&paged.page_table, AT(0, 0, n / 4 * 2, n % 4), (double)n);
    valid.problem = paged, valid_context = with_workspace((exa_context){0}, &paged, NULL);
    reset();
    SPOIL(p, k_scale, FORWARD), SPOIL(p, v_scale, FORWARD);
    BAD_VALUE(FORWARD, "page_table is given without kv_lengths", p.kv_lengths = ABSENT);
    BAD_VALUE(FORWARD, "page_table has shape (3, 100000000)", p.page_table.shape[1] = 100000000);
    BAD_VALUE(FORWARD, "kv_lengths[0] is 49", p.kv_lengths = LIST(49, 0, 0));
    BAD_VALUE(FORWARD, "page_table[2, 2] is -1", p.kv_lengths = LIST(48, 0, 25));
    BAD_VALUE(FORWARD, "page_table[2, 1] is 5", p.k.shape[0] = p.v.shape[0] = p.k_scale.shape[0] = 5);
    BAD_VALUE(FORWARD, "k_scale has shape (7, 4, 2, 1)", p.k_scale.shape[1] = 4);
    BAD_TYPE(FORWARD, "q_scale is given, but q has type bfloat16", p.q_scale = p.v_scale);
    expect_refusal(__LINE__, BACKWARD, EXA_UNSUPPORTED, "page_table is given");
    p.page_table = ABSENT;
    expect_refusal(__LINE__, BACKWARD, EXA_UNSUPPORTED, "k has type float8_e4m3");

    // 20 queries over 48 keys: the first row stands at key 28, and a window of 16 starts just after the first page.
    set(&p.page_table, AT(0, 0, 0, 0), -1);
    BAD_VALUE(FORWARD, "page_table[0, 0] is -1", p.window[0] = 17);
    p.window[0] = 16, context = with_workspace((exa_context){0}, &p, NULL);
    EXPECT_OK(exa_forward(&p, &context));
}

static void test_memory(void) {
    describe("workspace and overlaps");
    start_from(0);
    size_t needed = 0;
    EXPECT_OK(exa_workspace_size(&p, &g, &context, &needed));
    BAD_VALUE(BACKWARD, "workspace_size", context.workspace_size = needed - 1);
    BAD_VALUE(BOTH, "workspace is", context.workspace = NULL);
    EXPECT_FAILURE(exa_backward(&p, &g, NULL), EXA_INVALID_VALUE, "workspace_size is 0");
    void *inside = (char *)context.workspace + 256 - (uintptr_t)context.workspace % 2;
    BAD_VALUE(BOTH, "workspace at", p.v.data = inside);
    BAD_VALUE(BACKWARD, "workspace at", g.dq.data = inside);
    BAD_VALUE(FORWARD, "out at", p.out.data = p.q.data);
    BAD_VALUE(FORWARD, "lse at", p.lse.data = p.out.data);
    BAD_VALUE(BACKWARD, "dq at", g.dq = p.q);
    BAD_VALUE(BACKWARD, "dv at", g.dv.data = g.dk.data);
    BAD_VALUE(BACKWARD, "dv at", g.dv.data = p.out.data);
    BAD_VALUE(FORWARD, "out overlaps itself", p.out.strides[0] = 0);
    BAD_VALUE(BACKWARD, "dk overlaps itself", g.dk.strides[2] = 15);
}

static void test_struct_sizes(void) {
    describe("struct sizes");
    start_from(0);
    size_t bytes = 0;
    EXPECT_FAILURE(exa_forward(NULL, NULL), EXA_INVALID_VALUE, "problem is NULL");
    EXPECT_FAILURE(exa_backward(&p, NULL, &context), EXA_INVALID_VALUE, "gradients is NULL");
    EXPECT_FAILURE(exa_workspace_size(&p, NULL, NULL, NULL), EXA_INVALID_VALUE, "bytes is NULL");
    EXPECT_FAILURE(exa_explain(&p, NULL, NULL, NULL), EXA_INVALID_VALUE, "explanation is NULL");
    BAD_VALUE(BOTH, "problem.size is 0", p.size = 0);
    BAD_VALUE(BOTH, "problem.size", p.size = sizeof p - 1);
    BAD_VALUE(BOTH, "problem.size", p.size = (size_t)1 << 40);
    BAD_VALUE(BACKWARD, "gradients.size is 0", g.size = 0);
    BAD_VALUE(BOTH, "context.size is 0", context.size = 0);

    // An older caller's struct ends before the bad number, and at a guard page or a poisoned byte.
    p.dropout = 2, p.size = offsetof(exa_problem, layout);
    EXPECT_OK(exa_workspace_size(memcpy(new_memory(p.size), &p, p.size), NULL, NULL, &bytes));
    struct {
        exa_problem known;
        int64_t unknown[2];
    } newer = {valid.problem, {0, 0}};
    newer.known.size = sizeof newer;
    EXPECT_OK(exa_workspace_size(&newer.known, NULL, NULL, &bytes));
    newer.unknown[1] = (int64_t)1 << 60;
    EXPECT_FAILURE(exa_forward(&newer.known, &context), EXA_UNSUPPORTED, "problem sets a field");

    exa_explanation older = {.size = offsetof(exa_explanation, workspace_size), .workspace_size = 7};
    EXPECT_OK(exa_explain(&valid.problem, NULL, NULL, &older));
    EXPECT(older.size == offsetof(exa_explanation, workspace_size) && older.tile_keys > 0 && older.workspace_size == 7);
}

// Refused before the driver is opened, so the tensors need only claim to lie on a GPU.
static void test_misspelt_request_for_checks(void) {
    describe("EXATTN_CHECK");
    exa_cache_update update = {.size = sizeof update,
                               .k = TENSOR(EXA_FLOAT32, DENSE, 1, 2, 8),
                               .k_cache = TENSOR(EXA_FLOAT32, DENSE, 1, 4, 2, 8),
                               .slots = LIST(0)};
    update.k.device = update.k_cache.device = update.slots.device = EXA_CUDA(0);
    setenv("EXATTN_CHECK", "true", 1);
    EXPECT_FAILURE(exa_append(&update, NULL), EXA_INVALID_VALUE, "EXATTN_CHECK is \"true\"");
    unsetenv("EXATTN_CHECK");
}

static void *fail_elsewhere(void *unused) {
    EXPECT(strcmp(exa_last_error(), "") == 0);
    EXPECT_FAILURE(exa_merge(NULL, NULL), EXA_INVALID_VALUE, "parts");
    return unused;
}

static void test_each_thread_has_its_message(void) {
    exa_status status = exa_forward(NULL, NULL);
    pthread_t thread = 0;
    EXPECT(pthread_create(&thread, NULL, fail_elsewhere, NULL) == 0 && pthread_join(thread, NULL) == 0);
    EXPECT_FAILURE(status, EXA_INVALID_VALUE, "problem");
}

int main(void) {
    test_every_tensor();
    test_shapes_and_types();
    test_numbers();
    test_combinations();
    test_offsets_and_lengths();
    test_pages_and_scales();
    test_memory();
    test_struct_sizes();
    test_misspelt_request_for_checks();
    test_each_thread_has_its_message();
    EXPECT(strcmp(exa_version(), EXA_VERSION) == 0);
    return 0;
}
