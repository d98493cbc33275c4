// The sums of rows whose LSE is too coarse for the backward pass.
#include "kernels/fragment/recount.cuh"
#include "kernels/portable/score_tiles.cuh"

KERNEL __launch_bounds__(THREADS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Params params) {
    Loads loads = {0};
    recount_tiles(&params, &loads);
}
