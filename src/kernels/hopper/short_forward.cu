// The forward pass of short sequences. A warp has all the scores of its 16 rows at once, so its softmax has one step.
// All warps load and multiply. There is no loop, and one CTA-wide barrier awaits the loads.
#include "kernels/fragment/scores.cuh"
#include "kernels/hopper/short_tiles.cuh"

#define Q_TILE nth_tile(0)
#define K_TILE nth_tile(1)
#define V_TILE nth_tile(2)
static_assert(TILES == 3, "shared memory");

KERNEL __launch_bounds__(THREADS, RESIDENTS) KERNEL_NAME(const __grid_constant__ Arguments a) {
    const Params *params = &a.params;
    const Problem *p = &params->problem;
    const WorkTile *tile = take_plane(params, p->heads);
    copy_lines(Q_TILE, tile, query_rows(p, &tile->sequence, tile->batch, tile->head, false));
    UNROLLED_FOR (int second = 0; second < 2; second++)
        copy_lines(second ? V_TILE : K_TILE, tile,
                   key_rows(p, &tile->sequence, tile->batch, (uint32_t)tile->head / params->group, second));
    await_tiles();
    if (uniform(tile->first >= tile->sequence.queries)) return;

    float s[SCORES], o[D / 2], shift[2], unit_log2[2] = {params->scoring.unit_log2, params->scoring.unit_log2};
    uint32_t weights[SCORES / 2];
    Corner at = corner_of(params, tile, tile->head);
    Softmax rows;
    multiply_plane(params, s, Q_TILE, K_TILE);
    make_scores(params, at, true, 0, s);
    start_softmax(&rows, s);
    choose_shifts(&rows, s, &params->scoring, shift);
    exponentiate(s, unit_log2, shift, rows.sum);
    if (has_dropout(params)) drop_weights(p, at, s);
    pack_fragment(weights, s);
    weigh_plane(params, o, weights, V_TILE);
    if (RARELY(deliver_fragment(params, tile, at, 0, 0, &rows, o, D))) rescue_lines(params, at, 0, 1, Range{0, D});
}
