// Score functions for tests: writing their steps, and what those mean in float64. Nothing here is the library's code.
#ifndef EXA_TESTS_FUNCTION_H
#define EXA_TESTS_FUNCTION_H

#include "tensors.h"

typedef struct {
    exa_score score;
    exa_score_step steps[EXA_MAX_SCORE_STEPS];
    exa_tensor tables[EXA_MAX_SCORE_LOOKUPS], d_tables[EXA_MAX_SCORE_LOOKUPS];
} Function;

void start_function(Function *f);
// These return the new step's number.
int32_t add_step(Function *f, exa_score_step step);
#define STEP(f, name, ...) add_step(f, (exa_score_step){.operation = EXA_OP_##name, __VA_ARGS__})
#define UNARY(f, name, x) STEP(f, name, .a = (x))
#define BINARY(f, name, x, y) STEP(f, name, .a = (x), .b = (y))
#define INPUT(f, name) STEP(f, name, .a = 0)
#define NUMBER(f, x) STEP(f, FLOAT, .constant = (x))
#define WHOLE(f, x) STEP(f, INTEGER, .constant = (double)(x))
// Reads a new table. One that is trained gets a gradient.
int32_t add_lookup(Function *f, exa_tensor table, bool trained, int32_t index);

// Of one score, from EXA_OP_BATCH to EXA_OP_KEY_TOKEN.
typedef struct {
    int64_t batch, head, query, key, query_token, key_token;
} Spot;

typedef struct {
    double value, slope;
    bool is_tame; // no step is huge or tiny, so float32 holds the derivatives' products in any order
    int32_t reads;
    struct {
        int32_t table;
        int64_t entry;
        double derivative;
    } read[EXA_MAX_SCORE_LOOKUPS];
} Outcome;

// Each inexact result is moved at random, by up to `noise` of itself. That shows how much rounding may matter.
void evaluate(const Function *f, Spot spot, double score, double noise, Outcome *outcome);

#endif
