// The bias's gradient. A CTA is one warpgroup, whose loads by TMA share one barrier (score_tiles.cuh). It owns a tile
// of the gradient, and sums dS over a slice of all that the tile was broadcast to (fragment/bias_tiles.cuh).
#include "kernels/fragment/bias_tiles.cuh"
#include "kernels/hopper/score_tiles.cuh"

static_assert(sizeof(BiasSums) <= offsetof(Shared, full), "the sums take the tiles' place");

KERNEL __launch_bounds__(128) KERNEL_NAME(const __grid_constant__ Arguments a) {
    Loads loads = start_loads(&a);
    for (int64_t tile = blockIdx.x; tile < bias_tiles(&a.params.problem) * a.params.bias_slices; tile += gridDim.x) {
        own_tile(&a.params, tile, &loads, *(BiasSums *)shared_memory, add_tile);
        fence_shared();
        __syncthreads();
    }
}
