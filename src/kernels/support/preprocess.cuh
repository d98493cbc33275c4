// The backward preprocess, with a CTA for each row block: its rows' LSE and delta, and which key tiles meet them.
#pragma once

#include "core/fine_lse.h"
#include "core/rescue.h"
#include "kernels/ptx/basics.cuh"
#include "kernels/support/clear.cuh"
#include "schedule/steps.h"

enum { ROW_LANES = 8 };
#define ROWS_AT_ONCE ((int)blockDim.x / ROW_LANES)

typedef enum { WITHOUT_REST, WITH_REST, FLOAT32_CALL } OutputForm;

typedef struct {
    Sequence sequence;
    int batch, head;
    Range rows; // empty in a row block that no sequence uses
} RowBlock;

INLINE float dot_pairs(int type, uint4 out, const uint2 *rest, uint4 d_out, float sum) {
    uint32_t x[4] = {out.x, out.y, out.z, out.w}, y[4] = {d_out.x, d_out.y, d_out.z, d_out.w};
    UNROLLED_FOR (int i = 0; i < 8; i++) {
        float value = half_of_pair(type, x[i / 2], i % 2);
        if (rest) value = with_rest(type, value, __byte_perm(i < 4 ? rest->x : rest->y, 0, i % 4 << 12 | 0x444));
        sum = fmaf(value, half_of_pair(type, y[i / 2], i % 2), sum);
    }
    return sum;
}

// This lane's share of out . d_out in two rows, ROWS_AT_ONCE apart, whose loads are all in flight together.
INLINE void dot_rows(const Problem *p, int type, bool has_rest, const RowBlock *row_block, int row, float *sums) {
    const uint16_t *outs[2], *d_outs[2];
    const char *rests[2];
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        int token = row_block->sequence.q_start + min(row + r * ROWS_AT_ONCE, row_block->rows.end - 1);
        outs[r] = (const uint16_t *)element(&p->out, row_block->batch, row_block->head, token, 0);
        d_outs[r] = (const uint16_t *)p->d_out.data + index_of(&p->d_out, row_block->batch, row_block->head, token, 0);
        rests[r] = p->out_rest.data + index_of(&p->out_rest, row_block->batch, row_block->head, token, 0);
    }
    int first = threadIdx.x % ROW_LANES * COLUMN_MULTIPLE, step = ROW_LANES * COLUMN_MULTIPLE;
    if (!has_rest && p->out.type == EXA_FLOAT32) {
        for (int column = first; column < p->value_size; column += step)
            UNROLLED_FOR (int r = 0; r < 2; r++)
                UNROLLED_FOR (int i = column; i < column + COLUMN_MULTIPLE; i++)
                    sums[r] = fmaf(((const float *)outs[r])[i], half_of_pair(type, d_outs[r][i], false), sums[r]);
        return;
    }
#pragma unroll 2
    for (int column = first; column < p->value_size; column += step)
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            uint2 rest = has_rest ? __ldca((const uint2 *)(rests[r] + column)) : uint2{};
            sums[r] = dot_pairs(type, __ldca((const uint4 *)(outs[r] + column)), has_rest ? &rest : NULL,
                                __ldca((const uint4 *)(d_outs[r] + column)), sums[r]);
        }
}

INLINE float dot_float32_row(const Problem *p, const RowBlock *row_block, int row) {
    int token = row_block->sequence.q_start + min(row, row_block->rows.end - 1);
    const float4 *out = (const float4 *)element(&p->out, row_block->batch, row_block->head, token, 0);
    const float4 *d_out = (const float4 *)element(&p->d_out, row_block->batch, row_block->head, token, 0);
    float sum = 0;
    ROLLED_FOR (int i = threadIdx.x % ROW_LANES; i < p->value_size / 4; i += ROW_LANES) {
        float4 x = out[i], y = d_out[i];
        sum += x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w;
    }
    return sum;
}

INLINE void write_statistics(const Params *params, const RowBlock *row_block, OutputForm form, int64_t index) {
    const Problem *p = &params->problem;
    int rows = params->row_blocks.rows;
    float *statistics = params->row_blocks.statistics + index * 2 * rows;
    bool float32 = form == FLOAT32_CALL, of_tangents = params->row_blocks.of_tangents;
    for (int i = threadIdx.x / ROW_LANES; i < rows; i += 2 * ROWS_AT_ONCE) {
        int r = threadIdx.x % ROW_LANES, mine = i + r * ROWS_AT_ONCE,
            token = row_block->sequence.q_start + row_block->rows.begin + mine;
        bool exists = r < 2 && row_block->rows.begin + mine < row_block->rows.end;
        float lse = exists ? *(const float *)element(&p->lse, row_block->batch, row_block->head, token, 0) : -INFINITY;
        float d_lse = exists && present(&p->d_lse)
                          ? load_float(&p->d_lse, index_of(&p->d_lse, row_block->batch, row_block->head, token, 0))
                          : 0;
        float sums[2] = {0, 0};
        if (row_block->rows.begin + i < row_block->rows.end) {
            if (float32)
                UNROLLED_FOR (int k = 0; k < 2; k++)
                    sums[k] = dot_float32_row(p, row_block, row_block->rows.begin + i + k * ROWS_AT_ONCE);
            else if (p->type == EXA_FLOAT16)
                dot_rows(p, EXA_FLOAT16, form == WITH_REST, row_block, row_block->rows.begin + i, sums);
            else dot_rows(p, EXA_BFLOAT16, form == WITH_REST, row_block, row_block->rows.begin + i, sums);
        }
        UNROLLED_FOR (int distance = 1; distance < ROW_LANES; distance *= 2)
            UNROLLED_FOR (int k = 0; k < 2; k++) sums[k] += __shfl_xor_sync(ALL_LANES, sums[k], distance);
        if (r >= 2) continue;
        RowRecord record = {as_fine_lse(lse), lse == -INFINITY ? 0 : (r ? sums[1] : sums[0]) - d_lse};
        statistics[mine] = is_coarse(p, lse) ? NAN : record.lse.log_sum * (float32 ? 1 : LOG2_E);
        statistics[rows + mine] = (float)record.delta * params->scoring.gain;
        if (of_tangents) statistics[mine] = exists ? lse : 0;
        else if (params->scoring.recounts || present(&p->d_sinks)) p->records[index * rows + mine] = record;
    }
}

// One warp.
INLINE void prepare_sums(const Params *params, const RowBlock *block, int index) {
    const Problem *p = &params->problem;
    bool has_rows = block->rows.begin < block->rows.end;
    Range keys = has_rows ? prepare_row_block(params, &block->sequence, block->batch, block->head, block->rows, index)
                          : Range{0, 0};
    if (index < params->dq_copies.count / params->row_blocks.copies)
        record_copies(params, &block->sequence, block->batch, block->head, block->rows.begin, index, keys);
    if (params->row_blocks.semaphores && has_rows && keys.begin >= keys.end) // no key tile will close this dQ
        clear_rows(&p->dq, element(&p->dq, block->batch, block->head, block->sequence.q_start + block->rows.begin, 0),
                   block->rows.end - block->rows.begin, p->dq.stride[ROW], p->head_size, lane(), 32);
}

INLINE void preprocess(const Params *params, OutputForm form) {
    const Problem *p = &params->problem;
    const RowBlocks *row_blocks = &params->row_blocks;
    await_previous_kernel();
    // Neighbouring CTAs take the heads of the same tokens, which usually lie together.
    int head = blockIdx.x % p->heads, within = blockIdx.x / p->heads;
    int64_t index =
        within < row_blocks->row_blocks_per_head ? head * row_blocks->row_blocks_per_head + within : blockIdx.x;
    RowBlock row_block = {{0}, 0, head, {0, 0}};
    if (within < row_blocks->row_blocks_per_head) {
        row_block.batch = sequence_of_row_block(p, within, row_blocks->rows);
        row_block.sequence = sequence_at(p, row_block.batch);
        int block = within - first_row_block(p, row_block.batch, row_block.sequence.q_start, row_blocks->rows);
        if (block >= 0) row_block.rows = rows_of_block(&row_block.sequence, block * row_blocks->rows, row_blocks->rows);
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) *row_blocks->signals = Signals{};
    write_statistics(params, &row_block, form, index);
    if (threadIdx.x < 32) prepare_sums(params, &row_block, index);
}

// As one kernel, they would spill.
KERNEL __launch_bounds__(SUPPORT_THREADS) exa_preprocess(const __grid_constant__ Params params) {
    preprocess(&params, WITHOUT_REST);
}
KERNEL __launch_bounds__(SUPPORT_THREADS, 3) exa_preprocess_with_rest(const __grid_constant__ Params params) {
    preprocess(&params, WITH_REST);
}
KERNEL __launch_bounds__(SUPPORT_THREADS) exa_preprocess_float32(const __grid_constant__ Params params) {
    preprocess(&params, FLOAT32_CALL);
}

// A sink's weight is exp(sink - LSE), and its gradient minus the sum of that weight times delta. A CTA for each head.
KERNEL __launch_bounds__(SCAN_THREADS) exa_sink_gradient(const __grid_constant__ Params params) {
    __shared__ float totals[SCAN_THREADS / 32];
    const Problem *p = &params.problem;
    int64_t count = (int64_t)params.row_blocks.row_blocks_per_head * params.row_blocks.rows;
    await_previous_kernel();
    float sink = load_float(&p->sinks, index_of(&p->sinks, 0, blockIdx.x, 0, 0));
    double own = 0;
    for (int64_t i = threadIdx.x; i < count; i += SCAN_THREADS) {
        RowRecord row = p->records[blockIdx.x * count + i];
        own -= weight_under(row.lse, sink) * row.delta;
    }
    float sum = (float)own;
    sum = warp_sum(sum);
    if (lane() == 0) totals[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = warp_sum(totals[lane()]);
    if (threadIdx.x == 0) store_float(&p->d_sinks, index_of(&p->d_sinks, 0, blockIdx.x, 0, 0), sum);
}
