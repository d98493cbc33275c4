// The rescue of results that came out infinite or NaN though the formula may be finite.
//
// A product of tiles multiplies hidden keys by zero, which a NaN survives, and its sums can overflow before they are
// divided. Guarding every step against that would slow all calls. So kernels only look at their results, and what is
// not finite is summed again here, one visible pair at a time and in float64. A whole team calls these.
#ifndef EXA_CORE_RESCUE_PAIRS_H
#define EXA_CORE_RESCUE_PAIRS_H

#include <float.h>

#include "core/cache.h"
#include "core/dropout.h"
#include "core/fine_lse.h"
#include "core/rescue/team.h"

// One sequence of a call.
typedef struct {
    const Problem *p;
    const Sequence *s;
    int32_t batch;
    int32_t key_size, value_size; // of k and v as they lie, which a GPU's problem may have rounded up
} Rescue;

// A member's own query and key.
typedef struct {
    int32_t head, row, key;
    Place place; // of the key; none unless the row sees it
} Pair;

SHARED bool is_seen(Pair pair) { return pair.place.batch >= 0; }
SHARED int32_t key_head_of(const Problem *p, int32_t head) { return head / (p->heads / p->kv_heads); }

SHARED float bias_of(const Rescue *r, Pair pair) {
    const View *bias = &r->p->bias;
    return present(bias) ? number_at(bias, index_of(bias, r->batch, pair.head, r->s->q_start + pair.row, pair.key)) : 0;
}

// The row and the key may lie past the sequence's.
SHARED Pair pair_at(const Rescue *r, int32_t head, int32_t row, int32_t key) {
    const TileMask *mask = &r->p->tile_mask;
    Pair pair = {head, row, key, {-1, 0}};
    int32_t token = r->s->q_start + row;
    if (!covers(keys_of_row(r->p, r->s, r->batch, row), key, 1)) return pair;
    if (present(&mask->tiles) &&
        !(mask_word(mask, mask_tile(mask, r->batch, head, token, key), token, key) >> key % 32 & 1))
        return pair;
    if (bias_of(r, pair) != -INFINITY) pair.place = place_of_key(r->p, r->batch, r->s->k_start, key);
    return pair;
}

SHARED TensorRow query_row(const Rescue *r, const View *view, int32_t head, int32_t row) {
    return tensor_row(view, r->batch, head, r->s->q_start + row);
}

SHARED TensorRow key_row(const Rescue *r, const View *view, Pair pair) {
    return tensor_row(view, pair.place.batch, key_head_of(r->p, pair.head), pair.place.row);
}

SHARED float key_scale_of(const Rescue *r, const Scales *scales, Pair pair) {
    return is_seen(pair) ? scale_at(scales, pair.place.batch, key_head_of(r->p, pair.head), pair.place.row) : 0;
}

// Also gives the soft cap's derivative. A bias is added in float32, as the kernels do, where a huge one absorbs a
// score.
SHARED float score_of(const Rescue *r, Pair pair, float *slope) {
    const Problem *p = r->p;
    double product =
        dot_own_rows(query_row(r, &p->q, pair.head, pair.row), key_row(r, &p->k, pair), r->key_size, is_seen(pair));
    *slope = 1;
    if (!is_seen(pair)) return -INFINITY;
    product *= (double)scale_at(&p->q_scale, r->batch, pair.head, r->s->q_start + pair.row) * p->scale;
    float score = (float)(product * key_scale_of(r, &p->k_scale, pair));
    if (p->softcap != 0) {
        float capped = tanhf(QUOTIENT(score, p->softcap));
        score = p->softcap * capped, *slope = 1 - capped * capped;
    }
    if (present(&p->alibi))
        score -= number_at(&p->alibi, index_of(&p->alibi, r->batch, pair.head, 0, 0)) *
                 fabsf((float)((int64_t)r->s->offset + pair.row - pair.key));
    return score + bias_of(r, pair);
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

// Stops at a NaN.
SHARED FineLse count_row(const Rescue *r, int32_t head, int32_t row) {
    const View *sinks = &r->p->sinks;
    Range keys = keys_of_row(r->p, r->s, r->batch, row);
    float sink = present(sinks) ? number_at(sinks, index_of(sinks, 0, head, 0, 0)) : -INFINITY, slope;
    float top = fmaxf(sink, -FLT_MAX);
    double sum = member() ? 0 : expf(sink - top);
    SLOW_FOR (int32_t first = keys.begin; agreed(first < keys.end) && !votes(isnan(sum)); first += TEAM) {
        float score = score_of(r, pair_at(r, head, row, first + member()), &slope), before = top;
        top = team_maximum(fmaxf(top, score));
        sum = sum * expf(before - top) + expf(score - top);
    }
    FineLse lse = {top, logf((float)team_sum(sum))};
    return lse;
}

#endif
