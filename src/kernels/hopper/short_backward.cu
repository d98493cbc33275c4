// The backward pass of short sequences. A plane is a key head, and meets the heads of its group in turn. A warp's dQ is
// final at once. Its weights and dS then pass through shared memory to the warps that own the keys.
// All warps load and multiply. The main loop is over the heads, with CTA-wide barriers after the loads, dS and dK.
#include "kernels/fragment/gradients.cuh"
#include "kernels/hopper/short_tiles.cuh"

#define Q_TILE nth_tile(0)
#define D_OUT_TILE nth_tile(1)
#define K_TILE nth_tile(2)
#define V_TILE nth_tile(3)
#define P_TILE nth_tile(4)
#define DS_TILE (Tile{4 * TILE_BYTES + SHORT_ROWS * ROW_BYTES, SHORT_ROWS})
static_assert(TILES * BOXES == 4 * BOXES + 2, "shared memory");

INLINE void share_fragment(Tile tile, const uint32_t *pairs) {
    UNROLLED_FOR (int k = 0; k < WIDTH / 16; k++)
        store_matrix(chunk_address(tile, 16 * my_warp() + my_lane() % 16, 2 * k + my_lane() / 16), pairs + 4 * k);
}

INLINE void differentiate_rows(const Params *params, const WorkTile *tile, int head) {
    const Problem *p = &params->problem;
    float s[SCORES], dp[SCORES], lse[2], delta[2], dq[D / 2];
    uint32_t pairs[SCORES / 2];
    Corner at = corner_of(params, tile, head);
    Early early;
    load_statistics(params, at, false, lse, delta);
    start_early(params, at, &early);
    await_tiles();
    multiply_plane(params, s, Q_TILE, K_TILE), multiply_plane(params, dp, D_OUT_TILE, V_TILE);
    start_gradients(params, at, &early, s, lse);
    finish_gradients(params, at, &early, true, visible_bits(p, at, true), s, dp, lse, delta);
    pack_fragment(pairs, s), share_fragment(P_TILE, pairs);
    pack_fragment(pairs, dp), share_fragment(DS_TILE, pairs);
    weigh_plane(params, dq, pairs, K_TILE);
    note_lost_gradients(params, dq, D / 2);
    store_fragments(query_gradient(p, &params->partials, -1, at.sequence, at.batch, HeadRow{head, 0}, at.row, 0), dq, 1,
                    D, params->scoring.after_gain);
}

INLINE void add_key_gradient(const Params *params, const WorkTile *tile, float *sums, Tile scores, Tile rows) {
    Factor left = left_factor(of_plane(params, scores), true, tile->first / 16);
    Factor right = right_factor(of_plane(params, rows), true, 0);
    ROLLED_FOR (int done = 0; done < params->short_rows; done += 16) {
        multiply(sums, left, 1, right, D / 16, 16);
        left.address += 16 * ROW_BYTES, right.address += 16 * ROW_BYTES;
    }
}

KERNEL __launch_bounds__(THREADS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Arguments a) {
    const Params *params = &a.params;
    const Problem *p = &params->problem;
    const WorkTile *tile = take_plane(params, p->kv_heads);
    float dk[D / 2], dv[D / 2];
    clear(dk, D / 2), clear(dv, D / 2);
    UNROLLED_FOR (int second = 0; second < 2; second++)
        copy_lines(second ? V_TILE : K_TILE, tile, key_rows(p, &tile->sequence, tile->batch, tile->head, second));
    ROLLED_FOR (int n = 0; n < params->group; n++) {
        int head = tile->head * params->group + n;
        UNROLLED_FOR (int second = 0; second < 2; second++)
            copy_lines(second ? D_OUT_TILE : Q_TILE, tile, query_rows(p, &tile->sequence, tile->batch, head, second));
        differentiate_rows(params, tile, head);
        __syncthreads();
        add_key_gradient(params, tile, dv, P_TILE, D_OUT_TILE), add_key_gradient(params, tile, dk, DS_TILE, Q_TILE);
        __syncthreads();
    }
    note_lost_gradients(params, dk, D / 2), note_lost_gradients(params, dv, D / 2);
    UNROLLED_FOR (int second = 0; second < 2; second++)
        store_fragments(key_gradient(params, tile, 0, 0, second), second ? dv : dk, 1, D,
                        second ? p->dropout_gain : params->scoring.after_gain);
}
