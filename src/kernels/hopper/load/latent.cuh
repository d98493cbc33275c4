// A strip of latent rows. These are too long to wait in registers, so 8-bit ones land in their tile as they are, and
// the lane that fetched 16 of them dequantizes them in place. Four lanes take a box's columns, and a warp eight rows at
// once.
#pragma once

#include "kernels/hopper/load/gather.cuh"

enum { LANE_COLUMNS = 16, LATENT_BANDS = STRIP / 8, LATENT_BOX_BYTES = TILE_KEYS * ROW_BYTES };

INLINE int latent_column(int box) { return box * BOX_COLUMNS + lane() % 4 * LANE_COLUMNS; }

INLINE Address of_latent_band(Address mine, int band) { return __shfl_sync(ALL_LANES, mine, 8 * band + lane() / 4); }

// Of the first of this lane's two chunks; the second differs in one bit.
INLINE uint32_t latent_chunk(Strip strip, int band) {
    return strip.address + (8 * band + lane() / 4) * ROW_BYTES + (lane() % 4 * 2 ^ lane() / 4) * 16;
}

INLINE Address address_of_row(const View *view, int head, Place place) {
    return place.batch < 0 || !present(view) ? 0 : (Address)element(view, place.batch, head, place.row, 0);
}

// `bytes` is a constant.
INLINE void load_scale_bits(const Scales *scales, int bytes, Address mine, int columns, uint32_t (*bits)[BOXES]) {
    Address rows[LATENT_BANDS];
    UNROLLED_FOR (int band = 0; band < LATENT_BANDS; band++) rows[band] = of_latent_band(mine, band);
    int first = latent_column(0);
    UNROLLED_FOR (int box = 0; box < BOXES; box++) {
        int column = first + box * BOX_COLUMNS;
        int64_t offset = (int64_t)(column >> scales->column_shift) * (scales->view.stride[COLUMN] * bytes);
        UNROLLED_FOR (int band = 0; band < LATENT_BANDS; band++)
            bits[band][box] = load_element(rows[band] + offset, bytes, rows[band] && column < columns);
    }
}

// The first `whole_boxes`, a constant, are known to hold only bytes.
INLINE void copy_latent_bytes(Strip strip, Address bytes, Address tail, int columns, int whole_boxes) {
    UNROLLED_FOR (int band = 0; band < LATENT_BANDS; band++) {
        Address row = of_latent_band(bytes, band), rest = of_latent_band(tail, band) - 2 * columns;
        uint32_t to = latent_chunk(strip, band);
        int end = row ? strip.columns : 0, first = latent_column(0);
        UNROLLED_FOR (int box = 0; box < BOXES; box++) {
            int column = first + box * BOX_COLUMNS;
            bool has_bytes = box < whole_boxes || column < columns;
            copy_chunk(to + box * LATENT_BOX_BYTES, has_bytes ? row + first + box * BOX_COLUMNS : rest + 2 * column,
                       box < whole_boxes ? row != 0 : column < end, cache_policy(READS_ONCE));
            if (!has_bytes)
                copy_chunk((to ^ 16) + box * LATENT_BOX_BYTES, rest + 2 * column + 16, column + 8 < end,
                           cache_policy(READS_ONCE));
        }
    }
}

// `type` is a constant.
INLINE void dequantize_in_place(int type, Strip strip, int columns, const float (*scales)[BOXES]) {
    uint32_t chunks[LATENT_BANDS];
    uint4 next[LATENT_BANDS];
    int left = columns - latent_column(0);
    UNROLLED_FOR (int band = 0; band < LATENT_BANDS; band++)
        chunks[band] = latent_chunk(strip, band), next[band] = load_shared_chunk(chunks[band]);
    UNROLLED_FOR (int box = 0; box < BOXES; box++) {
        if (box * BOX_COLUMNS >= left) break;
        UNROLLED_FOR (int band = 0; band < LATENT_BANDS; band++) {
            uint32_t to = chunks[band];
            uint4 x = next[band];
            if (box + 1 < BOXES) next[band] = load_shared_chunk(to + (box + 1) * LATENT_BOX_BYTES);
            store_dequantized(type, to + box * LATENT_BOX_BYTES, uint2{x.x, x.y}, scales[band][box]);
            store_dequantized(type, (to ^ 16) + box * LATENT_BOX_BYTES, uint2{x.z, x.w}, scales[band][box]);
        }
    }
}

INLINE void dequantize_latent_strip(const Problem *p, Strip strip, int columns, const uint32_t (*bits)[BOXES]) {
    int type = p->k_scale.view.type;
    float scales[LATENT_BANDS][BOXES];
    UNROLLED_FOR (int n = 0; n < LATENT_BANDS * BOXES; n++) {
        uint32_t x = bits[n / BOXES][n % BOXES];
        scales[n / BOXES][n % BOXES] = type == EXA_FLOAT32 ? __uint_as_float(x) : 1;
    }
    if (type && type != EXA_FLOAT32)
        UNROLLED_FOR (int n = 0; n < LATENT_BANDS * BOXES; n++) {
            uint32_t x = bits[n / BOXES][n % BOXES];
            scales[n / BOXES][n % BOXES] = type == EXA_FLOAT8_E8M0 ? power_of_e8m0(x) : half_of_pair(type, x, false);
        }
    await_copies();
    if (p->k.type == EXA_FLOAT8_E4M3) dequantize_in_place(EXA_FLOAT8_E4M3, strip, columns, scales);
    else if (p->k.type == EXA_INT8) dequantize_in_place(EXA_INT8, strip, columns, scales);
    else dequantize_in_place(EXA_FLOAT8_E5M2, strip, columns, scales);
}

// All that needs no buffer comes before the wait for it. Prefetching the rows into L2 only slows them.
INLINE void move_latent_strip(const Problem *p, KeyStrip keys, Strip strip) {
    int head = keys.step->slab.head;
    Place place = keys.place;
    PipelineState ring = keys.ring;
    const Scales *scales = &p->k_scale;
    Address row = address_of_row(&p->k, head, place);
    if (!is_eight_bit(p->k.type)) {
        barrier_wait(&TILES->k_empty[ring.stage], ring.phase);
        note_holes(ring.stage, keys.first, keys.is_hole);
        copy_strip(strip, Row{row});
        return finish_strip(&TILES->k_full[ring.stage], true);
    }
    int columns = present(&p->k_tail) ? p->k_columns : strip.columns;
    Address tail = address_of_row(&p->k_tail, head, place);
    Address scale = address_of_row(&scales->view, head, Place{place.batch, place.row >> scales->shift});
    uint32_t bits[LATENT_BANDS][BOXES];
    if (scales->view.type == EXA_FLOAT32) load_scale_bits(scales, 4, scale, columns, bits);
    else if (scales->view.type == EXA_FLOAT8_E8M0) load_scale_bits(scales, 1, scale, columns, bits);
    else load_scale_bits(scales, 2, scale, columns, bits);
    barrier_wait(&TILES->k_empty[ring.stage], ring.phase);
    note_holes(ring.stage, keys.first, keys.is_hole);
    if (columns >= (BOXES - 2) * BOX_COLUMNS) copy_latent_bytes(strip, row, tail, columns, BOXES - 2);
    else copy_latent_bytes(strip, row, tail, columns, 0);
    dequantize_latent_strip(p, strip, columns, bits);
    finish_strip(&TILES->k_full[ring.stage], false);
}
