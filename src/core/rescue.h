// The rescue of results that came out infinite or NaN though the formula may be finite.
//
// A product of tiles multiplies hidden keys by zero, which a NaN survives, and its sums can overflow before they are
// divided. Guarding every step against that would slow all calls. So kernels only look at their results, and what is
// not finite is summed again here, one visible pair at a time and in float64.
#ifndef EXA_CORE_RESCUE_H
#define EXA_CORE_RESCUE_H

#include <float.h>

#include "core/dropout.h"
#include "core/score.h"
#include "core/visible.h"

// Of the larger functions, which a file may choose not to inline.
#ifndef RESCUE_PART
#define RESCUE_PART SHARED
#endif

// Every condition around a team's exchanges goes through this. A compiler that doubts whether a warp stays together
// here doubts it in the whole kernel, and gives up its uniform registers.
SHARED bool agreed(bool x) { return votes(x); }

// A whole warp calls these. Its lanes take different keys or rows, and share the columns.
enum { SLICE_COLUMNS = 128, OWN_COLUMNS = SLICE_COLUMNS / WARP_LANES };

SHARED int32_t first_voter(uint32_t voters) { return highest_bit(voters & -voters); }

SHARED double sum_of_lanes(double x) {
    ROLLED_FOR (int32_t distance = 1; distance < WARP_LANES; distance *= 2) x += OF_LANE(x, warp_lane() ^ distance);
    return x;
}

SHARED float maximum_of_lanes(float x) {
    ROLLED_FOR (int32_t distance = 1; distance < WARP_LANES; distance *= 2)
        x = fmaxf(x, OF_LANE(x, warp_lane() ^ distance));
    return x;
}

typedef struct {
    const View *view;
    int64_t start;
    // A blockwise row of k or v is read through these instead.
    const Problem *blockwise;
    bool of_values;
    int32_t head;
    Place place;
} TensorRow;

SHARED TensorRow tensor_row(const View *view, int32_t batch, int32_t head, int32_t row) {
    TensorRow found = {view, index_of(view, batch, head, row, 0), NULL, false, head, {batch, row}};
    return found;
}

SHARED TensorRow row_of_member(TensorRow own, int32_t member) {
    own.start = OF_LANE(own.start, member);
    if (own.blockwise)
        own.place.batch = OF_LANE(own.place.batch, member), own.place.row = OF_LANE(own.place.row, member);
    return own;
}

SHARED int64_t index_in(TensorRow row, int32_t column) { return row.start + column * row.view->stride[COLUMN]; }

RESCUE_PART float number_in(TensorRow row, int32_t column) {
    if (row.blockwise) return key_number(row.blockwise, row.of_values, row.head, row.place, column);
    return number_at(row.view, index_in(row, column));
}

// Each member that wants it gets the product of its own two rows.
RESCUE_PART double dot_own_rows(TensorRow a, TensorRow b, int32_t columns, bool wanted) {
    double mine = 0;
    ROLLED_FOR (uint32_t left = votes(wanted); left; left &= left - 1) {
        int32_t asker = first_voter(left);
        TensorRow x = row_of_member(a, asker), y = row_of_member(b, asker);
        double sum = 0;
        ROLLED_FOR (int32_t column = warp_lane(); column < columns; column += WARP_LANES)
            sum += (double)number_in(x, column) * number_in(y, column);
        sum = sum_of_lanes(sum);
        if (warp_lane() == asker) mine = sum;
    }
    return mine;
}

// Up to SLICE_COLUMNS of a result's row, of which those that are not finite are summed again.
typedef struct {
    int32_t first, count; // this member's columns, which lie WARP_LANES apart
    bool lost[OWN_COLUMNS];
    double sums[OWN_COLUMNS];
} Slice;

SHARED int32_t column_in(const Slice *slice, int32_t i) { return slice->first + i * WARP_LANES; }

SHARED bool is_lost(TensorRow result, int32_t column) {
    int64_t index = index_in(result, column);
    if (result.view->type == EXA_FLOAT32) return !isfinite(((const float *)result.view->data)[index]);
    uint32_t exponent = result.view->type == EXA_FLOAT16 ? 0x7C00 : 0x7F80;
    return (((const uint16_t *)result.view->data)[index] & exponent) == exponent;
}

// Returns whether anything is lost.
RESCUE_PART bool open_slice(Slice *slice, TensorRow result, int32_t first, int32_t end) {
    bool any = false;
    slice->first = first + warp_lane(),
    slice->count = min32((end - slice->first + WARP_LANES - 1) / WARP_LANES, OWN_COLUMNS);
    ROLLED_FOR (int32_t i = 0; i < slice->count; i++)
        slice->sums[i] = 0, slice->lost[i] = is_lost(result, column_in(slice, i)), any |= slice->lost[i];
    return votes(any);
}

// Adds the own row of each member that wants it, times that member's weight.
RESCUE_PART void add_own_rows(Slice *slice, TensorRow row, double weight, bool wanted) {
    ROLLED_FOR (uint32_t left = votes(wanted); left; left &= left - 1) {
        TensorRow from = row_of_member(row, first_voter(left));
        double times = OF_LANE(weight, first_voter(left));
        ROLLED_FOR (int32_t i = 0; i < slice->count; i++)
            slice->sums[i] += times * number_in(from, column_in(slice, i));
    }
}

// The team's first lost column whose sum is still finite, or -1. Without one, the kernel's result was right.
SHARED int32_t open_question(const Slice *slice) {
    int32_t column = -1;
    ROLLED_FOR (int32_t i = 0; i < slice->count; i++)
        if (slice->lost[i] && isfinite(slice->sums[i])) column = column_in(slice, i);
    uint32_t askers = votes(column >= 0);
    return askers ? OF_LANE(column, first_voter(askers)) : -1;
}

// `rest` is the result's, and may be absent.
RESCUE_PART void close_slice(const Slice *slice, TensorRow result, const TensorRow *rest, double factor) {
    ROLLED_FOR (int32_t i = 0; i < slice->count; i++) {
        if (!slice->lost[i]) continue;
        float x = (float)(slice->sums[i] * factor);
        store_number(result.view, index_in(result, column_in(slice, i)), x);
        if (rest && present(rest->view))
            ((uint8_t *)rest->view->data)[index_in(*rest, column_in(slice, i))] =
                rest_on_top(result.view->type, x) >> 24;
    }
}

// One sequence of a call.
typedef struct {
    const Problem *p;
    const Sequence *s;
    int32_t batch;
    int32_t key_size, value_size; // of k and v as they lie, which a GPU's problem may have rounded up
    bool ignores_indices, ignores_blocks, ignores_score; // constants in kernels that never meet them
} Rescue;

// A member's own query and key.
typedef struct {
    int32_t head, row, key;
    Place place; // of the key; none unless the row sees it
} Pair;

SHARED bool is_seen(Pair pair) { return pair.place.batch >= 0; }
SHARED int32_t key_head_of(const Problem *p, int32_t head) { return head / (p->heads / p->kv_heads); }

SHARED bool has_score(const Rescue *r) { return !r->ignores_score && r->p->score; }

// Whether a score function hides a key is known only from its result.
SHARED bool is_still_seen(const Rescue *r, Pair pair, float score) {
    return is_seen(pair) && !(has_score(r) && score == -INFINITY);
}

SHARED float bias_of(const Rescue *r, Pair pair) {
    const View *bias = &r->p->bias;
    return present(bias) ? number_at(bias, index_of(bias, r->batch, pair.head, r->s->q_start + pair.row, pair.key)) : 0;
}

// The row and the key may lie past the sequence's. A score function may bring back a key whose bias is -inf.
RESCUE_PART Pair pair_at(const Rescue *r, int32_t head, int32_t row, int32_t key) {
    const TileMask *mask = &r->p->tile_mask;
    Pair pair = {head, row, key, {-1, 0}};
    int32_t token = r->s->q_start + row;
    if (!covers(keys_of_row(r->p, r->s, r->batch, row), key, 1)) return pair;
    if (present(&mask->tiles) &&
        !(mask_word(mask, mask_tile(mask, r->batch, head, token, key), token, key) >> (uint32_t)key % 32 & 1))
        return pair;
    if (has_score(r) || bias_of(r, pair) != -INFINITY) pair.place = place_of_key(r->p, r->batch, r->s->k_start, key);
    return pair;
}

SHARED bool walks_picks(const Rescue *r) { return !r->ignores_indices && is_indexed(r->p); }

// A row walks its keys, or its picks.
SHARED Range walk_of_row(const Rescue *r, int32_t row) {
    Range picks = {0, count_picks(r->p)};
    return walks_picks(r) ? picks : keys_of_row(r->p, r->s, r->batch, row);
}

RESCUE_PART Pair pair_in_walk(const Rescue *r, int32_t head, int32_t row, int32_t n) {
    Range all = {0, r->s->keys};
    if (walks_picks(r)) n = picked_key(r->p, r->batch, key_head_of(r->p, head), r->s->q_start + row, all, n);
    return pair_at(r, head, row, n);
}

SHARED TensorRow query_row(const Rescue *r, const View *view, int32_t head, int32_t row) {
    return tensor_row(view, r->batch, head, r->s->q_start + row);
}

SHARED TensorRow key_row(const Rescue *r, bool of_values, Pair pair) {
    const Problem *p = r->p;
    TensorRow row = tensor_row(of_values ? &p->v : &p->k, pair.place.batch, key_head_of(p, pair.head), pair.place.row);
    if (!r->ignores_blocks && is_blockwise(p, of_values)) row.blockwise = p, row.of_values = of_values;
    return row;
}

// What the row's numbers are still to be multiplied by.
SHARED float key_scale_of(const Rescue *r, bool of_values, Pair pair) {
    TensorRow row = key_row(r, of_values, pair);
    if (!is_seen(pair) || row.blockwise) return is_seen(pair);
    return scale_at(of_values ? &r->p->v_scale : &r->p->k_scale, row.place.batch, row.head, row.place.row);
}

// Only a backward pass has the program that gives the slope.
SHARED float through_function(const Rescue *r, Pair pair, float score, float *slope) {
    const Score *function = r->p->score;
    Site at = {r->batch, pair.head, pair.row, pair.key, r->s->q_start, r->s->k_start};
    uint32_t second;
    score = run_program(function, r->p->backward ? function->sloped : function->value, at, score, &second);
    if (r->p->backward) *slope *= float_of(second);
    return score;
}

// Also gives the derivative of the soft cap and the score function. A bias is added in float32, as the kernels do,
// where a huge one absorbs a score.
RESCUE_PART float score_of(const Rescue *r, Pair pair, float *slope) {
    const Problem *p = r->p;
    double product =
        dot_own_rows(query_row(r, &p->q, pair.head, pair.row), key_row(r, false, pair), r->key_size, is_seen(pair));
    *slope = 1;
    if (!is_seen(pair)) return -INFINITY;
    product *= (double)scale_at(&p->q_scale, r->batch, pair.head, r->s->q_start + pair.row) * p->scale;
    float score = (float)(product * key_scale_of(r, false, pair));
    if (p->softcap != 0) {
        float capped = tanhf(QUOTIENT(score, p->softcap));
        score = p->softcap * capped, *slope = 1 - capped * capped;
    }
    if (present(&p->alibi))
        score -= number_at(&p->alibi, index_of(&p->alibi, r->batch, pair.head, 0, 0)) *
                 fabsf((float)((int64_t)r->s->offset + pair.row - pair.key));
    float bias = bias_of(r, pair);
    if (!has_score(r)) return score + bias;
    return through_function(r, pair, bias == -INFINITY ? bias : score + bias, slope);
}

SHARED float weight_under(FineLse lse, float score) {
    float exponent = score - lse.shift - lse.log_sum;
    return expf(exponent > 0 ? 0 : exponent);
}

SHARED float dropout_factor(const Rescue *r, Pair pair) {
    const Problem *p = r->p;
    if (!p->dropout_threshold) return 1;
    RandomPair origin = dropout_origin(p, r->batch, pair.head);
    return dropout_keeps(origin, pair.row, pair.key, p->dropout_threshold) ? p->dropout_gain : 0;
}

// Stops at a NaN. `largest` is of the keys' scores, without the sink.
RESCUE_PART FineLse count_scores(const Rescue *r, int32_t head, int32_t row, float *largest) {
    const View *sinks = &r->p->sinks;
    Range keys = walk_of_row(r, row);
    float sink = present(sinks) ? number_at(sinks, index_of(sinks, 0, head, 0, 0)) : -INFINITY, slope;
    float top = fmaxf(sink, -FLT_MAX);
    double sum = warp_lane() ? 0 : expf(sink - top);
    *largest = -INFINITY;
    ROLLED_FOR (int32_t first = keys.begin; agreed(first < keys.end) && !votes(isnan(sum)); first += WARP_LANES) {
        float score = score_of(r, pair_in_walk(r, head, row, first + warp_lane()), &slope), before = top;
        *largest = maximum_of_lanes(fmaxf(*largest, score)), top = fmaxf(top, *largest);
        sum = sum * expf(before - top) + expf(score - top);
    }
    FineLse lse = {top, logf((float)sum_of_lanes(sum))};
    return lse;
}

SHARED FineLse count_row(const Rescue *r, int32_t head, int32_t row) {
    float largest;
    return count_scores(r, head, row, &largest);
}

// A whole warp calls it. Only a score function makes it take scores.
SHARED bool is_wanted_and_seen(const Rescue *r, Pair pair, bool wanted) {
    if (!has_score(r)) return wanted;
    float slope;
    if (!wanted) pair.place.batch = -1;
    return score_of(r, pair, &slope) != -INFINITY;
}

// The rescue of a row of the output; see rescue.h.

// Whether the row sees values that are not finite in all lost columns.
SHARED bool is_explained(const Rescue *r, int32_t head, int32_t row, Slice *slice) {
    Range keys = walk_of_row(r, row);
    int32_t column = open_question(slice);
    ROLLED_FOR (int32_t first = keys.begin; agreed(first < keys.end); first += WARP_LANES) {
        Pair pair = pair_in_walk(r, head, row, first + warp_lane());
        TensorRow values = key_row(r, true, pair);
        bool spoils = is_wanted_and_seen(r, pair, is_seen(pair) && !isfinite(number_in(values, column)));
        if (!votes(spoils)) continue;
        add_own_rows(slice, values, 0, spoils);
        column = open_question(slice);
        if (agreed(column < 0)) return true;
        first = keys.begin - WARP_LANES; // for the next column
    }
    return false;
}

// What a kernel has stored of some of the row's columns. Its LSE and maximum are written again too, if NaN.
SHARED void rescue_output(const Rescue *r, int32_t head, int32_t row, Range columns) {
    const Problem *p = r->p;
    TensorRow out = query_row(r, &p->out, head, row);
    TensorRow rest = query_row(r, &p->out_rest, head, row);
    TensorRow witness = query_row(r, present(&p->lse) ? &p->lse : &p->row_max, head, row);
    Range keys = walk_of_row(r, row);
    Slice slice;
    int32_t end = min32(columns.end, r->value_size);
    ROLLED_FOR (int32_t column = columns.begin; agreed(column < end); column += SLICE_COLUMNS) {
        if (!open_slice(&slice, out, column, end)) continue;
        bool lacks_lse = present(witness.view) && votes(is_lost(witness, 0));
        if (!lacks_lse && is_explained(r, head, row, &slice)) continue;
        float largest;
        FineLse fine = count_scores(r, head, row, &largest);
        if (agreed(isnan(fine.log_sum))) return;
        if (lacks_lse && present(&p->lse)) ((float *)p->lse.data)[witness.start] = fine.shift + fine.log_sum;
        if (lacks_lse && present(&p->row_max))
            ((float *)p->row_max.data)[query_row(r, &p->row_max, head, row).start] = largest;
        ROLLED_FOR (int32_t first = keys.begin; agreed(first < keys.end && fine.log_sum != -INFINITY);
                    first += WARP_LANES) {
            Pair pair = pair_in_walk(r, head, row, first + warp_lane());
            float slope, score = score_of(r, pair, &slope),
                         weight = weight_under(fine, score) * dropout_factor(r, pair);
            add_own_rows(&slice, key_row(r, true, pair), (double)weight * key_scale_of(r, true, pair),
                         is_still_seen(r, pair, score));
        }
        close_slice(&slice, out, &rest, 1);
    }
}

#endif
