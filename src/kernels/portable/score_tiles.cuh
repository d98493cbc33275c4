// A tile of scores at any head size.
#pragma once

#include "kernels/fragment/score_tiles.cuh"
#include "kernels/portable/stream.cuh"

struct Loads {
    uint32_t stage;
};

// Of the scores, or of dP if `second`.
INLINE Bands factors_of(const Params *params, Corner at, bool second) {
    const Problem *p = &params->problem;
    return Bands{from_row(query_rows(p, at.sequence, at.batch, at.head, second), at.row),
                 from_row(key_rows(p, at.sequence, at.batch, at.head / params->group, second), at.key)};
}

INLINE void load_score_tile(const Params *params, Corner tile, Loads *loads, bool, bool) {
    load_bands(loads->stage, factors_of(params, tile, false));
}

INLINE void multiply_score_tile(const Params *params, Corner tile, Loads *loads, float *s, float *dp) {
    stream_scores(s, &loads->stage, factors_of(params, tile, false), dp ? factors_of(params, tile, true) : Bands{});
    if (dp) stream_scores(dp, &loads->stage, factors_of(params, tile, true), Bands{});
    await_tiles();
}
