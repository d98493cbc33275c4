// The forward pass: a CTA takes one tile of one head's queries.
#include "kernels/portable/mainloop.cuh"

INLINE void store_output(const Params *params, int column, const Sums *sums) {
    const Problem *p = &params->problem;
    const WorkTile *work_tile = &own.work_tile;
    float factors[2 * FRAGMENTS];
    UNROLLED_FOR (int i = 0; i < 2 * FRAGMENTS; i++) {
        const Softmax *rows = &sums->rows[i / 2];
        int r = i % 2, row = work_tile->first + first_line_of(i / 2) + first_line() + 8 * r;
        int token = work_tile->sequence.q_start + row;
        bool exists = row < work_tile->sequence.queries;
        bool writes = exists && first_position() == 0;
        float lse, factor, sum = sum_of_row(rows, r);
        if (params->schedule.split_bits) {
            factor = keep_partial(params, work_tile->batch, work_tile->room, token, writes, rows->reference[r], sum);
        } else {
            factor = finish_row(params, work_tile->head, rows->reference[r], sum, &lse);
            if (writes) store_lse(p, work_tile->batch, work_tile->head, token, lse);
        }
        store_line(element(&p->out, work_tile->batch, work_tile->room, token, column), p->out.type == EXA_FLOAT32,
                   exists ? p->value_size - column : 0, sums->o + i / 2 * SLICE / 2, SLICE, r, factor);
        factors[i] = factor;
    }
    if (!params->schedule.split_bits) complete_slice(params, column, sums, factors);
}

KERNEL __launch_bounds__(THREADS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Params params) {
    if (!take_tile(&params, blockIdx.x)) return;
    ROLLED_FOR (int column = 0; column < (STREAMS ? params.problem.value_size : 1); column += SLICE) {
        Sums sums;
        sum_slice(&params, column, true, &sums);
        store_output(&params, column, &sums);
        if (STREAMS) __syncthreads();
    }
}
