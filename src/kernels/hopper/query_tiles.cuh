// The shared memory of kernels that keep a tile of queries and stream keys and values past it: the forward pass,
// decoding, and the backward sweep for dQ, which also keeps dO.
#pragma once

#include "kernels/hopper/pipeline.cuh"

enum {
    KEPT_TILES = D_OUT_TILE + (BACKWARD && !JVP),
    KEY_STAGE_BYTES = (1 + WIDENS + TANGENT) * KEY_TILE_BYTES, // FP8 values arrive behind their keys
    HAS_SCHEDULER = !DECODES,
    DEQUANTIZING_WARPS = WIDENS ? LOADER_WARPS : 0,
    VALUE_WARPS = GATHERS && !MLA ? LOADER_WARPS / 2 : 0,
    KEY_WARPS = GATHERS ? LOADER_WARPS - VALUE_WARPS : 0, // they load Q too
    // A loading warp moves a strip of rows at a time, each looked up by one lane.
    EVEN_STRIP = TILE_KEYS / (GATHERS ? KEY_WARPS : 1),
    STRIP = EVEN_STRIP < 32 ? EVEN_STRIP : 32,
    STRIP_ARRIVALS = 32 + 1,   // each lane's copies, and the warp's own stores
    HANDOVER_BYTES = 9 * 1024, // MLA has no buffers of values, and passes weights between its warpgroups there
};
static_assert(K_STAGES + 3 + HAS_SCHEDULER <= QUEUE, "a work tile would be overwritten while it is still being stored");
static_assert(!MLA || V_STAGES == K_STAGES, "latent values share the buffers of their keys");

typedef struct {
    Queues queues;
    Barrier q_full[Q_STAGES], q_empty[Q_STAGES], k_full[K_STAGES], k_empty[K_STAGES], v_full[V_STAGES],
        v_empty[V_STAGES];
    Barrier bias_full, bias_empty;
    Barrier tile_wanted, tile_found;                                     // between the producer and the scheduler warp
    Reach reach;                                                         // of the work tile found
    HeadRow fragments[PACKS ? QUEUE : 1][TILE_QUERIES / FRAGMENT_LINES]; // where those of each work tile lie
    __align__(8) Place pages[2][TAKES_PAGES ? TILE_KEYS / 8 + 1 : 1];    // of the boxes of K and V being issued
    __align__(16) uint32_t holes[K_STAGES][TILE_KEYS / 32]; // a bit for each missing page's key, and hidden pick
    __align__(1024) char q[Q_STAGES][KEPT_TILES][QUERY_TILE_BYTES - HELD_BYTES];
    char k[K_STAGES + BIASED * 2 * TILE_QUERIES * TILE_KEYS / KEY_STAGE_BYTES][KEY_STAGE_BYTES]; // and then the bias
    char v[V_STAGES][MLA ? HANDOVER_BYTES / V_STAGES : (1 + HALVES + TANGENT) * VALUE_TILE_BYTES];
} QueryTiles;

#define TILES ((QueryTiles *)shared_memory)
#define BIAS_ROOM (TILES->k[BIASED * K_STAGES])

INLINE void init_query_tiles(void) {
    init_barriers(TILES->queues.step_full, QUEUE, 1);
    init_barriers(TILES->q_full, Q_STAGES, KEY_WARPS ? TILE_QUERIES / STRIP * STRIP_ARRIVALS : 1);
    int gathered_keys = TILE_KEYS / STRIP * STRIP_ARRIVALS;
    init_barriers(TILES->k_full, K_STAGES, KEY_WARPS ? gathered_keys + MLA : 1); // see await_room
    init_barriers(TILES->v_full, V_STAGES, VALUE_WARPS ? gathered_keys : WIDENS ? DEQUANTIZING_WARPS : 1);
    init_barriers(TILES->q_empty, Q_STAGES, CONSUMER_WARPS);
    init_barriers(TILES->k_empty, K_STAGES, CONSUMER_WARPS + DEQUANTIZING_WARPS);
    init_barriers(TILES->v_empty, V_STAGES, CONSUMER_WARPS);
    if (BIASED) barrier_init(&TILES->bias_full, 1), barrier_init(&TILES->bias_empty, CONSUMER_WARPS);
    if (HAS_SCHEDULER) barrier_init(&TILES->tile_wanted, 1), barrier_init(&TILES->tile_found, 1);
    UNROLLED_FOR (int i = 0; i < TAKES_PAGES * K_STAGES * TILE_KEYS / 32; i++) ((uint32_t *)TILES->holes)[i] = 0;
    fence_shared();
}

// Where a consumer warp stands.
typedef struct {
    int warp;
    PipelineState q, k, v;
    uint32_t work_tile, step, flags;
} Cursor;

INLINE const WorkTile *work_tile_at(uint32_t work_tile) { return &TILES->queues.work_tiles[work_tile % QUEUE]; }
INLINE const Step *step_at(const Cursor *at) { return &TILES->queues.steps[at->step % QUEUE]; }
INLINE int first_line_of(int warp) { return 16 * (HALVES ? warp % 4 : warp); } // within the tile
INLINE int half_of(int warp) { return HALVES ? warp / 4 : 0; }

// Of the fragment that starts at a line of a work tile. If it DECODES, of the line in its plane.
INLINE HeadRow fragment_at(uint32_t work_tile, int line) {
    if (PACKS) return TILES->fragments[work_tile % QUEUE][line / FRAGMENT_LINES];
    return HeadRow{work_tile_at(work_tile)->head, work_tile_at(work_tile)->first + line};
}

// Up to `rows` rows of one head, from there.
INLINE Slab slab_at(uint32_t work_tile, int line, int rows) {
    const WorkTile *tile = work_tile_at(work_tile);
    HeadRow at = fragment_at(work_tile, line);
    return Slab{tile->batch, at.head, tile->sequence.q_start + at.row,
                min(max(tile->sequence.queries - at.row, 0), rows)};
}

INLINE Corner corner_of(const Params *params, uint32_t work_tile, int warp) {
    HeadRow at = fragment_at(work_tile, first_line_of(warp));
    Corner corner = {&work_tile_at(work_tile)->sequence, work_tile_at(work_tile)->batch, at.head, at.row};
    corner.group = params->group;
    return corner;
}

INLINE Corner corner_at(const Params *params, const Cursor *at) {
    Corner corner = corner_of(params, at->work_tile, at->warp);
    corner.key = step_at(at)->first, corner.origin = step_at(at)->origin;
    return corner;
}

INLINE void await_stage(Barrier *full, uint32_t phase) {
    barrier_wait(full, phase);
    if (GATHERS) fence_shared(); // the warps that started its copies did not wait for them
}

INLINE void await_keys(const Cursor *at) { await_stage(&TILES->k_full[at->k.stage], at->k.phase); }

INLINE void await_values(const Cursor *at) {
    if (!MLA) await_stage(&TILES->v_full[at->v.stage], at->v.phase); // MLA's came with their keys
}

INLINE const char *values_at(const Cursor *at) {
    return (MLA ? TILES->k[at->v.stage] : TILES->v[at->v.stage]) + half_of(at->warp) * VALUE_TILE_BYTES;
}

INLINE void read_flags(Cursor *at) {
    uint32_t flags = step_at(at)->flags;
    if (GATHERS)
        UNROLLED_FOR (int w = 0; w < TILE_KEYS / 32; w++) flags |= TILES->holes[at->k.stage][w] ? STEP_EDGE : 0;
    at->flags = uniform(flags);
}

// Waits for a work tile's first keys and its queries. Returns false if there is no work tile.
INLINE bool await_work_tile(Cursor *at) {
    await_keys(at);
    read_flags(at);
    if (at->flags & STEP_END) return false;
    await_stage(&TILES->q_full[at->q.stage], at->q.phase);
    return true;
}

INLINE void release_queries(Cursor *at) { release(&TILES->q_empty[at->q.stage]), advance(&at->q, Q_STAGES); }

INLINE void release_keys(Cursor *at) {
    if (!MLA) release(&TILES->k_empty[at->k.stage]);
    advance(&at->k, K_STAGES);
}

INLINE void release_values(Cursor *at) {
    release(MLA ? &TILES->k_empty[at->v.stage] : &TILES->v_empty[at->v.stage]);
    advance(&at->v, V_STAGES);
}
