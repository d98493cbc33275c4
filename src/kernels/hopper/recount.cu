// The sums of rows whose LSE is too coarse for the backward pass. A CTA is one warpgroup, as in bias_gradient.cu.
// It looks through the row blocks, and computes the scores again only where it finds such a row (fragment/recount.cuh).
#include "kernels/fragment/recount.cuh"
#include "kernels/hopper/score_tiles.cuh"

KERNEL __launch_bounds__(128) KERNEL_NAME(const __grid_constant__ Arguments a) {
    Loads loads = start_loads(&a);
    recount_tiles(&a.params, &loads);
}
