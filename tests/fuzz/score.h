// A score function of any steps, and the gradients of its tables.
#ifndef EXA_FUZZ_SCORE_H
#define EXA_FUZZ_SCORE_H

#include "scene.h"

void add_score(Scene *s);
// There are s->table_count of them.
const exa_tensor *new_table_gradients(const Scene *s);

#endif
