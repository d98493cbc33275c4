// The backward sweep for dQ.
#include "kernels/portable/sweep.cuh"

KERNEL __launch_bounds__(THREADS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Work work) {
    const Problem *p = &work.problem;
    const Item *item = &own.item;
    if (!take_item(&work, blockIdx.x)) return;
    ROLLED_FOR (int column = 0; column < p->head_size; column += SLICE) {
        float sums[SLICE / 2];
        sum_slice(&work, false, column, sums, NULL);
        int row = item->first + 16 * my_warp();
        store_fragments(query_gradient(p, &item->sequence, item->batch, item->room, row, column), sums, 1, SLICE,
                        work.scoring.after_gain);
    }
}
