// Makes ready the schedules of a call, in one CTA: clears the claim counters and, where lengths differ, puts the
// longest sequences first and counts their tiles. So lengths stay on the device.
#pragma once

#include "kernels/support/audit.cuh"
#include "kernels/support/scan.cuh"

enum { LENGTH_CLASSES = 128 };

// Offsets that fall would make sequences overlap, and key tiles wait for turns that never come.
INLINE void make_rising(const Problem *p, const View *given, bool of_keys) {
    int32_t *offsets = (int32_t *)(of_keys ? p->cu_seqlens_k : p->cu_seqlens).data;
    int count = p->batch + 1, rows = of_keys ? p->keys : p->queries, carry = 0;
    for (int64_t base = 0; base < count; base += SCAN_THREADS) {
        int64_t i = base + threadIdx.x;
        if (i < count) report_fault(p->report, judge_bound(p, given, of_keys, i));
        int offset = cta_scan(i < count ? clamp(integer_at(given, i, 0), 0, rows) : 0, true, &carry);
        if (i < count) offsets[i] = offset;
    }
    __syncthreads();
}

// Four classes to each power of two, longest first.
INLINE int length_class(const Sequence *s, const TileOrder *order) {
    return LENGTH_CLASSES - 1 - ((__float_as_int((float)streamed_rows(order, s) + 1) >> 21) - (127 << 2));
}

// The order within a class varies from run to run, which changes when work is done but not its result.
INLINE void sort_sequences(const Problem *p, const Schedule *schedule) {
    __shared__ int places[LENGTH_CLASSES];
    if (threadIdx.x < LENGTH_CLASSES) places[threadIdx.x] = 0;
    __syncthreads();
    for (int64_t b = threadIdx.x; b < p->batch; b += SCAN_THREADS) {
        Sequence s = sequence_at(p, b);
        atomicAdd(&places[length_class(&s, &schedule->order)], 1);
    }
    __syncthreads();
    int carry = 0, members = threadIdx.x < LENGTH_CLASSES ? places[threadIdx.x] : 0;
    int end = cta_scan(members, false, &carry);
    if (threadIdx.x < LENGTH_CLASSES) places[threadIdx.x] = end - members;
    __syncthreads();
    for (int64_t b = threadIdx.x; b < p->batch; b += SCAN_THREADS) {
        Sequence s = sequence_at(p, b);
        schedule->sequences[atomicAdd(&places[length_class(&s, &schedule->order)], 1)] = b;
    }
    __syncthreads();
}

INLINE void count_tiles(const Problem *p, const Schedule *schedule) {
    int carry = 0;
    if (threadIdx.x == 0) schedule->tiles_before[0] = 0;
    for (int64_t base = 0; base < p->batch; base += SCAN_THREADS) {
        int64_t rank = base + threadIdx.x;
        int tiles = 0;
        if (rank < p->batch) {
            Sequence s = sequence_at(p, schedule->sequences[rank]);
            tiles = (tiled_rows(&schedule->order, &s) + schedule->order.tile_rows - 1) / schedule->order.tile_rows;
        }
        tiles = cta_scan(tiles, false, &carry);
        if (rank < p->batch) schedule->tiles_before[rank + 1] = tiles;
    }
}

KERNEL __launch_bounds__(SCAN_THREADS) exa_prepare(const __grid_constant__ Scheduling job) {
    const Problem *p = &job.problem;
    await_previous_kernel();
    if (p->packed) make_rising(p, &job.given_offsets, false);
    if (present(&p->cu_seqlens_k)) make_rising(p, &job.given_offsets_k, true);
    if (job.audits) audit_sequences(p, 0, 1);
    for (int i = 0; i < job.count; i++) {
        const Schedule *schedule = &job.schedules[i];
        if (threadIdx.x == 0 && schedule->counter) *schedule->counter = 0;
        if (schedule->sequences) sort_sequences(p, schedule), count_tiles(p, schedule);
    }
}
