// Decoding in tiles of 16 lines. Keys and values go straight from memory to registers. The four warps of a CTA take
// turns along a work tile's keys, each with a softmax of its own, and meet only at the end, to combine them.
// There is no producer: each warp finds the CTA's run itself (thin.cuh). The main loop is walk_keys.
#include "kernels/hopper/thin.cuh"

static_assert(WARPS * WIDTH == TILE_KEYS, "each warp takes its own keys");

// Page numbers arrive behind the values, and so hold up the next keys. Dequantizing leaves no time for that, so 8-bit
// caches read them a step early. 16-bit ones are slower if they do.
INLINE uint64_t early_page(const Problem *p, const WorkTile *work_tile, Range keys, int first) {
    int key = first + lane();
    return BYTES && covers(keys, key, 1) && present(&p->page_table) ? page_of_key(p, work_tile->batch, key) : 0;
}

INLINE Source look_up(const Problem *p, const WorkTile *work_tile, Range keys, int first, uint64_t page) {
    Source source = {};
    int key = first + lane();
    if (lane() >= WIDTH || !covers(keys, key, 1)) return source;
    Place at = place_in_cache(p, work_tile->batch, work_tile->sequence.k_start, key, BYTES ? &page : NULL);
    if (at.batch < 0) return source;
    source.k = (Address)p->k.data + index_of(&p->k, at.batch, work_tile->head, at.row, 0) * (BYTES ? 1 : 2);
    source.v = (Address)p->v.data + index_of(&p->v, at.batch, work_tile->head, at.row, 0) * (BYTES ? 1 : 2);
    if (BYTES)
        source.key_scale = scale_at(&p->k_scale, at.batch, work_tile->head, at.row),
        source.value_scale = scale_at(&p->v_scale, at.batch, work_tile->head, at.row);
    return source;
}

// Each operand's registers are loaded again as soon as they have been used. Prefetching into L2 only slows the stream.
INLINE void walk_keys(const Params *params, const WorkTile *work_tile, Range blocks, int warp, Sums *sums) {
    const Problem *p = &params->problem;
    Reach reach = window_reach(&work_tile->sequence, rows_of_tile(params, TILING, work_tile));
    Range keys = intersect(reach.any, Range{blocks.begin * TILE_KEYS, blocks.end * TILE_KEYS});
    Corner at = corner_of(params, work_tile);
    at.key = (keys.begin / WIDTH + warp) * WIDTH;
    Operands x;
    uint64_t page = early_page(p, work_tile, keys, at.key + TILE_KEYS);
    Source next = look_up(p, work_tile, keys, at.key, early_page(p, work_tile, keys, at.key));
    load_queries(p, at, 0, &x), load_keys(p, next, &x), load_values(p, next, &x), ready_queries(p, &x);
    ROLLED_FOR (int end = uniform(keys.end); uniform(at.key) < end; at.key += TILE_KEYS) {
        float s[SCORES];
        uint32_t weights[SCORES / 2];
        Source source = next;
        next = look_up(p, work_tile, keys, at.key + TILE_KEYS, page);
        page = early_page(p, work_tile, keys, at.key + 2 * TILE_KEYS);
        __syncwarp();
        // 1. S = Q K'.
        WITH_TYPE(p->k.type, multiply_keys, &x, s);
        load_keys(p, next, &x);
        // 2. The online softmax.
        if (BYTES) scale_products(source, &x, s);
        make_scores(params, at, reach.all, source, s);
        make_weights(params, at, source, s, sums, weights);
        // 3. O += P V.
        WITH_TYPE(p->v.type, multiply_values, &x, weights, sums->o);
        load_values(p, next, &x);
    }
}

INLINE bool combine_warps(const Params *params, const WorkTile *work_tile, int warp, const Sums *sums) {
    __shared__ float2 statistics[WARPS][TILE_QUERIES];
    __shared__ __align__(16) float outputs[WARPS][TILE_QUERIES][D + 4];
    int lines = lines_in(params, work_tile);
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        int line = first_line() + 8 * r;
        statistics[warp][line] = make_float2(sums->rows.reference[r], sum_of_row(&sums->rows, r));
        UNROLLED_FOR (int i = 0; i < D / 2; i++)
            if (line_of(i) == r && line < lines)
                outputs[warp][line][column_of_output(i)] = sums->o[i] * (BYTES ? sums->units[r] : 1);
    }
    __syncthreads();
    bool lost = false;
    ROLLED_FOR (int line = warp; line < lines; line += WARPS) {
        float top = -INFINITY, total = 0, x[BOXES][2] = {};
        UNROLLED_FOR (int w = 0; w < WARPS; w++) top = fmaxf(top, statistics[w][line].x);
        UNROLLED_FOR (int w = 0; w < WARPS; w++) {
            float weight = weight_below(params, statistics[w][line].x, top);
            total = fmaf(weight, statistics[w][line].y, total);
            UNROLLED_FOR (int i = 0; i < 2 * BOXES; i++)
                x[i / 2][i % 2] += weight * outputs[w][line][i / 2 * BOX_COLUMNS + 2 * lane() + i % 2];
        }
        HeadRow at = line_of_tile(params, TILING, work_tile, line);
        Delivery done = deliver_line(params, work_tile, line, at, lane() == 0, top, total);
        UNROLLED_FOR (int box = 0; box < BOXES; box++) {
            int column = box * BOX_COLUMNS + 2 * lane();
            store_pair(done.to.first, column, column < params->problem.value_size, done.to.is_float32, TYPE,
                       x[box][0] * done.factor, x[box][1] * done.factor);
        }
        if (RARELY(present(&params->problem.out_rest)) && work_tile->partial < 0)
            UNROLLED_FOR (int box = 0; box < BOXES; box++)
                if (box * BOX_COLUMNS + 2 * lane() < params->problem.value_size)
                    store_rest_of_pair(&params->problem, work_tile->batch, at.head,
                                       work_tile->sequence.q_start + at.row, box * BOX_COLUMNS + 2 * lane(), x[box],
                                       done.factor);
        lost |= may_be_lost(x[0], 2 * BOXES) && may_be_rescued(params, total);
    }
    __syncthreads();
    return __any_sync(ALL_LANES, lost && work_tile->partial < 0);
}

KERNEL __launch_bounds__(32 * WARPS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Params params) {
    run_thin_warps(&params, walk_keys, combine_warps);
}
