// Sequences with few queries. A tile holds all the heads of a group.
//
// Under a stream of keys, fetching an instruction for the first time takes microseconds. So nothing here is compiled
// twice, and in plain variants an empty item takes all warps through their code while the leader reads the lengths.
#include "kernels/fragment/runs.cuh"
#include "kernels/hopper/forward_steps.cuh"
#include "kernels/hopper/gather.cuh"
#include "kernels/hopper/query_leader.cuh"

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

INLINE void store_output(const Work *work, const Item *item, int warp, const Softmax *rows, const float *o) {
    int column = warp / 4 * VALUES + first_position();
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        int line = first_line_of(warp) + first_line() + 8 * r;
        bool exists = line < lines_in(work, item);
        Delivery to = deliver_line(work, item, line, exists, column == 0, rows->reference[r], sum_of_row(rows, r));
        char *first = to.row + column * (to.wide ? 4 : 2);
        int columns = exists ? work->problem.value_size - column : 0;
        UNROLLED_FOR (int i = 2 * r; i < VALUES / 2; i += 4)
            store_pair(first, position_of(i), position_of(i) < columns, to.wide, TYPE, o[i] * to.factor,
                       o[i + 1] * to.factor);
        __syncwarp();
    }
}

INLINE void consume(const Arguments *a, int warp) {
    TAKE_REGISTERS(CONSUMER_REGISTERS);
    const Work *work = &a->work;
    Consumer state = {}, *c = &state;
    for (c->at.warp = warp; begin_item(c, work); c->at.item++) {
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
        store_output(work, item_at(c->at.item), warp, &c->rows, c->o);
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
