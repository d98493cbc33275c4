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

INLINE void hand_weights(const Consumer *c, int pair) {
    float sums[2] = {};
    if (c->at.flags & STEP_LAST) sums[0] = sum_of_row(&c->rows, 0), sums[1] = sum_of_row(&c->rows, 1);
    named_sync(TAKEN + pair, 64);
    UNROLLED_FOR (int i = 0; i < SCORES / 2; i += 4)
        HANDOVER->weights[pair][i / 4][lane()] = make_uint4(c->p[i], c->p[i + 1], c->p[i + 2], c->p[i + 3]);
    UNROLLED_FOR (int r = 0; r < 2; r++)
        if (first_position() == 0)
            HANDOVER->rows[16 * pair + first_line() + 8 * r] =
                make_float4(c->rescales ? c->shrink[r] : 1, c->rows.reference[r], sums[r], 0);
    __syncwarp();
    named_arrive(HANDED + pair, 64);
}

INLINE void take_weights(Consumer *c, int pair) {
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
    c->at.step++;
}

INLINE void consume(const Params *params, int warp) {
    Consumer state = {}, *c = &state;
    Folds folds;
    if (warp >= PAIRS) named_arrive(TAKEN + warp - PAIRS, 64);
    for (c->at.warp = warp; begin_tile(c, params); end_segment(c, params, &folds)) {
        c->rows = Softmax{{-INFINITY, -INFINITY}};
        ROLLED_FOR (bool add = false;; add = true) {
            // 1. The weights: made by the first warpgroup, and taken by the second.
            if (warp < PAIRS) {
                UNROLLED_FOR (int i = 0; i < SCORES; i++) c->s[i] = 0; // or they count as in use through P V
                issue_qk(c);
                prepare_scores(c, params);
                MMA_WAIT(0);
                later_softmax(c, params, false);
                hand_weights(c, warp);
            } else {
                take_weights(c, warp - PAIRS);
            }
            // 2. Each one's half of P V. The buffer is freed before the next is awaited, so that both can be loading.
            issue_pv(c, add);
            await_output(c, true);
            if (c->at.flags & STEP_LAST) break;
            await_keys(&c->at);
            read_flags(&c->at);
        }
    }
}

KERNEL __launch_bounds__(THREADS, 1) KERNEL_NAME(const __grid_constant__ Arguments a) {
    run_decoding_warps(&a, move_latent_strip, consume);
}
