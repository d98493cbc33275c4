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

typedef enum { IN_DQ, IN_DK, IN_DV } WhichGradient;

// The pair's key in dQ, its query in dK, and its row of d_out in dV.
SHARED TensorRow summand_of(const Rescue *r, Pair pair, WhichGradient to) {
    if (to == IN_DQ) return key_row(r, false, pair);
    return query_row(r, to == IN_DV ? &r->p->d_out : &r->p->q, pair.head, pair.row);
}

// Adds each member's pair so many times, but for the scale. Tangents have the same walks, and one of these of their
// own.
typedef void AddPair(const Rescue *r, Pair pair, RowRecord record, WhichGradient to, int32_t times, Slice *slice);

SHARED void add_gradient(const Rescue *r, Pair pair, RowRecord record, WhichGradient to, int32_t times, Slice *slice) {
    float slope, score = score_of(r, pair, &slope);
    float weight = weight_under(record.lse, score), kept = dropout_factor(r, pair);
    double share = weight * kept;
    if (to != IN_DV) {
        double product = dot_own_rows(summand_of(r, pair, IN_DV), key_row(r, true, pair), r->value_size, is_seen(pair));
        share = (double)weight * slope * (product * kept - record.delta);
    }
    add_own_rows(slice, summand_of(r, pair, to), times * share, is_still_seen(r, pair, score));
}

// Also leaves the row's record for the keys.
SHARED void sum_query_again(const Rescue *r, int32_t head, int32_t row, RowRecord record, AddPair add_pair) {
    const Problem *p = r->p;
    first_record(p, r->s, r->batch, head)[row] = record;
    TensorRow dq = query_row(r, &p->dq, head, row);
    Range keys = walk_of_row(r, row);
    Slice slice;
    ROLLED_FOR (int32_t column = 0; column < r->key_size && !is_spoiled(record); column += SLICE_COLUMNS) {
        if (!open_slice(&slice, dq, column, r->key_size)) continue;
        ROLLED_FOR (int32_t first = keys.begin; first < keys.end; first += WARP_LANES)
            add_pair(r, pair_in_walk(r, head, row, first + warp_lane()), record, IN_DQ, 1, &slice);
        close_slice(&slice, dq, NULL, p->scale);
    }
}

// Adds the rows that are spoiled, or else the others. Returns false as soon as all that is lost is explained.
SHARED bool add_rows_of_key(const Rescue *r, int32_t kv_head, int32_t key, WhichGradient to, bool spoiled,
                            AddPair add_pair, Slice *slice) {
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
            add_pair(r, pair, record, to, times, slice);
            if (spoiled && open_question(slice) < 0) return false;
        }
    }
    return true;
}

SHARED void sum_key_again(const Rescue *r, int32_t kv_head, int32_t key, AddPair add_pair) {
    const Problem *p = r->p;
    Slice slice;
    ROLLED_FOR (int32_t of_values = 0; of_values < 2; of_values++) {
        TensorRow gradient = tensor_row(of_values ? &p->dv : &p->dk, r->batch, kv_head, r->s->k_start + key);
        int32_t size = of_values ? r->value_size : r->key_size;
        ROLLED_FOR (int32_t column = 0; column < size; column += SLICE_COLUMNS) {
            bool is_open = open_slice(&slice, gradient, column, size);
            ROLLED_FOR (int32_t spoiled = 1; spoiled >= 0 && is_open; spoiled--)
                is_open = add_rows_of_key(r, kv_head, key, of_values ? IN_DV : IN_DK, spoiled, add_pair, &slice);
            if (is_open) close_slice(&slice, gradient, NULL, of_values ? 1 : p->scale);
        }
    }
}

SHARED void rescue_query(const Rescue *r, int32_t head, int32_t row) {
    sum_query_again(r, head, row, record_row(r, head, row), add_gradient);
}

SHARED void rescue_key(const Rescue *r, int32_t kv_head, int32_t key) { sum_key_again(r, kv_head, key, add_gradient); }

#endif
