// What the decoding kernels with a pipeline share: a producer that follows a run of stream-K, and the end of a segment.
//
// Under a stream of keys, fetching an instruction for the first time takes microseconds. So nothing in them is compiled
// twice, and in plain variants an empty work tile takes all warps through their code while the producer reads the
// lengths.
#pragma once

#include "kernels/hopper/load/gather.cuh"
#include "kernels/hopper/load/keys.cuh"
#include "kernels/hopper/mainloop.cuh"
#include "kernels/scheduler/stream_k.cuh"

static_assert(sizeof(QueryTiles) <= HOPPER_SHARED_BYTES, "shared memory");
static_assert(GATHERS && !LATE_GUARD && !HELD_K_STEPS, "a work tile's first step must be like any other");

// It touches no global memory, so it need not wait for the previous kernel.
INLINE void produce_empty_tile(Producer *producer) {
    Step step = {{0, 0, 0, 0}, STEP_FIRST | STEP_LAST | STEP_EDGE};
    if (lane() == 0) *next_tile(producer) = WorkTile{}, publish_step(&TILES->queues, 0, step);
    if (MLA) await_room(producer);
    advance(&producer->k, K_STAGES), producer->steps++, producer->work_tiles++;
}

INLINE void produce_stream_k(const Arguments *a) {
    Producer producer = {{0, 1}, {0, 1}};
    Run run;
    if (!GENERAL) produce_empty_tile(&producer);
    start_run(&a->params, &run, true);
    while (find_tile(&a->params, &run, true, next_tile(&producer)))
        produce_tile(a, &producer, reach_of_tile(&a->params, TILING, next_tile(&producer)));
    hand_over_empty(&producer, true);
}

// A line's four lanes trade pairs until each has eight columns, so that a store fills whole sectors. `first` is where
// this lane's first pair would go, and it has so many `columns` from there.
INLINE void store_wide_line(char *first, int columns, const float *x, float factor) {
    uint32_t me = lane() % 4;
    first += 12 * me, columns -= 6 * me;
    UNROLLED_FOR (int done = 0; done < VALUES; done += 32, x += 16) {
        uint32_t pairs[4];
        UNROLLED_FOR (int j = 0; j < 4; j++) pairs[j] = pack_pair(TYPE, x[4 * j] * factor, x[4 * j + 1] * factor);
        UNROLLED_FOR (int n = 0; n < 4; n++) {
            int bit = n < 2 ? 1 : 2, low = n < 2 ? 2 * n : n - 2;
            uint32_t traded = __shfl_xor_sync(ALL_LANES, me & bit ? pairs[low] : pairs[low + bit], bit);
            pairs[low] = me & bit ? traded : pairs[low], pairs[low + bit] = me & bit ? pairs[low + bit] : traded;
        }
        if (done < columns) *(uint4 *)(first + 2 * done) = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }
}

// Returns whether it needs a rescue.
INLINE bool store_output(const Params *params, uint32_t number, int warp, const Softmax *rows, const float *o) {
    const WorkTile *work_tile = work_tile_at(number);
    Corner at = corner_of(params, number, warp);
    int column = warp / 4 * VALUES + first_position(), columns[2];
    Delivery lines[2];
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        HeadRow mine = place_of_line(at, first_line() + 8 * r);
        lines[r] = deliver_line(params, work_tile, first_line_of(warp) + first_line() + 8 * r, mine, column == 0,
                                rows->reference[r], sum_of_row(rows, r));
        columns[r] = mine.row < at.sequence->queries ? params->problem.value_size - column : 0;
        __syncwarp();
    }
    float factor[2] = {lines[0].factor, lines[1].factor};
    bool is_whole = uniform(work_tile->partial) < 0, lost = needs_rescue(params, o, VALUES / 2, factor) && is_whole;
    if (RARELY(present(&params->problem.out_rest) && is_whole))
        store_rest(params, at, warp / 4 * VALUES, o, VALUES, factor);
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        bool wide = lines[r].to.is_float32;
        char *first = lines[r].to.first + column * (wide ? 4 : 2);
        if (MLA && !uniform(wide)) {
            store_wide_line(first, columns[r], o + 2 * r, factor[r]);
            continue;
        }
        UNROLLED_FOR (int i = 2 * r; i < VALUES / 2; i += 4)
            store_pair(first, position_of(i), position_of(i) < columns[r], wide || MLA, TYPE, o[i] * factor[r],
                       o[i + 1] * factor[r]);
    }
    return lost;
}

// No product is in flight.
INLINE void end_segment(Consumer *c, const Params *params, Folds *folds) {
    if (RARELY(c->at.flags & STEP_FOLDS)) {
        fold_rows(params, folds->rows, c->at.flags, &c->rows, NULL);
        fold_output(folds->rows, folds->o, c->at.flags, c->o, VALUES / 2);
        if (c->at.flags & STEP_CONTINUES) return;
    }
    if (RARELY(store_output(params, c->at.work_tile, c->at.warp, &c->rows, c->o)))
        rescue_warp(c, params, c->at.work_tile);
    c->at.work_tile++;
}

typedef void ConsumerWarp(const Params *params, int warp);

INLINE void run_decoding_warps(const Arguments *a, StripMover *move, ConsumerWarp *consume) {
    int warp = uniform(threadIdx.x / 32);
    TILES->holes[0][0] = touch_argument(&a->params);
    if (threadIdx.x == 0) init_query_tiles();
    __syncthreads();
    if (warp < 4) {
        GIVE_UP_REGISTERS(PRODUCER_REGISTERS);
        if (warp == 0) produce_stream_k(a);
    } else if (warp >= 4 + CONSUMER_WARPS) {
        gather(&a->params, warp - 4 - CONSUMER_WARPS, move);
    } else {
        TAKE_REGISTERS(CONSUMER_REGISTERS);
        consume(&a->params, warp - 4);
    }
}
