// The forward pass: blocks claim tiles of one head's queries.
#include "kernels/hopper/forward_steps.cuh"
#include "kernels/hopper/gather.cuh"
#include "kernels/hopper/query_leader.cuh"
#include "kernels/hopper/widen_values.cuh"

typedef struct {
    QueryTiles tiles;
    char staging[CONSUMER_WARPS][STAGING_BYTES];
} Shared;
static_assert(sizeof(Shared) <= HOPPER_SHARED_BYTES, "shared memory");

// Stores the rows' LSE, and gives what their output must be multiplied by.
INLINE void finish_rows(const Arguments *a, uint32_t item, int warp, const Softmax *rows, float *factor) {
    const Problem *p = &a->work.problem;
    Slab slab = result_slab(item_at(item), first_line_of(warp));
    float sums[2] = {sum_of_row(rows, 0), sum_of_row(rows, 1)}, lse[2];
    int line = first_line() + 8 * (lane() % 4);
    bool writes = line < slab.rows && half_of(warp) == 0;
    if (RARELY(a->work.schedule.part_bits)) {
        UNROLLED_FOR (int r = 0; r < 2; r++)
            factor[r] = keep_part(&a->work, slab.batch, slab.head, slab.token + line, line / 8 == r && writes,
                                  rows->reference[r], sums[r]);
    } else {
        UNROLLED_FOR (int r = 0; r < 2; r++)
            factor[r] = finish_row(&a->work, slab.head, rows->reference[r], sums[r], &lse[r]);
        if (writes) store_lse(p, slab.batch, slab.head, slab.token + line, line < 8 ? lse[0] : lse[1]);
    }
    if (FP8) factor[0] *= rows->value_scale, factor[1] *= rows->value_scale;
    __syncwarp();
}

INLINE void store_output(const Arguments *a, uint32_t item, int warp, const float *factor, const float *o) {
    const Problem *p = &a->work.problem;
    Slab slab = result_slab(item_at(item), first_line_of(warp));
    store_rows(&a->out, &p->out, p->value_size, slab, half_of(warp) * VALUE_BOXES, o, VALUE_PIECES, factor,
               ((Shared *)shared_memory)->staging[warp], item * VALUE_BOXES);
}

INLINE void first_softmax(Consumer *c, const Work *work) {
    float shift[2];
    pin(c->s, SCORES);
    release_operands(c, true);
    cap_products(work, c->s);
    complete_scores(c, work);
    start_softmax(&c->rows, c->s);
    c->rescales = false;
    c->unsettled = choose_shifts(&c->rows, c->s, &work->scoring, shift);
    if (FP8) c->rows.value_scale = c->value_scale;
    make_weights(c, work, false, shift, c->rows.sum);
}

// One stream of steps over all of the block's items: an item's last P V runs under the next one's first softmax.
INLINE void consume(const Arguments *a, int warp) {
    TAKE_REGISTERS(CONSUMER_REGISTERS);
    const Work *work = &a->work;
    Consumer state, *c = &state;
    c->at = Cursor{warp};
    if (!begin_item(c, work)) return;
    start_turns(warp);
    issue_qk(c);
    pass_turn(warp);
    prepare_scores(c, work);
    MMA_WAIT(0);
    first_softmax(c, work);
    keep_weights(c);
    for (;;) {
        bool has_output = false;
        ROLLED_FOR (; !(c->at.flags & STEP_LAST); has_output = true) {
            await_keys(&c->at);
            if (FP8) read_flags(&c->at), read_scales(c); // before the products and the widening slow shared memory
            issue_qk(c);
            issue_pv(c, has_output);
            if (!CAPS_IN_TURN) pass_turn(warp);
            if (!FP8) read_flags(&c->at);
            prepare_scores(c, work);
            MMA_WAIT(1);
            later_softmax(c, work, true);
        }
        Softmax finished = c->rows;
        float factor[2];
        uint32_t item = c->at.item++;
        if (!begin_item(c, work)) {
            issue_pv(c, has_output);
            finish_rows(a, item, warp, &finished, factor);
            await_output(c, true);
            store_output(a, item, warp, factor, c->o);
            return await_staging_idle();
        }
        issue_qk(c);
        issue_pv(c, has_output);
        pass_turn(warp);
        finish_rows(a, item, warp, &finished, factor);
        prepare_scores(c, work);
        MMA_WAIT(1);
        first_softmax(c, work);
        keep_order(); // or the next wait moves above the exponentials
        await_output(c, true);
        keep_weights(c);
        store_output(a, item, warp, factor, c->o);
    }
}

KERNEL __launch_bounds__(THREADS, 1) KERNEL_NAME(const __grid_constant__ Arguments a) {
    int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) init_query_tiles();
    __syncthreads();
    if (warp < 4) produce(&a, warp);
    else if (FP8 && warp >= 4 + CONSUMER_WARPS) widen_values(warp - 4 - CONSUMER_WARPS);
    else if (GATHERS && warp >= 4 + CONSUMER_WARPS) gather(&a.work, warp - 4 - CONSUMER_WARPS);
    else consume(&a, warp - 4);
}
