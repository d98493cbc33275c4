// How a decoding CTA finds its work tiles: it takes an equal run of keys, as schedule/stream_k.h lays out. Every CTA
// works that out from the lengths, so no kernel has to come before. A whole warp calls these.
#pragma once

#include "kernels/fragment/fragment.cuh"
#include "schedule/stream_k.h"

// Each lane looks after one sequence.
typedef struct {
    WorkTile work_tile;
    Bundles all;
    Range left; // of its bundles in the run
    int32_t start, length;
    // The warp goes down through the batch, 32 sequences at a time, to sum the costs; then up as far as its run.
    int32_t lap, total, longest, passed;
} Run;

INLINE StreamKOrder order_of(const Params *params) {
    StreamKOrder order = params->stream_k;
    order.tile_rows = TILE_QUERIES, order.tile_keys = TILE_KEYS; // as they were, but now constants
    return order;
}

INLINE int lines_in(const Params *params, const WorkTile *work_tile) {
    return min(work_tile->sequence.queries * params->group - work_tile->first, TILE_QUERIES);
}

INLINE int count_sequences(const Problem *p) { return INDEXED ? 1 : p->batch; }

// Only one warp of a CTA `records` its partials.
INLINE void start_run(const Params *params, Run *run, bool records) {
    run->left = Range{0, 0}, run->lap = -((count_sequences(&params->problem) + 31) / 32), run->total = run->passed = 0,
    run->length = run->longest = 1;
    await_inputs();
    if (records && params->stream_k.splits && lane() < 2) params->partials.records[2 * blockIdx.x + lane()].splits = 0;
    __syncwarp();
}

// Returns false past the run's end.
INLINE bool read_lap(const Params *params, Run *run) {
    const Problem *p = &params->problem;
    StreamKOrder order = order_of(params);
    int lap = ++run->lap, team = blockIdx.x / order.members, batch = 32 * abs(lap) + lane();
    if (32 * lap >= count_sequences(p) || run->passed >= (team + 1) * run->length) return false;
    if (INDEXED) {
        run->all = bundles_of_lists(&order, p);
        if (batch) run->all.bundles = 0;
    } else {
        run->work_tile.batch = batch, run->work_tile.sequence = batch < p->batch ? sequence_at(p, batch) : Sequence{};
        run->all = bundles_of(&order, p->kv_heads, &run->work_tile.sequence,
                              keys_in_reach(p, &run->work_tile.sequence, batch, ROW_LISTS));
    }
    int cost = run->all.bundles * run->all.cost, end = warp_scan(cost, false), sum = __shfl_sync(ALL_LANES, end, 31);
    if (lap <= 0) run->total += sum, run->longest = max(run->longest, MOST_OF_LANES(cost ? (int)run->all.cost : 0));
    if (lap < 0) return true;
    run->length = run_length(&order, run->total, run->longest), run->start = run->passed + end - cost,
    run->passed += sum;
    run->left = bundles_in_run(&run->all, run->start, run->length, team);
    return true;
}

// Takes this CTA's tile of a lane's next bundle. Returns false if the CTA has no share in it.
INLINE bool take_bundle(const Params *params, Run *run, bool records, WorkTile *next) {
    StreamKOrder order = order_of(params);
    WorkTile work_tile = run->work_tile;
    bool has_share = take_share(&order, &run->all, run->left.begin++, run->start, run->length, blockIdx.x,
                                records ? &params->partials : NULL, INDEXED ? &params->problem : NULL, &work_tile);
    *next = work_tile;
    return has_share;
}

// Writes the next work tile to shared memory. Returns false if there is none.
INLINE bool find_tile(const Params *params, Run *run, bool records, WorkTile *next) {
    for (;;) {
        uint32_t busy = __ballot_sync(ALL_LANES, run->left.begin < run->left.end);
        if (!busy && !uniform(read_lap(params, run))) return false;
        bool found = lane() == __ffs(busy) - 1 && take_bundle(params, run, records, next);
        __syncwarp();
        if (__any_sync(ALL_LANES, found)) return true;
    }
}

// Reads a word of each line of the argument, a line or two in each warp, so that its misses overlap. The caller must
// store the result somewhere, or the loads are dropped.
INLINE uint32_t touch_argument(const Params *params) {
    uint32_t words = 0;
    UNROLLED_FOR (int part = 0; part < 2; part++) { // those between them serve only the backward pass
        uint32_t begin = part ? offsetof(Params, problem.key_indices) : 0;
        uint32_t end = part ? offsetof(Params, schedule) : offsetof(Params, problem.d_out);
        for (uint32_t i = begin / 4 + threadIdx.x / 32 * 16; i < end / 4; i += blockDim.x / 2)
            words ^= ((const uint32_t *)params)[i];
    }
    return words;
}
