// The bias's gradient, at any head size.
#include "kernels/fragment/bias_tiles.cuh"
#include "kernels/portable/score_tiles.cuh"

static_assert(sizeof(BiasSums) <= SHARED_BYTES, "shared memory");

KERNEL __launch_bounds__(THREADS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Params params) {
    Loads loads = {0};
    for (int64_t tile = blockIdx.x; tile < bias_tiles(&params.problem) * params.bias_slices; tile += gridDim.x) {
        own_tile(&params, tile, &loads, *(BiasSums *)shared_memory);
        __syncthreads();
    }
}
