// The rescue of the two tangent passes; see rescue.h. `r->p->tangents` must point to memory that the caller can read.
//
// exa_forward_tangent calls rescue_output_tangent for a row once that is stored. It counts the row itself, so it needs
// no records, and does not read the problem's out.
//
// exa_backward_tangent calls rescue_query_tangent for every query in use, and then rescue_key_tangent for the keys.
// As in rescue_gradients.h, they need Problem's `records` (count_records of them, holding anything), `record_rows` and
// `coarse_lse`. They only read the tangents' out and LSE, and leave d_bias alone.
#ifndef EXA_CORE_RESCUE_TANGENTS_H
#define EXA_CORE_RESCUE_TANGENTS_H

#include "core/rescue_gradients.h"

// For a view that is shaped like k or v.
SHARED TensorRow row_of_key(const Rescue *r, const View *view, Pair pair) {
    return tensor_row(view, pair.place.batch, key_head_of(r->p, pair.head), pair.place.row);
}

// The product of the pair's rows in two views, of which either may be absent.
SHARED double dot_of_pair(const Rescue *r, Pair pair, const View *by_query, const View *by_key, int32_t columns) {
    return dot_own_rows(query_row(r, by_query, pair.head, pair.row), row_of_key(r, by_key, pair), columns,
                        is_seen(pair) && present(by_query) && present(by_key));
}

SHARED double score_tangent_of(const Rescue *r, Pair pair) {
    const Problem *p = r->p;
    const Tangents *t = p->tangents;
    double sum = dot_of_pair(r, pair, &t->q, &p->k, r->key_size) + dot_of_pair(r, pair, &p->q, &t->k, r->key_size);
    sum *= p->scale;
    if (!is_seen(pair) || !present(&t->bias)) return sum;
    return sum + number_at(&t->bias, index_of(&t->bias, r->batch, pair.head, r->s->q_start + pair.row, pair.key));
}

// Forward mode.

typedef struct {
    FineLse lse;
    double total;       // of the weights under that, the sink's included: 1 but for rounding
    double lse_tangent; // NaN if the row sees a score or a score's tangent that makes it so
} RowTangent;

// Takes no exponential, and stops at the first.
SHARED bool sees_lost_score_tangent(const Rescue *r, int32_t head, int32_t row) {
    Range keys = walk_of_row(r, row);
    ROLLED_FOR (int32_t first = keys.begin; agreed(first < keys.end); first += WARP_LANES)
        if (votes(!isfinite(score_tangent_of(r, pair_at(r, head, row, first + warp_lane()))))) return true;
    return false;
}

SHARED RowTangent count_row_tangent(const Rescue *r, int32_t head, int32_t row) {
    const View *sinks = &r->p->sinks;
    Range keys = walk_of_row(r, row);
    RowTangent counted = {count_row(r, head, row), 1, 0};
    if (agreed(counted.lse.log_sum == -INFINITY)) return counted;
    double total = 0, sum = 0;
    if (present(sinks) && warp_lane() == 0)
        total = weight_under(counted.lse, number_at(sinks, index_of(sinks, 0, head, 0, 0)));
    ROLLED_FOR (int32_t first = keys.begin; agreed(first < keys.end); first += WARP_LANES) {
        Pair pair = pair_at(r, head, row, first + warp_lane());
        float slope, weight = weight_under(counted.lse, score_of(r, pair, &slope));
        total += weight, sum += weight * score_tangent_of(r, pair);
    }
    counted.total = sum_of_lanes(total), counted.lse_tangent = sum_of_lanes(sum) / counted.total;
    return counted;
}

// As is_explained, for the values' tangents. Columns that the values have explained stay so.
SHARED bool is_explained_by_tangents(const Rescue *r, int32_t head, int32_t row, Slice *slice) {
    const View *view = &r->p->tangents->v;
    Range keys = walk_of_row(r, row);
    ROLLED_FOR (int32_t first = keys.begin; agreed(first < keys.end && present(view)); first += WARP_LANES) {
        Pair pair = pair_at(r, head, row, first + warp_lane());
        TensorRow values = row_of_key(r, view, pair);
        int32_t column = open_question(slice);
        bool spoils = is_seen(pair) && !isfinite(number_in(values, column));
        if (!votes(spoils)) continue;
        add_own_rows(slice, values, 0, spoils);
        if (agreed(open_question(slice) < 0) || is_explained(r, head, row, slice)) return true;
        first = keys.begin - WARP_LANES; // for the next column
    }
    return false;
}

SHARED void add_output_tangent(const Rescue *r, int32_t head, int32_t row, RowTangent counted, Slice *slice) {
    const View *tangents = &r->p->tangents->v;
    Range keys = walk_of_row(r, row);
    ROLLED_FOR (int32_t first = keys.begin; agreed(first < keys.end && counted.lse.log_sum != -INFINITY);
                first += WARP_LANES) {
        Pair pair = pair_at(r, head, row, first + warp_lane());
        float slope, weight = weight_under(counted.lse, score_of(r, pair, &slope));
        double centred = score_tangent_of(r, pair) - counted.lse_tangent;
        add_own_rows(slice, row_of_key(r, &r->p->v, pair), weight * centred, is_seen(pair));
        add_own_rows(slice, row_of_key(r, tangents, pair), weight, is_seen(pair) && present(tangents));
    }
}

// Writes again what is not finite in the row of the tangents' out and LSE.
SHARED void rescue_output_tangent(const Rescue *r, int32_t head, int32_t row) {
    const Tangents *t = r->p->tangents;
    TensorRow out = query_row(r, &t->out, head, row), lse = query_row(r, &t->lse, head, row);
    if (agreed(isnan(number_in(query_row(r, &r->p->lse, head, row), 0)))) return;
    bool is_counted = votes(is_lost(lse, 0));
    RowTangent counted = {{0, 0}, 1, 0};
    if (is_counted) {
        if (sees_lost_score_tangent(r, head, row)) return;
        counted = count_row_tangent(r, head, row);
        store_number(&t->lse, lse.start, (float)counted.lse_tangent);
    }
    Slice slice;
    ROLLED_FOR (int32_t column = 0; agreed(column < r->value_size); column += SLICE_COLUMNS) {
        if (!open_slice(&slice, out, column, r->value_size)) continue;
        if (is_explained(r, head, row, &slice) || is_explained_by_tangents(r, head, row, &slice)) continue;
        if (!is_counted) counted = count_row_tangent(r, head, row), is_counted = true;
        add_output_tangent(r, head, row, counted, &slice);
        close_slice(&slice, out, NULL, 1 / counted.total);
    }
}

// Second derivatives.

// d_out . the output's tangent, for each member that wants it.
SHARED double delta_tangent_of(const Rescue *r, int32_t head, int32_t row, bool wanted) {
    return dot_own_rows(query_row(r, &r->p->d_out, head, row), query_row(r, &r->p->tangents->out, head, row),
                        r->value_size, wanted);
}

SHARED float lse_tangent_of(const Rescue *r, int32_t head, int32_t row) {
    return number_in(query_row(r, &r->p->tangents->lse, head, row), 0);
}

// `moved` is the tangent of the score's gradient or, in dV, of the weight.
SHARED void add_tangent(const Rescue *r, Pair pair, RowRecord record, WhichGradient to, int32_t times, Slice *slice) {
    const Problem *p = r->p;
    const Tangents *t = p->tangents;
    float slope, weight = weight_under(record.lse, score_of(r, pair, &slope));
    double centred = score_tangent_of(r, pair) - (is_seen(pair) ? lse_tangent_of(r, pair.head, pair.row) : 0);
    double gradient = 0, moved = weight * centred;
    if (to != IN_DV) {
        gradient = weight * (dot_of_pair(r, pair, &p->d_out, &p->v, r->value_size) - record.delta);
        moved = gradient * centred + weight * (dot_of_pair(r, pair, &p->d_out, &t->v, r->value_size) -
                                               delta_tangent_of(r, pair.head, pair.row, is_seen(pair)));
    }
    TensorRow tangent = to == IN_DQ ? row_of_key(r, &t->k, pair) : query_row(r, &t->q, pair.head, pair.row);
    add_own_rows(slice, summand_of(r, pair, to), times * moved, is_seen(pair));
    add_own_rows(slice, tangent, times * gradient, is_seen(pair) && to != IN_DV && present(tangent.view));
}

// A row whose own tangents are not finite is recorded as spoiled.
SHARED void rescue_query_tangent(const Rescue *r, int32_t head, int32_t row) {
    RowRecord record = record_row(r, head, row);
    double own = delta_tangent_of(r, head, row, warp_lane() == 0) + lse_tangent_of(r, head, row);
    if (votes(!isfinite(own)) && !isinf(record.lse.log_sum)) record.delta = NAN;
    sum_query_again(r, head, row, record, add_tangent);
}

SHARED void rescue_key_tangent(const Rescue *r, int32_t kv_head, int32_t key) {
    sum_key_again(r, kv_head, key, add_tangent);
}

#endif
