// Vectors of LANES elements. The headers in this folder are compiled once for each file in isa/, which defines the
// functions declared below, and these constants:
//   LANES                      floats in a vector
//   REGISTER_ROWS, REGISTER_VECTORS  the part of a matrix product that stays in vector registers
//   PAIRED                     products read pairs of bfloat16, not floats
//   DEPTH_STEP                 a product's depth is a multiple of this
//   PANEL_ROWS, BLOCK_KEYS     a tile of scores
// That file also includes one form of operands, floats.h or pairs.h, and one form of products, register_tiles.h or
// amx.h.
#ifndef EXA_CPU_KERNEL_VECTOR_H
#define EXA_CPU_KERNEL_VECTOR_H

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__ // which would apply a count before inlining has made the bounds constant
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define UNROLLED_BY_2 _Pragma("GCC unroll 2")
#define UNROLLED_BY_4 _Pragma("GCC unroll 4")

typedef float Floats __attribute__((vector_size(LANES * 4)));
typedef int32_t Ints __attribute__((vector_size(LANES * 4))); // a comparison gives -1 where it holds
typedef uint32_t Words __attribute__((vector_size(LANES * 4)));
typedef uint16_t Halves __attribute__((vector_size(LANES * 2)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c);
// Both return b if either is NaN.
INLINE Floats larger(Floats a, Floats b);
INLINE Floats smaller(Floats a, Floats b);
INLINE Floats square_roots(Floats a);
INLINE Floats from_float16(Halves a);
INLINE Halves to_float16(Floats a);
// These three read LANES elements. The bytes are signed.
INLINE Floats load_bfloat16(const void *from);
INLINE Halves load_bytes_as_halves(const void *from);
INLINE Ints load_bytes_as_ints(const void *from);
// a0 b0 a1 b1 ..., through `low` and on through `high`.
INLINE void interleave(Floats a, Floats b, Floats *low, Floats *high);

typedef float UnalignedFloats __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

INLINE Floats load(const void *from) { return *(const UnalignedFloats *)from; }
INLINE void store(void *to, Floats a) { *(UnalignedFloats *)to = a; }

// Keeps the compiler from loading a vector again for each use of it.
INLINE Floats in_register(Floats a) {
#ifdef __x86_64__
    __asm__("" : "+v"(a));
#endif
    return a;
}

// Subtracting zero changes nothing, not even the sign of a zero, so this compiles to a broadcast.
INLINE Floats splat(float a) { return a - (Floats){0}; }

INLINE Floats choose(Ints condition, Floats yes, Floats no) {
    return (Floats)((condition & (Ints)yes) | (~condition & (Ints)no));
}

INLINE Floats magnitude(Floats a) { return (Floats)((Ints)a & INT32_MAX); }
INLINE Ints is_nan(Floats a) { return (Ints)magnitude(a) > 0x7F800000; }
INLINE Ints is_finite(Floats a) { return (Ints)magnitude(a) < 0x7F800000; }

INLINE Ints lane_numbers(void) {
    Ints numbers = {0};
    UNROLLED for (int32_t lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// Of `peak` and `count` vectors that lie `pitch` floats apart. Several chains hide the latency.
INLINE Floats largest_of(const float *from, int64_t count, int64_t pitch, Floats peak) {
    enum { CHAINS = 4 };
    Floats peaks[CHAINS] = {peak, peak, peak, peak};
    for (; count >= CHAINS; count -= CHAINS) {
        UNROLLED for (int32_t i = 0; i < CHAINS; i++, from += pitch) peaks[i] = larger(load(from), peaks[i]);
    }
    for (; count > 0; count--, from += pitch) peaks[0] = larger(load(from), peaks[0]);
    return larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3]));
}

INLINE int32_t any_lane(Ints condition) {
    int32_t any = 0;
    for (int32_t lane = 0; lane < LANES; lane++) any |= condition[lane];
    return any;
}

#endif
