// What the host hands to the small kernels around the attention kernels, and how many threads they take.
#ifndef EXA_KERNELS_SUPPORT_JOBS_H
#define EXA_KERNELS_SUPPORT_JOBS_H

#include "core/faults.h"
#include "kernels/params.h"

enum {
    SUPPORT_THREADS = 256,
    SCAN_THREADS = 1024, // at most, of the kernels that run as a single CTA
    FEWEST_SCAN_THREADS = 128,
    COMBINE_THREADS = 128,
    COMBINING_CTAS = 5,      // on an SM
    COMBINED_VALUES = 4096,  // of a partial, for each CTA
    AUDITING_CTAS = 64,      // at most, of a kernel that has other work
    AUDITED_SLOTS = 1 << 16, // that a CTA of `append` has a bit for
};

typedef struct {
    Problem given;   // with the caller's packed offsets
    Problem problem; // with a clamped and rising copy of them, in the workspace
    StagedKeys staged;
    Schedule schedules[2];
    int32_t most_partials[2];
    View mask_spans;
    int32_t span_shape[3];
    int32_t *key_spans;
    uint32_t key_span_words;
} Preparation;

typedef struct {
    Params params;
    Partials pools[2];
    uint32_t starts[3];    // of each pool's CTAs, and their end; any before them look for bad lengths and pages
    bool follows_decoding; // whose kernel has waited for the inputs already
} Combining;

typedef struct {
    Problem problem;
    StagedKeys staged;
} KeyStaging;

typedef struct {
    Score *to;
    Score score;
} ScoreStaging;

typedef struct {
    MaskJob job;
    bool writes_tiles;
} MaskCut;

typedef struct {
    View from, to;
    int32_t batch, heads, rows;
    int32_t from_columns, to_columns; // columns that `from` lacks become zero
    int32_t more_terms;               // floats may be summed over so many more batches of `from`, `batch` apart
} Copy;

SHARED int32_t slot_auditors(const Append *job) {
    return clamp(ceil_div(count_slots(job), AUDITED_SLOTS), 1, AUDITING_CTAS);
}

// Those that look for bad lengths and pages.
SHARED int64_t auditing_threads(const Problem *p) {
    if (!has_lists(p)) return 0;
    return present(&p->page_table) ? (int64_t)p->batch * max32(p->max_keys / p->page_size / 8, 32) : p->batch + 1;
}

// Of a share of dK and dV: a warp adds one.
SHARED int32_t count_share_slices(const Problem *p) {
    return (int32_t)ceil_div(p->head_size + p->value_size, (int64_t)32 * COLUMN_MULTIPLE);
}

SHARED bool has_unused_rows(const Problem *p) {
    return p->packed || present(&p->q_lengths) || (p->backward && present(&p->kv_lengths));
}

// The logarithm of the CTAs that combine for each partial.
SHARED int32_t combine_share_bits(const Partials *partials) {
    return highest_bit((uint32_t)(partials->lines * partials->columns) / COMBINED_VALUES | 1);
}

#endif
