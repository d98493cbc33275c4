#include "cpu/convert.h"

// Sizes are compared as integers, which lets the compiler vectorize the loops.
static inline int32_t size_bits(float x) { return (int32_t)(bits_of(x) & INT32_MAX); }

// Adding a power of two whose last place is that of the result rounds, and leaves the count of such places.
static inline uint8_t to_float8(int32_t type, float x) {
    int32_t fraction_bits = type == EXA_FLOAT8_E4M3 ? 3 : 2, least_exponent = type == EXA_FLOAT8_E4M3 ? 121 : 113;
    int32_t size = min32(size_bits(x), size_bits(largest_of_type(type))), exponent = max32(size >> 23, least_exponent);
    int32_t power = (exponent + 23 - fraction_bits) << 23,
            places = (int32_t)bits_of(float_of(size) + float_of(power)) - power;
    int32_t code = ((exponent - least_exponent) << fraction_bits) + places, sign = bits_of(x) >> 31 ? 0x80 : 0;
    return (uint8_t)(sign | code | (size_bits(x) > size_bits(INFINITY) ? 0x7F : 0));
}

static inline uint8_t to_int8(float x) {
    int32_t size =
        (int32_t)bits_of(float_of(min32(size_bits(x), size_bits(largest_of_type(EXA_INT8)))) + 0x1p23F) & 0x7F;
    size &= size_bits(x) > size_bits(INFINITY) ? 0 : 0x7F;
    return (uint8_t)(bits_of(x) >> 31 ? -size : size);
}

void exa_convert_piece(const Kernels *kernels, Matrix to, int32_t count, const float *from, float scale) {
    if (!is_eight_bit(to.type)) {
        kernels->store_rows(to, 1, count, from, 0);
        return;
    }
    uint8_t codes[CONVERTED_PIECE];
    float divisor = divisor_for_scale(scale);
    if (to.type == EXA_FLOAT8_E4M3)
        for (int32_t c = 0; c < count; c++) codes[c] = to_float8(EXA_FLOAT8_E4M3, from[c] / divisor);
    else if (to.type == EXA_FLOAT8_E5M2)
        for (int32_t c = 0; c < count; c++) codes[c] = to_float8(EXA_FLOAT8_E5M2, from[c] / divisor);
    else
        for (int32_t c = 0; c < count; c++) codes[c] = to_int8(from[c] / divisor);
    if (to.column_stride == 1) memcpy(to.data, codes, (size_t)count);
    else
        for (int32_t c = 0; c < count; c++) ((uint8_t *)to.data)[c * to.column_stride] = codes[c];
}

float exa_peak_of_piece(float peak, int32_t count, const float *from) {
    int32_t bits = (int32_t)bits_of(peak);
    for (int32_t c = 0; c < count; c++) bits = max32(bits, (int32_t)bits_of(finite_size(from[c])));
    return float_of((uint32_t)bits);
}
