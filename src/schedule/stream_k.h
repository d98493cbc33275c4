// Stream-K: how a GPU's CTAs share the keys of sequences with few queries. It needs no kernel before it.
//
// A tile holds rows of all the heads of a group. A team of CTAs takes a bundle of tiles, one each, and walks the same
// keys together, which suits memory. All bundles are laid end to end, each as long as its cost, and that line is cut
// into equal runs, one for each team. A run can thus hold only two splits of bundles: one at each end.
#ifndef EXA_SCHEDULE_STREAM_K_H
#define EXA_SCHEDULE_STREAM_K_H

#include "schedule/steps.h"

enum {
    TILE_COST = 1,       // in blocks of keys; it comes first in a bundle
    SPLITTING_COST = 3,  // of writing partials and combining them
    SHORTEST_RUN = 2,    // shorter ones would cost more to combine than they save
    RANGED_QUERIES = 48, // up to so many, the rows' key ranges count towards the cost
};

typedef struct {
    uint32_t tiles;         // for each key head
    uint32_t bundles, cost; // of each
    Range blocks;
} Bundles;

// One thread finds them.
SHARED Range keys_in_reach(const Problem *p, const Sequence *s, int32_t batch, bool row_lists) {
    Range rows = {0, s->queries}, any = {INT32_MAX, 0};
    if (!row_lists || s->queries > RANGED_QUERIES || (!present(&p->key_start) && !present(&p->key_end)))
        return keys_of_any(s, rows);
    ROLLED_FOR (int32_t row = 0; row < s->queries; row++) {
        Range keys = keys_of_row(p, s, batch, row);
        if (keys.begin < keys.end) any.begin = min32(any.begin, keys.begin), any.end = max32(any.end, keys.end);
    }
    return any;
}

SHARED Bundles bundles_of(const StreamKOrder *order, int32_t kv_heads, const Sequence *s, Range keys) {
    Bundles all = {0, 0, TILE_COST, {0, 0}};
    if (s->queries == 0 || s->queries > order->most_queries) return all;
    all.tiles = ((uint32_t)s->queries * order->group + order->tile_rows - 1) / order->tile_rows;
    all.bundles = all.tiles * kv_heads / order->members;
    all.blocks = blocks_of(keys, order->tile_keys);
    all.cost += all.blocks.end - all.blocks.begin;
    return all;
}

// Under key_indices all tokens cost the same, and count as one sequence.
SHARED Bundles bundles_of_lists(const StreamKOrder *order, const Problem *p) {
    Range picks = {0, count_picks(p)};
    Bundles all = {((uint32_t)order->group + order->tile_rows - 1) / order->tile_rows, 0, TILE_COST,
                   blocks_of(picks, order->tile_keys)};
    all.bundles = (uint32_t)count_tokens(p) * (all.tiles * p->kv_heads / order->members), all.cost += all.blocks.end;
    return all;
}

// Bundles that are all as long as the `longest` are better left whole, if the runs then grow only a little.
SHARED int32_t run_length(const StreamKOrder *order, uint32_t total_cost, uint32_t longest) {
    uint32_t even = max32((int32_t)((total_cost + order->teams - 1) / order->teams), SHORTEST_RUN);
    uint32_t whole = (even + longest - 1) / longest * longest;
    return (int32_t)(total_cost % longest == 0 && whole - even <= (uint32_t)min32(SPLITTING_COST, (int32_t)even / 8)
                         ? whole
                         : even);
}

// Those of a sequence's bundles that meet a team's run. The sequence starts at `start`.
SHARED Range bundles_in_run(const Bundles *all, int32_t start, int32_t length, int32_t team) {
    uint32_t from = max32(team * length - start, 0), to = max32((team + 1) * length - start, 0);
    Range bundles = {(int32_t)(from / all->cost), (int32_t)((to + all->cost - 1) / all->cost)};
    bundles.end = min32(bundles.end, (int32_t)all->bundles);
    return bundles;
}

typedef struct {
    Range blocks;
    int32_t first_team, teams; // that hold a split of the bundle; no teams if this one has none
} Share;

// What a team does of a bundle that starts at `start` and meets its run.
SHARED Share share_of(const StreamKOrder *order, const Bundles *all, uint32_t start, uint32_t length, int32_t team) {
    Share share = {all->blocks, (int32_t)(start / length), 1};
    if (!order->splits) {
        share.teams = share.first_team == team;
        return share;
    }
    int32_t from = (int32_t)(team * length - start) - TILE_COST;
    Range mine = {all->blocks.begin + from, all->blocks.begin + from + (int32_t)length};
    share.blocks = intersect(all->blocks, mine);
    share.teams = (int32_t)((start + all->cost - 1) / length) - share.first_team + 1;
    return share;
}

// Each CTA has two partials: the one that its run starts with, and the one that starts a bundle.
SHARED int32_t partial_of_team(const StreamKOrder *order, int32_t first_team, int32_t team, int32_t member) {
    return 2 * (team * order->members + member) + (team == first_team);
}

// Completes a work tile that has its sequence, with a CTA's share of a bundle. Returns false if the CTA has none.
// `indexed` is the problem if it has key_indices, and the tile then needs no sequence.
SHARED bool take_share(const StreamKOrder *order, const Bundles *all, uint32_t bundle, int32_t start, int32_t length,
                       uint32_t cta, const Partials *recorded, const Problem *indexed, WorkTile *tile) {
    int32_t team = (int32_t)(cta / order->members), member = (int32_t)(cta % order->members);
    uint32_t number = bundle * order->members + member;
    Share share = share_of(order, all, start + bundle * all->cost, length, team);
    tile->head = (int32_t)(number / all->tiles), tile->first = (int32_t)(number % all->tiles) * order->tile_rows;
    if (indexed && !describe_list(indexed, order->group, tile->head, tile->first, tile)) return false;
    tile->blocks = share.blocks;
    tile->partial = share.teams > 1 ? partial_of_team(order, share.first_team, team, member) : -1;
    if (recorded && tile->partial >= 0)
        record_partial(recorded, tile, partial_of_team(order, share.first_team, share.first_team, member),
                       team - share.first_team, share.teams);
    return share.teams;
}

#endif
