// Writing rows in any type, as appending and quantizing both do.
#pragma once

#include "core/encoding.h"
#include "kernels/arguments.h"
#include "kernels/ptx/basics.cuh"
#include "kernels/support/jobs.h"

// Rounds to nearest even, and saturates. In int8 a NaN becomes 0.
INLINE uint8_t to_eight_bits(int type, float x) {
    if (type == EXA_INT8) return (uint8_t)max32(-127, min32(__float2int_rn(x), 127));
    return to_float8(type == EXA_FLOAT8_E4M3, x);
}

INLINE void store_encoded(const View *to, int64_t index, float x, float scale) {
    if (is_eight_bit(to->type)) ((uint8_t *)to->data)[index] = to_eight_bits(to->type, x / divisor_for_scale(scale));
    else store_float(to, index, x);
}

// Floats without a sign have the order of their bits.
INLINE float scale_for_warp(int type, float peak) {
    return scale_for_peak(type, __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(peak))));
}
