// Instructions that Hopper has and Ampere lacks. Part of basics.cuh.
#pragma once

// Every kernel is launched to overlap its predecessor's end, so it calls this before it touches global memory.
INLINE void await_previous_kernel(void) {
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
}

// True in one lane of a converged warp.
INLINE bool elected(void) {
    uint32_t chosen;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
    return chosen;
}

// The low or high two of four bytes, as a pair of float16.
INLINE uint32_t widen_e4m3(uint32_t bytes, bool high) {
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
