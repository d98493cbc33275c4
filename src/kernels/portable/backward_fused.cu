// The backward pass in one sweep, with the same bits on every run. A CTA owns a tile of keys with their dK and dV.
// A step's weights and dS pass through shared memory, so that each product is cut among the warps as suits it best.
//
// Key tiles add to a block of dQ in rising order. The first stores its share and the last rounds the sum into the
// gradient, so no other kernel has to clear or convert the sums.
#include "kernels/fragment/gradients.cuh"
#include "kernels/portable/products.cuh"
#include "kernels/portable/store.cuh"
#include "kernels/portable/walk.cuh"

// A warp's share of each product, in matrices of 16 x 16.
enum {
    SCORE_DOWN = TILE_QUERIES / 16 / (WARPS / WARPS_ACROSS),
    FRAGMENTS = SCORE_DOWN < 2 ? SCORE_DOWN : 2, // that it takes at a time
    KEY_DOWN = 2,                                // of dK and dV
    KEY_WARPS = TILE_KEYS / 16 / KEY_DOWN,
    KEY_ACROSS = D / 16 / (WARPS / KEY_WARPS),
    DQ_DOWN = 2,
    DQ_WARPS = TILE_QUERIES / 16 / DQ_DOWN,
    DQ_ACROSS = D / 16 / (WARPS / DQ_WARPS),
    KEY_SUMS = 8 * KEY_DOWN * KEY_ACROSS,
    DQ_SUMS = 8 * DQ_DOWN * DQ_ACROSS,
};

enum {
    KEY_BYTES = TILE_KEYS * D * ELEMENT_BYTES,
    QUERY_BYTES = TILE_QUERIES * D * ELEMENT_BYTES,
    SCORE_BYTES = TILE_QUERIES * TILE_KEYS * ELEMENT_BYTES,
    ROWS_OFFSET = 2 * KEY_BYTES + 2 * SCORE_BYTES,
};
static_assert(ROWS_OFFSET + 2 * Q_STAGES * QUERY_BYTES == SHARED_BYTES && !STREAMS, "shared memory");

#define K_TILE (Tile{0, TILE_KEYS})
#define V_TILE (Tile{KEY_BYTES, TILE_KEYS})
#define P_TILE (Tile{2 * KEY_BYTES, TILE_QUERIES})
#define DS_TILE (Tile{2 * KEY_BYTES + SCORE_BYTES, TILE_QUERIES})

// Their waits overlap, and each has a scheduler of its own.
enum { PASSING_THREAD = 0, WAITING_THREAD = 32 };

// Q, or dO if `second`.
INLINE Tile rows_tile(uint32_t stage, bool second) {
    return Tile{ROWS_OFFSET + (2 * stage + second) * QUERY_BYTES, TILE_QUERIES};
}

// Past the last step it brings zeros: without a branch, its arithmetic can run under the products.
INLINE void load_rows(const Problem *p, uint32_t stage, Step step, bool second) {
    Rows rows = from_row(query_rows(p, &own.work_tile.sequence, own.work_tile.batch, step.head, second), step.first);
    rows.count = step.flags ? rows.count : 0;
    copy_rows(rows_tile(stage, second), BAND_BOXES, rows);
}

INLINE int first_score_key(void) { return my_warp() % WARPS_ACROSS * WIDTH; }

INLINE void multiply_rows(float *s, Tile rows, int row, Tile keys) {
    clear(s, FRAGMENTS * SCORES);
    multiply(s, left_factor(rows, false, row / 16), FRAGMENTS, right_factor(keys, false, first_score_key() / 16),
             WIDTH / 16, D);
}

// A lane has one word in each chunk of its two lines: a pair of keys, or in float32 one key.
INLINE void share_fragment(Tile tile, int row, int fragment, const float *x) {
    uint32_t pairs[SCORES / 2];
    uint32_t first = chunk_offset(tile, row + my_lane() / 4, first_score_key() / CHUNK_ELEMENTS) + my_lane() % 4 * 4;
    if (!FLOAT32) pack_fragment(pairs, x);
    UNROLLED_FOR (int i = 0; i < 2 * WIDTH / CHUNK_ELEMENTS; i++)
        *(uint32_t *)(shared_memory + (first ^ i / 2 * 16) + (16 * fragment + i % 2 * 8) * ROW_BYTES) =
            FLOAT32 ? __float_as_uint(x[value_of_register(i)]) : pairs[i];
}

// Of the fragments from the warp's `done`-th on. The first round also starts the loads: of the next step if there is
// a stage for it, and else of this step's Q, which has the time of dP to arrive.
INLINE void share_gradients(const Params *params, Step step, Step next, uint32_t stage, int done) {
    const Problem *p = &params->problem;
    int row = 16 * (my_warp() / WARPS_ACROSS * SCORE_DOWN + done);
    const float *statistics =
        params->row_blocks.statistics + (int64_t)step.row_block * 2 * TILE_QUERIES + row + my_lane() / 4;
    float s[FRAGMENTS * SCORES], dp[FRAGMENTS * SCORES], lse[2 * FRAGMENTS], delta[2 * FRAGMENTS];
    bool edge = step.flags & STEP_EDGE;
    Early early[FRAGMENTS];
    if (!done && Q_STAGES == 1) load_rows(p, 0, step, false);
    UNROLLED_FOR (int i = 0; i < 2 * FRAGMENTS; i++)
        lse[i] = statistics[8 * i], delta[i] = statistics[TILE_QUERIES + 8 * i];
    UNROLLED_FOR (int f = 0; f < FRAGMENTS; f++)
        start_early(params, corner_at(params, step, row + 16 * f, first_score_key()), &early[f]);
    if (Q_STAGES == 1) multiply_rows(dp, rows_tile(0, true), row, V_TILE);
    if (!done && Q_STAGES == 1) await_tiles();
    multiply_rows(s, rows_tile(stage, false), row, K_TILE);
    if (!done && Q_STAGES == 2) load_rows(p, stage ^ 1, next, false), load_rows(p, stage ^ 1, next, true);
    if (Q_STAGES == 2) multiply_rows(dp, rows_tile(stage, true), row, V_TILE);
    UNROLLED_FOR (int f = 0; f < FRAGMENTS; f++)
        start_gradients(params, corner_at(params, step, row + 16 * f, first_score_key()), &early[f], s + f * SCORES,
                        lse + 2 * f);
    UNROLLED_FOR (int f = 0; f < FRAGMENTS; f++) {
        Corner at = corner_at(params, step, row + 16 * f, first_score_key());
        finish_gradients(params, at, &early[f], edge, visible_bits(p, at, edge), s + f * SCORES, dp + f * SCORES,
                         lse + 2 * f, delta + 2 * f);
        share_fragment(P_TILE, row, f, s + f * SCORES), share_fragment(DS_TILE, row, f, dp + f * SCORES);
    }
}

INLINE void add_key_gradient(float *sums, Tile scores, Tile rows) {
    multiply(sums, left_factor(scores, true, my_warp() % KEY_WARPS * KEY_DOWN), KEY_DOWN,
             right_factor(rows, true, my_warp() / KEY_WARPS * KEY_ACROSS), KEY_ACROSS, TILE_QUERIES);
}

INLINE uint32_t own_key_tile(void) { return (uint32_t)own.work_tile.first / TILE_KEYS; }

// The semaphore has been passed to this tile. The sums lie in the order of the registers.
INLINE void add_query_gradient(const Params *params, Step step) {
    const Problem *p = &params->problem;
    int down = my_warp() % DQ_WARPS * DQ_DOWN, across = my_warp() / DQ_WARPS * DQ_ACROSS;
    int block = sums_of_block(params, TILING, &own.work_tile, QueryBlock{step.head, step.first, step.row_block});
    float dq[DQ_SUMS], *sums = params->row_blocks.dq_sums +
                               (int64_t)copy_of(params, block, own_key_tile()) * TILE_QUERIES * D + threadIdx.x;
    bool opens = step.flags & STEP_OPENS_DQ, closes = step.flags & STEP_CLOSES_DQ;
    clear(dq, DQ_SUMS);
    if (closes && !opens)
        UNROLLED_FOR (int i = 0; i < DQ_SUMS; i++) dq[i] = __ldcg(sums + i * THREADS);
    multiply(dq, left_factor(DS_TILE, false, down), DQ_DOWN, right_factor(K_TILE, true, across), DQ_ACROSS, TILE_KEYS);
    if (closes) note_lost_gradients(params, dq, DQ_SUMS);
    if (closes)
        store_fragments(
            query_gradient(p, &params->dq_copies,
                           params->row_blocks.copies > 1 ? copy_of(params, step.row_block, own_key_tile()) : -1,
                           &own.work_tile.sequence, own.work_tile.batch, HeadRow{step.head, step.first}, 16 * down,
                           16 * across),
            dq, DQ_DOWN, 16 * DQ_ACROSS, params->scoring.after_gain);
    else if (opens)
        UNROLLED_FOR (int i = 0; i < DQ_SUMS; i++) sums[i * THREADS] = dq[i];
    else
        UNROLLED_FOR (int i = 0; i < DQ_SUMS; i++) add_float(sums + i * THREADS, dq[i]);
}

// After a barrier that follows the CTA's additions.
INLINE void release_semaphore(uint32_t *semaphore) {
    if (semaphore && threadIdx.x == PASSING_THREAD) store_release(semaphore, own_key_tile() + 1);
}

INLINE void sum_gradients(const Params *params, float *dk, float *dv) {
    const Problem *p = &params->problem;
    const WorkTile *work_tile = &own.work_tile;
    int taken = 0;
    Step step = next_step(params, &taken);
    if (!step.flags) return;
    UNROLLED_FOR (int second = 0; second < 2; second++)
        copy_rows(
            second ? V_TILE : K_TILE, BAND_BOXES,
            from_row(key_rows(p, &work_tile->sequence, work_tile->batch, work_tile->head, second), work_tile->first));
    load_rows(p, 0, step, true);
    if (Q_STAGES == 2) load_rows(p, 0, step, false);
    uint32_t *held_semaphore = NULL;
    float4 earlier[2][KEY_SUMS / 4];
    ROLLED_FOR (uint32_t steps = 0; step.flags;) {
        uint32_t stage = steps % Q_STAGES;
        Step next = next_step(params, &taken);
        uint32_t *semaphore =
                     params->row_blocks.semaphores + 2 * (int64_t)copy_of(params, step.row_block, own_key_tile()),
                 awaited = step.flags >> STEP_FLAG_BITS;
        await_tiles();
        release_semaphore(held_semaphore);
        // An early look usually spares the CTA the wait for memory below.
        uint32_t seen = awaited;
        if (threadIdx.x == WAITING_THREAD && awaited) seen = load_acquire(semaphore);
        __syncwarp();
        UNROLLED_FOR (int done = 0; done < SCORE_DOWN; done += FRAGMENTS)
            share_gradients(params, step, next, stage, done);
        if (Q_STAGES == 1) { // dV comes first, so that the next dO can start
            __syncthreads();
            add_key_gradient(dv, P_TILE, rows_tile(0, true));
        }
        if (seen != awaited) await_count(semaphore, awaited);
        __syncthreads();
        if (Q_STAGES == 1) load_rows(p, 0, next, true);
        add_query_gradient(params, step);
        if (Q_STAGES == 2) add_key_gradient(dv, P_TILE, rows_tile(stage, true));
        add_key_gradient(dk, DS_TILE, rows_tile(stage, false));
        held_semaphore = step.flags & STEP_CLOSES_DQ ? NULL : semaphore, step = next;
        UNROLLED_FOR (int second = 0; second < 2; second++)
            fold_after_step(earlier[second], steps + 1, !step.flags, second ? dv : dk, KEY_SUMS);
        steps++;
    }
    await_tiles();
    release_semaphore(held_semaphore);
    __syncwarp();
}

KERNEL __launch_bounds__(THREADS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Params params) {
    const Problem *p = &params.problem;
    const WorkTile *work_tile = &own.work_tile;
    // CTAs may start in any order, and one that has not started must not hold a work tile that others wait for.
    if (!take_tile(&params, uniform(threadIdx.x == 0 ? atomicAdd(params.schedule.counters, 1) : 0))) return;
    float dk[KEY_SUMS], dv[KEY_SUMS];
    clear(dk, KEY_SUMS), clear(dv, KEY_SUMS);
    sum_gradients(&params, dk, dv);
    note_lost_gradients(&params, dk, KEY_SUMS), note_lost_gradients(&params, dv, KEY_SUMS);
    int line = my_warp() % KEY_WARPS * KEY_DOWN * 16, column = my_warp() / KEY_WARPS * KEY_ACROSS * 16;
    UNROLLED_FOR (int second = 0; second < 2; second++)
        store_fragments(key_gradient(&params, work_tile, line, column, second), second ? dv : dk, KEY_DOWN,
                        16 * KEY_ACROSS, second ? p->dropout_gain : params.scoring.after_gain);
}
