// The end of a row's softmax.
#pragma once

#include "core/numbers.h"
#include "kernels/arguments.h"
#include "kernels/ptx/convert.cuh"

// What a part of a row counts for, when parts with other references are joined.
INLINE float weight_below(const Work *work, float reference, float top) {
    return reference == top ? 1 : fast_exp2((reference - top) * work->scoring.unit_log2);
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
INLINE void finish_rows_of_head(const Work *work, int head, int count, const float *references, const float *sums,
                                float *factors, float *lses) {
    const View *sinks = &work->problem.sinks;
    UNROLLED_FOR (int r = 0; r < count; r++) {
        factors[r] = sums[r] == 0 ? 0 : __fdividef(work->problem.dropout_gain, sums[r]);
        lses[r] = fmaf(references[r], work->scoring.unit, __logf(sums[r]));
    }
    if (!RARELY(present(sinks))) return;
    float sink = load_float(sinks, index_of(sinks, 0, head, 0, 0));
    UNROLLED_FOR (int r = 0; r < count; r++) factors[r] *= add_sink(sink, &lses[r]);
}

INLINE float finish_row(const Work *work, int head, float reference, float sum, float *lse) {
    float factor;
    finish_rows_of_head(work, head, 1, &reference, &sum, &factor, lse);
    return factor;
}

INLINE void store_lse(const Problem *p, int batch, int head, int token, float lse) {
    if (present(&p->lse)) ((float *)p->lse.data)[index_of(&p->lse, batch, head, token, 0)] = lse;
}

// Stands in for both where a tile is split: its parts are finished when they are joined.
INLINE float keep_part(const Work *work, int batch, int room, int token, bool writes, float reference, float sum) {
    const View *statistics = &work->schedule.parts[1];
    if (writes) *(float2 *)((float *)statistics->data + index_of(statistics, batch, room, token, 0)) = {reference, sum};
    return 1;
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
