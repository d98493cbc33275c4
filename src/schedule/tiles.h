// The order in which a GPU's CTAs take tiles, and the order in which key tiles add to a row's dQ.
//
// CTAs claim tiles by counting upward. A key tile waits only for key tiles before it in the same plane, and those
// have smaller claims, so some CTA is already at work on them: no wait can last, however few CTAs are resident.
#ifndef EXA_SCHEDULE_TILES_H
#define EXA_SCHEDULE_TILES_H

#include "core/visible.h"

enum { FRAGMENT_LINES = 16 }; // a warp's share of a tile

// A plane is one head of one sequence, or under packed GQA a group of heads. Planes are taken in sections whose
// streamed tensors stay in L2 together; within a section all planes' first tiles come first.
typedef struct {
    int32_t planes;       // in a sequence
    int32_t pack;         // query heads in a plane
    int32_t tile_rows;    // lines or keys in a tile
    int32_t step_rows;    // keys or queries in a step
    int32_t step_heads;   // that a tile meets one after the other
    int32_t section_rows; // streamed rows that fit L2
    int32_t section_unit; // planes that stream the same rows
    int32_t fewest_units; // in a section, however long the sequence
    int32_t fewest_rows;  // shorter sequences are left to another kernel
    bool tiles_keys;      // tiles hold keys and stream queries, not the reverse
    bool descending;      // the last tile is the longest, so it goes first
} TileOrder;

// See stream_k.h.
typedef struct {
    int32_t tile_rows, tile_keys;
    int32_t group;   // query heads for each key head
    int32_t members; // CTAs in a team; their number divides any sequence's tiles
    int32_t teams;
    int32_t most_queries; // longer sequences are left to another kernel
    bool splits;          // if not, a bundle goes whole to the run in which it starts
} StreamKOrder;

typedef struct {
    int32_t plane, tile;
} TilePlace;

typedef struct {
    int32_t head, row;
} HeadRow;

// A plane's lines run through `height` rows of a head, then through the other heads of its pack, and then on.
SHARED HeadRow locate_line(uint32_t pack, uint32_t height, int32_t plane, uint32_t line) {
    uint32_t unit = line / height;
    HeadRow at = {(int32_t)(plane * pack + unit % pack), (int32_t)(unit / pack * height + line % height)};
    return at;
}

SHARED Range rows_of_lines(uint32_t pack, uint32_t height, Range lines, int32_t queries) {
    Range rows = {(int32_t)(lines.begin / height / pack * height),
                  min32((int32_t)(((lines.end - 1) / height / pack + 1) * height), queries)};
    return rows;
}

SHARED int32_t tiled_rows(const TileOrder *order, const Sequence *s) {
    int32_t rows = order->tiles_keys ? s->keys : s->queries;
    return rows < order->fewest_rows ? 0 : rows;
}

SHARED int32_t streamed_rows(const TileOrder *order, const Sequence *s) {
    return order->tiles_keys ? s->queries : s->keys;
}

SHARED int32_t tiles_in_plane(const TileOrder *order, const Sequence *s) {
    uint32_t lines =
        (uint32_t)(tiled_rows(order, s) + FRAGMENT_LINES - 1) / FRAGMENT_LINES * FRAGMENT_LINES * order->pack;
    return (int32_t)((lines + order->tile_rows - 1) / order->tile_rows);
}

SHARED int32_t planes_in_section(const TileOrder *order, uint32_t planes, int32_t streamed) {
    uint32_t units = planes / order->section_unit;
    uint32_t most = max32(order->fewest_units, order->section_rows / max32(streamed, 1));
    uint32_t sections = (units + most - 1) / most; // NOLINT(clang-analyzer-core.DivideZero): fewest_units > 0
    return (int32_t)((units + sections - 1) / sections) * order->section_unit;
}

// `claim` is below planes * tiles. A smaller section comes first, since as the last it would end unbalanced.
SHARED TilePlace place_of_claim(const TileOrder *order, uint32_t claim, uint32_t planes, uint32_t tiles,
                                uint32_t section) {
    uint32_t rest = planes % section, in_rest = claim < rest * tiles;
    uint32_t first_plane = in_rest ? 0 : rest + (claim - rest * tiles) / (section * tiles) * section;
    uint32_t within = claim - first_plane * tiles, width = in_rest ? rest : section, rank = within / width;
    TilePlace place = {(int32_t)(first_plane + within - rank * width),
                       (int32_t)(order->descending ? tiles - 1 - rank : rank)};
    return place;
}

// The keys that some of a block's rows may see, and those that all of them see, masks aside.
typedef struct {
    Range any, all;
} Reach;

SHARED Range rows_of_block(const Sequence *s, int32_t first, int32_t rows) {
    Range block = {first, min32(first + rows, s->queries)};
    return block;
}

SHARED Reach window_reach(const Sequence *s, Range rows) {
    Reach reach = {keys_of_any(s, rows), keys_of_all(s, rows)};
    return reach;
}

// The reach of a block of rows under the window and key ranges. A whole warp calls it.
SHARED Reach reach_of_rows(const Problem *p, const Sequence *s, int32_t batch, Range rows) {
    if (!present(&p->key_start) && !present(&p->key_end)) return window_reach(s, rows);
    Reach mine = {{INT32_MAX, 0}, {0, INT32_MAX}};
    ROLLED_FOR (int32_t row = rows.begin + warp_lane(); row < rows.end; row += WARP_LANES) {
        Range keys = keys_of_row(p, s, batch, row);
        mine.all = intersect(mine.all, keys);
        if (keys.begin < keys.end)
            mine.any.begin = min32(mine.any.begin, keys.begin), mine.any.end = max32(mine.any.end, keys.end);
    }
    Reach reach = {{LEAST_OF_LANES(mine.any.begin), MOST_OF_LANES(mine.any.end)},
                   {MOST_OF_LANES(mine.all.begin), LEAST_OF_LANES(mine.all.end)}};
    return reach;
}

// The blocks of `size` that a range touches.
SHARED Range blocks_of(Range range, uint32_t size) {
    Range none = {0, 0}, blocks = {(int32_t)(range.begin / size), (int32_t)((range.end + size - 1) / size)};
    return range.begin < range.end ? blocks : none;
}

// The blocks that a work tile may meet: `count` of them, down from `top`.
typedef struct {
    int32_t top, count, stride;
} Candidates;

// The splits of a tile take its blocks in turn. So they are equally long under any window, and a key tile's split
// waits only for the same split of earlier tiles, if those have as many.
SHARED Candidates candidates_of_split(Range blocks, uint32_t split, uint32_t splits) {
    Candidates all = {blocks.end - 1, max32(blocks.end - blocks.begin, 0), (int32_t)splits};
    if (splits == 1) return all;
    uint32_t skipped = (all.top + splits - split) % splits;
    all.top -= (int32_t)skipped, all.count = (int32_t)((all.count + splits - 1 - skipped) / splits);
    return all;
}

SHARED int32_t block_of_candidate(Candidates all, int32_t n) { return all.top - n * all.stride; }

// What a mask says of some rows and the tile that holds `key`: EXA_TILE_EMPTY, EXA_TILE_FULL or TILE_MIXED. The rows
// of a packed sequence may straddle the mask's tiles.
SHARED int32_t mask_class(const TileMask *mask, const Sequence *s, int32_t batch, int32_t head, Range rows,
                          int32_t key) {
    int32_t token = s->q_start + rows.begin, kind = min32(mask_tile(mask, batch, head, token, key), TILE_MIXED);
    while ((token = (token | (EXA_MASK_TILE - 1)) + 1) < s->q_start + rows.end)
        if (mask_tile(mask, batch, head, token, key) != kind) return TILE_MIXED;
    return kind;
}

// The key tile that adds to a query block's dQ just before `tile`, which is not the first to add.
// `contributors` has a bit for each tile that adds.
SHARED int32_t previous_contributor(const uint32_t *contributors, int32_t tile) {
    int32_t word = tile / 32;
    uint32_t below = contributors[word] & ((1U << tile % 32) - 1);
    while (!below) below = contributors[--word];
    return word * 32 + highest_bit(below);
}

// A row block is `rows` queries of one head. This is a sequence's first, among those of a head.
SHARED int32_t first_row_block(const Problem *p, int32_t batch, int32_t q_start, uint32_t rows) {
    return (int32_t)(p->packed ? q_start / rows + batch : batch * ((p->queries + rows - 1) / rows));
}

SHARED int64_t row_blocks_per_head(const Problem *p, int32_t rows) {
    return p->packed ? p->queries / rows + (int64_t)p->batch : p->batch * ceil_div(p->queries, rows);
}

// The sequence that a row block belongs to. Packed offsets must not fall.
SHARED int32_t sequence_of_row_block(const Problem *p, int32_t row_block, uint32_t rows) {
    if (!p->packed) return (int32_t)(row_block / ((p->queries + rows - 1) / rows));
    int32_t low = 0, high = p->batch - 1;
    while (low < high) {
        int32_t middle = high - (high - low) / 2;
        if (first_row_block(p, middle, allotted_rows(&p->cu_seqlens, middle, p->queries).begin, rows) <= row_block)
            low = middle;
        else high = middle - 1;
    }
    return low;
}

// Lengths count as full, and packed sequences as equal.
SHARED Sequence typical_sequence(const Problem *p) {
    int32_t sequences = max32(p->batch, 1);
    return windowed_sequence(
        p, p->packed ? (int32_t)ceil_div(p->queries, sequences) : p->queries,
        min32(present(&p->cu_seqlens_k) ? (int32_t)ceil_div(p->keys, sequences) : p->keys, p->max_keys));
}

// Under batch invariance a row's keys are summed in fixed segments, which are folded into one another from the last one
// down. A tile that runs whole folds as it goes. One that is split gives each split a segment, and the combine kernel
// folds them with the same arithmetic. So no cut changes a bit.
//
// Segments grow with their place, sixteen to each doubling: a short sequence has enough of them, and a long one few.

// Each fold costs a long prefill about two steps, and the longest segment is what a lone sequence waits for.
enum { SHORTEST_SEGMENT = 2048, EQUAL_SEGMENTS = 16 };

SHARED bool sums_in_segments(const Problem *p) { return p->batch_invariant && !p->backward; }

// float32 results promise more.
SHARED int32_t longest_segment(int32_t type) { return type == EXA_FLOAT32 ? SEGMENT_TERMS / 4 : SEGMENT_TERMS; }

SHARED int32_t most_doublings(int32_t type) { return highest_bit(longest_segment(type) / SHORTEST_SEGMENT); }

SHARED int32_t segment_of_key(int32_t type, uint32_t key) {
    int32_t doublings =
        min32(highest_bit(key / SHORTEST_SEGMENT | EQUAL_SEGMENTS) - highest_bit(EQUAL_SEGMENTS), most_doublings(type));
    return EQUAL_SEGMENTS * doublings + (int32_t)(key / SHORTEST_SEGMENT >> doublings);
}

SHARED int32_t start_of_segment(int32_t type, int32_t segment) {
    int32_t doublings = min32(max32(segment / EQUAL_SEGMENTS - 1, 0), most_doublings(type));
    return (segment - EQUAL_SEGMENTS * doublings) * (SHORTEST_SEGMENT << doublings);
}

// Those that a sequence's window reaches.
SHARED Range segments_of(int32_t type, const Sequence *s) {
    Range rows = {0, s->queries}, keys = keys_of_any(s, rows), none = {0, 0};
    if (s->queries == 0 || keys.begin >= keys.end) return none;
    Range segments = {segment_of_key(type, keys.begin), segment_of_key(type, keys.end - 1) + 1};
    return segments;
}

SHARED Range keys_of_split(int32_t type, const Sequence *s, int32_t split) {
    int32_t segment = segments_of(type, s).end - 1 - split;
    Range keys = {start_of_segment(type, segment), start_of_segment(type, segment + 1)};
    return keys;
}

#endif
