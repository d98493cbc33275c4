// The rescue of gradients; see rescue.h. All of a call's queries come before its keys, which read their records.
#ifndef EXA_CORE_RESCUE_GRADIENTS_H
#define EXA_CORE_RESCUE_GRADIENTS_H

#include "core/fine_lse.h"
#include "core/rescue.h"

// Its gradient, and those of the keys that it sees, are not finite in the formula either.
SHARED bool is_spoiled(RowRecord record) { return isnan(record.lse.log_sum) || !isfinite(record.delta); }

SHARED double delta_of(const Rescue *r, int32_t head, int32_t row) {
    const Problem *p = r->p;
    TensorRow out = query_row(r, &p->out, head, row), rest = query_row(r, &p->out_rest, head, row);
    double sum = 0;
    ROLLED_FOR (int32_t column = warp_lane(); column < r->value_size; column += WARP_LANES) {
        float x = number_in(out, column);
        if (present(rest.view)) x = with_rest(p->out.type, x, (uint32_t)(int32_t)number_in(rest, column) << 24);
        sum += (double)x * number_in(query_row(r, &p->d_out, head, row), column);
    }
    return sum_of_lanes(sum) - (present(&p->d_lse) ? number_in(query_row(r, &p->d_lse, head, row), 0) : 0);
}

SHARED RowRecord record_row(const Rescue *r, int32_t head, int32_t row) {
    float lse = number_in(query_row(r, &r->p->lse, head, row), 0);
    RowRecord record = {as_fine_lse(lse), isinf(lse) ? 0 : delta_of(r, head, row)};
    // Scores in float64 differ from the kernels' by more than one rounding.
    if (is_coarse(r->p, lse)) record.lse = refine_lse(lse, count_row(r, head, row), 64 * SAME_SCORES_SLACK);
    return record;
}

// What multiplies the pair's row of d_out in dV, or else its key in dQ and its query in dK, but for the scale.
// `counts` tells whether the row sees the key.
SHARED double share_of_pair(const Rescue *r, Pair pair, RowRecord record, bool of_values, bool *counts) {
    const Problem *p = r->p;
    float slope, score = score_of(r, pair, &slope);
    float weight = weight_under(record.lse, score), kept = dropout_factor(r, pair);
    *counts = is_still_seen(r, pair, score);
    if (of_values) return weight * kept;
    double product = dot_own_rows(query_row(r, &p->d_out, pair.head, pair.row), key_row(r, true, pair), r->value_size,
                                  is_seen(pair));
    return (double)weight * slope * (product * kept - record.delta);
}

SHARED void rescue_query(const Rescue *r, int32_t head, int32_t row) {
    const Problem *p = r->p;
    RowRecord record = record_row(r, head, row);
    first_record(p, r->s, r->batch, head)[row] = record;
    TensorRow dq = query_row(r, &p->dq, head, row);
    Range keys = walk_of_row(r, row);
    Slice slice;
    ROLLED_FOR (int32_t column = 0; column < r->key_size && !is_spoiled(record); column += SLICE_COLUMNS) {
        if (!open_slice(&slice, dq, column, r->key_size)) continue;
        ROLLED_FOR (int32_t first = keys.begin; first < keys.end; first += WARP_LANES) {
            Pair pair = pair_in_walk(r, head, row, first + warp_lane());
            bool counts;
            double share = share_of_pair(r, pair, record, false, &counts);
            add_own_rows(&slice, key_row(r, false, pair), share, counts);
        }
        close_slice(&slice, dq, NULL, p->scale);
    }
}

// Adds the rows that are spoiled, or else the others. Returns false as soon as all that is lost is explained.
SHARED bool add_rows_of_key(const Rescue *r, int32_t kv_head, int32_t key, bool of_values, bool spoiled, Slice *slice) {
    const Problem *p = r->p;
    Range one = {key, key + 1}, rows = rows_of_any(r->s, one);
    int32_t group = p->heads / p->kv_heads;
    ROLLED_FOR (int32_t first = rows.begin; first < rows.end; first += WARP_LANES) {
        int32_t row = first + warp_lane(), times = is_indexed(p) ? -1 : 1; // counted only if they matter
        ROLLED_FOR (int32_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
            RowRecord record = first_record(p, r->s, r->batch, head)[min32(row, rows.end - 1)];
            Pair pair = pair_at(r, head, is_spoiled(record) == spoiled ? row : r->s->queries, key);
            if (is_seen(pair) && times < 0) times = times_picked(p, r->batch, kv_head, r->s->q_start + row, key);
            if (times == 0) pair.place.batch = -1;
            if (!votes(is_seen(pair))) continue;
            bool counts;
            double share = share_of_pair(r, pair, record, of_values, &counts);
            add_own_rows(slice, query_row(r, of_values ? &p->d_out : &p->q, head, row), times * share, counts);
            if (spoiled && open_question(slice) < 0) return false;
        }
    }
    return true;
}

SHARED void rescue_key(const Rescue *r, int32_t kv_head, int32_t key) {
    const Problem *p = r->p;
    Slice slice;
    ROLLED_FOR (int32_t of_values = 0; of_values < 2; of_values++) {
        TensorRow gradient = tensor_row(of_values ? &p->dv : &p->dk, r->batch, kv_head, r->s->k_start + key);
        int32_t size = of_values ? r->value_size : r->key_size;
        ROLLED_FOR (int32_t column = 0; column < size; column += SLICE_COLUMNS) {
            bool is_open = open_slice(&slice, gradient, column, size);
            ROLLED_FOR (int32_t spoiled = 1; spoiled >= 0 && is_open; spoiled--)
                is_open = add_rows_of_key(r, kv_head, key, of_values, spoiled, &slice);
            if (is_open) close_slice(&slice, gradient, NULL, of_values ? 1 : p->scale);
        }
    }
}

#endif
