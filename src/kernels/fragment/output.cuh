// A fragment of the output on its way out: where it goes, its rest, and the rescue of what is not finite.
#pragma once

#include "kernels/fragment/softmax.cuh"

// Of one of the fragment's 16 lines.
INLINE HeadRow place_of_line(Corner at, int line) {
    return DECODES ? locate_line(at.group, 1, at.head, at.row + line) : HeadRow{at.head, at.row + line};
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

// The fragment has `width` columns from `column`.
INLINE void store_rest(const Params *params, Corner at, int column, const float *x, int width, const float *factor) {
    const Problem *p = &params->problem;
    column += lane() % 4 * 8;
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        HeadRow mine = place_of_line(at, first_line() + 8 * r);
        int columns = mine.row < at.sequence->queries ? p->value_size - column : 0;
        char *to =
            p->out_rest.data + column + index_of(&p->out_rest, at.batch, mine.head, at.sequence->q_start + mine.row, 0);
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

// Of every `stride`-th line of a fragment, from the `first`.
INLINE void rescue_lines(const Params *params, Corner at, int first, int stride, Range columns) {
    ROLLED_FOR (int line = first; agreed(line < 16 && place_of_line(at, line).row < at.sequence->queries);
                line += stride)
        rescue_row(params, at.sequence, at.batch, place_of_line(at, line).head, place_of_line(at, line).row, columns,
                   INDEXED, TAKES_BLOCKS, FORMED || SCORED);
}

// Where one line of a work tile goes: to the output, or as it is to the tile's partial.
typedef struct {
    Destination to;
    float factor;
} Delivery;

// Also writes the line's LSE or statistics, if it exists and the thread is its `first`.
INLINE Delivery deliver_line(const Params *params, const WorkTile *work_tile, int line, HeadRow at, bool first,
                             float reference, float sum) {
    const Problem *p = &params->problem;
    int token = work_tile->sequence.q_start + at.row;
    Delivery delivery = {
        destination_of(&params->partials, work_tile->partial, line, 0, &p->out, work_tile->batch, at.head, token), 1};
    if (at.row >= work_tile->sequence.queries) return delivery;
    if (work_tile->partial >= 0) {
        if (first) keep_statistics(&params->partials, work_tile->partial, line, reference, sum);
    } else {
        float lse;
        delivery.factor = finish_row(params, at.head, reference, sum, &lse);
        if (first) store_lse(p, work_tile->batch, at.head, token, lse);
        if (GENERAL && first) store_maximum(params, work_tile->batch, at.head, token, reference, lse);
    }
    return delivery;
}
