// A consumer's steps in the forward pass and in decoding. Each warpgroup owns 64 lines. A step's scores are issued
// together with the previous step's P V, which then runs under the softmax.
#pragma once

#include <float.h>

#include "kernels/fragment/output.cuh"
#include "kernels/fragment/scores.cuh"
#include "kernels/fragment/softmax.cuh"
#include "kernels/hopper/query_tiles.cuh"

static_assert(HELD_K_STEPS == 0 || HELD_K_STEPS == K_STEPS, "Q is held whole or not at all");
enum { MAY_REDO = LATE_GUARD && !BOUNDED }; // a step's scores, so its K and Q are kept for longer
static_assert(!LATE_GUARD || !GENERAL, "the late guard cannot redo what a general variant adds to scores");
// A rescaling of the output hides under the next scores. In decoding, ptxas would then wait for those, dropout has no
// registers to carry it there, and at head size 64 it costs 4%.
enum { RESCALES_LATE = D > 64 && !DECODES && (int)KIND != DROPPED_KIND };
// Tanh and exponentials share their hardware. A turn that lasts through the tanh keeps warpgroups from wanting it at
// once.
enum { CAPS_IN_TURN = BOUNDED };

typedef struct {
    Cursor at;
    float s[SCORES], o[VALUES / 2];
    uint32_t p[SCORES / 2], q[4 * K_STEPS];
    Softmax rows;
    bool unsettled;
    bool rescales; // `o` must be multiplied by `shrink` before more is added to it; the whole warp agrees
    float shrink[2];
    Bits visible;
    Early early;
    float query_scales[2], key_scale, value_scale; // FP8
} Consumer;

// What a consumer's earlier segments have summed.
typedef struct {
    FoldedRows rows[1];
    float4 o[VALUES / 8];
} Folds;

INLINE void read_scales(Consumer *c) {
    if (FP8) c->key_scale = step_at(&c->at)->key_scale, c->value_scale = step_at(&c->at)->value_scale;
}

INLINE bool begin_tile(Consumer *c, const Params *params) {
    if (!await_work_tile(&c->at)) return false;
    read_scales(c);
    UNROLLED_FOR (int k = 0; k < HELD_K_STEPS; k++)
        load_tile_matrix(c->q + 4 * k, TILES->q[c->at.q.stage], TILE_QUERIES, 16 * c->at.warp, k);
    if (FP8) {
        Corner at = corner_at(params, &c->at);
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            int row = min(row_in(lines_of(at), 2 * r), at.sequence->queries - 1);
            c->query_scales[r] = scale_at(&params->problem.q_scale, at.batch, at.head, at.sequence->q_start + row);
        }
    }
    return true;
}

INLINE void issue_qk(Consumer *c) {
    take_turn(c->at.warp);
    mma_fence();
    int first = first_line_of(c->at.warp) / 64 * 64;
    issue_scores(c->s, K_STEPS, TILES->q[c->at.q.stage], first, c->q, HELD_K_STEPS, TILES->k[c->at.k.stage]);
}

INLINE void rescale_output(Consumer *c) {
    if (RARELY(c->rescales))
        UNROLLED_FOR (int i = 0; i < VALUES / 2; i++) c->o[i] *= c->shrink[line_of(i)];
}

INLINE void issue_pv(Consumer *c, bool add) {
    if (RESCALES_LATE) rescale_output(c);
    await_values(&c->at);
    mma_fence();
    issue_weighted_sum(c->o, VALUES, c->p, values_at(&c->at), add);
    mma_commit();
}

INLINE void take_bias(Consumer *c) {
    barrier_wait(&TILES->bias_full, c->at.step & 1);
    UNROLLED_FOR (int k = 0; k < TILE_KEYS / 16; k++)
        load_tile_matrix(c->early.bias + 4 * k, BIAS_ROOM, TILE_QUERIES, 16 * c->at.warp, k);
    __syncwarp();
    release(&TILES->bias_empty);
}

// A warp that issues products waits until most have run. So a form's terms start to load before that.
INLINE void load_form(Consumer *c, const Params *params) {
    if (FORMED) start_early(params, corner_at(params, &c->at), &c->early);
}

// What every step does to its products, however careful it is.
INLINE void shape_products(Consumer *c, const Params *params) {
    cap_products(params, c->s);
    if (FORMED) finish_scores(params, corner_at(params, &c->at), &c->early, c->s, NULL);
}

INLINE void prepare_scores(Consumer *c, const Params *params) {
    c->visible = visible_bits(&params->problem, corner_at(params, &c->at), c->at.flags & STEP_EDGE);
    if (RARELY(c->at.flags & STEP_EDGE) && (GATHERS || (TAKES_PAGES && present(&params->problem.page_table))))
        UNROLLED_FOR (int r = 0; r < 2; r++) c->visible.line[r] &= ~my_positions(TILES->holes[c->at.k.stage]);
    if (BIASED) take_bias(c);
    else if (!FORMED) start_early(params, corner_at(params, &c->at), &c->early);
}

INLINE void release_operands(Consumer *c, bool first) {
    release_keys(&c->at);
    if (HELD_K_STEPS ? first : c->at.flags & STEP_LAST) release_queries(&c->at);
}

// What turns a line's FP8 products into those of the values that they stand for.
INLINE float product_scale(const Consumer *c, int r) { return c->query_scales[r] * c->key_scale; }

INLINE void scale_products(Consumer *c) {
    if (FP8)
        UNROLLED_FOR (int i = 0; i < SCORES; i++) c->s[i] *= product_scale(c, line_of(i));
}

INLINE void complete_scores(Consumer *c, const Params *params) {
    scale_products(c);
    if (!FORMED) finish_scores(params, corner_at(params, &c->at), &c->early, c->s, NULL);
    if (c->at.flags & STEP_EDGE) replace_unset(c->s, c->visible, -INFINITY);
}

INLINE void await_output(Consumer *c, bool values) {
    MMA_WAIT(0);
    pin(c->o, VALUES / 2);
    if (values) release_values(&c->at);
}

// The sums count dropped weights too. FP8 products that are still `unscaled` get their scale on the way.
INLINE void make_weights(Consumer *c, const Params *params, bool unscaled, const float *shift, float *sums) {
    float unit_log2[2];
    UNROLLED_FOR (int r = 0; r < 2; r++)
        unit_log2[r] = params->scoring.unit_log2 * (FP8 && unscaled ? product_scale(c, r) : 1);
    exponentiate(c->s, unit_log2, shift, sums);
    if (has_dropout(params)) drop_weights(&params->problem, corner_at(params, &c->at), c->s);
}

INLINE void keep_weights(Consumer *c) {
    pack_fragment(c->p, c->s);
    c->at.step++;
}

INLINE void redo_k_step(Consumer *c, const uint32_t *queries, int k) {
    UNROLLED_FOR (int j = 0; j < TILE_KEYS / 16; j++) {
        uint32_t keys[4];
        load_tile_matrix(keys, TILES->k[c->at.k.stage], TILE_KEYS, 16 * j, k);
        mma_warp(c->s + 8 * j, queries, keys[0], keys[2]);
        mma_warp(c->s + 8 * j + 4, queries, keys[1], keys[3]);
    }
}

// One warp computes its scores again by itself: mma.sync lays out Q and the scores as wgmma does.
INLINE void redo_scores(Consumer *c) {
    UNROLLED_FOR (int i = 0; i < SCORES; i++) c->s[i] = 0;
    UNROLLED_FOR (int k = 0; k < HELD_K_STEPS; k++) redo_k_step(c, c->q + 4 * k, k);
    ROLLED_FOR (int k = HELD_K_STEPS; k < K_STEPS; k++) {
        uint32_t queries[4];
        load_tile_matrix(queries, TILES->q[c->at.q.stage], TILE_QUERIES, 16 * c->at.warp, k);
        redo_k_step(c, queries, k);
    }
    fence_shared(); // TMA will overwrite these keys
}

// The weights were made without looking at the maximum, and came out too large.
INLINE void mend_weights(Consumer *c, const Params *params, float *added, float *shrink) {
    float unit_log2 = params->scoring.unit_log2;
    if (!MAY_REDO || !__any_sync(ALL_LANES, fmaxf(added[0], added[1]) > LARGEST_SUM)) {
        follow_weights(&c->rows, c->s, added, unit_log2, shrink);
        c->unsettled = is_unsettled(&c->rows, unit_log2);
        return;
    }
    float shift[2]; // one may have overflowed
    redo_scores(c);
    read_flags(&c->at), prepare_scores(c, params); // again, so that no step holds them for this
    if (FORMED) load_form(c, params), shape_products(c, params);
    complete_scores(c, params);
    follow_maximum(&c->rows, c->s, unit_log2, false, shrink);
    c->unsettled = choose_shifts(&c->rows, c->s, &params->scoring, shift);
    make_weights(c, params, false, shift, added);
}

// Returns what the output must be multiplied by to be in the unit of this step's values.
INLINE float adopt_value_scale(Consumer *c) {
    float before = c->rows.value_scale;
    c->rows.value_scale = c->value_scale;
    return before == c->rows.value_scale ? 1 : __fdividef(before, c->rows.value_scale);
}

// A step of a softmax that has begun. The previous step's P V is in flight on entry, and done on return. Under
// CAPS_IN_TURN the warpgroup still holds its turn, and passes it here.
INLINE void later_softmax(Consumer *c, const Params *params, bool values) {
    float unit_log2 = params->scoring.unit_log2, shift[2], added[2], shrink[2];
    bool shrinks = false, careful = !LATE_GUARD || c->unsettled, completes = careful || c->at.flags & STEP_EDGE;
    pin(c->s, SCORES);
    if (!MAY_REDO) release_operands(c, false);
    shape_products(c, params);
    if (CAPS_IN_TURN) pass_turn(c->at.warp);
    fused_shifts(&c->rows, unit_log2, shift);
    if (!LATE_GUARD || RARELY(completes)) {
        complete_scores(c, params);
        if (careful) {
            shrinks = follow_maximum(&c->rows, c->s, unit_log2, !LATE_GUARD && !(GENERAL && params->scoring.textbook),
                                     shrink);
            c->unsettled = choose_shifts(&c->rows, c->s, &params->scoring, shift);
        }
    }
    make_weights(c, params, !completes, shift, added);
    bool too_large = fmaxf(added[0], added[1]) > (LATE_GUARD ? 1 << RESCALE_THRESHOLD : FLT_MAX);
    float change_of_unit = FP8 ? adopt_value_scale(c) : 1;
    c->rescales = __any_sync(ALL_LANES, shrinks || too_large || change_of_unit != 1);
    // ptxas hoists the wait for P V above the exponentials unless a branch that needs them comes between.
    if (RARELY(c->rescales)) {
        if (!LATE_GUARD) await_values(&c->at); // passes at once, and only keeps the branch
        else if (FP8 && !shrinks && !__any_sync(ALL_LANES, too_large)) shrink[0] = shrink[1] = 1;
        else if (!shrinks) mend_weights(c, params, added, shrink);
        UNROLLED_FOR (int r = 0; r < 2; r++) c->shrink[r] = shrink[r] * change_of_unit;
        // Terms that rise along the walk would trip the guard at every step.
        if (FORMED) c->unsettled |= __any_sync(ALL_LANES, fminf(shrink[0], shrink[1]) * (1 << RESCALE_THRESHOLD) < 1);
    }
    await_output(c, values); // outside the branch, as a whole warpgroup must wait together
    if (!RESCALES_LATE) rescale_output(c);
    if (MAY_REDO) release_operands(c, false);
    c->rows.sum[0] += added[0], c->rows.sum[1] += added[1];
    keep_weights(c);
}

// No product is in flight.
INLINE void rescue_warp(Consumer *c, const Params *params, uint32_t work_tile) {
    int column = half_of(c->at.warp) * VALUES;
    rescue_lines(params, corner_of(params, work_tile, c->at.warp), 0, 1, Range{column, column + VALUES});
    // The next products would otherwise count as using these, and leave the rescue no registers.
    UNROLLED_FOR (int i = 0; i < SCORES; i++) c->s[i] = 0;
    UNROLLED_FOR (int i = 0; i < VALUES / 2; i++) c->o[i] = 0;
}
