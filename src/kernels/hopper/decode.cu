// Sequences with few queries, or under key_indices single tokens. A tile holds the heads of a group.
//
// Warp 0, the producer, walks the CTA's run of keys and publishes each step (step_full). Eight gathering warps bring Q
// and K, or V (q_full, k_full, v_full). One consumer warpgroup frees the buffers again (q_empty, k_empty, v_empty).
#include "kernels/hopper/decoding.cuh"

INLINE void consume(const Params *params, int warp) {
    Consumer state = {}, *c = &state;
    Folds folds;
    for (c->at.warp = warp; begin_tile(c, params); end_segment(c, params, &folds)) {
        c->rows = Softmax{{-INFINITY, -INFINITY}};
        int done = 0;
        ROLLED_FOR (;; done++) {
            // 1. This step's scores, and the P V of the one before.
            issue_qk(c);
            issue_pv(c, done > 1); // the first is dropped: a product under a condition would serialize the others
            // 2. The softmax, under that P V.
            prepare_scores(c, params);
            MMA_WAIT(1);
            later_softmax(c, params, done > 0);
            if (c->at.flags & STEP_LAST) break;
            await_keys(&c->at);
            read_flags(&c->at);
        }
        issue_pv(c, done > 0);
        await_output(c, true);
    }
}

KERNEL __launch_bounds__(THREADS, 1) KERNEL_NAME(const __grid_constant__ Arguments a) {
    run_decoding_warps(&a, move_key_strip, consume);
}
