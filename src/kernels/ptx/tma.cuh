// TMA. One thread issues each copy.
#pragma once

#include "kernels/arguments.h"
#include "kernels/ptx/barrier.cuh"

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
