// The gradients of a score function's tables, at any head size.
#include "kernels/fragment/table_tiles.cuh"
#include "kernels/portable/score_tiles.cuh"

KERNEL __launch_bounds__(THREADS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Params params) {
    Loads loads = {0};
    sum_table_gradients(&params, &loads);
}
