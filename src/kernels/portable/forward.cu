// The forward pass: a CTA takes one tile of one head's queries.
//
// All warps load and multiply, and meet only at CTA-wide barriers. In each step of mainloop.cuh, V loads under
// S = Q K', and the next K under the softmax and O += P V.
#include "kernels/portable/mainloop.cuh"

KERNEL __launch_bounds__(THREADS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Params params) {
    if (!take_tile(&params, blockIdx.x)) return;
    ROLLED_FOR (int column = 0; column < (STREAMS ? params.problem.value_size : 1); column += SLICE) {
        Sums sums;
        sum_slice(&params, column, true, &sums);
        store_output(&params, column, &sums);
        if (STREAMS) __syncthreads();
    }
}
