// A CTA is one warpgroup. Several share an SM and hide one another's loads.
#pragma once

#include "kernels/fragment/score_tiles.cuh"
#include "kernels/hopper/tiles.cuh"

typedef struct {
    char q[QUERY_TILE_BYTES], d_out[QUERY_TILE_BYTES], k[KEY_TILE_BYTES], v[KEY_TILE_BYTES];
    Barrier full;
} Shared;

#define OWN ((Shared *)shared_memory)

struct Loads {
    const Arguments *arguments;
    uint32_t count;
};

INLINE Loads start_loads(const Arguments *a) {
    if (threadIdx.x == 0) barrier_init(&OWN->full, 1), fence_shared();
    __syncthreads();
    await_previous_kernel();
    return Loads{a, 0};
}

INLINE void load_score_tile(const Params *params, Corner tile, Loads *loads, bool with_dp, bool same_rows) {
    if (threadIdx.x) return;
    const Arguments *a = loads->arguments;
    const Sequence *s = tile.sequence;
    Slab rows = {tile.batch, tile.head, s->q_start + tile.row, min(s->queries - tile.row, BIAS_TILE)};
    Slab keys = {tile.batch, tile.head / params->group, s->k_start + tile.key, min(s->keys - tile.key, BIAS_TILE)};
    int bytes = same_rows ? 0 : load_tile(OWN->q, BIAS_TILE, BOXES, &a->q, rows, &OWN->full);
    bytes += load_tile(OWN->k, BIAS_TILE, BOXES, &a->k, keys, &OWN->full);
    if (with_dp && !same_rows) bytes += load_tile(OWN->d_out, BIAS_TILE, BOXES, &a->d_out, rows, &OWN->full);
    if (with_dp) bytes += load_tile(OWN->v, BIAS_TILE, BOXES, &a->v, keys, &OWN->full);
    barrier_expect(&OWN->full, bytes);
}

INLINE void multiply_score_tile(const Params *, Corner, Loads *loads, float *s, float *dp) {
    barrier_wait(&OWN->full, loads->count++ & 1);
    __syncwarp();
    mma_fence();
    issue_scores(s, K_STEPS, OWN->q, 0, NULL, 0, OWN->k);
    if (dp) issue_scores(dp, K_STEPS, OWN->d_out, 0, NULL, 0, OWN->v);
    MMA_WAIT(0);
    pin(s, SCORES);
    if (dp) pin(dp, SCORES);
    __syncthreads();
}
