// Makes ready what a call's sweeps need, so that lengths stay on the device. The first CTA plans; the others do what
// can run beside it.
#pragma once

#include "kernels/support/audit.cuh"
#include "kernels/support/scan.cuh"
#include "kernels/support/unused.cuh"

#define PLANNER_THREADS ((int)blockDim.x)
INLINE int planner_thread(void) { return threadIdx.x; }
INLINE void sync_planners(void) { __syncthreads(); }
INLINE int add_before(int x, int *carry) { return cta_scan(x, false, carry); }
INLINE void add_to_total(int *total, int x) { atomicAdd(total, x); }

#include "schedule/planner.h"

static_assert((int)RANK_CLASSES == SORT_CLASSES, "as take_place has");

// Offsets that fall would make sequences overlap, and key tiles wait for ever.
INLINE void make_rising(const Problem *p, const View *given, const View *rising, bool of_keys) {
    int count = p->batch + 1, rows = of_keys ? p->keys : p->queries, carry = 0;
    ROLLED_FOR (int64_t base = 0; base < count; base += blockDim.x) {
        int64_t i = base + threadIdx.x;
        int offset = cta_scan(i < count ? clamp(integer_at(given, i, 0), 0, rows) : 0, true, &carry);
        if (i < count) ((int32_t *)rising->data)[i] = offset;
    }
    __syncthreads();
}

INLINE void plan_sweeps(const Preparation *job) {
    __shared__ Planner planner;
    const Problem *p = &job->problem, *given = &job->given;
    ROLLED_FOR (int of_keys = 0; of_keys < p->packed + present(&p->cu_seqlens_k); of_keys++)
        make_rising(p, of_keys ? &given->cu_seqlens_k : &given->cu_seqlens, of_keys ? &p->cu_seqlens_k : &p->cu_seqlens,
                    of_keys);
    if (job->staged.rows) choose_staged(p, &job->staged);
    ROLLED_FOR (int i = 0; i < 2; i++) {
        const Schedule *schedule = &job->schedules[i];
        if (threadIdx.x < 2 && schedule->counters) schedule->counters[threadIdx.x] = 0;
        if (schedule->ranking) plan_sweep(p, schedule, job->most_partials[i], &planner);
    }
}

// A warp for each row of the mask's tiles.
INLINE void find_mask_spans(const Preparation *job, uint32_t warp, uint32_t warps) {
    const TileMask *mask = &job->problem.tile_mask;
    const int32_t *shape = job->span_shape;
    int across = ceil_div(job->problem.max_keys, EXA_MASK_TILE);
    ROLLED_FOR (uint32_t line = warp; line < shape[BATCH] * shape[HEAD] * shape[ROW]; line += warps) {
        int row = line % shape[ROW], head = line / shape[ROW] % shape[HEAD], batch = line / shape[ROW] / shape[HEAD];
        const int32_t *tiles = (const int32_t *)element(&mask->tiles, batch, head, row, 0);
        Range span = {INT32_MAX, 0};
#pragma unroll 8
        for (int tile = lane(); tile < across; tile += 32)
            if (tiles[tile * mask->tiles.stride[COLUMN]] != EXA_TILE_EMPTY)
                span.begin = min(span.begin, tile * EXA_MASK_TILE), span.end = (tile + 1) * EXA_MASK_TILE;
        span = Range{LEAST_OF_LANES(span.begin), MOST_OF_LANES(span.end)};
        if (lane() == 0) *(Range *)element(&job->mask_spans, batch, head, row, 0) = span;
    }
}

// These read the offsets as they were given, since the rising ones are still being made.
INLINE void help(const Preparation *job, uint32_t cta, uint32_t ctas) {
    const Problem *p = &job->given;
    uint32_t thread = cta * blockDim.x + threadIdx.x, threads = ctas * blockDim.x;
    ROLLED_FOR (int of_keys = 0; of_keys < p->packed + present(&p->cu_seqlens_k); of_keys++)
        ROLLED_FOR (uint32_t i = thread; i <= p->batch; i += threads)
            report_fault(p->report, judge_bound(p, of_keys ? &p->cu_seqlens_k : &p->cu_seqlens, of_keys, i));
    audit_sequences(p, cta, ctas);
    ROLLED_FOR (int of_keys = 0; has_unused_rows(p) && of_keys <= present(&p->dk); of_keys++)
        clear_unused(p, of_keys, thread, threads);
    if (present(&job->mask_spans)) find_mask_spans(job, thread / 32, threads / 32);
    ROLLED_FOR (uint32_t i = thread; i < job->key_span_words; i += threads) job->key_spans[i] = 0;
}

KERNEL __launch_bounds__(SCAN_THREADS) exa_prepare(const __grid_constant__ Preparation job) {
    await_previous_kernel();
    if (blockIdx.x == 0) plan_sweeps(&job);
    else help(&job, blockIdx.x - 1, gridDim.x - 1);
}

// All that a forward pass without lengths needs.
KERNEL __launch_bounds__(32) exa_clear_counter(uint32_t *counter) {
    await_previous_kernel();
    *counter = 0;
}
