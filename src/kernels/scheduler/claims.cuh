// A kernel's side of src/schedule/: from a claim to a work tile, and from that to its steps.
#pragma once

#include "kernels/fragment/fragment.cuh"

// A work tile is a tile of one head of one sequence.

typedef struct {
    Sequence sequence;
    int32_t batch, head; // a key head, if the tile holds keys
    int32_t first;       // row or key
    // The head that its results go to, which counts the parts. In decoding, the room of its piece, or -1.
    int32_t room;
    Range blocks; // decoding: of keys in that piece
} WorkTile;

INLINE Range rows_of_tile(const Params *params, const WorkTile *work_tile) {
    if (!PACKED_GQA) return rows_of_block(&work_tile->sequence, work_tile->first, TILE_QUERIES);
    uint32_t first = work_tile->first, group = params->group;
    Range rows = {(int)(first / group),
                  min((int)((first + TILE_QUERIES - 1) / group) + 1, work_tile->sequence.queries)};
    return rows;
}

// From a claim to a work tile, in the order of schedule/tiles.h. A whole warp calls these.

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

// The work tile lies in shared memory. Returns false past the last one.
INLINE bool describe_tile(const Params *params, uint32_t claim, WorkTile *work_tile) {
    const Schedule *schedule = &params->schedule;
    const Problem *p = &params->problem;
    const int height = TILES_KEYS ? TILE_KEYS : TILE_QUERIES;
    uint32_t heads = schedule->order.heads, planes = p->batch * heads, tiles = schedule->tiles;
    uint32_t section = schedule->section, batch = 0, bits = schedule->split_bits, split = claim & low_bits(bits);
    claim >>= bits;
    if (schedule->sequences) {
        if (claim >= uniform(schedule->tiles_before[p->batch]) * heads) return false;
        int rank = warp_search(schedule->tiles_before, p->batch, claim / heads);
        claim -= schedule->tiles_before[rank] * heads;
        batch = schedule->sequences[rank];
    } else if (claim >= planes * tiles) {
        return false;
    }
    if (elected()) work_tile->sequence = sequence_at(p, batch); // without lengths, all sequences have the first one's
    __syncwarp();
    if (schedule->sequences) {
        planes = heads, tiles = (uint32_t)(tiled_rows(&schedule->order, &work_tile->sequence) + height - 1) / height;
        section = planes_in_section(&schedule->order, planes, streamed_rows(&schedule->order, &work_tile->sequence));
    }
    TilePlace place = place_of_claim(&schedule->order, claim, planes, tiles, section);
    if (elected()) {
        work_tile->batch = batch + place.plane / heads, work_tile->head = place.plane % heads,
        work_tile->first = place.tile * height;
        work_tile->room = (place.plane % heads << bits) + split;
    }
    __syncwarp();
    return true;
}

// The blocks of keys or queries that a work tile meets. They are counted among those of its part.

// The flags of a step that both families of kernels have.
enum {
    STEP_REAL = 1,
    STEP_EDGE = 2,     // some of its scores are hidden
    STEP_OPENS_DQ = 4, // no key tile adds to these rows before this one
    STEP_CLOSES_DQ = 8,
};

INLINE int split_of(const Params *params, const WorkTile *work_tile) {
    return work_tile->room - (work_tile->head << params->schedule.split_bits);
}

// `seen` are the keys that some row may see.
INLINE Range key_blocks_of(const Params *params, const WorkTile *work_tile, Range seen) {
    Range blocks = blocks_of(seen, TILE_KEYS);
    if (PACKED_GQA) return intersect(blocks, work_tile->blocks);
    return blocks_of_split(blocks, split_of(params, work_tile), params->schedule.split_bits);
}

INLINE int first_key_of(const Params *params, const WorkTile *work_tile, int block) {
    return (PACKED_GQA ? block : block_of_split(block, split_of(params, work_tile), params->schedule.split_bits)) *
           TILE_KEYS;
}

// Of some rows against the keys from `key`: the flags of their step, or 0 if the mask leaves nothing of it.
INLINE uint32_t judge_block(const Params *params, const WorkTile *work_tile, int head, Range rows, Range seen_by_all,
                            int key) {
    const TileMask *mask = &params->problem.tile_mask;
    uint32_t flags = STEP_REAL | (covers(seen_by_all, key, TILE_KEYS) ? 0 : STEP_EDGE);
    if (!ROW_LISTS || !present(&mask->tiles)) return flags;
    if (PACKED_GQA && params->group > 1 && mask->tiles.stride[HEAD]) return flags | STEP_EDGE;
    int kind = mask_class(mask, &work_tile->sequence, work_tile->batch, head, rows, key);
    return kind == EXA_TILE_EMPTY ? 0 : kind == EXA_TILE_FULL ? flags : flags | STEP_EDGE;
}

typedef struct {
    int32_t head, row, row_block;
} QueryBlock;

INLINE Range query_blocks_of(const Params *params, const WorkTile *work_tile) {
    Range keys = {work_tile->first, min(work_tile->first + TILE_KEYS, work_tile->sequence.keys)};
    Range blocks = blocks_of(rows_of_any(&work_tile->sequence, keys), TILE_QUERIES);
    return blocks_of_split(blocks, split_of(params, work_tile), params->schedule.split_bits);
}

// A tile of keys meets each block, from `top` down, once for every head of its group.
INLINE QueryBlock query_block(const Params *params, const WorkTile *work_tile, int top, uint32_t candidate) {
    uint32_t group = params->group, head = work_tile->head * group + candidate % group;
    uint32_t block = block_of_split(top - candidate / group, split_of(params, work_tile), params->schedule.split_bits);
    int row_block = head * params->row_blocks.row_blocks_per_head + block +
                    first_row_block(&params->problem, work_tile->batch, work_tile->sequence.q_start, TILE_QUERIES);
    return QueryBlock{(int)head, (int)block * TILE_QUERIES, row_block};
}

// 1 + the key tile that adds to a row block's dQ just before `tile`. Contributors are listed by tiles of the mask.
INLINE uint32_t semaphore_before(const RowBlocks *row_blocks, int64_t row_block, uint32_t tile) {
    uint32_t within = EXA_MASK_TILE / TILE_KEYS;
    if (!ROW_LISTS || !row_blocks->contributors || tile % within) return tile;
    return (previous_contributor(row_blocks->contributors + row_block * row_blocks->contributor_words, tile / within) +
            1) *
           within;
}

// Gives a step's flags and, `flag_bits` above them, the turn that it waits for.
INLINE uint32_t judge_queries(const Params *params, const WorkTile *work_tile, QueryBlock block, int flag_bits) {
    Range rows = rows_of_block(&work_tile->sequence, block.row, TILE_QUERIES);
    Reach reach = ROW_LISTS && params->row_blocks.reaches ? params->row_blocks.reaches[block.row_block]
                                                          : window_reach(&work_tile->sequence, rows);
    Range tiles = blocks_of(reach.any, TILE_KEYS);
    int tile = (uint32_t)work_tile->first / TILE_KEYS;
    uint32_t flags =
        covers(tiles, tile, 1) ? judge_block(params, work_tile, block.head, rows, reach.all, work_tile->first) : 0;
    if (!flags || (int)PASS != BACKWARD_FUSED_PASS) return flags;
    if (tile == tiles.end - 1) flags |= STEP_CLOSES_DQ;
    return flags | (tile == tiles.begin ? STEP_OPENS_DQ
                                        : semaphore_before(&params->row_blocks, block.row_block, tile) << flag_bits);
}
