// The backward sweep for dQ. A CTA takes a tile of queries, and walks its keys once for each slice of the gradient's
// columns. All warps load and multiply; sweep.cuh has the steps.
#include "kernels/portable/sweep.cuh"

KERNEL __launch_bounds__(THREADS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Params params) {
    const Problem *p = &params.problem;
    const WorkTile *work_tile = &own.work_tile;
    if (!take_tile(&params, blockIdx.x)) return;
    ROLLED_FOR (int column = 0; column < columns_of_dq(p); column += SLICE) {
        float sums[SLICE / 2];
        if (TANGENT) sum_tangent_slice(&params, JVP, column, sums);
        else sum_slice(&params, false, column, sums, NULL);
        store_fragments(query_gradient(p, &params.partials, work_tile->partial, &work_tile->sequence, work_tile->batch,
                                       HeadRow{work_tile->head, work_tile->first}, 16 * my_warp(), column),
                        sums, 1, SLICE, JVP ? 1 : params.scoring.after_gain);
    }
}
