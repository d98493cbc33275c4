// The kernels on 64-bit Arm's NEON: 32 registers of 4 floats.
#include <arm_neon.h>

enum { LANES = 4, REGISTER_ROWS = 5, REGISTER_VECTORS = 4, PANEL_ROWS = 32, BLOCK_KEYS = 128 };
enum { PAIRED = 0, DEPTH_STEP = 1 };

#include "cpu/kernel/vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
// NEON's own maximum treats a NaN alike on both sides.
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE Floats smaller(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Floats square_roots(Floats a) { return vsqrtq_f32(a); }
INLINE Floats from_float16(Halves a) { return vcvt_f32_f16(vreinterpret_f16_u16(a)); }
INLINE Halves to_float16(Floats a) { return vreinterpret_u16_f16(vcvt_f16_f32(a)); }
INLINE Floats load_bfloat16(const void *from) { return (Floats)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16); }

INLINE Halves load_bytes_as_halves(const void *from) {
    int32_t bytes = 0;
    memcpy(&bytes, from, sizeof bytes);
    return (Halves)vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(bytes))));
}

INLINE Ints load_bytes_as_ints(const void *from) { return vmovl_s16((int16x4_t)load_bytes_as_halves(from)); }

INLINE void interleave(Floats a, Floats b, Floats *low, Floats *high) {
    *low = vzip1q_f32(a, b);
    *high = vzip2q_f32(a, b);
}

#include "cpu/kernel/floats.h"
#include "cpu/kernel/register_tiles.h"
#include "cpu/kernel/table.h"

const Kernels exa_neon_kernels = KERNEL_TABLE("neon", 16);
