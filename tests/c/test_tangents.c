// Forward mode and second derivatives against float64, with poisoned outputs, gaps and workspace, and guard pages.
#include "tangent_reference.h"

#include "core/check.h"
#include "core/rescue_tangents.h"

enum { MOVES_Q = 1, MOVES_K = 2, MOVES_V = 4, MOVES_BIAS = 8, MOVES_ALL = 15 };
enum { TAKEN_OPTIONS = EVERY_OPTION & ~(SOFTCAP | DROPOUT) };

static const char *const names[RESULT_COUNT] = {"tangents.out", "tangents.lse", "dq", "dk", "dv", "d_bias"};

static uint64_t cases;
static bool has_pairs; // then other types run kernels that have tests of their own

typedef struct {
    Scene s;
    exa_tangents t;
} Motion;

static int32_t main_type(void) { return has_pairs ? EXA_BFLOAT16 : EXA_FLOAT32; }
static Spacing spacing(const Scene *s) { return s->recipe.options & STRIDED && !one_in(3) ? ODD_STRIDES : DENSE; }

static exa_tensor shaped_like(const Scene *s, const exa_tensor *t, int32_t type) {
    return new_tensor(type, spacing(s), t->rank, t->shape);
}

// Rows that no sequence uses stay poisoned, as the input's are.
static exa_tensor random_tangent(const Scene *s, const exa_tensor *input) {
    exa_tensor t = shaped_like(s, input, input->type);
    for (int64_t n = 0, count = count_elements(&t); n < count; n++)
        if (!isnan(get(input, nth_index(&t, n)))) set(&t, nth_index(&t, n), uniform(-2, 2));
    return t;
}

// It broadcasts in a way of its own, whether or not there is a bias.
static exa_tensor random_bias_tangent(const Scene *s) {
    const Recipe *r = &s->recipe;
    int64_t shape[] = {r->batch, r->heads, r->queries, r->keys}, packed = (r->options & PACKED) != 0;
    for (int32_t axis = 0; axis < 4; axis++) shape[axis] = one_in(4) ? 1 : shape[axis];
    int32_t type = (int32_t)ONE_OF(EXA_FLOAT32, EXA_FLOAT16, EXA_BFLOAT16);
    exa_tensor t = new_tensor(type, spacing(s), 4 - (int32_t)packed, shape + packed);
    fill_uniform(&t, -2, 2);
    return t;
}

static void prepare(Motion *m, Recipe r, int64_t moves) {
    seed_random(++cases);
    describe("case %d: type %d, batch %d, heads %d/%d, %d x %d, sizes %d/%d, options %#x, moves %d", (int)cases, r.type,
             (int)r.batch, (int)r.heads, (int)r.kv_heads, (int)r.queries, (int)r.keys, (int)r.head_size,
             (int)r.value_size, (unsigned)r.options, (int)moves);
    Scene *s = &m->s;
    exa_problem *p = &s->problem;
    make_scene(s, r);
    s->gradients.d_sinks = (exa_tensor){0};
    if (p->out.type != EXA_FLOAT32 && one_in(2)) p->out_rest = shaped_like(s, &p->out, EXA_INT8);
    m->t = (exa_tangents){.size = sizeof m->t};
    if (moves & MOVES_Q) m->t.q = random_tangent(s, &p->q);
    if (moves & MOVES_K) m->t.k = random_tangent(s, &p->k);
    if (moves & MOVES_V) m->t.v = random_tangent(s, &p->v);
    if (moves & MOVES_BIAS) m->t.bias = random_bias_tangent(s);
    m->t.out = shaped_like(s, &p->out, p->out.type), m->t.lse = shaped_like(s, &p->lse, EXA_FLOAT32);
}

static const exa_tensor *result_of(const Motion *m, int32_t n) {
    return n == OUT ? &m->t.out : n == LSE ? &m->t.lse : output_of(&m->s, n);
}

static exa_status run_pass(const Motion *m, const exa_gradients *gradients, exa_context context) {
    const exa_problem *p = &m->s.problem;
    context.size = sizeof context;
    exa_status status = exa_tangent_workspace_size(p, gradients, &m->t, &context, &context.workspace_size);
    if (status != EXA_OK) return status;
    context.workspace = new_memory(context.workspace_size);
    return gradients ? exa_backward_tangent(p, gradients, &m->t, &context) : exa_forward_tangent(p, &m->t, &context);
}

static void run(const Motion *m, int64_t threads) {
    for (int32_t n = 0; n < RESULT_COUNT; n++) poison(result_of(m, n));
    run_forward(&m->s, (exa_context){.threads = threads});
    EXPECT_OK(run_pass(m, NULL, (exa_context){.threads = threads}));
    EXPECT_OK(run_pass(m, &m->s.gradients, (exa_context){.threads = threads}));
}

// Beside its own rounding, a result carries that of the outputs which its pass reads, and that of weights in pairs.
static double tolerance_of(const Motion *m, int32_t n) {
    const Recipe *r = &m->s.recipe;
    const exa_tensor *t = result_of(m, n);
    if (n == LSE) return 2e-5;
    double read = rounding_step(m->t.out.type) + (multiplies_pairs(&m->s.problem) ? rounding_step(EXA_BFLOAT16) : 0);
    if (n >= DQ) read *= 2;                                  // these read two outputs, and sum two rounded tiles
    if (n >= DQ) read += 1e-6 * sqrt((double)r->value_size); // float32 sums d_out . out, which then cancels
    if (n == D_BIAS) read *= sqrt((double)r->value_size);    // a sum over keys leaves just the error of d_out . out
    // This one sums rows whose terms cancel, so their errors add up while their values need not.
    double rows = n == D_BIAS ? (double)(r->batch * r->heads * r->queries) / fmax((double)count_elements(t), 1) : 1;
    return (2e-5 + read) * sqrt(fmax(rows, 1)) + rounding_step(t->type);
}

static void expect_derivatives(const Motion *m) {
    Results exact = differentiate(&m->s, &m->t);
    for (int32_t n = 0; n < RESULT_COUNT; n++)
        expect_close(names[n], result_of(m, n), &exact.imaginary[n], tolerance_of(m, n));
}

static void check(const Motion *m) {
    const exa_problem *p = &m->s.problem;
    const exa_tensor *inputs[] = {&p->q, &p->k, &p->v, &p->bias, &m->t.q, &m->t.k, &m->t.v, &m->t.bias};
    for (size_t n = 0; n < COUNT(inputs); n++) make_read_only(inputs[n]);
    run(m, between(1, 3));
    expect_derivatives(m);
    for (int32_t n = 0; n < RESULT_COUNT; n++) {
        poison(result_of(m, n));
        EXPECT_THAT(is_poisoned(result_of(m, n)), "something was written between the elements of %s", names[n]);
    }
    free_all_memory();
}

static void check_recipe(Recipe recipe, int64_t moves) {
    Motion m;
    prepare(&m, recipe, moves);
    check(&m);
}

// Its values are the plain passes', and its derivatives are their differences.
static void test_the_reference(void) {
    const double step = 1e-5;
    Motion m;
    prepare(&m, (Recipe){EXA_FLOAT32, 2, 4, 2, 9, 13, 5, 7, CAUSAL | ALIBI | SINKS | BIAS | D_LSE}, MOVES_ALL);
    run_both_passes(&m.s, (exa_context){0});
    Results exact = differentiate(&m.s, &m.t), ahead = attend_at(&m.s, &m.t, step), back = attend_at(&m.s, &m.t, -step);
    for (int32_t n = 0; n < RESULT_COUNT; n++) {
        expect_close(names[n], output_of(&m.s, n), &exact.real[n], 2e-5 + rounding_step(output_of(&m.s, n)->type));
        double *slopes = ahead.real[n].data, *before = back.real[n].data;
        for (int64_t i = 0; i < count_elements(&ahead.real[n]); i++) slopes[i] = (slopes[i] - before[i]) / (2 * step);
        expect_close(names[n], &exact.imaginary[n], &ahead.real[n], 1e-8);
    }
    free_all_memory();
}

static void test_each_option_and_tangent_alone(void) {
    for (int bit = 0; bit < OPTION_COUNT; bit++)
        if (1 << bit & TAKEN_OPTIONS)
            check_recipe((Recipe){main_type(), 2, 2, 1, 70, 150, 16, 8, 1U << bit}, MOVES_ALL);
    for (int moves = 0; moves < MOVES_ALL; moves++)
        check_recipe((Recipe){main_type(), 1, 1, 1, 70, 150, 8, 16, BIAS | D_LSE}, moves);
}

static int64_t random_length(void) {
    return one_in(3) ? ONE_OF(1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 257) : between(1, one_in(4) ? 300 : 70);
}

static void test_random_combinations(void) {
    for (int n = 0; n < count_cases(120); n++) {
        Recipe r = {.type = has_pairs ? EXA_BFLOAT16 : (int32_t)ONE_OF(EXA_FLOAT32, EXA_FLOAT16, EXA_BFLOAT16)};
        r.batch = between(1, 3), r.kv_heads = between(1, 2), r.heads = r.kv_heads * between(1, 3);
        r.queries = random_length(), r.keys = one_in(3) ? r.queries : random_length();
        r.head_size = one_in(4) ? ONE_OF(1, 16, 32, 64) : between(1, 40);
        r.value_size = one_in(3) ? between(1, 40) : r.head_size;
        r.options = random_options() & TAKEN_OPTIONS;
        if (r.options & KV_LENGTHS && r.queries == r.keys)
            r.options |= Q_LENGTHS; // or the core may doubt the positions
        check_recipe(r, one_in(2) ? MOVES_ALL : between(1, MOVES_ALL));
    }
}

static void test_long_and_wide(void) {
    check_recipe((Recipe){main_type(), 1, 1, 1, 700, 800, 8, 8, CAUSAL}, MOVES_ALL);
    check_recipe((Recipe){main_type(), 1, 1, 1, 20, 140, 576, 512, 0}, MOVES_ALL);
    check_recipe((Recipe){main_type(), 1, 2, 1, 2, 40000, 8, 8, SINKS}, MOVES_ALL);
    check_recipe((Recipe){EXA_FLOAT32, 1, 1, 1, 3, 5, 16384, 16384, 0}, MOVES_ALL);
    check_recipe((Recipe){EXA_FLOAT16, 100, 2, 1, 300, 300, 8, 8, PACKED | CAUSAL}, MOVES_ALL);
}

// As in latent attention. Their tangents need not.
static void test_values_that_lie_in_keys(void) {
    Motion m;
    prepare(&m, (Recipe){main_type(), 1, 2, 1, 70, 150, 40, 20, CAUSAL}, MOVES_ALL);
    exa_problem *p = &m.s.problem;
    p->v = p->k, p->v.shape[3] = 20;
    check(&m);
}

// Whatever has elements is still written, with zeros.
static void test_empty_problems(void) {
    static const uint32_t options[] = {0, CAUSAL | SINKS | BIAS, BLOCK_MASK | PACKED, TAKEN_OPTIONS};
    for (size_t n = 0; n < COUNT(options); n++)
        for (int empty = 1; empty < 32; empty++) {
            int64_t kv_heads = empty & 2 ? 0 : 2, heads = empty & 4 ? 0 : 2 * kv_heads;
            check_recipe((Recipe){EXA_FLOAT32, empty & 1 ? 0 : 2, heads, kv_heads, empty & 8 ? 0 : 5,
                                  empty & 16 ? 0 : 7, 8, 8, options[n]},
                         MOVES_ALL);
        }
}

// In a scene with one sequence and one head.
static void give_dense_bias(Motion *m) {
    const Recipe *r = &m->s.recipe;
    exa_tensor *all[] = {&m->s.problem.bias, &m->t.bias, &m->s.gradients.d_bias};
    for (size_t n = 0; n < COUNT(all); n++) *all[n] = TENSOR(EXA_FLOAT32, DENSE, r->queries, r->keys);
    fill_uniform(all[0], -2, 2), fill_uniform(all[1], -2, 2);
}

static void test_rows_that_a_bias_hides_whole(void) {
    for (int64_t queries = 6; queries < 100; queries += 80) {
        Motion m;
        prepare(&m, (Recipe){main_type(), 1, 1, 1, queries, 200, 16, 16, D_LSE | FLOAT32_RESULTS}, MOVES_ALL);
        give_dense_bias(&m);
        for (int64_t row = 0; row < queries; row += 2)
            for (int64_t key = 0; key < 200; key++) set(&m.s.problem.bias, AT(0, 0, row, key), row % 4 ? -1e9 : -3e38);
        check(&m);
    }
}

// Its weight cannot move, however fast its score does.
static void test_a_row_with_one_key(void) {
    Motion m;
    prepare(&m, (Recipe){main_type(), 1, 1, 1, 70, 70, 16, 16, WINDOW | FLOAT32_RESULTS}, MOVES_Q | MOVES_K);
    m.s.problem.window[0] = m.s.problem.window[1] = 0;
    fill_uniform(&m.t.q, -20, 20);
    run(&m, 1);
    Results exact = differentiate(&m.s, &m.t);
    for (int32_t n = 0; n <= DV; n++) expect_close(names[n], result_of(&m, n), &exact.imaginary[n], 1e-4);
    free_all_memory();
}

// Few queries have a product of their own. Large scores that were rounded in another way would not cancel the output.
static void test_large_scores_of_few_queries(void) {
    Motion m;
    prepare(&m, (Recipe){EXA_FLOAT32, 1, 2, 1, 3, 20, 64, 64, 0}, MOVES_BIAS);
    fill_uniform(&m.s.problem.k, 1000, 1002), fill_uniform(&m.t.bias, 1, 1);
    run(&m, 1);
    exa_tensor zeros = zeros_like(&m.t.out); // all scores move alike
    expect_close(names[OUT], &m.t.out, &zeros, 2e-6);
    free_all_memory();
}

// Equal terms round the same way at every step. With q held still, dK is one product, and has none to cancel against.
static void test_long_sums(void) {
    static const Recipe recipes[] = {{EXA_FLOAT32, 1, 1, 1, 1, 1 << 19, 1, 1, 0},
                                     {EXA_FLOAT32, 1, 1, 1, 1 << 19, 2, 1, 1, 0}};
    for (size_t n = 0; n < COUNT(recipes) && !has_pairs; n++) {
        Motion m;
        prepare(&m, recipes[n], MOVES_K | MOVES_V);
        const exa_problem *p = &m.s.problem;
        const exa_tensor *all[] = {&p->q, &p->k, &p->v, &m.s.gradients.d_out, &m.t.k, &m.t.v};
        for (size_t i = 0; i < COUNT(all); i++) {
            fill_uniform(all[i], 0.7 + 0.2 * (double)i, 0.7 + 0.2 * (double)i);
            set(all[i], AT(0, 0, 0, 0), -1.3);
        }
        check(&m);
    }
}

// Sums of them overflow before they are divided.
static void test_huge_tangents(void) {
    for (int of_scores = 0; of_scores < 2; of_scores++) {
        Motion m;
        prepare(&m, (Recipe){main_type(), 1, 1, 1, 20, 300, 8, 8, SINKS}, MOVES_ALL);
        give_dense_bias(&m);
        fill_uniform(&m.s.problem.q, -0.1, 0.1), fill_uniform(&m.s.gradients.d_out, -0.01, 0.01);
        fill_uniform(of_scores ? &m.t.bias : &m.t.v, 1e37, 3e37);
        check(&m);
    }
}

enum { SPOILED = 75 }; // a key, or a row

// Hides SPOILED from some rows, and some keys from the row SPOILED, in one of five ways.
static void prepare_hiding(Motion *m, int way) {
    static const uint32_t options[] = {CAUSAL, WINDOW, 0, 0, 0};
    prepare(m, (Recipe){main_type(), 1, 1, 1, 150, 150, 8, 8, options[way] | (way % 2 ? SINKS : D_LSE)}, MOVES_ALL);
    exa_problem *p = &m->s.problem;
    give_dense_bias(m);
    if (way == 1) p->window[0] = 20, p->window[1] = 3;
    if (way == 2) p->key_end = TENSOR(EXA_INT32, DENSE, 1, 150), fill_uniform(&p->key_end, 0, 150);
    if (way == 3) p->mask = m->s.mask = TENSOR(EXA_BOOL, DENSE, 150, 150), fill_uniform(&p->mask, 0, 2);
    for (int64_t n = 0; way == 4 && n < count_elements(&p->bias); n++)
        if (one_in(2)) set(&p->bias, nth_index(&p->bias, n), -INFINITY);
}

static exa_tensor copy_in_float64(const exa_tensor *t) {
    exa_tensor copy = zeros_like(t);
    for (int64_t i = 0, count = count_elements(t); i < count; i++) ((double *)copy.data)[i] = get(t, nth_index(t, i));
    return copy;
}

// The reference multiplies no hidden pair. Where it stays finite, the result must keep its bits, unless it is rescued.
static void expect_unspoiled(const Motion *m, const exa_tensor *clean, const Results *spoiled, bool rescues_dv) {
    for (int32_t n = 0; n < RESULT_COUNT; n++) {
        const exa_tensor *t = result_of(m, n);
        for (int64_t i = 0, count = count_elements(t); i < count; i++) {
            Index at = nth_index(t, i);
            if (!isfinite(get(&spoiled->imaginary[n], at))) set(t, at, get(&clean[n], at));
        }
        expect_close(names[n], t, &clean[n], n == DV && rescues_dv ? tolerance_of(m, n) : 0);
    }
}

static void expect_seen_nan(const Motion *m, const Results *spoiled) {
    for (int64_t i = 0; i < count_elements(&m->t.out); i++) {
        Index at = nth_index(&m->t.out, i);
        EXPECT(isfinite(get(&spoiled->imaginary[OUT], at)) || !isfinite(get(&m->t.out, at)));
    }
}

static void test_what_is_not_finite(void) {
    for (int way = 0; way < 5; way++) {
        Motion m;
        prepare_hiding(&m, way);
        const exa_problem *p = &m.s.problem;
        const exa_tensor *victims[] = {&p->q, &p->k, &p->v, &m.s.gradients.d_out, &m.t.q, &m.t.k, &m.t.v, &m.t.bias};
        exa_tensor clean[RESULT_COUNT];
        run(&m, 2);
        expect_derivatives(&m);
        for (int32_t n = 0; n < RESULT_COUNT; n++) clean[n] = copy_in_float64(result_of(&m, n));
        for (size_t n = 0; n < COUNT(victims); n++) {
            describe("way %d, victim %zu", way, n);
            Index at = victims[n] == &m.t.bias ? AT(0, 0, SPOILED, SPOILED + 9) : AT(0, SPOILED, 0, 3);
            double before = get(victims[n], at);
            set(victims[n], at, NAN);
            Results spoiled = differentiate(&m.s, &m.t);
            run(&m, 2);
            expect_seen_nan(&m, &spoiled);
            expect_unspoiled(&m, clean, &spoiled, victims[n] == &m.s.gradients.d_out);
            set(victims[n], at, INFINITY);
            run(&m, 2);
            expect_unspoiled(&m, clean, &spoiled, victims[n] == &m.s.gradients.d_out);
            set(victims[n], at, before);
        }
        free_all_memory();
    }
}

static void lose_row(TensorRow row, int32_t columns) {
    for (int32_t column = 0; column < columns; column++) store_number(row.view, index_in(row, column), NAN);
}

// Spoils the results of one pass, and has the rescue write them.
static void rescue_everything(const Motion *m, const exa_gradients *gradients) {
    Operand operands[PROBLEM_OPERANDS];
    Call call = {.runs = true, .backward = true, .operands = operands};
    Problem p;
    Tangents tangents;
    EXPECT_OK(exa_check_problem(&call, &m->s.problem, gradients, &p));
    EXPECT_OK(exa_check_tangents(&call, &m->s.problem, &m->t, &p, &tangents));
    p.coarse_lse = COARSE_IN_FLOAT32, p.record_rows = 16;
    p.records = new_memory((size_t)count_records(&p) * sizeof(RowRecord));
    for (int32_t batch = 0; batch < p.batch; batch++) {
        Sequence s = sequence_at(&p, batch);
        Rescue r = {.p = &p, .s = &s, .batch = batch, .key_size = p.head_size, .value_size = p.value_size};
        for (int32_t n = 0; n < p.heads * s.queries; n++) {
            int32_t head = n / s.queries, row = n % s.queries;
            lose_row(query_row(&r, gradients ? &p.dq : &tangents.out, head, row),
                     gradients ? p.head_size : p.value_size);
            if (!gradients && one_in(2)) lose_row(query_row(&r, &tangents.lse, head, row), 1);
            (gradients ? rescue_query_tangent : rescue_output_tangent)(&r, head, row);
        }
        for (int32_t n = 0; gradients && n < p.kv_heads * s.keys; n++) {
            int32_t head = n / s.keys, key = n % s.keys;
            lose_row(tensor_row(&p.dk, batch, head, s.k_start + key), p.head_size);
            lose_row(tensor_row(&p.dv, batch, head, s.k_start + key), p.value_size);
            rescue_key_tangent(&r, head, key);
        }
    }
}

// The CPU's kernels leave it little to do, but a GPU's may lose any result to a hidden NaN.
static void test_the_rescue_alone(void) {
    for (int n = 0; n < count_cases(30); n++) {
        Recipe r = {
            (int32_t)ONE_OF(EXA_FLOAT32, EXA_FLOAT16, EXA_BFLOAT16), 2, 4, 2, between(1, 40), between(41, 50), 0, 0, 0};
        r.head_size = one_in(8) ? 140 : between(1, 12), r.value_size = one_in(8) ? 140 : between(1, 12);
        r.options = random_options() & TAKEN_OPTIONS & ~MASK; // a back end would turn that into tiles
        Motion m;
        prepare(&m, r, one_in(2) ? MOVES_ALL : between(1, MOVES_ALL));
        run(&m, 1);
        rescue_everything(&m, NULL);
        rescue_everything(&m, &m.s.gradients);
        expect_derivatives(&m);
        free_all_memory();
    }
}

static uint64_t hash_results(const Motion *m) {
    uint64_t hash = 0;
    for (int32_t n = 0; n < RESULT_COUNT; n++) hash = 31 * hash + hash_elements(result_of(m, n));
    return hash;
}

static void test_the_same_bits_at_any_number_of_threads(void) {
    static const uint32_t options[] = {CAUSAL | BIAS, PACKED | WINDOW | SINKS, KV_LENGTHS | KEY_RANGE | MASK, CAUSAL};
    for (size_t n = 0; n < COUNT(options); n++) {
        Motion m;
        prepare(&m, (Recipe){main_type(), 2, 2, 1, 500, 600, 16, 16, options[n]}, MOVES_ALL);
        if (options[n] == CAUSAL)
            set(&m.t.v, AT(0, 300, 0, 3), INFINITY), set(&m.s.problem.v, AT(1, 420, 0, 5), INFINITY);
        run(&m, 1);
        uint64_t alone = hash_results(&m);
        for (int64_t threads = 2; threads < 20; threads *= 3) {
            run(&m, threads);
            EXPECT_THAT(hash_results(&m) == alone, "other bits at %d threads", (int)threads);
        }
        free_all_memory();
    }
}

static void expect_refusal(const Motion *m, exa_status status, const char *start) {
    EXPECT_FAILURE(run_pass(m, NULL, (exa_context){0}), status, start);
    EXPECT_FAILURE(run_pass(m, &m->s.gradients, (exa_context){0}), status, start);
}

// Runs with one field changed.
#define EXPECT_REFUSAL(field, value, status, start)                                                                    \
    do {                                                                                                               \
        Motion bad = m;                                                                                                \
        bad.field = (value);                                                                                           \
        expect_refusal(&bad, status, start);                                                                           \
    } while (0)

static void test_bad_input(void) {
    Motion m;
    prepare(&m, (Recipe){EXA_FLOAT32, 2, 2, 1, 5, 7, 8, 4, SINKS}, MOVES_ALL);
    const exa_problem *p = &m.s.problem;
    const exa_tensor absent = {0};
    EXPECT_REFUSAL(s.problem.softcap, 30, EXA_UNSUPPORTED, "softcap is given");
    EXPECT_REFUSAL(s.problem.dropout, 0.1, EXA_UNSUPPORTED, "dropout is given");
    EXPECT_REFUSAL(s.problem.score, &(exa_score){.size = sizeof(exa_score)}, EXA_UNSUPPORTED, "score is given");
    EXPECT_REFUSAL(s.problem.key_indices, TENSOR(EXA_INT32, DENSE, 2, 5, 1, 3), EXA_UNSUPPORTED,
                   "key_indices is given");
    EXPECT_REFUSAL(s.problem.k.type, EXA_FLOAT8_E4M3, EXA_UNSUPPORTED, "k has type");
    EXPECT_REFUSAL(s.problem.row_max, TENSOR(EXA_FLOAT32, DENSE, 2, 2, 5), EXA_INVALID_VALUE, "row_max is given");
    EXPECT_REFUSAL(s.problem.lse, absent, EXA_INVALID_VALUE, "lse is missing");
    EXPECT_REFUSAL(t.out, absent, EXA_INVALID_VALUE, "tangents.out is missing");
    EXPECT_REFUSAL(t.lse, absent, EXA_INVALID_VALUE, "tangents.lse is missing");
    EXPECT_REFUSAL(t.q.type, EXA_FLOAT16, EXA_INVALID_TYPE, "tangents.q has type");
    EXPECT_REFUSAL(t.lse.type, EXA_BFLOAT16, EXA_INVALID_TYPE, "tangents.lse has type");
    EXPECT_REFUSAL(t.bias.type, EXA_BOOL, EXA_INVALID_TYPE, "tangents.bias has type");
    EXPECT_REFUSAL(t.k, m.t.v, EXA_INVALID_VALUE, "tangents.k has shape");
    EXPECT_REFUSAL(t.bias, TENSOR(EXA_FLOAT32, DENSE, 5, 6), EXA_INVALID_VALUE, "tangents.bias has shape");
    EXPECT_REFUSAL(t.v.data, NULL, EXA_INVALID_VALUE, "tangents.v");
    EXPECT_REFUSAL(t.size, 0, EXA_INVALID_VALUE, "tangents");

    Motion bad = m;
    bad.t.out = p->out;
    EXPECT_FAILURE(run_pass(&bad, NULL, (exa_context){0}), EXA_INVALID_VALUE, "tangents.out at");
    bad = m, bad.s.gradients.dq = m.t.q;
    EXPECT_FAILURE(run_pass(&bad, &bad.s.gradients, (exa_context){0}), EXA_INVALID_VALUE, "dq at");
    bad = m, bad.s.gradients.d_sinks = TENSOR(EXA_FLOAT32, DENSE, 2);
    EXPECT_FAILURE(run_pass(&bad, &bad.s.gradients, (exa_context){0}), EXA_UNSUPPORTED, "d_sinks is given");
    EXPECT_FAILURE(exa_forward_tangent(p, NULL, NULL), EXA_INVALID_VALUE, "tangents");
    EXPECT_FAILURE(exa_backward_tangent(p, NULL, &m.t, NULL), EXA_INVALID_VALUE, "gradients");
    EXPECT_FAILURE(exa_forward_tangent(p, &m.t, NULL), EXA_INVALID_VALUE, "workspace_size");
    for (int32_t n = 0; n < RESULT_COUNT; n++) EXPECT(is_poisoned(result_of(&m, n)));
    free_all_memory();
}

// A packed call's keys may not reach past the columns of the bias's tangent.
static void test_a_narrow_bias_tangent(void) {
    Motion m;
    prepare(&m, (Recipe){EXA_FLOAT32, 1, 1, 1, 20, 20, 8, 8, PACKED}, MOVES_ALL);
    set(&m.s.problem.cu_seqlens, AT(0, 0, 0, 0), 0), set(&m.s.problem.cu_seqlens, AT(0, 0, 0, 1), 20);
    m.t.bias = TENSOR(EXA_FLOAT32, DENSE, 20, 19);
    expect_refusal(&m, EXA_INVALID_VALUE, "cu_seqlens");
    free_all_memory();
}

static void test_an_interrupt(void) {
    const int32_t interrupt = 1;
    Motion m;
    prepare(&m, (Recipe){main_type(), 1, 2, 1, 300, 300, 16, 16, BIAS}, MOVES_ALL);
    run(&m, 1);
    exa_context context = {.threads = 3, .interrupt = &interrupt};
    EXPECT_FAILURE(run_pass(&m, &m.s.gradients, context), EXA_INTERRUPTED, "interrupt");
    EXPECT_FAILURE(run_pass(&m, NULL, context), EXA_INTERRUPTED, "interrupt");
    free_all_memory();
}

int main(void) {
    has_pairs = require_instruction_set();
    test_the_reference();
    test_each_option_and_tangent_alone();
    test_random_combinations();
    test_long_and_wide();
    test_values_that_lie_in_keys();
    test_empty_problems();
    test_rows_that_a_bias_hides_whole();
    test_a_row_with_one_key();
    test_large_scores_of_few_queries();
    test_long_sums();
    test_huge_tangents();
    test_what_is_not_finite();
    test_the_rescue_alone();
    test_the_same_bits_at_any_number_of_threads();
    test_bad_input();
    test_a_narrow_bias_tangent();
    test_an_interrupt();
    return 0;
}
