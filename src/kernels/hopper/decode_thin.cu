// Decoding in tiles of 16 lines. Keys and values go straight from memory to registers: the warps of a CTA take turns
// along a work tile's keys, each with a softmax of its own, and combine them at the end. 8-bit caches are dequantized
// in registers, and their scales applied to the scores and the weights.
#include "kernels/fragment/output.cuh"
#include "kernels/fragment/scores.cuh"
#include "kernels/fragment/softmax.cuh"
#include "kernels/hopper/load/registers.cuh"
#include "kernels/scheduler/stream_k.cuh"

static_assert(WARPS * WIDTH == TILE_KEYS, "each warp takes its own keys");
static_assert(TILE_QUERIES == 16 && WIDTH <= 32, "one fragment, and a lane for each key");
static_assert(!ROW_LISTS || WIDTH == 32, "masks are read a word at a time");
enum {
    HEADROOM = 15 - RESCALE_THRESHOLD
}; // the largest weight starts at 2^HEADROOM, so that float16 keeps smaller ones
#define SMALLEST_UNIT 0x1p-120f

typedef struct {
    Run stream_k[32 * WARPS];
    WorkTile work_tiles[WARPS];
    float2 statistics[WARPS][TILE_QUERIES];
    __align__(16) float sums[WARPS][TILE_QUERIES][D + 4];
} Shared;

typedef struct {
    Softmax rows;
    float o[D / 2];
    float units[2]; // of `o`, where values have scales
} Sums;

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

// Multiplies each of a fragment's positions by what the lane of that number holds.
INLINE void scale_positions(float *s, float mine) {
    UNROLLED_FOR (int i = 0; i < SCORES; i += 4)
        UNROLLED_FOR (int j = i; j < i + 2; j++) {
            float scale = __shfl_sync(ALL_LANES, mine, first_position() + position_of(j));
            s[j] *= scale, s[j + 2] *= scale;
        }
}

INLINE void make_scores(const Params *params, Corner at, Range seen_by_all, Source source, const Operands *x,
                        float *s) {
    if (BYTES) {
        UNROLLED_FOR (int i = 0; i < SCORES; i++) s[i] *= x->query_scales[line_of(i)];
        scale_positions(s, source.key_scale);
    }
    cap_products(params, s);
    finish_scores(params, at, NULL, s);
    uint32_t read = __ballot_sync(ALL_LANES, source.k != 0);
    if (read == low_bits(WIDTH) && covers(seen_by_all, at.key, WIDTH) &&
        !(ROW_LISTS && has_row_lists(&params->problem)))
        return;
    Bits visible = visible_bits(&params->problem, at, true);
    UNROLLED_FOR (int r = 0; r < 2; r++) visible.line[r] &= my_positions(&read);
    replace_unset(s, visible, -INFINITY);
}

// Weights times scales can have any size, and float16 cannot. So each line's sum has a unit that follows the largest.
// Turns the softmax's `shrink` into what the sums must be multiplied by, and returns whether they must.
INLINE bool fit_weights(Sums *sums, float *s, float *shrink) {
    float sizes[SCORES], largest[2];
    UNROLLED_FOR (int i = 0; i < SCORES; i++) sizes[i] = fabsf(s[i]);
    UNROLLED_FOR (int r = 0; r < 2; r++)
        largest[r] = line_maximum(sizes, r) * (1.0f / (1 << HEADROOM)),
        sums->units[r] = fmaxf(sums->units[r] * shrink[r], SMALLEST_UNIT);
    bool moves = __any_sync(ALL_LANES, largest[0] > sums->units[0] * (1 << RESCALE_THRESHOLD) ||
                                           largest[1] > sums->units[1] * (1 << RESCALE_THRESHOLD));
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        float unit = moves ? fmaxf(sums->units[r], largest[r]) : sums->units[r], gain = __fdividef(1, unit);
        shrink[r] = sums->units[r] * gain, sums->units[r] = unit;
        UNROLLED_FOR (int i = 2 * r; i < SCORES; i += 4) s[i] *= gain, s[i + 1] *= gain;
    }
    return moves;
}

INLINE void make_weights(const Params *params, Corner at, Source source, float *s, Sums *sums, uint32_t *weights) {
    float unit_log2[2] = {params->scoring.unit_log2, params->scoring.unit_log2}, shift[2], shrink[2], added[2];
    bool shrinks = follow_maximum(&sums->rows, s, unit_log2[0], true, shrink);
    choose_shifts(&sums->rows, s, &params->scoring, shift);
    exponentiate(s, unit_log2, shift, added);
    sums->rows.sum[0] += added[0], sums->rows.sum[1] += added[1];
    if (has_dropout(params)) drop_weights(&params->problem, at, s);
    if (BYTES) scale_positions(s, source.value_scale);
    if (RARELY(BYTES ? fit_weights(sums, s, shrink) : shrinks))
        UNROLLED_FOR (int i = 0; i < D / 2; i++) sums->o[i] *= shrink[line_of(i)];
    UNROLLED_FOR (int i = 0; i < SCORES / 2; i++)
        weights[i] = pack_pair(BYTES ? EXA_FLOAT16 : (int)TYPE, s[2 * i], s[2 * i + 1]);
}

// Runs `product` with a constant for the cache's type.
#define WITH_TYPE(type, product, ...)                                                                                  \
    (!BYTES || (type) == EXA_FLOAT8_E4M3 ? product(EXA_FLOAT8_E4M3, __VA_ARGS__)                                       \
     : (type) == EXA_INT8                ? product(EXA_INT8, __VA_ARGS__)                                              \
                                         : product(EXA_FLOAT8_E5M2, __VA_ARGS__))

INLINE Corner corner_of(const Params *params, const WorkTile *work_tile) {
    return Corner{&work_tile->sequence,   work_tile->batch, work_tile->head, work_tile->first, 0, {},
                  (uint32_t)params->group};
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
    load_queries(p, at, &x), load_keys(p, next, &x), load_values(p, next, &x), ready_queries(p, &x);
    ROLLED_FOR (int end = uniform(keys.end); uniform(at.key) < end; at.key += TILE_KEYS) {
        float s[SCORES];
        uint32_t weights[SCORES / 2];
        Source source = next;
        next = look_up(p, work_tile, keys, at.key + TILE_KEYS, page);
        page = early_page(p, work_tile, keys, at.key + 2 * TILE_KEYS);
        __syncwarp();
        WITH_TYPE(p->k.type, multiply_keys, &x, s);
        load_keys(p, next, &x);
        make_scores(params, at, reach.all, source, &x, s);
        make_weights(params, at, source, s, sums, weights);
        WITH_TYPE(p->v.type, multiply_values, &x, weights, sums->o);
        load_values(p, next, &x);
    }
}

// Returns whether this warp's lines need a rescue.
INLINE bool combine_warps(const Params *params, const WorkTile *work_tile, int warp, const Sums *sums, Shared *own) {
    int lines = lines_in(params, work_tile);
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        int line = first_line() + 8 * r;
        own->statistics[warp][line] = make_float2(sums->rows.reference[r], sum_of_row(&sums->rows, r));
        UNROLLED_FOR (int i = 0; i < D / 2; i++)
            if (line_of(i) == r && line < lines)
                own->sums[warp][line][column_of_output(i)] = sums->o[i] * (BYTES ? sums->units[r] : 1);
    }
    __syncthreads();
    bool lost = false;
    ROLLED_FOR (int line = warp; line < lines; line += WARPS) {
        float top = -INFINITY, total = 0, x[BOXES][2] = {};
        UNROLLED_FOR (int w = 0; w < WARPS; w++) top = fmaxf(top, own->statistics[w][line].x);
        UNROLLED_FOR (int w = 0; w < WARPS; w++) {
            float weight = weight_below(params, own->statistics[w][line].x, top);
            total = fmaf(weight, own->statistics[w][line].y, total);
            UNROLLED_FOR (int i = 0; i < 2 * BOXES; i++)
                x[i / 2][i % 2] += weight * own->sums[w][line][i / 2 * BOX_COLUMNS + 2 * lane() + i % 2];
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

KERNEL __launch_bounds__(32 * WARPS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Arguments a) {
    __shared__ Shared own;
    const Params *params = &a.params;
    int warp = uniform(threadIdx.x / 32);
    Run *run = &own.stream_k[threadIdx.x]; // there it takes no registers from the loads
    *(volatile uint32_t *)&run->start = touch_argument(params);
    start_run(params, run, warp == 0);
    const WorkTile *work_tile = &own.work_tiles[warp];
    const int stride = WARPS * SEGMENT_STEPS; // each warp has only its share of a segment's terms
    Sums sums;
    FoldedRows rows[1];
    float4 o[D / 8];
    // Folds and the rescue lie outside the inner loop, so that other work tiles do not jump over them. The last fold is
    // followed by an empty segment, which keeps its sums.
    for (Range left = {0, 0};;) {
        uint32_t flags;
        bool lost = false;
        do {
            bool resumes = left.end > 0;
            if (!resumes && !find_tile(params, run, warp == 0, &own.work_tiles[warp])) return;
            if (!resumes) left = Range{uniform(work_tile->blocks.begin), uniform(work_tile->blocks.end)};
            bool is_folded = resumes && left.begin >= left.end;
            if (!is_folded) sums = Sums{{{-INFINITY, -INFINITY}}};
            walk_keys(params, work_tile, Range{left.begin, min(left.begin + stride, left.end)}, warp, &sums);
            left.begin += stride;
            flags = (resumes && !is_folded ? STEP_RESUMES : 0) | (left.begin < left.end ? STEP_CONTINUES : 0);
            if (RARELY(flags)) break;
            lost = combine_warps(params, work_tile, warp, &sums, &own), left.end = 0;
        } while (!RARELY(lost));
        if (flags) {
            fold_rows(params, rows, flags, &sums.rows, BYTES ? sums.units : NULL);
            fold_output(rows, o, flags, sums.o, D / 2);
            sums.units[0] = sums.units[1] = 1;
        } else {
            rescue_lines(params, corner_of(params, work_tile), warp, WARPS, Range{0, D});
            sums = Sums{};
        }
    }
}
