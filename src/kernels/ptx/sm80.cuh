// What stands in for sm90.cuh in the portable images. Part of basics.cuh.
#pragma once

// These images are launched without overlap.
INLINE void await_previous_kernel(void) {}

INLINE bool elected(void) { return lane() == 0; }

// Moved to their places in a float16, the bits read as a 256th of the value.
INLINE uint32_t widen_e4m3(uint32_t bytes, bool high) {
    uint32_t tops = __byte_perm(bytes, 0, high ? 0x3424 : 0x1404), sizes = tops >> 1 & 0x3f803f80U;
    uint32_t nans = (sizes + 0x00800080U) & 0x40004000U; // only the code of NaN carries
    uint32_t pair = (tops & 0x80008000U) | sizes | nans;
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00U));
    return pair;
}

INLINE uint8_t to_float8(bool e4m3, float x) {
    if (isnan(x)) return 0x7f;
    int mantissa_bits = e4m3 ? 3 : 2, lowest_exponent = 127 + (e4m3 ? -6 : -14);
    float size = fminf(fabsf(x), e4m3 ? 448 : 57344);
    int exponent = max(__float_as_int(size) >> 23, lowest_exponent);
    int steps = __float2int_rn(size * __int_as_float((2 * 127 + mantissa_bits - exponent) << 23));
    return (__float_as_uint(x) >> 24 & 0x80) | (((exponent - lowest_exponent) << mantissa_bits) + steps);
}
