// The forward pass: a block takes one tile of one head's queries.
#include "kernels/portable/mainloop.cuh"

INLINE void store_output(const Work *work, int column, const Sums *sums) {
    const Problem *p = &work->problem;
    const Item *item = &own.item;
    float factors[2 * FRAGMENTS];
    UNROLLED_FOR (int i = 0; i < 2 * FRAGMENTS; i++) {
        const Softmax *rows = &sums->rows[i / 2];
        int r = i % 2, row = item->first + first_line_of(i / 2) + first_line() + 8 * r;
        int token = item->sequence.q_start + row;
        bool exists = row < item->sequence.queries;
        bool writes = exists && first_position() == 0;
        float lse, factor, sum = sum_of_row(rows, r);
        if (work->schedule.part_bits) {
            factor = keep_part(work, item->batch, item->room, token, writes, rows->reference[r], sum);
        } else {
            factor = finish_row(work, item->head, rows->reference[r], sum, &lse);
            if (writes) store_lse(p, item->batch, item->head, token, lse);
        }
        store_line(element(&p->out, item->batch, item->room, token, column), p->out.type == EXA_FLOAT32,
                   exists ? p->value_size - column : 0, sums->o + i / 2 * SLICE / 2, SLICE, r, factor);
        factors[i] = factor;
    }
    if (!work->schedule.part_bits) complete_slice(work, column, sums, factors);
}

KERNEL __launch_bounds__(THREADS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Work work) {
    if (!take_item(&work, blockIdx.x)) return;
    ROLLED_FOR (int column = 0; column < (STREAMS ? work.problem.value_size : 1); column += SLICE) {
        Sums sums;
        sum_slice(&work, column, true, &sums);
        store_output(&work, column, &sums);
        if (STREAMS) __syncthreads();
    }
}
