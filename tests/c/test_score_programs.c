// Score programs: each operation and random programs against float64, their fast forms, and refusals.
#include "scene.h"

#include "core/check.h"
#include "core/score.h"

#include <float.h>

enum { PROBE_BATCH = 2, PROBE_HEADS = 2, PROBE_ROWS = 75, TRIALS = 12 };

// How far a correct float32 operation may be off.
#define NOISE 4e-7

// A call in which row i sees key i + offset alone, with a bias as its score. The row's maximum is then the function's
// value. Its LSE has the gradient 1, so the bias's gradient is the slope.
typedef struct {
    Scene scene;
    const Function *function;
    int64_t compared, sharply;
} Probe;

static void start_probe(Probe *probe, const Function *f) {
    Scene *s = &probe->scene;
    make_scene(s,
               (Recipe){EXA_FLOAT32, PROBE_BATCH, PROBE_HEADS, 1, PROBE_ROWS, PROBE_ROWS + 3, 1, 1, D_LSE | ROW_MAX});
    exa_problem *p = &s->problem;
    p->has_window = 1, p->score = &f->score, probe->function = f, probe->compared = probe->sharply = 0;
    p->bias = TENSOR(EXA_FLOAT32, DENSE, PROBE_BATCH, PROBE_HEADS, PROBE_ROWS, 1);
    s->gradients.d_bias = TENSOR(EXA_FLOAT32, DENSE, PROBE_BATCH, PROBE_HEADS, PROBE_ROWS, 1);
    s->gradients.d_tables = f->d_tables;
    fill_uniform(&p->q, 0, 0), fill_uniform(&s->gradients.d_out, 0, 0), fill_uniform(&s->gradients.d_lse, 1, 1);
    fill_uniform(&p->bias, -4, 4);
}

static double gap_between(double a, double b) {
    return a == b || (isnan(a) && isnan(b)) ? 0 : isfinite(a - b) ? fabs(a - b) : INFINITY;
}

// The exact outcome, and in the same form the error that float32 may leave in it.
static void evaluate_with_errors(const Function *f, Spot spot, double score, Outcome *exact, Outcome *error) {
    evaluate(f, spot, score, 0, exact);
    *error = (Outcome){.is_tame = exact->is_tame};
    for (int trial = 0; trial < TRIALS; trial++) {
        Outcome noisy;
        evaluate(f, spot, score, NOISE, &noisy);
        error->value = fmax(error->value, 4 * gap_between(noisy.value, exact->value));
        error->slope = fmax(error->slope, 4 * gap_between(noisy.slope, exact->slope));
        error->is_tame &= noisy.is_tame && noisy.reads == exact->reads;
        for (int32_t n = 0; n < exact->reads && error->is_tame; n++) {
            double *worst = &error->read[n].derivative;
            *worst = fmax(*worst, 4 * gap_between(noisy.read[n].derivative, exact->read[n].derivative));
            error->is_tame &= noisy.read[n].entry == exact->read[n].entry;
        }
    }
}

static void compare(Probe *probe, const char *what, int64_t n, double found, double exact, double error) {
    // Sines and cosines are as good as this in absolute terms, and derivatives that cancel may be summed in any order.
    EXPECT_THAT(gap_between(found, exact) <= error + (isfinite(exact) ? 1e-6 * (fabs(exact) + 1e-2) : 0),
                "%s %d is %.9g, not %.9g within %.2g", what, (int)n, found, exact, error);
    probe->compared++, probe->sharply += isfinite(exact) && error <= 1e-4 * fmax(fabs(exact), 1);
}

// The core's own interpreter, which the rescue runs.
static void compare_scalar(Probe *probe, const Score *checked, int64_t n, const Outcome *exact, const Outcome *error) {
    const exa_tensor *bias = &probe->scene.problem.bias;
    Index at = nth_index(bias, n);
    Site site = {(int32_t)at.i[0], (int32_t)at.i[1], (int32_t)at.i[2], (int32_t)at.i[2] + 3, 0, 0};
    float score = (float)get(bias, at);
    uint32_t slope = 0;
    float value = run_program(checked, checked->value, site, score, NULL);
    compare(probe, "scalar value", n, value, exact->value, error->value);
    EXPECT(bits_of(run_program(checked, checked->sloped, site, score, &slope)) == bits_of(value) || isnan(value));
    if (error->is_tame && isfinite(exact->slope))
        compare(probe, "scalar slope", n, float_of(slope), exact->slope, error->slope);
}

static void check_score(const Scene *s, Score *checked) {
    Operand operands[PROBLEM_OPERANDS];
    Call call = {.runs = true, .operands = operands};
    Problem problem;
    EXPECT_OK(exa_check_problem(&call, &s->problem, &s->gradients, &problem));
    EXPECT_OK(exa_check_score(&call, s->problem.score, s->gradients.d_tables, checked));
}

static void run_probe(Probe *probe) {
    const Scene *s = &probe->scene;
    const Function *f = probe->function;
    static Score checked;
    check_score(s, &checked);
    run_both_passes(s, (exa_context){.threads = 1});
    exa_tensor sums[EXA_MAX_SCORE_LOOKUPS], errors[EXA_MAX_SCORE_LOOKUPS];
    for (int32_t t = 0; t < f->score.table_count; t++)
        sums[t] = zeros_like(&f->d_tables[t]), errors[t] = zeros_like(&f->d_tables[t]);
    bool is_tame = true;
    for (int64_t n = 0; n < count_elements(&s->problem.bias); n++) {
        Index at = nth_index(&s->problem.bias, n);
        Spot spot = {at.i[0], at.i[1], at.i[2], at.i[2] + 3, at.i[2], at.i[2] + 3};
        Outcome exact, error;
        evaluate_with_errors(f, spot, get(&s->problem.bias, at), &exact, &error);
        compare_scalar(probe, &checked, n, &exact, &error);
        double value = get(&s->row_max, nth_index(&s->row_max, n)), slope = get(&s->gradients.d_bias, at);
        compare(probe, "value", n, value, exact.value == INFINITY ? NAN : exact.value, error.value);
        if (value == -INFINITY) {
            EXPECT(slope == 0);
            continue;
        }
        is_tame &= error.is_tame;
        if (error.is_tame && isfinite(exact.slope)) compare(probe, "slope", n, slope, exact.slope, error.slope);
        for (int32_t r = 0; r < exact.reads; r++) {
            Index entry = AT(0, spot.batch, spot.head, exact.read[r].entry);
            int32_t t = exact.read[r].table;
            if (!sums[t].type) continue;
            add(&sums[t], entry, exact.read[r].derivative);
            add(&errors[t], entry, error.read[r].derivative + 1e-6 * fabs(exact.read[r].derivative));
        }
    }
    for (int32_t t = 0; t < f->score.table_count && is_tame; t++)
        for (int64_t n = 0; n < count_elements(&sums[t]); n++) {
            Index entry = nth_index(&sums[t], n);
            if (isfinite(get(&sums[t], entry)))
                compare(probe, "gradient", n, get(&f->d_tables[t], entry), get(&sums[t], entry),
                        get(&errors[t], entry));
        }
}

static double hostile_float(void) {
    static const double values[] = {0,     1,    0.5,  2.5,     0.625,    1e-30,    1e-5,      87,     88.5,
                                    88.72, 89,   110,  FLT_MAX, 0x1p-126, 0x1p23,   8388607.5, 0x1p31, 2147483520,
                                    1e6,   1e20, M_PI, M_PI_2,  M_SQRT2,  INFINITY, NAN};
    double size = one_in(2) ? values[between(0, COUNT(values) - 1)] : exp(uniform(-6, one_in(2) ? 3 : 16));
    return one_in(2) ? size : -size;
}

static int64_t hostile_integer(void) {
    return one_in(2) ? ONE_OF(0, 1, -1, 2, -7, INT32_MAX, INT32_MIN, INT32_MIN + 1, (1 << 24) + 1)
                     : between(INT32_MIN, INT32_MAX) >> between(0, 30);
}

// One entry for each row of a probe.
static int32_t add_operand(Function *f, bool is_integer, bool is_hostile) {
    exa_tensor table = TENSOR(is_integer ? EXA_INT32 : EXA_FLOAT32, DENSE, PROBE_BATCH, PROBE_HEADS, PROBE_ROWS);
    fill_uniform(&table, is_integer ? -9 : 0.1, 9);
    for (int64_t n = 0; is_hostile && n < count_elements(&table); n++)
        set(&table, nth_index(&table, n), is_integer ? (double)hostile_integer() : hostile_float());
    return add_lookup(f, table, !is_integer, INPUT(f, QUERY));
}

static bool takes(int32_t operation, bool is_integer) {
    return operation <= EXA_OP_SELECT || is_integer == (operation <= EXA_OP_TO_FLOAT);
}

static bool gives_integer(int32_t operation, bool takes_integers) {
    if ((operation >= EXA_OP_LESS && operation <= EXA_OP_EQUAL) || operation == EXA_OP_TO_INTEGER) return true;
    return takes_integers && operation != EXA_OP_TO_FLOAT;
}

// A float holds half of an integer exactly, so that takes two probes.
static void check_operation(int32_t operation, bool of_integers, bool is_hostile, bool shows_low_half) {
    describe("operation %d, of integers %d, hostile %d", operation, of_integers, is_hostile);
    Function f;
    start_function(&f);
    int32_t a = add_operand(&f, of_integers, is_hostile), b = add_operand(&f, of_integers, is_hostile);
    int32_t result = add_step(&f, (exa_score_step){operation, a, b, add_operand(&f, true, true), 0});
    if (gives_integer(operation, of_integers))
        UNARY(&f, TO_FLOAT, BINARY(&f, AND, result, WHOLE(&f, shows_low_half ? 0xFFFF : -0x10000)));
    Probe probe;
    start_probe(&probe, &f);
    run_probe(&probe);
    EXPECT(probe.sharply > probe.compared / 3);
    free_all_memory();
}

static void test_each_operation(void) {
    for (int32_t operation = EXA_OP_ADD; operation <= EXA_OP_COS; operation++)
        for (int kind = 0; kind < 8; kind++)
            if (takes(operation, kind & 1)) check_operation(operation, kind & 1, kind & 2, kind & 4);
}

typedef struct {
    int32_t steps[2][EXA_MAX_SCORE_STEPS], counts[2]; // floats, and integers
} Pool;

static void keep(Pool *pool, bool is_integer, int32_t step) {
    pool->steps[is_integer][pool->counts[is_integer]++] = step;
}

// Recent steps are likelier, so that most steps reach the result.
static int32_t pick(const Pool *pool, bool is_integer) {
    int32_t last = pool->counts[is_integer] - 1;
    return pool->steps[is_integer][between(one_in(3) ? 0 : max32(last - 1, 0), last)];
}

static void add_random_step(Function *f, Pool *pool) {
    int32_t operation = (int32_t)(one_in(3) ? between(EXA_OP_ADD, EXA_OP_MULTIPLY) : between(EXA_OP_BATCH, EXA_OP_COS));
    bool is_integer = one_in(3);
    if (operation <= EXA_OP_INTEGER) {
        is_integer = operation != EXA_OP_FLOAT;
        double constant = is_integer ? (double)between(-9, 40) : uniform(-3, 3);
        keep(pool, is_integer, add_step(f, (exa_score_step){operation, .constant = constant}));
    } else if (operation == EXA_OP_LOOKUP && f->score.table_count < EXA_MAX_SCORE_LOOKUPS) {
        exa_tensor table = TENSOR(is_integer ? EXA_INT32 : EXA_FLOAT32, one_in(2) ? DENSE : ODD_STRIDES,
                                  ONE_OF(1, PROBE_BATCH), ONE_OF(1, PROBE_HEADS), between(1, 90));
        fill_uniform(&table, is_integer ? -20 : -3, is_integer ? 20 : 3);
        keep(pool, is_integer, add_lookup(f, table, !is_integer, pick(pool, true)));
    } else if (operation != EXA_OP_LOOKUP) {
        is_integer ^= !takes(operation, is_integer);
        exa_score_step step = {operation, pick(pool, is_integer), pick(pool, is_integer), pick(pool, true), 0};
        if (operation == EXA_OP_SQRT || operation == EXA_OP_LOG) step.a = UNARY(f, ABS, step.a);
        keep(pool, gives_integer(operation, is_integer), add_step(f, step));
    }
}

static void test_random_programs(void) {
    int64_t compared = 0, sharply = 0;
    for (int n = 0; n < count_cases(250); n++) {
        describe("program %d", n);
        seed_random((uint64_t)n);
        Function f;
        Pool pool = {0};
        start_function(&f);
        keep(&pool, true, INPUT(&f, KEY)), keep(&pool, false, add_operand(&f, false, false));
        keep(&pool, true, INPUT(&f, QUERY)), keep(&pool, false, INPUT(&f, SCORE));
        for (int64_t steps = one_in(5) ? EXA_MAX_SCORE_STEPS - 2 : between(5, 40); f.score.step_count < steps;)
            add_random_step(&f, &pool);
        BINARY(&f, ADD, pick(&pool, false), pool.steps[0][pool.counts[0] - 1]);
        Probe probe;
        start_probe(&probe, &f);
        run_probe(&probe);
        compared += probe.compared, sharply += probe.sharply;
        free_all_memory();
    }
    EXPECT_THAT(sharply > compared / 4 * 3, "only %d of %d comparisons were sharp", (int)sharply, (int)compared);
}

// The slope is 0 on the flat side, although the derivative of a root or a logarithm is infinite there.
static void test_flat_side_of_a_root(void) {
    for (int through_logarithm = 0; through_logarithm < 2; through_logarithm++) {
        describe("the root of a clamped score, %d", through_logarithm);
        Function f;
        start_function(&f);
        int32_t clamped = BINARY(&f, MAXIMUM, INPUT(&f, SCORE), NUMBER(&f, 0));
        if (through_logarithm) UNARY(&f, EXP, BINARY(&f, MULTIPLY, UNARY(&f, LOG, clamped), NUMBER(&f, 0.5)));
        else UNARY(&f, SQRT, clamped);
        Probe probe;
        start_probe(&probe, &f);
        run_probe(&probe);
        const Scene *s = &probe.scene;
        for (int64_t n = 0; n < count_elements(&s->problem.bias); n++) {
            Index at = nth_index(&s->problem.bias, n);
            EXPECT(get(&s->problem.bias, at) > 0 || get(&s->gradients.d_bias, at) == 0);
        }
        free_all_memory();
    }
}

// Chains as long as a function may be, which need few slots. Two operations take too many instructions for that.
static void test_longest_chains(void) {
    static const int32_t operations[] = {EXA_OP_TANH, EXA_OP_SIGMOID, EXA_OP_COS,     EXA_OP_SQRT,     EXA_OP_ABS,
                                         EXA_OP_ADD,  EXA_OP_DIVIDE,  EXA_OP_MINIMUM, EXA_OP_REMAINDER};
    for (size_t n = 0; n < COUNT(operations); n++) {
        describe("a chain of operation %d", operations[n]);
        Function f;
        start_function(&f);
        bool of_integers = operations[n] == EXA_OP_REMAINDER;
        int32_t other = of_integers ? INPUT(&f, KEY) : UNARY(&f, EXP, UNARY(&f, SIGMOID, INPUT(&f, SCORE))), x = other;
        int32_t steps = operations[n] == EXA_OP_ABS || operations[n] == EXA_OP_SQRT ? 48 : EXA_MAX_SCORE_STEPS;
        while (f.score.step_count < steps - of_integers)
            x = add_step(&f, (exa_score_step){operations[n], x, other, 0, 0});
        if (of_integers) UNARY(&f, TO_FLOAT, x);
        Probe probe;
        start_probe(&probe, &f);
        run_probe(&probe);
        free_all_memory();
    }
}

static void expect_refusal(const Function *f, bool backward, exa_status status, const char *start) {
    describe("%s", start);
    Probe probe;
    start_probe(&probe, f);
    Scene *s = &probe.scene;
    exa_context context = {.size = sizeof context, .workspace = new_memory(1 << 22), .workspace_size = 1 << 22};
    EXPECT_FAILURE(backward ? exa_backward(&s->problem, &s->gradients, &context) : exa_forward(&s->problem, &context),
                   status, start);
    EXPECT(outputs_are_poisoned(s));
}

// Each link of a chain is needed again after its end.
static void hold_values(Function *f, int32_t count) {
    start_function(f);
    int32_t x = INPUT(f, SCORE);
    for (int32_t n = 0; n <= count; n++) x = UNARY(f, SIN, x);
    for (int32_t n = count; n > 0; n--) x = BINARY(f, ADD, x, n);
}

static void test_programs_past_the_limits(void) {
    Function f;
    Probe probe;
    describe("the most values at once");
    hold_values(&f, 16), start_probe(&probe, &f), run_probe(&probe);
    hold_values(&f, 17), expect_refusal(&f, false, EXA_UNSUPPORTED, "score is too long");
    hold_values(&f, 47), expect_refusal(&f, true, EXA_UNSUPPORTED, "score is too long");

    start_function(&f);
    int32_t x = INPUT(&f, SCORE);
    for (int n = 0; n < EXA_MAX_SCORE_LOOKUPS; n++) x = BINARY(&f, DIVIDE, x, add_operand(&f, false, false));
    while (f.score.step_count < EXA_MAX_SCORE_STEPS) x = UNARY(&f, ABS, x);
    expect_refusal(&f, true, EXA_UNSUPPORTED, "score is too long");

    start_function(&f);
    add_operand(&f, false, false);
    for (int n = 0; n < EXA_MAX_SCORE_LOOKUPS; n++) BINARY(&f, LOOKUP, 0, 0);
    expect_refusal(&f, false, EXA_UNSUPPORTED, "score has more than 16 lookups");
    free_all_memory();
}

// Steps 0 and 1 are the query and a table's float, 2 is the score, and 3 their sum.
#define REFUSE(change, backward, status, start)                                                                        \
    (start_function(&f), add_operand(&f, false, false), BINARY(&f, ADD, 1, INPUT(&f, SCORE)), change,                  \
     expect_refusal(&f, backward, status, start), free_all_memory())

static void test_malformed_programs(void) {
    Function f;
    REFUSE(f.score.size = 0, false, EXA_INVALID_VALUE, "score");
    REFUSE(f.score.step_count = 0, false, EXA_INVALID_VALUE, "score has 0 steps");
    REFUSE(f.score.step_count = EXA_MAX_SCORE_STEPS + 1, false, EXA_UNSUPPORTED, "score has 97 steps");
    REFUSE(f.score.table_count = -1, false, EXA_INVALID_VALUE, "score has -1 tables");
    REFUSE(f.score.table_count = EXA_MAX_SCORE_LOOKUPS + 1, false, EXA_UNSUPPORTED, "score has 17 tables");
    REFUSE(f.score.steps = NULL, false, EXA_INVALID_VALUE, "score.steps is NULL");
    REFUSE(f.score.tables = NULL, false, EXA_INVALID_VALUE, "score.tables is NULL");
    REFUSE(f.steps[3].operation = 0, false, EXA_INVALID_VALUE, "score.steps[3] has operation 0");
    REFUSE(f.steps[3].operation = EXA_OP_COS + 1, false, EXA_INVALID_VALUE, "score.steps[3] has operation 37");
    REFUSE(f.steps[3].a = 3, false, EXA_INVALID_VALUE, "score.steps[3].a is 3");
    REFUSE(f.steps[3].b = -1, false, EXA_INVALID_VALUE, "score.steps[3].b is -1");
    REFUSE(f.steps[3].b = 0, false, EXA_INVALID_TYPE, "score.steps[3].b must be a float");
    REFUSE(f.steps[3].operation = EXA_OP_XOR, false, EXA_INVALID_TYPE, "score.steps[3].a must be an integer");
    REFUSE(STEP(&f, SELECT, .a = 1, .b = 2, .c = 3), false, EXA_INVALID_TYPE, "score.steps[4].c must be an integer");
    REFUSE(BINARY(&f, LOOKUP, 2, 0), false, EXA_INVALID_TYPE, "score.steps[4].a must be an integer");
    REFUSE(f.steps[1].b = 1, false, EXA_INVALID_VALUE, "score.steps[1] reads table 1");
    REFUSE(WHOLE(&f, 0.5), false, EXA_INVALID_VALUE, "score.steps[4] has the constant 0.5");
    REFUSE(WHOLE(&f, 0x1p31), false, EXA_INVALID_VALUE, "score.steps[4] has the constant");
    REFUSE(WHOLE(&f, NAN), false, EXA_INVALID_VALUE, "score.steps[4] has the constant");
    REFUSE(INPUT(&f, HEAD), false, EXA_INVALID_TYPE, "score ends in an integer");
    REFUSE(f.tables[0].type = EXA_FLOAT16, false, EXA_INVALID_TYPE, "score.tables[0]");
    REFUSE(f.tables[0].shape[2] = 0, false, EXA_INVALID_VALUE, "score.tables[0]");
    REFUSE(f.tables[0].shape[1] = 3, false, EXA_INVALID_VALUE, "score.tables[0]");
    REFUSE(f.tables[0] = (exa_tensor){0}, false, EXA_INVALID_VALUE, "score.tables[0]");
    REFUSE(f.tables[0].type = EXA_INT32, true, EXA_INVALID_TYPE, "d_tables[0] is given");
    REFUSE(f.d_tables[0].shape[0] = 1, true, EXA_INVALID_VALUE, "d_tables[0] has shape");
    REFUSE(f.d_tables[0] = f.tables[0], true, EXA_INVALID_VALUE, "d_tables[0]");
}

// A form must give what the program does, whatever the order and the signs of its terms.
static void test_fast_forms(void) {
    for (int n = 0; n < 200; n++) {
        describe("form %d", n);
        Function f;
        start_function(&f);
        int32_t i = INPUT(&f, QUERY), j = INPUT(&f, KEY), x = INPUT(&f, SCORE);
        int32_t indices[] = {one_in(2) ? i : WHOLE(&f, 2), j, BINARY(&f, ADD, BINARY(&f, SUBTRACT, i, j), WHOLE(&f, 5)),
                             BINARY(&f, ADD, add_operand(&f, true, false), BINARY(&f, LOOKUP, j, 0))};
        if (one_in(2)) x = BINARY(&f, MULTIPLY, add_operand(&f, false, false), x);
        if (one_in(2)) x = BINARY(&f, MULTIPLY, x, NUMBER(&f, uniform(-2, 2)));
        for (int64_t t = 0, first = between(0, 3); t < 4; t++) {
            if (one_in(3)) continue;
            exa_tensor table = TENSOR(EXA_FLOAT32, DENSE, 1, PROBE_HEADS, 20);
            fill_uniform(&table, -2, 2);
            int32_t term = add_lookup(&f, table, false, indices[(first + t) % 4]), swaps = one_in(2);
            x = add_step(&f, (exa_score_step){one_in(2) ? EXA_OP_ADD : EXA_OP_SUBTRACT, swaps ? term : x,
                                              swaps ? x : term, 0, 0});
        }
        bool has_form = !one_in(4);
        if (has_form) f.score.step_count = x + 1;
        else add_step(&f, (exa_score_step){(int32_t)ONE_OF(EXA_OP_ADD, EXA_OP_MULTIPLY, EXA_OP_TANH), x, x, 0, 0});
        Probe probe;
        start_probe(&probe, &f);
        static Score checked;
        check_score(&probe.scene, &checked);
        const FastForm *form = &checked.form;
        EXPECT(form->matches == has_form);
        Site site = {1, 1, (int32_t)between(0, 25), (int32_t)between(0, 25), 0, 0};
        uint32_t read[TERMS] = {0};
        double sum = 0.75 * form->factors[GAINS_TERM];
        for (int32_t t = TERMS - 1; t >= 0 && has_form; t--) {
            if (form->lookups[t] < 0) continue;
            read[t] =
                look_up(&checked.lookups[form->lookups[t]], site, (int32_t)(read[PAIR_ROW_TERM] + read[PAIR_KEY_TERM]));
        }
        if (form->lookups[GAINS_TERM] >= 0) sum *= float_of(read[GAINS_TERM]);
        for (int32_t t = ROW_TERM; t <= PAIR_TERM; t++) sum += form->factors[t] * float_of(read[t]);
        Outcome exact;
        evaluate(&f, (Spot){1, 1, site.query, site.key, site.query, site.key}, 0.75, 0, &exact);
        EXPECT(!has_form || fabs(sum - exact.value) < 1e-5);
        free_all_memory();
    }
}

// Only a term that is added hides the keys at which it is -inf.
static void test_masks_in_the_fast_form(void) {
    for (int kind = 0; kind < 4; kind++) {
        describe("mask %d", kind);
        Function f;
        start_function(&f);
        int32_t term = add_operand(&f, false, false), other = add_operand(&f, false, false),
                hidden = NUMBER(&f, -INFINITY);
        int32_t sum =
            add_step(&f, (exa_score_step){kind == 1 ? EXA_OP_SUBTRACT : EXA_OP_ADD, INPUT(&f, SCORE), term, 0, 0});
        int32_t hides = BINARY(&f, EQUAL, kind == 2 ? other : term, hidden);
        STEP(&f, SELECT, .a = kind == 3 ? NUMBER(&f, -1e9) : hidden, .b = sum, .c = hides);
        Probe probe;
        start_probe(&probe, &f);
        static Score checked;
        check_score(&probe.scene, &checked);
        EXPECT(checked.form.matches == (kind == 0));
        free_all_memory();
    }
}

int main(void) {
    require_instruction_set();
    test_each_operation();
    test_flat_side_of_a_root();
    test_longest_chains();
    test_programs_past_the_limits();
    test_malformed_programs();
    test_fast_forms();
    test_masks_in_the_fast_form();
    test_random_programs();
    return 0;
}
