// The backward sweep for dK and dV.
#include "kernels/portable/sweep.cuh"

KERNEL __launch_bounds__(THREADS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Work work) {
    const Problem *p = &work.problem;
    const Item *item = &own.item;
    if (!take_item(&work, blockIdx.x)) return;
    ROLLED_FOR (int of_values = 0; of_values < 2; of_values++)
        ROLLED_FOR (int column = 0; column < (of_values ? p->value_size : p->head_size); column += SLICE) {
            float sums[SLICE / 2];
            sum_slice(&work, of_values, column, sums);
            int key = item->first + 16 * my_warp();
            store_fragments(key_gradient(p, &item->sequence, item->batch, item->room, key, column, of_values), sums, 1,
                            SLICE, of_values ? p->dropout_gain : p->scale);
        }
}
