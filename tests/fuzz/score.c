#include "score.h"

#include <float.h>
#include <string.h>

// Within these, any function fits the library's limits together with its derivatives.
enum { SAFE_STEPS = 16, SAFE_LOOKUPS = 3 };

typedef struct {
    exa_score_step steps[EXA_MAX_SCORE_STEPS + 1];
    bool is_integer[EXA_MAX_SCORE_STEPS + 1];
    int32_t count, lookups;
} Program;

// Returns the step's number.
static int32_t add_step(Program *p, exa_score_step step, bool is_integer) {
    if (errs()) {
        int32_t *fields[] = {&step.operation, &step.a, &step.b, &step.c};
        *fields[between(0, 3)] = PICK(int32_t, -1, 0, 1, p->count, EXA_OP_COS + 1, INT32_MIN, INT32_MAX);
    }
    p->steps[p->count] = step, p->is_integer[p->count] = is_integer;
    return p->count++;
}

// The first two steps have one type each. Recent ones are likelier, so that most steps reach the result.
static int32_t earlier_step(const Program *p, bool is_integer) {
    int32_t n = one_in(2) ? p->count - 1 : (int32_t)within(1, p->count - 1);
    while (n > 0 && p->is_integer[n] != is_integer) n--;
    return n;
}

static double any_constant(bool is_integer) {
    if (!is_integer || errs()) return PICK(double, 0, 1, -0.7, 30, FLT_MAX, 1e300, FLT_TRUE_MIN, -INFINITY, NAN);
    return (double)ONE_OF(0, 1, -1, between(-300, 300), EXA_MAX_LENGTH, -EXA_MAX_LENGTH, INT32_MIN, INT32_MAX);
}

static void add_any_step(const Scene *s, Program *p) {
    int32_t operation =
        (int32_t)(one_in(3) ? ONE_OF(EXA_OP_KEY, EXA_OP_LOOKUP, EXA_OP_LOOKUP, EXA_OP_ADD, EXA_OP_SUBTRACT)
                            : between(EXA_OP_SCORE, EXA_OP_COS));
    if (operation == EXA_OP_LOOKUP && s->table_count) {
        int32_t table = (int32_t)between(0, s->table_count - 1);
        if (++p->lookups > SAFE_LOOKUPS) note_mistake();
        add_step(p, (exa_score_step){operation, earlier_step(p, true), table, 0, 0},
                 s->tables[table].type == EXA_INT32);
    } else if (operation <= EXA_OP_LOOKUP) {
        bool is_integer = operation != EXA_OP_SCORE && operation != EXA_OP_FLOAT;
        add_step(p, (exa_score_step){min32(operation, EXA_OP_INTEGER), .constant = any_constant(is_integer)},
                 is_integer);
    } else {
        bool takes_integers = operation <= EXA_OP_SELECT ? one_in(2) : operation <= EXA_OP_TO_FLOAT;
        bool compares = operation >= EXA_OP_LESS && operation <= EXA_OP_EQUAL;
        exa_score_step step = {operation, .a = earlier_step(p, takes_integers)};
        step.b = earlier_step(p, takes_integers), step.c = earlier_step(p, true);
        add_step(p, step,
                 compares || operation == EXA_OP_TO_INTEGER || (takes_integers && operation != EXA_OP_TO_FLOAT));
    }
}

static void add_any_function(const Scene *s, Program *p) {
    int64_t count = may_err() && one_in(3) ? within(5, EXA_MAX_SCORE_STEPS + 1) : between(5, SAFE_STEPS);
    if (count > SAFE_STEPS) note_mistake();
    while (p->count < count - 3) add_any_step(s, p);
    int32_t x = earlier_step(p, false);
    int32_t y = add_step(p, (exa_score_step){EXA_OP_TO_FLOAT, .a = earlier_step(p, true)}, false);
    x = one_in(2) ? x : add_step(p, (exa_score_step){EXA_OP_ADD, .a = x, .b = y}, false);
    if (!errs()) add_step(p, (exa_score_step){EXA_OP_ADD, .b = x}, false);
}

static int32_t add_constant(Program *p, int32_t operation, double constant) {
    return add_step(p, (exa_score_step){operation, .constant = constant}, operation != EXA_OP_FLOAT);
}

// Of two earlier steps, in either order.
static int32_t add_either_way(Program *p, int32_t operation, int32_t a, int32_t b) {
    bool swaps = one_in(2);
    return add_step(p, (exa_score_step){operation, swaps ? b : a, swaps ? a : b, 0, 0}, p->is_integer[a]);
}

// `index` itself if there is no table of the type.
static int32_t look_up(const Scene *s, Program *p, int32_t type, int32_t index) {
    for (int32_t n = 0, first = (int32_t)between(0, s->table_count - 1); n < s->table_count; n++) {
        int32_t table = (first + n) % s->table_count;
        if (s->tables[table].type == type)
            return add_step(p, (exa_score_step){EXA_OP_LOOKUP, index, table, 0, 0}, type == EXA_INT32);
    }
    return index;
}

// Chance alone seldom arrives at the fast form. The first table is of floats.
static void add_fast_form(const Scene *s, Program *p) {
    int32_t query = one_in(4) ? add_constant(p, EXA_OP_QUERY_TOKEN, 0) : 1, x = 0, term = 0;
    int32_t key = add_constant(p, one_in(4) ? EXA_OP_KEY_TOKEN : EXA_OP_KEY, 0);
    int32_t offset = add_constant(p, EXA_OP_INTEGER, any_constant(true));
    int32_t distance = add_either_way(p, EXA_OP_SUBTRACT, query, key);
    int32_t row = look_up(s, p, EXA_INT32, query), column = look_up(s, p, EXA_INT32, key);
    int32_t indices[] = {one_in(3) ? offset : query, key, distance, add_either_way(p, EXA_OP_ADD, row, column)};
    if (one_in(3)) x = add_either_way(p, EXA_OP_MULTIPLY, x, look_up(s, p, EXA_FLOAT32, query));
    if (one_in(3)) x = add_either_way(p, EXA_OP_MULTIPLY, x, add_constant(p, EXA_OP_FLOAT, any_constant(false)));
    for (int32_t n = 0; n < COUNT(indices); n++) {
        if (one_in(2)) continue;
        term = look_up(s, p, EXA_FLOAT32, one_in(3) ? add_either_way(p, EXA_OP_ADD, indices[n], offset) : indices[n]);
        x = add_either_way(p, one_in(4) ? EXA_OP_SUBTRACT : EXA_OP_ADD, x, term);
    }
    if (!one_in(3) && x) return;
    int32_t hidden = add_constant(p, EXA_OP_FLOAT, -INFINITY);
    int32_t hides = add_step(p, (exa_score_step){EXA_OP_EQUAL, term, hidden, 0, 0}, true);
    add_step(p, (exa_score_step){EXA_OP_SELECT, hidden, x, hides, 0}, false);
}

static Shape shape_of(const exa_tensor *t) { return SHAPE(t->shape[0], t->shape[1], t->shape[2]); }

static void add_tables(Scene *s) {
    s->table_count = (int32_t)(errs() ? EXA_MAX_SCORE_LOOKUPS + between(0, 1) : between(0, 3));
    exa_tensor *tables = new_memory((size_t)s->table_count * sizeof *tables);
    for (exa_tensor *t = tables; t < tables + s->table_count; t++) {
        int64_t entries = or_vast(ONE_OF(1, between(1, 40), s->queries + s->keys + 1));
        *t = new_input(one_in(3) ? EXA_INT32 : EXA_FLOAT32,
                       SHAPE(one_in(2) ? 1 : s->batch.batch, one_in(2) ? 1 : s->heads, entries));
    }
    s->tables = tables;
}

void add_score(Scene *s) {
    add_tables(s);
    Program p = {0};
    add_step(&p, (exa_score_step){.operation = EXA_OP_SCORE}, false);
    add_step(&p, (exa_score_step){.operation = EXA_OP_QUERY}, true);
    (s->table_count && s->tables[0].type == EXA_FLOAT32 && one_in(2) ? add_fast_form : add_any_function)(s, &p);
    size_t bytes = (size_t)p.count * sizeof *p.steps;
    exa_score score = {sizeof score, errs() ? (int32_t)between(-1, p.count) : p.count, s->table_count,
                       errs() ? NULL : memcpy(new_memory(bytes), p.steps, bytes), errs() ? NULL : s->tables};
    s->problem.score = as_passed(&score);
    s->table_count = score.table_count; // an older caller's may be cut short
}

const exa_tensor *new_table_gradients(const Scene *s) {
    exa_tensor *gradients = new_memory((size_t)s->table_count * sizeof *gradients);
    for (int32_t n = 0; n < s->table_count; n++)
        if (s->tables[n].type == EXA_FLOAT32 ? !one_in(4) : errs())
            gradients[n] = new_output(EXA_FLOAT32, shape_of(&s->tables[n]));
    return gradients;
}
