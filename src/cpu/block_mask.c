// Cutting a boolean mask into tiles.
#include <string.h>

#include "core/error.h"
#include "core/visible.h"
#include "cpu/row_passes.h"

enum { WORD_BITS = 32 };

typedef struct {
    int32_t batch, head, row, key; // of the tile's first element
    int32_t *entry;                // in the table of tiles
} TilePlace;

static int64_t tiles_across(const MaskJob *job) { return ceil_div(job->keys, EXA_MASK_TILE); }
static int64_t tiles_down(const MaskJob *job) { return ceil_div(job->queries, EXA_MASK_TILE); }

static TilePlace tile_place(const MaskJob *job, int64_t index) {
    int64_t across = index % tiles_across(job), down = index / tiles_across(job) % tiles_down(job);
    int64_t plane = index / tiles_across(job) / tiles_down(job), batch = plane / job->heads, head = plane % job->heads;
    return (TilePlace){(int32_t)batch, (int32_t)head, (int32_t)down * EXA_MASK_TILE, (int32_t)across * EXA_MASK_TILE,
                       (int32_t *)element(&job->tile_mask.tiles, batch, head, down, across)};
}

// Bit n says whether byte n is true.
static uint32_t pack_eight(const char *bytes) {
    const uint64_t low_bits = 0x7F7F7F7F7F7F7F7FULL;
    const uint64_t gather = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? 0x0102040810204080ULL : 0x8040201008040201ULL;
    uint64_t word = 0;
    memcpy(&word, bytes, sizeof word);
    uint64_t ones = ((((word & low_bits) + low_bits) | word) & ~low_bits) >> 7;
    return (uint32_t)(ones * gather >> 56);
}

static uint32_t pack_word(const char *bytes, int64_t stride, int32_t count) {
    if (stride == 1 && count == WORD_BITS)
        return pack_eight(bytes) | pack_eight(bytes + 8) << 8 | pack_eight(bytes + 16) << 16 |
               pack_eight(bytes + 24) << 24;
    uint32_t word = 0;
    for (int32_t i = 0; i < count; i++) word |= (uint32_t)(bytes[i * stride] != 0) << i;
    return word;
}

// Returns EXA_TILE_EMPTY, EXA_TILE_FULL or TILE_MIXED. Bits outside the mask are clear, and do not count.
static int32_t pack_tile(const MaskJob *job, TilePlace place, uint32_t bits[MASK_TILE_WORDS]) {
    int32_t rows = min32(job->queries - place.row, EXA_MASK_TILE), keys = min32(job->keys - place.key, EXA_MASK_TILE);
    int64_t stride = job->mask.stride[COLUMN];
    uint32_t kept = 0, dropped = 0;
    memset(bits, 0, MASK_TILE_WORDS * sizeof(uint32_t));
    for (int32_t row = 0; row < rows; row++) {
        const char *bytes = element(&job->mask, place.batch, place.head, place.row + row, place.key);
        for (int32_t key = 0; key < keys; key += WORD_BITS) {
            int32_t count = min32(keys - key, WORD_BITS);
            uint32_t word = pack_word(bytes + key * stride, stride, count);
            bits[row * MASK_ROW_WORDS + key / WORD_BITS] = word;
            kept |= word, dropped |= word ^ (~0U >> (WORD_BITS - count));
        }
    }
    if (!kept) return EXA_TILE_EMPTY;
    return dropped ? TILE_MIXED : EXA_TILE_FULL;
}

static uint32_t *tile_bits(const MaskJob *job, int64_t tile) {
    return mask_words(&job->tile_mask, (int32_t)tile, 0, 0);
}

// The bits pass through the stack, so that the pages of empty and full tiles are never touched.
static void cut_tile(const void *argument, int64_t index, int32_t worker) {
    (void)worker;
    const MaskJob *job = argument;
    TilePlace place = tile_place(job, index);
    uint32_t bits[MASK_TILE_WORDS];
    *place.entry = pack_tile(job, place, bits);
    if (*place.entry != TILE_MIXED || !job->writes_bits) return;
    *place.entry = (int32_t)index;
    memcpy(tile_bits(job, index), bits, sizeof *bits * MASK_ROW_WORDS * job->tile_mask.rows);
}

static void fill_numbered_tile(const void *argument, int64_t index, int32_t worker) {
    (void)worker;
    const MaskJob *job = argument;
    TilePlace place = tile_place(job, index);
    int32_t tile = mask_tile(&job->tile_mask, place.batch, place.head, place.row, place.key);
    if (tile >= 0) pack_tile(job, place, tile_bits(job, tile));
}

static void for_each_tile(const MaskJob *job, const exa_context *context, int32_t threads, ItemFunction *function) {
    int32_t workers = exa_workers_for_traffic(threads, (double)mask_tile_count(job) * EXA_MASK_TILE * EXA_MASK_TILE);
    exa_for_each(context, workers, mask_tile_count(job), function, job);
}

void exa_cut_dense_mask(const MaskJob *job, const exa_context *context, int32_t threads) {
    for_each_tile(job, context, threads, cut_tile);
}

exa_status exa_cpu_build_block_mask(const MaskJob *job, const exa_context *context) {
    int32_t threads = 0;
    TRY(exa_thread_limit(context, &threads));
    for_each_tile(job, context, threads, job->writes_bits ? fill_numbered_tile : cut_tile);
    if (job->writes_bits) return EXA_OK;
    int32_t mixed = 0;
    for (int64_t index = 0; index < mask_tile_count(job); index++) {
        int32_t *entry = tile_place(job, index).entry;
        if (*entry == TILE_MIXED) *entry = mixed++;
    }
    return EXA_OK;
}
