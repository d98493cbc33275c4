// The forward pass. A CTA stays on its SM, keeps a tile of queries, and streams keys and values past it.
//
// - Warp 2, the scheduler, claims the next work tile (tile_found) when the producer asks for it (tile_wanted).
// - Warp 0, the producer, finds and publishes the steps (step_full), and loads Q and K by TMA (q_full, k_full).
// - Warps 1 and 3 follow the steps: the first loads V (v_full), the second paged K, or the bias (bias_full).
// - Consumer warpgroups own 64 lines each, and free the buffers (q_empty, k_empty, v_empty). In ping-pong they take
//   turns at the tensor cores, through named barriers.
// - A last warpgroup, if there is one, gathers the rows that TMA cannot load, or widens an e4m3 V.
//
// The main loop is take_later_steps. Around it, change_tiles hides one work tile's epilogue under the next one's start.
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
INLINE void finish_rows(const Params *params, uint32_t work_tile, int warp, const Softmax *rows, int partial,
                        float *factor) {
    Slab slab = slab_at(work_tile, first_line_of(warp), STORE_ROWS);
    float sums[2] = {sum_of_row(rows, 0), sum_of_row(rows, 1)}, lse[2];
    int line = first_line() + 8 * (lane() % 4);
    bool writes = line < slab.rows && half_of(warp) == 0, is_low = line < 8;
    if (partial >= 0) {
        factor[0] = factor[1] = 1;
        if (writes)
            keep_statistics(&params->partials, partial, first_line_of(warp) + line,
                            is_low ? rows->reference[0] : rows->reference[1], is_low ? sums[0] : sums[1]);
    } else {
        finish_rows_of_head(params, slab.head, 2, rows->reference, sums, factor, lse);
        if (writes) store_lse(&params->problem, slab.batch, slab.head, slab.token + line, is_low ? lse[0] : lse[1]);
        if (GENERAL && writes)
            store_maximum(params, slab.batch, slab.head, slab.token + line,
                          is_low ? rows->reference[0] : rows->reference[1], is_low ? lse[0] : lse[1]);
    }
    if (FP8) factor[0] *= rows->value_scale, factor[1] *= rows->value_scale;
    __syncwarp();
}

INLINE void store_output(const Arguments *a, uint32_t work_tile, int warp, bool is_float32, const float *factor,
                         const float *o) {
    const Problem *p = &a->params.problem;
    Slab slab = slab_at(work_tile, first_line_of(warp), STORE_ROWS);
    int box = half_of(warp) * VALUE_BOXES;
    if (is_float32)
        store_float32_rows(
            destination_of_warp(&a->params, work_tile_at(work_tile), first_line_of(warp), 0, &p->out, slab), slab.rows,
            p->value_size, box, o, VALUE_K_STEPS, factor);
    else
        store_staged_rows(&a->out, slab, box, o, VALUE_K_STEPS, factor, ((Shared *)shared_memory)->staging[warp],
                          work_tile * VALUE_BOXES);
}

INLINE void first_softmax(Consumer *c, const Params *params) {
    float shift[2];
    pin(c->s, SCORES);
    release_operands(c, true);
    shape_products(c, params);
    complete_scores(c, params);
    start_softmax(&c->rows, c->s);
    c->rescales = false;
    c->unsettled = choose_shifts(&c->rows, c->s, &params->scoring, shift);
    if (FP8) c->rows.value_scale = c->value_scale;
    make_weights(c, params, false, shift, c->rows.sum);
}

// A work tile whose output has been stored.
typedef struct {
    uint32_t work_tile;
    float factor[2];
    bool is_lost;
} Stored;

// The steps of a work tile after its first, but for the last P V. Returns whether there were any.
INLINE bool take_later_steps(Consumer *c, const Params *params) {
    bool any = false;
    ROLLED_FOR (; !(c->at.flags & STEP_LAST); any = true) {
        // 1. S = Q K' of this step, and O += P V of the one before.
        await_keys(&c->at);
        if (FP8) read_flags(&c->at), read_scales(c); // before the products and the dequantizing slow shared memory
        load_form(c, params);
        issue_qk(c);
        issue_pv(c, any);
        if (!CAPS_IN_TURN) pass_turn(c->at.warp);
        // 2. What needs no scores: the mask's bits, and the bias.
        if (!FP8) read_flags(&c->at);
        prepare_scores(c, params);
        // 3. The online softmax, under that P V.
        MMA_WAIT(1);
        later_softmax(c, params, true);
    }
    return any;
}

// A work tile's last P V and its store run under the next work tile's first step.
INLINE void change_tiles(Consumer *c, const Arguments *a, bool has_output, Stored *stored) {
    const Params *params = &a->params;
    Softmax finished = c->rows;
    load_form(c, params);
    issue_qk(c);
    issue_pv(c, has_output);
    pass_turn(c->at.warp);
    finish_rows(params, stored->work_tile, c->at.warp, &finished, -1, stored->factor);
    prepare_scores(c, params);
    MMA_WAIT(1);
    first_softmax(c, params);
    keep_order(); // or the next wait moves above the exponentials
    await_output(c, true);
    keep_weights(c);
    store_output(a, stored->work_tile, c->at.warp, false, stored->factor, c->o);
    stored->is_lost = needs_rescue(params, c->o, VALUES / 2, stored->factor);
}

// Ends a work tile or a segment with nothing else in flight. Returns whether it has stored the output.
INLINE bool drain(Consumer *c, const Arguments *a, bool has_output, uint32_t flags, Folds *folds, Stored *stored) {
    const Params *params = &a->params;
    issue_pv(c, has_output);
    if (RARELY(flags & STEP_FOLDS)) {
        float units[2] = {c->rows.value_scale, c->rows.value_scale};
        fold_rows(params, folds->rows, flags, &c->rows, FP8 ? units : NULL);
        c->rows.value_scale = 1;
    }
    int partial = uniform(work_tile_at(stored->work_tile)->partial);
    finish_rows(params, stored->work_tile, c->at.warp, &c->rows, partial, stored->factor);
    await_output(c, true);
    if (RARELY(flags & STEP_FOLDS)) fold_output(folds->rows, folds->o, flags, c->o, VALUES / 2);
    if (flags & STEP_CONTINUES) return false;
    if (flags & STEP_DRAINS) await_staging_idle(); // the next tile counts on this one's having used it
    store_output(a, stored->work_tile, c->at.warp, flags & STEP_DRAINS, stored->factor, c->o);
    stored->is_lost = needs_rescue(params, c->o, VALUES / 2, stored->factor) && partial < 0;
    return partial < 0;
}

// One stream of steps over the CTA's work tiles, until one needs more than change_tiles does. If `drains`, nothing is
// in flight on entry or on return. Returns false when no work tile is left.
INLINE bool stream_tiles(Consumer *c, const Arguments *a, bool *drains, Folds *folds, Stored *stored) {
    const Params *params = &a->params;
    if (*drains) {
        if (!begin_tile(c, params)) return false;
        load_form(c, params);
        issue_qk(c);
        pass_turn(c->at.warp);
        prepare_scores(c, params);
        MMA_WAIT(0);
        first_softmax(c, params);
        keep_weights(c);
    }
    bool has_output;
    uint32_t flags;
    do {
        has_output = take_later_steps(c, params);
        stored->work_tile = c->at.work_tile, flags = c->at.flags;
        c->at.work_tile += !(flags & STEP_CONTINUES);
        *drains = flags & (STEP_FOLDS | (int)STEP_DRAINS) || !begin_tile(c, params);
        if (*drains) break;
        change_tiles(c, a, has_output, stored);
    } while (!RARELY(stored->is_lost || present(&params->problem.out_rest)));
    stored->is_lost &= !*drains;
    if (*drains && !drain(c, a, has_output, flags, folds, stored)) return true;
    if (present(&params->problem.out_rest))
        store_rest(params, corner_of(params, stored->work_tile, c->at.warp), half_of(c->at.warp) * VALUES, c->o, VALUES,
                   stored->factor);
    return true;
}

// The rarer a thing is, the further out its loop. A jump over it inside would miss the instruction cache, which costs
// short work tiles a tenth of their time.
INLINE void consume(const Arguments *a, int warp) {
    TAKE_REGISTERS(CONSUMER_REGISTERS);
    Consumer state, *c = &state;
    Folds folds;
    c->at = Cursor{warp};
    start_ping_pong(warp);
    for (bool drains = true;;) {
        Stored stored = {};
        do {
            if (!stream_tiles(c, a, &drains, &folds, &stored)) return await_staging_idle();
        } while (!RARELY(stored.is_lost));
        await_stores_written(), fence_global(), rescue_warp(c, &a->params, stored.work_tile);
    }
}

KERNEL __launch_bounds__(THREADS, 1) KERNEL_NAME(const __grid_constant__ Arguments a) {
    int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) init_query_tiles();
    __syncthreads();
    if (warp < 4) run_producer_warps(&a, warp);
    else if (WIDENS && warp >= 4 + CONSUMER_WARPS) dequantize_values(warp - 4 - CONSUMER_WARPS);
    else if (GATHERS && warp >= 4 + CONSUMER_WARPS) gather(&a.params, warp - 4 - CONSUMER_WARPS, move_key_strip);
    else consume(&a, warp - 4);
}
