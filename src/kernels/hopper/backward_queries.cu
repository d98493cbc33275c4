// The backward sweep for dQ, at head sizes too large for the fused schedule. Each consumer warpgroup owns 64 rows,
// or at head size 512 half of the columns of the same rows.
//
// Its warps and barriers are those of forward.cu, but dO stays beside Q, and dQ leaves through a spare buffer of K.
// With `tangent_step` for its `step`, it sums the tangent of dQ or of the output instead.
#include "kernels/fragment/tangents.cuh"
#include "kernels/hopper/load/keys.cuh"
#include "kernels/hopper/twins.cuh"

#define MAILBOXES ((Mailbox *)(TILES + 1)) // under HALVES, one from each warpgroup
static_assert(sizeof(QueryTiles) + HALVES * WARPGROUPS * sizeof(Mailbox) <= HOPPER_SHARED_BYTES, "shared memory");
static_assert(!HALVES || (int)KIND == PLAIN_KIND, "`halved_step` knows no options");
static_assert(CONSUMER_WARPS * STAGING_BYTES <= KEY_STAGE_BYTES, "dQ is staged in a buffer of K");

enum { DQ_COLUMNS = D >> HALVES, DQ_BOXES = DQ_COLUMNS / BOX_COLUMNS };

// dQ += dS K.
INLINE void end_step(Cursor *at, float *dq, const float *ds, bool add) {
    uint32_t packed[SCORES / 2];
    pack_fragment(packed, ds);
    mma_fence();
    issue_weighted_sum(dq, DQ_COLUMNS, packed, TILES->k[at->k.stage] + half_of(at->warp) * KEY_TILE_BYTES / 2, add);
    mma_commit();
    MMA_WAIT(0);
    pin(dq, DQ_COLUMNS / 2);
    release_keys(at);
    at->step++;
}

INLINE void step(const Params *params, Cursor *at, float *dq, const float *lse, const float *delta, bool add) {
    float s[SCORES], dp[SCORES];
    Early early;
    // 1. S = Q K' and dP = dO V'.
    await_keys(at);
    read_flags(at);
    Bits visible = visible_bits(&params->problem, corner_at(params, at), at->flags & STEP_EDGE);
    take_turn(at->warp);
    mma_fence();
    issue_scores(s, K_STEPS, TILES->q[at->q.stage][0], at->warp / 4 * 64, NULL, 0, TILES->k[at->k.stage]);
    await_values(at);
    mma_fence();
    issue_scores(dp, VALUE_K_STEPS, TILES->q[at->q.stage][1], at->warp / 4 * 64, NULL, 0, TILES->v[at->v.stage]);
    pass_turn(at->warp);
    start_early(params, corner_at(params, at), &early);

    // 2. The weights P, under the second product, and then dS = P * (dP - delta).
    MMA_WAIT(1);
    pin(s, SCORES);
    start_gradients(params, corner_at(params, at), &early, s, lse);
    await_values(at); // passes at once, but keeps ptxas from hoisting the next wait above the exponentials
    MMA_WAIT(0);
    pin(s, SCORES), pin(dp, SCORES);
    release_values(at);
    if (at->flags & STEP_LAST) release_queries(at);
    finish_gradients(params, corner_at(params, at), &early, at->flags & STEP_EDGE, visible, s, dp, lse, delta);
    end_step(at, dq, dp, add);
}

// The first warpgroup makes the weights and the second dP - delta, and they trade them.
INLINE void halved_step(const Params *params, Cursor *at, const uint32_t *matrices, float *dq, RowStatistics rows,
                        bool add) {
    float mine[SCORES], twins[SCORES];
    int second = half_of(at->warp);
    await_keys(at);
    read_flags(at);
    if (second) await_values(at);
    mma_fence();
    issue_scores(mine, K_STEPS, TILES->q[at->q.stage][second], 0, matrices, HELD_K_STEPS,
                 second ? TILES->v[at->v.stage] : TILES->k[at->k.stage]);
    await_values(at); // or the first could free them a phase early
    MMA_WAIT(0);
    pin(mine, SCORES);
    release_values(at);
    if (at->flags & STEP_LAST) release_queries(at);
    if (second) subtract_delta(params, NULL, mine, rows.delta);
    else make_visible_weights(params, corner_at(params, at), at->flags & STEP_EDGE, mine, rows.lse);
    send(MAILBOXES + second, at->warp, at->step, mine);
    receive(MAILBOXES + !second, at->warp, at->step, twins);
    UNROLLED_FOR (int i = 0; i < SCORES; i++) mine[i] *= twins[i];
    end_step(at, dq, mine, add);
}

// See fragment/tangents.cuh. `lse_tangents` are a JVP's sums.
INLINE void tangent_step(const Params *params, Cursor *at, float *sums, RowStatistics rows, float *lse_tangents,
                         bool add) {
    float s[SCORES], t[SCORES], dp[SCORES], dp_tangent[SCORES];
    const char *q = TILES->q[at->q.stage][0], *d_out = q + D_OUT_TILE * QUERY_TILE_BYTES;
    const char *keys = TILES->k[at->k.stage], *values = TILES->v[at->v.stage];
    int first = at->warp / 4 * 64;
    // 1. The products for S and S', and for second derivatives dP and dP'.
    await_keys(at);
    read_flags(at);
    take_turn(at->warp);
    mma_fence();
    issue_scores(s, K_STEPS, q, first, NULL, 0, keys + PRIMAL_OFFSET);
    issue_scores(t, 2 * K_STEPS, q, first, NULL, 0, keys);
    if (HVP) {
        await_values(at);
        mma_fence();
        issue_scores(dp, K_STEPS, d_out, first, NULL, 0, values + PRIMAL_OFFSET);
        issue_scores(dp_tangent, K_STEPS, d_out, first, NULL, 0, values);
    }
    pass_turn(at->warp);

    // 2. The base fragment in `s`, and the moved one in `t`.
    MMA_WAIT(HVP ? 3 : 1);
    pin(s, SCORES);
    make_visible_weights(params, corner_at(params, at), at->flags & STEP_EDGE, s, rows.lse);
    await_values(at);
    MMA_WAIT(0);
    pin(t, SCORES);
    if (HVP) pin(dp, SCORES), pin(dp_tangent, SCORES), release_values(at);
    else release_keys(at);
    if (at->flags & STEP_LAST) release_queries(at);
    finish_score_tangents(params, corner_at(params, at), t, rows.lse_tangent);
    if (HVP) subtract_delta(params, NULL, dp, rows.delta), subtract_delta(params, NULL, dp_tangent, rows.delta_tangent);
    UNROLLED_FOR (int i = 0; i < SCORES; i++) {
        t[i] = s[i] * (HVP ? fmaf(dp[i], t[i], dp_tangent[i]) : t[i]);
        if (HVP) s[i] *= dp[i];
    }
    if (JVP) add_to_lse_tangents(t, lse_tangents);

    // 3. Their products with K and K', or with V and V'.
    const char *tangents = HVP ? keys : values;
    add_tangent_sums(sums, t, tangents + PRIMAL_OFFSET, s, tangents, add);
    if (HVP) release_keys(at);
    else release_values(at);
    at->step++;
}

INLINE void consume(const Arguments *a, int warp) {
    TAKE_REGISTERS(CONSUMER_REGISTERS);
    const Problem *p = &a->params.problem;
    start_ping_pong(warp);
    for (Cursor at = {warp}; await_work_tile(&at); at.work_tile++) {
        float dq[DQ_COLUMNS / 2], statistics[8], lse_tangents[2] = {0, 0},
                                                 gain = JVP ? 1 : a->params.scoring.after_gain;
        float4 earlier[DQ_COLUMNS / 8];
        RowStatistics rows = load_row_statistics(&a->params, corner_at(&a->params, &at), statistics);
        uint32_t matrices[4 * HELD_K_STEPS + 1];
        if (HALVES)
            load_held_boxes(matrices, half_of(warp) ? &p->d_out : &p->q,
                            slab_at(at.work_tile, first_line_of(warp), FRAGMENT_LINES),
                            half_of(warp) ? p->value_size : p->head_size);
        WALK_IN_SEGMENTS(TANGENT  ? tangent_step(&a->params, &at, dq, rows, lse_tangents, add)
                         : HALVES ? halved_step(&a->params, &at, matrices, dq, rows, add)
                                  : step(&a->params, &at, dq, rows.lse, rows.delta, add),
                         at.flags & STEP_LAST, fold_sums(earlier, resumes, dq, DQ_COLUMNS / 2));
        if (JVP) finish_output_tangent(&a->params, corner_of(&a->params, at.work_tile, warp), lse_tangents, 0, dq, D);
        note_lost_gradients(&a->params, dq, DQ_COLUMNS / 2);

        await_keys(&at);
        float factor[2] = {gain, gain};
        int line = first_line_of(warp);
        Slab slab = slab_at(at.work_tile, line, STORE_ROWS);
        store_rows(&a->dq, destination_of_warp(&a->params, work_tile_at(at.work_tile), line, 0, &p->dq, slab),
                   JVP ? p->value_size : p->head_size, slab, half_of(warp) * DQ_BOXES, dq, K_STEPS >> HALVES, factor,
                   TILES->k[at.k.stage] + warp * STAGING_BYTES, 0);
        await_staging_idle();
        release_keys(&at);
    }
}

KERNEL __launch_bounds__(THREADS, 1) KERNEL_NAME(const __grid_constant__ Arguments a) {
    int warp = uniform(threadIdx.x / 32);
    if (HALVES && threadIdx.x == 0) init_mailbox(MAILBOXES), init_mailbox(MAILBOXES + 1);
    if (threadIdx.x == 0) init_query_tiles();
    __syncthreads();
    if (warp < 4) run_producer_warps(&a, warp);
    else consume(&a, warp - 4);
}
