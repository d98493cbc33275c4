// The operations of a score function that are more than one operator, on vectors. Each takes any operand, and gives
// what its twin in core/score.h does, but for rounding.
#ifndef EXA_CPU_KERNEL_ARITHMETIC_H
#define EXA_CPU_KERNEL_ARITHMETIC_H

#include <float.h>

#include "cpu/kernel/functions.h"

typedef double Doubles __attribute__((vector_size(LANES * 8)));

INLINE Floats as_floats(Ints m) { return __builtin_convertvector(m, Floats); }
INLINE Ints choose_integers(Ints condition, Ints yes, Ints no) { return (condition & yes) | (~condition & no); }

INLINE Ints as_integers(Floats x) {
    Ints fitting = __builtin_convertvector(choose(magnitude(x) < 0x1p31F, x, splat(0)), Ints);
    return fitting | ((x >= 0x1p31F) & INT32_MAX) | ((x <= -0x1p31F) & INT32_MIN);
}

INLINE Floats floors(Floats x) {
    Floats rounded = (Floats)((Ints)(magnitude(x) + 0x1p23F - 0x1p23F) | ((Ints)x & INT32_MIN));
    return choose(magnitude(x) < 0x1p23F, choose(rounded > x, rounded - 1, rounded), x);
}

// In float64 no quotient of two int32 is rounded as far as the next integer.
INLINE Ints floor_quotients(Ints m, Ints n) {
    Ints multiplies = (n == 0) | (n == -1), divisor = choose_integers(multiplies, (Ints){0} + 1, n);
    Ints quotient = {0}; // in a loop, which the compiler vectorises: GCC 12 crashes on the conversion at -O0
    for (int32_t lane = 0; lane < LANES; lane++) quotient[lane] = (int32_t)((double)m[lane] / divisor[lane]);
    quotient += (quotient * divisor != m) & ((m ^ divisor) < 0);
    return choose_integers(multiplies, (Ints)((Words)m * (Words)n), quotient);
}

INLINE Floats any_exponential(Floats x) {
    Ints is_large = x > 87;
    Floats y = exponential(choose(is_large, smaller(x, splat(89)) - 1, x));
    return choose(is_large, y * 2.71828183F, y);
}

INLINE Floats tangents_hyperbolic(Floats x) {
    Floats unused;
    return soft_cap(x, 1, 1, &unused);
}

// x = 2^n m, with m within a factor of sqrt(2) of 1, and log(m) = 2 atanh((m - 1) / (m + 1)).
INLINE Floats logarithms(Floats x) {
    static const float atanh_over_x[5] = {1 / 3.0F, 1 / 5.0F, 1 / 7.0F, 1 / 9.0F, 1 / 11.0F};
    Ints is_subnormal = x < FLT_MIN;
    Words bits = (Words)choose(is_subnormal, x * 0x1p23F, x);
    Ints n = (Ints)(bits - bits_of(0.707106781F)) >> 23;
    Floats m = (Floats)(bits - ((Words)n << 23)), s = (m - 1) / (m + 1);
    Floats y = multiply_add(as_floats(n - (is_subnormal & 23)), splat(0.693147181F),
                            2 * s * polynomial(s * s, atanh_over_x, 5));
    return choose(x > 0, choose(x < INFINITY, y, x), choose(x == 0, splat(-INFINITY), splat(NAN)));
}

// Half turns come off in float64. The C library takes what is too large for that.
INLINE Floats waves(Floats x, bool is_cosine) {
    static const float sine_over_x[5] = {-1 / 6.0F, 1 / 120.0F, -1 / 5040.0F, 1 / 362880.0F, -1 / 39916800.0F};
    const double pi = 3.14159265358979323846, rounder = 0x1.8p52;
    Ints is_small = magnitude(x) < 0x1p20F;
    Doubles turned = __builtin_convertvector(choose(is_small, x, splat(0)), Doubles) * (1 / pi) + (is_cosine ? 0.5 : 0);
    Doubles whole = turned + rounder - rounder;
    Floats rest = __builtin_convertvector((turned - whole) * pi, Floats);
    Words sign = (Words) __builtin_convertvector(whole, Ints) << 31;
    Floats y = (Floats)((Words)(rest * polynomial(rest * rest, sine_over_x, 5)) ^ sign);
    if (!any_lane(~is_small)) return y;
    for (int32_t lane = 0; lane < LANES; lane++)
        if (!is_small[lane]) y[lane] = is_cosine ? cosf(x[lane]) : sinf(x[lane]);
    return y;
}

#endif
