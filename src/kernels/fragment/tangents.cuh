// Forward mode and second derivatives, in the backward sweeps. With a prime for a tangent, each adds to its result a
// `moved` fragment times one tensor's rows, and a `base` fragment times those of that tensor's tangent:
//
//   O' + LSE' O   base P    moved P * S'                                 of V
//   dQ', dK'      base dS   moved dS * (S' - LSE') + P * (dP' - delta')  of K, or of Q
//   dV'           none      moved P * (S' - LSE')                        of dO
#pragma once

#include "kernels/fragment/gradients.cuh"

// Of a thread's rows, each as my_statistics takes it. A JVP has only the first.
typedef struct {
    const float *lse, *delta, *lse_tangent, *delta_tangent;
} RowStatistics;

// With queries down. `room` has eight elements.
INLINE RowStatistics load_row_statistics(const Params *params, Corner at, float *room) {
    load_statistics(params, at, false, room, room + 2);
    if (HVP) load_statistics(params, at, true, room + 4, room + 6);
    return RowStatistics{room, room + 2, room + 4, room + 6};
}

INLINE void make_visible_weights(const Params *params, Corner at, bool edge, float *s, const float *lse) {
    Early early;
    start_early(params, at, &early);
    finish_weights(params, at, &early, s, NULL, lse);
    if (RARELY(edge)) replace_unset(s, visible_bits(&params->problem, at, true), 0);
    pin(s, SCORES);
}

// From Q' K + Q K' to S' - LSE', or in a JVP to S'.
INLINE void finish_score_tangents(const Params *params, Corner at, float *t, const float *lse_tangent) {
    const float *mine = my_statistics(lse_tangent);
    UNROLLED_FOR (int i = 0; i < SCORES; i++)
        t[i] = fmaf(t[i], params->problem.scale, HVP ? -statistic_of(mine, i) : 0);
    pin(t, SCORES);
    if (present(&params->tangents.bias)) add_any_bias(&params->tangents.bias, at, t);
}

// A JVP's moved fragments add up to LSE'. They count as the product will round them, so that the values' mean cancels.
INLINE void add_to_lse_tangents(const float *moved, float *sums) {
    float added[2] = {0, 0};
    UNROLLED_FOR (int i = 0; i < SCORES; i++) {
        uint32_t pair = pack_pair(TYPE, moved[i & ~1], moved[i | 1]);
        added[line_of(i)] += (int)TYPE == EXA_FLOAT32 ? moved[i] : half_of_pair(TYPE, pair, i % 2);
    }
    sums[0] += added[0], sums[1] += added[1];
}

INLINE float2 load_output_pair(const Problem *p, Corner at, int token, int column) {
    int64_t index = index_of(&p->out, at.batch, at.head, token, 0) + column;
    if ((int)TYPE == EXA_FLOAT32 || p->out.type == EXA_FLOAT32)
        return *(const float2 *)((const float *)p->out.data + index);
    uint32_t pair = *(const uint32_t *)((const uint16_t *)p->out.data + index);
    float2 x = {half_of_pair(TYPE, pair, false), half_of_pair(TYPE, pair, true)};
    if (!present(&p->out_rest)) return x;
    uint32_t rests =
        *(const uint16_t *)(p->out_rest.data + index_of(&p->out_rest, at.batch, at.head, token, 0) + column);
    return make_float2(with_rest(TYPE, x.x, rests << 24), with_rest(TYPE, x.y, rests >> 8 << 24));
}

// Stores LSE', of which `sums` are this thread's shares, and subtracts LSE' O from `width` columns of `x`.
INLINE void finish_output_tangent(const Params *params, Corner at, const float *sums, int column, float *x, int width) {
    const Problem *p = &params->problem;
    column += first_position();
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        float total = sums[r] + __shfl_xor_sync(ALL_LANES, sums[r], 1);
        total += __shfl_xor_sync(ALL_LANES, total, 2);
        int row = at.row + first_line() + 8 * r, token = at.sequence->q_start + row;
        int columns = row < at.sequence->queries ? p->value_size - column : 0;
        if (column == 0 && columns) *(float *)element(&params->tangents.lse, at.batch, at.head, token, 0) = total;
        UNROLLED_FOR (int i = 2 * r; i < width / 2; i += 4) {
            float2 out = position_of(i) < columns ? load_output_pair(p, at, token, column + position_of(i)) : float2{};
            x[i] = fmaf(-total, out.x, x[i]), x[i + 1] = fmaf(-total, out.y, x[i + 1]);
        }
        __syncwarp();
    }
}
