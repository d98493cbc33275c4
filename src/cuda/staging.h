// Copies in the workspace that stand in for tensors whose strides, alignment or type the kernels cannot take.
#ifndef EXA_CUDA_STAGING_H
#define EXA_CUDA_STAGING_H

#include "core/arena.h"
#include "kernels/params.h"
#include "kernels/support/jobs.h"

typedef struct {
    int32_t batch, heads, rows, columns;
} Shape;

typedef struct {
    Copy copies[12]; // at most six inputs, four tangents, and two zeroings
    int32_t count;
} Copies;

Shape exa_query_shape(const Problem *p, int32_t columns);
Shape exa_key_shape(const Problem *p, int32_t columns);

// Whether every kernel can use the tensor where it lies.
bool exa_is_addressable(const View *view, int32_t columns);

// A dense tensor in the workspace.
View exa_take_view(Arena *arena, int32_t type, Shape shape);

// Points the problem at the stand-ins and rounds up its head sizes. Adds what must be copied before and after.
// A cache stays where it is.
void exa_stage_tensors(Params *params, Arena *arena, Copies *before, Copies *after);

// Replaces e4m3 values, which are no cache, with float16 ones.
void exa_widen_values(Problem *p, Arena *arena, Copies *before);

// Points an output at so many float32 terms of it, one after the other along BATCH, which a copy adds up.
void exa_stage_terms(View *view, Shape shape, int32_t terms, Arena *arena, Copies *after);

// Adds a copy that fills a tensor with zeros, if it is present.
void exa_add_zeroing(Copies *copies, const View *view, Shape shape);

#endif
