// Copies the keys and values that the planner has chosen to stage. A warp takes all heads of one token.
#pragma once

#include "kernels/ptx/basics.cuh"
#include "kernels/support/jobs.h"

enum { CHUNKS_IN_FLIGHT = 4 };

// Each value is multiplied in float32 and rounded once, as the gathering loaders do.
INLINE uint4 widen_chunk(int from, int to, uint4 bytes, float scale) {
    uint32_t pairs[4];
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        uint32_t pair = halves_of_bytes(from, i < 2 ? bytes.x : bytes.y, i % 2);
        pairs[i] = pack_pair(to, half_of_pair(EXA_FLOAT16, pair, false) * scale,
                             half_of_pair(EXA_FLOAT16, pair, true) * scale);
    }
    return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}

// A token with no place becomes zeros.
INLINE void stage_token(const KeyStaging *job, bool of_values, Place place, int row) {
    const Problem *p = &job->problem;
    const View *from = of_values ? &p->v : &p->k, *to = of_values ? &job->staged.v : &job->staged.k;
    uint32_t across = (of_values ? p->value_size : p->head_size) / COLUMN_MULTIPLE, count = across * p->kv_heads;
    ROLLED_FOR (uint32_t first = lane(); first < count; first += 32 * CHUNKS_IN_FLIGHT) {
        uint4 x[CHUNKS_IN_FLIGHT] = {};
        float scales[CHUNKS_IN_FLIGHT] = {};
        UNROLLED_FOR (int i = 0; i < CHUNKS_IN_FLIGHT; i++) {
            uint32_t n = first + 32 * i, head = n / across;
            if (n >= count || place.batch < 0) continue;
            const char *chunk = element(from, place.batch, head, place.row, n % across * COLUMN_MULTIPLE);
            if (is_eight_bit(from->type)) *(uint2 *)&x[i] = *(const uint2 *)chunk;
            else x[i] = *(const uint4 *)chunk;
            scales[i] = job->staged.takes_scales
                            ? scale_at(of_values ? &p->v_scale : &p->k_scale, place.batch, head, place.row)
                            : 1;
        }
        UNROLLED_FOR (int i = 0; i < CHUNKS_IN_FLIGHT; i++) {
            uint32_t n = first + 32 * i;
            if (n >= count) break;
            char *chunk = element(to, 0, n / across, row, n % across * COLUMN_MULTIPLE);
            if (is_eight_bit(to->type)) *(uint2 *)chunk = make_uint2(x[i].x, x[i].y);
            else *(uint4 *)chunk = from->type == to->type ? x[i] : widen_chunk(from->type, to->type, x[i], scales[i]);
        }
    }
}

KERNEL __launch_bounds__(SUPPORT_THREADS, 4) exa_stage_keys(const __grid_constant__ KeyStaging job) {
    const Problem *p = &job.problem;
    const int32_t *bounds = job.staged.bounds;
    uint32_t warps = gridDim.x * (SUPPORT_THREADS / 32);
    await_previous_kernel();
    ROLLED_FOR (int row = (blockIdx.x * SUPPORT_THREADS + threadIdx.x) / 32; row < bounds[p->batch]; row += warps) {
        View offsets = {(char *)bounds, EXA_INT32, {1}};
        int batch = sequence_at_offset(&offsets, Range{0, p->batch}, row), key = row - bounds[batch];
        Sequence s = sequence_at(p, batch);
        // Pages before the window may be gone.
        Place place =
            key >= keys_of_any(&s, Range{0, s.queries}).begin ? place_of_key(p, batch, s.k_start, key) : Place{-1, 0};
        stage_token(&job, false, place, row), stage_token(&job, true, place, row);
    }
}
