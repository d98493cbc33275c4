// Which scores of a fragment are visible, and which survive dropout.
#pragma once

#include "kernels/fragment/fragment.cuh"

// This thread's bits for the positions below `end`.
INLINE uint32_t positions_below(int end) {
    end = max(end - first_position(), 0);
    return low_bits(end / 8 * 2 + min(end % 8, 2));
}

INLINE uint32_t positions_in(Range range, int origin) {
    return positions_below(max(range.end, origin) - origin) & ~positions_below(range.begin - origin);
}

INLINE Bits window_bits(Corner at) {
    Bits bits;
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        int line = KEYS_DOWN ? at.key + first_line() + 8 * r : row_in(lines_of(at), 2 * r);
        Range one = {line, line + 1};
        if (!KEYS_DOWN) bits.line[r] = positions_in(keys_of_any(at.sequence, one), at.key);
        else bits.line[r] = line < at.sequence->keys ? positions_in(rows_of_any(at.sequence, one), at.row) : 0;
    }
    return bits;
}

// This thread's bits, of a bit for each of a line's positions.
INLINE uint32_t my_positions(const uint32_t *words) {
    uint32_t mine = 0;
    // The product gathers two bits from each byte into the top byte.
    UNROLLED_FOR (int w = 0; w < (WIDTH + 31) / 32; w++)
        mine |= (words[w] >> first_position() & 0x03030303U) * 0x01041040U >> 24 << 8 * w;
    return mine;
}

// Under key ranges or a mask, with queries down: each thread reads its own two rows.
INLINE uint32_t listed_line(const Problem *p, Corner at, int head, int row) {
    uint32_t bits = positions_in(keys_of_row(p, at.sequence, at.batch, row), at.key);
    if (!bits || !present(&p->tile_mask.tiles)) return bits;
    int token = at.sequence->q_start + row, tile = mask_tile(&p->tile_mask, at.batch, head, token, at.key);
    if (tile < 0) return tile == EXA_TILE_FULL ? bits : 0;
    return bits & my_positions(mask_words(&p->tile_mask, tile, token, at.key));
}

// Which of the 16 keys at the corner a row keeps.
INLINE uint32_t listed_keys(const Problem *p, Corner at, int row) {
    Range keys = keys_of_row(p, at.sequence, at.batch, row);
    uint32_t bits = low_bits(min(max(keys.end, at.key) - at.key, 16)) & ~low_bits(max(keys.begin - at.key, 0));
    if (!bits || !present(&p->tile_mask.tiles)) return bits;
    int token = at.sequence->q_start + row, tile = mask_tile(&p->tile_mask, at.batch, at.head, token, at.key);
    return bits & mask_word(&p->tile_mask, tile, token, at.key) >> at.key % 32;
}

// With keys down, each lane reads two neighbouring rows and the warp deals the bits out.
INLINE Bits listed_bits_across(const Problem *p, Corner at) {
    Bits bits = {{0, 0}};
    ROLLED_FOR (int base = 0; base < WIDTH; base += 64) {
        int row = at.row + base + 2 * lane();
        uint32_t two_rows = listed_keys(p, at, row) | listed_keys(p, at, row + 1) << 16;
        UNROLLED_FOR (int j = 0; j < 8; j++) {
            uint32_t mine = __shfl_sync(ALL_LANES, two_rows, 4 * j + lane() % 4) >> first_line();
            UNROLLED_FOR (int r = 0; r < 2; r++)
                bits.line[r] |= ((mine >> 8 * r & 1) | (mine >> (8 * r + 15) & 2)) << (base / 4 + 2 * j);
        }
    }
    return bits;
}

// If INDEXED, of score i; 0 if its pick is hidden. The loaders have made holes of those.
INLINE int picked_key_of(const Problem *p, Corner at, int i) {
    return max(key_of_pick(p, at.sequence, at.batch, at.head, at.key + first_key() + key_of(i)), 0);
}

// Likewise, its query head. `i` need not be a constant.
INLINE int picking_head_of(Corner at, int i) {
    return at.head * at.group + (at.row + first_line() + 8 * line_of(i)) % at.group;
}

// Those of a token's scores that the mask keeps, or else that dropout does.
INLINE Bits picked_bits(const Problem *p, Corner at, bool of_mask) {
    uint64_t bits = 0;
    int row = at.sequence->queries - 1, token = at.sequence->q_start + row;
    ROLLED_FOR (int i = 0; i < SCORES && at.sequence->keys > 0; i++) {
        int key = picked_key_of(p, at, i), head = picking_head_of(at, i);
        bool kept = of_mask
                        ? mask_word(&p->tile_mask, mask_tile(&p->tile_mask, at.batch, head, token, key), token, key) >>
                                  key % 32 &
                              1
                        : dropout_keeps(dropout_origin(p, at.batch, head), row, key, p->dropout_threshold);
        bits |= (uint64_t)kept << (32 * line_of(i) + bit_of(i));
    }
    __syncwarp();
    return Bits{{(uint32_t)bits, (uint32_t)(bits >> 32)}};
}

// Only a fragment on an edge needs any.
INLINE Bits visible_bits(const Problem *p, Corner at, bool edge) {
    if (!RARELY(edge)) return Bits{};
    if (INDEXED) return GENERAL && present(&p->tile_mask.tiles) ? picked_bits(p, at, true) : Bits{{~0U, ~0U}};
    if (!ROW_LISTS || !has_row_lists(p)) return window_bits(at);
    if (KEYS_DOWN) return listed_bits_across(p, at);
    Lines lines = lines_of(at);
    Bits bits;
    UNROLLED_FOR (int r = 0; r < 2; r++) bits.line[r] = listed_line(p, at, head_in(lines, 2 * r), row_in(lines, 2 * r));
    __syncwarp();
    return bits;
}

INLINE bool has_dropout(const Params *params) { return MAY_DROP && (!GENERAL || params->problem.dropout_threshold); }

INLINE RandomPair origin_of(const Params *params, int batch, int head) {
    return has_dropout(params) && !DECODES ? dropout_origin(&params->problem, batch, head) : RandomPair{};
}

// Neighbouring lines belong to different heads, so they share no patch.
INLINE void draw_packed_survivors(const Problem *p, Corner at, bool *survives) {
    Lines lines = lines_of(at);
    RandomPair origins[2] = {dropout_origin(p, at.batch, lines.head[0]), dropout_origin(p, at.batch, lines.head[1])};
    uint32_t key = at.key + first_key();
    UNROLLED_FOR (int i = 0; i < SCORES; i++) {
        RandomPair patch = dropout_patch(origins[line_of(i)], row_in(lines, i) & ~8, key + (key_of(i) & ~8));
        survives[i] = patch_keeps(patch, row_in(lines, i) & 8, key_of(i) & 8, p->dropout_threshold);
    }
}

INLINE void draw_survivors(const Problem *p, Corner at, bool *survives) {
    uint32_t row = at.row + first_row(), key = at.key + first_key();
    row = opaque(row), key = opaque(key); // or the compiler holds all these bits for a second, rare draw
    // Registers i, i + 2, i + 4 and i + 6 form one patch.
    UNROLLED_FOR (int piece = 0; piece < SCORES; piece += 8)
        UNROLLED_FOR (int first = piece; first < piece + 2; first++) {
            RandomPair patch = dropout_patch(at.origin, row + row_of(first), key + key_of(first));
            UNROLLED_FOR (int i = first; i < first + 8; i += 2)
                survives[i] = patch_keeps(patch, row_of(i) & 8, key_of(i) & 8, p->dropout_threshold);
        }
}

// Where it follows the exponentials with no branch between, its integer work runs in their shadow.
INLINE void drop_weights(const Problem *p, Corner at, float *weights) {
    if (INDEXED) return replace_unset(weights, picked_bits(p, at, false), 0), pin(weights, SCORES);
    bool survives[SCORES];
    if (DECODES) draw_packed_survivors(p, at, survives);
    else draw_survivors(p, at, survives);
    UNROLLED_FOR (int i = 0; i < SCORES; i++) weights[i] = survives[i] ? weights[i] : 0;
    pin(weights, SCORES);
}

INLINE Bits survivor_bits(const Problem *p, Corner at) {
    if (INDEXED) return picked_bits(p, at, false);
    bool survives[SCORES];
    Bits bits = {{0, 0}};
    if (DECODES) draw_packed_survivors(p, at, survives);
    else draw_survivors(p, at, survives);
    UNROLLED_FOR (int i = 0; i < SCORES; i++)
        if (survives[i]) bits.line[line_of(i)] |= 1U << bit_of(i);
    UNROLLED_FOR (int r = 0; r < 2; r++) bits.line[r] = opaque(bits.line[r]);
    return bits;
}
