// Single elements of any type, for code that need not be fast, and the bits of an output that its type has no room for.
#ifndef EXA_CORE_NUMBERS_H
#define EXA_CORE_NUMBERS_H

#include <string.h>

#include "core/view.h"

SHARED uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

SHARED float float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

SHARED float float_of_half(uint32_t half) {
    uint32_t size = half & 0x7FFF;
    float x = size < 0x400 ? (float)size * 0x1p-24F : float_of((size << 13) + ((size < 0x7C00 ? 112U : 224U) << 23));
    return half & 0x8000 ? -x : x;
}

SHARED uint32_t half_of_float(float x) {
    uint32_t sign = bits_of(x) >> 16 & 0x8000, exponent = max32((int32_t)(bits_of(x) >> 23 & 0xFF), 113);
    if (!(fabsf(x) < 65520)) return sign | (isnan(x) ? 0x7E00 : 0x7C00);
    return sign | (((exponent - 113) << 10) + (uint32_t)rintf(fabsf(x) * float_of((264 - exponent) << 23)));
}

SHARED float number_at(const View *view, int64_t index) {
    if (view->type == EXA_FLOAT32) return ((const float *)view->data)[index];
    if (view->type == EXA_INT8) return ((const int8_t *)view->data)[index];
    uint32_t bits =
        is_eight_bit(view->type) ? ((const uint8_t *)view->data)[index] << 8 : ((const uint16_t *)view->data)[index];
    if (view->type == EXA_BFLOAT16) return float_of(bits << 16);
    if (view->type != EXA_FLOAT8_E4M3) return float_of_half(bits);
    return (bits & 0x7F00) == 0x7F00 ? NAN : 256 * float_of_half((bits & 0x8000) | (bits & 0x7F00) >> 1);
}

// To a floating type.
SHARED void store_number(const View *view, int64_t index, float x) {
    uint32_t bits = bits_of(x), bfloat16 = isnan(x) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    if (view->type == EXA_FLOAT32) ((float *)view->data)[index] = x;
    else ((uint16_t *)view->data)[index] = (uint16_t)(view->type == EXA_FLOAT16 ? half_of_float(x) : bfloat16);
}

// The rest of a number that is stored in 16 bits is the last bit that the type keeps, and the seven after it. That
// first bit tells which way the number was rounded.
SHARED int32_t bits_below_rest(int32_t type) { return type == EXA_FLOAT16 ? 6 : 9; }

// In the top byte. A subnormal float16 has none.
SHARED uint32_t rest_on_top(int32_t type, float x) {
    uint32_t bits = type == EXA_FLOAT16 && fabsf(x) < 0x1p-14F ? 0 : bits_of(x);
    return (bits << (24 - bits_below_rest(type))) + (1U << 23);
}

// `rest` is in the top byte, above zeros.
SHARED float with_rest(int32_t type, float rounded, uint32_t rest) {
    int32_t up = 24 - bits_below_rest(type);
    return float_of(bits_of(rounded) + (uint32_t)((int32_t)(rest - (bits_of(rounded) << up)) >> up));
}

#endif
