// From products to the weights P and the scores' gradient dS = P * (dP - delta), in every backward kernel. In float16,
// dS is times the gain.
#pragma once

#include "kernels/fragment/epilogue.cuh"
#include "kernels/fragment/scores.cuh"

static_assert(!READS_EARLY || (int)PASS == BACKWARD_FUSED_PASS, "no other kernel holds its statistics");

// A statistic is given for each of the fragment's WIDTH rows in shared memory if KEYS_DOWN, else for this thread's two.
INLINE const float *my_statistics(const float *statistics) {
    return KEYS_DOWN && !READS_EARLY ? statistics + first_position() : statistics;
}

// Under READS_EARLY, copies this thread's to registers, at the same distances. Returns where they now are.
INLINE const float *hold_statistics(const float *statistics, float2 *held) {
    if (!READS_EARLY) return statistics;
    const float *mine = statistics + first_position();
    UNROLLED_FOR (int i = 0; i < WIDTH; i += 8) held[i / 2] = *(const float2 *)(mine + i);
    return (const float *)held;
}

INLINE float statistic_of(const float *mine, int i) {
    if (!KEYS_DOWN) return mine[line_of(i)];
    float2 pair = *(const float2 *)(mine + position_of(i & ~1));
    return i % 2 ? pair.y : pair.x;
}

// The first of its sequence and head.
INLINE int64_t row_block_of_corner(const Params *params, Corner at) {
    const RowBlocks *row_blocks = &params->row_blocks;
    return (int64_t)at.head * row_blocks->row_blocks_per_head +
           first_row_block(&params->problem, at.batch, at.sequence->q_start, row_blocks->rows);
}

// With queries down: fetches the LSE and delta of this thread's rows, or their tangents. Rows past the end get no
// weight.
INLINE void load_statistics(const Params *params, Corner at, bool of_tangents, float *lse, float *delta) {
    const RowBlocks *row_blocks = &params->row_blocks;
    Lines lines = lines_of(at);
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        at.head = head_in(lines, 2 * r);
        int64_t first = row_block_of_corner(params, at);
        uint32_t row = row_in(lines, 2 * r);
        const float *mine = (of_tangents ? row_blocks->tangent_statistics : row_blocks->statistics) +
                            (first + row / row_blocks->rows) * 2 * row_blocks->rows + row % row_blocks->rows;
        bool exists = (int)row < at.sequence->queries;
        lse[r] = exists ? mine[0] : of_tangents ? 0 : INFINITY, delta[r] = exists ? mine[row_blocks->rows] : 0;
    }
}

INLINE void recompute_weights(const Params *params, float *s, const float *lse) {
    const float *mine = my_statistics(lse);
    UNROLLED_FOR (int i = 0; i < SCORES; i++)
        s[i] = fast_exp2((int)TYPE == EXA_FLOAT32 ? (s[i] - statistic_of(mine, i)) * LOG2_E
                                                  : fmaf(s[i], params->scoring.unit_log2, -statistic_of(mine, i)));
    pin(s, SCORES);
}

// A row's shift, where its LSE was too coarse to be subtracted in one piece.
INLINE void subtract_shifts(const Params *params, Corner at, const Early *early, float *s) {
    if (!(GENERAL || FORMED) || !RARELY(early->shifted)) return;
    const RowBlocks *row_blocks = &params->row_blocks;
    int row = at.row + first_row(), rows = at.sequence->queries - row;
    const RowRecord *records = params->problem.records + row_block_of_corner(params, at) * row_blocks->rows + row;
    UNROLLED_FOR (int i = 0; i < SCORES; i++) s[i] -= row_of(i) < rows ? records[row_of(i)].lse.shift : 0;
    pin(s, SCORES);
}

// From capped products to weights. `dp` is as in finish_scores.
INLINE void finish_weights(const Params *params, Corner at, const Early *early, float *s, float *dp, const float *lse) {
    finish_scores(params, at, early, s, dp);
    subtract_shifts(params, at, early, s);
    recompute_weights(params, s, lse);
}

// What needs only the products, and so can run under the one for dP. A soft cap's slope needs its tanh until later.
INLINE void start_gradients(const Params *params, Corner at, Early *early, float *s, const float *lse) {
    if (MAY_CAP) cap_products(params, s);
    else finish_weights(params, at, early, s, NULL, lse);
    if (MAY_DROP && !GENERAL) early->survivors = survivor_bits(&params->problem, at);
}

INLINE void subtract_delta(const Params *params, const Early *early, float *dp, const float *delta) {
    const float *mine = my_statistics(delta);
    if (has_dropout(params)) {
        UNROLLED_FOR (int i = 0; i < SCORES; i++)
            dp[i] = is_set(early->survivors, i) ? dp[i] * params->problem.dropout_gain : 0;
        pin(dp, SCORES);
    }
    UNROLLED_FOR (int i = 0; i < SCORES; i++)
        dp[i] = fmaf(dp[i], (int)TYPE == EXA_FLOAT16 ? params->scoring.gain : 1, -statistic_of(mine, i));
}

// Leaves `dp` multiplied by the derivative of the weights, and in `s` the weights that reached the values, less the
// dropout's gain.
INLINE void weigh_gradients(const Params *params, Corner at, const Early *early, bool edge, Bits visible, float *s,
                            float *dp, const float *lse) {
    if (has_cap(params))
        UNROLLED_FOR (int i = 0; i < SCORES; i++) dp[i] *= fmaf(-s[i], s[i], 1);
    if (MAY_CAP) finish_weights(params, at, early, s, dp, lse);
    else if (FORMED) follow_slope(params, at, dp);
    if (edge) {
        replace_unset(s, visible, 0);
        if (MAY_CAP) replace_unset(dp, visible, 0); // a slope may have brought a hidden key's NaN
        pin(s, SCORES);
    }
    UNROLLED_FOR (int i = 0; i < SCORES; i++) dp[i] *= s[i];
    if (has_dropout(params)) {
        replace_unset(s, early->survivors, 0);
        pin(s, SCORES);
    }
}

INLINE void hide_where_infinite(const float *scores, Bits *visible) {
    UNROLLED_FOR (int i = 0; i < SCORES; i++)
        if (scores[i] == -INFINITY) visible->line[line_of(i)] &= ~(1U << bit_of(i));
}

// For results that have no rescue. Where `x` is not finite, it hides what a bias or a fast form hides, which they do
// whatever the score is. An interpreted function says so itself.
INLINE bool hide_if_lost(const Params *params, Corner at, const Early *early, const float *x, Bits *visible) {
    if (!RARELY(__any_sync(ALL_LANES, may_be_lost(x, SCORES))) || (has_function(params) && !has_form(params)))
        return false;
    float added[SCORES] = {0};
    if (GENERAL && present(&params->problem.bias)) add_bias(params, at, early, added);
    __syncwarp();
    if (has_form(params)) interpret(params, at, params->function.value, added, NO_SECOND, NULL);
    hide_where_infinite(added, visible);
    return true;
}

// Leaves dS in `dp`.
INLINE void finish_gradients(const Params *params, Corner at, const Early *early, bool edge, Bits visible, float *s,
                             float *dp, const float *lse, const float *delta) {
    subtract_delta(params, early, dp, delta);
    weigh_gradients(params, at, early, edge, visible, s, dp, lse);
}
