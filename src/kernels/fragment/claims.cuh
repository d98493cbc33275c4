// From a claim to an item, in the order of core/schedule.h. A whole warp calls these.
#pragma once

#include "kernels/fragment/item.cuh"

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
