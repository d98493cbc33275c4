// The rest of a 16-bit output, in rows. The loops are left to the compiler, which vectorises the dense ones.
#ifndef EXA_CPU_KERNEL_REST_H
#define EXA_CPU_KERNEL_REST_H

#include "core/view.h"
#include "cpu/kernel/rows.h"

INLINE void move_rest_of_row(bool stores, int32_t type, uint8_t *restrict rest, int64_t stride, float *restrict out,
                             int32_t columns) {
    for (int64_t c = 0; c < columns; c++)
        if (stores) rest[c * stride] = (uint8_t)(rest_on_top(type, out[c]) >> 24);
        else out[c] = with_rest(type, out[c], (uint32_t)rest[c * stride] << 24);
}

// Stores that of rows which are not yet rounded to `type`, or else adds it to rows that have been.
INLINE void move_rest(bool stores, int32_t type, Matrix rest, int32_t rows, int32_t columns, float *out,
                      int64_t pitch) {
    for (int32_t row = 0; row < rows; row++, out += pitch) {
        uint8_t *bytes = (uint8_t *)entry(rest, row, 0);
        if (rest.column_stride != 1) move_rest_of_row(stores, type, bytes, rest.column_stride, out, columns);
        else if (type == EXA_FLOAT16) move_rest_of_row(stores, EXA_FLOAT16, bytes, 1, out, columns);
        else move_rest_of_row(stores, EXA_BFLOAT16, bytes, 1, out, columns);
    }
}

#endif
