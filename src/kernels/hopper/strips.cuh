// One warp moves a strip of rows into a tile, from wherever each lies, and widens 8-bit rows on the way.
#pragma once

#include "kernels/fragment/loose_rows.cuh"
#include "kernels/hopper/query_tiles.cuh"
#include "kernels/ptx/widen.cuh"

enum {
    // Eight lanes take a box's columns, so the warp takes four rows at once: a band.
    BANDS = STRIP / 4,
    BANDS_IN_FLIGHT = BANDS * BOXES <= 18 ? BANDS : 16 / BOXES,
    LOOSE_BANDS = BANDS < 4 ? BANDS : 4, // of one box; each element in flight takes a register
};

// Lane i holds row i of the strip.
typedef struct {
    Address data; // 0 for a row of zeros
    float scale;
} Row;

typedef struct {
    uint32_t address; // of the strip's first row, in the tile's first box
    int tile_rows, columns;
    int loose_columns;
} Strip;

INLINE int my_column(void) { return lane() % 8 * COLUMN_MULTIPLE; }

INLINE Address row_of_band(Row row, int band) { return __shfl_sync(ALL_LANES, row.data, 4 * band + lane() / 8); }
INLINE float scale_of_band(Row row, int band) { return __shfl_sync(ALL_LANES, row.scale, 4 * band + lane() / 8); }

INLINE uint32_t chunk_address(Strip strip, int band) {
    int row = 4 * band + lane() / 8;
    return strip.address + row * ROW_BYTES + (lane() ^ row) % 8 * 16;
}

INLINE void copy_strip(Strip strip, Row row) {
    int column = my_column();
    UNROLLED_FOR (int band = 0; band < BANDS; band++) {
        Address from = row_of_band(row, band);
        uint32_t to = chunk_address(strip, band);
        UNROLLED_FOR (int box = 0; box < BOXES; box++)
            copy_chunk(to + box * strip.tile_rows * ROW_BYTES, from + 2 * column + box * ROW_BYTES,
                       from && column + box * BOX_COLUMNS < strip.columns, cache_policy(PACKS_HEADS));
    }
}

// Each value is multiplied in float32 and rounded once, as if the cache had been widened beforehand.
INLINE void store_widened(int type, uint32_t to, uint2 bytes, float scale) {
    uint32_t pairs[4];
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        pairs[i] = widen_pair(type, i < 2 ? bytes.x : bytes.y, i % 2);
        pairs[i] = pack_pair(TYPE, half_of_pair(EXA_FLOAT16, pairs[i], false) * scale,
                             half_of_pair(EXA_FLOAT16, pairs[i], true) * scale);
    }
    store_chunk(to, pairs);
}

INLINE void store_bands(int type, Strip strip, Row row, int first, const uint2 (*bytes)[BOXES]) {
    UNROLLED_FOR (int i = 0; i < BANDS_IN_FLIGHT; i++) {
        float scale = scale_of_band(row, first + i);
        uint32_t to = chunk_address(strip, first + i);
        UNROLLED_FOR (int box = 0; box < BOXES; box++)
            store_widened(type, to + box * strip.tile_rows * ROW_BYTES, bytes[i][box], scale);
    }
}

INLINE void widen_strip(int type, Strip strip, Row row) {
    int column = my_column();
    ROLLED_FOR (int first = 0; first < BANDS; first += BANDS_IN_FLIGHT) {
        uint2 bytes[BANDS_IN_FLIGHT][BOXES];
        UNROLLED_FOR (int i = 0; i < BANDS_IN_FLIGHT; i++) {
            Address from = row_of_band(row, first + i);
            UNROLLED_FOR (int box = 0; box < BOXES; box++)
                bytes[i][box] =
                    load_eight_bytes(from + column + box * BOX_COLUMNS,
                                     from && column + box * BOX_COLUMNS < strip.columns, cache_policy(PACKS_HEADS));
        }
        if (type == EXA_FLOAT8_E4M3) store_bands(EXA_FLOAT8_E4M3, strip, row, first, bytes);
        else if (type == EXA_INT8) store_bands(EXA_INT8, strip, row, first, bytes);
        else store_bands(EXA_FLOAT8_E5M2, strip, row, first, bytes);
    }
}

INLINE void move_loose_strip(const View *view, int bytes, Strip strip, Row row) {
    ROLLED_FOR (int n = 0; n < BANDS * BOXES; n += LOOSE_BANDS) {
        int first = n % BANDS, box = n / BANDS;
        uint4 x[LOOSE_BANDS];
        UNROLLED_FOR (int i = 0; i < LOOSE_BANDS; i++)
            x[i] = load_loose_chunk(view, bytes, row_of_band(row, first + i), my_column() + box * BOX_COLUMNS,
                                    strip.loose_columns);
        UNROLLED_FOR (int i = 0; i < LOOSE_BANDS; i++) {
            uint32_t to = chunk_address(strip, first + i) + box * strip.tile_rows * ROW_BYTES;
            uint32_t words[4] = {x[i].x, x[i].y, x[i].z, x[i].w};
            if (bytes == 1) store_widened(view->type, to, uint2{x[i].x, x[i].y}, scale_of_band(row, first + i));
            else store_chunk(to, words);
        }
    }
}

// Makes STRIP_ARRIVALS arrivals, whether or not copies are in flight.
INLINE void finish_strip(Barrier *full, bool copied) {
    if (copied) barrier_arrive_after_chunks(full);
    __syncwarp();
    if (lane() == 0) barrier_arrive_times(full, copied ? 1 : STRIP_ARRIVALS);
}

INLINE void move_strip(const View *view, Strip strip, Row row, Barrier *full) {
    bool copied = false;
    if (RARELY(strip.loose_columns)) {
        if (is_eight_bit(view->type)) move_loose_strip(view, 1, strip, row);
        else move_loose_strip(view, 2, strip, row);
    } else if (is_eight_bit(view->type)) {
        widen_strip(view->type, strip, row);
    } else {
        copy_strip(strip, row);
        copied = true;
    }
    finish_strip(full, copied);
}
