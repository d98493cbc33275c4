// Tensor cores: mma.sync with ldmatrix for one warp, and wgmma for a warpgroup.
#pragma once

#include "kernels/ptx/basics.cuh"
#include "kernels/variant.cuh"

// Matrix instructions of a single warp. A piece is 16 x 16 elements, in four registers a lane.

// Where this lane points for the k-th piece of 16 swizzled rows of 128 bytes.
INLINE uint32_t matrix_address(uint32_t rows, int k) {
    int me = lane();
    return rows + me % 16 * 128 + ((2 * k + me / 16) ^ me % 8) * 16;
}

INLINE void load_matrix(uint32_t *x, uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(address)
                 : "memory");
}

// Each of its four 8 x 8 squares arrives transposed.
INLINE void load_matrix_transposed(uint32_t *x, uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(address)
                 : "memory");
}

INLINE uint32_t load_word(uint32_t address) {
    uint32_t x;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(x) : "r"(address) : "memory");
    return x;
}

INLINE void store_matrix(uint32_t address, const uint32_t *x) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x[0]),
                 "r"(x[1]), "r"(x[2]), "r"(x[3])
                 : "memory");
}

INLINE uint32_t transpose_8x8(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

#define MMA_WARP(shape, type)                                                                                          \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                                               \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// d += a b', 16 x 8, over one piece. Bytes that a warp dequantizes become float16.
INLINE void mma_warp(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
    if (FP8) MMA_WARP("m16n8k32", "e4m3");
    else if ((int)CONVERSION == BYTE_CONVERSION) MMA_WARP("m16n8k16", "f16");
    else MMA_WARP("m16n8k16", PTX_TYPE);
}

// Likewise in the variant's own type, whatever it dequantizes to.
INLINE void mma_warp_in_type(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) { MMA_WARP("m16n8k16", PTX_TYPE); }

// Over 8 columns of float32, of which it reads only the top 11 bits.
INLINE void mma_warp_tf32(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) { MMA_WARP("m16n8k8", "tf32"); }

// Warpgroup matrix products: 64 x N x 16 into float32, or 64 x N x 32 of e4m3.

// Names a matrix in shared memory: 128-byte swizzle, 1024 bytes from one group of 8 rows to the next, and `produce`
// bytes from one box to the next. Adding n moves it by 16 n bytes.
INLINE uint64_t descriptor(uint32_t address, int produce) {
    return (uint64_t)0x40000040 << 32 | (address >> 4 | produce >> 4 << 16);
}

INLINE void mma_fence(void) { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void mma_commit(void) { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
#define MMA_WAIT(pending) asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory")

// clang-format off
#define SUMS_8(d) "+f"((d)[0]), "+f"((d)[1]), "+f"((d)[2]), "+f"((d)[3]), \
                  "+f"((d)[4]), "+f"((d)[5]), "+f"((d)[6]), "+f"((d)[7])
#define SUMS_16(d) SUMS_8(d), SUMS_8((d) + 8)
#define SUMS_32(d) SUMS_16(d), SUMS_16((d) + 16)
#define SUMS_40(d) SUMS_32(d), SUMS_8((d) + 32)
#define SUMS_48(d) SUMS_32(d), SUMS_16((d) + 32)
#define SUMS_64(d) SUMS_32(d), SUMS_32((d) + 32)
#define SUMS_96(d) SUMS_64(d), SUMS_32((d) + 64)
#define SUMS_128(d) SUMS_64(d), SUMS_64((d) + 64)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_40 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_48 NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_64 NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_96 NAMES_64 ", " \
    "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
    "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_128 NAMES_96 ", " \
    "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
    "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// Operands are numbered after the `sums` accumulators: first the flag `add`, then those that `operands` names.
#define WGMMA_OF(depth, type, n, sums, add, operands, ...) \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #sums ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k" #depth \
                 ".f32." type "." type " {" NAMES_##sums "}, " operands ";}" \
                 : SUMS_##sums(d) : "r"((int)(add)), __VA_ARGS__)
#define WGMMA(...) WGMMA_OF(16, PTX_TYPE, __VA_ARGS__)
#define FROM_SHARED(transposed) "l"(a), "l"(b), "n"(transposed)
#define FROM_REGISTERS(transposed) "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(transposed)
#define WGMMA_SHARED_32(t) WGMMA(32, 16, add, "%17, %18, p, 1, 1, %19, %19", FROM_SHARED(t))
#define WGMMA_SHARED_64(t) WGMMA(64, 32, add, "%33, %34, p, 1, 1, %35, %35", FROM_SHARED(t))
#define WGMMA_SHARED_128(t) WGMMA(128, 64, add, "%65, %66, p, 1, 1, %67, %67", FROM_SHARED(t))
#define WGMMA_REGISTERS_32(t) WGMMA(32, 16, add, "{%17, %18, %19, %20}, %21, p, 1, 1, %22", FROM_REGISTERS(t))
#define WGMMA_REGISTERS_64(t) WGMMA(64, 32, add, "{%33, %34, %35, %36}, %37, p, 1, 1, %38", FROM_REGISTERS(t))
#define WGMMA_REGISTERS_80(t) WGMMA(80, 40, add, "{%41, %42, %43, %44}, %45, p, 1, 1, %46", FROM_REGISTERS(t))
#define WGMMA_REGISTERS_96(t) WGMMA(96, 48, add, "{%49, %50, %51, %52}, %53, p, 1, 1, %54", FROM_REGISTERS(t))
#define WGMMA_REGISTERS_128(t) WGMMA(128, 64, add, "{%65, %66, %67, %68}, %69, p, 1, 1, %70", FROM_REGISTERS(t))
#define WGMMA_REGISTERS_192(t) WGMMA(192, 96, add, "{%97, %98, %99, %100}, %101, p, 1, 1, %102", FROM_REGISTERS(t))
#define WGMMA_REGISTERS_256(t) WGMMA(256, 128, add, "{%129, %130, %131, %132}, %133, p, 1, 1, %134", FROM_REGISTERS(t))
#define WGMMA_E4M3_64 WGMMA_OF(32, "e4m3", 64, 32, add, "%33, %34, p, 1, 1", "l"(a), "l"(b))
#define WGMMA_E4M3_128 WGMMA_OF(32, "e4m3", 128, 64, add, "%65, %66, p, 1, 1", "l"(a), "l"(b))
#define WGMMA_E4M3_REGISTERS_128 \
    WGMMA_OF(32, "e4m3", 128, 64, add, "{%65, %66, %67, %68}, %69, p, 1, 1", FROM_REGISTERS(0))
// clang-format on

// d (+)= a b', where the rows of both run along the sum.
INLINE void mma_shared_nt(int n, float *d, uint64_t a, uint64_t b, bool add) {
    if (FP8 && n == 64) WGMMA_E4M3_64;
    else if (FP8) WGMMA_E4M3_128;
    else if (n == 32) WGMMA_SHARED_32(0);
    else if (n == 64) WGMMA_SHARED_64(0);
    else WGMMA_SHARED_128(0);
}

INLINE void mma_registers_nt(int n, float *d, const uint32_t *a, uint64_t b, bool add) {
    if (FP8) WGMMA_E4M3_REGISTERS_128;
    else if (n == 32) WGMMA_REGISTERS_32(0);
    else if (n == 64) WGMMA_REGISTERS_64(0);
    else WGMMA_REGISTERS_128(0);
}

// d (+)= a b.
INLINE void mma_registers_nn(int n, float *d, const uint32_t *a, uint64_t b, bool add) {
    if (n == 64) WGMMA_REGISTERS_64(1);
    else if (n == 80) WGMMA_REGISTERS_80(1);
    else if (n == 96) WGMMA_REGISTERS_96(1);
    else if (n == 128) WGMMA_REGISTERS_128(1);
    else if (n == 192) WGMMA_REGISTERS_192(1);
    else WGMMA_REGISTERS_256(1);
}

// d (+)= a' b, 64 columns.
INLINE void mma_shared_tn(float *d, uint64_t a, uint64_t b, bool add) { WGMMA_SHARED_64(1); }
