// Sequences with few queries. A tile holds all the heads of a group, and each CTA takes an equal run of keys.
//
// Its steps are those of forward.cu. The first warp finds the work tiles.
#include "kernels/portable/mainloop.cuh"
#include "kernels/scheduler/stream_k.cuh"

static_assert(FRAGMENTS == 1 && GATHERS, "a warp has 16 lines, of several heads");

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
