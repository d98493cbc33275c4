// Sequences with few queries. A tile holds all the heads of a group.
//
// Under a stream of keys, fetching an instruction for the first time takes microseconds. So nothing here is compiled
// twice, and in plain variants an empty item takes all warps through their code while the leader reads the lengths.
#include "kernels/hopper/load/gather.cuh"
#include "kernels/hopper/load/keys.cuh"
#include "kernels/hopper/mainloop.cuh"
#include "kernels/scheduler/stream_k.cuh"

static_assert(sizeof(QueryTiles) <= HOPPER_SHARED_BYTES, "shared memory");
static_assert(GATHERS && !LATE_GUARD && !HELD_PIECES, "an item's first step must be like any other");

// It touches no global memory, so it need not wait for the previous kernel.
INLINE void lead_empty_item(Leader *leader) {
    Step step = {{0, 0, 0, 0}, STEP_FIRST | STEP_LAST | STEP_EDGE};
    if (lane() == 0) *next_item(leader) = Item{}, publish_step(&TILES->queues, 0, step);
    advance(&leader->k, K_STAGES), leader->steps++, leader->items++;
}

INLINE void lead_by_runs(const Arguments *a) {
    Leader leader = {{0, 1}, {0, 1}};
    Run run;
    if (!GENERAL) lead_empty_item(&leader);
    start_run(&a->work, &run, true);
    while (find_item(&a->work, &run, true, next_item(&leader)))
        lead_item(a, &leader, reach_of_item(&a->work, next_item(&leader)));
    hand_over_empty(&leader, true);
}

// Returns whether it needs a rescue.
INLINE bool store_output(const Work *work, const Item *item, int warp, const Softmax *rows, const float *o) {
    int column = warp / 4 * VALUES + first_position();
    Delivery to[2];
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        int line = first_line_of(warp) + first_line() + 8 * r;
        to[r] = deliver_line(work, item, line, line < lines_in(work, item), column == 0, rows->reference[r],
                             sum_of_row(rows, r));
        __syncwarp();
    }
    float factor[2] = {to[0].factor, to[1].factor};
    bool is_whole = uniform(item->room) < 0, lost = needs_rescue(work, o, VALUES / 2, factor) && is_whole;
    if (RARELY(present(&work->problem.out_rest) && is_whole))
        store_rest(work, item, first_line_of(warp), warp / 4 * VALUES, o, VALUES, factor);
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        char *first = to[r].row + column * (to[r].wide ? 4 : 2);
        int columns =
            first_line_of(warp) + first_line() + 8 * r < lines_in(work, item) ? work->problem.value_size - column : 0;
        UNROLLED_FOR (int i = 2 * r; i < VALUES / 2; i += 4)
            store_pair(first, position_of(i), position_of(i) < columns, to[r].wide, TYPE, o[i] * factor[r],
                       o[i + 1] * factor[r]);
    }
    return lost;
}

INLINE void consume(const Arguments *a, int warp) {
    TAKE_REGISTERS(CONSUMER_REGISTERS);
    const Work *work = &a->work;
    Consumer state = {}, *c = &state;
    Folds folds;
    for (c->at.warp = warp; begin_item(c, work);) {
        c->rows = Softmax{{-INFINITY, -INFINITY}};
        int done = 0;
        ROLLED_FOR (;; done++) {
            issue_qk(c);
            issue_pv(c, done > 1); // the first is dropped: a product under a condition would serialize the others
            prepare_scores(c, work);
            MMA_WAIT(1);
            later_softmax(c, work, done > 0);
            if (c->at.flags & STEP_LAST) break;
            await_keys(&c->at);
            read_flags(&c->at);
        }
        issue_pv(c, done > 0);
        await_output(c, true);
        if (RARELY(c->at.flags & STEP_FOLDS)) {
            fold_rows(work, folds.rows, c->at.flags, &c->rows, NULL);
            fold_output(folds.rows, folds.o, c->at.flags, c->o, VALUES / 2);
            if (c->at.flags & STEP_CONTINUES) continue;
        }
        if (RARELY(store_output(work, item_at(c->at.item), warp, &c->rows, c->o))) rescue_warp(c, work, c->at.item);
        c->at.item++;
    }
}

KERNEL __launch_bounds__(THREADS, 1) KERNEL_NAME(const __grid_constant__ Arguments a) {
    int warp = uniform(threadIdx.x / 32);
    TILES->holes[0][0] = touch_argument(&a.work);
    if (threadIdx.x == 0) init_query_tiles();
    __syncthreads();
    if (warp < 4) {
        GIVE_UP_REGISTERS(PRODUCER_REGISTERS);
        if (warp == 0) lead_by_runs(&a);
    } else if (warp >= 4 + CONSUMER_WARPS) {
        gather(&a.work, warp - 4 - CONSUMER_WARPS);
    } else {
        consume(&a, warp - 4);
    }
}
