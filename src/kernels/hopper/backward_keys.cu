// The backward sweep for dK and dV, at head sizes where one of them fills a warpgroup's registers. Both warpgroups work
// on the same 64 keys: the first recomputes the weights and owns dV, the second computes dP and owns dK.
//
// Warp 0, the producer, keeps K and V and streams Q and dO past them (see key_tiles.cuh). In each step, a warp of the
// first warpgroup hands what it made of the weights to its twin in the second (see twins.cuh).
// Loads arrive on k_full, v_full and rows_full. The main loop runs `step`, or for the gradients' tangents
// `move_values` and `move_keys`.
#include "kernels/fragment/tangents.cuh"
#include "kernels/hopper/key_tiles.cuh"
#include "kernels/hopper/twins.cuh"

static_assert(!FUSED && WARPGROUPS == 2 && TILE_KEYS == 64, "the warpgroups share their keys");
static_assert(GENERAL || !MAY_DROP, "both warpgroups need the survivors, which only a general variant draws early");
static_assert(Q_STAGES == 2, "a step's rows arrive only when the slopes of two steps before have been read");

typedef struct {
    KeyTiles tiles;
    Mailbox slopes; // what dP - delta is multiplied by
} Shared;
static_assert(sizeof(Shared) <= HOPPER_SHARED_BYTES, "shared memory");

#define OWN ((Shared *)shared_memory)

INLINE void send_slopes(const Params *params, const Cursor *at, Early *early, Bits visible, float *s) {
    const float *lse = TILES->statistics[at->rows.stage][0];
    float slopes[SCORES];
    UNROLLED_FOR (int i = 0; i < SCORES; i++) slopes[i] = 1;
    start_gradients(params, corner_at(at), early, s, lse);
    weigh_gradients(params, corner_at(at), early, at->flags & STEP_EDGE, visible, s, slopes, lse);
    send(&OWN->slopes, at->warp, at->step, slopes);
}

INLINE void receive_slopes(const Params *params, const Cursor *at, const Early *early, float *dp) {
    float slopes[SCORES];
    subtract_delta(params, early, dp, TILES->statistics[at->rows.stage][1]);
    receive(&OWN->slopes, at->warp, at->step, slopes);
    UNROLLED_FOR (int i = 0; i < SCORES; i++) dp[i] *= slopes[i];
}

INLINE void step(const Params *params, Cursor *at, bool owns_dk, const uint32_t *matrices, float *sums, bool add) {
    float x[SCORES];
    uint32_t packed[SCORES / 2];
    Early early;
    // 1. S' = K Q', or dP' = V dO'.
    await_rows(at);
    mma_fence();
    issue_scores(x, k_steps_of(!owns_dk) << HALVES, owns_dk ? TILES->v : TILES->k[0], 0, matrices, HELD_K_STEPS,
                 TILES->rows[at->rows.stage][owns_dk]);
    read_flags(at);
    Bits visible = visible_bits(&params->problem, corner_at(at), !owns_dk && at->flags & STEP_EDGE);
    start_early(params, corner_at(at), &early);
    MMA_WAIT(0);
    pin(x, SCORES);
    if (at->flags & STEP_LAST) release(&TILES->k_empty[0]), release(&TILES->v_empty);

    // 2. The weights P, or from them dS.
    if (owns_dk) receive_slopes(params, at, &early, x);
    else send_slopes(params, at, &early, visible, x);
    pack_fragment(packed, x);

    // 3. dV += P' dO, or dK += dS' Q.
    mma_fence();
    issue_weighted_sum(sums, 16 * k_steps_of(owns_dk), packed,
                       TILES->rows[at->rows.stage][!owns_dk] + half_of(at->work_tile) * QUERY_TILE_BYTES / 2, add);
    mma_commit();
    MMA_WAIT(0);
    pin(sums, 8 * k_steps_of(owns_dk));
    release_rows(at);
    at->step++;
}

// See fragment/tangents.cuh. The first warpgroup makes P and P', and hands them over in pairs.
INLINE void move_values(const Params *params, Cursor *at, float *dv, bool add) {
    const float *statistics = TILES->statistics[at->rows.stage][0];
    const char *q = TILES->rows[at->rows.stage][0];
    float s[SCORES], t[SCORES];
    uint32_t moved[SCORES / 2];
    await_rows(at);
    mma_fence();
    issue_scores(s, K_STEPS, TILES->k[0] + PRIMAL_OFFSET, 0, NULL, 0, q);
    issue_scores(t, 2 * K_STEPS, TILES->k[0], 0, NULL, 0, q);
    read_flags(at);
    MMA_WAIT(1);
    pin(s, SCORES);
    make_visible_weights(params, corner_at(at), at->flags & STEP_EDGE, s, statistics);
    await_rows(at); // passes at once, but keeps ptxas from hoisting the next wait above the exponentials
    MMA_WAIT(0);
    pin(t, SCORES);
    if (at->flags & STEP_LAST) release(&TILES->k_empty[0]), release(&TILES->v_empty);
    finish_score_tangents(params, corner_at(at), t, statistics + 2 * TILE_QUERIES);
    UNROLLED_FOR (int i = 0; i < SCORES; i++) t[i] *= s[i], s[i] = float_of(pack_pair(TYPE, s[i], t[i]));
    pack_fragment(moved, t);
    mma_fence();
    issue_weighted_sum(dv, D, moved, TILES->rows[at->rows.stage][D_OUT_TILE], add);
    mma_commit();
    send(&OWN->slopes, at->warp, at->step, s);
    MMA_WAIT(0);
    pin(dv, D / 2);
    release_rows(at);
    at->step++;
}

// The second makes dP and dP', and from all four dS and dS'.
INLINE void move_keys(const Params *params, Cursor *at, float *dk, bool add) {
    const float *statistics = TILES->statistics[at->rows.stage][0];
    const char *q = TILES->rows[at->rows.stage][0], *d_out = TILES->rows[at->rows.stage][D_OUT_TILE];
    float base[SCORES], moved[SCORES], pairs[SCORES];
    await_rows(at);
    mma_fence();
    issue_scores(base, K_STEPS, TILES->v + PRIMAL_OFFSET, 0, NULL, 0, d_out);
    issue_scores(moved, K_STEPS, TILES->v, 0, NULL, 0, d_out);
    read_flags(at);
    MMA_WAIT(0);
    pin(base, SCORES), pin(moved, SCORES);
    if (at->flags & STEP_LAST) release(&TILES->k_empty[0]), release(&TILES->v_empty);
    subtract_delta(params, NULL, base, statistics + TILE_QUERIES);
    subtract_delta(params, NULL, moved, statistics + 3 * TILE_QUERIES);
    receive(&OWN->slopes, at->warp, at->step, pairs);
    UNROLLED_FOR (int i = 0; i < SCORES; i++) {
        float weight = half_of_pair(TYPE, bits_of(pairs[i]), false);
        moved[i] = fmaf(base[i], half_of_pair(TYPE, bits_of(pairs[i]), true), moved[i] * weight), base[i] *= weight;
    }
    add_tangent_sums(dk, moved, q, base, q + QUERY_TILE_BYTES, add);
    release_rows(at);
    at->step++;
}

// The first columns of K, or of V.
INLINE void hold_matrices(const Problem *p, const Cursor *at, bool owns_dk, uint32_t *matrices) {
    int line = 16 * at->warp % TILE_KEYS;
    if (HELD_BOXES)
        load_held_boxes(matrices, owns_dk ? &p->v : &p->k, warp_slab(tile_slab(work_tile_at(at)), line),
                        owns_dk ? p->value_size : p->head_size);
    else
        UNROLLED_FOR (int k = 0; k < HELD_K_STEPS; k++)
            load_tile_matrix(matrices + 4 * k, owns_dk ? TILES->v : TILES->k[0], TILE_KEYS, line, k);
}

INLINE void consume(const Arguments *a, int warp, bool owns_dk) {
    for (Cursor at = {warp}; await_work_tile(&at); at.work_tile++) {
        float sums[D / 2 >> HALVES];
        float4 earlier[D / 8 >> HALVES];
        uint32_t matrices[4 * HELD_K_STEPS + 1];
        hold_matrices(&a->params.problem, &at, owns_dk, matrices);
        WALK_IN_SEGMENTS(!TANGENT ? step(&a->params, &at, owns_dk, matrices, sums, add)
                                  : (owns_dk ? move_keys : move_values)(&a->params, &at, sums, add),
                         at.flags & STEP_LAST, fold_sums(earlier, resumes, sums, 8 * k_steps_of(owns_dk)));

        await_rows(&at);
        store_gradient(a, &at, owns_dk, sums, 0);
        await_staging_idle();
        release_rows(&at);
    }
}

KERNEL __launch_bounds__(THREADS, 1) KERNEL_NAME(const __grid_constant__ Arguments a) {
    int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) init_mailbox(&OWN->slopes), init_key_tiles();
    __syncthreads();
    if (warp < 4) {
        GIVE_UP_REGISTERS(PRODUCER_REGISTERS);
        if (warp == 0) produce(&a);
    } else {
        TAKE_REGISTERS(CONSUMER_REGISTERS);
        // Different products need a copy of the code for each warpgroup.
        if (!VALUE_SIZE && !TANGENT) consume(&a, warp - 4, warp >= 8);
        else if (warp >= 8) consume(&a, warp - 4, true);
        else consume(&a, warp - 4, false);
    }
}
