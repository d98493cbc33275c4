// Latent attention (MLA), where the values are the first 512 of a key's 576 columns. A tile holds 64 heads.
//
// Warp 0, the producer, walks the CTA's run of keys and publishes each step (step_full). Four gathering warps bring Q
// and the keys (q_full, k_full). The output fills the registers of two consumer warpgroups, half of its columns in
// each. Only the first computes scores, and each of its warps hands the weights to its twin in the second (two named
// barriers for each pair). A buffer is free when both have summed it (k_empty), and the other one loads meanwhile.
#include "kernels/hopper/decoding.cuh"
#include "kernels/hopper/load/latent.cuh"

enum { PAIRS = 4, HANDED = 1, TAKEN = HANDED + PAIRS }; // the last two name the first pair's barriers

typedef struct {
    uint4 weights[PAIRS][SCORES / 8][32];
    float4 rows[TILE_QUERIES]; // what the output shrinks by; and in a segment's last step, the reference and the sum
} Handover;
static_assert(sizeof(Handover) == HANDOVER_BYTES, "shared memory");
#define HANDOVER ((Handover *)TILES->v)

// Turns the k-th 16 scores into weights, for both warpgroups.
INLINE void make_k_step(Consumer *c, const Params *params, const float *shift, Bits survivors, int k) {
    UNROLLED_FOR (int i = 8 * k; i < 8 * k + 8; i++) {
        c->s[i] = fast_exp2(fmaf(c->s[i], params->scoring.unit_log2, -shift[line_of(i)]));
        c->rows.sum[line_of(i)] += c->s[i];
        if (has_dropout(params) && !is_set(survivors, i)) c->s[i] = 0;
    }
    uint32_t *p = c->p + 4 * k;
    UNROLLED_FOR (int i = 0; i < 4; i++) p[i] = pack_pair(TYPE, c->s[8 * k + 2 * i], c->s[8 * k + 2 * i + 1]);
    HANDOVER->weights[c->at.warp][k][lane()] = make_uint4(p[0], p[1], p[2], p[3]);
}

INLINE void hand_over(const Consumer *c) {
    float sums[2] = {};
    if (c->at.flags & STEP_LAST) sums[0] = sum_of_row(&c->rows, 0), sums[1] = sum_of_row(&c->rows, 1);
    UNROLLED_FOR (int r = 0; r < 2; r++)
        if (first_position() == 0)
            HANDOVER->rows[16 * c->at.warp + first_line() + 8 * r] =
                make_float4(c->shrink[r], c->rows.reference[r], sums[r], 0);
    __syncwarp();
    named_arrive(HANDED + c->at.warp, 64);
}

INLINE void score_and_sum(Consumer *c, const Params *params, bool add) {
    // 1. S = Q K'.
    UNROLLED_FOR (int i = 0; i < SCORES; i++) c->s[i] = 0; // or they count as in use all through the loop
    issue_qk(c);
    prepare_scores(c, params);
    Bits survivors = has_dropout(params) ? survivor_bits(&params->problem, corner_at(params, &c->at)) : Bits{};
    named_sync(TAKEN + c->at.warp, 64);
    MMA_WAIT(0);
    pin(c->s, SCORES);

    // 2. The rows' maxima. Only here do the tensor cores stand idle.
    float shift[2];
    release_operands(c, false);
    cap_products(params, c->s);
    complete_scores(c, params);
    c->rescales =
        follow_maximum(&c->rows, c->s, params->scoring.unit_log2, !(GENERAL && params->scoring.textbook), c->shrink);
    choose_shifts(&c->rows, c->s, &params->scoring, shift);
    rescale_output(c);

    // 3. This warpgroup's half of P V, under the exponentials that it does not need yet.
    UNROLLED_FOR (int k = 0; k < WIDTH / 16; k++) {
        make_k_step(c, params, shift, survivors, k);
        if (k == WIDTH / 16 - 1) hand_over(c);
        mma_fence();
        issue_weighted_k_steps(c->o, VALUES, c->p, values_at(&c->at), add, Range{k, k + 1});
    }
    mma_commit();
    await_output(c, true);
}

// The other half of P V, which also covers the first warpgroup's wait for its next keys.
INLINE void take_and_sum(Consumer *c, bool add) {
    int pair = c->at.warp - PAIRS;
    release_operands(c, false);
    named_sync(HANDED + pair, 64);
    UNROLLED_FOR (int i = 0; i < SCORES / 2; i += 4) {
        uint4 x = HANDOVER->weights[pair][i / 4][lane()];
        c->p[i] = x.x, c->p[i + 1] = x.y, c->p[i + 2] = x.z, c->p[i + 3] = x.w;
    }
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        float4 row = HANDOVER->rows[16 * pair + first_line() + 8 * r];
        c->shrink[r] = row.x, c->rows.reference[r] = row.y, c->rows.sum[r] = row.z / 4; // four lanes share a line
    }
    c->rescales = __any_sync(ALL_LANES, c->shrink[0] != 1 || c->shrink[1] != 1);
    named_arrive(TAKEN + pair, 64);
    rescale_output(c);
    issue_pv(c, add);
    await_output(c, true);
}

INLINE void consume(const Params *params, int warp) {
    Consumer state = {}, *c = &state;
    Folds folds;
    if (warp >= PAIRS) named_arrive(TAKEN + warp - PAIRS, 64);
    for (c->at.warp = warp; begin_tile(c, params); end_segment(c, params, &folds)) {
        c->rows = Softmax{{-INFINITY, -INFINITY}};
        ROLLED_FOR (bool add = false;; add = true) {
            if (warp < PAIRS) score_and_sum(c, params, add);
            else take_and_sum(c, add);
            c->at.step++;
            if (c->at.flags & STEP_LAST) break;
            await_keys(&c->at);
            read_flags(&c->at);
        }
    }
}

KERNEL __launch_bounds__(THREADS, 1) KERNEL_NAME(const __grid_constant__ Arguments a) {
    run_decoding_warps(&a, move_latent_strip, consume);
}
