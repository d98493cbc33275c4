// What the host hands to the small kernels around the attention kernels, and how many threads they take.
#ifndef EXA_KERNELS_SUPPORT_JOBS_H
#define EXA_KERNELS_SUPPORT_JOBS_H

#include "core/faults.h"
#include "kernels/params.h"

enum {
    SUPPORT_THREADS = 256,
    SCAN_THREADS = 1024,     // of the kernels that run as a single CTA
    COMBINE_THREADS = 128,   // so that a CTA finds registers beside the decoding kernel
    COMBINED_COLUMNS = 4,    // that a thread combines of a split tile's results
    AUDITING_CTAS = 64,      // at most, of a kernel that has other work
    AUDITED_SLOTS = 1 << 16, // that a CTA of `append` has a bit for
};

typedef struct {
    Problem problem; // its packed offsets lie in the workspace, and become a clamped and rising copy of these
    View given_offsets, given_offsets_k;
    bool audits; // the lengths and pages, unless the kernel that combines a decoding kernel's pieces will
    int32_t count;
    Schedule schedules[2];
} Scheduling;

typedef struct {
    MaskJob job;
    bool writes_tiles;
} MaskCut;

typedef struct {
    View from, to;
    int32_t batch, heads, rows;
    int32_t from_columns, to_columns; // columns that `from` lacks become zero
} Copy;

SHARED int32_t slot_auditors(const Append *job) {
    return clamp(ceil_div(count_slots(job), AUDITED_SLOTS), 1, AUDITING_CTAS);
}

// The CTAs that look for bad lengths and pages beside those that combine a decoding kernel's pieces.
SHARED int32_t sequence_auditors(const Problem *p) {
    if (!has_lists(p)) return 0;
    int64_t threads =
        present(&p->page_table) ? (int64_t)p->batch * max32(p->max_keys / p->page_size / 8, 32) : p->batch;
    return (int32_t)clamp(ceil_div(threads, COMBINE_THREADS), 1, AUDITING_CTAS);
}

#endif
