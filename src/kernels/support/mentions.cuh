// Who names a key. The backward pass under key_indices sorts each chunk's indices by the keys that they name. One warp
// then owns a key's dK and dV, and adds its shares in a fixed order.
#pragma once

#include "kernels/fragment/epilogue.cuh"
#include "kernels/support/scan.cuh"

INLINE uint2 *mentions_of_chunk(const Params *params, int array, int64_t first_token) {
    return (uint2 *)params->chunk.mentions[array] +
           first_token * params->problem.kv_heads * params->problem.index_count;
}

// An index that names nothing gets the row past the last.
INLINE void list_mentions(const Params *params, uint32_t first_list, int lists, uint2 *mentions) {
    const Problem *p = &params->problem;
    ROLLED_FOR (int list = threadIdx.x / 32; list < lists; list += SCAN_THREADS / 32) {
        WorkTile tile;
        bool exists = describe_list(p, params->group, first_list + list, 0, &tile);
        const Sequence *s = &tile.sequence;
        int first_row = ((p->packed ? 0 : tile.batch) * p->kv_heads + tile.head) * p->keys + s->k_start;
#pragma unroll 4
        for (int n = lane(); n < p->index_count; n += 32) {
            int key = exists ? first_named_key(p, tile.batch, tile.head, s->q_start + s->queries - 1, n) : -1;
            int number = list * p->index_count + n;
            mentions[number] = make_uint2(key >= 0 && key < s->keys ? first_row + key : count_key_rows(p), number);
        }
    }
}

// A CTA for each chunk. It sorts by the lowest digit first, and each pass keeps the order of equals.
KERNEL __launch_bounds__(SCAN_THREADS) exa_sort_mentions(const __grid_constant__ Params params) {
    __shared__ int next[SORT_CLASSES];
    const Problem *p = &params.problem;
    int first_token = blockIdx.x * params.chunk.most_tokens;
    int lists = min(params.chunk.most_tokens, (int)count_tokens(p) - first_token) * p->kv_heads;
    int count = lists * p->index_count, digits = highest_bit(count_key_rows(p) | 1) / SORT_BITS + 1;
    await_previous_kernel();
    list_mentions(&params, first_token * p->kv_heads, lists, mentions_of_chunk(&params, digits % 2, first_token));
    ROLLED_FOR (int digit = 0; digit < digits; digit++) {
        uint2 *from = mentions_of_chunk(&params, (digits - digit) % 2, first_token);
        uint2 *to = mentions_of_chunk(&params, (digits - digit - 1) % 2, first_token);
        int shift = digit * SORT_BITS, carry = 0;
        if (threadIdx.x < SORT_CLASSES) next[threadIdx.x] = 0;
        __syncthreads();
#pragma unroll 4
        for (int i = threadIdx.x; i < count; i += SCAN_THREADS)
            atomicAdd(&next[(from[i].x >> shift) % SORT_CLASSES], 1);
        __syncthreads();
        int members = threadIdx.x < SORT_CLASSES ? next[threadIdx.x] : 0, end = cta_scan(members, false, &carry);
        if (threadIdx.x < SORT_CLASSES) next[threadIdx.x] = end - members;
        uint2 ahead = (int)threadIdx.x < count ? from[threadIdx.x] : uint2{};
        ROLLED_FOR (int base = 0; base < count; base += SCAN_THREADS) {
            int i = base + threadIdx.x;
            uint2 mine = ahead;
            if (i + SCAN_THREADS < count) ahead = from[i + SCAN_THREADS];
            int place = take_place(i < count ? (int)((mine.x >> shift) % SORT_CLASSES) : -1, next);
            if (i < count) to[place] = mine;
        }
    }
}

enum { SHARES_IN_FLIGHT = 4 };

// Adds this lane's columns of the shares that the `wanted` lanes name, in the lanes' order.
INLINE void add_shares(const View *shares, int mine, uint32_t wanted, int column, bool has_columns, float *sums) {
    bool wide = shares->type == EXA_FLOAT32;
    ROLLED_FOR (; wanted;) {
        uint4 x[SHARES_IN_FLIGHT][2] = {};
        UNROLLED_FOR (int i = 0; i < SHARES_IN_FLIGHT; i++, wanted &= wanted - 1) {
            const uint4 *from =
                (const uint4 *)element(shares, 0, 0, __shfl_sync(ALL_LANES, mine, __ffs(wanted) - 1), column);
            if (wanted && has_columns) x[i][0] = __ldcs(from);
            if (wanted && has_columns && wide) x[i][1] = __ldcs(from + 1);
        }
        UNROLLED_FOR (int i = 0; i < SHARES_IN_FLIGHT; i++) {
            uint32_t words[8] = {x[i][0].x, x[i][0].y, x[i][0].z, x[i][0].w,
                                 x[i][1].x, x[i][1].y, x[i][1].z, x[i][1].w};
            UNROLLED_FOR (int j = 0; j < COLUMN_MULTIPLE; j++)
                sums[j] += wide ? __uint_as_float(words[j]) : half_of_pair(EXA_BFLOAT16, words[j / 2], j % 2);
        }
    }
}

// Of the key that lies `offset` into the block which the sorted mentions from `first` on name. dK and dV are dense
// sums.
INLINE void add_key_shares(const Params *params, const uint2 *mentions, Range left, uint32_t row, int offset,
                           int column) {
    const Problem *p = &params->problem;
    const Chunk *chunk = &params->chunk;
    bool is_dv = column >= p->head_size, has_columns = column < p->head_size + p->value_size, is_seen = false;
    float sums[COLUMN_MULTIPLE] = {};
    ROLLED_FOR (bool goes_on = true; goes_on; left.begin += 32) {
        uint2 mine = left.begin + lane() < left.end ? mentions[left.begin + lane()] : make_uint2(~0U, 0);
        int share = mine.y / p->index_count * chunk->picks + mine.y % p->index_count * p->key_block + offset;
        uint32_t wanted = __ballot_sync(ALL_LANES, mine.x == row && chunk->keys[share] >= 0);
        add_shares(&chunk->shares, share, wanted, column, has_columns, sums);
        is_seen |= wanted != 0, goes_on = __all_sync(ALL_LANES, mine.x == row);
    }
    if (!is_seen || !has_columns) return;
    int64_t index =
        (int64_t)(row + offset) * (is_dv ? p->value_size : p->head_size) + column - (is_dv ? p->head_size : 0);
    float4 *to = (float4 *)((float *)(is_dv ? p->dv.data : p->dk.data) + index), before[2] = {to[0], to[1]};
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        float *x = sums + 4 * i;
        to[i] = make_float4(x[0] += before[i].x, x[1] += before[i].y, x[2] += before[i].z, x[3] += before[i].w);
    }
    note_lost_gradients(params, sums, COLUMN_MULTIPLE);
}

// A warp takes 32 sorted mentions, one key of their blocks and some columns. It adds for the keys that start among
// them.
KERNEL __launch_bounds__(SUPPORT_THREADS, 4) exa_add_shares(const __grid_constant__ Params params) {
    const Problem *p = &params.problem;
    const uint2 *mentions = mentions_of_chunk(&params, 0, params.chunk.first_token);
    int count = params.chunk.tokens * p->kv_heads * p->index_count;
    uint32_t task = blockIdx.x * (SUPPORT_THREADS / 32) + threadIdx.x / 32, slices = count_share_slices(p);
    int column = (task % slices * 32 + lane()) * COLUMN_MULTIPLE, offset = task / slices % p->key_block;
    int first = task / slices / p->key_block * 32, i = first + lane();
    await_previous_kernel();
    uint32_t rows = count_key_rows(p), row = i < count ? mentions[i].x : rows;
    ROLLED_FOR (uint32_t starts = __ballot_sync(ALL_LANES, row < rows && (i == 0 || mentions[i - 1].x != row)); starts;
                starts &= starts - 1)
        add_key_shares(&params, mentions, Range{first + __ffs(starts) - 1, count},
                       __shfl_sync(ALL_LANES, row, __ffs(starts) - 1), offset, column);
}
