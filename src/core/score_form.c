// Whether a score function has the fast form: sums and differences of its terms, in any order.
#include "core/score_graph.h"

typedef struct {
    const Node *nodes;
    const Lookup *lookups;
    FastForm form;
    bool has_score;
} Match;

// The term that a lookup could be, or TERMS.
static int32_t term_of(const Match *m, int32_t n) {
    static const int32_t terms[] = {ROW_TERM, ROW_TERM, KEY_TERM, DISTANCE_TERM, PAIR_TERM};
    return m->nodes[n].code == LOOKUP_CODE ? terms[m->lookups[m->nodes[n].constant].along] : TERMS;
}

static bool take_term(Match *m, int32_t term, int32_t n) {
    if (m->form.lookups[term] >= 0) return false;
    m->form.lookups[term] = (int8_t)m->nodes[n].constant;
    return true;
}

static bool match_pair(Match *m, const Node *index) {
    if (index->code != ADD_INTEGERS_CODE) return false;
    bool swaps = term_of(m, index->operands[0]) == KEY_TERM;
    int32_t row = index->operands[swaps], key = index->operands[!swaps];
    return term_of(m, row) == ROW_TERM && term_of(m, key) == KEY_TERM && take_term(m, PAIR_ROW_TERM, row) &&
           take_term(m, PAIR_KEY_TERM, key);
}

// The score, times at most one number for each row.
static bool match_product(Match *m, int32_t n) {
    const Node *node = &m->nodes[n];
    if (node->code == MULTIPLY_CODE) return match_product(m, node->operands[0]) && match_product(m, node->operands[1]);
    if (node->code != SCORE_CODE) return term_of(m, n) == ROW_TERM && take_term(m, GAINS_TERM, n);
    bool is_first = !m->has_score;
    m->has_score = true;
    return is_first;
}

static bool match_sum(Match *m, int32_t n, float sign) {
    const Node *node = &m->nodes[n];
    int32_t a = node->operands[0], b = node->operands[1], term = term_of(m, n);
    if (node->code == ADD_CODE || node->code == SUBTRACT_CODE)
        return match_sum(m, a, sign) && match_sum(m, b, node->code == ADD_CODE ? sign : -sign);
    if (term != TERMS) {
        m->form.factors[term] = sign;
        return take_term(m, term, n) && (term != PAIR_TERM || match_pair(m, &m->nodes[a]));
    }
    if (m->has_score) return false;
    if (node->code == MULTIPLY_CODE && (m->nodes[a].code == CONSTANT_CODE || m->nodes[b].code == CONSTANT_CODE)) {
        bool is_first = m->nodes[a].code == CONSTANT_CODE;
        sign *= float_of(m->nodes[is_first ? a : b].constant), n = is_first ? b : a;
    }
    m->form.factors[GAINS_TERM] = sign;
    return match_product(m, n) && m->has_score;
}

static bool is_minus_infinity(const Node *node) {
    return node->code == CONSTANT_CODE && node->constant == bits_of(-INFINITY);
}

// Whether the node tests an added term for -inf.
static bool tests_term(const Match *m, const Node *test) {
    if (test->code != EQUAL_CODE || !is_minus_infinity(&m->nodes[test->operands[1]])) return false;
    int32_t n = test->operands[0], term = term_of(m, n);
    return term != TERMS && m->form.lookups[term] == (int8_t)m->nodes[n].constant && m->form.factors[term] == 1;
}

// A mask selects -inf where a term is -inf. That differs from the bare sum only by hiding a NaN.
static bool match_masked(Match *m, int32_t n) {
    const Node *node = &m->nodes[n];
    if (node->code != SELECT_CODE) return match_sum(m, n, 1) && m->has_score;
    return is_minus_infinity(&m->nodes[node->operands[0]]) && match_masked(m, node->operands[1]) &&
           tests_term(m, &m->nodes[node->operands[2]]);
}

FastForm exa_match_form(const Graph *graph, int32_t result, const Lookup *lookups) {
    Match m = {graph->nodes, lookups, {0}, false};
    memset(m.form.lookups, -1, sizeof m.form.lookups);
    m.form.matches = match_masked(&m, result);
    return m.form;
}
