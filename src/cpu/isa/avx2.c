// The kernels on AVX2 with FMA and F16C: 16 registers of 8 floats.
#include <immintrin.h>

enum { LANES = 8, REGISTER_ROWS = 6, REGISTER_VECTORS = 2, PANEL_ROWS = 32, BLOCK_KEYS = 128 };
enum { PAIRED = 0, DEPTH_STEP = 1 };

#include "cpu/kernel/vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats square_roots(Floats a) { return _mm256_sqrt_ps(a); }
INLINE Floats from_float16(Halves a) { return _mm256_cvtph_ps((__m128i)a); }
INLINE Halves to_float16(Floats a) { return (Halves)_mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT); }
INLINE Halves load_bytes_as_halves(const void *from) { return (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64(from)); }
INLINE Ints load_bytes_as_ints(const void *from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }

// The load fills both halves of the register for free, and one shuffle does the rest. An index of -1 gives zero.
INLINE Floats load_bfloat16(const void *from) {
    Words order = (Words)lane_numbers() * 0x02020000 + 0x0100FFFF;
    return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(from)), (__m256i)order);
}

INLINE void interleave(Floats a, Floats b, Floats *low, Floats *high) {
    Floats even = _mm256_unpacklo_ps(a, b), odd = _mm256_unpackhi_ps(a, b);
    *low = _mm256_permute2f128_ps(even, odd, 0x20);
    *high = _mm256_permute2f128_ps(even, odd, 0x31);
}

#include "cpu/kernel/floats.h"
#include "cpu/kernel/register_tiles.h"
#include "cpu/kernel/table.h"

const Kernels exa_avx2_kernels = KERNEL_TABLE("avx2", 32);
