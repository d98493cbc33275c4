// Fills the backward pass's slots, one block of threads for each: the rows' statistics, and which key tiles meet them.
#pragma once

#include "core/fine_lse.h"
#include "core/rescue.h"
#include "kernels/ptx/basics.cuh"
#include "kernels/support/clear.cuh"

enum { ROW_LANES = 8, ROWS_AT_ONCE = SUPPORT_THREADS / ROW_LANES };

typedef enum { WITHOUT_REST, WITH_REST, FLOAT32_CALL } OutputForm;

typedef struct {
    Sequence sequence;
    int batch, head;
    Range rows; // empty in a slot that no sequence uses
} Slot;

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
INLINE void dot_rows(const Problem *p, int type, bool has_rest, const Slot *slot, int row, float *sums) {
    const uint16_t *outs[2], *d_outs[2];
    const char *rests[2];
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        int token = slot->sequence.q_start + min(row + r * ROWS_AT_ONCE, slot->rows.end - 1);
        outs[r] = (const uint16_t *)element(&p->out, slot->batch, slot->head, token, 0);
        d_outs[r] = (const uint16_t *)p->d_out.data + index_of(&p->d_out, slot->batch, slot->head, token, 0);
        rests[r] = p->out_rest.data + index_of(&p->out_rest, slot->batch, slot->head, token, 0);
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

INLINE float dot_float32_row(const Problem *p, const Slot *slot, int row) {
    int token = slot->sequence.q_start + min(row, slot->rows.end - 1);
    const float4 *out = (const float4 *)element(&p->out, slot->batch, slot->head, token, 0);
    const float4 *d_out = (const float4 *)element(&p->d_out, slot->batch, slot->head, token, 0);
    float sum = 0;
    ROLLED_FOR (int i = threadIdx.x % ROW_LANES; i < p->value_size / 4; i += ROW_LANES) {
        float4 x = out[i], y = d_out[i];
        sum += x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w;
    }
    return sum;
}

INLINE void write_statistics(const Work *work, const Slot *slot, OutputForm form, int64_t index) {
    const Problem *p = &work->problem;
    int rows = work->slots.rows;
    float *statistics = work->slots.statistics + index * 2 * rows;
    bool float32 = form == FLOAT32_CALL;
    for (int i = threadIdx.x / ROW_LANES; i < rows; i += 2 * ROWS_AT_ONCE) {
        int r = threadIdx.x % ROW_LANES, mine = i + r * ROWS_AT_ONCE,
            token = slot->sequence.q_start + slot->rows.begin + mine;
        bool exists = r < 2 && slot->rows.begin + mine < slot->rows.end;
        float lse = exists ? *(const float *)element(&p->lse, slot->batch, slot->head, token, 0) : -INFINITY;
        float d_lse = exists && present(&p->d_lse)
                          ? load_float(&p->d_lse, index_of(&p->d_lse, slot->batch, slot->head, token, 0))
                          : 0;
        float sums[2] = {0, 0};
        if (slot->rows.begin < slot->rows.end) {
            if (float32)
                UNROLLED_FOR (int k = 0; k < 2; k++)
                    sums[k] = dot_float32_row(p, slot, slot->rows.begin + i + k * ROWS_AT_ONCE);
            else if (p->type == EXA_FLOAT16)
                dot_rows(p, EXA_FLOAT16, form == WITH_REST, slot, slot->rows.begin + i, sums);
            else dot_rows(p, EXA_BFLOAT16, form == WITH_REST, slot, slot->rows.begin + i, sums);
        }
        UNROLLED_FOR (int distance = 1; distance < ROW_LANES; distance *= 2)
            UNROLLED_FOR (int k = 0; k < 2; k++) sums[k] += __shfl_xor_sync(ALL_LANES, sums[k], distance);
        if (r >= 2) continue;
        RowRecord record = {as_fine_lse(lse), lse == -INFINITY ? 0 : (r ? sums[1] : sums[0]) - d_lse};
        statistics[mine] = is_coarse(p, lse) ? NAN : record.lse.log_sum * (float32 ? 1 : LOG2_E);
        statistics[rows + mine] = (float)record.delta * work->scoring.gain;
        if (work->scoring.recounts || present(&p->d_sinks)) p->records[index * rows + mine] = record;
    }
}

// Lists the tiles in reach that the mask leaves something of, and narrows the reach to them.
INLINE Range list_contributors(const Problem *p, const Slot *slot, Range keys, uint32_t *words) {
    Range tiles = blocks_of(keys, EXA_MASK_TILE), found = {INT32_MAX / EXA_MASK_TILE, 0};
    for (int base = tiles.begin / 32 * 32; base < tiles.end; base += 32) {
        int tile = base + lane();
        bool adds = covers(tiles, tile, 1) && mask_class(&p->tile_mask, &slot->sequence, slot->batch, slot->head,
                                                         slot->rows, tile * EXA_MASK_TILE) != EXA_TILE_EMPTY;
        uint32_t word = __ballot_sync(ALL_LANES, adds);
        if (lane() == 0) words[base / 32] = word;
        if (word) found.begin = min(found.begin, base + __ffs(word) - 1), found.end = base + highest_bit(word) + 1;
    }
    found.begin *= EXA_MASK_TILE, found.end *= EXA_MASK_TILE;
    return intersect(keys, found);
}

// One warp.
INLINE void write_reach(const Work *work, const Slot *slot, int64_t index) {
    const Problem *p = &work->problem;
    const Slots *slots = &work->slots;
    Reach reach = reach_of_rows(p, &slot->sequence, slot->batch, slot->rows);
    if (slots->contributors)
        reach.any = list_contributors(p, slot, reach.any, slots->contributors + index * slots->contributor_words);
    if (slots->reaches && lane() == 0) slots->reaches[index] = reach;
    if (!slots->turns) return;
    if (lane() < 2) slots->turns[2 * index + lane()] = 0;
    if (reach.any.begin >= reach.any.end) // no key tile will close this dQ
        clear_rows(&p->dq, element(&p->dq, slot->batch, slot->head, slot->sequence.q_start + slot->rows.begin, 0),
                   slot->rows.end - slot->rows.begin, p->dq.stride[ROW], p->head_size, lane(), 32);
}

INLINE void fill_slot(const Work *work, OutputForm form) {
    const Problem *p = &work->problem;
    const Slots *slots = &work->slots;
    await_previous_kernel();
    // Neighbouring blocks take the heads of the same tokens, which usually lie together.
    int head = blockIdx.x % p->heads, within = blockIdx.x / p->heads;
    int64_t index = within < slots->slots_per_head ? head * slots->slots_per_head + within : blockIdx.x;
    Slot slot = {{0}, 0, head, {0, 0}};
    if (within < slots->slots_per_head) {
        slot.batch = sequence_of_slot(p, within, slots->rows);
        slot.sequence = sequence_at(p, slot.batch);
        int block = within - first_slot(p, slot.batch, slot.sequence.q_start, slots->rows);
        if (block >= 0) slot.rows = rows_of_block(&slot.sequence, block * slots->rows, slots->rows);
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) *slots->signals = Signals{};
    write_statistics(work, &slot, form, index);
    if (threadIdx.x < 32 && slot.rows.begin < slot.rows.end) write_reach(work, &slot, index);
}

// As one kernel, they would spill.
KERNEL __launch_bounds__(SUPPORT_THREADS) exa_fill_slots(const __grid_constant__ Work work) {
    fill_slot(&work, WITHOUT_REST);
}
KERNEL __launch_bounds__(SUPPORT_THREADS, 3) exa_fill_slots_with_rest(const __grid_constant__ Work work) {
    fill_slot(&work, WITH_REST);
}
KERNEL __launch_bounds__(SUPPORT_THREADS) exa_fill_float32_slots(const __grid_constant__ Work work) {
    fill_slot(&work, FLOAT32_CALL);
}

// A sink's weight is exp(sink - LSE), and its gradient minus the sum of that weight times delta. A block for each head.
KERNEL __launch_bounds__(SCAN_THREADS) exa_sink_gradient(const __grid_constant__ Work work) {
    __shared__ float totals[SCAN_THREADS / 32];
    const Problem *p = &work.problem;
    int64_t count = (int64_t)work.slots.slots_per_head * work.slots.rows;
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
