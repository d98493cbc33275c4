// Q, K and V of one warp, loaded from memory straight into the operands of mma.sync.
//
// A product sums over the columns of Q and K in any order, and V's columns may come out in any order. So a lane loads
// neighbouring columns at once and nothing is transposed. Its outputs are then 16 neighbouring columns of each box.
#pragma once

#include "kernels/ptx/basics.cuh"
#include "kernels/ptx/copies.cuh"
#include "kernels/ptx/mma.cuh"

enum {
    BYTES = (int)CONVERSION == BYTE_CONVERSION,          // of the cache; the products are then in float16
    KEY_COLUMNS = BYTES ? 16 : 8,                        // in a lane's chunk of K
    WARP_COLUMNS = MLA ? WIDEST_VALUES / WARPS : (int)D, // of the keys and of the output
    WARP_K_STEPS = WARP_COLUMNS / 16,
    KEY_CHUNKS = WARP_COLUMNS / 4 / KEY_COLUMNS,
};

// Lane i holds what is known of the step's key i.
typedef struct {
    Address k, v; // 0 if it is not to be read
    float key_scale, value_scale;
} Source;

typedef struct {
    uint32_t q[WARP_K_STEPS][4];
    float query_scales[2];
    uint4 k[WIDTH / 8][KEY_CHUNKS];
    uint4 v[WIDTH / 16][4][BOXES]; // bytes take only the first two words
} Operands;

INLINE uint32_t word_of(uint4 x, int i) { return i == 0 ? x.x : i == 1 ? x.y : i == 2 ? x.z : x.w; }

// float16 has little range, so each row is first brought near its top by a power of two.
INLINE float narrow_queries(uint32_t (*q)[4], int r) {
    float largest = 0x1p-100f;
    UNROLLED_FOR (int i = 0; i < 4 * WARP_K_STEPS; i++)
        largest = fmaxf(largest, fabsf(half_of_pair(TYPE, q[i / 4][r + i / 2 % 2 * 2], i % 2)));
    UNROLLED_FOR (int distance = 1; distance < 4; distance *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
    int excess = (__float_as_int(largest) >> 23) - (127 + 14);
    float gain = __int_as_float((127 - excess) << 23);
    UNROLLED_FOR (int i = 0; i < 2 * WARP_K_STEPS; i++) {
        uint32_t *pair = &q[i / 2][r + i % 2 * 2];
        *pair = pack_pair(EXA_FLOAT16, half_of_pair(TYPE, *pair, false) * gain, half_of_pair(TYPE, *pair, true) * gain);
    }
    return __int_as_float((127 + excess) << 23);
}

INLINE bool has_e4m3_queries(const Problem *p) {
    return BYTES && (int)TYPE == EXA_BFLOAT16 && p->q.type == EXA_FLOAT8_E4M3;
}

INLINE void load_queries(const Problem *p, Corner at, int first_column, Operands *x) {
    Lines lines = lines_of(at);
    bool narrow = has_e4m3_queries(p);
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        int token = at.sequence->q_start + lines.row[r], bytes = narrow ? 1 : 2;
        bool exists = lines.row[r] < at.sequence->queries;
        Address row = (Address)p->q.data + bytes * index_of(&p->q, at.batch, lines.head[r], token, first_column);
        x->query_scales[r] = narrow && exists ? scale_at(&p->q_scale, at.batch, lines.head[r], token) : 1;
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 32; i++) {
            int parts = KEY_COLUMNS / 8, column = (i / parts * 4 + lane() % 4) * KEY_COLUMNS + i % parts * 8;
            // In e4m3, both halves are one chunk.
            uint4 chunk = load_chunk(row + bytes * (narrow ? column & -16 : column), exists && column < p->head_size,
                                     cache_policy(false));
            UNROLLED_FOR (int w = 0; w < 4; w++) x->q[2 * i + w / 2][r + w % 2 * 2] = word_of(chunk, w);
        }
    }
}

INLINE void widen_queries(uint32_t (*q)[4], int r) {
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 32; i++) {
        uint32_t bytes[2] = {q[2 * i + i % 2][r], q[2 * i + i % 2][r + 2]};
        UNROLLED_FOR (int w = 0; w < 4; w++) q[2 * i + w / 2][r + w % 2 * 2] = halves_of_e4m3(bytes[w / 2], w % 2);
    }
}

INLINE void ready_queries(const Problem *p, Operands *x) {
    if (!BYTES || (int)TYPE == EXA_FLOAT16) return;
    if (has_e4m3_queries(p)) widen_queries(x->q, 0), widen_queries(x->q, 1);
    else
        UNROLLED_FOR (int r = 0; r < 2; r++) x->query_scales[r] = narrow_queries(x->q, r);
}

INLINE void load_keys(const Problem *p, Source source, Operands *x) {
    int me = lane();
    UNROLLED_FOR (int n = 0; n < WIDTH / 8; n++) {
        Address row = __shfl_sync(ALL_LANES, source.k, 8 * n + me / 4);
        UNROLLED_FOR (int i = 0; i < KEY_CHUNKS; i++)
            x->k[n][i] = load_chunk(row + me % 4 * 16 + 64 * i, row && (4 * i + me % 4) * KEY_COLUMNS < p->head_size,
                                    cache_policy(true));
    }
}

INLINE void load_values(const Problem *p, Source source, Operands *x) {
    int me = lane(), column = me / 4 * 8, bytes = BYTES ? 1 : 2;
    UNROLLED_FOR (int n = 0; n < WIDTH / 4; n++) {
        Address row = __shfl_sync(ALL_LANES, source.v, n / 2 * 8 + n % 2 + me % 4 * 2);
        UNROLLED_FOR (int box = 0; box < BOXES; box++) {
            Address from = row + column * bytes + box * BOX_COLUMNS * bytes;
            bool real = row && column + box * BOX_COLUMNS < p->value_size;
            uint2 narrow = BYTES ? load_eight_bytes(from, real, cache_policy(true)) : uint2{};
            x->v[n / 4][n % 4][box] =
                BYTES ? make_uint4(narrow.x, narrow.y, 0, 0) : load_chunk(from, real, cache_policy(true));
        }
    }
}

// `type` is a constant.
INLINE void multiply_keys(int type, const Operands *x, float *s) {
    UNROLLED_FOR (int i = 0; i < SCORES; i++) s[i] = 0;
    UNROLLED_FOR (int k = 0; k < WARP_K_STEPS; k++)
        UNROLLED_FOR (int n = 0; n < WIDTH / 8; n++) {
            uint4 chunk = x->k[n][k / (KEY_COLUMNS / 4)];
            if (!BYTES) mma_warp(s + 4 * n, x->q[k], word_of(chunk, k % 2 * 2), word_of(chunk, k % 2 * 2 + 1));
            else
                mma_warp(s + 4 * n, x->q[k], halves_of_bytes(type, word_of(chunk, k % 4), false),
                         halves_of_bytes(type, word_of(chunk, k % 4), true));
        }
}

// Column c of a lane's eight, from two keys.
INLINE uint32_t pair_of_keys(int type, uint4 first, uint4 second, int c) {
    if (!BYTES) return __byte_perm(word_of(first, c / 2), word_of(second, c / 2), c % 2 ? 0x7632 : 0x5410);
    return halves_of_bytes(
        type, __byte_perm(word_of(first, c / 4), word_of(second, c / 4), c / 2 % 2 ? 0x7362 : 0x5140), c % 2);
}

INLINE void multiply_values(int type, const Operands *x, const uint32_t *weights, float *o) {
    UNROLLED_FOR (int k = 0; k < WIDTH / 16; k++)
        UNROLLED_FOR (int i = 0; i < D / 8; i++) {
            const uint4(*v)[BOXES] = x->v[k];
            mma_warp(o + 4 * i, weights + 4 * k, pair_of_keys(type, v[0][i / 8], v[1][i / 8], i % 8),
                     pair_of_keys(type, v[2][i / 8], v[3][i / 8], i % 8));
        }
}

// Of register i of the output, which lies on line_of(i).
INLINE int column_of_output(int i) { return i / 32 * BOX_COLUMNS + lane() % 4 * 16 + i % 2 * 8 + i / 4 % 8; }
