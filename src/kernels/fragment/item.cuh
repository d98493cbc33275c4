// An item is a tile of one head of one sequence.
#pragma once

#include "kernels/fragment/fragment.cuh"

typedef struct {
    Sequence sequence;
    int32_t batch, head; // a key head, if the tile holds keys
    int32_t first;       // row or key
    // The head that its results go to, which counts the parts. In decoding, the room of its piece, or -1.
    int32_t room;
    Range blocks; // decoding: of keys in that piece
} Item;

INLINE Range rows_of_item(const Work *work, const Item *item) {
    if (!PACKS_HEADS) return rows_of_block(&item->sequence, item->first, TILE_QUERIES);
    uint32_t first = item->first, group = work->group;
    Range rows = {(int)(first / group), min((int)((first + TILE_QUERIES - 1) / group) + 1, item->sequence.queries)};
    return rows;
}
