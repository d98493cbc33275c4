#include "function.h"

#include <float.h>
#include <math.h>

void start_function(Function *f) {
    *f = (Function){.score = {.size = sizeof f->score, .steps = f->steps, .tables = f->tables}};
}

int32_t add_step(Function *f, exa_score_step step) {
    EXPECT(f->score.step_count < EXA_MAX_SCORE_STEPS);
    f->steps[f->score.step_count] = step;
    return f->score.step_count++;
}

int32_t add_lookup(Function *f, exa_tensor table, bool trained, int32_t index) {
    int32_t n = f->score.table_count++;
    EXPECT(n < EXA_MAX_SCORE_LOOKUPS);
    f->tables[n] = table;
    if (trained) f->d_tables[n] = new_tensor(EXA_FLOAT32, one_in(3) ? ODD_STRIDES : DENSE, 3, table.shape);
    return BINARY(f, LOOKUP, index, n);
}

// A step's result, with its derivatives by its first two operands.
typedef struct {
    double value, by[2];
    bool follows[2], is_integer, is_inexact;
} Result;

static Result integer(int64_t n) { return (Result){.value = (int32_t)(uint32_t)n, .is_integer = true}; }
static Result unary(double value, double by) { return (Result){value, {by}, {true}, .is_inexact = true}; }
static Result binary(double value, double by_a, double by_b) {
    return (Result){value, {by_a, by_b}, {true, true}, .is_inexact = true};
}

static Result either(bool first, double a, double b) {
    return (Result){first ? a : b, {1, 1}, .follows = {first, !first}};
}

static Result of_integers(int32_t operation, int64_t m, int64_t n) {
    int64_t quotient = n ? (int64_t)floorl((long double)m / (long double)n) : 0;
    switch (operation) {
    case EXA_OP_ADD: return integer(m + n);
    case EXA_OP_SUBTRACT: return integer(m - n);
    case EXA_OP_MULTIPLY: return integer(m * n);
    case EXA_OP_MINIMUM: return integer(m < n ? m : n);
    case EXA_OP_MAXIMUM: return integer(m > n ? m : n);
    case EXA_OP_ABS: return integer(m < 0 ? -m : m);
    case EXA_OP_FLOOR_DIVIDE: return integer(quotient);
    case EXA_OP_REMAINDER: return integer(n ? m - quotient * n : 0);
    case EXA_OP_AND: return integer(m & n);
    case EXA_OP_OR: return integer(m | n);
    case EXA_OP_XOR: return integer(m ^ n);
    default: EXPECT(operation == EXA_OP_TO_FLOAT); return (Result){.value = (float)m};
    }
}

static double moved(double x, double noise) { return noise == 0 ? x : x * (1 + uniform(-noise, noise)); }

static Result of_floats(int32_t operation, double x, double y, double noise) {
    double z = 0;
    switch (operation) {
    case EXA_OP_ADD: return binary(x + y, 1, 1);
    case EXA_OP_SUBTRACT: return binary(x - y, 1, -1);
    case EXA_OP_MULTIPLY: return binary(x * y, y, x);
    case EXA_OP_DIVIDE: return binary(x / y, 1 / y, -x / y / y);
    case EXA_OP_MINIMUM: return either(isnan(x) || x <= y, x, y);
    case EXA_OP_MAXIMUM: return either(isnan(x) || x >= y, x, y);
    case EXA_OP_ABS: return (Result){fabs(x), {copysign(1, x)}, .follows = {x != 0}};
    case EXA_OP_TO_INTEGER: return integer(isnan(x) ? 0 : (int64_t)fmax(fmin(x, INT32_MAX), INT32_MIN));
    case EXA_OP_FLOOR: return (Result){.value = floor(x)};
    case EXA_OP_SQRT: return unary(sqrt(x), 0.5 / sqrt(x));
    case EXA_OP_EXP: return z = exp(moved(x, noise / 4)), unary(z, z);
    case EXA_OP_LOG: return unary(log(x), 1 / x);
    case EXA_OP_TANH: return z = moved(tanh(x), noise), unary(z, 1 - z * z);
    case EXA_OP_SIGMOID: return z = moved(1 / (1 + exp(-moved(x, noise / 4))), noise), unary(z, z * (1 - z));
    case EXA_OP_SIN: return unary(sin(x), cos(x));
    default: EXPECT(operation == EXA_OP_COS); return unary(cos(x), -sin(x));
    }
}

static int64_t entry_of(const exa_tensor *table, double index) {
    return (int64_t)fmax(fmin(index, (double)table->shape[2] - 1), 0);
}

static Result result_of(const Function *f, const exa_score_step *step, const Result *results, Spot spot, double noise) {
    const int64_t places[] = {spot.batch, spot.head, spot.query, spot.key, spot.query_token, spot.key_token};
    int32_t operation = step->operation;
    if (operation <= EXA_OP_KEY_TOKEN) return integer(places[operation - EXA_OP_BATCH]);
    if (operation == EXA_OP_FLOAT) return (Result){.value = (float)step->constant};
    if (operation == EXA_OP_INTEGER) return integer((int64_t)step->constant);
    double x = results[step->a].value;
    if (operation == EXA_OP_LOOKUP) {
        const exa_tensor *table = &f->tables[step->b];
        double value = get(table, AT(0, spot.batch, spot.head, entry_of(table, x)));
        return (Result){.value = value, .is_integer = table->type == EXA_INT32};
    }
    bool is_unary = operation == EXA_OP_ABS || (operation >= EXA_OP_TO_FLOAT && operation != EXA_OP_DIVIDE);
    double y = is_unary ? 0 : results[step->b].value;
    if (operation >= EXA_OP_LESS && operation <= EXA_OP_EQUAL)
        return integer(operation == EXA_OP_LESS ? x < y : operation == EXA_OP_EQUAL ? x == y : x <= y);
    if (operation != EXA_OP_SELECT)
        return results[step->a].is_integer ? of_integers(operation, (int64_t)x, (int64_t)y)
                                           : of_floats(operation, x, y, noise);
    bool first = results[step->c].value != 0;
    return results[step->a].is_integer ? integer((int64_t)(first ? x : y)) : either(first, x, y);
}

// Within float32's range.
static double in_range(double x) { return fabs(x) > FLT_MAX ? x * INFINITY : fabs(x) < FLT_MIN ? x * 0 : x; }

// Reverse mode, along the branches that were taken.
static void differentiate(const Function *f, const Result *results, int32_t last, double noise, Outcome *outcome) {
    double adjoints[EXA_MAX_SCORE_STEPS] = {0};
    bool reached[EXA_MAX_SCORE_STEPS] = {false};
    adjoints[last] = 1, reached[last] = true;
    for (int32_t n = last; n >= 0; n--) {
        const exa_score_step *step = &f->steps[n];
        if (!reached[n]) continue;
        double size = fabs(results[n].value);
        outcome->is_tame &= size == 0 || (size > 1e-9 && size < 1e9);
        if (step->operation == EXA_OP_SCORE) outcome->slope += adjoints[n];
        if (step->operation == EXA_OP_LOOKUP) {
            outcome->read[outcome->reads].table = step->b, outcome->read[outcome->reads].derivative = adjoints[n];
            outcome->read[outcome->reads++].entry = entry_of(&f->tables[step->b], results[step->a].value);
        }
        for (int32_t i = 0; i < 2; i++) {
            int32_t operand = i ? step->b : step->a;
            if (results[n].follows[i])
                adjoints[operand] += moved(adjoints[n] * results[n].by[i], noise), reached[operand] = true;
        }
    }
}

void evaluate(const Function *f, Spot spot, double score, double noise, Outcome *outcome) {
    Result results[EXA_MAX_SCORE_STEPS];
    outcome->value = outcome->slope = 0, outcome->reads = 0, outcome->is_tame = true;
    int32_t count = f->score.step_count;
    EXPECT(count > 0);
    for (int32_t n = 0; n < count; n++) {
        const exa_score_step *step = &f->steps[n];
        Result *result = &results[n];
        *result = step->operation == EXA_OP_SCORE ? (Result){.value = score} : result_of(f, step, results, spot, noise);
        if (result->is_inexact) result->value = in_range(moved(result->value, noise));
        outcome->value = result->value;
    }
    differentiate(f, results, count - 1, noise, outcome);
}
