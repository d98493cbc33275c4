// Writing a warp's sums to a tensor, straight from the registers.
#pragma once

#include "kernels/fragment/output.cuh"
#include "kernels/portable/tiles.cuh"

// This thread's line r of a fragment of `width` columns, of which only the first `columns` are wanted. The whole warp
// calls it, and agrees on whether the row is `wide`: float32.
INLINE void store_line(char *row, bool wide, int columns, const float *x, int width, int r, float factor) {
    int first = my_lane() % 4 * 2;
    if (FLOAT32 || wide) {
        UNROLLED_FOR (int i = 2 * r; i < width / 2; i += 4)
            if (position_of(i) < columns)
                *(float2 *)((float *)row + first + position_of(i)) = make_float2(x[i] * factor, x[i + 1] * factor);
        return;
    }
    // Neighbouring lanes trade pairs, so that each store fills whole sectors.
    bool odd = my_lane() % 2;
    first += odd ? 6 : 0;
    UNROLLED_FOR (int i = 2 * r; i < width / 2; i += 8) {
        uint32_t near = pack_pair(TYPE, x[i] * factor, x[i + 1] * factor);
        uint32_t far = pack_pair(TYPE, x[i + 4] * factor, x[i + 5] * factor);
        uint32_t traded = __shfl_xor_sync(ALL_LANES, odd ? near : far, 1);
        if (position_of(i) < columns - first)
            *(uint2 *)((uint16_t *)row + first + position_of(i)) = make_uint2(odd ? traded : near, odd ? far : traded);
    }
}

// Stores `width` columns of the output from the `line` of a tile, and the rows' LSE or statistics. Returns whether it
// needs a rescue.
INLINE bool deliver_fragment(const Params *params, const WorkTile *tile, Corner corner, int line, int column,
                             const Softmax *rows, const float *o, int width) {
    const Problem *p = &params->problem;
    float factors[2];
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        HeadRow at = place_of_line(corner, first_line() + 8 * r);
        Delivery done = deliver_line(params, tile, line + first_line() + 8 * r, at, first_position() == 0,
                                     rows->reference[r], sum_of_row(rows, r));
        store_line(done.to.first + column * (done.to.is_float32 ? 4 : 2), uniform(done.to.is_float32),
                   at.row < tile->sequence.queries ? p->value_size - column : 0, o, width, r, done.factor);
        factors[r] = done.factor;
    }
    if (uniform(tile->partial) >= 0) return false;
    if (!FLOAT32 && present(&p->out_rest)) store_rest(params, corner, column, o, width, factors);
    return needs_rescue(params, o, width / 2, factors);
}

// From the fragments' corner to the end of the sequence, and of its rows.
typedef struct {
    Destination to;
    int rows;
    Range columns;
} Region;

INLINE void store_fragments(Region region, const float *x, int fragments, int width, float factor) {
    bool wide = uniform(region.to.is_float32);
    int bytes = wide ? 4 : 2, line = my_lane() / 4;
    char *row = region.to.first + (line * region.to.stride + region.columns.begin) * bytes;
    UNROLLED_FOR (int i = 0; i < 2 * fragments; i++) {
        int columns = line + 8 * i < region.rows ? region.columns.end - region.columns.begin : 0;
        store_line(row + 8 * i * bytes * region.to.stride, wide, columns, x + i / 2 * width / 2, width, i % 2, factor);
    }
}

// Of dQ, from a `line` of the block of rows at `first`.
INLINE Region query_gradient(const Problem *p, const Partials *partials, int partial, const Sequence *s, int batch,
                             HeadRow first, int line, int column) {
    return Region{destination_of(partials, partial, line, 0, &p->dq, batch, first.head, s->q_start + first.row + line),
                  s->queries - first.row - line,
                  {column, JVP ? p->value_size : p->head_size}};
}

// Of dK, or of dV if `second`, from a `line` of the tile.
INLINE Region key_gradient(const Params *params, const WorkTile *tile, int line, int column, bool second) {
    const Problem *p = &params->problem;
    int key = tile->first + line;
    return Region{destination_of(&params->partials, tile->partial, line, second ? p->head_size : 0,
                                 second ? &p->dv : &p->dk, tile->batch, tile->head, tile->sequence.k_start + key),
                  tile->sequence.keys - key,
                  {column, second ? p->value_size : p->head_size}};
}
