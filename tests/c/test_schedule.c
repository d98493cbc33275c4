// schedule/tiles.h, put together as the GPU kernels do it: every tile is claimed once, both kinds of sweep cover each
// visible pair once, and the ordered sums of dQ finish however few blocks are resident.
#include "scene.h"

#include "core/check.h"
#include "schedule/tiles.h"

#include <string.h>

enum { MOST_SLOTS = 256, MOST_ITEMS = 1024, MOST_STEPS = 64, MOST_BLOCKS = 6, WORDS = 2 };

static TileOrder random_order(int32_t heads, int32_t unit) {
    return (TileOrder){.heads = heads,
                       .section_rows = (int32_t)ONE_OF(0, 100, 1000, 1 << 20),
                       .section_unit = unit,
                       .fewest_units = (int32_t)between(1, 8)};
}

static void test_claims(void) {
    for (int trial = 0; trial < 3000; trial++) {
        describe("claims %d", trial);
        int32_t unit = (int32_t)between(1, 4), planes = unit * (int32_t)between(1, 25), tiles = (int32_t)between(1, 9);
        TileOrder order = random_order(planes, unit);
        order.descending = one_in(2);
        int32_t section = planes_in_section(&order, planes, (int32_t)between(0, 500)), taken[100] = {0};
        EXPECT(section % unit == 0 && section <= planes);
        for (int32_t claim = 0; claim < planes * tiles; claim++) {
            TilePlace place = place_of_claim(&order, claim, planes, tiles, section);
            EXPECT(place.plane >= 0 && place.plane < planes && taken[place.plane] < tiles);
            int32_t rank = taken[place.plane]++;
            EXPECT(place.tile == (order.descending ? tiles - 1 - rank : rank));
        }
    }
}

static void test_previous_contributor(void) {
    for (int trial = 0; trial < 300; trial++) {
        uint32_t words[8] = {0};
        for (int32_t tile = (int32_t)between(0, 40), last = -1; tile < 256;
             last = tile, tile += (int32_t)between(1, 70)) {
            words[tile / 32] |= 1U << tile % 32;
            EXPECT(last < 0 || previous_contributor(words, tile) == last);
        }
    }
}

// A block of queries of one head, as the backward pass keeps it.
typedef struct {
    Reach reach;
    uint32_t contributors[WORDS];
    int32_t turn;
    bool used, closed;
} Slot;

typedef struct {
    int32_t slot, turn;
    bool opens, closes;
} Step;

typedef struct {
    int32_t tile, count, done;
    Step steps[MOST_STEPS];
} Item;

static Problem p;
static Scene scene;
static int32_t tile_queries, tile_keys, part_bits;
static Slot slots[MOST_SLOTS];
static Item items[MOST_ITEMS];
static int32_t item_count;

static int32_t mask_kind(const Sequence *s, int32_t batch, int32_t head, Range rows, int32_t key) {
    return present(&p.tile_mask.tiles) ? mask_class(&p.tile_mask, s, batch, head, rows, key) : EXA_TILE_FULL;
}

static Reach reach_of(const Sequence *s, int32_t batch, Range rows) {
    if (!present(&p.key_start) && !present(&p.key_end)) return window_reach(s, rows);
    Reach reach = {{INT32_MAX, 0}, {0, INT32_MAX}};
    for (int32_t row = rows.begin; row < rows.end; row++) {
        Range keys = keys_of_row(&p, s, batch, row);
        reach.all = intersect(reach.all, keys);
        if (keys.begin < keys.end)
            reach.any = (Range){min32(reach.any.begin, keys.begin), max32(reach.any.end, keys.end)};
    }
    return reach;
}

// A tile that is skipped holds no visible pair, and one that runs without its edge mask holds no hidden one.
static void expect_verdict(const Sequence *s, int32_t batch, int32_t head, Range rows, int32_t first, bool runs,
                           bool edge) {
    if (runs && edge) return;
    for (int32_t row = rows.begin; row < rows.end; row++) {
        Range keys = keys_of_row(&p, s, batch, row);
        for (int32_t key = first; key < first + tile_keys; key++) {
            bool visible = covers(keys, key, 1);
            if (visible && scene.mask.type) visible = get(&scene.mask, AT(batch, head, s->q_start + row, key)) != 0;
            EXPECT(visible == runs);
        }
    }
}

// The sweep that keeps queries. It also lists the slot's contributors, and narrows its reach to them.
static void sweep_keys(const Sequence *s, int32_t batch, int32_t head, Range rows, Slot *slot) {
    Reach reach = reach_of(s, batch, rows);
    Range blocks = blocks_of(reach.any, tile_keys), found = {INT32_MAX, 0};
    for (int32_t first = 0; first < s->keys; first += tile_keys) {
        int32_t tile = first / tile_keys, kind = mask_kind(s, batch, head, rows, first);
        bool runs = covers(blocks, tile, 1) && kind != EXA_TILE_EMPTY;
        expect_verdict(s, batch, head, rows, first, runs, kind == TILE_MIXED || !covers(reach.all, first, tile_keys));
        if (!runs) continue;
        slot->contributors[tile / 32] |= 1U << tile % 32;
        found = (Range){min32(found.begin, first), first + tile_keys};
    }
    slot->reach = (Reach){intersect(reach.any, found), reach.all};
}

static Slot *slot_of(const Sequence *s, int32_t batch, int32_t head, int32_t block) {
    int32_t within = first_slot(&p, batch, s->q_start, tile_queries) + block;
    EXPECT(within < slots_per_head(&p, tile_queries) && sequence_of_slot(&p, within, tile_queries) == batch);
    return &slots[head * slots_per_head(&p, tile_queries) + within];
}

static void fill_slots(void) {
    memset(slots, 0, sizeof slots);
    EXPECT(p.heads * slots_per_head(&p, tile_queries) <= MOST_SLOTS);
    for (int32_t plane = 0; plane < p.batch * p.heads; plane++) {
        int32_t batch = plane / p.heads, head = plane % p.heads;
        Sequence s = sequence_at(&p, batch);
        for (int32_t top = 0; top < s.queries; top += tile_queries) {
            Slot *slot = slot_of(&s, batch, head, top / tile_queries);
            EXPECT_THAT(!slot->used, "two blocks share a slot");
            slot->used = true;
            sweep_keys(&s, batch, head, rows_of_block(&s, top, tile_queries), slot);
        }
    }
}

// The sweep that keeps a tile of keys: from the last rows down, through all the heads of the group.
static void add_item(const Sequence *s, int32_t batch, int32_t key_head, int32_t tile, int32_t part) {
    EXPECT(item_count < MOST_ITEMS);
    Item *item = &items[item_count++];
    item->tile = tile, item->count = item->done = 0;
    int32_t first = tile * tile_keys, group = p.heads / p.kv_heads;
    Range blocks = blocks_of(rows_of_any(s, (Range){first, min32(first + tile_keys, s->keys)}), tile_queries);
    blocks = blocks_of_part(blocks, part, part_bits);
    for (int32_t n = 0; n < (blocks.end - blocks.begin) * group; n++) {
        int32_t block = (int32_t)block_of_part(blocks.end - 1 - n / group, part, part_bits),
                head = key_head * group + n % group;
        const Slot *slot = slot_of(s, batch, head, block);
        Range tiles = blocks_of(slot->reach.any, tile_keys),
              rows = rows_of_block(s, block * tile_queries, tile_queries);
        if (!covers(tiles, tile, 1) || mask_kind(s, batch, head, rows, first) == EXA_TILE_EMPTY) continue;
        Step step = {(int32_t)(slot - slots), 0, tile == tiles.begin, tile == tiles.end - 1};
        if (!step.opens) step.turn = 1 + previous_contributor(scene.mask.type ? slot->contributors : NULL, tile);
        EXPECT(item->count < MOST_STEPS);
        item->steps[item->count++] = step;
    }
}

// Ragged calls take one sequence after another, as here; test_claims covers planes of several sequences.
static void list_items(void) {
    item_count = 0;
    TileOrder order = random_order(p.kv_heads, 1);
    for (int32_t batch = 0; batch < p.batch; batch++) {
        Sequence s = sequence_at(&p, batch);
        int32_t tiles = (int32_t)ceil_div(s.keys, tile_keys),
                section = planes_in_section(&order, p.kv_heads, s.queries);
        for (int32_t claim = 0; claim < p.kv_heads * tiles; claim++) {
            TilePlace place = place_of_claim(&order, claim, p.kv_heads, tiles, section);
            for (int32_t part = 0; part < 1 << part_bits; part++) add_item(&s, batch, place.plane, place.tile, part);
        }
    }
}

// Returns false if the item's next step has to wait for its turn.
static bool advance(Item *item) {
    Step step = item->steps[item->done];
    Slot *slot = &slots[step.slot];
    if (!step.opens && slot->turn != step.turn) return false;
    uint32_t *word = &slot->contributors[item->tile / 32], bit = 1U << item->tile % 32;
    EXPECT(!slot->closed && step.opens == (slot->turn == 0));
    EXPECT_THAT((*word & (2 * bit - 1)) == bit, "a tile adds twice, out of order, or where the other sweep has none");
    *word &= ~bit;
    slot->turn = item->tile + 1, slot->closed = step.closes;
    item->done++;
    return true;
}

// Resident blocks claim items by counting, and run in any order.
static void sum_in_turns(int32_t resident) {
    Item *held[MOST_BLOCKS] = {0};
    int32_t claims = 0;
    for (bool moved = true; moved;) {
        moved = false;
        for (int32_t n = 0, start = (int32_t)between(0, resident - 1); n < resident && !moved; n++) {
            Item **item = &held[(start + n) % resident];
            if (*item && (*item)->done < (*item)->count) moved = advance(*item);
            else if (claims < item_count) *item = &items[claims++], moved = true;
        }
    }
    for (int32_t n = 0; n < item_count; n++) EXPECT_THAT(items[n].done == items[n].count, "item %d waits for ever", n);
    for (const Slot *slot = slots; slot < slots + MOST_SLOTS; slot++) {
        EXPECT_THAT(!slot->contributors[0] && !slot->contributors[1], "a tile never added to its dQ");
        EXPECT(slot->closed == (slot->reach.any.begin < slot->reach.any.end));
    }
}

// What a GPU call cannot refuse. Packed offsets are made to rise before any of this runs.
static void spoil_lengths(void) {
    const exa_problem *given = &scene.problem;
    const exa_tensor *lists[] = {&given->q_lengths, &given->kv_lengths, &given->sequence_offsets};
    for (size_t n = 0; n < COUNT(lists); n++)
        if (lists[n]->type) set(lists[n], AT(0, 0, 0, 0), (double)ONE_OF(INT32_MIN, -1, 5000, INT32_MAX));
}

static void test_sweeps(void) {
    const uint32_t positions =
        CAUSAL | WINDOW | OFFSET | SEQUENCE_OFFSETS | Q_LENGTHS | KV_LENGTHS | PACKED | KEY_RANGE | BLOCK_MASK;
    for (int trial = 0; trial < 400; trial++) {
        Recipe r = {EXA_FLOAT16,
                    between(1, 3),
                    2,
                    between(1, 2),
                    between(1, 600),
                    between(1, 700),
                    1,
                    1,
                    random_options() & positions};
        describe("sweeps %d: options %#x", trial, (unsigned)r.options);
        make_scene(&scene, r);
        Operand operands[PROBLEM_OPERANDS];
        EXPECT_OK(exa_check_problem(&(Call){.operands = operands}, &scene.problem, NULL, &p));
        if (one_in(4)) spoil_lengths();
        tile_queries = (int32_t)ONE_OF(64, 128, 192), tile_keys = (int32_t)ONE_OF(64, 128);
        part_bits = (int32_t)ONE_OF(0, 0, 1, 3);
        fill_slots();
        list_items();
        sum_in_turns((int32_t)between(1, MOST_BLOCKS));
        free_all_memory();
    }
}

int main(void) {
    test_claims();
    test_previous_contributor();
    test_sweeps();
    return 0;
}
