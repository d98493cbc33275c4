// What every persistent kernel shares. One warp, the producer, takes a work tile, works
// out its steps (the blocks that the tile meets) and loads them; consumer warpgroups follow it through queues.
//
// All of the producer's lanes wait and loop together. Only then does its state live in uniform registers, and not
// spill.
#pragma once

#include "kernels/fragment/masking.cuh"
#include "kernels/fragment/softmax.cuh"
#include "kernels/hopper/tiles.cuh"

enum {
    // The producer runs ahead by no more than the buffers that it fills, so entries need no barrier to free them.
    QUEUE = 8,
    CONSUMER_WARPS = 4 * WARPGROUPS,
    // A CTA's warps are the producer's warpgroup, the consumers, and those that gather or dequantize.
    LOADER_WARPS = GATHERS || WIDENS ? 4 * (3 - WARPGROUPS) : 0,
    THREADS = 32 * (4 + CONSUMER_WARPS + LOADER_WARPS),
    PRODUCER_REGISTERS = WARPGROUPS == 1                    ? 56
                         : WARPGROUPS == 3                  ? 32
                         : DECODES || (HALVES && !BACKWARD) ? 40
                                                            : 24,
    LOADER_REGISTERS = WIDENS            ? 40
                       : WARPGROUPS == 1 ? 112
                       : MLA             ? 88
                                         : 72,
    CONSUMER_REGISTERS = (512 - PRODUCER_REGISTERS - LOADER_WARPS / 4 * LOADER_REGISTERS) / WARPGROUPS / 8 * 8,
};

// A work tile with nothing to see gets a stand-in for its only step, which lacks STEP_REAL.
enum {
    STEP_FIRST = 16, // of its work tile, or in the forward pass of a segment
    STEP_LAST = 32,
    STEP_END = 64,        // there are no more work tiles
    STEP_NO_VALUES = 128, // FP8: its values count as zeros
    STEP_FLAG_BITS = 8,
    STEP_DRAINS = 1024, // forward: its results are float32, which go straight from the registers
};

typedef struct {
    Slab slab;
    uint32_t flags;
    int32_t first;     // row or key
    RandomPair origin; // of the dropout generator
    union {
        int32_t sums;    // key tiles: of dQ
        int32_t skipped; // keys at the tile's start that no row sees, and whose pages are not read
    };
    union {
        // Key tiles: see RowBlocks. The row block's turn must first reach `semaphore`; the bits above the flags hold
        // its next value.
        struct {
            int32_t row_block;
            uint32_t semaphore;
        };
        struct {
            float key_scale, value_scale; // FP8
        };
    };
} Step;

typedef struct {
    Step steps[QUEUE];
    WorkTile work_tiles[QUEUE];
    Barrier step_full[QUEUE];
} Queues;

// A place in a ring of buffers. A producer starts with phase 1, which finds every buffer free.
typedef struct {
    uint32_t stage, phase;
} PipelineState;

INLINE void advance(PipelineState *ring, int stages) {
    if (++ring->stage == stages) ring->stage = 0, ring->phase ^= 1;
}

INLINE void init_barriers(Barrier *barriers, int count, int arrivals) {
    UNROLLED_FOR (int i = 0; i < count; i++) barrier_init(barriers + i, arrivals);
}

INLINE void release(Barrier *barrier) {
    if (lane() == 0) barrier_arrive(barrier);
}

// For a buffer that TMA fills next. That is another proxy than the loads which may have read it.
INLINE void await_empty(Barrier *free, uint32_t phase) {
    barrier_wait(free, phase);
    fence_shared();
}

// Warpgroups take turns at the tensor cores, so that one's products hide another's exponentials.
INLINE void take_turn(int warp) {
    if (PING_PONG) named_sync(1 + warp / 4, 256);
}

INLINE void pass_turn(int warp) {
    if (PING_PONG) named_arrive(1 + (warp / 4 + 1) % WARPGROUPS, 256);
}

INLINE void start_ping_pong(int warp) {
    if (warp / 4 == WARPGROUPS - 1) pass_turn(warp);
}

// Warps that await steps by themselves. Consumers see a step when its buffer is full.
enum { HAS_FOLLOWERS = (int)PASS != BACKWARD_KEYS_PASS };

INLINE const Step *await_step(Queues *queues, uint32_t n) {
    barrier_wait(&queues->step_full[n % QUEUE], n / QUEUE & 1);
    return &queues->steps[n % QUEUE];
}

INLINE void publish_step(Queues *queues, uint32_t n, Step step) {
    Step *entry = &queues->steps[n % QUEUE];
    entry->slab = step.slab, entry->flags = step.flags, entry->first = step.first;
    if (KEYS_DOWN) entry->row_block = step.row_block, entry->semaphore = step.semaphore, entry->sums = step.sums;
    if (MAY_DROP) entry->origin = step.origin;
    if (GATHERS || TAKES_PAGES) entry->skipped = step.skipped;
    if (FP8) entry->key_scale = step.key_scale, entry->value_scale = step.value_scale;
    if (HAS_FOLLOWERS) barrier_arrive(&queues->step_full[n % QUEUE]);
}

INLINE Slab tile_slab(const WorkTile *work_tile) {
    const Sequence *s = &work_tile->sequence;
    Slab slab = {work_tile->batch, work_tile->head, (KEYS_DOWN ? s->k_start : s->q_start) + work_tile->first,
                 min((KEYS_DOWN ? s->keys : s->queries) - work_tile->first, HEIGHT)};
    return slab;
}

// Where the results of a warp go, whose lines start at `line` in the tile and at `slab` in the tensor.
INLINE Destination destination_of_warp(const Params *params, const WorkTile *work_tile, int line, int column,
                                       const View *view, Slab slab) {
    return destination_of(&params->partials, work_tile->partial, line, column, view, slab.batch, slab.head, slab.token);
}

// Takes the next claim from one of the queues, and from the other once that is empty. Returns false if both are.
INLINE bool take_claim(const Schedule *schedule, uint32_t *queue, uint32_t *claim) {
    ROLLED_FOR (int tries = schedule->has_queues && !BACKWARD;; tries--, *queue ^= 1) {
        uint32_t number = lane() == 0 ? atomicAdd(schedule->counters + *queue, 1) : 0, end = schedule->claims;
        if (schedule->ranking) {
            int2 ends = *(const int2 *)schedule->ranking->ends;
            number += *queue ? ends.x : 0, end = *queue ? ends.y : ends.x;
        }
        *claim = uniform(number);
        if (*claim < (uint32_t)uniform(end)) return true;
        if (!tries) return false;
    }
}

// Brings a step's bias into L2, so that the consumers' loads do not wait for memory.
INLINE void prefetch_bias(const Params *params, Slab rows, int key, int keys) {
    bool wanted = GENERAL && !BIASED && !DECODES && params->scoring.bias_in_pairs;
    if (!wanted) return;
    ROLLED_FOR (int row = lane(); row < rows.rows; row += 32) {
        const char *first = element(&params->problem.bias, rows.batch, rows.head, rows.token + row, key);
        UNROLLED_FOR (int i = 0; i < TILE_KEYS; i += BOX_COLUMNS)
            if (i < keys) prefetch_line(first + 2 * i);
    }
    __syncwarp();
}

// Picks a work tile's steps out of its candidate blocks, which the producer's lanes judge 32 at a time. It holds one
// step back, to know which is the last.
typedef struct {
    int32_t count, next; // candidates, and the first not yet judged
    uint32_t verdict;    // this lane's: a step's flags, or 0
    uint32_t found;      // lanes whose step is still to be taken
    int32_t held;
    uint32_t held_flags;
} Walk;

INLINE Walk start_walk(int count) {
    Walk walk = {count, 0, 0, 0, 0, STEP_FIRST | (int)STEP_EDGE};
    return walk;
}

INLINE bool needs_verdicts(const Walk *walk) { return !walk->found && walk->next < walk->count; }

// At most so many steps follow the one that is held back.
INLINE int steps_beyond(const Walk *walk) { return __popc(walk->found) + max(walk->count - walk->next, 0); }

// `verdict` is on candidate walk->next + lane().
INLINE void give_verdicts(Walk *walk, uint32_t verdict) {
    walk->verdict = verdict, walk->found = __ballot_sync(ALL_LANES, verdict), walk->next += 32;
}

// Returns a step's flags and gives its candidate, or returns 0 if it must look further first.
INLINE uint32_t take_step(Walk *walk, int *candidate) {
    uint32_t flags = walk->held_flags;
    *candidate = walk->held;
    if (!walk->found) return flags | STEP_LAST;
    int source = __ffs(walk->found) - 1;
    walk->found &= walk->found - 1;
    walk->held = walk->next - 32 + source;
    walk->held_flags = __shfl_sync(ALL_LANES, walk->verdict, source) | (flags & STEP_REAL ? 0 : STEP_FIRST);
    return flags & STEP_REAL ? flags : 0;
}
