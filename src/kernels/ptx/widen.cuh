// From the 8-bit types to float16, which holds each of their values exactly.
#pragma once

#include "core/view.h"
#include "kernels/ptx/basics.cuh"

// The low or high two of four bytes, as a pair. A constant `type` leaves no branch.
INLINE uint32_t widen_pair(int type, uint32_t bytes, bool high) {
    uint32_t pair;
    if (type == EXA_FLOAT8_E5M2) return __byte_perm(bytes, 0, high ? 0x3424 : 0x1404);
    if (type == EXA_FLOAT8_E4M3) return widen_e4m3(bytes, high);
    // With 0x64 above it, the byte x + 128 reads as 1152 + x.
    pair = __byte_perm(bytes ^ 0x80808080U, 0x64, high ? 0x4342 : 0x4140);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480U));
    return pair;
}
