// FP8: a warpgroup dequantizes each step's values, which arrive behind its keys, to float16. Its stores and the
// consumers' exponentials share a path out of the registers, so each quarter of the SM must take an equal share.
#pragma once

#include "kernels/hopper/query_tiles.cuh"
#include "kernels/ptx/basics.cuh"
#include "kernels/ptx/copies.cuh"

// Sixteen columns of every row. Lanes take different rows, which the swizzle spreads over the banks.
INLINE void dequantize_columns(const char *narrow, uint32_t wide, int piece, bool zeros) {
    int row = lane();
    narrow += (piece / 8 * TILE_KEYS + row) * ROW_BYTES + (piece ^ row) % 8 * 16;
    wide += (piece / 4 * TILE_KEYS + row) * ROW_BYTES + (2 * piece ^ row) % 8 * 16;
    uint4 bytes[TILE_KEYS / 32] = {};
    if (!zeros)
        UNROLLED_FOR (int i = 0; i < TILE_KEYS / 32; i++) bytes[i] = *(const uint4 *)(narrow + 32 * i * ROW_BYTES);
    UNROLLED_FOR (int i = 0; i < TILE_KEYS / 32; i++) {
        uint32_t words[4] = {bytes[i].x, bytes[i].y, bytes[i].z, bytes[i].w}, pairs[8];
        UNROLLED_FOR (int j = 0; j < 8; j++) pairs[j] = halves_of_bytes(EXA_FLOAT8_E4M3, words[j / 2], j % 2);
        store_chunk(wide + 32 * i * ROW_BYTES, pairs);
        store_chunk((wide ^ 16) + 32 * i * ROW_BYTES, pairs + 4);
    }
}

INLINE void dequantize_values(int warp) {
    GIVE_UP_REGISTERS(LOADER_REGISTERS);
    Cursor at = {warp, {}, {0, 0}, {0, 1}};
    for (;; at.step++, advance(&at.v, V_STAGES)) {
        await_keys(&at);
        read_flags(&at);
        if (at.flags & STEP_END) return;
        barrier_wait(&TILES->v_empty[at.v.stage], at.v.phase);
        ROLLED_FOR (int piece = warp; piece < D / 16; piece += DEQUANTIZING_WARPS)
            dequantize_columns(TILES->k[at.k.stage] + KEY_TILE_BYTES, shared_address(TILES->v[at.v.stage]), piece,
                               at.flags & STEP_NO_VALUES);
        fence_shared();
        __syncwarp();
        release(&TILES->v_full[at.v.stage]);
        release_keys(&at);
    }
}
