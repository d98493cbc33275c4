// A score function after its checks: programs for a small register machine, and the fast form if it has that. The
// core differentiates the function, so a back end only runs what it is given.
#ifndef EXA_CORE_SCORE_H
#define EXA_CORE_SCORE_H

#include "core/exact_sum.h"
#include "core/problem.h"

// What an index follows, besides its offset.
typedef enum { ALONG_NOTHING, ALONG_QUERY, ALONG_KEY, ALONG_DISTANCE /* query - key */, ALONG_VALUE } Along;

// A table, as one step reads it.
typedef struct {
    View table; // float32 or int32 (BATCH, HEAD, COLUMN)
    int32_t entries;
    int32_t along, offset; // the offset is at most EXA_MAX_LENGTH in size
    bool in_tokens;        // the query or the key counts from the start of the packed tensor
    int32_t gradient;      // in the score's list, or -1
} Lookup;

// Each operation, with its result in terms of its operands, which are the floats x and y or the integers m and n.
#define EACH_OPERATION(DO)                                                                                             \
    DO(COPY, a)                                                                                                        \
    DO(ADD, bits_of(x + y))                                                                                            \
    DO(SUBTRACT, bits_of(x - y))                                                                                       \
    DO(MULTIPLY, bits_of(PRODUCT(x, y)))                                                                               \
    DO(DIVIDE, bits_of(QUOTIENT(x, y)))                                                                                \
    DO(MINIMUM, x != x || x <= y ? a : b)                                                                              \
    DO(MAXIMUM, x != x || x >= y ? a : b)                                                                              \
    DO(LESS, x < y)                                                                                                    \
    DO(LESS_EQUAL, x <= y)                                                                                             \
    DO(EQUAL, x == y)                                                                                                  \
    DO(FLOOR, bits_of(floorf(x)))                                                                                      \
    DO(SQRT, bits_of(square_root(x)))                                                                                  \
    DO(EXP, bits_of(expf(x)))                                                                                          \
    DO(LOG, bits_of(logf(x)))                                                                                          \
    DO(TANH, bits_of(tanhf(x)))                                                                                        \
    DO(SIGMOID, bits_of(QUOTIENT(1, 1 + expf(-x))))                                                                    \
    DO(SIN, bits_of(wave(x, false)))                                                                                   \
    DO(COS, bits_of(wave(x, true)))                                                                                    \
    DO(TO_INTEGER, (uint32_t)saturated(x))                                                                             \
    DO(TO_FLOAT, bits_of((float)m))                                                                                    \
    DO(ADD_INTEGERS, a + b)                                                                                            \
    DO(SUBTRACT_INTEGERS, a - b)                                                                                       \
    DO(MULTIPLY_INTEGERS, (a * b))                                                                                     \
    DO(FLOOR_DIVIDE, floor_quotient(m, n))                                                                             \
    DO(MINIMUM_OF_INTEGERS, m < n ? a : b)                                                                             \
    DO(MAXIMUM_OF_INTEGERS, m > n ? a : b)                                                                             \
    DO(LESS_INTEGER, m < n)                                                                                            \
    DO(LESS_EQUAL_INTEGER, m <= n)                                                                                     \
    DO(EQUAL_INTEGERS, m == n)                                                                                         \
    DO(AND, (a & b))                                                                                                   \
    DO(OR, a | b)                                                                                                      \
    DO(XOR, a ^ b)

#define LIST_CODE(name, result) name##_CODE,
typedef enum {
    EACH_OPERATION(LIST_CODE) //
    SELECT_CODE,              // a if c is not 0, else b
    LOOKUP_CODE,              // the constant names it; only one ALONG_VALUE reads a
    PLACE_CODE,               // the integer that the constant names: an exa_operation from BATCH to KEY_TOKEN
} Code;

// An operand is a slot, or one of these. A result that only the next instruction reads goes NOWHERE.
enum { MOST_SLOTS = 32, THE_PREVIOUS = MOST_SLOTS, THE_SCORE, THE_CONSTANT, NOWHERE };

typedef struct __attribute__((aligned(8))) {
    uint32_t code : 8, to : 6, a : 6, b : 6, c : 6; // unused operands are NOWHERE; `to` may be an operand's slot
    uint32_t constant;
} Instruction;

// It has at least one instruction, whose last gives the first result.
typedef struct {
    int32_t first, end;
    int32_t second; // the slot that holds the second result at the end, or NOWHERE
} Program;

// gain * gains[i] * score + row[i] + key[j] + distance[i - j] + pair[pair_row[i] + pair_key[j]], each term optional.
// Where an added term is -inf, the function may hide a score whose sum is NaN.
enum { GAINS_TERM, ROW_TERM, KEY_TERM, DISTANCE_TERM, PAIR_TERM, PAIR_ROW_TERM, PAIR_KEY_TERM, TERMS };
typedef struct {
    bool matches;
    int8_t lookups[TERMS]; // or -1. Those of a row may be ALONG_NOTHING
    float factors[TERMS];  // the gain, and then the signs
} FastForm;

typedef struct {
    View view; // float32, shaped like the table
    int32_t batch, heads, entries;
    int64_t first_sum; // its sums are dense, and follow those of the gradient before
} TableGradient;

enum { MOST_INSTRUCTIONS = 768 };

struct Score {
    FastForm form;
    Program value;     // the new score; it uses only the first half of the slots
    Program sloped;    // backward: the same, and second its derivative by the old score
    ExactSums *sums;   // backward: a back end sets it, and clears them
    int64_t sum_count; // of all gradients
    int32_t lookup_count, gradient_count, instruction_count;
    int32_t slots; // that any program uses
    Lookup lookups[EXA_MAX_SCORE_LOOKUPS];
    // For a lookup with a gradient: the new score's derivative by what it reads, and second its index if ALONG_VALUE.
    Program partials[EXA_MAX_SCORE_LOOKUPS];
    TableGradient gradients[EXA_MAX_SCORE_LOOKUPS];
    Instruction instructions[MOST_INSTRUCTIONS];
};

// A GPU's exact ones call functions, which would serialize a kernel's products.
#ifdef __CUDACC__
#define PRODUCT __fmul_rn
SHARED float square_root(float x) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

SHARED float wave(float x, bool is_cosine) {
    float turns = rintf(x * 0.159154943F);
    x = fmaf(turns, 1.74845553e-7F, fmaf(turns, -6.28318548F, x));
    return is_cosine ? __cosf(x) : __sinf(x);
}

SHARED int32_t saturated(float x) { return __float2int_rz(x); }
#else
#define PRODUCT(a, b) ((a) * (b))
SHARED float square_root(float x) { return sqrtf(x); }
SHARED float wave(float x, bool is_cosine) { return is_cosine ? cosf(x) : sinf(x); }
SHARED int32_t saturated(float x) { return x != x ? 0 : x >= 0x1p31F ? INT32_MAX : (int32_t)fmaxf(x, -0x1p31F); }
#endif

SHARED uint32_t floor_quotient(int32_t m, int32_t n) {
    if (n == 0 || n == -1) return (uint32_t)m * (uint32_t)n;
    return (uint32_t)(m / n - (m % n != 0 && (m < 0) != (n < 0)));
}

#define RETURN_RESULT(name, result)                                                                                    \
    case name##_CODE: return result;
SHARED uint32_t apply_operation(uint32_t code, uint32_t a, uint32_t b) {
    float x = float_of(a), y = float_of(b);
    int32_t m = (int32_t)a, n = (int32_t)b;
    switch (code) {
        EACH_OPERATION(RETURN_RESULT)
    default: return 0;
    }
}

// One score's place. The query and the key count within the sequence, which starts at `q_start` and `k_start`.
typedef struct {
    int32_t batch, head, query, key, q_start, k_start;
} Site;

SHARED int32_t place_at(Site at, uint32_t operation) {
    if (operation == EXA_OP_BATCH || operation == EXA_OP_HEAD) return operation == EXA_OP_HEAD ? at.head : at.batch;
    if (operation == EXA_OP_QUERY || operation == EXA_OP_KEY) return operation == EXA_OP_KEY ? at.key : at.query;
    return operation == EXA_OP_KEY_TOKEN ? at.k_start + at.key : at.q_start + at.query;
}

// Before it is clamped. Only a lookup ALONG_VALUE reads `value`.
SHARED int64_t lookup_index(const Lookup *lookup, Site at, int32_t value) {
    int64_t query = at.query + (lookup->in_tokens ? at.q_start : 0),
            key = at.key + (lookup->in_tokens ? at.k_start : 0);
    if (lookup->along == ALONG_VALUE) return value;
    return lookup->offset + (lookup->along & ALONG_QUERY ? query : 0) +
           (lookup->along == ALONG_KEY        ? key
            : lookup->along == ALONG_DISTANCE ? -key
                                              : 0);
}

SHARED uint32_t look_up(const Lookup *lookup, Site at, int32_t value) {
    int32_t entry = clamp(lookup_index(lookup, at, value), 0, lookup->entries - 1);
    return ((const uint32_t *)lookup->table.data)[index_of(&lookup->table, at.batch, at.head, 0, entry)];
}

// One score at a time, for code that need not be fast. `second` may be NULL.
SHARED float run_program(const Score *score, Program program, Site at, float old_score, uint32_t *second) {
    uint32_t values[NOWHERE + 1];
    values[THE_SCORE] = bits_of(old_score), values[NOWHERE] = values[THE_PREVIOUS] = 0;
    ROLLED_FOR (int32_t n = program.first; n < program.end; n++) {
        Instruction now = score->instructions[n];
        values[THE_CONSTANT] = now.constant;
        uint32_t a = values[now.a], b = values[now.b];
        if (now.code == SELECT_CODE) a = values[now.c] ? a : b;
        else if (now.code == LOOKUP_CODE) a = look_up(&score->lookups[now.constant], at, (int32_t)a);
        else if (now.code == PLACE_CODE) a = (uint32_t)place_at(at, now.constant);
        else a = apply_operation(now.code, a, b);
        values[now.to] = values[THE_PREVIOUS] = a;
    }
    if (second) *second = values[program.second];
    return float_of(values[THE_PREVIOUS]);
}

// Which of the sums takes a lookup's share of the gradient. `index` need not be clamped.
SHARED int64_t sum_of_entry(const Score *score, const Lookup *lookup, int32_t batch, int32_t head, int64_t index) {
    const TableGradient *gradient = &score->gradients[lookup->gradient];
    int64_t plane = (int64_t)(gradient->batch > 1 ? batch : 0) * gradient->heads + (gradient->heads > 1 ? head : 0);
    return gradient->first_sum + plane * gradient->entries + clamp(index, 0, gradient->entries - 1);
}

// Writes the n-th of all sums to its gradient.
SHARED void finish_sum(const Score *score, int64_t n) {
    const TableGradient *gradient = score->gradients + score->gradient_count - 1;
    while (gradient->first_sum > n) gradient--;
    int64_t own = n - gradient->first_sum, plane = own / gradient->entries;
    *(float *)element(&gradient->view, plane / gradient->heads, plane % gradient->heads, 0, own % gradient->entries) =
        round_exact_sum(score->sums, (uint64_t)n);
}

#endif
