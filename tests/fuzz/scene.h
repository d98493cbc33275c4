// An attention problem with any options, small enough to run in milliseconds unless the input is vast.
#ifndef EXA_FUZZ_SCENE_H
#define EXA_FUZZ_SCENE_H

#include "tensors.h"

typedef struct {
    exa_problem problem;
    Batch batch;
    int32_t type;   // of q, or bfloat16 if q has 8 bits
    bool is_served; // it may have pages or mixed types, which the backward pass refuses
    int64_t heads, kv_heads, head_size, value_size;
    int64_t queries, keys; // if packed, of all sequences together
    int64_t longest;       // no sequence has more keys
    int64_t page_size;     // 0 without pages
    Shape bias_shape;
    const exa_tensor *tables; // of the score function
    int32_t table_count;
} Scene;

void make_scene(Scene *s);
exa_gradients make_gradients(const Scene *s);
exa_tangents make_tangents(const Scene *s);

#endif
