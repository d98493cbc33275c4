// The online softmax of a fragment with queries down.
//
// A weight is exp2(unit_log2 * (score - reference)). The reference is a score that the row has seen, but not always the
// highest: it moves only when a weight would pass 2^RESCALE_THRESHOLD, which spares most blocks the maximum or the
// rescaling.
#pragma once

#include "kernels/fragment/epilogue.cuh"
#include "kernels/fragment/fragment.cuh"

enum {
    // Past 8, a key that holds all of a row's weight may not be exactly 1, and its rounding swamps dQ and dK.
    RESCALE_THRESHOLD = 8,
    // Past this, unit_log2 * reference is too coarsely rounded to go into a fused multiply-add.
    LARGEST_FUSED_SHIFT = 1024,
};
#define LARGEST_SUM 0x1p100f // of weights that can still be mended

// Capped scores are at most 1, so a reference that is high enough rules out overflow.
enum { BOUNDED = (int)KIND == CAPPED_KIND, LARGEST_BOUNDED_RISE = 90 };

typedef struct {
    float reference[2]; // -inf until the row sees a key
    float sum[2];       // of this thread's weights
    float value_scale;  // FP8: that of the latest block of values; the output so far is kept in its unit
} Softmax;

INLINE float line_maximum(const float *s, int r) {
    float top = fmaxf(s[2 * r], s[2 * r + 1]);
    UNROLLED_FOR (int i = 4 + 2 * r; i < SCORES; i += 4) top = fmaxf(top, fmaxf(s[i], s[i + 1]));
    top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
    return fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
}

INLINE void start_softmax(Softmax *rows, const float *s) {
    UNROLLED_FOR (int r = 0; r < 2; r++) rows->reference[r] = fmaxf(line_maximum(s, r), -INFINITY), rows->sum[r] = 0;
}

// Returns what the row's earlier weights shrink by.
INLINE float move_reference(Softmax *rows, int r, float to, float unit_log2) {
    float shrink = to > rows->reference[r] ? fast_exp2((rows->reference[r] - to) * unit_log2) : 1;
    rows->reference[r] = fmaxf(rows->reference[r], to), rows->sum[r] = __fmul_rn(rows->sum[r], shrink);
    return shrink;
}

// Moves the references up to the maxima; if `lazily`, only when some row of the warp needs it. Returns whether it did.
INLINE bool follow_maximum(Softmax *rows, const float *s, float unit_log2, bool lazily, float *shrink) {
    float top[2] = {line_maximum(s, 0), line_maximum(s, 1)};
    float lead = fmaxf(top[0] - rows->reference[0], top[1] - rows->reference[1]);
    bool moves = !lazily || __any_sync(ALL_LANES, lead * unit_log2 > RESCALE_THRESHOLD);
    UNROLLED_FOR (int r = 0; r < 2; r++) shrink[r] = move_reference(rows, r, moves ? top[r] : -INFINITY, unit_log2);
    return moves;
}

// Likewise, but after the scores have become weights, none of them infinite.
INLINE void follow_weights(Softmax *rows, float *s, float *added, float unit_log2, float *shrink) {
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        float rise = __fdividef(__log2f(fmaxf(line_maximum(s, r), 1)), unit_log2);
        shrink[r] = move_reference(rows, r, rows->reference[r] + rise, unit_log2);
        added[r] *= shrink[r];
    }
    UNROLLED_FOR (int i = 0; i < SCORES; i++) s[i] *= shrink[line_of(i)];
}

// Whether some row of the warp has no reference yet, a huge one, or one too far below the bound.
INLINE bool is_unsettled(const Softmax *rows, float unit_log2) {
    float largest = fmaxf(fabsf(rows->reference[0]), fabsf(rows->reference[1]));
    bool low = BOUNDED && (1 - fminf(rows->reference[0], rows->reference[1])) * unit_log2 > LARGEST_BOUNDED_RISE;
    return __any_sync(ALL_LANES, low || largest * unit_log2 > LARGEST_FUSED_SHIFT);
}

INLINE void fused_shifts(const Softmax *rows, float unit_log2, float *shift) {
    UNROLLED_FOR (int r = 0; r < 2; r++) shift[r] = rows->reference[r] * unit_log2;
}

// Gives the shifts for exponentiate(). Unsettled rows have their reference subtracted here instead; says if so.
INLINE bool choose_shifts(const Softmax *rows, float *s, const Scoring *scoring, float *shift) {
    fused_shifts(rows, scoring->unit_log2, shift);
    bool unsettled = is_unsettled(rows, scoring->unit_log2) || (GENERAL && scoring->textbook);
    if (RARELY(unsettled)) {
        UNROLLED_FOR (int r = 0; r < 2; r++) shift[r] = rows->reference[r] == -INFINITY ? 0 : rows->reference[r];
        UNROLLED_FOR (int i = 0; i < SCORES; i++) s[i] -= shift[line_of(i)];
        shift[0] = shift[1] = 0;
    }
    return unsettled;
}

// Turns scores into weights, and gives this thread's sums of them.
INLINE void exponentiate(float *s, const float *unit_log2, const float *shift, float *added) {
    added[0] = added[1] = -0.0f; // adding to it costs no instruction
    WEAVE(s[i] = fmaf(s[i], unit_log2[line_of(i)], -shift[line_of(i)]), s[i] = fast_exp2(s[i]),
          added[line_of(i)] += s[i]);
    pin(s, SCORES);
}

INLINE float sum_of_row(const Softmax *rows, int r) {
    float sum = rows->sum[r] + __shfl_xor_sync(ALL_LANES, rows->sum[r], 1);
    return sum + __shfl_xor_sync(ALL_LANES, sum, 2);
}

// Long sums are taken in segments of SEGMENT_TERMS. A thread folds each into the float32 sums of those before it, which
// wait in its local memory: that takes no registers, no workspace and no barrier.

#define SEGMENT_STEPS (longest_segment(TYPE) / (TILES_KEYS ? TILE_QUERIES : TILE_KEYS))

// The last step of a segment that is not its work tile's only one has these flags.
enum { STEP_CONTINUES = 256, STEP_RESUMES = 512, STEP_FOLDS = STEP_CONTINUES | STEP_RESUMES };

// Between two steps of a forward pass. Under batch invariance, a row's segments must not depend on the rest of its
// tile.
INLINE bool ends_segment(const Params *params, uint32_t steps_taken, int key, int next_key) {
    if (GENERAL && params->problem.batch_invariant) return segment_of_key(TYPE, key) != segment_of_key(TYPE, next_key);
    return steps_taken % SEGMENT_STEPS == 0;
}

enum { FOLDED_AT_ONCE = 16 };

// `x` is multiplied by `own`, and the earlier sums by `earlier`, for each of a thread's two lines.
INLINE void fold_weighted(float4 *room, uint32_t flags, float *x, int count, const float *own, const float *earlier) {
    UNROLLED_FOR (int i = 0; i < count; i += 4) {
        if (i % FOLDED_AT_ONCE == 0)
            room = IN_LOCAL_MEMORY(room); // or all loads come first, and take too many registers
        float4 sums = flags & STEP_RESUMES ? room[i / 4] : float4{};
        float before[4] = {sums.x, sums.y, sums.z, sums.w};
        UNROLLED_FOR (int j = 0; j < 4; j++) x[i + j] = fold(before[j], earlier[j / 2], x[i + j], own[j / 2]);
        room[i / 4] = make_float4(x[i], x[i + 1], x[i + 2], x[i + 3]);
    }
}

// Leaves in `x` the sums of all segments so far. `room` has count / 4 elements.
INLINE void fold_sums(float4 *room, bool resumes, float *x, int count) {
    const float ones[2] = {1, 1};
    fold_weighted(room, resumes ? STEP_RESUMES : 0, x, count, ones, ones);
}

// For sums that start from zeros. It follows each of a work tile's steps, which count from 1.
INLINE void fold_after_step(float4 *room, uint32_t steps, bool is_last, float *x, int count) {
    if (!RARELY(is_last ? steps > SEGMENT_STEPS : steps % SEGMENT_STEPS == 0)) return;
    fold_sums(room, steps > SEGMENT_STEPS, x, count);
    UNROLLED_FOR (int i = 0; i < count; i++) x[i] = is_last ? x[i] : 0;
}

// Each segment of the forward pass has a softmax of its own. Behind a sink, float16 would round its weights away.
typedef struct {
    float reference[2], sum[2];
    float own[2], earlier[2]; // what the output is yet to be folded with
} FoldedRows;

// Makes `rows` those of all segments so far. `units` are what the segment's output is counted in.
INLINE void fold_rows(const Params *params, FoldedRows *folded, uint32_t flags, Softmax *rows, const float *units) {
    folded = IN_LOCAL_MEMORY(folded);
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        float reference = flags & STEP_RESUMES ? folded->reference[r] : -INFINITY;
        float sum = flags & STEP_RESUMES ? folded->sum[r] : 0, top = fmaxf(reference, rows->reference[r]);
        float own = weight_below(params, rows->reference[r], top), earlier = weight_below(params, reference, top);
        folded->reference[r] = rows->reference[r] = top;
        folded->sum[r] = rows->sum[r] = fold(sum, earlier, sum_of_row(rows, r) / 4, own); // as a split would
        folded->own[r] = own * (units ? units[r] : 1), folded->earlier[r] = earlier;
    }
}

// Then likewise the output.
INLINE void fold_output(const FoldedRows *folded, float4 *room, uint32_t flags, float *o, int count) {
    FoldedRows rows = *IN_LOCAL_MEMORY(folded);
    fold_weighted(room, flags, o, count, rows.own, rows.earlier);
}

// Runs `step` for each step of a backward work tile, with `add` false at the start of a segment; `is_last` then says
// whether the work tile has ended. `fold_segment` runs after each of several segments, with `resumes` false after the
// first.
#define WALK_IN_SEGMENTS(step, is_last, fold_segment)                                                                  \
    ROLLED_FOR (bool resumes = false;; resumes = true) {                                                               \
        ROLLED_FOR (int taken = 0; taken == 0 || (!(is_last) && taken < SEGMENT_STEPS); taken++) {                     \
            bool add = taken > 0;                                                                                      \
            step;                                                                                                      \
        }                                                                                                              \
        if (RARELY(resumes || !(is_last))) (fold_segment);                                                             \
        if (is_last) break;                                                                                            \
    }
