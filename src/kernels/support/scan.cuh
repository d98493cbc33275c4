// A running sum or maximum over a CTA of SCAN_THREADS threads.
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
    int warps = combine(*carry, warp_scan(totals[lane()], maximum), maximum);
    int before = __shfl_sync(ALL_LANES, warps, threadIdx.x / 32 - 1);
    x = combine(x, threadIdx.x < 32 ? *carry : before, maximum);
    *carry = __shfl_sync(ALL_LANES, warps, 31);
    return x;
}
