// Who sums what of the tables' gradients. A CTA of four warps takes a tile of rows, and a slice of its keys. It adds up
// a tile's shares of one row, key or distance in a fixed order, and only their total goes to the exact sum.
#pragma once

#include "kernels/fragment/score_tiles.cuh"
#include "kernels/fragment/table_gradients.cuh"

INLINE void add_at_site(const Problem *p, const Lookup *lookup, Corner at, int query, int key, float total) {
    Site site = {at.batch, at.head, query, key, at.sequence->q_start, at.sequence->k_start};
    if (total != 0)
        add_exactly(p->score->sums, sum_of_entry(p->score, lookup, at.batch, at.head, lookup_index(lookup, site, 0)),
                    total);
}

INLINE void add_by_rows(const Problem *p, const Lookup *lookup, Corner at, bool all_alike, const float *shares) {
    float totals[2] = {0, 0};
    UNROLLED_FOR (int i = 0; i < SCORES; i++) totals[line_of(i)] += shares[i];
    UNROLLED_FOR (int distance = 1; distance < 4; distance *= 2)
        UNROLLED_FOR (int r = 0; r < 2; r++) totals[r] += __shfl_xor_sync(ALL_LANES, totals[r], distance);
    float mine = lane() % 4 == 0 ? totals[0] : lane() % 4 == 1 ? totals[1] : 0;
    if (all_alike) mine = warp_sum(mine), mine = lane() ? 0 : mine;
    add_at_site(p, lookup, at, at.row + first_line() + 8 * (lane() % 2), 0, mine);
}

// A thread first adds up its two lines, whose keys of one distance lie eight apart.
INLINE void add_by_keys(const Problem *p, const Lookup *lookup, Corner at, bool of_distances, const float *shares) {
    enum { MARGIN = 8, PLACES = BIAS_TILE + MARGIN };
    __shared__ __align__(8) float room[32][PLACES];
    float totals[DISTANCES] = {0};
    if (of_distances)
        UNROLLED_FOR (int i = 0; i < SCORES; i++) totals[distance_of(i)] += shares[i];
    else
        UNROLLED_FOR (int i = 0; i < SCORES; i++) totals[bit_of(i) + 2] += shares[i];
    UNROLLED_FOR (int n = 0; n < DISTANCES; n += 2)
        *(float2 *)&room[threadIdx.x / 4][4 * n + first_position()] = make_float2(totals[n], totals[n + 1]);
    __syncthreads();
    int key = (int)threadIdx.x - BIAS_TILE; // that the tile's first row has at this thread's distance
    float total = 0;
    UNROLLED_FOR (int line = 0; line < 32; line++) {
        uint32_t place = MARGIN + key + (of_distances ? line / 8 * 16 + line % 8 : 0);
        if (place < PLACES) total += room[line][place];
    }
    __syncthreads();
    add_at_site(p, lookup, at, at.row - threadIdx.x / 32 * 16, at.key + key, total);
}

INLINE void add_shares(const Problem *p, const Lookup *lookup, Corner at, const float *shares, const float *indices) {
    int along = uniform(lookup->along);
    if (along == ALONG_VALUE) add_one_by_one(p, lookup, at, shares, indices);
    else if (along <= ALONG_QUERY) add_by_rows(p, lookup, at, along == ALONG_NOTHING, shares);
    else add_by_keys(p, lookup, at, along == ALONG_DISTANCE, shares);
    __syncwarp();
}

// The tiles of keys that a CTA's rows see. Lanes judge 32 at a time.
typedef struct {
    int next, end;         // keys: of the first tile that is not yet judged
    uint32_t found, edges; // a bit for each tile that is judged, and not yet taken
} KeyWalk;

// Moves `tile` on, and returns its flags, or 0 at the end.
INLINE uint32_t take_keys(const Params *params, KeyWalk *walk, Corner *tile) {
    int apart = BIAS_TILE * params->function.slices;
    ROLLED_FOR (; !walk->found && walk->next < walk->end; walk->next += 32 * apart) {
        tile->key = walk->next + lane() * apart;
        uint32_t flags = judge_tile(&params->problem, *tile);
        walk->found = __ballot_sync(ALL_LANES, flags), walk->edges = __ballot_sync(ALL_LANES, flags & STEP_EDGE);
    }
    if (!walk->found) return 0;
    int n = __ffs(walk->found) - 1;
    walk->found &= walk->found - 1, tile->key = walk->next + (n - 32) * apart;
    return STEP_REAL | (walk->edges >> n & 1 ? STEP_EDGE : 0);
}

// The last rows come first, as they see most under a causal mask.
INLINE void sum_table_gradients(const Params *params, Loads *loads) {
    uint32_t job = gridDim.x - 1 - blockIdx.x, slices = params->function.slices;
    Sequence s;
    Corner tile = corner_of_rows(params, job / slices, &s);
    if (uniform(tile.row < 0 || tile.row >= s.queries)) return;
    Range keys = keys_of_any(&s, rows_of_block(&s, tile.row, BIAS_TILE));
    KeyWalk walk = {uniform((keys.begin / BIAS_TILE + job % slices) * BIAS_TILE), uniform(keys.end)};
    float lse[2], delta[2];
    load_statistics(params, my_fragment(tile), false, lse, delta);
    uint32_t flags = take_keys(params, &walk, &tile);
    if (flags) load_score_tile(params, tile, loads, true, false);
    while (flags) {
        float scores[SCORES], dp[SCORES];
        Corner at = my_fragment(tile);
        Early early;
        bool edge = flags & STEP_EDGE;
        Bits visible = edge ? visible_bits(&params->problem, at, true) : Bits{{~0U, ~0U}};
        UNROLLED_FOR (int r = 0; r < 2; r++)
            if (at.row + first_line() + 8 * r >= s.queries) visible.line[r] = 0;
        start_early(params, at, &early);
        multiply_score_tile(params, tile, loads, scores, dp);
        flags = take_keys(params, &walk, &tile);
        if (flags) load_score_tile(params, tile, loads, true, true);
        make_new_gradients(params, at, &early, edge, visible, scores, dp, lse, delta);
        add_table_gradients(params, at, scores, dp, add_shares);
    }
}
