// Long sums are taken in segments of SEGMENT_TERMS. A thread folds each into the float32 sums of those before it, which
// wait in its local memory: that takes no registers, no workspace and no barrier.
#pragma once

#include "kernels/fragment/finish.cuh"
#include "kernels/fragment/softmax.cuh"

// float32 results promise more.
enum { SEGMENT = (int)TYPE == EXA_FLOAT32 ? SEGMENT_TERMS / 4 : SEGMENT_TERMS };
enum { SEGMENT_STEPS = SEGMENT / (TILES_KEYS ? TILE_QUERIES : TILE_KEYS) };

// The last step of a segment that is not its item's only one has these flags.
enum { STEP_CONTINUES = 256, STEP_RESUMES = 512, STEP_FOLDS = STEP_CONTINUES | STEP_RESUMES };

// Between two steps of a forward pass. Under batch invariance, a row's segments must not depend on the rest of its
// tile.
INLINE bool ends_segment(const Work *work, uint32_t steps_taken, int key, int next_key) {
    if (GENERAL && work->problem.batch_invariant) return (uint32_t)(key ^ next_key) >= SEGMENT;
    return steps_taken % SEGMENT_STEPS == 0;
}

// The compiler cannot know that this adds nothing, and so leaves the array in memory.
#define IN_LOCAL_MEMORY(array) ((array) + (opaque(blockDim.z) - 1))

enum { FOLDED_AT_ONCE = 16 };

// `x` is multiplied by `own`, and the earlier sums by `earlier`, for each of a thread's two lines.
INLINE void fold_weighted(float4 *room, uint32_t flags, float *x, int count, const float *own, const float *earlier) {
    UNROLLED_FOR (int i = 0; i < count; i += 4) {
        if (i % FOLDED_AT_ONCE == 0)
            room = IN_LOCAL_MEMORY(room); // or all loads come first, and take too many registers
        float4 sums = flags & STEP_RESUMES ? room[i / 4] : float4{};
        float before[4] = {sums.x, sums.y, sums.z, sums.w};
        UNROLLED_FOR (int j = 0; j < 4; j++)
            x[i + j] = fmaf(before[j], earlier[j / 2], __fmul_rn(x[i + j], own[j / 2]));
        room[i / 4] = make_float4(x[i], x[i + 1], x[i + 2], x[i + 3]);
    }
}

// Leaves in `x` the sums of all segments so far. `room` has count / 4 elements.
INLINE void fold_sums(float4 *room, bool resumes, float *x, int count) {
    const float ones[2] = {1, 1};
    fold_weighted(room, resumes ? STEP_RESUMES : 0, x, count, ones, ones);
}

// For sums that start from zeros. It follows each of an item's steps, which count from 1.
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
INLINE void fold_rows(const Work *work, FoldedRows *folded, uint32_t flags, Softmax *rows, const float *units) {
    folded = IN_LOCAL_MEMORY(folded);
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        float reference = flags & STEP_RESUMES ? folded->reference[r] : -INFINITY;
        float sum = flags & STEP_RESUMES ? folded->sum[r] : 0, top = fmaxf(reference, rows->reference[r]);
        float own = weight_below(work, rows->reference[r], top), earlier = weight_below(work, reference, top);
        folded->reference[r] = rows->reference[r] = top;
        folded->sum[r] = rows->sum[r] = fmaf(sum, earlier, __fmul_rn(rows->sum[r], own));
        folded->own[r] = own * (units ? units[r] : 1), folded->earlier[r] = earlier;
    }
}

// Then likewise the output.
INLINE void fold_output(const FoldedRows *folded, float4 *room, uint32_t flags, float *o, int count) {
    FoldedRows rows = *IN_LOCAL_MEMORY(folded);
    fold_weighted(room, flags, o, count, rows.own, rows.earlier);
}

// Runs `step` for each step of a backward item, with `add` false at the start of a segment; `is_last` then says whether
// the item has ended. `fold` runs after each of several segments, with `resumes` false after the first.
#define WALK_IN_SEGMENTS(step, is_last, fold)                                                                          \
    ROLLED_FOR (bool resumes = false;; resumes = true) {                                                               \
        ROLLED_FOR (int taken = 0; taken == 0 || (!(is_last) && taken < SEGMENT_STEPS); taken++) {                     \
            bool add = taken > 0;                                                                                      \
            step;                                                                                                      \
        }                                                                                                              \
        if (RARELY(resumes || !(is_last))) (fold);                                                                     \
        if (is_last) break;                                                                                            \
    }
