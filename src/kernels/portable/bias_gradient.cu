// The bias's gradient or its tangent, at any head size.
#include "kernels/fragment/bias_tiles.cuh"
#include "kernels/portable/score_tiles.cuh"
#include "kernels/portable/tangents.cuh"

static_assert(sizeof(BiasSums) <= SHARED_BYTES, "shared memory");

INLINE void add_tangent_tile(const Params *params, Corner tile, Loads *loads, float *sums) {
    float base[SCORES], moved[SCORES], statistics[8];
    Corner at = my_fragment(tile);
    load_score_tile(params, tile, loads, true, false);
    stream_tangents(params, tile, true, load_row_statistics(params, at, statistics), true, &loads->stage, Bands{}, base,
                    moved);
    await_tiles();
    add_visible(params, at, NULL, visible_bits(&params->problem, at, true), moved, sums);
}

KERNEL __launch_bounds__(THREADS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Params params) {
    Loads loads = {0};
    for (int64_t tile = blockIdx.x; tile < bias_tiles(&params.problem) * params.bias_slices; tile += gridDim.x) {
        own_tile(&params, tile, &loads, *(BiasSums *)shared_memory, TANGENT ? add_tangent_tile : add_tile);
        __syncthreads();
    }
}
