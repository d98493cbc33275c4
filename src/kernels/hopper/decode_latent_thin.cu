// Latent attention from an 8-bit cache, in tiles of 16 lines. Dequantizing whole tiles for wgmma would take longer than
// reading them, so here bytes only become float16, once, and no scale touches them.
//
// Each of four warps owns 128 of the first 512 columns, which have one scale in a row, and 16 of the last 64. All
// walk the same keys. They add up their shares of the scores at one CTA-wide barrier in each step, and then have the
// same softmax. There is no producer, and the main loop is walk_keys.
#include "kernels/hopper/thin.cuh"
#include "kernels/portable/store.cuh"

enum { LAST_COLUMNS = (D - WIDEST_VALUES) / WARPS, HALVES_BOX_BYTES = WIDTH * ROW_BYTES };
static_assert(WIDTH == 32 && LAST_COLUMNS == 16 && BYTES, "a lane for each key, and one k-step of the last 64");

// Lane i looks after key i, for this warp. `v` is where its last columns lie.
INLINE Source look_up(const Problem *p, const WorkTile *work_tile, Range seen, int first, int warp) {
    int key = covers(seen, first + lane(), 1) ? first + lane() : -1, head = work_tile->head;
    if (INDEXED && key >= 0) key = key_of_pick(p, &work_tile->sequence, work_tile->batch, head, key);
    Place at = key >= 0 ? place_of_key(p, work_tile->batch, work_tile->sequence.k_start, key) : Place{-1, 0};
    if (at.batch < 0) return Source{};
    bool has_tail = present(&p->k_tail);
    Address row = (Address)p->k.data + index_of(&p->k, at.batch, head, at.row, 0);
    Address last = has_tail
                       ? (Address)p->k_tail.data + 2 * index_of(&p->k_tail, at.batch, head, at.row, warp * LAST_COLUMNS)
                       : row + WIDEST_VALUES + warp * LAST_COLUMNS;
    const View *scales = &p->k_scale.view;
    int64_t index =
        index_of(scales, at.batch, head, at.row >> p->k_scale.shift, warp * WARP_COLUMNS >> p->k_scale.column_shift);
    float scale = present(scales) ? ((const float *)scales->data)[index] : 1;
    return Source{row + warp * WARP_COLUMNS, last, scale, scale};
}

// A lane's four columns of the last 64, of any 8-bit or 16-bit row.
INLINE uint2 load_last(Address row, bool has_bytes, bool exists) {
    uint2 x = load_eight_bytes(row + lane() % 4 * 8, exists && !has_bytes, cache_policy(true));
    if (has_bytes) x.x = load_element(row + lane() % 4 * 4, 4, exists);
    return x;
}

// Any 8-bit type fits both of 16 bits exactly.
INLINE uint2 widen_last(int type, uint32_t bytes) {
    uint32_t pairs[2];
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        uint32_t pair = halves_of_bytes(type, bytes, i);
        pairs[i] = pack_pair(TYPE, half_of_pair(EXA_FLOAT16, pair, false), half_of_pair(EXA_FLOAT16, pair, true));
    }
    return make_uint2(pairs[0], pairs[1]);
}

typedef struct {
    uint32_t q[4];
    float query_scales[2];
    uint2 k[WIDTH / 8];
} LastColumns;

INLINE void load_query_last(const Problem *p, Corner at, int warp, const Operands *x, LastColumns *last) {
    Lines lines = lines_of(at);
    bool has_bytes = has_e4m3_queries(p);
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        Address row = (Address)element(&p->q, at.batch, lines.head[r], at.sequence->q_start + lines.row[r],
                                       WIDEST_VALUES + warp * LAST_COLUMNS);
        uint2 four = load_last(row, has_bytes, lines.row[r] < at.sequence->queries);
        if (has_bytes) four = widen_last(EXA_FLOAT8_E4M3, four.x);
        last->q[r] = four.x, last->q[r + 2] = four.y, last->query_scales[r] = x->query_scales[r];
    }
}

INLINE void load_step(const Problem *p, Source keys, Operands *x, LastColumns *last) {
    load_keys(p, keys, x);
    UNROLLED_FOR (int n = 0; n < WIDTH / 8; n++) {
        Address row = __shfl_sync(ALL_LANES, keys.v, 8 * n + lane() / 4);
        last->k[n] = load_last(row, !present(&p->k_tail), row);
    }
}

// Also leaves the keys in `halves`, this warp's tile of float16. `type` is a constant.
INLINE void multiply_and_keep(int type, const Operands *x, uint32_t halves, float *s) {
    UNROLLED_FOR (int i = 0; i < SCORES; i++) s[i] = 0;
    halves += lane() / 4 * ROW_BYTES + (lane() % 4 * 2 ^ lane() / 4) * 16;
    UNROLLED_FOR (int k = 0; k < WARP_K_STEPS; k += 2)
        UNROLLED_FOR (int n = 0; n < WIDTH / 8; n++) {
            uint32_t pairs[4];
            UNROLLED_FOR (int i = 0; i < 4; i++)
                pairs[i] = halves_of_bytes(type, word_of(x->k[n][k / 4], k % 4 + i / 2), i % 2);
            mma_warp(s + 4 * n, x->q[k], pairs[0], pairs[1]), mma_warp(s + 4 * n, x->q[k + 1], pairs[2], pairs[3]);
            store_chunk((halves ^ k % 4 * 8) + k / 4 * HALVES_BOX_BYTES + 8 * n * ROW_BYTES, pairs);
        }
}

INLINE void add_last(const Problem *p, const LastColumns *last, float scale, float *s) {
    float products[SCORES] = {};
    bool has_bytes = !present(&p->k_tail);
    UNROLLED_FOR (int n = 0; n < WIDTH / 8; n++) {
        uint2 four = has_bytes ? widen_last(p->k.type, last->k[n].x) : last->k[n];
        mma_warp_in_type(products + 4 * n, last->q, four.x, four.y);
    }
    if (has_bytes) scale_positions(products, scale);
    UNROLLED_FOR (int i = 0; i < SCORES; i++) s[i] = fmaf(products[i], last->query_scales[line_of(i)], s[i]);
}

// Steps use the two buffers in turn, so that one barrier is enough.
INLINE void add_over_warps(int turn, int warp, float *s) {
    __shared__ float4 shares[2][WARPS][SCORES / 4][32];
    UNROLLED_FOR (int i = 0; i < SCORES; i += 4)
        shares[turn][warp][i / 4][lane()] = make_float4(s[i], s[i + 1], s[i + 2], s[i + 3]);
    __syncthreads();
    UNROLLED_FOR (int i = 0; i < SCORES; i += 4) {
        float4 sum = shares[turn][0][i / 4][lane()];
        UNROLLED_FOR (int w = 1; w < WARPS; w++) {
            float4 x = shares[turn][w][i / 4][lane()];
            sum.x += x.x, sum.y += x.y, sum.z += x.z, sum.w += x.w;
        }
        s[i] = sum.x, s[i + 1] = sum.y, s[i + 2] = sum.z, s[i + 3] = sum.w;
    }
}

INLINE void add_values(uint32_t halves, const uint32_t *weights, float *o) {
    UNROLLED_FOR (int k = 0; k < WIDTH / 16; k++)
        UNROLLED_FOR (int j = 0; j < WARP_K_STEPS; j++) {
            uint32_t v[4];
            load_matrix_transposed(v, matrix_address(halves, j % 4) + j / 4 * HALVES_BOX_BYTES + k * WARP_BOX_BYTES);
            mma_warp(o + 8 * j, weights + 4 * k, v[0], v[1]), mma_warp(o + 8 * j + 4, weights + 4 * k, v[2], v[3]);
        }
    __syncwarp();
}

INLINE void walk_keys(const Params *params, const WorkTile *work_tile, Range blocks, int warp, Sums *sums) {
    const Problem *p = &params->problem;
    warp = opaque(warp), p += opaque(0); // or all that follows from them is held in registers between walks
    uint32_t halves = shared_address(shared_memory) + warp * 2 * HALVES_BOX_BYTES;
    Reach reach = reach_of_tile(params, TILING, work_tile);
    Range seen = intersect(reach.any, Range{blocks.begin * TILE_KEYS, blocks.end * TILE_KEYS});
    Corner at = corner_of(params, work_tile);
    at.key = seen.begin / WIDTH * WIDTH;
    Operands x;
    LastColumns last;
    Source keys = look_up(p, work_tile, seen, at.key, warp), next = look_up(p, work_tile, seen, at.key + WIDTH, warp);
    __syncwarp();
    load_queries(p, at, warp * WARP_COLUMNS, &x), load_step(p, keys, &x, &last);
    load_query_last(p, at, warp, &x, &last), ready_queries(p, &x);
    ROLLED_FOR (int end = uniform(seen.end), turn = 0; uniform(at.key) < end; at.key += WIDTH, turn ^= 1) {
        float s[SCORES];
        uint32_t weights[SCORES / 2];
        // 1. This warp's share of S = Q K'. Its registers then take the next step's keys.
        WITH_TYPE(p->k.type, multiply_and_keep, &x, halves, s);
        scale_products(keys, &x, s);
        add_last(p, &last, keys.key_scale, s);
        Source source = keys;
        load_step(p, keys = next, &x, &last);
        next = look_up(p, work_tile, seen, at.key + 2 * WIDTH, warp);
        // 2. The online softmax.
        add_over_warps(turn, warp, s);
        make_scores(params, at, reach.all, source, s);
        make_weights(params, at, source, s, sums, weights);
        // 3. Its columns of O += P V.
        add_values(halves, weights, sums->o);
    }
    __syncthreads(); // the next walk starts with the first buffer
}

INLINE bool store_columns(const Params *params, const WorkTile *work_tile, int warp, const Sums *sums) {
    float o[WARP_COLUMNS / 2];
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++) o[i] = sums->o[i] * sums->units[line_of(i)];
    return deliver_fragment(params, work_tile, corner_of(params, work_tile), 0, opaque(warp) * WARP_COLUMNS,
                            &sums->rows, o, WARP_COLUMNS);
}

KERNEL __launch_bounds__(32 * WARPS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Params params) {
    run_thin_warps(&params, walk_keys, store_columns);
}
