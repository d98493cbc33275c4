// The backward pass under key_indices, with the same bits on every run. No tile of keys knows its queries, so nothing
// is added in place. The host takes a chunk of tokens at a time, in three launches:
//
// 1. Here, a CTA for some heads and picks of a list makes their weights P and dS, and stores them.
// 2. Here again, a CTA either sums a slice of dQ = dS K, or stores some picks' shares of dK = dS' Q and dV = P' dO.
// 3. support/mentions.cuh adds each key's shares in the order of their tokens.
#include "kernels/fragment/table_gradients.cuh"
#include "kernels/portable/store.cuh"
#include "kernels/portable/tile_product.cuh"

static __shared__ struct {
    bool exists;
    WorkTile tile;
} own;

INLINE int count_tiles(int size) { return (size + INDEXED_TILE - 1) / INDEXED_TILE; }
INLINE int own_token(void) { return own.tile.sequence.q_start + own.tile.sequence.queries - 1; }

// `list` counts within the chunk, and `line` among the group's heads. Returns false if its token is unused.
INLINE bool take_list(const Params *params, uint32_t list, int line) {
    const Problem *p = &params->problem;
    if (threadIdx.x == 0)
        own.exists = describe_list(p, params->group, params->chunk.first_token * p->kv_heads + list, line, &own.tile);
    __syncthreads();
    return uniform(own.exists);
}

// Of Q or dO: the token's heads, from a line and a column on.
INLINE Matrix heads_of(const Params *params, bool second, int line, int column) {
    const Problem *p = &params->problem;
    const View *view = second ? &p->d_out : &p->q;
    return Matrix{(Address)element(view, own.tile.batch, own.tile.head * params->group + line, own_token(), column),
                  view->stride[HEAD] * ELEMENT_BYTES, NULL, params->group - line,
                  (second ? p->value_size : p->head_size) - column};
}

// Of K or V.
INLINE Matrix picks_of(const Problem *p, bool second, const int32_t *keys, int count, int column) {
    const View *view = second ? &p->v : &p->k;
    return Matrix{(Address)element(view, own.tile.batch, own.tile.head, own.tile.sequence.k_start, column),
                  view->stride[ROW] * ELEMENT_BYTES, keys, count, (second ? p->value_size : p->head_size) - column};
}

// Of dS, or of P if `second`.
INLINE Matrix weights_of(const Params *params, uint32_t list, bool second, int line, int pick) {
    const Chunk *chunk = &params->chunk;
    int64_t stride = (int64_t)chunk->picks * ELEMENT_BYTES, row = (2 * (int64_t)list + second) * params->group + line;
    return Matrix{(Address)chunk->weights + row * stride + pick * ELEMENT_BYTES, stride, NULL, params->group - line,
                  chunk->picks - pick};
}

// See column_of_weight.
INLINE void store_weights(Matrix to, const float *x) {
    char *first = (char *)to.first; // NOLINT(performance-no-int-to-ptr)
    if (!FLOAT32) store_fragments(Region{{first, to.stride / 2, false}, to.rows, {0, to.columns}}, x, 1, WIDTH, 1);
    UNROLLED_FOR (int i = 0; i < FLOAT32 * SCORES; i++) {
        int line = first_line() + 8 * line_of(i), pick = first_position() + position_of(i);
        if (line < to.rows && pick < to.columns) ((float *)(first + line * to.stride))[column_of_weight(pick)] = x[i];
    }
}

// A row whose LSE is too coarse, or NaN, is left to the rescue.
INLINE void train_tables(const Params *params, Corner at, const Early *early, Bits visible, const float *products,
                         const float *dp, const float *lse, const float *delta) {
    float s[SCORES], ds[SCORES];
    UNROLLED_FOR (int i = 0; i < SCORES; i++) s[i] = products[i], ds[i] = dp[i];
    UNROLLED_FOR (int r = 0; r < 2; r++)
        if (!isfinite(lse[r])) visible.line[r] = 0;
    make_new_gradients(params, at, early, true, visible, s, ds, lse, delta);
    add_table_gradients(params, at, s, ds, add_one_by_one);
}

// Of the fragment at a `line` of the tile. `holes` has a bit for each of its picks.
INLINE void make_gradients(const Params *params, int line, int pick, const uint32_t *holes, float *s, float *dp) {
    Corner at = {&own.tile.sequence,     own.tile.batch, own.tile.head, own.tile.first + line, pick, {},
                 (uint32_t)params->group};
    float lse[2], delta[2];
    Early early;
    load_statistics(params, at, false, lse, delta);
    start_early(params, at, &early);
    Bits visible = visible_bits(&params->problem, at, true);
    UNROLLED_FOR (int r = 0; r < 2; r++) visible.line[r] &= ~my_positions(holes);
    if (SCORED && params->function.slices) train_tables(params, at, &early, visible, s, dp, lse, delta);
    start_gradients(params, at, &early, s, lse);
    finish_gradients(params, at, &early, true, visible, s, dp, lse, delta);
}

INLINE void weigh_picks(const Params *params, uint32_t list, int line, int pick) {
    __shared__ int32_t keys[INDEXED_TILE];
    __shared__ uint32_t holes[INDEXED_TILE / 32];
    const Problem *p = &params->problem;
    const Chunk *chunk = &params->chunk;
    if (!take_list(params, list, line)) return;
    if (threadIdx.x < INDEXED_TILE) {
        int mine = pick + threadIdx.x, key = key_of_pick(p, &own.tile.sequence, own.tile.batch, own.tile.head, mine);
        keys[threadIdx.x] = key, holes[my_warp()] = __ballot_sync(ALL_LANES, key < 0);
        if (line == 0 && mine < chunk->picks) chunk->keys[(int64_t)list * chunk->picks + mine] = key;
    }
    if (bool second = threadIdx.x; threadIdx.x < 2)
        products[second] = Product{heads_of(params, second, line, 0), picks_of(p, second, keys, INDEXED_TILE, 0),
                                   steps_of_terms(second ? p->value_size : p->head_size)};
    Feed feed = start_feed(2, false, false);
    line += first_tile_row(), pick += first_tile_column();
    bool has_results = uniform(line < params->group && pick < chunk->picks);
    float4 room[2][2][SCORES / 4]; // the products wait here, so that the registers hold only one
    ROLLED_FOR (int second = 0; second < 2; second++) {
        float sums[2 * SCORES];
        clear(sums, 2 * SCORES);
        ROLLED_FOR (int step = products[second].steps; step > 0; step--) add_step(&feed, has_results, sums);
        UNROLLED_FOR (int i = 0; i < 2 * SCORES; i += 4)
            room[second][i / SCORES][i % SCORES / 4] = make_float4(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]);
    }
    ROLLED_FOR (int f = 0; f < 2 && has_results && line < params->group; f++, line += 16) {
        float x[2][SCORES];
        UNROLLED_FOR (int i = 0; i < 2 * SCORES; i += 4) {
            float4 four = room[i / SCORES][f][i % SCORES / 4];
            float *to = &x[i / SCORES][i % SCORES];
            to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
        }
        make_gradients(params, first_tile_row() + 16 * f, pick, holes + first_tile_column() / 32, x[0], x[1]);
        store_weights(weights_of(params, list, true, line, pick), x[0]);
        store_weights(weights_of(params, list, false, line, pick), x[1]);
    }
}

INLINE void sum_query_slice(const Params *params, uint32_t list, int line, int column) {
    const Problem *p = &params->problem;
    const Chunk *chunk = &params->chunk;
    if (!take_list(params, list, line)) return;
    uint32_t steps = steps_of_terms(chunk->picks);
    if (threadIdx.x == 0)
        products[0] =
            Product{weights_of(params, list, false, line, 0),
                    picks_of(p, false, chunk->keys + (int64_t)list * chunk->picks, chunk->picks, column), (int)steps};
    Feed feed = start_feed(1, false, true);
    line += first_tile_row(), column += first_tile_column();
    bool has_results = uniform(line < params->group && column < p->head_size);
    float sums[2 * SCORES];
    float4 earlier[SCORES / 2];
    clear(sums, 2 * SCORES);
    ROLLED_FOR (uint32_t step = 1; step <= steps; step++) {
        add_step(&feed, has_results, sums);
        fold_after_step(earlier, step, step == steps, sums, 2 * SCORES);
    }
    if (!has_results) return;
    note_lost_gradients(params, sums, 2 * SCORES);
    Destination to = {element(&p->dq, own.tile.batch, own.tile.head * params->group + line, own_token(), 0),
                      p->dq.stride[HEAD], p->dq.type == EXA_FLOAT32};
    store_fragments(Region{to, params->group - line, {column, p->head_size}}, sums, 2, WIDTH,
                    params->scoring.after_gain);
}

// A product for each slice of dK, and then of dV.
INLINE void share_picks(const Params *params, uint32_t list, int pick) {
    const Problem *p = &params->problem;
    const Chunk *chunk = &params->chunk;
    if (!take_list(params, list, 0)) return;
    int key_slices = count_tiles(p->head_size), slices = key_slices + count_tiles(p->value_size);
    if (int n = threadIdx.x; n < slices)
        products[n] =
            Product{weights_of(params, list, n >= key_slices, 0, pick),
                    heads_of(params, n >= key_slices, 0, (n < key_slices ? n : n - key_slices) * INDEXED_TILE),
                    steps_of_terms(params->group)};
    Feed feed = start_feed(slices, true, true);
    pick += first_tile_row();
    ROLLED_FOR (int n = 0; n < slices; n++) {
        bool second = n >= key_slices;
        Range columns = {(second ? n - key_slices : n) * INDEXED_TILE + first_tile_column(),
                         second ? p->value_size : p->head_size};
        bool has_results = uniform(pick < chunk->picks && columns.begin < columns.end);
        float sums[2 * SCORES];
        clear(sums, 2 * SCORES);
        ROLLED_FOR (int step = products[n].steps; step > 0; step--) add_step(&feed, has_results, sums);
        if (!has_results) continue;
        const View *shares = &chunk->shares;
        Destination to = {element(shares, 0, 0, (int64_t)list * chunk->picks + pick, second ? p->head_size : 0),
                          shares->stride[ROW], shares->type == EXA_FLOAT32};
        store_fragments(Region{to, chunk->picks - pick, columns}, sums, 2, WIDTH,
                        second ? p->dropout_gain : params->scoring.after_gain);
    }
}

KERNEL __launch_bounds__(THREADS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Params params) {
    const Chunk *chunk = &params.chunk;
    uint32_t n = blockIdx.x, down = count_tiles(params.group), across = count_tiles(chunk->picks);
    if (!chunk->has_weights)
        return weigh_picks(&params, n / across / down, n / across % down * INDEXED_TILE, n % across * INDEXED_TILE);
    uint32_t slices = count_tiles(params.problem.head_size),
             of_queries = chunk->tokens * params.problem.kv_heads * down * slices;
    if (n < of_queries)
        sum_query_slice(&params, n / slices / down, n / slices % down * INDEXED_TILE, n % slices * INDEXED_TILE);
    else share_picks(&params, (n - of_queries) / across, (n - of_queries) % across * INDEXED_TILE);
}
