// What lets one header serve both the C compiler and the CUDA compiler.
#ifndef EXA_CORE_SHARED_H
#define EXA_CORE_SHARED_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDACC__
#define SHARED static __device__ __forceinline__
#define LEADING_ZEROS __clz
#define HIGH_PRODUCT __umulhi
#define QUOTIENT __fdividef // the exact one calls a function, which would serialize a kernel's products
#else
#define SHARED static inline
#define LEADING_ZEROS __builtin_clz
#define HIGH_PRODUCT(a, b) ((uint32_t)((uint64_t)(a) * (b) >> 32))
#define QUOTIENT(a, b) ((a) / (b))
#endif

#define LOG2_E 1.4426950408889634f

SHARED int32_t min32(int32_t a, int32_t b) { return a < b ? a : b; }
SHARED int32_t max32(int32_t a, int32_t b) { return a > b ? a : b; }
SHARED int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
SHARED int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
SHARED int32_t clamp(int64_t x, int32_t low, int32_t high) { return (int32_t)max64(low, min64(x, high)); }
SHARED int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
SHARED int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
SHARED int32_t highest_bit(uint32_t x) { return 31 - LEADING_ZEROS(x); }

#endif
