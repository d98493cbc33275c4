// Turns a dict, keyed by the names of the C structs' fields, into those structs.
#ifndef EXA_PYTHON_FIELDS_H
#define EXA_PYTHON_FIELDS_H

#include "framework.h"

typedef struct {
    exa_problem problem;
    exa_gradients gradients;
    exa_tangents tangents;
    exa_block_mask block_mask;
    exa_score score;
    int64_t spare_multiprocessors; // the process's, unless the dict has its own
    bool backward;                 // the dict has d_out
    bool tangent;                  // it has tangents.out
    // What `score` and `gradients` point to. They are large, so only a call with a score function fills them.
    exa_score_step steps[EXA_MAX_SCORE_STEPS];
    exa_tensor tables[EXA_MAX_SCORE_LOOKUPS], d_tables[EXA_MAX_SCORE_LOOKUPS];
} Call;

bool prepare_fields(void);
// A field that the dict lacks keeps its default.
bool read_call(const Framework *framework, PyObject *fields, Call *call);

// These four need no interpreter. The middle two give NULL or false if no field of their kind has that name.
void start_call(Call *call);
exa_tensor *tensor_field(Call *call, const char *name, size_t length);
bool set_scalar_field(Call *call, const char *name, size_t length, uint64_t bits);
void finish_call(Call *call);

// Raises the library's message, with Python's names in place of the C fields and types that are named otherwise.
void raise_in_keywords(PyObject *exception, const char *message);

#endif
