// The tangents of an attention call.
#include "core/check.h"

static exa_status check_options(const exa_problem *problem, const Problem *p) {
    const struct {
        bool is_given;
        const char *name;
    } refused[] = {{given(&problem->key_indices), "key_indices"},
                   {p->softcap != 0, "softcap"},
                   {problem->dropout != 0, "dropout"},
                   {problem->score != NULL, "score"},
                   {present(&p->d_sinks), "d_sinks"}};
    for (size_t i = 0; i < sizeof refused / sizeof *refused; i++)
        if (refused[i].is_given)
            return exa_fail(EXA_UNSUPPORTED, "%s is given, but forward mode and second derivatives do not take it",
                            refused[i].name);
    return EXA_OK;
}

exa_status exa_check_tangents(Call *call, const exa_problem *problem, const exa_tangents *given, Problem *p,
                              Tangents *tangents) {
    enum { ROWS = LAID_OUT | PACKS };
    uint8_t result = p->backward ? REQUIRED : REQUIRED | WRITTEN;
    const struct {
        Role role;
        const exa_tensor *tensor;
        View *view;
    } fields[] = {
        {{"tangents.q", TYPE_OF_Q, ROWS, {SEQUENCES, QUERIES, HEADS, HEAD_SIZE}}, &given->q, &tangents->q},
        {{"tangents.k", TYPE_OF_Q, ROWS, {SEQUENCES, KEYS, KEY_HEADS, HEAD_SIZE}}, &given->k, &tangents->k},
        {{"tangents.v", TYPE_OF_Q, ROWS, {SEQUENCES, KEYS, KEY_HEADS, VALUE_SIZE}}, &given->v, &tangents->v},
        {{"tangents.bias", FLOATS, PACKS | BROADCASTS, {SEQUENCES, HEADS, QUERIES, POSITIONS}},
         &given->bias,
         &tangents->bias},
        {{"tangents.out", TYPE_OF_Q | FLOAT32, ROWS | result, {SEQUENCES, QUERIES, HEADS, VALUE_SIZE}},
         &given->out,
         &tangents->out},
        {{"tangents.lse", FLOAT32, PACKS | result, {SEQUENCES, HEADS, QUERIES}}, &given->lse, &tangents->lse},
    };
    TRY(check_options(problem, p));
    *tangents = (Tangents){0};
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        TRY(exa_check_tensor(call, &fields[i].role, -1, fields[i].tensor, fields[i].view));
    if (present(&tangents->bias)) exa_limit_keys(&given->bias, p);
    if (present(&tangents->bias) && !has_elements(&given->bias)) tangents->bias = (View){0};
    p->tangents = tangents;
    return EXA_OK;
}
