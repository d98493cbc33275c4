// Lanes, launch order, arithmetic and conversions.
#pragma once

#include <stdint.h>

#include "core/view.h"

#define INLINE static __device__ __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for
#define RARELY(condition) __builtin_expect(condition, 0)
#define KERNEL extern "C" __global__ void
#define ALL_LANES 0xffffffffU

// Read afresh at each use, so that no address made from it is held in a register through a loop.
INLINE int lane(void) {
    unsigned x;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(x));
    __builtin_assume(x < 32);
    return x;
}

// Lane 0's value. This also tells the compiler that the warp agrees, so it can use uniform registers and branches.
INLINE int uniform(int x) { return __shfl_sync(ALL_LANES, x, 0); }

#if __CUDA_ARCH__ >= 900
// Every kernel is launched to overlap its predecessor's end, so it calls this before it touches global memory.
INLINE void await_previous_kernel(void) {
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Likewise, but the next kernel starts only then, so that it can read the call's inputs without waiting.
INLINE void await_inputs(void) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
}

// True in one lane of a converged warp.
INLINE bool elected(void) {
    uint32_t chosen;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
    return chosen;
}

// The low or high two of four bytes, as a pair of float16.
INLINE uint32_t halves_of_e4m3(uint32_t bytes, bool high) {
    uint32_t pair;
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(bytes));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[high]));
    return pair;
}

// To e4m3 or else e5m2. Rounds to nearest even, and saturates.
INLINE uint8_t to_float8(bool e4m3, float x) {
    uint16_t pair;
    if (e4m3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    return (uint8_t)pair;
}
#else
// These images are launched without overlap.
INLINE void await_previous_kernel(void) {}
INLINE void await_inputs(void) {}

INLINE bool elected(void) { return lane() == 0; }

// Moved to their places in a float16, the bits read as a 256th of the value.
INLINE uint32_t halves_of_e4m3(uint32_t bytes, bool high) {
    uint32_t tops = __byte_perm(bytes, 0, high ? 0x3424 : 0x1404), sizes = tops >> 1 & 0x3f803f80U;
    uint32_t nans = (sizes + 0x00800080U) & 0x40004000U; // only the code of NaN carries
    uint32_t pair = (tops & 0x80008000U) | sizes | nans;
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00U));
    return pair;
}

INLINE uint8_t to_float8(bool e4m3, float x) {
    if (isnan(x)) return 0x7f;
    int mantissa_bits = e4m3 ? 3 : 2, lowest_exponent = 127 + (e4m3 ? -6 : -14);
    float size = fminf(fabsf(x), e4m3 ? 448 : 57344);
    int exponent = max(__float_as_int(size) >> 23, lowest_exponent);
    int steps = __float2int_rn(size * __int_as_float((2 * 127 + mantissa_bits - exponent) << 23));
    return (__float_as_uint(x) >> 24 & 0x80) | (((exponent - lowest_exponent) << mantissa_bits) + steps);
}
#endif

INLINE void prefetch_line(const void *address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

#define GIVE_UP_REGISTERS(count) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"((int)(count)))
#define TAKE_REGISTERS(count) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((int)(count)))

INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

// The lowest `count` bits; all 32 if count is larger.
INLINE uint32_t low_bits(uint32_t count) {
    uint32_t bits;
    asm("bmsk.clamp.b32 %0, 0, %1;" : "=r"(bits) : "r"(count));
    return bits;
}

// Keeps the compiler from moving uses of these registers across a wait.
INLINE void pin(float *x, int count) {
    UNROLLED_FOR (int i = 0; i < count; i++) asm volatile("" : "+f"(x[i])::"memory");
}

// Does nothing, as it names no event. But ptxas moves no instruction across it.
INLINE void keep_order(void) { asm volatile("pmevent.mask 0;"); }

// Hides what the compiler knows of a value.
INLINE int opaque(int x) {
    asm volatile("" : "+r"(x));
    return x;
}

// The compiler cannot know that this adds nothing, and so leaves the array in memory.
#define IN_LOCAL_MEMORY(array) ((array) + (opaque(blockDim.z) - 1))

INLINE float warp_sum(float x) {
    UNROLLED_FOR (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(ALL_LANES, x, distance);
    return x;
}

INLINE int combine(int a, int b, bool maximum) { return maximum ? max(a, b) : a + b; }

INLINE int warp_scan(int x, bool maximum) {
    UNROLLED_FOR (int distance = 1; distance < 32; distance *= 2) {
        int before = __shfl_up_sync(ALL_LANES, x, distance);
        if (lane() >= distance) x = combine(x, before, maximum);
    }
    return x;
}

// Between float32 and the 16-bit types. A constant `type` leaves no branch.

INLINE uint32_t pack_pair(int type, float low, float high) {
    uint32_t pair;
    if (type == EXA_FLOAT16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE float half_of_pair(int type, uint32_t pair, bool high) {
    if (type != EXA_FLOAT16) return __uint_as_float(high ? pair & 0xffff0000U : pair << 16);
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((uint16_t)(high ? pair >> 16 : pair)));
    return x;
}

INLINE float load_float(const View *view, int64_t index) {
    if (view->type == EXA_FLOAT32) return ((const float *)view->data)[index];
    return half_of_pair(view->type, ((const uint16_t *)view->data)[index], false);
}

INLINE void store_float(const View *view, int64_t index, float x) {
    if (view->type == EXA_FLOAT32) ((float *)view->data)[index] = x;
    else ((uint16_t *)view->data)[index] = (uint16_t)pack_pair(view->type, x, 0);
}

// From the 8-bit types to float16, which holds each of their values exactly.

// The low or high two of four bytes, as a pair. A constant `type` leaves no branch.
INLINE uint32_t halves_of_bytes(int type, uint32_t bytes, bool high) {
    uint32_t pair;
    if (type == EXA_FLOAT8_E5M2) return __byte_perm(bytes, 0, high ? 0x3424 : 0x1404);
    if (type == EXA_FLOAT8_E4M3) return halves_of_e4m3(bytes, high);
    // With 0x64 above it, the byte x + 128 reads as 1152 + x.
    pair = __byte_perm(bytes ^ 0x80808080U, 0x64, high ? 0x4342 : 0x4140);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480U));
    return pair;
}
