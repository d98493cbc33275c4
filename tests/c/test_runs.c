// schedule/stream_k.h, put together as the decoding kernels do it: each block of each tile's keys is taken once, no two
// pieces share a room, and the kernel that combines them finds every piece of a tile.
#include "harness.h"

#include "schedule/stream_k.h"

#include <string.h>

enum { MOST_SEQUENCES = 9, MOST_TILES = 192, MOST_BLOCKS = 64, MOST_TEAMS = 40, MOST_MEMBERS = 8 };

typedef struct {
    int32_t taken[MOST_BLOCKS];
    int32_t partials, announced, first_partial;
} Tile;

static Tile tiles[MOST_SEQUENCES][MOST_TILES];
static bool rooms[2 * MOST_TEAMS * MOST_MEMBERS];

static Sequence random_sequence(void) {
    Sequence s = {.queries = (int32_t)ONE_OF(0, 1, 1, 2, 5, 12, 13),
                  .keys = (int32_t)ONE_OF(0, 1, 64, 65, between(0, 4000))};
    s.offset = s.keys - s.queries, s.high = clamp(s.offset + 1, -s.queries, s.keys);
    s.low = one_in(3) ? clamp(s.offset - between(0, 500), -s.queries, s.keys) : -s.queries;
    return s;
}

static void take_share(const StreamKOrder *order, Share share, int32_t team, int32_t member, Tile *tile) {
    for (int32_t block = share.blocks.begin; block < share.blocks.end; block++) tile->taken[block]++;
    int32_t room = partial_of_team(order, share.first_team, team, member), rank = tile->partials++;
    if (rank == 0) tile->announced = share.teams, tile->first_partial = room;
    EXPECT(share.teams == tile->announced && team - share.first_team == rank);
    if (share.teams == 1) return;
    EXPECT(order->splits && !rooms[room] && room / 2 == team * order->members + member);
    EXPECT(partial_of_split(order, tile->first_partial, rank) == room);
    rooms[room] = true;
}

static void run_team(const StreamKOrder *order, const Bundles *sequences, int32_t count, int32_t length, int32_t team) {
    for (int32_t n = 0, start = 0; n < count; start += (int32_t)(sequences[n].bundles * sequences[n].cost), n++) {
        Range bundles = bundles_in_run(&sequences[n], start, length, team);
        for (int32_t bundle = bundles.begin; bundle < bundles.end; bundle++) {
            Share share = share_of(order, &sequences[n], start + bundle * sequences[n].cost, length, team);
            EXPECT(!order->splits || share.blocks.end - share.blocks.begin <= length);
            for (int32_t member = 0; member < order->members && share.teams; member++)
                take_share(order, share, team, member, &tiles[n][bundle * order->members + member]);
        }
    }
}

static void expect_whole(const StreamKOrder *order, int32_t kv_heads, const Sequence *s, const Tile *its_tiles) {
    int64_t count = s->queries > order->most_queries
                        ? 0
                        : kv_heads * ceil_div((int64_t)s->queries * order->group, order->tile_rows);
    Range seen = s->queries ? blocks_of(keys_of_any(s, (Range){0, s->queries}), order->tile_keys) : (Range){0, 0};
    for (int32_t n = 0; n < MOST_TILES; n++) {
        EXPECT(its_tiles[n].partials == its_tiles[n].announced && (its_tiles[n].partials > 0) == (n < count));
        for (int32_t block = 0; block < MOST_BLOCKS; block++)
            EXPECT(its_tiles[n].taken[block] == (n < count && covers(seen, block, 1)));
    }
}

int main(void) {
    for (int trial = 0; trial < 2000; trial++) {
        describe("runs %d", trial);
        StreamKOrder order = {(int32_t)ONE_OF(16, 64),
                              (int32_t)ONE_OF(64, 128),
                              (int32_t)between(1, 16),
                              (int32_t)between(1, MOST_MEMBERS),
                              (int32_t)between(1, MOST_TEAMS),
                              12,
                              !one_in(4)};
        int32_t kv_heads = order.members * (int32_t)between(1, 2), count = (int32_t)between(1, MOST_SEQUENCES);
        Sequence sequences[MOST_SEQUENCES];
        Bundles bundles[MOST_SEQUENCES];
        uint32_t total = 0;
        for (int32_t n = 0; n < count; n++) {
            sequences[n] = random_sequence(), bundles[n] = bundles_of(&order, kv_heads, &sequences[n]);
            total += bundles[n].bundles * bundles[n].cost;
        }
        memset(tiles, 0, sizeof tiles), memset(rooms, 0, sizeof rooms);
        for (int32_t team = 0; team < order.teams; team++)
            run_team(&order, bundles, count, run_length(&order, total), team);
        for (int32_t n = 0; n < count; n++) expect_whole(&order, kv_heads, &sequences[n], tiles[n]);
    }
    return 0;
}
