// The backward sweep for dK and dV. A CTA takes a tile of keys, and walks its queries once for each slice of the
// gradients' columns. All warps load and multiply; sweep.cuh has the steps.
#include "kernels/portable/sweep.cuh"

INLINE void store_slice(const Params *params, bool of_values, int column, const float *sums) {
    const Problem *p = &params->problem;
    store_fragments(key_gradient(params, &own.work_tile, 16 * my_warp(), column, of_values), sums, 1, SLICE,
                    of_values ? p->dropout_gain : params->scoring.after_gain);
}

KERNEL __launch_bounds__(THREADS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Params params) {
    const Problem *p = &params.problem;
    if (!take_tile(&params, blockIdx.x)) return;
    ROLLED_FOR (int of_values = 0; of_values <= !SUMS_BOTH; of_values++) {
        int columns = SUMS_BOTH ? max(p->head_size, p->value_size) : of_values ? p->value_size : p->head_size;
        ROLLED_FOR (int column = 0; column < columns; column += SLICE) {
            float sums[SLICE / 2], dv[SLICE / 2];
            if (TANGENT) sum_tangent_slice(&params, of_values, column, sums);
            else sum_slice(&params, of_values, column, sums, dv);
            store_slice(&params, of_values, column, sums);
            if (SUMS_BOTH) store_slice(&params, true, column, dv);
        }
    }
}
