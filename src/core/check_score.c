// A score function: its tables and their gradients, and its steps, which become a graph.
#include "core/check.h"

#include "core/score_graph.h"

typedef enum { NEITHER, A_FLOAT, AN_INTEGER, EITHER = A_FLOAT | AN_INTEGER } Types;

// An operation that takes EITHER and gives it gives its operands' type.
static const struct {
    int32_t operands;
    Types takes, gives;
    Code of_floats, of_integers;
} operations[] = {
    [EXA_OP_SCORE] = {0, EITHER, .gives = A_FLOAT},
    [EXA_OP_BATCH] = {0, EITHER, .gives = AN_INTEGER},
    [EXA_OP_HEAD] = {0, EITHER, .gives = AN_INTEGER},
    [EXA_OP_QUERY] = {0, EITHER, .gives = AN_INTEGER},
    [EXA_OP_KEY] = {0, EITHER, .gives = AN_INTEGER},
    [EXA_OP_QUERY_TOKEN] = {0, EITHER, .gives = AN_INTEGER},
    [EXA_OP_KEY_TOKEN] = {0, EITHER, .gives = AN_INTEGER},
    [EXA_OP_FLOAT] = {0, EITHER, .gives = A_FLOAT},
    [EXA_OP_INTEGER] = {0, EITHER, .gives = AN_INTEGER},
    [EXA_OP_LOOKUP] = {1, AN_INTEGER, .gives = A_FLOAT},
    [EXA_OP_ADD] = {2, EITHER, EITHER, ADD_CODE, ADD_INTEGERS_CODE},
    [EXA_OP_SUBTRACT] = {2, EITHER, EITHER, SUBTRACT_CODE, SUBTRACT_INTEGERS_CODE},
    [EXA_OP_MULTIPLY] = {2, EITHER, EITHER, MULTIPLY_CODE, MULTIPLY_INTEGERS_CODE},
    [EXA_OP_MINIMUM] = {2, EITHER, EITHER, MINIMUM_CODE, MINIMUM_OF_INTEGERS_CODE},
    [EXA_OP_MAXIMUM] = {2, EITHER, EITHER, MAXIMUM_CODE, MAXIMUM_OF_INTEGERS_CODE},
    [EXA_OP_ABS] = {1, EITHER, .gives = EITHER},
    [EXA_OP_LESS] = {2, EITHER, AN_INTEGER, LESS_CODE, LESS_INTEGER_CODE},
    [EXA_OP_LESS_EQUAL] = {2, EITHER, AN_INTEGER, LESS_EQUAL_CODE, LESS_EQUAL_INTEGER_CODE},
    [EXA_OP_EQUAL] = {2, EITHER, AN_INTEGER, EQUAL_CODE, EQUAL_INTEGERS_CODE},
    [EXA_OP_SELECT] = {3, EITHER, EITHER, SELECT_CODE, SELECT_CODE},
    [EXA_OP_FLOOR_DIVIDE] = {2, AN_INTEGER, AN_INTEGER, .of_integers = FLOOR_DIVIDE_CODE},
    [EXA_OP_REMAINDER] = {2, AN_INTEGER, .gives = AN_INTEGER},
    [EXA_OP_AND] = {2, AN_INTEGER, AN_INTEGER, .of_integers = AND_CODE},
    [EXA_OP_OR] = {2, AN_INTEGER, AN_INTEGER, .of_integers = OR_CODE},
    [EXA_OP_XOR] = {2, AN_INTEGER, AN_INTEGER, .of_integers = XOR_CODE},
    [EXA_OP_TO_FLOAT] = {1, AN_INTEGER, A_FLOAT, .of_integers = TO_FLOAT_CODE},
    [EXA_OP_TO_INTEGER] = {1, A_FLOAT, AN_INTEGER, .of_floats = TO_INTEGER_CODE},
    [EXA_OP_DIVIDE] = {2, A_FLOAT, A_FLOAT, .of_floats = DIVIDE_CODE},
    [EXA_OP_FLOOR] = {1, A_FLOAT, A_FLOAT, .of_floats = FLOOR_CODE},
    [EXA_OP_SQRT] = {1, A_FLOAT, A_FLOAT, .of_floats = SQRT_CODE},
    [EXA_OP_EXP] = {1, A_FLOAT, A_FLOAT, .of_floats = EXP_CODE},
    [EXA_OP_LOG] = {1, A_FLOAT, A_FLOAT, .of_floats = LOG_CODE},
    [EXA_OP_TANH] = {1, A_FLOAT, A_FLOAT, .of_floats = TANH_CODE},
    [EXA_OP_SIGMOID] = {1, A_FLOAT, A_FLOAT, .of_floats = SIGMOID_CODE},
    [EXA_OP_SIN] = {1, A_FLOAT, A_FLOAT, .of_floats = SIN_CODE},
    [EXA_OP_COS] = {1, A_FLOAT, A_FLOAT, .of_floats = COS_CODE},
};

// An integer step as multiples of the places from EXA_OP_QUERY on and then of 1, if it is that.
enum { PLACES = 4 };
typedef struct {
    bool holds;
    int64_t multiples[PLACES + 1];
} Affine;

typedef struct {
    const exa_score *given;
    Score *score;
    Lookup tables[EXA_MAX_SCORE_LOOKUPS];
    Graph graph;
    struct {
        int32_t node;
        Types type;
        Affine affine;
    } steps[EXA_MAX_SCORE_STEPS];
} Reading;

static exa_status check_gradient(Call *call, int32_t n, const exa_tensor *tensor, Reading *r) {
    static const Role role = {"d_tables", FLOAT32, SHARES_PLANES | WRITTEN, {SEQUENCES, HEADS, ENTRIES}};
    const exa_tensor *table = &r->given->tables[n];
    Score *score = r->score;
    TableGradient gradient = {.first_sum = score->sum_count};
    TRY(exa_check_tensor(call, &role, n, tensor, &gradient.view));
    if (table->type != EXA_FLOAT32)
        return exa_fail(EXA_INVALID_TYPE, "d_tables[%d] is given, but a table of integers has no gradient", n);
    if (memcmp(tensor->shape, table->shape, 3 * sizeof *table->shape) != 0)
        return exa_fail(EXA_INVALID_VALUE, "d_tables[%d] has shape %s, but must have the shape of its table, %s", n,
                        exa_tuple_text(tensor->shape, 3).text, exa_tuple_text(table->shape, 3).text);
    if (!has_elements(tensor)) return EXA_OK;
    gradient.batch = (int32_t)table->shape[0], gradient.heads = (int32_t)table->shape[1];
    gradient.entries = r->tables[n].entries;
    score->sum_count += table->shape[0] * table->shape[1] * table->shape[2];
    r->tables[n].gradient = score->gradient_count;
    score->gradients[score->gradient_count++] = gradient;
    return EXA_OK;
}

static exa_status check_tables(Call *call, const exa_tensor *d_tables, Reading *r) {
    static const Role role = {"score.tables", FLOAT32 | INT32, REQUIRED | SHARES_PLANES, {SEQUENCES, HEADS, ENTRIES}};
    for (int32_t n = 0; n < r->given->table_count; n++) {
        r->tables[n] = (Lookup){.gradient = -1};
        call->sizes_from[ENTRIES] = NULL;
        TRY(exa_check_tensor(call, &role, n, &r->given->tables[n], &r->tables[n].table));
        r->tables[n].entries = (int32_t)call->sizes[ENTRIES];
        if (d_tables && given(&d_tables[n])) TRY(check_gradient(call, n, &d_tables[n], r));
    }
    return EXA_OK;
}

static Affine affine_of(const Reading *r, const exa_score_step *step) {
    Affine affine = {true, {0}};
    if (step->operation >= EXA_OP_QUERY && step->operation <= EXA_OP_KEY_TOKEN)
        affine.multiples[step->operation - EXA_OP_QUERY] = 1;
    else if (step->operation == EXA_OP_INTEGER) affine.multiples[PLACES] = (int64_t)step->constant;
    else if (step->operation != EXA_OP_ADD && step->operation != EXA_OP_SUBTRACT) affine.holds = false;
    else {
        const Affine *a = &r->steps[step->a].affine, *b = &r->steps[step->b].affine;
        affine.holds = a->holds && b->holds;
        for (int32_t i = 0; i <= PLACES && affine.holds; i++)
            affine.multiples[i] = a->multiples[i] + (step->operation == EXA_OP_ADD ? 1 : -1) * b->multiples[i];
    }
    for (int32_t i = 0; i <= PLACES; i++)
        affine.holds &= affine.multiples[i] >= -EXA_MAX_LENGTH && affine.multiples[i] <= EXA_MAX_LENGTH;
    return affine;
}

static void follow_index(const Affine *index, Lookup *lookup) {
    static const struct {
        int64_t multiples[PLACES];
        Along along;
        bool in_tokens;
    } ways[] = {{{0, 0, 0, 0}, ALONG_NOTHING, false}, {{1, 0, 0, 0}, ALONG_QUERY, false},
                {{0, 1, 0, 0}, ALONG_KEY, false},     {{1, -1, 0, 0}, ALONG_DISTANCE, false},
                {{0, 0, 1, 0}, ALONG_QUERY, true},    {{0, 0, 0, 1}, ALONG_KEY, true}};
    lookup->along = ALONG_VALUE;
    for (size_t i = 0; i < sizeof ways / sizeof *ways && index->holds; i++) {
        if (memcmp(index->multiples, ways[i].multiples, sizeof ways[i].multiples) != 0) continue;
        lookup->along = ways[i].along, lookup->in_tokens = ways[i].in_tokens;
        lookup->offset = (int32_t)index->multiples[PLACES];
    }
}

static exa_status read_lookup(Reading *r, int32_t n) {
    const exa_score_step *step = &r->given->steps[n];
    Score *score = r->score;
    if (step->b < 0 || step->b >= r->given->table_count)
        return exa_fail(EXA_INVALID_VALUE, "score.steps[%d] reads table %d, but there are %d", n, step->b,
                        r->given->table_count);
    if (score->lookup_count == EXA_MAX_SCORE_LOOKUPS)
        return exa_fail(EXA_UNSUPPORTED, "score has more than %d lookups", EXA_MAX_SCORE_LOOKUPS);
    Lookup *lookup = &score->lookups[score->lookup_count];
    *lookup = r->tables[step->b];
    follow_index(&r->steps[step->a].affine, lookup);
    int32_t index = lookup->along == ALONG_VALUE ? r->steps[step->a].node : NO_NODE;
    r->steps[n].node = exa_add_node(&r->graph, LOOKUP_CODE, index, NO_NODE, NO_NODE, (uint32_t)score->lookup_count++);
    r->steps[n].type = lookup->table.type == EXA_FLOAT32 ? A_FLOAT : AN_INTEGER;
    return EXA_OK;
}

static int32_t node_of_step(Graph *g, const exa_score_step *step, bool of_floats, const int32_t nodes[3]) {
    int32_t a = nodes[0], b = nodes[1], x = NO_NODE;
    switch (step->operation) {
    case EXA_OP_SCORE: return node_of(g, SCORE_CODE, NO_NODE, NO_NODE);
    case EXA_OP_FLOAT: return constant_node(g, bits_of((float)step->constant));
    case EXA_OP_INTEGER: return constant_node(g, (uint32_t)(int32_t)step->constant);
    case EXA_OP_ABS:
        x = node_of(g, of_floats ? SUBTRACT_CODE : SUBTRACT_INTEGERS_CODE, constant_node(g, 0), a);
        if (!of_floats) return node_of(g, MAXIMUM_OF_INTEGERS_CODE, a, x);
        return unless_zero(g, a, node_of(g, MAXIMUM_CODE, a, x)); // at 0 it has no sign and no slope
    case EXA_OP_REMAINDER:
        x = node_of(g, SUBTRACT_INTEGERS_CODE, a,
                    node_of(g, MULTIPLY_INTEGERS_CODE, node_of(g, FLOOR_DIVIDE_CODE, a, b), b));
        if (g->nodes[b].code == CONSTANT_CODE) return g->nodes[b].constant ? x : b;
        return select_node(g, b, x, b);
    default: break;
    }
    if (a == NO_NODE) return exa_add_node(g, PLACE_CODE, NO_NODE, NO_NODE, NO_NODE, (uint32_t)step->operation);
    Code code = of_floats ? operations[step->operation].of_floats : operations[step->operation].of_integers;
    return exa_add_node(g, code, a, b, nodes[2], 0);
}

static exa_status read_step(Reading *r, int32_t n) {
    const exa_score_step *step = &r->given->steps[n];
    if (step->operation < EXA_OP_SCORE || step->operation > EXA_OP_COS)
        return exa_fail(EXA_INVALID_VALUE, "score.steps[%d] has operation %d, which is no exa_operation", n,
                        step->operation);
    double x = step->constant;
    if (step->operation == EXA_OP_INTEGER && !(x >= INT32_MIN && x <= INT32_MAX && x == floor(x)))
        return exa_fail(EXA_INVALID_VALUE, "score.steps[%d] has the constant %g, which is no int32", n, x);
    int32_t operands[3] = {step->a, step->b, step->c}, nodes[3] = {NO_NODE, NO_NODE, NO_NODE};
    Types type = operations[step->operation].takes, gives = operations[step->operation].gives;
    for (int32_t i = 0; i < operations[step->operation].operands; i++) {
        if (operands[i] < 0 || operands[i] >= n)
            return exa_fail(EXA_INVALID_VALUE, "score.steps[%d].%c is %d, but must name an earlier step", n, "abc"[i],
                            operands[i]);
        Types wanted = i == 2 ? AN_INTEGER : type, found = r->steps[operands[i]].type;
        if (!(found & wanted))
            return exa_fail(EXA_INVALID_TYPE, "score.steps[%d].%c must be %s, but step %d is not", n, "abc"[i],
                            wanted == A_FLOAT ? "a float" : "an integer", operands[i]);
        nodes[i] = r->steps[operands[i]].node, type = i == 0 ? found : type;
    }
    r->steps[n].affine = affine_of(r, step);
    if (step->operation == EXA_OP_LOOKUP) return read_lookup(r, n);
    r->steps[n].node = node_of_step(&r->graph, step, type == A_FLOAT, nodes);
    r->steps[n].type = gives == EITHER ? type : gives;
    return EXA_OK;
}

static exa_status check_count(const char *name, int32_t count, int32_t least, int32_t most, const void *array) {
    if (count < least || count > most)
        return exa_fail(count < least ? EXA_INVALID_VALUE : EXA_UNSUPPORTED,
                        "score has %d %s, but must have from %d to %d", count, name, least, most);
    return count && !array ? exa_fail(EXA_INVALID_VALUE, "score.%s is NULL, but must point to %d", name, count)
                           : EXA_OK;
}

exa_status exa_check_score(Call *call, const exa_score *from, const exa_tensor *d_tables, Score *score) {
    exa_score own;
    TRY(exa_read_struct("score", from, &own, sizeof own));
    TRY(check_count("steps", own.step_count, 1, EXA_MAX_SCORE_STEPS, own.steps));
    TRY(check_count("tables", own.table_count, 0, EXA_MAX_SCORE_LOOKUPS, own.tables));
    Reading r; // its graph is large, so that is not cleared
    memset(r.steps, 0, sizeof r.steps);
    r.given = &own, r.score = score, r.graph.count = 0;
    memset(score, 0, sizeof *score);
    TRY(check_tables(call, d_tables, &r));
    for (int32_t n = 0; n < own.step_count; n++) TRY(read_step(&r, n));
    if (r.steps[own.step_count - 1].type != A_FLOAT)
        return exa_fail(EXA_INVALID_TYPE, "score ends in an integer, but its last step must be a float");
    if (exa_compile_score(&r.graph, r.steps[own.step_count - 1].node, call->backward, score)) return EXA_OK;
    return exa_fail(EXA_UNSUPPORTED,
                    "score is too long: it may hold %d values at once; with its derivatives, %d in %d instructions",
                    MOST_SLOTS / 2, MOST_SLOTS, MOST_INSTRUCTIONS);
}
