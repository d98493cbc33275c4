// Reading a tiled mask. `token` is a row of q: in a packed call, q_start + row.
#ifndef EXA_CORE_TILE_MASK_H
#define EXA_CORE_TILE_MASK_H

#include "core/problem.h"

enum { MASK_ROW_WORDS = EXA_MASK_TILE / 32, MASK_TILE_WORDS = EXA_MASK_TILE * MASK_ROW_WORDS };
enum { TILE_MIXED = 0 }; // beside EXA_TILE_EMPTY and EXA_TILE_FULL, where the index of the bits does not matter

// EXA_TILE_EMPTY, EXA_TILE_FULL or a valid index into the bits.
SHARED int32_t mask_tile(const TileMask *mask, int32_t batch, int32_t head, int32_t token, int32_t key) {
    int64_t at = index_of(&mask->tiles, batch, head, (uint32_t)token / EXA_MASK_TILE, (uint32_t)key / EXA_MASK_TILE);
    int32_t tile = ((const int32_t *)mask->tiles.data)[at];
    if (tile >= EXA_TILE_EMPTY && tile < mask->mixed) return tile;
    if (mask->bad_tile) *mask->bad_tile = 1;
    return EXA_TILE_EMPTY;
}

// In a mixed tile, the row's words from the one that holds `key`.
SHARED uint32_t *mask_words(const TileMask *mask, int32_t tile, uint32_t token, uint32_t key) {
    int32_t row = min32((int32_t)(token % EXA_MASK_TILE), mask->rows - 1);
    return mask->bits + ((int64_t)tile * mask->rows + row) * MASK_ROW_WORDS + key % EXA_MASK_TILE / 32;
}

// Bit n says whether the row keeps key / 32 * 32 + n. Bits past the last key mean nothing.
SHARED uint32_t mask_word(const TileMask *mask, int32_t tile, int32_t token, int32_t key) {
    if (tile < 0) return tile == EXA_TILE_FULL ? ~0U : 0;
    return *mask_words(mask, tile, token, key);
}

SHARED int64_t mask_tile_count(const MaskJob *job) {
    return ceil_div(job->queries, EXA_MASK_TILE) * ceil_div(job->keys, EXA_MASK_TILE) * job->heads * job->batch;
}

#endif
