// Copying rows that each lie somewhere else, and may have a narrower type. A warp takes a strip of the tile, four rows
// at a time. A narrow chunk lands at the start of its place, and the thread that fetched it dequantizes it there.
#pragma once

#include "kernels/portable/tiles.cuh"
#include "kernels/ptx/basics.cuh"
#include "kernels/ptx/copies.cuh"

INLINE int strip_of(Tile tile) { return tile.height / WARPS; }
INLINE int my_row_in(Tile tile) { return my_warp() * strip_of(tile) + my_lane(); }

INLINE void copy_strip(Tile tile, int boxes, Address row, int bytes, int columns) {
    int chunk = my_lane() % 8;
    UNROLLED_FOR (int down = 0; down < strip_of(tile); down += 4) {
        int within = down + my_lane() / 8;
        Address from = __shfl_sync(ALL_LANES, row, within);
        uint32_t to = chunk_address(tile, my_warp() * strip_of(tile) + within, chunk);
        UNROLLED_FOR (int box = 0; box < boxes; box++)
            copy_bytes(to + box * tile.height * ROW_BYTES, from + (8 * box + chunk) * bytes, bytes,
                       from && (8 * box + chunk) * CHUNK_ELEMENTS < columns);
    }
}

INLINE void copy_unaligned_strip(Tile tile, int boxes, const View *view, Address row, int columns) {
    ROLLED_FOR (int n = 0; n < strip_of(tile) / 4 * boxes; n++) {
        int within = n / boxes * 4 + my_lane() / 8, chunk = n % boxes * 8 + my_lane() % 8;
        Address from = __shfl_sync(ALL_LANES, row, within);
        uint4 *to = (uint4 *)(shared_memory + chunk_offset(tile, my_warp() * strip_of(tile) + within, chunk));
        if (is_eight_bit(view->type)) *to = load_unaligned_chunk(view, 1, from, chunk * CHUNK_ELEMENTS, columns);
        else if (!FLOAT32 || view->type != TYPE)
            *to = load_unaligned_chunk(view, 2, from, chunk * CHUNK_ELEMENTS, columns);
        else *to = load_unaligned_chunk(view, 4, from, chunk * CHUNK_ELEMENTS, columns);
    }
}

// Each lane gives the place of my_row_in(tile). The rows arrive dequantized, an element at a time.
INLINE void read_blockwise_strip(Tile tile, int boxes, const Problem *p, bool of_values, int head, Place mine,
                                 Range columns) {
    ROLLED_FOR (int within = 0; within < strip_of(tile); within++) {
        Place place = {__shfl_sync(ALL_LANES, mine.batch, within), __shfl_sync(ALL_LANES, mine.row, within)};
        ROLLED_FOR (int n = my_lane(); n < boxes * BOX_ELEMENTS; n += 32) {
            bool real = place.batch >= 0 && columns.begin + n < columns.end;
            float x = real ? key_number(p, of_values, head, place, columns.begin + n) : 0;
            char *chunk = shared_memory + chunk_offset(tile, my_warp() * strip_of(tile) + within, n / CHUNK_ELEMENTS);
            if (FLOAT32) ((float *)chunk)[n % CHUNK_ELEMENTS] = x;
            else ((uint16_t *)chunk)[n % CHUNK_ELEMENTS] = pack_pair(TYPE, x, 0);
        }
    }
}

// Each lane gives the place of my_row_in(tile), and gets its scale for dequantize_rows().
INLINE float gather_rows(Tile tile, int boxes, const View *view, const Scales *scales, int head, Place place,
                         Range columns, int unaligned_columns) {
    bool real = place.batch >= 0;
    Address row = real ? (Address)element(view, place.batch, head, place.row, columns.begin) : 0;
    int count = columns.end - columns.begin;
    if (RARELY(unaligned_columns)) copy_unaligned_strip(tile, boxes, view, row, unaligned_columns - columns.begin);
    else if (view->type == TYPE) copy_strip(tile, boxes, row, 16, count);
    else if (FLOAT32 && is_eight_bit(view->type)) copy_strip(tile, boxes, row, 4, count);
    else copy_strip(tile, boxes, row, 8, count);
    return real ? scale_at(scales, place.batch, head, place.row) : 0;
}

// Each value is multiplied in float32 and rounded once, as if the tensor had been dequantized beforehand.
INLINE uint4 dequantize_chunk(int type, uint2 narrow, float scale) {
    float x[8];
    UNROLLED_FOR (int i = 0; i < CHUNK_ELEMENTS; i++)
        x[i] = is_eight_bit(type)
                   ? half_of_pair(EXA_FLOAT16, halves_of_bytes(type, i < 4 ? narrow.x : narrow.y, i / 2 % 2), i % 2) *
                         scale
                   : half_of_pair(type, i < 2 ? narrow.x : narrow.y, i % 2);
    uint32_t words[4];
    UNROLLED_FOR (int i = 0; i < 4; i++)
        words[i] = FLOAT32 ? __float_as_uint(x[i]) : pack_pair(TYPE, x[2 * i], x[2 * i + 1]);
    return make_uint4(words[0], words[1], words[2], words[3]);
}

// After this thread's copies have landed.
INLINE void dequantize_rows(Tile tile, int boxes, int type, float row_scale) {
    if (type == TYPE) return;
    ROLLED_FOR (int down = 0; down < strip_of(tile); down += 4) {
        int within = down + my_lane() / 8;
        float scale = __shfl_sync(ALL_LANES, row_scale, within);
        char *first = shared_memory + chunk_offset(tile, my_warp() * strip_of(tile) + within, my_lane() % 8);
        ROLLED_FOR (int box = 0; box < boxes; box++) {
            uint4 *chunk = (uint4 *)(first + box * tile.height * ROW_BYTES), whole = *chunk;
            uint2 narrow = {whole.x, whole.y};
            if (type == EXA_FLOAT8_E4M3) *chunk = dequantize_chunk(EXA_FLOAT8_E4M3, narrow, scale);
            else if (type == EXA_INT8) *chunk = dequantize_chunk(EXA_INT8, narrow, scale);
            else if (type == EXA_FLOAT8_E5M2 || !FLOAT32) *chunk = dequantize_chunk(EXA_FLOAT8_E5M2, narrow, scale);
            else *chunk = dequantize_chunk(type == EXA_FLOAT16 ? EXA_FLOAT16 : EXA_BFLOAT16, narrow, scale);
        }
    }
}
