// Describing tensors to TMA. arguments.h explains the five axes.
#ifndef EXA_CUDA_TENSOR_MAP_H
#define EXA_CUDA_TENSOR_MAP_H

#include "core/error.h"
#include "cuda/staging.h"
#include "kernels/arguments.h"

typedef struct {
    int32_t rows, heads;
} Box;

// The view is addressable. The map has 16-bit elements, so two columns of 8 bits make one.
exa_status exa_encode_map(TensorMap *map, const View *view, Shape shape, Box box);
// `narrow` is the width of its narrow boxes, or 0.
exa_status exa_encode_input(InputMap *input, const View *view, Shape shape, Box box, int32_t narrow);
// Follows that, for a view that may be absent.
exa_status exa_encode_tangent(InputMap *input, const View *view, Shape shape, Box box);

#endif
