// Block masks, as an attention call reads them and as exa_build_block_mask fills them.
#include "core/check.h"

#include "core/visible.h"

#include <inttypes.h>

enum { BITS_ALIGNMENT = 16 };

static exa_status check_bits(Call *call, const char *name, uint8_t traits, const exa_tensor *bits, TileMask *mask) {
    Role role = {name, INT32, traits, {MIXED_TILES, TILE_ROWS, ROW_WORDS}};
    View view = {0};
    TRY(exa_check_tensor(call, &role, -1, bits, &view));
    mask->bits = (uint32_t *)view.data, mask->mixed = call->sizes[MIXED_TILES], mask->rows = EXA_MASK_TILE;
    if (mask->mixed == 0) return EXA_OK;
    bool tiles_adjoin = mask->mixed == 1 || view.stride[HEAD] == MASK_TILE_WORDS;
    if (!tiles_adjoin || view.stride[ROW] != MASK_ROW_WORDS || view.stride[COLUMN] != 1)
        return exa_fail(EXA_INVALID_VALUE, "%s has strides %s, but must be dense", name,
                        exa_tuple_text(bits->strides, bits->rank).text);
    if ((uintptr_t)bits->data % BITS_ALIGNMENT)
        return exa_fail(EXA_INVALID_VALUE, "%s has data at %p, but must be aligned to %d bytes", name, bits->data,
                        BITS_ALIGNMENT);
    return EXA_OK;
}

static void fix_tile_counts(Call *call, const exa_block_mask *blocks) {
    fix_size(call, QUERY_TILES, ceil_div(blocks->queries, EXA_MASK_TILE), "its queries");
    fix_size(call, KEY_TILES, ceil_div(blocks->keys, EXA_MASK_TILE), "its keys");
}

static exa_status refuse_shape(const char *name, const exa_block_mask *blocks, int32_t queries, int32_t keys) {
    return exa_fail(EXA_INVALID_VALUE,
                    "%s is built for %" PRId64 " queries and %" PRId64 " keys, but this call has %d and %d", name,
                    blocks->queries, blocks->keys, queries, keys);
}

exa_status exa_check_block_mask(Call *call, const exa_block_mask *blocks, Problem *p) {
    bool keys_fit = p->packed ? blocks->keys >= 0 && blocks->keys < EXA_MAX_LENGTH : blocks->keys == p->keys;
    if (blocks->queries != p->queries || !keys_fit) return refuse_shape("block_mask", blocks, p->queries, p->keys);
    fix_tile_counts(call, blocks);
    Role tiles = {"block_mask.tiles",
                  INT32,
                  REQUIRED | SHARES_PLANES,
                  {p->packed ? ONE_SEQUENCE : SEQUENCES, HEADS, QUERY_TILES, KEY_TILES}};
    TRY(exa_check_tensor(call, &tiles, -1, &blocks->tiles, &p->tile_mask.tiles));
    TRY(check_bits(call, "block_mask.bits", 0, &blocks->bits, &p->tile_mask));
    p->max_keys = (int32_t)min64(p->max_keys, blocks->keys);
    if (!has_elements(&blocks->tiles)) p->tile_mask = (TileMask){0};
    return EXA_OK;
}

exa_status exa_check_mask_job(Call *call, const exa_tensor *mask, const exa_block_mask *blocks, MaskJob *job) {
    static const Role dense = {"mask", BOOLEAN, REQUIRED, {SEQUENCES, HEADS, QUERIES, POSITIONS}};
    if (!mask) return exa_fail(EXA_INVALID_VALUE, "mask is NULL, but must point to a tensor");
    *job = (MaskJob){.writes_bits = given(&blocks->bits)};
    TRY(exa_check_tensor(call, &dense, -1, mask, &job->mask));
    job->device = call->device;
    job->batch = (int32_t)call->sizes[SEQUENCES], job->heads = (int32_t)call->sizes[HEADS];
    job->queries = (int32_t)call->sizes[QUERIES], job->keys = (int32_t)call->sizes[POSITIONS];
    TRY(exa_check_planes("mask", job->batch, job->heads));
    if (blocks->queries != job->queries || blocks->keys != job->keys)
        return refuse_shape("blocks", blocks, job->queries, job->keys);

    fix_tile_counts(call, blocks);
    int64_t count = (int64_t)job->batch * job->heads * call->sizes[QUERY_TILES] * call->sizes[KEY_TILES];
    if (count > INT32_MAX)
        return exa_fail(EXA_INVALID_VALUE, "mask has %" PRId64 " tiles, but must have at most %d", count, INT32_MAX);
    Role tiles = {"blocks.tiles",
                  INT32,
                  job->writes_bits ? REQUIRED : REQUIRED | WRITTEN,
                  {SEQUENCES, HEADS, QUERY_TILES, KEY_TILES}};
    TRY(exa_check_tensor(call, &tiles, -1, &blocks->tiles, &job->tile_mask.tiles));
    return check_bits(call, "blocks.bits", WRITTEN, &blocks->bits, &job->tile_mask);
}
