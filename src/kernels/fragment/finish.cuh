// The end of a row's softmax.
#pragma once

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

// Gives a row's LSE, and returns what its sum of weighted values must be multiplied by.
INLINE float finish_row(const Work *work, int head, float reference, float sum, float *lse) {
    const View *sinks = &work->problem.sinks;
    float factor = sum == 0 ? 0 : __fdividef(work->problem.dropout_gain, sum);
    *lse = fmaf(reference, work->scoring.unit, __logf(sum));
    if (RARELY(present(sinks))) factor *= add_sink(load_float(sinks, index_of(sinks, 0, head, 0, 0)), lse);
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

// Two neighbouring columns of a row in global memory, in float32 if `wide` and else in `type`. It has no branch.
INLINE void store_pair(char *row, int column, bool wanted, bool wide, int type, float low, float high) {
    asm volatile("{.reg .pred p, q; setp.ne.b32 p, %0, 0; setp.ne.b32 q, %1, 0;"
                 " @p st.global.v2.f32 [%2], {%4, %5}; @q st.global.u32 [%3], %6;}" ::"r"((int)(wanted && wide)),
                 "r"((int)(wanted && !wide)), "l"(row + 4 * column), "l"(row + 2 * column), "f"(low), "f"(high),
                 "r"(pack_pair(type, low, high))
                 : "memory");
}
