// Sequences with few queries. A tile holds all the heads of a group, and each CTA takes an equal run of keys.
#include "kernels/portable/mainloop.cuh"
#include "kernels/scheduler/stream_k.cuh"

static_assert(FRAGMENTS == 1 && GATHERS, "a warp has 16 lines, of several heads");

INLINE void store_output(const Params *params, int column, const Sums *sums) {
    const WorkTile *work_tile = &own.work_tile;
    bool wide = work_tile->room >= 0 || params->problem.out.type == EXA_FLOAT32;
    float factors[2];
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        int line = first_line_of(0) + first_line() + 8 * r;
        bool exists = line < lines_in(params, work_tile);
        Delivery to = deliver_line(params, work_tile, line, exists, first_position() == 0, sums->rows->reference[r],
                                   sum_of_row(sums->rows, r));
        store_line(to.row + column * (wide ? 4 : 2), wide, exists ? params->problem.value_size - column : 0, sums->o,
                   SLICE, r, to.factor);
        factors[r] = to.factor;
    }
    if (uniform(work_tile->room) < 0) complete_slice(params, column, sums, factors);
}

KERNEL __launch_bounds__(THREADS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Params params) {
    Run run;
    start_run(&params, &run, my_warp() == 0);
    while (share_tile(&params, my_warp() == 0 && find_tile(&params, &run, true, &own.work_tile))) {
        bool has_lines = uniform(first_line_of(0) < lines_in(&params, &own.work_tile));
        ROLLED_FOR (int column = 0; column < (STREAMS ? params.problem.value_size : 1); column += SLICE) {
            Sums sums;
            sum_slice(&params, column, has_lines, &sums);
            if (has_lines) store_output(&params, column, &sums);
            __syncthreads();
        }
    }
}
