// How a decoding block finds its items: it takes an equal run of keys, as schedule/stream_k.h lays out. Every block
// works that out from the lengths, so no kernel has to come before. A whole warp calls these.
#pragma once

#include "kernels/fragment/epilogue.cuh"
#include "kernels/scheduler/claims.cuh"
#include "schedule/stream_k.h"

// Each lane looks after one sequence.
typedef struct {
    Item item;
    Bundles all;
    Range left; // of its bundles in the run
    int32_t start, length;
    // The warp goes down through the batch, 32 sequences at a time, to sum the costs; then up as far as its run.
    int32_t chunk, total, passed;
} Run;

INLINE RunOrder order_of(const Work *work) {
    RunOrder order = work->runs.order;
    order.tile_rows = TILE_QUERIES, order.tile_keys = TILE_KEYS; // as they were, but now constants
    return order;
}

INLINE int lines_in(const Work *work, const Item *item) {
    return min(item->sequence.queries * work->group - item->first, TILE_QUERIES);
}

// Only one warp of a block `records` its pieces.
INLINE void start_run(const Work *work, Run *run, bool records) {
    run->left = Range{0, 0}, run->chunk = -((work->problem.batch + 31) / 32), run->total = run->passed = 0,
    run->length = 1;
    await_previous_kernel();
    if (records && work->runs.order.splits && lane() < 2) work->runs.pieces[2 * blockIdx.x + lane()].count = 0;
    __syncwarp();
}

// Returns false past the run's end.
INLINE bool read_chunk(const Work *work, Run *run) {
    const Problem *p = &work->problem;
    RunOrder order = order_of(work);
    int chunk = ++run->chunk, team = blockIdx.x / order.members, batch = 32 * abs(chunk) + lane();
    if (32 * chunk >= p->batch || run->passed >= (team + 1) * run->length) return false;
    run->item.batch = batch, run->item.sequence = batch < p->batch ? sequence_at(p, batch) : Sequence{};
    run->all = bundles_of(&order, p->kv_heads, &run->item.sequence);
    int cost = run->all.bundles * run->all.cost, end = warp_scan(cost, false), sum = __shfl_sync(ALL_LANES, end, 31);
    if (chunk <= 0) run->total += sum;
    if (chunk < 0) return true;
    run->length = run_length(&order, run->total), run->start = run->passed + end - cost, run->passed += sum;
    run->left = bundles_in_run(&run->all, run->start, run->length, team);
    return true;
}

// Takes this block's tile of a lane's next bundle. Returns false if the block has no share in it.
INLINE bool take_bundle(const Work *work, Run *run, bool records, Item *next) {
    RunOrder order = order_of(work);
    int team = blockIdx.x / order.members, member = blockIdx.x % order.members;
    uint32_t bundle = run->left.begin++, tile = bundle * order.members + member;
    Share share = share_of(&order, &run->all, run->start + bundle * run->all.cost, run->length, team);
    Item item = run->item;
    item.head = tile / run->all.tiles, item.first = tile % run->all.tiles * TILE_QUERIES, item.blocks = share.blocks;
    item.room = share.teams > 1 ? room_of_piece(&order, share.first_team, team, member) : -1;
    *next = item;
    Piece piece = {item.batch, item.head, item.sequence.q_start, item.first, lines_in(work, &item)};
    piece.first_room = room_of_piece(&order, share.first_team, share.first_team, member);
    piece.rank = team - share.first_team, piece.count = share.teams;
    if (records && item.room >= 0) work->runs.pieces[item.room] = piece;
    return share.teams;
}

// Writes the next item to shared memory. Returns false if there is none.
INLINE bool find_item(const Work *work, Run *run, bool records, Item *next) {
    for (;;) {
        uint32_t busy = __ballot_sync(ALL_LANES, run->left.begin < run->left.end);
        if (!busy && !uniform(read_chunk(work, run))) return false;
        bool found = lane() == __ffs(busy) - 1 && take_bundle(work, run, records, next);
        __syncwarp();
        if (__any_sync(ALL_LANES, found)) return true;
    }
}

// Where one line of an item goes: to the output, or as it is to its room if the item is a piece of a tile.
typedef struct {
    char *row;
    bool wide;
    float factor;
} Delivery;

// Also writes the line's LSE or statistics, if it `exists` and the thread is its `first`.
INLINE Delivery deliver_line(const Work *work, const Item *item, int line, bool exists, bool first, float reference,
                             float sum) {
    const Problem *p = &work->problem;
    uint32_t place = item->first + line, group = work->group;
    int head = item->head * group + place % group, token = item->sequence.q_start + place / group;
    int kept = item->room * work->runs.rows + line;
    Delivery to = {(char *)(work->runs.sums + kept * p->value_size), true, 1};
    if (item->room >= 0) {
        if (exists && first) ((float2 *)work->runs.statistics)[kept] = make_float2(reference, sum);
    } else if (exists) {
        float lse;
        to = Delivery{element(&p->out, item->batch, head, token, 0), p->out.type == EXA_FLOAT32,
                      finish_row(work, head, reference, sum, &lse)};
        if (first) store_lse(p, item->batch, head, token, lse);
    }
    return to;
}

// Reads a word of each line of the argument, a line or two in each warp, so that its misses overlap. The caller must
// store the result somewhere, or the loads are dropped.
INLINE uint32_t touch_argument(const Work *work) {
    uint32_t words = 0;
    for (uint32_t i = threadIdx.x / 32 * 16; i < sizeof *work / 4; i += blockDim.x / 2)
        words ^= ((const uint32_t *)work)[i];
    return words;
}
