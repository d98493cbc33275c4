// The backward pass in one sweep. A CTA stays on its SM, keeps a tile of K and V, and
// streams Q and dO past it.
//
// - Warp 0, the producer, claims work tiles, publishes each step (step_full), and loads it (see key_tiles.cuh).
// - Consumer warpgroups own 64 keys each, with their dK and dV. They trade dS through shared memory (ds_full,
//   ds_empty), and each computes half of a step's dQ (dq_full). Their main loop runs `step`.
// - Writer warps add that to its sums in global memory when a semaphore says so, and free the buffer (dq_empty). Where
//   they rotate, each waits for the one before (dq_sent).
//
// Key tiles add to a block of dQ in rising order. The first stores its share and the last rounds the sum into the
// gradient, so no other kernel has to clear or convert the sums. In a nondeterministic call, those between them
// wait only for the first.
#include "kernels/fragment/gradients.cuh"
#include "kernels/hopper/key_tiles.cuh"

enum {
    QUERY_BOXES = TILE_QUERIES / 64,
    KEY_BOX_BYTES = TILE_KEYS * ROW_BYTES,
    HALF_FLOATS = 64 * 64, // a warpgroup's dQ: half of the columns, or at one box of columns half of the rows
    HALF_BYTES = HALF_FLOATS * sizeof(float),
};
// A job is one such half of one step. With a spare writer, jobs go to the writers in rotation, so a buffer passes from
// thread to thread. A round ends when each writer has had each buffer. Jobs count modulo two rounds, which gives a
// barrier and its phase.
enum { ROTATES = WRITERS > WARPGROUPS, ROUND = WARPGROUPS * WRITERS };
static_assert(FUSED && WARPGROUPS == 2 && QUERY_BOXES * BOXES == 2, "each warpgroup computes 64 x 64 of dQ");
static_assert(WRITERS == 2 || WRITERS == 3, "each buffer needs a writer, and the producer has only three siblings");
static_assert((int)VALUES == D, "dK and dV have the same size");

typedef struct {
    KeyTiles tiles;
    char ds[2][QUERY_BOXES][KEY_BOX_BYTES];
    char dq[CONSUMER_WARPS][HALF_BYTES / 4]; // in the order of the registers
    Barrier ds_full[2], ds_empty[2], dq_full[WARPGROUPS], dq_empty[WARPGROUPS], dq_sent[ROUND];
} Shared;
static_assert(sizeof(Shared) <= HOPPER_SHARED_BYTES, "shared memory");

#define OWN ((Shared *)shared_memory)

INLINE int dq_box(int warp) { return BOXES == 2 ? warp / 4 : 0; }
INLINE Slab dq_slab(const Step *step, int warp) { return warp_slab(step->slab, 16 * warp % TILE_QUERIES); }

INLINE uint32_t key_tile_of(uint32_t flags) { return (flags >> STEP_FLAG_BITS) - 1; }
INLINE bool closes_in_float32(const Params *params) {
    return params->problem.dq.type == EXA_FLOAT32 || params->row_blocks.copies > 1;
}

// Of a last box that is not full, each warp's first pieces are all that needs summing.
enum { WARP_DQ_BYTES = HALF_BYTES / 4, LAST_DQ_BYTES = WARP_DQ_BYTES * (K_STEPS - 4 * (BOXES - 1)) / 4 };

INLINE void send_dq(float *sums, uint32_t buffer, int group, bool opens) {
    bool whole = LAST_DQ_BYTES == WARP_DQ_BYTES || group == 0;
    int bytes = whole ? HALF_BYTES : LAST_DQ_BYTES;
    ROLLED_FOR (int done = 0; done < (whole ? 1 : HALF_BYTES); done += WARP_DQ_BYTES) {
        if (opens) store_bytes(&sums[done / sizeof(float)], buffer + done, bytes);
        else add_floats(&sums[done / sizeof(float)], buffer + done, bytes);
    }
}

INLINE void await_buffer(uint32_t job) {
    uint32_t before = (job + 2 * ROUND - WARPGROUPS) % (2 * ROUND);
    if (ROTATES) barrier_wait(&OWN->dq_sent[before % ROUND], before / ROUND);
}

INLINE void finish_with_buffer(uint32_t job) {
    AWAIT_STORES_READ(0);
    if (ROTATES) barrier_arrive(&OWN->dq_sent[job % ROUND]);
}

// Moves a job's dQ between shared and global memory.
INLINE void write_half(const Arguments *a, const Step *step, uint32_t flags, uint32_t n, int job) {
    int group = ROTATES ? job % WARPGROUPS : job;
    uint32_t buffer = shared_address(OWN->dq[4 * group]);
    const Params *params = &a->params;
    uint32_t tile = key_tile_of(flags);
    float *sums = params->row_blocks.dq_sums + (2 * (int64_t)copy_of(params, step->sums, tile) + group) * HALF_FLOATS;
    uint32_t *semaphore = params->row_blocks.semaphores + 2 * (int64_t)copy_of(params, step->row_block, tile) + group;
    bool opens = flags & STEP_OPENS_DQ, closes = flags & STEP_CLOSES_DQ;
    // In any order, the tiles before this one raise the semaphore to the same value.
    uint32_t rise = tile + 1 - step->semaphore;
    await_buffer(job);
    if (opens || !closes) barrier_arrive(&OWN->dq_empty[group]);
    if (!opens) {
        if (closes || !params->problem.nondeterministic) await_count(semaphore, step->semaphore);
        else await_start(semaphore);
        fence_global();
        if (closes) {
            barrier_expect(&OWN->dq_empty[group], HALF_BYTES);
            load_bytes(buffer, sums, HALF_BYTES, &OWN->dq_empty[group]);
        }
    }
    barrier_wait(&OWN->dq_full[group], n & 1);
    if (ROTATES) fence_shared(); // on the consumers' behalf, also for the next writer's load
    if (closes) {
        if (!closes_in_float32(params))
            ROLLED_FOR (int warp = 4 * group; warp < 4 * group + 4; warp++)
                store_tile_box(&a->dq, dq_slab(step, warp), dq_box(warp), shared_address(OWN->dq[warp]));
        commit_stores();
        return finish_with_buffer(job);
    }
    send_dq(sums, buffer, group, opens);
    commit_stores();
    if (ROTATES) finish_with_buffer(job);
    await_stores_written();
    // Without the release, the next key tile could add before these sums have landed.
    add_release(semaphore, rise);
}

// One thread of each writing warp. `place` is where a step lies in the two rounds.
INLINE void write_dq(const Arguments *a, int writer) {
    for (uint32_t n = 0, place = 0, job = writer;; n++, place = (place + 1) % (2 * ROUND / WARPGROUPS)) {
        const Step *step = await_step(&TILES->queues, n);
        uint32_t flags = step->flags;
        if (flags & STEP_END) return;
        if (ROTATES && job / WARPGROUPS != place) continue;
        write_half(a, step, flags, n, job);
        if (ROTATES) job = (job + WRITERS) % (2 * ROUND);
    }
}

typedef struct {
    Cursor at;
    float dk[D / 2], dv[D / 2];
    // The flags of the previous step, or 0. Its dQ is computed in this one, so that neither warpgroup waits for the
    // other's dS.
    uint32_t owed;
} Consumer;

INLINE uint32_t owed_keys(const Consumer *c) { return (c->at.work_tile + (c->owed & STEP_LAST ? 1 : 0)) % 2; }
INLINE void await_owed_ds(const Consumer *c) {
    barrier_wait(&OWN->ds_full[(c->at.step - 1) % 2], (c->at.step - 1) / 2 & 1);
}

INLINE void issue_dq(const Consumer *c, float *dq) {
    // The very first step owes nothing, but a product under a condition would serialize the others. It reads the keys.
    const char *owed = c->owed ? OWN->ds[(c->at.step - 1) % 2][QUERY_BOXES == 2 ? c->at.warp / 4 : 0] : TILES->k[0];
    uint64_t ds = descriptor(shared_address(owed), 16);
    uint64_t k = descriptor(shared_address(TILES->k[owed_keys(c)]) + dq_box(c->at.warp) * KEY_BOX_BYTES, 16);
    mma_fence();
    UNROLLED_FOR (int i = 0; i < TILE_KEYS / 16; i++)
        mma_shared_tn(dq, ds + i * WARP_BOX_BYTES / 16, k + i * WARP_BOX_BYTES / 16, i > 0);
    mma_commit();
}

INLINE void close_dq(const Consumer *c, const Params *params, float *dq, const float4 *earlier) {
    const Problem *p = &params->problem;
    float factor[2] = {params->scoring.after_gain, params->scoring.after_gain};
    if (!(c->owed & STEP_OPENS_DQ))
        UNROLLED_FOR (int i = 0; i < 8; i++) {
            float4 x = earlier[32 * i];
            dq[4 * i] += x.x, dq[4 * i + 1] += x.y, dq[4 * i + 2] += x.z, dq[4 * i + 3] += x.w;
        }
    if (LAST_DQ_BYTES == WARP_DQ_BYTES || c->at.warp < 4) note_lost_gradients(params, dq, 32);
    else note_lost_gradients(params, dq, 32 * LAST_DQ_BYTES / WARP_DQ_BYTES);
    __syncwarp();
    if (!closes_in_float32(params)) return stage_box(shared_address(OWN->dq[c->at.warp]), dq, 4, factor);
    const Step *step = step_at(c->at.step - 1);
    Slab slab = dq_slab(step, c->at.warp);
    int copy = params->row_blocks.copies > 1 ? copy_of(params, step->row_block, key_tile_of(c->owed)) : -1;
    store_float32_box(destination_of(&params->dq_copies, copy, 16 * c->at.warp % TILE_QUERIES, 0, &p->dq, slab.batch,
                                     slab.head, slab.token),
                      slab.rows, p->head_size, dq_box(c->at.warp), dq, 4, factor);
}

INLINE void hand_over_dq(const Consumer *c, const Params *params, float *dq) {
    pin(dq, 32);
    if (!c->owed) return;
    release(&OWN->ds_empty[(c->at.step - 1) % 2]);
    if (c->owed & STEP_LAST) release(&TILES->k_empty[owed_keys(c)]);
    barrier_wait(&OWN->dq_empty[c->at.warp / 4], (c->at.step - 1) & 1);
    float4 *mine = (float4 *)OWN->dq[c->at.warp] + lane();
    if (c->owed & STEP_CLOSES_DQ) close_dq(c, params, dq, mine);
    else
        UNROLLED_FOR (int i = 0; i < 8; i++)
            if (512 * i < LAST_DQ_BYTES || c->at.warp < 4)
                mine[32 * i] = make_float4(dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]);
    if (!ROTATES) fence_shared();
    __syncwarp();
    release(&OWN->dq_full[c->at.warp / 4]);
}

INLINE void step(Consumer *c, const Params *params, bool add) {
    Cursor *at = &c->at;
    float s[SCORES], dp[SCORES], dq[32];
    uint32_t weights[SCORES / 2], ds[SCORES / 2];
    const char *q = TILES->rows[at->rows.stage][0], *d_out = TILES->rows[at->rows.stage][1];
    const float *lse = TILES->statistics[at->rows.stage][0], *delta = TILES->statistics[at->rows.stage][1];
    float2 held[2][WIDTH / 2];
    Early early;

    // 1. S' = K Q' and dP' = V dO'.
    await_rows(at);
    uint32_t early_flags = step_at(at->step)->flags;
    lse = hold_statistics(lse, held[0]);
    if (FORMED) start_early(params, corner_at(at), &early); // its loads then arrive while the products are issued
    take_turn(at->warp);
    mma_fence();
    issue_scores(s, K_STEPS, TILES->k[at->work_tile % 2], at->warp / 4 * 64, NULL, 0, q);
    issue_scores(dp, K_STEPS, TILES->v, at->warp / 4 * 64, NULL, 0, d_out);
    pass_turn(at->warp);
    if (READS_EARLY) at->flags = uniform(early_flags);
    else read_flags(at);
    Bits visible = visible_bits(&params->problem, corner_at(at), at->flags & STEP_EDGE);
    if (!FORMED) start_early(params, corner_at(at), &early);

    // 2. The weights P, under the second product, and then dS = P * (dP - delta).
    MMA_WAIT(1);
    pin(s, SCORES);
    start_gradients(params, corner_at(at), &early, s, lse);
    delta = hold_statistics(delta, held[1]);
    barrier_wait(&OWN->ds_empty[at->step % 2], ~(at->step / 2) & 1);
    MMA_WAIT(0);
    pin(s, SCORES), pin(dp, SCORES);
    if (at->flags & STEP_LAST) release(&TILES->v_empty);
    finish_gradients(params, corner_at(at), &early, at->flags & STEP_EDGE, visible, s, dp, lse, delta);
    if (READS_EARLY) await_owed_ds(c); // passes at once in the very first step
    pack_fragment(ds, dp), pack_fragment(weights, s);
    UNROLLED_FOR (int i = 0; i < WIDTH / 16; i++)
        store_matrix(matrix_address(shared_address(OWN->ds[at->step % 2][i / 4]) + at->warp * WARP_BOX_BYTES, i % 4),
                     ds + 4 * i);

    // 3. The previous step's dQ = dS K, and this one's dV += P' dO and dK += dS' Q.
    if (!READS_EARLY && c->owed) await_owed_ds(c);
    take_turn(at->warp);
    issue_dq(c, dq);
    issue_weighted_sum(c->dv, D, weights, d_out, add);
    issue_weighted_sum(c->dk, D, ds, q, add);
    mma_commit();
    pass_turn(at->warp);
    fence_shared();
    __syncwarp();
    release(&OWN->ds_full[at->step % 2]);

    // 4. dQ goes to its writer, under the other two.
    MMA_WAIT(1);
    hand_over_dq(c, params, dq);
    MMA_WAIT(0);
    pin(c->dk, D / 2), pin(c->dv, D / 2);
    release_rows(at);
    c->owed = at->flags, at->step++;
}

INLINE void consume(const Arguments *a, int warp) {
    TAKE_REGISTERS(CONSUMER_REGISTERS);
    Consumer state, *c = &state;
    c->at = Cursor{warp}, c->owed = 0;
    start_ping_pong(warp);
    for (; await_work_tile(&c->at); c->at.work_tile++) {
        float4 dk[D / 8], dv[D / 8];
        WALK_IN_SEGMENTS(step(c, &a->params, add), c->owed & STEP_LAST,
                         (fold_sums(dk, resumes, c->dk, D / 2), fold_sums(dv, resumes, c->dv, D / 2)));

        await_rows(&c->at);
        store_gradient(a, &c->at, false, c->dv, 0);
        store_gradient(a, &c->at, true, c->dk, BOXES);
        await_staging_idle();
        release_rows(&c->at);
    }
    if (!c->owed) return;
    float dq[32];
    await_owed_ds(c);
    issue_dq(c, dq);
    MMA_WAIT(0);
    hand_over_dq(c, &a->params, dq);
}

KERNEL __launch_bounds__(THREADS, 1) KERNEL_NAME(const __grid_constant__ Arguments a) {
    int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) {
        init_barriers(OWN->ds_full, 2, CONSUMER_WARPS), init_barriers(OWN->ds_empty, 2, CONSUMER_WARPS);
        init_barriers(OWN->dq_full, WARPGROUPS, 4), init_barriers(OWN->dq_empty, WARPGROUPS, 1);
        if (ROTATES) init_barriers(OWN->dq_sent, ROUND, 1);
        init_key_tiles();
    }
    __syncthreads();
    if (warp < 4) {
        GIVE_UP_REGISTERS(PRODUCER_REGISTERS);
        if (warp == 0) produce(&a);
        else if (warp >= 4 - WRITERS && lane() == 0) write_dq(&a, warp - (4 - WRITERS));
    } else {
        consume(&a, warp - 4);
    }
}
