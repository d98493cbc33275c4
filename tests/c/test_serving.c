// The forward pass with few queries, pages, 8-bit types and scales, against float64, under the same guards as
// test_attention.c.
#include "bits.h"
#include "serving.h"

#include "core/backend.h"
#include "core/check.h"

static uint64_t cases;
static bool has_pairs; // then other types run kernels that have tests of their own

static void prepare(Scene *s, Recipe r) {
    seed_random(++cases);
    describe("case %d: type %d, batch %d, heads %d/%d, %d x %d, sizes %d/%d, options %#x", (int)cases, r.type,
             (int)r.batch, (int)r.heads, (int)r.kv_heads, (int)r.queries, (int)r.keys, (int)r.head_size,
             (int)r.value_size, (unsigned)r.options);
    make_scene(s, r);
}

static uint64_t run_and_hash_forward(const Scene *s, int32_t threads) {
    poison_outputs(s);
    run_forward(s, (exa_context){.threads = threads});
    return hash_outputs(s);
}

static void check(const Scene *s) {
    const exa_problem *p = &s->problem;
    const exa_tensor *inputs[] = {&p->q, &p->k, &p->v, &p->q_scale, &p->k_scale, &p->v_scale, &p->page_table};
    for (size_t n = 0; n < COUNT(inputs); n++) make_read_only(inputs[n]);
    uint64_t alone = run_and_hash_forward(s, 1);
    EXPECT_THAT(run_and_hash_forward(s, (int32_t)ONE_OF(2, 3, 16)) == alone,
                "the bits depend on the number of threads");
    expect_forward_reference(s);
    poison_outputs(s);
    EXPECT_THAT(outputs_are_poisoned(s), "something was written between the elements of an output");
    free_all_memory();
}

static int32_t any_eight_bit(void) { return (int32_t)ONE_OF(EXA_FLOAT8_E4M3, EXA_FLOAT8_E5M2, EXA_INT8); }

static void vary_types(Scene *s) {
    exa_problem *p = &s->problem;
    if (s->recipe.type == EXA_BFLOAT16 && one_in(3))
        use_type(s, &p->q, any_eight_bit(), one_in(5) ? NULL : &p->q_scale);
    for (int n = 0; n < 2; n++) {
        exa_tensor *t = n ? &p->v : &p->k, *scales = n ? &p->v_scale : &p->k_scale;
        int32_t narrow = any_eight_bit();
        if (one_in(3)) use_type(s, t, narrow, narrow != EXA_INT8 && one_in(5) ? NULL : scales);
        else if (s->recipe.type == EXA_FLOAT32 && one_in(2))
            use_type(s, t, (int32_t)ONE_OF(EXA_FLOAT16, EXA_BFLOAT16), NULL);
    }
    if (s->recipe.value_size <= s->recipe.head_size && one_in(5)) use_latent_values(s);
}

// Few queries take the narrow kernel, a few more share a panel among heads, and long keys are split under both.
static void test_random_combinations(void) {
    for (int n = 0; n < count_cases(300); n++) {
        Recipe r = {.type = (int32_t)ONE_OF(EXA_FLOAT32, EXA_FLOAT32, EXA_FLOAT16, EXA_BFLOAT16, EXA_BFLOAT16)};
        if (has_pairs) r.type = EXA_BFLOAT16;
        r.batch = between(1, 3), r.kv_heads = ONE_OF(1, 1, 2, 3, 5), r.heads = r.kv_heads * ONE_OF(1, 1, 2, 3, 4, 7);
        r.queries = one_in(8) ? between(6, 80) : ONE_OF(1, 1, 1, 2, 3, 5);
        int64_t page_size = one_in(3) ? 1 : ONE_OF(3, 16, 50, 256);
        r.keys = round_up(between(1, r.queries < 6 && one_in(3) ? 1500 : 270), page_size);
        r.head_size = one_in(3) ? between(1, 40) : ONE_OF(16, 32, 64, 80);
        r.value_size = one_in(3) ? between(1, 40) : r.head_size;
        r.options = random_options() | (n % 2 ? ROW_MAX : 0) | (n % 5 ? 0 : SCORE);
        Scene s;
        prepare(&s, r);
        if (!one_in(3)) use_pages(&s, page_size);
        if (!has_pairs) vary_types(&s);
        else if (r.value_size <= r.head_size && one_in(4)) use_latent_values(&s);
        s.problem.batch_invariant = one_in(8);
        check(&s);
    }
}

static void test_each_option_with_splits(void) {
    for (int bit = 0; bit <= OPTION_COUNT; bit++)
        for (int64_t queries = 2; queries < 10; queries += 7) {
            Scene s;
            prepare(&s, (Recipe){EXA_FLOAT32, 1, 6, 2, queries, 1504, 32, 48, 1U << bit & EVERY_OPTION});
            if (one_in(2)) use_pages(&s, 16);
            check(&s);
        }
}

static void test_many_heads(void) {
    static const int64_t heads[][2] = {{70, 70}, {40, 10}, {16, 1}, {17, 1}, {130, 1}};
    for (size_t n = 0; n < COUNT(heads); n++) {
        Scene s;
        prepare(&s, (Recipe){EXA_FLOAT16, 1, heads[n][0], heads[n][1], 1, 700, 16, 16, ALIBI | SINKS});
        check(&s);
    }
}

static void test_latent_attention(void) {
    for (int64_t heads = 16; heads <= 32; heads += 16) {
        Scene s;
        prepare(&s, (Recipe){EXA_BFLOAT16, 1, heads, 1, 1, 320, 576, 512, CAUSAL | FLOAT32_RESULTS});
        use_pages(&s, 64);
        use_latent_values(&s);
        check(&s);
    }
}

// Prefill chunks beside single tokens, with lengths from 1 to thousands.
static void test_mixed_batch(void) {
    static const int64_t queries[] = {1, 150, 1, 0, 4, 20, 1}, keys[] = {6000, 400, 1, 9, 3000, 2500, 0};
    Scene s;
    prepare(&s, (Recipe){EXA_FLOAT32, COUNT(keys), 4, 2, 177, 12000, 32, 32, PACKED | CAUSAL | SINKS});
    exa_problem *p = &s.problem;
    for (int64_t b = 0, token = 0, key = 0; b <= (int64_t)COUNT(keys); b++) {
        set(&p->cu_seqlens, AT(0, 0, 0, b), (double)token), set(&p->cu_seqlens_k, AT(0, 0, 0, b), (double)key);
        if (b < (int64_t)COUNT(keys)) token += queries[b], key += keys[b];
    }
    fill_uniform(&p->q, -2, 2), fill_uniform(&p->k, -2, 2), fill_uniform(&p->v, -2, 2);
    use_pages(&s, 16);
    check(&s);
}

// With one key, the output is its value.
static void test_every_byte(void) {
    for (int32_t type = EXA_FLOAT8_E4M3; type <= EXA_INT8; type++) {
        Scene s;
        prepare(&s, (Recipe){EXA_FLOAT32, 1, 1, 1, 1, 1, 8, 256, 0});
        use_type(&s, &s.problem.v, type, &s.problem.v_scale);
        fill_uniform(&s.problem.v_scale, 1, 1);
        for (int n = 0; n < 256; n++) *(uint8_t *)address_of(&s.problem.v, AT(0, 0, 0, n)) = (uint8_t)n;
        run_forward(&s, (exa_context){0});
        for (int n = 0; n < 256; n++) {
            double out = get(&s.problem.out, AT(0, 0, 0, n)), value = get(&s.problem.v, AT(0, 0, 0, n));
            EXPECT_THAT(out == value || (isnan(out) && isnan(value)), "byte %#x gives %g, not %g", n, out, value);
        }
        free_all_memory();
    }
}

// The checks refuse such a table, so it changes after them, as it might under a careless caller's other thread.
static void test_pages_outside_the_pool(void) {
    for (int64_t queries = 1; queries < 100; queries *= 9) {
        Scene s;
        prepare(&s, (Recipe){EXA_FLOAT32, 2, 4, 2, queries, 600, 32, 32, 0});
        use_pages(&s, 6);
        exa_context context = with_workspace((exa_context){0}, &s.problem, NULL);
        Problem checked;
        Operand operands[PROBLEM_OPERANDS];
        EXPECT_OK(exa_check_problem(&(Call){.runs = true, .operands = operands}, &s.problem, NULL, &checked));
        for (int64_t n = 0; n < 200; n++)
            if (one_in(5)) set(&s.problem.page_table, AT(0, 0, n / 100, n % 100), (double)ONE_OF(-1, checked.pages));
        context.workspace = new_memory((size_t)round_up((int64_t)context.workspace_size, WORKSPACE_ALIGNMENT));
        EXPECT_OK(exa_cpu_backend.attend(&checked, &context));
        expect_forward_reference(&s);
        free_all_memory();
    }
}

static exa_tensor slice(exa_tensor t, int32_t axis, int64_t first, int64_t count) {
    t.data = (char *)t.data + first * t.strides[axis] * type_bytes(t.type);
    t.shape[axis] = count;
    return t;
}

// Computes a few tokens of one sequence alone, from a cache that ends with them.
static void run_tokens(const Scene *s, int64_t batch, int64_t first, int64_t count) {
    Scene part = *s;
    exa_problem *p = &part.problem;
    p->q = slice(slice(p->q, 0, batch, 1), 1, first, count),
    p->out = slice(slice(p->out, 0, batch, 1), 1, first, count);
    p->lse = slice(slice(p->lse, 0, batch, 1), 2, first, count);
    if (s->row_max.type) part.row_max = slice(slice(s->row_max, 0, batch, 1), 2, first, count);
    if (p->alibi.rank == 2) p->alibi = slice(p->alibi, 0, batch, 1);
    int64_t keys = s->recipe.keys - s->recipe.queries + first + count;
    if (p->page_table.type) {
        p->page_table = slice(p->page_table, 0, batch, 1), p->kv_lengths = TENSOR(EXA_INT32, DENSE, 1);
        set(&p->kv_lengths, AT(0), (double)keys);
    } else {
        p->k = slice(slice(p->k, 0, batch, 1), 1, 0, keys), p->v = slice(slice(p->v, 0, batch, 1), 1, 0, keys);
    }
    run_forward(&part, (exa_context){.threads = between(1, 3)});
}

// It reads neither the sequence nor the query, which count differently in run_tokens.
static void use_function_of_keys(Scene *s) {
    Function *f = &s->function;
    start_function(f);
    exa_tensor table = TENSOR(EXA_FLOAT32, DENSE, 1, s->recipe.heads, s->recipe.keys);
    fill_uniform(&table, -2, 2);
    int32_t x = INPUT(f, SCORE);
    BINARY(f, ADD, x, UNARY(f, COS, BINARY(f, MULTIPLY, x, add_lookup(f, table, false, INPUT(f, KEY)))));
    s->problem.score = &f->score;
}

static void test_batch_invariance(void) {
    static const uint32_t options[] = {0, WINDOW, ALIBI | SINKS | SOFTCAP, ROW_MAX};
    for (size_t n = 0; n < 2 * COUNT(options); n++) {
        Scene s;
        prepare(&s, (Recipe){n % 2 ? EXA_BFLOAT16 : EXA_FLOAT32, 2, 6, 2, 150, 1200, 32, 24,
                             options[n / 2] | CAUSAL | FLOAT32_RESULTS});
        s.problem.batch_invariant = 1;
        if (s.row_max.type) use_function_of_keys(&s);
        uint64_t prefilled = run_and_hash_forward(&s, 2);
        for (int paged = 0; paged < 2; paged++) {
            if (paged) use_pages(&s, ONE_OF(1, 16, 50));
            poison_outputs(&s);
            for (int64_t b = 0; b < 2; b++)
                for (int64_t first = 0, count = 0; first < 150; first += count) {
                    count = min64(ONE_OF(1, 1, 1, 2, 5, 40), 150 - first);
                    run_tokens(&s, b, first, count);
                }
            EXPECT(hash_outputs(&s) == prefilled);
            EXPECT(run_and_hash_forward(&s, 3) == prefilled);
        }
        free_all_memory();
    }
}

static void test_workspace_ignores_capacity(void) {
    Scene s;
    prepare(&s, (Recipe){EXA_BFLOAT16, 2, 8, 2, 1, 1024, 64, 64, 0});
    use_pages(&s, 16);
    const exa_context context = {.threads = 4};
    size_t small = with_workspace(context, &s.problem, NULL).workspace_size;
    s.problem.page_table = TENSOR(EXA_INT32, DENSE, 2, 1 << 20);
    EXPECT(with_workspace(context, &s.problem, NULL).workspace_size == small);
    free_all_memory();
}

// Pages 2^31 elements apart, in memory that is only mapped where they lie.
static void test_pages_past_32_bits(void) {
    for (int64_t queries = 1; queries < 100; queries *= 70) {
        Scene s;
        prepare(&s, (Recipe){EXA_BFLOAT16, 1, 2, 2, queries, 32, 16, 16, 0});
        use_pages(&s, 16);
        s.problem.k.strides[0] = (int64_t)1 << 31;
        s.problem.k.data = new_sparse_memory((size_t)s.problem.k.shape[0] << 32);
        fill_uniform(&s.problem.k, -2, 2);
        use_latent_values(&s);
        check(&s);
    }
}

int main(void) {
    has_pairs = require_instruction_set();
    test_each_option_with_splits();
    test_random_combinations();
    test_many_heads();
    test_latent_attention();
    test_mixed_batch();
    test_every_byte();
    test_pages_outside_the_pool();
    test_batch_invariance();
    test_workspace_ignores_capacity();
    test_pages_past_32_bits();
    return 0;
}
