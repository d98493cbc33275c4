// A huge LSE, such as that of a row which a bias of -1e9 hides as a whole, has no bits left for the log of the row's
// sum. The backward pass counts such a row again, and keeps the two parts apart.
#ifndef EXA_CORE_FINE_LSE_H
#define EXA_CORE_FINE_LSE_H

#include "schedule/tiles.h"

// Past this, an LSE is rounded by more than float32 gradients may be off.
#define COARSE_IN_FLOAT32 0x1p8F

SHARED bool is_coarse(const Problem *p, float lse) { return fabsf(lse) > p->coarse_lse && !isinf(lse); }

// A row without keys gets no weights.
SHARED FineLse as_fine_lse(float lse) {
    FineLse fine = {0, lse == -INFINITY ? INFINITY : lse};
    return fine;
}

// `counted` is over the call's own keys. If it is lower by more than `slack` of the LSE, the row has others elsewhere.
SHARED FineLse refine_lse(float lse, FineLse counted, float slack) {
    FineLse given = {lse, 0};
    return (double)counted.shift + counted.log_sum < (double)lse - fabsf(lse) * slack ? given : counted;
}

// For scores that have the forward pass's bits.
#define SAME_SCORES_SLACK 0x1p-22F

// Records lie in slots of p->record_rows.
SHARED int64_t count_records(const Problem *p) {
    return row_blocks_per_head(p, p->record_rows) * p->record_rows * p->heads;
}

SHARED RowRecord *first_record(const Problem *p, const Sequence *s, int32_t batch, int32_t head) {
    int64_t row_block =
        head * row_blocks_per_head(p, p->record_rows) + first_row_block(p, batch, s->q_start, p->record_rows);
    return p->records + row_block * p->record_rows;
}

#endif
