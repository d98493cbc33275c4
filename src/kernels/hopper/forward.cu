// The forward pass: blocks claim tiles of one head's queries.
#include "kernels/hopper/load/dequantize.cuh"
#include "kernels/hopper/load/gather.cuh"
#include "kernels/hopper/load/keys.cuh"
#include "kernels/hopper/mainloop.cuh"

typedef struct {
    QueryTiles tiles;
    char staging[CONSUMER_WARPS][STAGING_BYTES];
} Shared;
static_assert(sizeof(Shared) <= HOPPER_SHARED_BYTES, "shared memory");

// Stores the rows' LSE, and gives what their output must be multiplied by.
INLINE void finish_rows(const Work *work, const Item *item, int warp, const Softmax *rows, bool is_part,
                        float *factor) {
    Slab slab = result_slab(item, first_line_of(warp));
    float sums[2] = {sum_of_row(rows, 0), sum_of_row(rows, 1)}, lse[2];
    int line = first_line() + 8 * (lane() % 4);
    bool writes = line < slab.rows && half_of(warp) == 0;
    if (is_part) {
        UNROLLED_FOR (int r = 0; r < 2; r++)
            factor[r] = keep_part(work, slab.batch, slab.head, slab.token + line, line / 8 == r && writes,
                                  rows->reference[r], sums[r]);
    } else {
        finish_rows_of_head(work, slab.head, 2, rows->reference, sums, factor, lse);
        if (writes) store_lse(&work->problem, slab.batch, slab.head, slab.token + line, line < 8 ? lse[0] : lse[1]);
    }
    if (FP8) factor[0] *= rows->value_scale, factor[1] *= rows->value_scale;
    __syncwarp();
}

INLINE void store_output(const Arguments *a, uint32_t item, int warp, bool is_float32, const float *factor,
                         const float *o) {
    Slab slab = result_slab(item_at(item), first_line_of(warp));
    int box = half_of(warp) * VALUE_BOXES;
    if (is_float32)
        store_float32_rows(&a->work.problem.out, a->work.problem.value_size, slab, box, o, VALUE_PIECES, factor);
    else
        store_staged_rows(&a->out, slab, box, o, VALUE_PIECES, factor, ((Shared *)shared_memory)->staging[warp],
                          item * VALUE_BOXES);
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

// An item whose output has been stored.
typedef struct {
    uint32_t item;
    float factor[2];
    bool is_lost;
} Stored;

// The steps of an item after its first, but for the last P V. Returns whether there were any.
INLINE bool take_later_steps(Consumer *c, const Work *work) {
    bool any = false;
    ROLLED_FOR (; !(c->at.flags & STEP_LAST); any = true) {
        await_keys(&c->at);
        if (FP8) read_flags(&c->at), read_scales(c); // before the products and the widening slow shared memory
        issue_qk(c);
        issue_pv(c, any);
        if (!CAPS_IN_TURN) pass_turn(c->at.warp);
        if (!FP8) read_flags(&c->at);
        prepare_scores(c, work);
        MMA_WAIT(1);
        later_softmax(c, work, true);
    }
    return any;
}

// An item's last P V and its store run under the next item's first step.
INLINE void change_items(Consumer *c, const Arguments *a, bool has_output, Stored *stored) {
    const Work *work = &a->work;
    Softmax finished = c->rows;
    issue_qk(c);
    issue_pv(c, has_output);
    pass_turn(c->at.warp);
    finish_rows(work, item_at(stored->item), c->at.warp, &finished, false, stored->factor);
    prepare_scores(c, work);
    MMA_WAIT(1);
    first_softmax(c, work);
    keep_order(); // or the next wait moves above the exponentials
    await_output(c, true);
    keep_weights(c);
    store_output(a, stored->item, c->at.warp, false, stored->factor, c->o);
    stored->is_lost = needs_rescue(work, c->o, VALUES / 2, stored->factor);
}

// Ends an item or a segment with nothing else in flight. Returns whether it has stored the item.
INLINE bool drain(Consumer *c, const Arguments *a, bool has_output, uint32_t flags, Folds *folds, Stored *stored) {
    const Work *work = &a->work;
    issue_pv(c, has_output);
    if (RARELY(flags & STEP_FOLDS)) {
        float units[2] = {c->rows.value_scale, c->rows.value_scale};
        fold_rows(work, folds->rows, flags, &c->rows, FP8 ? units : NULL);
        c->rows.value_scale = 1;
    }
    finish_rows(work, item_at(stored->item), c->at.warp, &c->rows, work->schedule.part_bits, stored->factor);
    await_output(c, true);
    if (RARELY(flags & STEP_FOLDS)) fold_output(folds->rows, folds->o, flags, c->o, VALUES / 2);
    if (flags & STEP_CONTINUES) return false;
    store_output(a, stored->item, c->at.warp, work->problem.out.type == EXA_FLOAT32, stored->factor, c->o);
    stored->is_lost = needs_rescue(work, c->o, VALUES / 2, stored->factor) && !work->schedule.part_bits;
    return true;
}

// One stream of steps over the block's items, until one needs more than change_items does. If `drains`, nothing is in
// flight on entry or on return. Returns false when no item is left.
INLINE bool stream_items(Consumer *c, const Arguments *a, bool *drains, Folds *folds, Stored *stored) {
    const Work *work = &a->work;
    if (*drains) {
        if (!begin_item(c, work)) return false;
        issue_qk(c);
        pass_turn(c->at.warp);
        prepare_scores(c, work);
        MMA_WAIT(0);
        first_softmax(c, work);
        keep_weights(c);
    }
    bool has_output;
    uint32_t flags;
    do {
        has_output = take_later_steps(c, work);
        stored->item = c->at.item, flags = c->at.flags;
        c->at.item += !(flags & STEP_CONTINUES);
        *drains = flags & STEP_FOLDS || work->problem.out.type == EXA_FLOAT32 || !begin_item(c, work);
        if (*drains) break;
        change_items(c, a, has_output, stored);
    } while (!RARELY(stored->is_lost || present(&work->problem.out_rest)));
    stored->is_lost &= !*drains;
    if (*drains && !drain(c, a, has_output, flags, folds, stored)) return true;
    if (present(&work->problem.out_rest))
        store_rest(work, item_at(stored->item), first_line_of(c->at.warp), half_of(c->at.warp) * VALUES, c->o, VALUES,
                   stored->factor);
    return true;
}

// The rarer a thing is, the further out its loop. A jump over it inside would miss the instruction cache, which costs
// short items a tenth of their time.
INLINE void consume(const Arguments *a, int warp) {
    TAKE_REGISTERS(CONSUMER_REGISTERS);
    Consumer state, *c = &state;
    Folds folds;
    c->at = Cursor{warp};
    start_turns(warp);
    for (bool drains = true;;) {
        Stored stored = {};
        do {
            if (!stream_items(c, a, &drains, &folds, &stored)) return await_staging_idle();
        } while (!RARELY(stored.is_lost));
        await_stores_written(), fence_global(), rescue_warp(c, &a->work, stored.item);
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
