// The end of a row's softmax, in the attention kernels and in those that combine splits.
#pragma once

#include "core/rescue.h"
#include "core/view.h"
#include "kernels/arguments.h"
#include "kernels/ptx/basics.cuh"
#include "schedule/steps.h"

// What some of a row's keys count for, when they are combined with others that have another reference.
INLINE float weight_below(const Params *params, float reference, float top) {
    return reference == top ? 1 : fast_exp2((reference - top) * params->scoring.unit_log2);
}

// Kernels and the combine kernel must round this alike; see schedule/tiles.h.
INLINE float fold(float earlier, float earlier_weight, float own, float own_weight) {
    return fmaf(earlier, earlier_weight, __fmul_rn(own, own_weight));
}

// Adds one more score to a finished row. Returns the share of the weight that its keys keep.
INLINE float add_sink(float sink, float *lse) {
    if (sink == -INFINITY) return 1;
    bool leads = sink > *lse;
    float lesser = __expf(-fabsf(sink - *lse));
    *lse = (leads ? sink : *lse) + __logf(1 + lesser);
    return __fdividef(leads ? lesser : 1, 1 + lesser);
}

// Gives the rows' LSE, and what their sums of weighted values must be multiplied by.
INLINE void finish_rows_of_head(const Params *params, int head, int count, const float *references, const float *sums,
                                float *factors, float *lses) {
    const View *sinks = &params->problem.sinks;
    UNROLLED_FOR (int r = 0; r < count; r++) {
        factors[r] = sums[r] == 0 ? 0 : __fdividef(params->problem.dropout_gain, sums[r]);
        lses[r] = fmaf(references[r], params->scoring.unit, __logf(sums[r]));
    }
    if (!RARELY(present(sinks))) return;
    float sink = load_float(sinks, index_of(sinks, 0, head, 0, 0));
    UNROLLED_FOR (int r = 0; r < count; r++) factors[r] *= add_sink(sink, &lses[r]);
}

INLINE float finish_row(const Params *params, int head, float reference, float sum, float *lse) {
    float factor;
    finish_rows_of_head(params, head, 1, &reference, &sum, &factor, lse);
    return factor;
}

INLINE void store_lse(const Problem *p, int batch, int head, int token, float lse) {
    if (present(&p->lse)) ((float *)p->lse.data)[index_of(&p->lse, batch, head, token, 0)] = lse;
}

// Only a `textbook` softmax has the maximum for its reference.
INLINE void store_maximum(const Params *params, int batch, int head, int token, float reference, float lse) {
    const View *view = &params->problem.row_max;
    if (present(view))
        ((float *)view->data)[index_of(view, batch, head, token, 0)] =
            isnan(lse) ? lse : reference * params->scoring.unit;
}

// Stands in for those where a tile is split: its rows are finished when they are combined.
INLINE void keep_statistics(const Partials *partials, int partial, int line, float reference, float sum) {
    ((float2 *)partials->statistics)[partial * partials->lines + line] = make_float2(reference, sum);
}

// In the low two bytes. ptxas 13.0 would take a plain product, once it is shifted, for one of integers.
INLINE uint32_t rests_of_pair(int type, const float *x, float factor) {
    return __byte_perm(rest_on_top(type, __fmul_rn(x[0], factor)), rest_on_top(type, __fmul_rn(x[1], factor)), 0x73);
}

// Of two neighbouring columns of the output.
INLINE void store_rest_of_pair(const Problem *p, int batch, int head, int token, int column, const float *x,
                               float factor) {
    *(uint16_t *)(p->out_rest.data + index_of(&p->out_rest, batch, head, token, column)) =
        rests_of_pair(p->out.type, x, factor);
}

// Two neighbouring columns of a row in global memory, in float32 if `wide` and else in `type`. It has no branch.
INLINE void store_pair(char *row, int column, bool wanted, bool wide, int type, float low, float high) {
    asm volatile("{.reg .pred p, q; setp.ne.b32 p, %0, 0; setp.ne.b32 q, %1, 0;"
                 " @p st.global.v2.f32 [%2], {%4, %5}; @q st.global.u32 [%3], %6;}" ::"r"((int)(wanted && wide)),
                 "r"((int)(wanted && !wide)), "l"(row + 4 * column), "l"(row + 2 * column), "f"(low), "f"(high),
                 "r"(pack_pair(type, low, high))
                 : "memory");
}

// Finding results that are not finite, for core/rescue.h.

// A small kernel calls its rescue as a function, which may spill where the kernel may not.
#define SELDOM_CALLED static __device__ __noinline__

// It may also say so of numbers past 2^60, which costs only a second look.
INLINE bool may_be_lost(const float *x, int count) {
    float sums[4] = {-0.0f, -0.0f, -0.0f, -0.0f};
    UNROLLED_FOR (int i = 0; i < count; i += 2) sums[i / 2 % 4] = fmaf(x[i], x[i + 1], sums[i / 2 % 4]);
    return !isfinite(sums[0] + sums[1] + (sums[2] + sums[3]));
}

// A row whose sum of weights is NaN has seen a NaN, unless adding -inf was to hide it.
INLINE bool may_be_rescued(const Params *params, float sum) {
    return !isnan(sum) || present(&params->problem.bias) || params->problem.score;
}

// A whole warp calls it, once its stores of these columns can be read.
INLINE void rescue_row(const Params *params, const Sequence *s, int batch, int head, int row, Range columns,
                       bool may_index, bool may_take_blocks, bool may_score) {
    const Problem *p = &params->problem;
    const int32_t *unaligned = params->unaligned_columns;
    Rescue rescue = {p,
                     s,
                     batch,
                     unaligned[0] ? unaligned[0] : p->head_size,
                     unaligned[1] ? unaligned[1] : p->value_size,
                     !may_index,
                     !may_take_blocks,
                     !may_score};
    __syncwarp();
    // L1 may hold what was there before. Volatile loads would cost the whole kernel its uniform registers.
    __threadfence();
    rescue_output(&rescue, head, row, columns);
    __syncwarp();
}

// A backward kernel leaves them to a later one.
INLINE void note_lost_gradients(const Params *params, const float *x, int count) {
    if (may_be_lost(x, count)) params->row_blocks.signals->lost = 1;
}
