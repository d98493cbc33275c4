// The two calls that build a block mask.
#include "promises.h"
#include "targets.h"

#include "core/operand.h"
#include "core/visible.h"

typedef struct {
    const exa_tensor *mask;
    const exa_block_mask *blocks;
    int64_t mixed;
} Arguments;

static exa_status run_build(const void *arguments, Attempt attempt) {
    const Arguments *a = arguments;
    return exa_build_block_mask(a->mask, a->blocks, context_as_passed(attempt));
}

static bool is_in_a_mixed_tile(const void *arguments, const int64_t index[EXA_MAX_RANK]) {
    return index[1] < ((const Arguments *)arguments)->mixed;
}

static bool build(const exa_tensor *mask, exa_block_mask blocks, int64_t mixed) {
    Arguments a = {errs() ? NULL : mask, as_passed(&blocks), mixed};
    if (given(&blocks.bits))
        return expect_promises(&(Trial){BUILD_BLOCK_MASK, &a, run_build, is_in_a_mixed_tile, {&blocks.bits}});
    return expect_promises(&(Trial){BUILD_BLOCK_MASK, &a, run_build, .outputs = {&blocks.tiles}});
}

static int64_t any_length(void) { return or_vast(one_in(3) ? ONE_OF(0, 1, 127, 128, 129, 256) : between(1, 270)); }

void fuzz_block_mask(void) {
    int64_t batch = or_vast(ONE_OF(1, 1, 2)), heads = or_vast(ONE_OF(1, 1, 2)), mixed = 0;
    exa_block_mask blocks = {.size = sizeof blocks, .queries = any_length(), .keys = any_length()};
    exa_tensor mask = new_input(EXA_BOOL, SHAPE(batch, heads, blocks.queries, blocks.keys));
    blocks.tiles = new_output(
        EXA_INT32, SHAPE(batch, heads, ceil_div(blocks.queries, EXA_MASK_TILE), ceil_div(blocks.keys, EXA_MASK_TILE)));
    if (errs()) blocks.keys = extreme_integer();
    if (!build(&mask, blocks, mixed)) return;

    for (int64_t n = 0; n < count_elements(&blocks.tiles); n++) {
        int64_t tile = get_integer(&blocks.tiles, n);
        EXPECT(tile == EXA_TILE_EMPTY || tile == EXA_TILE_FULL || tile == mixed,
               "mixed tiles are not numbered in order");
        mixed += tile == mixed;
    }
    blocks.bits = new_dense(EXA_INT32, SHAPE(mixed + between(0, 1), EXA_MASK_TILE, MASK_ROW_WORDS));
    may_spoil_entry(&blocks.tiles, EXA_TILE_EMPTY, count_elements(&blocks.bits) / MASK_TILE_WORDS - 1);
    build(&mask, blocks, mixed);
}
