// Barriers in shared memory, named barriers, and counters in global memory.
#pragma once

#include "kernels/ptx/basics.cuh"

typedef uint64_t Barrier;

INLINE uint32_t shared_address(const void *pointer) { return (uint32_t)__cvta_generic_to_shared(pointer); }

INLINE void barrier_init(Barrier *barrier, int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(count));
}

INLINE void barrier_arrive(Barrier *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

INLINE void barrier_arrive_times(Barrier *barrier, int times) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(times) : "memory");
}

// Arrives, and holds the phase open until copies have brought this many bytes. They may have been started already.
INLINE void barrier_expect(Barrier *barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
                 : "memory");
}

INLINE void barrier_wait(Barrier *barrier, uint32_t phase) {
    asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}" ::"r"(
                     shared_address(barrier)),
                 "r"(phase)
                 : "memory");
}

// Between so many threads.
INLINE void named_sync(int name, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }
INLINE void named_arrive(int name, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Orders ordinary accesses before those of TMA and the tensor cores.
INLINE void fence_shared(void) { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void fence_global(void) { asm volatile("fence.proxy.async.global;" ::: "memory"); }

INLINE uint32_t load_acquire(const uint32_t *counter) {
    uint32_t seen;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    return seen;
}

INLINE void await_count(const uint32_t *counter, uint32_t count) {
    while (load_acquire(counter) != count) {
    }
}

INLINE void await_start(const uint32_t *counter) {
    while (!load_acquire(counter)) {
    }
}

INLINE void add_release(uint32_t *counter, uint32_t value) {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

INLINE void store_release(uint32_t *counter, uint32_t value) {
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}
