// The kernels without intrinsics, for any CPU. The compiler maps four lanes to whatever vector unit is always there.
#include <math.h>

enum { LANES = 4, REGISTER_ROWS = 4, REGISTER_VECTORS = 2, PANEL_ROWS = 32, BLOCK_KEYS = 128 };
enum { PAIRED = 0, DEPTH_STEP = 1 };

#include "cpu/kernel/vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE Floats smaller(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Floats square_roots(Floats a) { return (Floats){sqrtf(a[0]), sqrtf(a[1]), sqrtf(a[2]), sqrtf(a[3])}; }

// A float16's exponent is biased by 112 less than a float's, and its fraction has 13 bits fewer.
#define REBIAS (112U << 23)

INLINE Floats from_float16(Halves a) {
    Words bits = __builtin_convertvector(a, Words), size = bits & 0x7FFF;
    Floats normal = (Floats)((size << 13) + REBIAS + ((Words)(size >= 0x7C00) & REBIAS));
    Floats subnormal = __builtin_convertvector((Ints)size, Floats) * 0x1p-24F;
    return (Floats)((Words)choose(size < 0x400, subnormal, normal) | (bits ^ size) << 16);
}

INLINE Halves to_float16(Floats a) {
    Floats size = magnitude(a);
    Words capped = (Words)smaller(size, splat(0x1p16F)); // which becomes infinity
    Words normal = (capped - REBIAS + 0xFFF + (capped >> 13 & 1)) >> 13;
    Words subnormal = (Words)(size + 0.5F) - (Words)splat(0.5F); // the sum's last bit is worth 2^-24
    Words bits = (Words)choose(size < 0x1p-14F, (Floats)subnormal, (Floats)normal) | ((Words)is_nan(a) & 0x200);
    return __builtin_convertvector(bits | ((Words)a ^ (Words)size) >> 16, Halves);
}

INLINE Floats load_bfloat16(const void *from) {
    Halves halves;
    memcpy(&halves, from, sizeof halves);
    return (Floats)(__builtin_convertvector(halves, Words) << 16);
}

INLINE Ints load_bytes_as_ints(const void *from) {
    const int8_t *bytes = from;
    return (Ints){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE Halves load_bytes_as_halves(const void *from) {
    return __builtin_convertvector(load_bytes_as_ints(from), Halves);
}

INLINE void interleave(Floats a, Floats b, Floats *low, Floats *high) {
    *low = (Floats){a[0], b[0], a[1], b[1]};
    *high = (Floats){a[2], b[2], a[3], b[3]};
}

#include "cpu/kernel/floats.h"
#include "cpu/kernel/register_tiles.h"
#include "cpu/kernel/table.h"

const Kernels exa_plain_kernels = KERNEL_TABLE("plain", 8);
