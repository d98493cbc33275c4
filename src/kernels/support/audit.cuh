// Looks for what core/faults.h describes, and reports it to the host. Kernels that run anyway call these, on spare
// threads.
#pragma once

#include "core/faults.h"
#include "kernels/arguments.h"
#include "kernels/ptx/basics.cuh"
#include "kernels/support/jobs.h"

// A warp reports only once at a time, as each try is a round trip to the host.
INLINE void report_fault(Report *report, Fault fault) {
    if (!RARELY(fault.kind) || lane() != __ffs(__activemask()) - 1) return;
    if (atomicCAS(&report->state, REPORT_EMPTY, REPORT_CLAIMED) != REPORT_EMPTY) return;
    report->fault = fault;
    __threadfence_system();
    *(volatile uint32_t *)&report->state = REPORT_WRITTEN;
}

// The lengths and pages of all sequences, by some `ctas` of the grid. Spare warps share a sequence's pages.
INLINE void audit_sequences(const Problem *p, uint32_t block, uint32_t ctas) {
    if (!has_lists(p)) return;
    uint32_t threads = ctas * blockDim.x, thread = block * blockDim.x + threadIdx.x;
    Fault fault = {};
    ROLLED_FOR (uint32_t index = thread; index < p->batch && !fault.kind; index += threads)
        fault = judge_sequence(p + opaque(0), index); // or the loop holds all that it reads of the problem in registers
    report_fault(p->report, fault);
    if (!present(&p->page_table) || p->batch == 0) return;
    uint32_t sharers = max(threads / 32 / p->batch, 1);
    ROLLED_FOR (uint32_t task = thread / 32; task < p->batch * sharers; task += threads / 32) {
        int index = task / sharers, bad = -1;
        Range entries = pages_in_use(p, index);
#pragma unroll 4
        for (int entry = entries.begin + task % sharers * 32 + lane(); entry < entries.end; entry += 32 * sharers)
            if (judge_page(p, index, entry).kind) bad = entry;
        if (RARELY(bad >= 0)) return report_fault(p->report, judge_page(p, index, bad));
    }
}

// The slots and positions of all tokens. Each of the first `ctas` marks the slots of some ranges, to find repeats.
INLINE void audit_tokens(const Append *job, uint32_t ctas) {
    __shared__ uint32_t taken[AUDITED_SLOTS / 32];
    Fault found = {};
    ROLLED_FOR (int64_t range = blockIdx.x; range == 0 || range * AUDITED_SLOTS < count_slots(job); range += ctas) {
        for (int i = threadIdx.x; i < AUDITED_SLOTS / 32; i += blockDim.x) taken[i] = 0;
        __syncthreads();
#pragma unroll 4
        for (int64_t i = threadIdx.x; i < (int64_t)job->batch * job->tokens; i += blockDim.x) {
            Fault fault = judge_token(job, (int)(i / job->tokens), (int)(i % job->tokens));
            uint64_t slot = fault.value - range * AUDITED_SLOTS;
            uint32_t bit = 1U << slot % 32;
            if (!fault.kind && slot < AUDITED_SLOTS && atomicOr(&taken[slot / 32], bit) & bit)
                fault.kind = REPEATED_SLOT;
            if (RARELY(fault.kind)) found = fault;
        }
        __syncthreads();
    }
    report_fault(job->report, found);
}
