// What the thin decoding kernels share. Their tiles have 16 lines, and their warps load the keys themselves. 8-bit
// caches become float16 in registers, and their scales are applied to the scores and the weights.
#pragma once

#include "kernels/fragment/output.cuh"
#include "kernels/fragment/scores.cuh"
#include "kernels/fragment/softmax.cuh"
#include "kernels/hopper/load/registers.cuh"
#include "kernels/scheduler/stream_k.cuh"

static_assert(TILE_QUERIES == 16 && WIDTH <= 32, "one fragment, and a lane for each key");
static_assert(!ROW_LISTS || WIDTH == 32, "masks are read a word at a time");
enum {
    HEADROOM = 15 - RESCALE_THRESHOLD
}; // the largest weight starts at 2^HEADROOM, so that float16 keeps smaller ones
#define SMALLEST_UNIT 0x1p-120f

typedef struct {
    Softmax rows;
    float o[WARP_COLUMNS / 2];
    float units[2]; // of `o`, where values have scales
} Sums;

// Multiplies each of a fragment's positions by what the lane of that number holds.
INLINE void scale_positions(float *s, float mine) {
    UNROLLED_FOR (int i = 0; i < SCORES; i += 4)
        UNROLLED_FOR (int j = i; j < i + 2; j++) {
            float scale = __shfl_sync(ALL_LANES, mine, first_position() + position_of(j));
            s[j] *= scale, s[j + 2] *= scale;
        }
}

INLINE void scale_products(Source source, const Operands *x, float *s) {
    UNROLLED_FOR (int i = 0; i < SCORES; i++) s[i] *= x->query_scales[line_of(i)];
    scale_positions(s, source.key_scale);
}

INLINE void make_scores(const Params *params, Corner at, Range seen_by_all, Source source, float *s) {
    cap_products(params, s);
    finish_scores(params, at, NULL, s, NULL);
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
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++) sums->o[i] *= shrink[line_of(i)];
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

INLINE void read_folded(const FoldedRows *rows, const float4 *o, Sums *sums) {
    rows = IN_LOCAL_MEMORY(rows), o = IN_LOCAL_MEMORY(o);
    UNROLLED_FOR (int r = 0; r < 2; r++)
        sums->rows.reference[r] = rows->reference[r], sums->rows.sum[r] = rows->sum[r], sums->units[r] = 1;
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++) sums->o[i] = ((const float *)o)[i];
}

// Sums some blocks of a work tile's keys.
typedef void KeyWalker(const Params *params, const WorkTile *work_tile, Range blocks, int warp, Sums *sums);
// Stores its results. Returns whether this warp's need a rescue.
typedef bool TileFinisher(const Params *params, const WorkTile *work_tile, int warp, const Sums *sums);

INLINE void run_thin_warps(const Params *params, KeyWalker *walk_keys, TileFinisher *finish_tile) {
    __shared__ struct {
        Run stream_k[32 * WARPS];
        WorkTile work_tiles[WARPS];
    } own;
    int warp = uniform(threadIdx.x / 32);
    Run *run = &own.stream_k[threadIdx.x]; // there it takes no registers from the loads
    *(volatile uint32_t *)&run->start = touch_argument(params);
    start_run(params, run, warp == 0);
    const WorkTile *work_tile = &own.work_tiles[warp];
    const int stride = TILE_KEYS / WIDTH * SEGMENT_STEPS; // a warp may have only its share of a step's keys
    Sums sums;
    FoldedRows rows[1];
    float4 o[WARP_COLUMNS / 8];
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
            if (MLA || !is_folded) sums = Sums{{{-INFINITY, -INFINITY}}};
            walk_keys(params, work_tile, Range{left.begin, min(left.begin + stride, left.end)}, warp, &sums);
            if (MLA && RARELY(is_folded)) read_folded(rows, o, &sums); // it has no registers to keep them
            left.begin += stride;
            flags = (resumes && !is_folded ? STEP_RESUMES : 0) | (left.begin < left.end ? STEP_CONTINUES : 0);
            if (RARELY(flags)) break;
            lost = finish_tile(params, work_tile, warp, &sums), left.end = 0;
        } while (!RARELY(lost));
        if (flags) {
            fold_rows(params, rows, flags, &sums.rows, BYTES ? sums.units : NULL);
            fold_output(rows, o, flags, sums.o, WARP_COLUMNS / 2);
            sums.units[0] = sums.units[1] = 1;
        } else {
            int first = MLA ? opaque(warp) * WARP_COLUMNS : 0; // of what this warp has stored
            rescue_lines(params, corner_of(params, work_tile), MLA ? 0 : warp, MLA ? 1 : WARPS,
                         Range{first, first + WARP_COLUMNS});
            sums = Sums{};
        }
    }
}
