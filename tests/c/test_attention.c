// Both passes against float64, with poisoned outputs, gaps and workspace, read-only inputs, and guard pages.
#include "scene.h"

static uint64_t cases;
static bool has_pairs; // then other types run kernels that have tests of their own

static void check(const Scene *s) {
    const exa_problem *p = &s->problem;
    const exa_tensor *inputs[] = {&p->q, &p->k, &p->v, &p->bias, &s->mask, &s->gradients.d_out};
    for (size_t n = 0; n < COUNT(inputs); n++) make_read_only(inputs[n]);
    run_both_passes(s, (exa_context){.threads = between(1, 3)});
    expect_reference(s);
    poison_outputs(s);
    EXPECT_THAT(outputs_are_poisoned(s), "something was written between the elements of an output");
    free_all_memory();
    seed_random(++cases);
}

static void prepare(Scene *s, Recipe r) {
    describe("case %d: type %d, batch %d, heads %d/%d, %d x %d, sizes %d/%d, options %#x", (int)cases, r.type,
             (int)r.batch, (int)r.heads, (int)r.kv_heads, (int)r.queries, (int)r.keys, (int)r.head_size,
             (int)r.value_size, (unsigned)r.options);
    make_scene(s, r);
}

static void check_recipe(Recipe recipe) {
    Scene s;
    prepare(&s, recipe);
    check(&s);
}

static void test_each_option_alone(void) {
    for (int bit = 0; bit <= OPTION_COUNT; bit++)
        check_recipe(
            (Recipe){has_pairs ? EXA_BFLOAT16 : EXA_FLOAT32, 2, 2, 1, 150, 270, 16, 24, 1U << bit & EVERY_OPTION});
}

static int64_t random_length(void) {
    return one_in(3) ? ONE_OF(1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 256, 257) : between(1, one_in(4) ? 400 : 90);
}

static void test_random_combinations(void) {
    for (int n = 0; n < count_cases(250); n++) {
        Recipe r = {.type = (int32_t)ONE_OF(EXA_FLOAT32, EXA_FLOAT32, EXA_FLOAT16, EXA_BFLOAT16)};
        if (has_pairs) r.type = EXA_BFLOAT16;
        r.batch = between(1, 3), r.kv_heads = between(1, 2), r.heads = r.kv_heads * between(1, 3);
        r.queries = random_length(), r.keys = one_in(3) ? r.queries : random_length();
        r.head_size = one_in(2) ? between(1, 40) : ONE_OF(1, 16, 32, 64, 80);
        r.value_size = one_in(3) ? between(1, 40) : r.head_size;
        r.options = random_options();
        check_recipe(r);
    }
}

static void test_long_and_wide(void) {
    check_recipe((Recipe){EXA_FLOAT32, 1, 1, 1, 1100, 1300, 8, 8, CAUSAL});
    check_recipe((Recipe){EXA_BFLOAT16, 1, 4, 2, 1, 5000, 64, 64, SINKS});
    check_recipe((Recipe){EXA_FLOAT32, 1, 1, 1, 40, 70, 576, 512, 0});
    check_recipe((Recipe){EXA_BFLOAT16, 1, 2, 1, 1100, 1300, 8, 8, CAUSAL});
    check_recipe((Recipe){EXA_BFLOAT16, 1, 1, 1, 70, 140, 576, 512, 0});
    check_recipe((Recipe){EXA_FLOAT32, 1, 1, 1, 3, 5, 16384, 16384, 0});
    check_recipe((Recipe){EXA_FLOAT16, 300, 2, 1, 700, 700, 8, 8, PACKED | CAUSAL});
}

static void test_key_indices(void) {
    for (int n = 0; n < count_cases(80); n++) {
        Recipe r = {.type = has_pairs ? EXA_BFLOAT16 : (int32_t)ONE_OF(EXA_FLOAT32, EXA_FLOAT16, EXA_BFLOAT16)};
        r.batch = between(1, 3), r.kv_heads = between(1, 2), r.heads = r.kv_heads * ONE_OF(1, 2, 7, 17, 70);
        r.queries = between(1, 1 + 140 / r.heads), r.keys = random_length();
        // With few keys and fewer columns, all of dQ can cancel, and leave nothing to measure rounded weights by.
        r.head_size = between(8, 40), r.value_size = one_in(3) ? between(1, 40) : r.head_size;
        r.options = random_options() | KEY_INDICES;
        check_recipe(r);
    }
    check_recipe((Recipe){EXA_BFLOAT16, 1, 2, 1, 2, 70000, 32, 32, KEY_INDICES | SINKS});
}

static void test_score_functions(void) {
    for (int n = 0; n < count_cases(100); n++) {
        Recipe r = {.type = has_pairs ? EXA_BFLOAT16 : (int32_t)ONE_OF(EXA_FLOAT32, EXA_FLOAT32, EXA_FLOAT16)};
        r.options = random_options() | ROW_MAX | (one_in(8) ? 0 : SCORE) | (one_in(5) ? KEY_INDICES : 0);
        r.batch = between(1, 2), r.kv_heads = between(1, 2), r.heads = r.kv_heads * ONE_OF(1, 1, 2, 3, 19);
        r.queries = between(1, 1 + 200 / r.heads), r.keys = one_in(3) ? r.queries : between(1, 270);
        r.head_size = between(8, 40), r.value_size = one_in(3) ? between(1, 40) : r.head_size;
        check_recipe(r);
    }
}

// Whatever has elements is still written, with zeros.
static void test_empty_problems(void) {
    static const uint32_t options[] = {0,
                                       CAUSAL | SINKS | BIAS,
                                       PACKED | SINKS,
                                       MASK,
                                       BLOCK_MASK | PACKED,
                                       EVERY_OPTION,
                                       KEY_INDICES,
                                       KEY_INDICES | PACKED,
                                       SCORE | ROW_MAX,
                                       SCORE | ROW_MAX | PACKED};
    for (size_t n = 0; n < COUNT(options); n++)
        for (int empty = 1; empty < 32; empty++) {
            int64_t kv_heads = empty & 2 ? 0 : 2, heads = empty & 4 ? 0 : 2 * kv_heads;
            check_recipe((Recipe){EXA_FLOAT32, empty & 1 ? 0 : 2, heads, kv_heads, empty & 8 ? 0 : 5,
                                  empty & 16 ? 0 : 7, 8, 8, options[n]});
        }
}

// Numbers at the edge of what is accepted must not wrap around.
static void test_extreme_positions(void) {
    const int64_t far = EXA_MAX_LENGTH - 1;
    for (int n = 0; n < 60; n++) {
        Scene s;
        prepare(&s, (Recipe){EXA_FLOAT32, 2, 1, 1, 40, 50, 8, 8, WINDOW | OFFSET | (one_in(3) ? CAUSAL : 0)});
        exa_problem *p = &s.problem;
        p->offset = ONE_OF(far, -far, 0);
        for (int side = 0; side < 2; side++)
            p->window[side] = ONE_OF(-1, 0, far - 20, far, INT32_MAX, (int64_t)1 << 32, INT64_MAX);
        p->key_start = TENSOR(EXA_INT64, DENSE, 2, 40), p->key_end = TENSOR(EXA_INT64, DENSE, 2, 40);
        for (int i = 0; i < 80; i++) {
            ((int64_t *)p->key_start.data)[i] = ONE_OF(INT64_MIN, INT32_MIN, -((int64_t)1 << 32) + 9, 3, INT64_MAX);
            ((int64_t *)p->key_end.data)[i] = ONE_OF(INT64_MAX, INT32_MAX, ((int64_t)1 << 32) + 9, 45, INT64_MIN);
        }
        check(&s);
    }
}

// Elements 2^32 apart, in memory that is only mapped where they lie.
static void test_strides_past_32_bits(void) {
    Scene s;
    prepare(&s, (Recipe){EXA_BFLOAT16, 2, 1, 1, 2, 2, 8, 8, 0});
    exa_gradients *g = &s.gradients;
    exa_tensor *tensors[] = {&s.problem.q, &s.problem.k, &s.problem.v, &s.problem.out,
                             &g->d_out,    &g->dq,       &g->dk,       &g->dv};
    for (size_t n = 0; n < COUNT(tensors); n++) {
        exa_tensor *t = tensors[n];
        t->strides[0] = (int64_t)1 << 32, t->strides[1] = (int64_t)1 << 31;
        t->data = new_sparse_memory((size_t)1 << 34);
        fill_uniform(t, -2, 2);
    }
    run_both_passes(&s, (exa_context){0});
    expect_reference(&s);
    free_all_memory();
}

int main(void) {
    has_pairs = require_instruction_set();
    test_each_option_alone();
    test_random_combinations();
    test_long_and_wide();
    test_empty_problems();
    test_extreme_positions();
    test_strides_past_32_bits();
    test_key_indices();
    test_score_functions();
    return 0;
}
