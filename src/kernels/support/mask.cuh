// Cuts a boolean mask into tiles: sorts them into empty, full and mixed, and packs the mixed ones into bits.
#pragma once

#include "kernels/support/scan.cuh"

enum { MASK_ROWS_AT_ONCE = SUPPORT_THREADS / MASK_ROW_WORDS, WORDS_EACH = EXA_MASK_TILE / MASK_ROWS_AT_ONCE };

// One bit for each of four bytes that is not zero.
INLINE uint32_t nonzero_bytes(uint32_t bytes) {
    uint32_t tops = (((bytes & 0x7f7f7f7fU) + 0x7f7f7f7fU) | bytes) & 0x80808080U;
    return tops * 0x00204081U >> 28;
}

INLINE uint32_t read_word(const char *first, int64_t stride, int count) {
    uint32_t word = 0;
    if (count == 32 && stride == 1 && (uintptr_t)first % 16 == 0) {
        UNROLLED_FOR (int i = 0; i < 2; i++) {
            uint4 x = __ldca((const uint4 *)first + i);
            word |= (nonzero_bytes(x.x) | nonzero_bytes(x.y) << 4 | nonzero_bytes(x.z) << 8 | nonzero_bytes(x.w) << 12)
                    << 16 * i;
        }
    } else {
#pragma unroll 8
        for (int i = 0; i < count; i++) word |= (uint32_t)(first[i * stride] != 0) << i;
    }
    return word;
}

typedef struct {
    int batch, head, row, key;
    int32_t *entry;
} Tile;

INLINE Tile tile_at(const MaskJob *job, uint32_t index) {
    uint32_t across = ceil_div(job->keys, EXA_MASK_TILE), down = ceil_div(job->queries, EXA_MASK_TILE);
    uint32_t line = index / across, plane = line / down;
    int key_tile = index - line * across, row_tile = line - plane * down, batch = plane / job->heads,
        head = plane % job->heads;
    Tile tile = {batch, head, row_tile * EXA_MASK_TILE, key_tile * EXA_MASK_TILE,
                 (int32_t *)element(&job->tile_mask.tiles, batch, head, row_tile, key_tile)};
    return tile;
}

// One CTA for each tile. If it writes the tiles, it gives a mixed one its place in the table as its index.
KERNEL __launch_bounds__(SUPPORT_THREADS) exa_cut_mask(const __grid_constant__ MaskCut cut) {
    const MaskJob *job = &cut.job;
    Tile tile = tile_at(job, blockIdx.x);
    await_previous_kernel();
    int index = cut.writes_tiles ? blockIdx.x : mask_tile(&job->tile_mask, tile.batch, tile.head, tile.row, tile.key);
    if (index < 0) return;
    uint32_t words[WORDS_EACH];
    bool keeps = false, hides = false;
    UNROLLED_FOR (int i = 0; i < WORDS_EACH; i++) {
        int row = tile.row + i * MASK_ROWS_AT_ONCE + threadIdx.x / MASK_ROW_WORDS,
            key = tile.key + threadIdx.x % MASK_ROW_WORDS * 32;
        int count = row < job->queries ? min(max(job->keys - key, 0), 32) : 0;
        words[i] = read_word(job->mask.data + index_of(&job->mask, tile.batch, tile.head, row, key),
                             job->mask.stride[COLUMN], count);
        keeps |= words[i] != 0, hides |= words[i] != low_bits(count);
    }
    if (cut.writes_tiles) {
        if (!__syncthreads_or(keeps)) index = EXA_TILE_EMPTY;
        else if (!__syncthreads_or(hides)) index = EXA_TILE_FULL;
        if (threadIdx.x == 0) *tile.entry = index;
    }
    if (job->writes_bits && index >= 0)
        UNROLLED_FOR (int i = 0; i < WORDS_EACH; i++)
            if (i * SUPPORT_THREADS + (int)threadIdx.x < job->tile_mask.rows * MASK_ROW_WORDS)
                mask_words(&job->tile_mask, index, 0, 0)[i * SUPPORT_THREADS + threadIdx.x] = words[i];
}

// The bits that differ from `hidden` in this lane's share of some rows, which are whole and aligned.
INLINE uint32_t sift_chunks(const View *bias, int64_t corner, int rows, uint32_t hidden) {
    enum { IN_FLIGHT = 8 };
    int bytes = type_bytes(bias->type), down = bytes == 2 ? lane() / 16 : 0, apart = 4 / bytes;
    const char *first = bias->data + corner * bytes + lane() % (8 * bytes) * 16;
    uint32_t others = 0;
    ROLLED_FOR (int row = down; row - down < rows && !__any_sync(ALL_LANES, others); row += IN_FLIGHT * apart)
        UNROLLED_FOR (int i = 0; i < IN_FLIGHT; i++) {
            uint4 x = __ldcs((const uint4 *)(first + min(row + i * apart, rows - 1) * bias->stride[ROW] * bytes));
            others |= (x.x ^ hidden) | (x.y ^ hidden) | (x.z ^ hidden) | (x.w ^ hidden);
        }
    return others;
}

// Likewise of any rows.
INLINE uint32_t sift_elements(const View *bias, int64_t corner, int rows, int keys, uint32_t hidden) {
    uint32_t others = 0;
    ROLLED_FOR (int row = 0; row < rows && !__any_sync(ALL_LANES, others); row++)
        UNROLLED_FOR (int key = lane(), i = 0; i < EXA_MASK_TILE / 32; i++, key += 32) {
            int64_t at = corner + index_of(bias, 0, 0, row, min(key, keys - 1));
            others |= hidden ^ (bias->type == EXA_FLOAT32 ? ((const uint32_t *)bias->data)[at]
                                                          : ((const uint16_t *)bias->data)[at] * 0x10001U);
        }
    return others;
}

// A warp for each tile of a bias, which is empty if all of it is -inf. Its first row usually tells otherwise.
KERNEL __launch_bounds__(SUPPORT_THREADS, 4) exa_sift_bias(const __grid_constant__ MaskJob job) {
    int64_t index = ((int64_t)blockIdx.x * SUPPORT_THREADS + threadIdx.x) / 32;
    await_previous_kernel();
    if (index >= mask_tile_count(&job)) return;
    Tile tile = tile_at(&job, index);
    const View *bias = &job.mask;
    int rows = min(job.queries - tile.row, EXA_MASK_TILE), keys = job.keys - tile.key, bytes = type_bytes(bias->type);
    int64_t corner = index_of(bias, tile.batch, tile.head, tile.row, tile.key);
    uint32_t hidden = bias->type == EXA_FLOAT32 ? 0xFF800000 : bias->type == EXA_FLOAT16 ? 0xFC00FC00 : 0xFF80FF80;
    bool in_chunks = keys >= EXA_MASK_TILE && bias->stride[COLUMN] == 1 &&
                     (((uintptr_t)bias->data + corner * bytes) | bias->stride[ROW] * bytes) % 16 == 0;
    uint32_t others = sift_elements(bias, corner, in_chunks ? 1 : rows, keys, hidden);
    if (in_chunks && !__any_sync(ALL_LANES, others)) others = sift_chunks(bias, corner, rows, hidden);
    bool keeps = __any_sync(ALL_LANES, others);
    if (lane() == 0) *tile.entry = keeps ? EXA_TILE_FULL : EXA_TILE_EMPTY;
}

// Numbers the mixed tiles from 0, in one CTA.
KERNEL __launch_bounds__(SCAN_THREADS) exa_number_tiles(const __grid_constant__ MaskJob job) {
    int64_t count = mask_tile_count(&job);
    int carry = 0;
    await_previous_kernel();
    for (int64_t base = 0; base < count; base += SCAN_THREADS) {
        int32_t *entry = base + threadIdx.x < count ? tile_at(&job, base + threadIdx.x).entry : NULL;
        bool mixed = entry && *entry >= 0;
        int rank = cta_scan(mixed, false, &carry);
        if (mixed) *entry = rank - 1;
    }
}
