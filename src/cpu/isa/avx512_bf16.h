// The operations that AVX-512 has for pairs of bfloat16. They take subnormal numbers for zero.
#ifndef EXA_CPU_ISA_AVX512_BF16_H
#define EXA_CPU_ISA_AVX512_BF16_H

#include "cpu/isa/avx512.h"
#include "cpu/kernel/pairs.h"

INLINE Floats multiply_words(float a, Floats b, Floats sums) {
    return _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_ps(a), (__m512bh)b);
}

// Within 3e-6, by a minimax fit for relative error. The fraction of an infinity is 0.
INLINE Floats weight_of(Floats x) {
    static const float power_of_two[4] = {0.693044841F, 0.241280208F, 0.0522424742F, 0.0134266838F};
    x *= LOG2_E;
    return _mm512_scalef_ps(polynomial(_mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF), power_of_two, 4), x);
}

// Ties round up, which takes fewer operations than the conversion. A NaN may be lost, but the row's sum keeps it.
INLINE Floats word_of(const Floats *weights) {
    __m512i first = (__m512i)((Words)weights[0] + 0x8000), second = (__m512i)((Words)weights[1] + 0x8000);
    Ints upper_halves = lane_numbers() % 4 * 0x0404 + 0x0302;
    return (Floats)_mm512_mask_shuffle_epi8(second, 0x3333333333333333, first, (__m512i)upper_halves);
}

INLINE Floats round_in_turn(Floats a, Floats b) { return (Floats)_mm512_cvtne2ps_pbh(b, a); }

INLINE Floats round_alternately(Floats a, Floats b) {
    Ints order = lane_numbers() * 0x10001 + (LANES << 16);
    return (Floats)_mm512_permutexvar_epi16((__m512i)order, (__m512i)round_in_turn(a, b));
}

INLINE Floats load_pairs(const void *from, int32_t count) {
    return (Floats)_mm512_maskz_loadu_epi16(UINT32_MAX >> (2 * LANES - count), from);
}

#endif
