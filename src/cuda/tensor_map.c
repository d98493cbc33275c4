#include "cuda/tensor_map.h"

#include "cuda/driver.h"

static int64_t map_columns(const View *view, Shape shape) {
    return (int64_t)shape.columns * type_bytes(view->type) / 2;
}

static exa_status encode(CUtensorMap *map, const View *view, Shape shape, Box box, int32_t box_columns) {
    cuuint64_t bytes = type_bytes(view->type), row = bytes * view->stride[ROW];
    // Packed sequences keep their numbers as a coordinate, with stride 0.
    cuuint64_t batch = view->stride[BATCH] ? shape.batch : INT32_MAX;
    cuuint64_t sizes[] = {map_columns(view, shape), COUNTDOWN, shape.rows + 1, shape.heads, batch};
    cuuint64_t strides[] = {row, row, bytes * view->stride[HEAD], bytes * view->stride[BATCH]};
    cuuint32_t extents[] = {box_columns, box.rows, 1, box.heads, 1}, steps[] = {1, 1, 1, 1, 1};
    if ((uintptr_t)view->data <= COUNTDOWN * row)
        return exa_fail(EXA_UNSUPPORTED, "data is %p, but on a GPU a tensor must lie more than %d rows above address 0",
                        (void *)view->data, COUNTDOWN);
    uintptr_t start = (uintptr_t)view->data - COUNTDOWN * row;
    return DRIVER(cuTensorMapEncodeTiled, map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5,
                  (void *)start, // NOLINT(performance-no-int-to-ptr)
                  sizes, strides, extents, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

exa_status exa_encode_map(TensorMap *map, const View *view, Shape shape, Box box) {
    map->boxes = shape.rows && shape.batch ? (int32_t)ceil_div(map_columns(view, shape), BOX_COLUMNS) : 0;
    return map->boxes ? encode(&map->encoded, view, shape, box, BOX_COLUMNS) : EXA_OK;
}

exa_status exa_encode_input(InputMap *input, const View *view, Shape shape, Box box, int32_t narrow) {
    int64_t strides = view->stride[ROW] | view->stride[HEAD] | view->stride[BATCH];
    input->in_sectors = ((uintptr_t)view->data | (uint64_t)strides * type_bytes(view->type)) % 32 == 0;
    input->box_lines = box.rows * box.heads;
    TRY(exa_encode_map(&input->map, view, shape, box));
    return narrow && input->map.boxes ? encode(&input->narrow, view, shape, box, narrow) : EXA_OK;
}

exa_status exa_encode_tangent(InputMap *input, const View *view, Shape shape, Box box) {
    input->has_tangent = present(view) && input->map.boxes;
    return input->has_tangent ? encode(&input->tangent, view, shape, box, BOX_COLUMNS) : EXA_OK;
}
