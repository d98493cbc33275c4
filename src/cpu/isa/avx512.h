// The operations of AVX-512: 32 registers of 16 floats.
#ifndef EXA_CPU_ISA_AVX512_H
#define EXA_CPU_ISA_AVX512_H

#include <immintrin.h>

enum { LANES = 16, REGISTER_ROWS = 6, REGISTER_VECTORS = 4, PANEL_ROWS = 64, BLOCK_KEYS = 128 };

#include "cpu/kernel/vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Floats square_roots(Floats a) { return _mm512_sqrt_ps(a); }
INLINE Floats from_float16(Halves a) { return _mm512_cvtph_ps((__m256i)a); }
INLINE Halves to_float16(Floats a) { return (Halves)_mm512_maskz_cvtps_ph(0xFFFF, a, _MM_FROUND_TO_NEAREST_INT); }
INLINE Halves load_bytes_as_halves(const void *from) { return (Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
INLINE Ints load_bytes_as_ints(const void *from) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }

// One permutation moves element i to the upper half of lane i, and clears the lower half.
INLINE Floats load_bfloat16(const void *from) {
    __m512i halves = _mm512_zextsi256_si512(_mm256_loadu_si256(from));
    return (Floats)_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, (__m512i)(lane_numbers() << 16), halves);
}

INLINE void interleave(Floats a, Floats b, Floats *low, Floats *high) {
    Ints order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    *low = _mm512_permutex2var_ps(a, (__m512i)order, b);
    *high = _mm512_permutex2var_ps(a, (__m512i)(order + LANES / 2), b);
}

#endif
