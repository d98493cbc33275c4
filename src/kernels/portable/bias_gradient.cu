// The bias's gradient, at any head size.
#include "kernels/fragment/bias_tiles.cuh"
#include "kernels/portable/stream.cuh"

static_assert(sizeof(BiasSums) <= SHARED_BYTES, "shared memory");

struct Loads {
    uint32_t stage;
};

// Of the scores, or of dP if `second`.
INLINE Bands factors_of(const Work *work, Corner at, bool second) {
    const Problem *p = &work->problem;
    return Bands{from_row(query_rows(p, at.sequence, at.batch, at.head, second), at.row),
                 from_row(key_rows(p, at.sequence, at.batch, at.head / work->group, second), at.key)};
}

INLINE void add_tile(const Work *work, Corner at, Loads *loads, float *sums) {
    float s[SCORES], dp[SCORES], lse[2], delta[2];
    load_bands(loads->stage, factors_of(work, at, false));
    stream_scores(s, &loads->stage, factors_of(work, at, false), factors_of(work, at, true));
    stream_scores(dp, &loads->stage, factors_of(work, at, true), Bands{});
    await_tiles();
    at.row += 16 * my_warp();
    Early early;
    load_statistics(work, at, lse, delta);
    start_early(work, at, &early);
    add_bias_gradients(work, at, &early, visible_bits(&work->problem, at, true), s, dp, lse, delta, sums);
}

KERNEL __launch_bounds__(THREADS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Work work) {
    Loads loads = {0};
    for (int64_t tile = blockIdx.x; tile < bias_tiles(&work.problem); tile += gridDim.x) {
        own_tile(&work, tile, &loads, *(BiasSums *)shared_memory);
        __syncthreads();
    }
}
