// The gradients of a score function's tables. A CTA is one warpgroup, as in bias_gradient.cu. It keeps a tile of Q and
// dO, computes dS again for each tile of keys, and adds it to exact sums (fragment/table_tiles.cuh).
#include "kernels/fragment/table_tiles.cuh"
#include "kernels/hopper/score_tiles.cuh"

KERNEL __launch_bounds__(128, RESIDENTS) KERNEL_NAME(const __grid_constant__ Arguments a) {
    Loads loads = start_loads(&a);
    sum_table_gradients(&a.params, &loads);
}
