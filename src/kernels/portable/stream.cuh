// Scores of the backward pass at any head size. Two stages take turns, and each holds two bands of columns: one of each
// factor, or the two halves of a slice.
#pragma once

#include "kernels/portable/products.cuh"

enum { STAGE_BYTES = WIDTH * SLICE_BYTES };
static_assert(STREAMS && WIDTH == 16 * WARPS && 2 * STAGE_BYTES == SHARED_BYTES, "a fragment for each warp");

typedef struct {
    Rows lines, positions;
} Bands;

INLINE Bands bands_of_slice(Rows rows, int column) {
    return Bands{from_column(rows, column), from_column(rows, column + BAND)};
}

// `stage` is the offset of the one that is free.
INLINE void load_bands(uint32_t stage, Bands bands) {
    copy_rows(Tile{stage, WIDTH}, BAND_BOXES, bands.lines);
    copy_rows(from_box(Tile{stage, WIDTH}, BAND_BOXES), BAND_BOXES, bands.positions);
}

// Returns the stage that was being filled, and turns to the other.
INLINE Tile await_bands(uint32_t *stage) {
    await_tiles();
    *stage ^= STAGE_BYTES;
    return Tile{*stage ^ STAGE_BYTES, WIDTH};
}

// The first bands of the factors are on their way on entry, and those of `after` on return.
INLINE void stream_scores(float *s, uint32_t *stage, Bands factors, Bands after) {
    clear(s, SCORES);
    ROLLED_FOR (int columns = factors.lines.columns; columns > 0; columns -= BAND) {
        Tile full = await_bands(stage);
        factors = Bands{from_column(factors.lines, BAND), from_column(factors.positions, BAND)};
        load_bands(*stage, columns > BAND ? factors : after);
        add_scores(s, 1, full, from_box(full, BAND_BOXES), columns);
    }
}
