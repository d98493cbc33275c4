// An attention call filled with random data, and its float64 reference.
#ifndef EXA_TESTS_SCENE_H
#define EXA_TESTS_SCENE_H

#include "function.h"

enum {
    CAUSAL = 1 << 0,
    WINDOW = 1 << 1,
    OFFSET = 1 << 2,
    SEQUENCE_OFFSETS = 1 << 3, // takes the place of OFFSET
    Q_LENGTHS = 1 << 4,        // brings KV_LENGTHS with it, unless there is an offset
    KV_LENGTHS = 1 << 5,
    PACKED = 1 << 6,
    KEY_RANGE = 1 << 7,
    MASK = 1 << 8,
    BLOCK_MASK = 1 << 9, // takes the place of MASK
    SCALE = 1 << 10,
    SOFTCAP = 1 << 11,
    ALIBI = 1 << 12,
    SINKS = 1 << 13,
    BIAS = 1 << 14,
    DROPOUT = 1 << 15,
    D_LSE = 1 << 16,
    HEADS_FIRST = 1 << 17,
    STRIDED = 1 << 18,
    FLOAT32_RESULTS = 1 << 19,
    OPTION_COUNT = 20,
    EVERY_OPTION = (1 << OPTION_COUNT) - 1,
    KEY_INDICES = 1 << OPTION_COUNT, // apart, as it takes the bias's gradient away
    SCORE = KEY_INDICES << 1,        // these two are apart as the tangent passes refuse them
    ROW_MAX = KEY_INDICES << 2,
};

// In a packed scene, `queries` and `keys` count the tokens of all sequences.
typedef struct {
    int32_t type;
    int64_t batch, heads, kv_heads, queries, keys, head_size, value_size;
    uint64_t options;
} Recipe;

typedef struct {
    Recipe recipe;
    exa_problem problem;
    exa_gradients gradients;
    exa_block_mask block_mask;
    exa_tensor mask;    // the problem's mask, or the one that its block mask was built from
    exa_tensor row_max; // run_forward adds it to the problem
    Function function;
} Scene;

// Where a sequence's rows in use lie. Those that none uses stay poisoned.
typedef struct {
    int64_t start, count;
} Rows;

Rows query_rows(const Scene *s, int64_t batch);
Rows key_rows(const Scene *s, int64_t batch);
// Row i of the sequence stands at key i + this.
int64_t offset_of(const Scene *s, int64_t batch);
// Where the scale of an element of `t` lies.
Index scale_index(const Scene *s, const exa_tensor *t, const exa_tensor *scales, Index index);

// An index into q, k, v, out or a gradient of theirs.
static inline Index laid_out(int32_t layout, int64_t batch, int64_t token, int64_t head, int64_t column) {
    return layout == EXA_BHSD ? AT(batch, head, token, column) : AT(batch, token, head, column);
}

void make_scene(Scene *s, Recipe recipe);
void add_score_function(Scene *s);
// Adds the full q_lengths where kv_lengths alone could be refused.
void align_by_both_lengths(Scene *s);
void build_block_mask(const exa_tensor *mask, Spacing spacing, exa_block_mask *blocks);
uint32_t random_options(void);
// Adds to `context` a poisoned workspace of just the size asked for. NULL gradients mean the forward pass.
exa_context with_workspace(exa_context context, const exa_problem *problem, const exa_gradients *gradients);
void run_forward(const Scene *s, exa_context context);
void run_both_passes(const Scene *s, exa_context context);

enum { ROW_MAX_OUTPUT = 7, FIRST_TABLE_OUTPUT, OUTPUT_COUNT = FIRST_TABLE_OUTPUT + EXA_MAX_SCORE_LOOKUPS };

// out, lse, dq, dk, dv, d_bias, d_sinks, row_max, and the gradients of the score's tables.
const exa_tensor *output_of(const Scene *s, int32_t n);
void poison_outputs(const Scene *s);
bool outputs_are_poisoned(const Scene *s);

// For each key of the sequence, whether the windows, key ranges and masks show it to row i.
void find_visible_keys(const Scene *s, int64_t batch, int64_t head, int64_t i, bool *visible);
// After both passes: compares every output with float64.
void expect_reference(const Scene *s);
void expect_forward_reference(const Scene *s);

#endif
