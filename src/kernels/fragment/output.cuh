// What follows the store of a fragment of the output: its rest, and the rescue of what is not finite.
#pragma once

#include "kernels/fragment/softmax.cuh"
#include "kernels/scheduler/claims.cuh"

// `line` counts within the work tile.
INLINE int head_of_line(const Params *params, const WorkTile *work_tile, uint32_t line) {
    return PACKED_GQA ? work_tile->head * params->group + (work_tile->first + line) % params->group : work_tile->head;
}

INLINE int row_of_line(const Params *params, const WorkTile *work_tile, uint32_t line) {
    return PACKED_GQA ? (work_tile->first + line) / params->group : work_tile->first + line;
}

// Of one line's pairs in 32 columns, which are `x[0]`, `x[4]`, ... Lanes trade them until each has eight in a row.
INLINE uint2 trade_rests(const float *x, int count, float factor) {
    uint32_t pairs[4], me = lane();
    UNROLLED_FOR (int j = 0; j < 4; j++) pairs[j] = 4 * j < count ? rests_of_pair(OUT_TYPE, x + 4 * j, factor) : 0;
    uint32_t even = __byte_perm(pairs[0], pairs[2], 0x5410), odd = __byte_perm(pairs[1], pairs[3], 0x5410);
    uint32_t kept = me & 1 ? odd : even, given = __shfl_xor_sync(ALL_LANES, me & 1 ? even : odd, 1);
    uint32_t near = me & 1 ? 0x1054 : 0x5410, far = near + 0x2222;
    uint32_t own = __byte_perm(kept, given, me & 2 ? far : near);
    uint32_t other = __shfl_xor_sync(ALL_LANES, __byte_perm(kept, given, me & 2 ? near : far), 2);
    return me & 2 ? make_uint2(other, own) : make_uint2(own, other);
}

// The fragment starts at the work tile's `line`, and has `width` columns from `column`.
INLINE void store_rest(const Params *params, const WorkTile *work_tile, int line, int column, const float *x, int width,
                       const float *factor) {
    const Problem *p = &params->problem;
    column += lane() % 4 * 8, line = opaque(line);
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        int mine = line + first_line() + 8 * r, row = row_of_line(params, work_tile, mine);
        int columns = row < work_tile->sequence.queries ? p->value_size - column : 0;
        char *to = p->out_rest.data + column +
                   index_of(&p->out_rest, work_tile->batch, head_of_line(params, work_tile, mine),
                            work_tile->sequence.q_start + row, 0);
        float own = __shfl_sync(ALL_LANES, factor[r], lane()); // or the store's products are held in registers for this
        UNROLLED_FOR (int done = 0; done < width; done += 32) {
            uint2 rests = trade_rests(x + done / 2 + 2 * r, (width - done) / 2, own);
            if (done < columns) *(uint2 *)(to + done) = rests;
            if (width > 128) keep_order(); // or they take too many registers
        }
    }
}

// Whether some thread of the warp wants a rescue. `sums` stand for those of its two lines' weights.
INLINE bool needs_rescue(const Params *params, const float *x, int count, const float *sums) {
    return __any_sync(ALL_LANES, may_be_lost(x, count) && may_be_rescued(params, fmaxf(sums[0], sums[1])));
}

INLINE void rescue_lines(const Params *params, const WorkTile *work_tile, Range lines, Range columns) {
    ROLLED_FOR (int line = lines.begin;
                agreed(line < lines.end && row_of_line(params, work_tile, line) < work_tile->sequence.queries); line++)
        rescue_row(params, &work_tile->sequence, work_tile->batch, head_of_line(params, work_tile, line),
                   row_of_line(params, work_tile, line), columns);
}
