// Sequences with few queries. A tile holds all the heads of a group, and each block takes an equal run of keys.
#include "kernels/portable/mainloop.cuh"
#include "kernels/scheduler/stream_k.cuh"

static_assert(FRAGMENTS == 1 && GATHERS, "a warp has 16 lines, of several heads");

INLINE void store_output(const Work *work, int column, const Sums *sums) {
    const Item *item = &own.item;
    bool wide = item->room >= 0 || work->problem.out.type == EXA_FLOAT32;
    float factors[2];
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        int line = first_line_of(0) + first_line() + 8 * r;
        bool exists = line < lines_in(work, item);
        Delivery to = deliver_line(work, item, line, exists, first_position() == 0, sums->rows->reference[r],
                                   sum_of_row(sums->rows, r));
        store_line(to.row + column * (wide ? 4 : 2), wide, exists ? work->problem.value_size - column : 0, sums->o,
                   SLICE, r, to.factor);
        factors[r] = to.factor;
    }
    if (uniform(item->room) < 0) complete_slice(work, column, sums, factors);
}

KERNEL __launch_bounds__(THREADS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Work work) {
    Run run;
    start_run(&work, &run, my_warp() == 0);
    while (share_item(&work, my_warp() == 0 && find_item(&work, &run, true, &own.item))) {
        bool has_lines = uniform(first_line_of(0) < lines_in(&work, &own.item));
        ROLLED_FOR (int column = 0; column < (STREAMS ? work.problem.value_size : 1); column += SLICE) {
            Sums sums;
            sum_slice(&work, column, has_lines, &sums);
            if (has_lines) store_output(&work, column, &sums);
            __syncthreads();
        }
    }
}
