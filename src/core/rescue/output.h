// The rescue of a row of the output; see pairs.h.
#ifndef EXA_CORE_RESCUE_OUTPUT_H
#define EXA_CORE_RESCUE_OUTPUT_H

#include "core/rescue/pairs.h"

// Whether the row sees values that are not finite in all lost columns. Finding them takes no scores.
SHARED bool is_explained(const Rescue *r, int32_t head, int32_t row, Slice *slice) {
    Range keys = keys_of_row(r->p, r->s, r->batch, row);
    int32_t column = open_question(slice);
    SLOW_FOR (int32_t first = keys.begin; agreed(first < keys.end); first += TEAM) {
        Pair pair = pair_at(r, head, row, first + member());
        TensorRow values = key_row(r, &r->p->v, pair);
        bool spoils = is_seen(pair) && !isfinite(number_in(values, column));
        if (!votes(spoils)) continue;
        add_own_rows(slice, values, 0, spoils);
        column = open_question(slice);
        if (agreed(column < 0)) return true;
        first = keys.begin - TEAM; // for the next column
    }
    return false;
}

// What a kernel has stored of some of the row's columns. Its LSE is written again too, if that is NaN.
SHARED void rescue_output(const Rescue *r, int32_t head, int32_t row, Range columns) {
    const Problem *p = r->p;
    TensorRow out = query_row(r, &p->out, head, row);
    TensorRow rest = query_row(r, &p->out_rest, head, row), lse = query_row(r, &p->lse, head, row);
    Range keys = keys_of_row(p, r->s, r->batch, row);
    Slice slice;
    int32_t end = min32(columns.end, r->value_size);
    SLOW_FOR (int32_t column = columns.begin; agreed(column < end); column += SLICE_COLUMNS) {
        if (!open_slice(&slice, out, column, end)) continue;
        bool lacks_lse = present(&p->lse) && votes(is_lost(lse, 0));
        if (!lacks_lse && is_explained(r, head, row, &slice)) continue;
        FineLse fine = count_row(r, head, row);
        if (agreed(isnan(fine.log_sum))) return;
        if (lacks_lse) store_number(&p->lse, lse.start, fine.shift + fine.log_sum);
        SLOW_FOR (int32_t first = keys.begin; agreed(first < keys.end && fine.log_sum != -INFINITY); first += TEAM) {
            Pair pair = pair_at(r, head, row, first + member());
            float slope, weight = weight_under(fine, score_of(r, pair, &slope)) * dropout_factor(r, pair);
            add_own_rows(&slice, key_row(r, &p->v, pair), (double)weight * key_scale_of(r, &p->v_scale, pair),
                         is_seen(pair));
        }
        close_slice(&slice, out, &rest, 1);
    }
}

#endif
