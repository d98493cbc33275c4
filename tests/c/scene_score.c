// A scene's score function: a random choice of terms along every kind of index. Only integers and tables decide its
// branches, so float32 and float64 take the same ones.
#include "scene.h"

#include <math.h>

typedef struct {
    int32_t step;
    int64_t end; // its values lie about here and below
} Subscript;

// Some tables are too short, so that both ends clamp.
static exa_tensor new_table(const Scene *s, int32_t type, int64_t entries, double least, double most) {
    const Recipe *r = &s->recipe;
    entries = one_in(4) ? between(1, entries + 1) : entries + between(1, 40);
    exa_tensor table = TENSOR(type, r->options & STRIDED && one_in(2) ? ODD_STRIDES : DENSE, one_in(2) ? 1 : r->batch,
                              one_in(3) ? 1 : r->heads, entries);
    fill_uniform(&table, least, most);
    return table;
}

static Subscript random_subscript(Scene *s) {
    Function *f = &s->function;
    int64_t queries = s->recipe.queries, keys = s->recipe.keys, kind = between(0, 8);
    int32_t i = one_in(4) ? INPUT(f, QUERY_TOKEN) : INPUT(f, QUERY),
            j = one_in(4) ? INPUT(f, KEY_TOKEN) : INPUT(f, KEY);
    int32_t shift = WHOLE(f, (kind == 3 || kind == 4 ? keys : 0) + (one_in(2) ? 0 : between(-9, 9)));
    if (kind == 0) return (Subscript){shift, 4};
    if (kind == 1) return (Subscript){BINARY(f, ADD, i, shift), queries};
    if (kind == 2) return (Subscript){BINARY(f, SUBTRACT, j, shift), keys};
    if (kind <= 4) return (Subscript){BINARY(f, ADD, BINARY(f, SUBTRACT, i, j), shift), queries + keys};
    if (kind == 5) return (Subscript){BINARY(f, ADD, INPUT(f, BATCH), BINARY(f, XOR, INPUT(f, HEAD), i)), queries};
    if (kind == 6) return (Subscript){BINARY(f, REMAINDER, BINARY(f, MULTIPLY, i, j), WHOLE(f, 5003)), 5003};
    int32_t row = add_lookup(f, new_table(s, EXA_INT32, queries, -2, 30), false, i);
    return (Subscript){BINARY(f, ADD, row, add_lookup(f, new_table(s, EXA_INT32, keys, -2, 30), false, j)), 58};
}

static int32_t random_term(Scene *s, double least, double most) {
    Subscript index = random_subscript(s);
    return add_lookup(&s->function, new_table(s, EXA_FLOAT32, index.end, least, most), !one_in(4), index.step);
}

void add_score_function(Scene *s) {
    Function *f = &s->function;
    start_function(f);
    int32_t x = INPUT(f, SCORE);
    if (one_in(3)) { // this brings back the keys that a bias hides
        x = BINARY(f, MULTIPLY, UNARY(f, TANH, BINARY(f, DIVIDE, x, NUMBER(f, 4))), NUMBER(f, 4));
        if (one_in(2)) x = BINARY(f, ADD, x, UNARY(f, SIN, BINARY(f, MULTIPLY, x, random_term(s, -0.5, 0.5))));
    }
    if (one_in(3)) x = BINARY(f, MULTIPLY, x, random_term(s, 0.5, 1.25));
    for (int64_t terms = between(0, 2); terms > 0; terms--)
        x = one_in(2) ? BINARY(f, ADD, random_term(s, -2, 2), x) : BINARY(f, SUBTRACT, x, random_term(s, -2, 2));
    if (one_in(3)) {
        int32_t hides = BINARY(f, LESS, random_term(s, 0, 1), NUMBER(f, 0.3));
        STEP(f, SELECT, .a = NUMBER(f, -INFINITY), .b = x, .c = hides);
    }
    s->problem.score = &f->score, s->gradients.d_tables = f->d_tables;
}
