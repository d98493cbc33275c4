// Lanes, launch order and arithmetic.
#pragma once

#include <stdint.h>

#define INLINE static __device__ __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for
#define ROLLED_FOR _Pragma("unroll 1") for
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
#include "kernels/ptx/sm90.cuh"
#else
#include "kernels/ptx/sm80.cuh"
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
