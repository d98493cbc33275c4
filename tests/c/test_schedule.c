// schedule/tiles.h, put together as the GPU kernels do it: every tile is claimed once, both kinds of sweep cover each
// visible pair once, and the ordered sums of dQ finish however few CTAs are resident.
#include "scene.h"

#include "core/check.h"
#include "schedule/tiles.h"

#include <string.h>

enum { MOST_ROW_BLOCKS = 256, MOST_WORK_TILES = 1024, MOST_STEPS = 64, MOST_BLOCKS = 6, WORDS = 2 };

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
    int32_t semaphore;
    bool used, closed;
} RowBlock;

typedef struct {
    int32_t row_block, semaphore;
    bool opens, closes;
} Step;

typedef struct {
    int32_t tile, count, done;
    Step steps[MOST_STEPS];
} WorkTile;

static Problem p;
static Scene scene;
static int32_t tile_queries, tile_keys, split_bits;
static RowBlock row_blocks[MOST_ROW_BLOCKS];
static WorkTile work_tiles[MOST_WORK_TILES];
static int32_t work_tile_count;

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

// The sweep that keeps queries. It also lists the row block's contributors, and narrows its reach to them.
static void sweep_keys(const Sequence *s, int32_t batch, int32_t head, Range rows, RowBlock *row_block) {
    Reach reach = reach_of(s, batch, rows);
    Range blocks = blocks_of(reach.any, tile_keys), found = {INT32_MAX, 0};
    for (int32_t first = 0; first < s->keys; first += tile_keys) {
        int32_t tile = first / tile_keys, kind = mask_kind(s, batch, head, rows, first);
        bool runs = covers(blocks, tile, 1) && kind != EXA_TILE_EMPTY;
        expect_verdict(s, batch, head, rows, first, runs, kind == TILE_MIXED || !covers(reach.all, first, tile_keys));
        if (!runs) continue;
        row_block->contributors[tile / 32] |= 1U << tile % 32;
        found = (Range){min32(found.begin, first), first + tile_keys};
    }
    row_block->reach = (Reach){intersect(reach.any, found), reach.all};
}

static RowBlock *row_block_of(const Sequence *s, int32_t batch, int32_t head, int32_t block) {
    int32_t within = first_row_block(&p, batch, s->q_start, tile_queries) + block;
    EXPECT(within < row_blocks_per_head(&p, tile_queries) && sequence_of_row_block(&p, within, tile_queries) == batch);
    return &row_blocks[head * row_blocks_per_head(&p, tile_queries) + within];
}

static void preprocess(void) {
    memset(row_blocks, 0, sizeof row_blocks);
    EXPECT(p.heads * row_blocks_per_head(&p, tile_queries) <= MOST_ROW_BLOCKS);
    for (int32_t plane = 0; plane < p.batch * p.heads; plane++) {
        int32_t batch = plane / p.heads, head = plane % p.heads;
        Sequence s = sequence_at(&p, batch);
        for (int32_t top = 0; top < s.queries; top += tile_queries) {
            RowBlock *row_block = row_block_of(&s, batch, head, top / tile_queries);
            EXPECT_THAT(!row_block->used, "two blocks share a slot");
            row_block->used = true;
            sweep_keys(&s, batch, head, rows_of_block(&s, top, tile_queries), row_block);
        }
    }
}

// The sweep that keeps a tile of keys: from the last rows down, through all the heads of the group.
static void add_item(const Sequence *s, int32_t batch, int32_t key_head, int32_t tile, int32_t split) {
    EXPECT(work_tile_count < MOST_WORK_TILES);
    WorkTile *work_tile = &work_tiles[work_tile_count++];
    work_tile->tile = tile, work_tile->count = work_tile->done = 0;
    int32_t first = tile * tile_keys, group = p.heads / p.kv_heads;
    Range blocks = blocks_of(rows_of_any(s, (Range){first, min32(first + tile_keys, s->keys)}), tile_queries);
    blocks = blocks_of_split(blocks, split, split_bits);
    for (int32_t n = 0; n < (blocks.end - blocks.begin) * group; n++) {
        int32_t block = (int32_t)block_of_split(blocks.end - 1 - n / group, split, split_bits),
                head = key_head * group + n % group;
        const RowBlock *row_block = row_block_of(s, batch, head, block);
        Range tiles = blocks_of(row_block->reach.any, tile_keys),
              rows = rows_of_block(s, block * tile_queries, tile_queries);
        if (!covers(tiles, tile, 1) || mask_kind(s, batch, head, rows, first) == EXA_TILE_EMPTY) continue;
        Step step = {(int32_t)(row_block - row_blocks), 0, tile == tiles.begin, tile == tiles.end - 1};
        if (!step.opens)
            step.semaphore = 1 + previous_contributor(scene.mask.type ? row_block->contributors : NULL, tile);
        EXPECT(work_tile->count < MOST_STEPS);
        work_tile->steps[work_tile->count++] = step;
    }
}

// Ragged calls take one sequence after another, as here; test_claims covers planes of several sequences.
static void list_items(void) {
    work_tile_count = 0;
    TileOrder order = random_order(p.kv_heads, 1);
    for (int32_t batch = 0; batch < p.batch; batch++) {
        Sequence s = sequence_at(&p, batch);
        int32_t tiles = (int32_t)ceil_div(s.keys, tile_keys),
                section = planes_in_section(&order, p.kv_heads, s.queries);
        for (int32_t claim = 0; claim < p.kv_heads * tiles; claim++) {
            TilePlace place = place_of_claim(&order, claim, p.kv_heads, tiles, section);
            for (int32_t split = 0; split < 1 << split_bits; split++)
                add_item(&s, batch, place.plane, place.tile, split);
        }
    }
}

// Returns false if the work tile's next step has to wait for its turn.
static bool advance(WorkTile *work_tile) {
    Step step = work_tile->steps[work_tile->done];
    RowBlock *row_block = &row_blocks[step.row_block];
    if (!step.opens && row_block->semaphore != step.semaphore) return false;
    uint32_t *word = &row_block->contributors[work_tile->tile / 32], bit = 1U << work_tile->tile % 32;
    EXPECT(!row_block->closed && step.opens == (row_block->semaphore == 0));
    EXPECT_THAT((*word & (2 * bit - 1)) == bit, "a tile adds twice, out of order, or where the other sweep has none");
    *word &= ~bit;
    row_block->semaphore = work_tile->tile + 1, row_block->closed = step.closes;
    work_tile->done++;
    return true;
}

// Resident blocks claim work tiles by counting, and run in any order.
static void sum_in_turns(int32_t resident) {
    WorkTile *held[MOST_BLOCKS] = {0};
    int32_t claims = 0;
    for (bool moved = true; moved;) {
        moved = false;
        for (int32_t n = 0, start = (int32_t)between(0, resident - 1); n < resident && !moved; n++) {
            WorkTile **work_tile = &held[(start + n) % resident];
            if (*work_tile && (*work_tile)->done < (*work_tile)->count) moved = advance(*work_tile);
            else if (claims < work_tile_count) *work_tile = &work_tiles[claims++], moved = true;
        }
    }
    for (int32_t n = 0; n < work_tile_count; n++)
        EXPECT_THAT(work_tiles[n].done == work_tiles[n].count, "item %d waits for ever", n);
    for (const RowBlock *row_block = row_blocks; row_block < row_blocks + MOST_ROW_BLOCKS; row_block++) {
        EXPECT_THAT(!row_block->contributors[0] && !row_block->contributors[1], "a tile never added to its dQ");
        EXPECT(row_block->closed == (row_block->reach.any.begin < row_block->reach.any.end));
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
        split_bits = (int32_t)ONE_OF(0, 0, 1, 3);
        preprocess();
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
