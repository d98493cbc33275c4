// From a claim to a work tile, from that to its steps, and to where its results go. Kernels and tests both compile
// this. A whole warp calls whatever takes a claim or gives a reach.
#ifndef EXA_SCHEDULE_STEPS_H
#define EXA_SCHEDULE_STEPS_H

#include "kernels/params.h"

// What is a constant in a kernel.
typedef struct {
    int32_t queries, keys; // of a step's scores
    bool tiles_keys;
    bool packs;     // its planes may hold several heads
    bool streams_k; // it decodes: see stream_k.h
    bool row_lists; // it heeds key ranges and masks
    bool orders_dq;
    bool general; // it heeds batch invariance
    bool indexed; // it walks picks instead of keys
} Tiling;

// A tile of one plane, or one split of it.
typedef struct {
    Sequence sequence;
    int32_t batch, head; // the plane: a key head if the tile holds keys or packed heads
    int32_t first;       // line or key
    int32_t partial;     // that takes its results, or -1
    union {
        Range blocks; // of keys, under stream-K
        struct {
            int32_t split, splits;
        };
    };
} WorkTile;

// The flags of a step that both families of kernels have.
enum {
    STEP_REAL = 1,
    STEP_EDGE = 2,     // some of its scores are hidden
    STEP_OPENS_DQ = 4, // no key tile adds to these sums before this one
    STEP_CLOSES_DQ = 8,
};

SHARED uint32_t pack_of(const Params *params, Tiling tiling) {
    return tiling.streams_k ? params->group : tiling.packs ? params->schedule.order.pack : 1;
}

SHARED HeadRow line_of_tile(const Params *params, Tiling tiling, const WorkTile *tile, int32_t line) {
    return locate_line(pack_of(params, tiling), tiling.streams_k ? 1 : FRAGMENT_LINES, tile->head, tile->first + line);
}

SHARED int32_t key_head_of_tile(const Params *params, Tiling tiling, const WorkTile *tile) {
    return tiling.streams_k || pack_of(params, tiling) > 1 ? tile->head
                                                           : (int32_t)((uint32_t)tile->head / params->group);
}

SHARED Range rows_of_tile(const Params *params, Tiling tiling, const WorkTile *tile) {
    Range lines = {tile->first, tile->first + tiling.queries};
    return rows_of_lines(pack_of(params, tiling), tiling.streams_k ? 1 : FRAGMENT_LINES, lines, tile->sequence.queries);
}

// Under key_indices a tile holds one token's heads, so its sequence is made to end there. `list` counts key heads
// through all tokens, and `first` the group's heads. Returns false if no sequence uses the token.
SHARED bool describe_list(const Problem *p, uint32_t group, uint32_t list, int32_t first, WorkTile *tile) {
    uint32_t n = list / p->kv_heads, batch = p->packed ? 0 : n / p->queries;
    int32_t token = (int32_t)(n - batch * p->queries);
    tile->batch = sequence_of_token(p, false, (int32_t)batch, token), tile->head = (int32_t)(list - n * p->kv_heads);
    tile->sequence = sequence_at(p, tile->batch);
    int32_t row = token - tile->sequence.q_start;
    if (row < 0 || row >= tile->sequence.queries) return false;
    tile->sequence.queries = row + 1, tile->first = (int32_t)(row * group) + first;
    return true;
}

// The key of a pick of such a tile, or -1 if the window or the key range hides it.
SHARED int32_t key_of_pick(const Problem *p, const Sequence *s, int32_t batch, int32_t key_head, int32_t pick) {
    int32_t row = s->queries - 1;
    return picked_key(p, batch, key_head, s->q_start + row, keys_of_row(p, s, batch, row), pick);
}

// The last sequence whose first claim is at most this one. Each round looks at 32.
SHARED const RankedSequence *sequence_of_claim(const RankedSequence *ranked, uint32_t count, int32_t claim) {
    ROLLED_FOR (; count > 1;) {
        uint32_t stride = (count + 31) / 32, passed = 0;
        for (uint32_t base = 0; base < 32; base += WARP_LANES) {
            uint32_t mine = (base + warp_lane()) * stride;
            passed += COUNT_BITS(votes(mine < count && ranked[mine].first_claim <= claim));
        }
        uint32_t skipped = (passed - 1) * stride;
        ranked += skipped, count = min32((int32_t)stride, (int32_t)(count - skipped));
    }
    return ranked;
}

SHARED int32_t count_claims(const Schedule *schedule) {
    return schedule->ranking ? OF_LANE(schedule->ranking->ends[1], 0) : schedule->claims;
}

// `claim` is below count_claims. The tile lies in shared memory.
SHARED void describe_tile(const Params *params, Tiling tiling, uint32_t claim, WorkTile *tile) {
    const Schedule *schedule = &params->schedule;
    const TileOrder *order = &schedule->order;
    uint32_t planes = params->problem.batch * order->planes, tiles = schedule->tiles, section = schedule->section;
    int32_t batch = 0;
    Cut cut = schedule->cut;
    if (schedule->ranking) {
        const RankedSequence *found = sequence_of_claim(schedule->ranked, params->problem.batch, (int32_t)claim);
        batch = found->batch, claim -= found->first_claim, cut = found->cut;
        if (warp_lane() == 0) tile->sequence = found->sequence;
        planes = order->planes, tiles = tiles_in_plane(order, &found->sequence);
        section = planes_in_section(order, planes, streamed_rows(order, &found->sequence));
    } else if (warp_lane() == 0) {
        tile->sequence = windowed_sequence(&params->problem, params->problem.queries, params->problem.max_keys);
    }
    int32_t past = (int32_t)claim - cut.whole, splits = past < 0 ? 1 : cut.splits;
    uint32_t whole = past < 0 ? 0 : (uint32_t)past / splits, split = past < 0 ? 0 : past - whole * splits;
    TilePlace place = place_of_claim(order, past < 0 ? claim : cut.whole + whole, planes, tiles, section);
    if (warp_lane() == 0) {
        tile->batch = batch + (int32_t)((uint32_t)place.plane / order->planes);
        tile->head = (int32_t)((uint32_t)place.plane % order->planes);
        tile->first = place.tile * (tiling.tiles_keys ? tiling.keys : tiling.queries);
        tile->split = (int32_t)split, tile->splits = splits, tile->partial = past < 0 ? -1 : cut.first_partial + past;
    }
    SYNC_LANES();
}

// One lane tells the combine kernel of a tile that is a split.
SHARED void record_partial(const Partials *partials, const WorkTile *tile, int32_t first_partial, int32_t split,
                           int32_t splits) {
    const Sequence *s = &tile->sequence;
    bool of_keys = partials->summed == OF_DK_AND_DV;
    Partial record = {tile->batch,
                      tile->head,
                      of_keys ? s->k_start : s->q_start,
                      of_keys ? s->keys : s->queries,
                      tile->first,
                      first_partial,
                      split,
                      splits};
    partials->records[tile->partial] = record;
}

SHARED void record_split(const Params *params, const WorkTile *tile) {
    if (tile->partial >= 0 && warp_lane() == 0)
        record_partial(&params->partials, tile, tile->partial - tile->split, tile->split, tile->splits);
    SYNC_LANES();
}

SHARED int32_t partial_of_split(const Partials *partials, int32_t first, int32_t split) {
    int32_t later = first + split * partials->stride - (split ? partials->skew : 0);
    return (first & ~partials->wrap) | (later & partials->wrap);
}

// Rows of results, from one on.
typedef struct {
    char *first;
    int64_t stride; // in elements
    bool is_float32;
} Destination;

// A partial takes them at its `line` and `column`; else the tensor does.
SHARED Destination destination_of(const Partials *partials, int32_t partial, int32_t line, int32_t column,
                                  const View *view, int32_t batch, int32_t head, int32_t token) {
    bool is_split = partial >= 0, is_float32 = is_split || view->type == EXA_FLOAT32;
    int64_t index = is_split ? (partial * partials->lines + line) * partials->columns + column
                             : index_of(view, batch, head, token, 0);
    Destination to = {(is_split ? (char *)partials->values : view->data) + index * (is_float32 ? 4 : 2),
                      is_split ? partials->columns : view->stride[ROW], is_float32};
    return to;
}

// Narrows a reach to the tiles of a wide mask that are not empty.
SHARED Reach reach_under_lists(const Params *params, const Sequence *s, int32_t batch, int32_t head, Range rows) {
    Reach reach = reach_of_rows(&params->problem, s, batch, rows);
    const View *spans = &params->mask_spans;
    if (!present(spans)) return reach;
    Range tokens = {s->q_start + rows.begin, s->q_start + rows.end}, down = blocks_of(tokens, EXA_MASK_TILE);
    Range keys = {INT32_MAX, 0};
    ROLLED_FOR (int32_t row = down.begin; row < down.end; row++) {
        Range span = *(const Range *)element(spans, batch, head, row, 0);
        keys.begin = min32(keys.begin, span.begin), keys.end = max32(keys.end, span.end);
    }
    reach.any = intersect(reach.any, keys);
    return reach;
}

SHARED Reach reach_of_tile(const Params *params, Tiling tiling, const WorkTile *tile) {
    Range rows = rows_of_tile(params, tiling, tile), picks = {0, count_picks(&params->problem)};
    Reach named = {picks, picks};
    if (tiling.indexed) return named;
    if (!tiling.row_lists) return window_reach(&tile->sequence, rows);
    return tiling.streams_k ? reach_of_rows(&params->problem, &tile->sequence, tile->batch, rows)
                            : reach_under_lists(params, &tile->sequence, tile->batch, tile->head, rows);
}

// For a tile of queries. `seen` are the keys that some row may see.
SHARED Candidates key_blocks_of(const Params *params, Tiling tiling, const WorkTile *tile, Range seen) {
    const Problem *p = &params->problem;
    if (tiling.streams_k) return candidates_of_split(intersect(blocks_of(seen, tiling.keys), tile->blocks), 0, 1);
    bool is_segment = tiling.general && sums_in_segments(p) && tile->splits > 1;
    if (is_segment) seen = intersect(seen, keys_of_split(p->type, &tile->sequence, tile->split));
    return candidates_of_split(blocks_of(seen, tiling.keys), is_segment ? 0 : tile->split,
                               is_segment ? 1 : tile->splits);
}

// Of some rows against the keys from `key`: the flags of their step, or 0 if the mask leaves nothing of it.
SHARED uint32_t judge_block(const Params *params, Tiling tiling, const WorkTile *tile, int32_t head, Range rows,
                            Range seen_by_all, int32_t key) {
    const TileMask *mask = &params->problem.tile_mask;
    uint32_t flags = STEP_REAL | (covers(seen_by_all, key, tiling.keys) ? 0 : STEP_EDGE);
    if (!tiling.row_lists || !present(&mask->tiles)) return flags;
    if (tiling.indexed || (tiling.streams_k && params->group > 1 && mask->tiles.stride[HEAD])) return flags | STEP_EDGE;
    int32_t kind = mask_class(mask, &tile->sequence, tile->batch, head, rows, key);
    return kind == EXA_TILE_EMPTY ? 0 : kind == EXA_TILE_FULL ? flags : flags | STEP_EDGE;
}

SHARED int32_t *key_span_at(const Params *params, const Sequence *s, int32_t batch, uint32_t key) {
    const Problem *p = &params->problem;
    int64_t first = p->packed ? s->k_start / EXA_MASK_TILE + batch : batch * ceil_div(p->keys, EXA_MASK_TILE);
    return params->row_blocks.key_spans + 2 * (first + key / EXA_MASK_TILE);
}

// For a tile of keys, which meets each row block once for every head of its group.
SHARED Candidates query_blocks_of(const Params *params, Tiling tiling, const WorkTile *tile) {
    Range keys = {tile->first, min32(tile->first + tiling.keys, tile->sequence.keys)};
    Range blocks = blocks_of(rows_of_any(&tile->sequence, keys), tiling.queries);
    if (tiling.row_lists && params->row_blocks.key_spans) {
        const int32_t *span = key_span_at(params, &tile->sequence, tile->batch, tile->first);
        blocks.end = min32(blocks.end, span[0]),
        blocks.begin = min32(max32(blocks.begin, INT32_MAX - span[1]), blocks.end);
    }
    blocks.begin *= params->group, blocks.end *= params->group;
    return candidates_of_split(blocks, tile->split, tile->splits);
}

typedef struct {
    int32_t head, row, row_block;
} QueryBlock;

SHARED QueryBlock query_block(const Params *params, Tiling tiling, const WorkTile *tile, uint32_t block) {
    uint32_t group = params->group, head = tile->head * group + block % group;
    int32_t first = first_row_block(&params->problem, tile->batch, tile->sequence.q_start, tiling.queries);
    QueryBlock found = {(int32_t)head, (int32_t)(block / group) * tiling.queries,
                        (int32_t)(head * params->row_blocks.row_blocks_per_head + block / group) + first};
    return found;
}

// Where a row block's sums of dQ lie. Only sequences with several key tiles have any, so many tiny ones take no room.
SHARED int32_t sums_of_block(const Params *params, Tiling tiling, const WorkTile *tile, QueryBlock block) {
    if (!params->problem.packed) return block.row_block;
    const Sequence *s = &tile->sequence;
    return block.head * params->row_blocks.sums_per_head +
           (int32_t)((uint32_t)(s->q_start + block.row) / tiling.queries) +
           min32(tile->batch, (int32_t)((uint32_t)s->k_start / tiling.keys));
}

// Of what is kept for each copy of a row block's dQ, the one that a key tile uses.
SHARED int32_t copy_of(const Params *params, int32_t row_block, uint32_t key_tile) {
    return row_block * params->row_blocks.copies + (int32_t)(key_tile & (params->row_blocks.copies - 1));
}

// Lists the tiles in reach that the mask leaves something of, and narrows the reach to them.
SHARED Range list_contributors(const TileMask *mask, const Sequence *s, int32_t batch, int32_t head, Range rows,
                               Range keys, uint32_t *words) {
    Range tiles = blocks_of(keys, EXA_MASK_TILE), found = {INT32_MAX / EXA_MASK_TILE, 0};
    for (int32_t first = tiles.begin / 32 * 32; first < tiles.end; first += 32) {
        uint32_t word = 0;
        for (int32_t base = 0; base < 32; base += WARP_LANES) {
            int32_t tile = first + base + warp_lane();
            word |= votes(covers(tiles, tile, 1) &&
                          mask_class(mask, s, batch, head, rows, tile * EXA_MASK_TILE) != EXA_TILE_EMPTY)
                    << base;
        }
        if (warp_lane() == 0) words[first / 32] = word;
        if (word)
            found.begin = min32(found.begin, first + highest_bit(word & -word)),
            found.end = first + highest_bit(word) + 1;
    }
    found.begin *= EXA_MASK_TILE, found.end *= EXA_MASK_TILE;
    return intersect(keys, found);
}

// What the key tiles must know of a row block before they start. Returns the keys that it may see.
SHARED Range prepare_row_block(const Params *params, const Sequence *s, int32_t batch, int32_t head, Range rows,
                               int32_t row_block) {
    const RowBlocks *all = &params->row_blocks;
    const TileMask *mask = &params->problem.tile_mask;
    Reach reach = reach_under_lists(params, s, batch, head, rows);
    if (all->contributors)
        reach.any = list_contributors(mask, s, batch, head, rows, reach.any,
                                      all->contributors + (int64_t)row_block * all->contributor_words);
    if (all->reaches && warp_lane() == 0) all->reaches[row_block] = reach;
    Range tiles = blocks_of(reach.any, EXA_MASK_TILE);
    if (all->key_spans && (head == 0 || mask->tiles.stride[HEAD]))
        for (int32_t tile = tiles.begin + warp_lane(), block = rows.begin / all->rows; tile < tiles.end;
             tile += WARP_LANES) {
            int32_t *span = key_span_at(params, s, batch, tile * EXA_MASK_TILE);
            RAISE_ATOMICALLY(span, block + 1), RAISE_ATOMICALLY(span + 1, INT32_MAX - block);
        }
    if (all->semaphores)
        for (int32_t i = warp_lane(); i < 2 * all->copies; i += WARP_LANES)
            all->semaphores[2 * (int64_t)row_block * all->copies + i] = 0;
    return reach.any;
}

// The copies of a row block's dQ are its splits. Those that no key tile in `keys` adds to are unused.
SHARED void record_copies(const Params *params, const Sequence *s, int32_t batch, int32_t head, int32_t row,
                          int32_t row_block, Range keys) {
    Range tiles = blocks_of(keys, params->schedule.order.tile_rows);
    int32_t copies = params->row_blocks.copies, used = min32(tiles.end - tiles.begin, copies);
    for (int32_t n = warp_lane(); n < copies; n += WARP_LANES) {
        Partial record = {
            batch, head, s->q_start, s->queries, row, copy_of(params, row_block, tiles.begin), n, n < used ? used : 0};
        params->dq_copies.records[copy_of(params, row_block, tiles.begin + n)] = record;
    }
}

// 1 + the key tile that adds to a copy of dQ just before `tile`. Contributors are listed by tiles of the mask.
SHARED uint32_t semaphore_before(const RowBlocks *all, Tiling tiling, int64_t row_block, uint32_t tile) {
    uint32_t within = EXA_MASK_TILE / tiling.keys;
    if (!tiling.row_lists || !all->contributors || tile % within) return tile + 1 - all->copies;
    return (previous_contributor(all->contributors + row_block * all->contributor_words, (int32_t)(tile / within)) +
            1) *
           within;
}

// Gives a step's flags and, `flag_bits` above them, the semaphore's value that it waits for.
SHARED uint32_t judge_queries(const Params *params, Tiling tiling, const WorkTile *tile, QueryBlock block,
                              int32_t flag_bits) {
    const RowBlocks *all = &params->row_blocks;
    Range rows = rows_of_block(&tile->sequence, block.row, tiling.queries);
    Reach reach =
        tiling.row_lists && all->reaches ? all->reaches[block.row_block] : window_reach(&tile->sequence, rows);
    Range tiles = blocks_of(reach.any, tiling.keys);
    int32_t own = (int32_t)((uint32_t)tile->first / tiling.keys);
    uint32_t flags =
        covers(tiles, own, 1) ? judge_block(params, tiling, tile, block.head, rows, reach.all, tile->first) : 0;
    if (!flags || !tiling.orders_dq) return flags;
    if (own + all->copies >= tiles.end) flags |= STEP_CLOSES_DQ;
    return flags | (own - all->copies < tiles.begin ? STEP_OPENS_DQ
                                                    : semaphore_before(all, tiling, block.row_block, own) << flag_bits);
}

#endif
