// Short sequences, which memory bounds. They need neither a pipeline nor wgmma's 64 rows, but many CTAs on an SM.
//
// A tile's SHORT_ROWS lines hold one, two or four planes of params->short_rows each. Neighbouring planes are
// neighbouring heads, so together they read whole rows of memory. A warp loads its own 16 lines of every tile.
#pragma once

#include "kernels/portable/products.cuh"
#include "kernels/portable/store.cuh"

static_assert(GENERAL && WIDTH == SHORT_ROWS && TILE_QUERIES == SHORT_ROWS && WARPS == 4, "a fragment for each warp");

enum { TILE_BYTES = SHORT_ROWS * BOXES * ROW_BYTES };

INLINE Tile nth_tile(int n) { return Tile{(uint32_t)n * TILE_BYTES, SHORT_ROWS}; }

// A tile from the first line of this warp's plane.
INLINE Tile of_plane(const Params *params, Tile tile) {
    return Tile{tile.offset + (16 * my_warp() & -params->short_rows) * ROW_BYTES, tile.height};
}

// This warp's share of its plane. The sequence is empty if there is none, or if it is left to another kernel.
INLINE const WorkTile *take_plane(const Params *params, uint32_t heads) {
    __shared__ WorkTile tiles[WARPS];
    const Problem *p = &params->problem;
    uint32_t rows = params->short_rows, plane = (blockIdx.x * WARPS + my_warp()) / (rows / 16);
    await_previous_kernel();
    WorkTile tile = {{}, (int)(plane / heads), (int)(plane % heads), (int)(16 * my_warp() % rows), -1};
    if (tile.batch < p->batch) tile.sequence = sequence_at(p, tile.batch);
    if (tile.batch >= p->batch || tile.sequence.queries > rows) tile.sequence = Sequence{}, tile.batch = 0;
    if (my_lane() == 0) tiles[my_warp()] = tile;
    __syncwarp();
    return &tiles[my_warp()];
}

INLINE Corner corner_of(const Params *params, const WorkTile *tile, int head) {
    return Corner{&tile->sequence, tile->batch, head, tile->first, 0, origin_of(params, tile->batch, head)};
}

INLINE void copy_lines(Tile tile, const WorkTile *work_tile, Rows rows) {
    enum { ACROSS = D / CHUNK_ELEMENTS, DOWN = 32 / ACROSS };
    int line = my_lane() / ACROSS, chunk = my_lane() % ACROSS;
    rows = from_column(from_row(rows, work_tile->first + line), chunk * CHUNK_ELEMENTS);
    UNROLLED_FOR (int down = 0; down < 16; down += DOWN)
        copy_bytes(chunk_address(tile, 16 * my_warp() + line + down, chunk), rows.first + down * rows.stride, 16,
                   down < rows.count && rows.columns > 0);
}

// This warp's lines times all of its plane's positions.
INLINE void multiply_plane(const Params *params, float *s, Tile lines, Tile positions) {
    Factor left = left_factor(lines, false, my_warp());
    clear(s, SCORES);
    UNROLLED_FOR (int j = 0; j < WIDTH / 16; j++)
        if (j == 0 || 16 * j < params->short_rows)
            multiply(s + 8 * j, left, 1, right_factor(of_plane(params, positions), false, j), 1, D);
}

// The rows of this warp's plane, weighted by its fragment.
INLINE void weigh_plane(const Params *params, float *sums, const uint32_t *weights, Tile rows) {
    clear(sums, D / 2);
    add_weighted_matrices(sums, 1, weights, right_factor(of_plane(params, rows), true, 0), Range{0, D / 16},
                          params->short_rows);
}
