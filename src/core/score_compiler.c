// From a score function's graph to its programs: derivatives, and then instructions with their slots.
#include "core/score_graph.h"

int32_t exa_add_node(Graph *graph, int32_t code, int32_t a, int32_t b, int32_t c, uint32_t constant) {
    Node node = {(int16_t)code, {(int16_t)a, (int16_t)b, (int16_t)c}, constant};
    for (int32_t n = max32(a, max32(b, c)) + 1; n < graph->count; n++)
        if (memcmp(&graph->nodes[n], &node, sizeof node) == 0) return n;
    graph->nodes[graph->count] = node;
    return graph->count++;
}

// Among derivatives, NO_NODE is zero.

static int32_t number(Graph *g, float x) { return constant_node(g, bits_of(x)); }
static int32_t or_zero(Graph *g, int32_t d) { return d == NO_NODE ? number(g, 0) : d; }

static int32_t plus(Graph *g, int32_t d, int32_t e) {
    return d == NO_NODE ? e : e == NO_NODE ? d : node_of(g, ADD_CODE, d, e);
}

static int32_t minus(Graph *g, int32_t d, int32_t e) {
    return e == NO_NODE ? d : node_of(g, SUBTRACT_CODE, or_zero(g, d), e);
}

static int32_t times(Graph *g, int32_t d, int32_t x) {
    if (d == NO_NODE) return NO_NODE;
    return g->nodes[d].code == CONSTANT_CODE && g->nodes[d].constant == bits_of(1) ? x
                                                                                   : node_of(g, MULTIPLY_CODE, d, x);
}

// A root or a logarithm is infinitely steep at 0, where a clamp may have put an operand that does not move.
static int32_t over(Graph *g, int32_t d, int32_t x) {
    int32_t quotient = node_of(g, DIVIDE_CODE, d, x);
    return g->nodes[d].code == CONSTANT_CODE && g->nodes[d].constant ? quotient : unless_zero(g, d, quotient);
}

// Of node `y`, given those of its first two operands, which are not both zero.
static int32_t derivative_of(Graph *g, int32_t y, int32_t da, int32_t db) {
    Node node = g->nodes[y];
    int32_t a = node.operands[0], b = node.operands[1], choice = node.operands[2], x = NO_NODE;
    switch (node.code) {
    case ADD_CODE: return plus(g, da, db);
    case SUBTRACT_CODE: return minus(g, da, db);
    case MULTIPLY_CODE: return x = times(g, da, b), plus(g, x, times(g, db, a));
    case DIVIDE_CODE: return node_of(g, DIVIDE_CODE, minus(g, da, times(g, db, y)), b);
    case SQRT_CODE: return over(g, da, plus(g, y, y));
    case EXP_CODE: return times(g, da, y);
    case LOG_CODE: return over(g, da, a);
    case TANH_CODE: return x = times(g, y, y), times(g, da, minus(g, number(g, 1), x));
    case SIGMOID_CODE: return times(g, da, times(g, y, minus(g, number(g, 1), y)));
    case SIN_CODE: return times(g, da, node_of(g, COS_CODE, a, NO_NODE));
    case COS_CODE: return minus(g, NO_NODE, times(g, da, node_of(g, SIN_CODE, a, NO_NODE)));
    case MINIMUM_CODE: choice = node_of(g, LESS_EQUAL_CODE, a, b); break;
    case MAXIMUM_CODE: choice = node_of(g, LESS_EQUAL_CODE, b, a); break;
    case SELECT_CODE: break;
    default: return NO_NODE;
    }
    da = or_zero(g, da), db = or_zero(g, db);
    return da == db ? da : select_node(g, choice, da, db);
}

// Forward mode, in which a branch that is not selected cannot spoil the result with a NaN.
static int32_t differentiate(Graph *g, int32_t result, int32_t by) {
    int16_t derivatives[1 + STEP_NODES * EXA_MAX_SCORE_STEPS] = {NO_NODE}, *of = derivatives + 1;
    for (int32_t n = 0; n <= result; n++) {
        int32_t da = of[g->nodes[n].operands[0]], db = of[g->nodes[n].operands[1]];
        of[n] = (int16_t)(n == by                          ? number(g, 1)
                          : da == NO_NODE && db == NO_NODE ? NO_NODE
                                                           : derivative_of(g, n, da, db));
    }
    return or_zero(g, of[result]);
}

// A program in the making. Its instructions come in the order of a walk from the results, so that most operands are
// THE_PREVIOUS.
typedef struct {
    const Graph *graph;
    int32_t count;
    struct {
        Instruction instruction;
        int16_t sources[3]; // the instructions whose results it reads
        int16_t last_reader;
    } list[MOST_INSTRUCTIONS + 1];   // the last takes all that do not fit
    int16_t places[MOST_NODES];      // 1 + a node's instruction
    int16_t heights[1 + MOST_NODES]; // from NO_NODE on: the longest way down to a leaf
} Draft;

static int32_t append(Draft *d, Instruction instruction, const int32_t sources[3]) {
    int32_t at = min32(d->count++, MOST_INSTRUCTIONS);
    d->list[at].instruction = instruction, d->list[at].last_reader = NO_NODE;
    for (int32_t i = 0; i < 3; i++) {
        d->list[at].sources[i] = (int16_t)sources[i];
        if (sources[i] != NO_NODE) d->list[sources[i]].last_reader = (int16_t)at;
    }
    return at;
}

static int32_t append_copy(Draft *d, uint32_t operand, uint32_t constant, int32_t source) {
    return append(d, (Instruction){COPY_CODE, NOWHERE, operand, NOWHERE, NOWHERE, constant},
                  (int32_t[]){source, NO_NODE, NO_NODE});
}

static void measure_heights(Draft *d) {
    int16_t *of = d->heights + 1;
    of[NO_NODE] = 0;
    for (int32_t n = 0; n < d->graph->count; n++) {
        const int16_t *operands = d->graph->nodes[n].operands;
        of[n] = (int16_t)(1 + max32(of[operands[0]], max32(of[operands[1]], of[operands[2]])));
    }
}

// The highest comes first, so that few values wait in slots while a long chain runs.
static void order_operands(const Draft *d, Node node, int32_t order[3]) {
    for (int32_t i = 0; i < 3; i++) {
        int32_t at = i;
        for (; at > 0 && d->heights[1 + node.operands[order[at - 1]]] < d->heights[1 + node.operands[i]]; at--)
            order[at] = order[at - 1];
        order[at] = i;
    }
}

// Returns the instruction that gives the node's value.
static int32_t emit(Draft *d, int32_t n) {
    Node node = d->graph->nodes[n];
    if (node.code >= SCORE_CODE)
        return append_copy(d, node.code == SCORE_CODE ? THE_SCORE : THE_CONSTANT, node.constant, NO_NODE);
    if (d->places[n]) return d->places[n] - 1;
    int32_t sources[3] = {NO_NODE, NO_NODE, NO_NODE}, order[3];
    uint32_t operands[3] = {NOWHERE, NOWHERE, NOWHERE};
    bool has_constant = node.code >= LOOKUP_CODE;
    order_operands(d, node, order);
    for (int32_t turn = 0; turn < 3; turn++) {
        int32_t i = order[turn];
        if (node.operands[i] == NO_NODE) continue;
        const Node *operand = &d->graph->nodes[node.operands[i]];
        if (operand->code == SCORE_CODE) operands[i] = THE_SCORE;
        else if (operand->code != CONSTANT_CODE || has_constant) sources[i] = emit(d, node.operands[i]);
        else operands[i] = THE_CONSTANT, node.constant = operand->constant, has_constant = true;
    }
    Instruction instruction = {(uint32_t)node.code, NOWHERE, operands[0], operands[1], operands[2], node.constant};
    d->places[n] = (int16_t)(append(d, instruction, sources) + 1);
    return d->places[n] - 1;
}

static uint32_t operand_of(const Draft *d, int32_t at, int32_t i, uint32_t given, uint64_t *busy) {
    int32_t source = d->list[at].sources[i];
    if (source == NO_NODE) return given;
    if (d->list[source].last_reader == at) *busy &= ~(1ULL << d->list[source].instruction.to);
    return source == at - 1 ? THE_PREVIOUS : d->list[source].instruction.to;
}

static bool add_program(const Graph *graph, int32_t first, int32_t second, Score *score, Program *program) {
    Draft d; // large, so only what is read gets cleared
    d.graph = graph, d.count = 0;
    memset(d.places, 0, (size_t)graph->count * sizeof *d.places);
    measure_heights(&d);
    int32_t kept = second == NO_NODE ? NO_NODE : emit(&d, second), last = emit(&d, first);
    if (last != d.count - 1) append_copy(&d, NOWHERE, 0, last);
    if (score->instruction_count + d.count > MOST_INSTRUCTIONS) return false;
    if (kept != NO_NODE) d.list[kept].last_reader = INT16_MAX;

    uint64_t busy = 0;
    program->first = score->instruction_count;
    for (int32_t at = 0; at < d.count; at++) {
        Instruction *now = &d.list[at].instruction;
        now->a = operand_of(&d, at, 0, now->a, &busy);
        now->b = operand_of(&d, at, 1, now->b, &busy);
        now->c = operand_of(&d, at, 2, now->c, &busy);
        if (d.list[at].last_reader > at + 1) {
            int32_t slot = __builtin_ctzll(~busy);
            if (slot >= MOST_SLOTS) return false;
            now->to = (uint32_t)slot, busy |= 1ULL << slot, score->slots = max32(score->slots, slot + 1);
        }
        score->instructions[score->instruction_count++] = *now;
    }
    program->end = score->instruction_count;
    program->second = kept == NO_NODE ? NOWHERE : d.list[kept].instruction.to;
    return true;
}

bool exa_compile_score(Graph *graph, int32_t result, bool backward, Score *score) {
    score->form = exa_match_form(graph, result, score->lookups);
    if (!add_program(graph, result, NO_NODE, score, &score->value) || score->slots > MOST_SLOTS / 2) return false;
    if (!backward) return true;
    int32_t old_score = node_of(graph, SCORE_CODE, NO_NODE, NO_NODE), count = graph->count;
    if (!add_program(graph, result, differentiate(graph, result, old_score), score, &score->sloped)) return false;
    for (int32_t n = 0; n < count; n++) {
        Node node = graph->nodes[n];
        if (node.code != LOOKUP_CODE || score->lookups[node.constant].gradient < 0) continue;
        graph->count = count;
        int32_t partial = differentiate(graph, result, n);
        if (!add_program(graph, partial, node.operands[0], score, &score->partials[node.constant])) return false;
    }
    return true;
}
