// The backward sweep for dQ, at head sizes too large for the fused schedule. Each consumer warpgroup owns 64 rows.
//
// Its warps and barriers are those of forward.cu, but dO stays beside Q, and dQ leaves through a spare buffer of K.
#include "kernels/fragment/gradients.cuh"
#include "kernels/hopper/load/keys.cuh"

static_assert(sizeof(QueryTiles) <= HOPPER_SHARED_BYTES, "shared memory");
static_assert(CONSUMER_WARPS * STAGING_BYTES <= KEY_TILE_BYTES, "dQ is staged in a buffer of K");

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

INLINE void consume(const Arguments *a, int warp) {
    TAKE_REGISTERS(CONSUMER_REGISTERS);
    const Problem *p = &a->params.problem;
    start_ping_pong(warp);
    for (Cursor at = {warp}; await_work_tile(&at); at.work_tile++) {
        float dq[D / 2], lse[2], delta[2], factor[2] = {a->params.scoring.after_gain, a->params.scoring.after_gain};
        float4 earlier[D / 8];
        load_statistics(&a->params, corner_at(&a->params, &at), lse, delta);
        WALK_IN_SEGMENTS(step(&a->params, &at, dq, lse, delta, add), at.flags & STEP_LAST,
                         fold_sums(earlier, resumes, dq, D / 2));
        note_lost_gradients(&a->params, dq, D / 2);

        await_keys(&at);
        Slab slab = slab_at(at.work_tile, 16 * warp, STORE_ROWS);
        store_rows(&a->dq, destination_of_warp(&a->params, work_tile_at(at.work_tile), 16 * warp, 0, &p->dq, slab),
                   p->head_size, slab, dq, K_STEPS, factor, TILES->k[at.k.stage] + warp * STAGING_BYTES, 0);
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
