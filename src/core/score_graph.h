// A score function as a graph of typed operations, on its way from the caller's steps to a Score's programs.
#ifndef EXA_CORE_SCORE_GRAPH_H
#define EXA_CORE_SCORE_GRAPH_H

#include "core/score.h"

enum { SCORE_CODE = PLACE_CODE + 1, CONSTANT_CODE }; // operands of instructions, but nodes here
enum { NO_NODE = -1 };

typedef struct {
    int16_t code, operands[3]; // earlier nodes
    uint32_t constant;
} Node;

// A step takes at most STEP_NODES, and one derivative of a node at most six more.
enum { STEP_NODES = 6, MOST_NODES = 7 * STEP_NODES * EXA_MAX_SCORE_STEPS };

typedef struct {
    int32_t count;
    Node nodes[MOST_NODES];
} Graph;

// Equal nodes are one node.
int32_t exa_add_node(Graph *graph, int32_t code, int32_t a, int32_t b, int32_t c, uint32_t constant);

static inline int32_t node_of(Graph *graph, int32_t code, int32_t a, int32_t b) {
    return exa_add_node(graph, code, a, b, NO_NODE, 0);
}

static inline int32_t constant_node(Graph *graph, uint32_t bits) {
    return exa_add_node(graph, CONSTANT_CODE, NO_NODE, NO_NODE, NO_NODE, bits);
}

static inline int32_t select_node(Graph *graph, int32_t condition, int32_t a, int32_t b) {
    return exa_add_node(graph, SELECT_CODE, a, b, condition, 0);
}

// The float `value`, or 0 where the float `test` is 0.
static inline int32_t unless_zero(Graph *graph, int32_t test, int32_t value) {
    int32_t zero = constant_node(graph, 0);
    return select_node(graph, node_of(graph, EQUAL_CODE, test, zero), zero, value);
}

// Gives `score`, whose lookups are filled in, its programs and its form. Returns false if they do not fit.
bool exa_compile_score(Graph *graph, int32_t result, bool backward, Score *score);
FastForm exa_match_form(const Graph *graph, int32_t result, const Lookup *lookups);

#endif
