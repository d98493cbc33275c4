// Copies to and from global memory: by TMA, and by lanes.
#pragma once

#include "kernels/ptx/barrier.cuh"
#include "kernels/variant.cuh"

// TMA. One thread issues each copy.

// Up to COUNTDOWN rows of one head, from row `token` of the tensor.
typedef struct __align__(16) {
    int32_t batch, head, token, rows;
}
Slab;

#define BOX_COORDINATES(slab, box)                                                                                     \
    "r"((box)*BOX_COLUMNS), "r"(COUNTDOWN - (slab).rows), "r"((slab).token + (slab).rows), "r"((slab).head),           \
        "r"((slab).batch)

INLINE void load_box(uint32_t to, const CUtensorMap *map, Slab slab, int box, Barrier *barrier) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to),
                 "l"(map), "r"(shared_address(barrier)), BOX_COORDINATES(slab, box)
                 : "memory");
}

INLINE void prefetch_box(const CUtensorMap *map, Slab slab, int box) {
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(map),
                 BOX_COORDINATES(slab, box));
}

INLINE void store_box(const CUtensorMap *map, Slab slab, int box, uint32_t from) {
    asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::"l"(map),
                 "r"(from), BOX_COORDINATES(slab, box)
                 : "memory");
}

INLINE void load_bytes(uint32_t to, const void *from, int bytes, Barrier *barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(shared_address(barrier))
                 : "memory");
}

INLINE void store_bytes(void *to, uint32_t from, int bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
                 : "memory");
}

INLINE void add_floats(float *to, uint32_t from, int bytes) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to), "r"(from),
                 "r"(bytes)
                 : "memory");
}

INLINE void commit_stores(void) { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
INLINE void await_stores_written(void) { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
// Waits until all but this many groups of stores have read their shared memory.
#define AWAIT_STORES_READ(pending) asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(pending) : "memory")

// Copies in which each lane has its own addresses.

// In global memory. It may be 0, or lie outside a tensor, where the copy is not `real`.
typedef uint64_t Address;

// How L2 treats the rows. Those that are read `once` leave first, and so spare the code and the tables.
INLINE uint64_t cache_policy(bool once) {
    uint64_t policy;
    if (once) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

// 16 bytes, or zeros if not `real`; the thread does not wait for them.
INLINE void copy_chunk(uint32_t to, Address from, bool real, uint64_t policy) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
                 "r"(real ? 16 : 0), "l"(policy)
                 : "memory");
}

#define COPY_ASYNC(level, bytes)                                                                                       \
    asm volatile("{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async." level ".shared.global.L2::128B [%0], [%1], " bytes   \
                 ", p;}" ::"r"(to),                                                                                    \
                 "l"(from), "r"((int)real)                                                                             \
                 : "memory")

// Likewise 16, 8 or 4 bytes, under L2's usual policy.
INLINE void copy_bytes(uint32_t to, Address from, int bytes, bool real) {
    if (bytes == 16) COPY_ASYNC("cg", "16");
    else if (bytes == 8) COPY_ASYNC("ca", "8");
    else COPY_ASYNC("ca", "4");
}

// Waits for all of this thread's copies.
INLINE void await_copies(void) { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Or for all but the latest of the groups that it has committed.
INLINE void commit_copies(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }
INLINE void await_earlier_copies(void) { asm volatile("cp.async.wait_group 1;" ::: "memory"); }

// Arrives once this thread's copies have landed. compute-sanitizer miscounts the form without `noinc`.
INLINE void barrier_arrive_after_chunks(Barrier *barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

#define LOAD_ELEMENT(type)                                                                                             \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global." type " %0, [%1];}"                               \
                 : "+r"(x)                                                                                             \
                 : "l"(from), "r"((int)real))

// 1, 2 or 4 bytes, or zero if not `real`.
INLINE uint32_t load_element(Address from, int bytes, bool real) {
    uint32_t x = 0;
    if (bytes == 1) LOAD_ELEMENT("u8");
    else if (bytes == 2) LOAD_ELEMENT("u16");
    else LOAD_ELEMENT("u32");
    return x;
}

// Eight bytes that bypass L1, or zeros if not `real`.
INLINE uint2 load_eight_bytes(Address from, bool real, uint64_t policy) {
    uint2 x = {0, 0};
    asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0;"
                 " @p ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v2.u32 {%0, %1}, [%2], %4;}"
                 : "+r"(x.x), "+r"(x.y)
                 : "l"(from), "r"((int)real), "l"(policy));
    return x;
}

INLINE uint4 load_chunk(Address from, bool real, uint64_t policy) {
    uint4 x = {0, 0, 0, 0};
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0;"
                 " @p ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %6;}"
                 : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
                 : "l"(from), "r"((int)real), "l"(policy));
    return x;
}

INLINE uint4 load_shared_chunk(uint32_t from) {
    uint4 x;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(from)
                 : "memory");
    return x;
}

INLINE void store_chunk(uint32_t to, const uint32_t *x) {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
                 : "memory");
}

// Adds to global memory in L2, without waiting. The caller sees to the order of the additions.
INLINE void add_float(float *to, float x) {
    asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(to), "f"(x) : "memory");
}

// For a cache whose rows are not whole, aligned chunks of 16 bytes; only general variants that gather take those.
// As many elements as 16 bytes of the variant's type hold, packed in their own size of `bytes`, which is a constant.
// Those from `columns` on are zero, and all are if there is no row.
INLINE uint4 load_unaligned_chunk(const View *view, int bytes, Address row, int column, int columns) {
    int64_t step = view->stride[COLUMN] * bytes;
    int real = row ? columns - column : 0;
    uint32_t words[4] = {};
    row += column * step;
    UNROLLED_FOR (int i = 0; i < ((int)TYPE == EXA_FLOAT32 ? 4 : 8); i++, row += step)
        words[i * bytes / 4] |= load_element(row, bytes, i < real) << i * bytes % 4 * 8;
    return make_uint4(words[0], words[1], words[2], words[3]);
}
