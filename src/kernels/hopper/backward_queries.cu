// The backward sweep for dQ, at head sizes too large for the fused schedule. Each consumer warpgroup owns 64 rows.
//
// Its warps and barriers are those of forward.cu, but dO stays beside Q, and dQ leaves through a spare buffer of K.
// With `tangent_step` for its `step`, it sums the tangent of dQ or of the output instead.
#include "kernels/fragment/tangents.cuh"
#include "kernels/hopper/load/keys.cuh"

static_assert(sizeof(QueryTiles) <= HOPPER_SHARED_BYTES, "shared memory");
static_assert(CONSUMER_WARPS * STAGING_BYTES <= KEY_STAGE_BYTES, "dQ is staged in a buffer of K");

INLINE void step(const Params *params, Cursor *at, float *dq, const float *lse, const float *delta, bool add) {
    float s[SCORES], dp[SCORES];
    uint32_t ds[SCORES / 2];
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
    pack_fragment(ds, dp);

    // 3. dQ += dS K.
    mma_fence();
    issue_weighted_sum(dq, D, ds, TILES->k[at->k.stage], add);
    mma_commit();
    MMA_WAIT(0);
    pin(dq, D / 2);
    release_keys(at);
    at->step++;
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
        float dq[D / 2], statistics[8], lse_tangents[2] = {0, 0}, gain = JVP ? 1 : a->params.scoring.after_gain;
        float4 earlier[D / 8];
        RowStatistics rows = load_row_statistics(&a->params, corner_at(&a->params, &at), statistics);
        WALK_IN_SEGMENTS(TANGENT ? tangent_step(&a->params, &at, dq, rows, lse_tangents, add)
                                 : step(&a->params, &at, dq, rows.lse, rows.delta, add),
                         at.flags & STEP_LAST, fold_sums(earlier, resumes, dq, D / 2));
        if (JVP) finish_output_tangent(&a->params, corner_of(&a->params, at.work_tile, warp), lse_tangents, 0, dq, D);
        note_lost_gradients(&a->params, dq, D / 2);

        await_keys(&at);
        float factor[2] = {gain, gain};
        Slab slab = slab_at(at.work_tile, 16 * warp, STORE_ROWS);
        store_rows(&a->dq, destination_of_warp(&a->params, work_tile_at(at.work_tile), 16 * warp, 0, &p->dq, slab),
                   JVP ? p->value_size : p->head_size, slab, dq, K_STEPS, factor,
                   TILES->k[at.k.stage] + warp * STAGING_BYTES, 0);
        await_staging_idle();
        release_keys(&at);
    }
}

KERNEL __launch_bounds__(THREADS, 1) KERNEL_NAME(const __grid_constant__ Arguments a) {
    int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) init_query_tiles();
    __syncthreads();
    if (warp < 4) run_producer_warps(&a, warp);
    else consume(&a, warp - 4);
}
