// A checked tensor, with its axes in the order that the kernels use, and its single elements. Like most headers here,
// it serves both the C compiler and the CUDA compiler.
#ifndef EXA_CORE_VIEW_H
#define EXA_CORE_VIEW_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "exattn.h"

// What lets one header serve both the C compiler and the CUDA compiler.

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

// What a GPU's warp does together, the host does with a warp of one lane.
#ifdef __CUDACC__
enum { WARP_LANES = 32 };
SHARED int32_t warp_lane(void) {
    int32_t lane; // volatile, or a kernel's loops would hold what follows from it in registers
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    __builtin_assume((uint32_t)lane < WARP_LANES);
    return lane;
}
SHARED uint32_t votes(bool x) { return __ballot_sync(~0U, x); }
#define OF_LANE(x, n) __shfl_sync(~0U, x, n)
#define LEAST_OF_LANES(x) __reduce_min_sync(~0U, x)
#define MOST_OF_LANES(x) __reduce_max_sync(~0U, x)
#define ROLLED_FOR _Pragma("unroll 1") for
#define COUNT_BITS __popc
#define SYNC_LANES __syncwarp
#define RAISE_ATOMICALLY atomicMax
#else
enum { WARP_LANES = 1 };
SHARED int32_t warp_lane(void) { return 0; }
SHARED uint32_t votes(bool x) { return x; }
#define OF_LANE(x, n) ((void)(n), (x))
#define LEAST_OF_LANES(x) (x)
#define MOST_OF_LANES(x) (x)
#define ROLLED_FOR for
#define COUNT_BITS __builtin_popcount
#define SYNC_LANES() (void)0
#define RAISE_ATOMICALLY(to, x) (*(to) = *(to) > (x) ? *(to) : (x))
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

// Every view has these four axes. One that a tensor lacks, broadcasts or has only one element along has stride 0.
enum { BATCH, HEAD, ROW, COLUMN };

typedef struct {
    char *data;
    int32_t type;      // 0 if the tensor is absent
    int64_t stride[4]; // in elements
} View;

SHARED bool present(const View *view) { return view->type != 0; }

SHARED bool is_eight_bit(int32_t type) { return type >= EXA_FLOAT8_E4M3 && type <= EXA_INT8; }

SHARED int32_t type_bytes(int32_t type) {
    if (type == EXA_FLOAT16 || type == EXA_BFLOAT16) return 2;
    if (type == EXA_INT64) return 8;
    return type >= EXA_BOOL ? 1 : 4;
}

SHARED int64_t index_of(const View *view, int64_t batch, int64_t head, int64_t row, int64_t column) {
    const int64_t *stride = view->stride;
    return batch * stride[BATCH] + head * stride[HEAD] + row * stride[ROW] + column * stride[COLUMN];
}

SHARED char *element(const View *view, int64_t batch, int64_t head, int64_t row, int64_t column) {
    return view->data + index_of(view, batch, head, row, column) * type_bytes(view->type);
}

SHARED int64_t integer_at(const View *view, int64_t batch, int64_t row) {
    const char *at = element(view, batch, 0, row, 0);
    return view->type == EXA_INT64 ? *(const int64_t *)at : *(const int32_t *)at;
}

// Single elements of any type, for code that need not be fast, and the bits of an output that its type has no room for.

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
