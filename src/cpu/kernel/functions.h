// The exponential and the soft cap, on vectors. The polynomials are minimax fits for relative error.
#ifndef EXA_CPU_KERNEL_FUNCTIONS_H
#define EXA_CPU_KERNEL_FUNCTIONS_H

#include "core/view.h"
#include "cpu/kernel/vector.h"

// 1 + c[0] x + c[1] x^2 + ...
INLINE Floats polynomial(Floats x, const float *c, int32_t degree) {
    Floats sum = splat(c[degree - 1]);
    UNROLLED for (int32_t i = degree - 2; i >= 0; i--) sum = multiply_add(sum, x, splat(c[i]));
    return multiply_add(sum, x, splat(1));
}

// For x up to 88, within 2e-7. Exactly 1 at 0 and exactly 0 from -88 down; NaN stays NaN.
//
// Callers subtract the maximum first, in natural units. Folding that into the change of base would save an operation,
// but the rounding of a huge maximum times log2(e) is itself huge.
INLINE Floats exponential(Floats x) {
    static const float power_of_two[5] = {0.693147004F, 0.240222424F, 0.0555073358F, 0.00967151765F, 0.00132647424F};
    const float rounder =
        0x1.8p23F + 127; // adding it leaves the nearest integer, as a biased exponent, in the low bits
    x = larger(splat(-88), x);
    Floats rounded = multiply_add(x, splat(LOG2_E), splat(rounder));
    Floats fraction = multiply_add(x, splat(LOG2_E), rounder - rounded);
    return polynomial(fraction, power_of_two, 5) * (Floats)((Words)rounded << 23);
}

// cap * tanh(score / cap), and its derivative. That is 0 for a NaN, so that a masked key's gradient stays 0.
INLINE Floats soft_cap(Floats score, float cap, float inverse_cap, Floats *derivative) {
    static const float tanh_over_x[5] = {-0.333332807F, 0.133314416F, -0.0537397005F, 0.0206390414F, -0.00570493331F};
    Floats x = magnitude(score) * inverse_cap;
    Floats decay = exponential(-2 * x), inverse = 1 / (1 + decay);
    *derivative = larger(4 * decay * inverse * inverse, splat(0));
    // Near zero 1 - decay cancels, and the polynomial takes over.
    Floats far = (Floats)((Ints)((1 - decay) * inverse * cap) | ((Ints)score & INT32_MIN));
    return choose(x < 0.625F, score * polynomial(x * x, tanh_over_x, 5), far);
}

#endif
