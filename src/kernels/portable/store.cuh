// Writing a warp's sums to a tensor, straight from the registers.
#pragma once

#include "kernels/fragment/fragment.cuh"
#include "kernels/portable/tiles.cuh"

// This thread's line r of a fragment of `width` columns, of which only the first `columns` are wanted. The whole warp
// calls it, and agrees on whether the row is `wide`: float32.
INLINE void store_line(char *row, bool wide, int columns, const float *x, int width, int r, float factor) {
    int first = my_lane() % 4 * 2;
    if (FLOAT32 || wide) {
        UNROLLED_FOR (int i = 2 * r; i < width / 2; i += 4)
            if (position_of(i) < columns)
                *(float2 *)((float *)row + first + position_of(i)) = make_float2(x[i] * factor, x[i + 1] * factor);
        return;
    }
    // Neighbouring lanes trade pairs, so that each store fills whole sectors.
    bool odd = my_lane() % 2;
    first += odd ? 6 : 0;
    UNROLLED_FOR (int i = 2 * r; i < width / 2; i += 8) {
        uint32_t near = pack_pair(TYPE, x[i] * factor, x[i + 1] * factor);
        uint32_t far = pack_pair(TYPE, x[i + 4] * factor, x[i + 5] * factor);
        uint32_t traded = __shfl_xor_sync(ALL_LANES, odd ? near : far, 1);
        if (position_of(i) < columns - first)
            *(uint2 *)((uint16_t *)row + first + position_of(i)) = make_uint2(odd ? traded : near, odd ? far : traded);
    }
}

// A part of one head of a tensor.
typedef struct {
    const View *view;
    int batch, head;
    Range tokens, columns; // from the fragments' corner to the end of the sequence, and of its rows
} Region;

INLINE void store_fragments(Region to, const float *x, int fragments, int width, float factor) {
    bool wide = to.view->type == EXA_FLOAT32;
    int bytes = wide ? 4 : 2, token = to.tokens.begin + my_lane() / 4;
    char *row = to.view->data + index_of(to.view, to.batch, to.head, token, 0) * bytes + to.columns.begin * bytes;
    UNROLLED_FOR (int i = 0; i < 2 * fragments; i++) {
        int columns = token + 8 * i < to.tokens.end ? to.columns.end - to.columns.begin : 0;
        store_line(row + 8 * i * bytes * to.view->stride[ROW], wide, columns, x + i / 2 * width / 2, width, i % 2,
                   factor);
    }
}

// Of dQ, from a row of the sequence.
INLINE Region query_gradient(const Problem *p, const Sequence *s, int batch, int head, int row, int column) {
    return Region{&p->dq, batch, head, {s->q_start + row, s->q_start + s->queries}, {column, p->head_size}};
}

// Of dK, or of dV if `second`.
INLINE Region key_gradient(const Problem *p, const Sequence *s, int batch, int head, int key, int column, bool second) {
    Range tokens = {s->k_start + key, s->k_start + s->keys}, columns = {column, second ? p->value_size : p->head_size};
    return Region{second ? &p->dv : &p->dk, batch, head, tokens, columns};
}
