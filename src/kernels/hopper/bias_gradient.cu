// The bias's gradient. A block of one warpgroup owns a tile of it, and sums dS over whatever that tile was broadcast
// to, in a fixed order. Several blocks share a multiprocessor and hide one another's loads.
#include "kernels/fragment/gradients.cuh"
#include "kernels/hopper/products.cuh"

static_assert(TILE_QUERIES == BIAS_TILE && TILE_KEYS == BIAS_TILE && GENERAL, "one warpgroup's fragment");

typedef struct {
    union {
        struct {
            char q[QUERY_TILE_BYTES], d_out[QUERY_TILE_BYTES], k[KEY_TILE_BYTES], v[KEY_TILE_BYTES];
        };
        float sums[BIAS_TILE][BIAS_TILE + 1];
    };
    Barrier full;
} Shared;

#define OWN ((Shared *)shared_memory)

INLINE bool sees_anything(const Problem *p, Corner tile) {
    Range rows = rows_of_block(tile.sequence, tile.row, BIAS_TILE), keys = {tile.key, tile.key + BIAS_TILE};
    if (rows.begin >= rows.end) return false;
    keys = intersect(keys, keys_of_any(tile.sequence, rows));
    if (keys.begin >= keys.end) return false;
    return !present(&p->tile_mask.tiles) ||
           mask_class(&p->tile_mask, tile.sequence, tile.batch, tile.head, rows, tile.key) != EXA_TILE_EMPTY;
}

INLINE void load_tiles(const Arguments *a, Corner tile) {
    const Sequence *s = tile.sequence;
    Slab rows = {tile.batch, tile.head, s->q_start + tile.row, min(s->queries - tile.row, BIAS_TILE)};
    Slab keys = {tile.batch, tile.head / a->work.group, s->k_start + tile.key, min(s->keys - tile.key, BIAS_TILE)};
    barrier_expect(&OWN->full, 4 * QUERY_TILE_BYTES);
    load_tile(OWN->q, BIAS_TILE, BOXES, &a->q, rows, &OWN->full),
        load_tile(OWN->d_out, BIAS_TILE, BOXES, &a->d_out, rows, &OWN->full);
    load_tile(OWN->k, BIAS_TILE, BOXES, &a->k, keys, &OWN->full),
        load_tile(OWN->v, BIAS_TILE, BOXES, &a->v, keys, &OWN->full);
}

INLINE void add_tile(const Arguments *a, Corner at, uint32_t parity, float *sums) {
    const Work *work = &a->work;
    float s[SCORES], dp[SCORES], lse[2], delta[2];
    Early early;
    if (threadIdx.x == 0) load_tiles(a, at);
    at.row += threadIdx.x / 32 * 16;
    load_statistics(work, at, lse, delta);
    Bits visible = visible_bits(&work->problem, at, true);
    start_early(work, at, &early);
    barrier_wait(&OWN->full, parity);
    __syncwarp();
    mma_fence();
    issue_scores(s, PIECES, OWN->q, 0, NULL, 0, OWN->k);
    issue_scores(dp, PIECES, OWN->d_out, 0, NULL, 0, OWN->v);
    MMA_WAIT(0);
    pin(s, SCORES), pin(dp, SCORES);
    __syncthreads();
    subtract_delta(work, &early, dp, delta);
    cap_products(work, s); // the bias is added after the soft cap, so its slope stays out
    finish_scores(work, at, &early, s);
    recompute_weights(work, s, lse);
    UNROLLED_FOR (int i = 0; i < SCORES; i++) sums[i] += is_set(visible, i) ? s[i] * dp[i] : 0;
}

// `extent` is the tile's rows and keys in d_bias, where an axis of size 1 takes the sum along it.
INLINE void store_sums(const Problem *p, int64_t corner, const int *extent, const float *sums) {
    UNROLLED_FOR (int i = 0; i < SCORES; i++)
        OWN->sums[threadIdx.x / 32 * 16 + first_row() + row_of(i)][first_key() + key_of(i)] = sums[i];
    __syncthreads();
    int rows = p->d_bias_shape[ROW] == 1 ? BIAS_TILE : 1, keys = p->d_bias_shape[COLUMN] == 1 ? BIAS_TILE : 1;
    for (int e = threadIdx.x; e < extent[0] * extent[1]; e += blockDim.x) {
        int row = e / extent[1], key = e % extent[1];
        float total = 0;
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < keys; j++) total += OWN->sums[row + i][key + j];
        store_float(&p->d_bias, corner + index_of(&p->d_bias, 0, 0, row, key), total);
    }
    fence_shared();
    __syncthreads();
}

INLINE Range one_or_all(bool all, int one, int count) {
    Range range = {all ? 0 : one, all ? count : one + 1};
    return range;
}

INLINE void own_tile(const Arguments *a, int64_t tile, uint32_t *loads) {
    const Problem *p = &a->work.problem;
    const int32_t *shape = p->d_bias_shape;
    int across = (int)ceil_div(shape[COLUMN], BIAS_TILE), down = (int)bias_row_tiles(p);
    int key_tile = tile % across, row_tile = tile / across % down;
    int head = tile / across / down % shape[HEAD], batch = tile / across / down / shape[HEAD];
    int q_start = 0, rows = shape[ROW];
    bool one_sequence = p->packed ? shape[ROW] > 1 : shape[BATCH] > 1;
    if (p->packed && one_sequence) {
        batch = sequence_of_slot(p, row_tile, BIAS_TILE);
        Sequence s = sequence_at(p, batch);
        row_tile -= first_slot(p, batch, s.q_start, BIAS_TILE), q_start = s.q_start, rows = s.queries;
    }
    int extent[2] = {min(rows - row_tile * BIAS_TILE, BIAS_TILE), min(shape[COLUMN] - key_tile * BIAS_TILE, BIAS_TILE)};
    if (row_tile < 0 || extent[0] <= 0) return;

    float sums[SCORES] = {0};
    Range batches = one_or_all(!one_sequence, batch, p->batch), heads = one_or_all(shape[HEAD] == 1, head, p->heads);
    for (int b = batches.begin; b < batches.end; b++) {
        Sequence s = sequence_at(p, b);
        Range row_tiles = one_or_all(shape[ROW] == 1, row_tile, (int)ceil_div(s.queries, BIAS_TILE));
        Range key_tiles = one_or_all(shape[COLUMN] == 1, key_tile, (int)ceil_div(s.keys, BIAS_TILE));
        for (int h = heads.begin; h < heads.end; h++)
            for (int i = row_tiles.begin; i < row_tiles.end; i++)
                for (int j = key_tiles.begin; j < key_tiles.end; j++) {
                    Corner at = {&s, b, h, i * BIAS_TILE, j * BIAS_TILE, origin_of(&a->work, b, h)};
                    if (uniform(sees_anything(p, at))) add_tile(a, at, (*loads)++ & 1, sums);
                }
    }
    store_sums(p, index_of(&p->d_bias, batch, head, q_start + row_tile * BIAS_TILE, key_tile * BIAS_TILE), extent,
               sums);
}

KERNEL __launch_bounds__(128) KERNEL_NAME(const __grid_constant__ Arguments a) {
    if (threadIdx.x == 0) barrier_init(&OWN->full, 1), fence_shared();
    __syncthreads();
    await_previous_kernel();
    uint32_t loads = 0;
    for (int64_t tile = blockIdx.x; tile < bias_tiles(&a.work.problem); tile += gridDim.x) own_tile(&a, tile, &loads);
}
