// A running sum or maximum, and a round of a stable sort, over a CTA of FEWEST_SCAN_THREADS or more.
#pragma once

#include "kernels/arguments.h"
#include "kernels/ptx/basics.cuh"
#include "kernels/support/jobs.h"

// Includes this thread's value, which is not negative. `carry` stands before the first thread, and becomes the total.
INLINE int cta_scan(int x, bool maximum, int *carry) {
    __shared__ int totals[SCAN_THREADS / 32];
    x = warp_scan(x, maximum);
    __syncthreads();
    if (lane() == 31) totals[threadIdx.x / 32] = x;
    __syncthreads();
    int warps = combine(*carry, warp_scan(32 * lane() < (int)blockDim.x ? totals[lane()] : 0, maximum), maximum);
    int before = __shfl_sync(ALL_LANES, warps, threadIdx.x / 32 - 1);
    x = combine(x, threadIdx.x < 32 ? *carry : before, maximum);
    *carry = __shfl_sync(ALL_LANES, warps, 31);
    return x;
}

enum { SORT_BITS = 7, SORT_CLASSES = 1 << SORT_BITS };

// Gives next[key] and raises it, to the threads in their order. A negative key takes none.
INLINE int take_place(int key, int *next) {
    __shared__ int firsts[SCAN_THREADS / 32][SORT_CLASSES];
    int *own = firsts[threadIdx.x / 32];
    uint32_t peers = __match_any_sync(ALL_LANES, key), before = __popc(peers & low_bits(lane()));
    for (int i = lane(); i < SORT_CLASSES; i += 32) own[i] = 0;
    __syncwarp();
    if (key >= 0 && before == 0) own[key] = __popc(peers);
    __syncthreads();
    if (threadIdx.x < SORT_CLASSES) {
        int place = next[threadIdx.x];
#pragma unroll 4
        for (uint32_t warp = 0; warp < blockDim.x / 32; warp++) {
            int members = firsts[warp][threadIdx.x];
            firsts[warp][threadIdx.x] = place, place += members;
        }
        next[threadIdx.x] = place;
    }
    __syncthreads();
    int rank = key >= 0 ? own[key] + before : 0;
    __syncwarp();
    return rank;
}
