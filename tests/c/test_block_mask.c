// exa_build_block_mask against the mask itself, and the block masks that are refused.
#include "scene.h"

#include "core/view.h"

// Checks one tile's entry and bits, and returns the entry.
static int64_t check_tile(const exa_tensor *mask, const exa_block_mask *blocks, Index tile) {
    int64_t entry = (int64_t)get(&blocks->tiles, tile), kept = 0;
    int64_t top = tile.i[2] * EXA_MASK_TILE, left = tile.i[3] * EXA_MASK_TILE;
    int64_t rows = min64(blocks->queries - top, EXA_MASK_TILE), keys = min64(blocks->keys - left, EXA_MASK_TILE);
    EXPECT(entry < blocks->bits.shape[0]);
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < keys; j++) {
            bool keeps = get(mask, AT(tile.i[0], tile.i[1], top + i, left + j)) != 0;
            kept += keeps;
            if (entry >= 0) EXPECT(((int64_t)get(&blocks->bits, AT(0, entry, i, j / 32)) >> j % 32 & 1) == keeps);
        }
    EXPECT(kept == 0 ? entry == EXA_TILE_EMPTY : kept == rows * keys ? entry == EXA_TILE_FULL : entry >= 0);
    return entry;
}

static void test_tiles_and_bits(void) {
    for (int seed = 0; seed < 40; seed++) {
        describe("mask %d", seed);
        seed_random((uint64_t)seed);
        Scene s;
        Recipe recipe = {
            EXA_FLOAT32, 2, 2, 1, between(0, 400), between(0, 400), 1, 1, BLOCK_MASK | (seed % 2 ? STRIDED : 0)};
        make_scene(&s, recipe);
        const exa_tensor *tiles = &s.block_mask.tiles;
        uint64_t numbers = 0;
        for (int64_t n = 0; n < count_elements(tiles); n++) {
            int64_t entry = check_tile(&s.mask, &s.block_mask, nth_index(tiles, n));
            if (entry >= 0) numbers |= (uint64_t)1 << entry;
        }
        EXPECT_THAT(__builtin_popcountll(numbers) == s.block_mask.bits.shape[0], "mixed tiles share a number");
        free_all_memory();
    }
}

static Scene s;
static exa_context context;

#define REFUSES(call, status, start, change)                                                                           \
    (s = valid, change, EXPECT_FAILURE(call, status, start), EXPECT(outputs_are_poisoned(&valid)))
#define BUILD exa_build_block_mask(&s.mask, &s.block_mask, NULL)
#define ATTEND exa_forward(&s.problem, &context)

static void test_refusals(void) {
    describe("bad block masks");
    make_scene(&s, (Recipe){EXA_FLOAT32, 3, 3, 1, 200, 300, 8, 8, BLOCK_MASK});
    context = with_workspace((exa_context){0}, &s.problem, NULL);
    Scene valid = s;
    exa_block_mask *blocks = &s.block_mask;
    EXPECT_FAILURE(exa_build_block_mask(NULL, blocks, NULL), EXA_INVALID_VALUE, "mask is NULL");
    EXPECT_FAILURE(exa_build_block_mask(&s.mask, NULL, NULL), EXA_INVALID_VALUE, "blocks is NULL");
    REFUSES(BUILD, EXA_INVALID_TYPE, "mask has type", s.mask.type = EXA_INT32);
    REFUSES(BUILD, EXA_INVALID_VALUE, "mask has rank", s.mask.rank = 2);
    REFUSES(BUILD, EXA_INVALID_VALUE, "blocks is built for", blocks->keys++);
    REFUSES(BUILD, EXA_INVALID_VALUE, "blocks.tiles has shape", blocks->tiles.shape[3]++);
    REFUSES(BUILD, EXA_INVALID_VALUE, "blocks.tiles is missing", blocks->tiles = (exa_tensor){0});
    REFUSES(BUILD, EXA_INVALID_VALUE, "blocks.tiles holds", blocks->bits.shape[0]--);
    REFUSES(BUILD, EXA_INVALID_VALUE, "blocks.bits at", s.mask.data = blocks->bits.data);

    REFUSES(ATTEND, EXA_INVALID_VALUE, "block_mask.size", blocks->size = 0);
    REFUSES(ATTEND, EXA_INVALID_VALUE, "block_mask is built for", blocks->queries--);
    REFUSES(ATTEND, EXA_INVALID_VALUE, "block_mask is built for", blocks->keys++);
    REFUSES(ATTEND, EXA_INVALID_VALUE, "mask is given together with block_mask", s.problem.mask = s.mask);
    REFUSES(ATTEND, EXA_INVALID_TYPE, "block_mask.tiles has type", blocks->tiles.type = EXA_INT64);
    REFUSES(ATTEND, EXA_INVALID_VALUE, "block_mask.tiles has shape", blocks->tiles.shape[0] = 2);
    REFUSES(ATTEND, EXA_INVALID_VALUE, "block_mask.tiles has shape", blocks->tiles.shape[2] = 1);
    REFUSES(ATTEND, EXA_INVALID_VALUE, "block_mask.tiles holds", blocks->bits = (exa_tensor){0});
    REFUSES(ATTEND, EXA_INVALID_VALUE, "block_mask.bits has shape", blocks->bits.shape[1] = 64);
    REFUSES(ATTEND, EXA_INVALID_VALUE, "block_mask.bits has strides", blocks->bits.strides[1] = 8);
    REFUSES(ATTEND, EXA_INVALID_VALUE, "block_mask.bits has data", blocks->bits.data = (char *)blocks->bits.data + 4);
    REFUSES(ATTEND, EXA_INVALID_VALUE, "block_mask.tiles holds -3", set(&blocks->tiles, AT(2, 2, 1, 2), -3));
}

int main(void) {
    require_instruction_set();
    test_tiles_and_bits();
    test_refusals();
    return 0;
}
