// The bias's gradient. A block is one warpgroup. Several share a multiprocessor and hide one another's loads.
#include "kernels/fragment/bias_tiles.cuh"
#include "kernels/hopper/products.cuh"

typedef struct {
    union {
        struct {
            char q[QUERY_TILE_BYTES], d_out[QUERY_TILE_BYTES], k[KEY_TILE_BYTES], v[KEY_TILE_BYTES];
        };
        BiasSums sums;
    };
    Barrier full;
} Shared;

#define OWN ((Shared *)shared_memory)

struct Loads {
    const Arguments *arguments;
    uint32_t count;
};

INLINE void load_tiles(const Arguments *a, Corner tile) {
    const Sequence *s = tile.sequence;
    Slab rows = {tile.batch, tile.head, s->q_start + tile.row, min(s->queries - tile.row, BIAS_TILE)};
    Slab keys = {tile.batch, tile.head / a->work.group, s->k_start + tile.key, min(s->keys - tile.key, BIAS_TILE)};
    int bytes = load_tile(OWN->q, BIAS_TILE, BOXES, &a->q, rows, &OWN->full);
    bytes += load_tile(OWN->d_out, BIAS_TILE, BOXES, &a->d_out, rows, &OWN->full);
    bytes += load_tile(OWN->k, BIAS_TILE, BOXES, &a->k, keys, &OWN->full);
    bytes += load_tile(OWN->v, BIAS_TILE, BOXES, &a->v, keys, &OWN->full);
    barrier_expect(&OWN->full, bytes);
}

INLINE void add_tile(const Work *work, Corner at, Loads *loads, float *sums) {
    float s[SCORES], dp[SCORES], lse[2], delta[2];
    Early early;
    if (threadIdx.x == 0) load_tiles(loads->arguments, at);
    at.row += threadIdx.x / 32 * 16;
    load_statistics(work, at, lse, delta);
    Bits visible = visible_bits(&work->problem, at, true);
    start_early(work, at, &early);
    barrier_wait(&OWN->full, loads->count++ & 1);
    __syncwarp();
    mma_fence();
    issue_scores(s, PIECES, OWN->q, 0, NULL, 0, OWN->k);
    issue_scores(dp, PIECES, OWN->d_out, 0, NULL, 0, OWN->v);
    MMA_WAIT(0);
    pin(s, SCORES), pin(dp, SCORES);
    __syncthreads();
    add_bias_gradients(work, at, &early, visible, s, dp, lse, delta, sums);
}

KERNEL __launch_bounds__(128) KERNEL_NAME(const __grid_constant__ Arguments a) {
    if (threadIdx.x == 0) barrier_init(&OWN->full, 1), fence_shared();
    __syncthreads();
    await_previous_kernel();
    Loads loads = {&a, 0};
    for (int64_t tile = blockIdx.x; tile < bias_tiles(&a.work.problem); tile += gridDim.x) {
        own_tile(&a.work, tile, &loads, OWN->sums);
        fence_shared();
        __syncthreads();
    }
}
