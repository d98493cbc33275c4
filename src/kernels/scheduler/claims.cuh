// A kernel's side of src/schedule/: from a claim to a work tile, and from that to its steps.
#pragma once

#include "kernels/fragment/fragment.cuh"

// An item is a tile of one head of one sequence.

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

// From a claim to an item, in the order of schedule/tiles.h. A whole warp calls these.

// The last of `count` rising values that is at most x; the first one is. Each round looks at 32 of them.
INLINE int warp_search(const int32_t *values, uint32_t count, int32_t x) {
    uint32_t low = 0;
    ROLLED_FOR (; count > 1;) {
        uint32_t stride = (count + 31) / 32, mine = lane() * stride;
        uint32_t skipped = (__popc(__ballot_sync(ALL_LANES, mine < count && values[low + mine] <= x)) - 1) * stride;
        low += skipped, count = min(stride, count - skipped);
    }
    return low;
}

// The item lies in shared memory. Returns false past the last one.
INLINE bool describe_item(const Work *work, uint32_t claim, Item *item) {
    const Schedule *schedule = &work->schedule;
    const Problem *p = &work->problem;
    const int height = TILES_KEYS ? TILE_KEYS : TILE_QUERIES;
    uint32_t heads = schedule->order.heads, planes = p->batch * heads, tiles = schedule->tiles;
    uint32_t section = schedule->section, batch = 0, bits = schedule->part_bits, part = claim & low_bits(bits);
    claim >>= bits;
    if (schedule->sequences) {
        if (claim >= uniform(schedule->tiles_before[p->batch]) * heads) return false;
        int rank = warp_search(schedule->tiles_before, p->batch, claim / heads);
        claim -= schedule->tiles_before[rank] * heads;
        batch = schedule->sequences[rank];
    } else if (claim >= planes * tiles) {
        return false;
    }
    if (elected()) item->sequence = sequence_at(p, batch); // without lengths, all sequences have the first one's
    __syncwarp();
    if (schedule->sequences) {
        planes = heads, tiles = (uint32_t)(tiled_rows(&schedule->order, &item->sequence) + height - 1) / height;
        section = planes_in_section(&schedule->order, planes, streamed_rows(&schedule->order, &item->sequence));
    }
    TilePlace place = place_of_claim(&schedule->order, claim, planes, tiles, section);
    if (elected()) {
        item->batch = batch + place.plane / heads, item->head = place.plane % heads, item->first = place.tile * height;
        item->room = (place.plane % heads << bits) + part;
    }
    __syncwarp();
    return true;
}

// The blocks of keys or queries that an item meets. They are counted among those of its part.

// The flags of a step that both families of kernels have.
enum {
    STEP_REAL = 1,
    STEP_EDGE = 2,     // some of its scores are hidden
    STEP_OPENS_DQ = 4, // no key tile adds to these rows before this one
    STEP_CLOSES_DQ = 8,
};

INLINE int part_of(const Work *work, const Item *item) { return item->room - (item->head << work->schedule.part_bits); }

// `seen` are the keys that some row may see.
INLINE Range key_blocks_of(const Work *work, const Item *item, Range seen) {
    Range blocks = blocks_of(seen, TILE_KEYS);
    if (PACKS_HEADS) return intersect(blocks, item->blocks);
    return blocks_of_part(blocks, part_of(work, item), work->schedule.part_bits);
}

INLINE int first_key_of(const Work *work, const Item *item, int block) {
    return (PACKS_HEADS ? block : block_of_part(block, part_of(work, item), work->schedule.part_bits)) * TILE_KEYS;
}

// Of some rows against the keys from `key`: the flags of their step, or 0 if the mask leaves nothing of it.
INLINE uint32_t judge_block(const Work *work, const Item *item, int head, Range rows, Range seen_by_all, int key) {
    const TileMask *mask = &work->problem.tile_mask;
    uint32_t flags = STEP_REAL | (covers(seen_by_all, key, TILE_KEYS) ? 0 : STEP_EDGE);
    if (!ROW_LISTS || !present(&mask->tiles)) return flags;
    if (PACKS_HEADS && work->group > 1 && mask->tiles.stride[HEAD]) return flags | STEP_EDGE;
    int kind = mask_class(mask, &item->sequence, item->batch, head, rows, key);
    return kind == EXA_TILE_EMPTY ? 0 : kind == EXA_TILE_FULL ? flags : flags | STEP_EDGE;
}

typedef struct {
    int32_t head, row, slot;
} QueryBlock;

INLINE Range query_blocks_of(const Work *work, const Item *item) {
    Range keys = {item->first, min(item->first + TILE_KEYS, item->sequence.keys)};
    Range blocks = blocks_of(rows_of_any(&item->sequence, keys), TILE_QUERIES);
    return blocks_of_part(blocks, part_of(work, item), work->schedule.part_bits);
}

// A tile of keys meets each block, from `top` down, once for every head of its group.
INLINE QueryBlock query_block(const Work *work, const Item *item, int top, uint32_t candidate) {
    uint32_t group = work->group, head = item->head * group + candidate % group;
    uint32_t block = block_of_part(top - candidate / group, part_of(work, item), work->schedule.part_bits);
    int slot = head * work->slots.slots_per_head + block +
               first_slot(&work->problem, item->batch, item->sequence.q_start, TILE_QUERIES);
    return QueryBlock{(int)head, (int)block * TILE_QUERIES, slot};
}

// 1 + the key tile that adds to a slot's dQ just before `tile`. Contributors are listed by tiles of the mask.
INLINE uint32_t turn_before(const Slots *slots, int64_t slot, uint32_t tile) {
    uint32_t within = EXA_MASK_TILE / TILE_KEYS;
    if (!ROW_LISTS || !slots->contributors || tile % within) return tile;
    return (previous_contributor(slots->contributors + slot * slots->contributor_words, tile / within) + 1) * within;
}

// Gives a step's flags and, `flag_bits` above them, the turn that it waits for.
INLINE uint32_t judge_queries(const Work *work, const Item *item, QueryBlock block, int flag_bits) {
    Range rows = rows_of_block(&item->sequence, block.row, TILE_QUERIES);
    Reach reach =
        ROW_LISTS && work->slots.reaches ? work->slots.reaches[block.slot] : window_reach(&item->sequence, rows);
    Range tiles = blocks_of(reach.any, TILE_KEYS);
    int tile = (uint32_t)item->first / TILE_KEYS;
    uint32_t flags = covers(tiles, tile, 1) ? judge_block(work, item, block.head, rows, reach.all, item->first) : 0;
    if (!flags || (int)PASS != BACKWARD_FUSED_PASS) return flags;
    if (tile == tiles.end - 1) flags |= STEP_CLOSES_DQ;
    return flags | (tile == tiles.begin ? STEP_OPENS_DQ : turn_before(&work->slots, block.slot, tile) << flag_bits);
}
