// The gradients of a score function's tables, from a fragment with queries down. A lookup's shares are the new scores'
// gradient times its partial derivative. They go to exact sums, so no order of CTAs changes a bit.
#pragma once

#include "kernels/fragment/gradients.cuh"

// A fragment in local memory. The compiler would let an array of the same type share its place, and leave the
// registers.
typedef float4 Stashed[SCORES / 4];

// Adds a lookup's shares to their sums. `indices` lie in local memory, and mean something only ALONG_VALUE.
typedef void AddShares(const Problem *p, const Lookup *lookup, Corner at, const float *shares, const float *indices);

// For any lookup. Neighbours often read one entry, and are added up first.
INLINE void add_one_by_one(const Problem *p, const Lookup *lookup, Corner at, const float *shares,
                           const float *indices) {
    Stashed room;
    float *kept = (float *)IN_LOCAL_MEMORY(room), total = 0;
    UNROLLED_FOR (int i = 0; i < SCORES; i++) kept[i] = shares[i];
    Sites sites = sites_of(at);
    int64_t open = 0;
    ROLLED_FOR (int n = 0; n < SCORES; n++) {
        int i = n / POSITIONS * 2 + n % POSITIONS / 2 * 4 + n % 2;
        if (kept[i] == 0) continue;
        Site site = site_of(p, &sites, i);
        int64_t sum =
            sum_of_entry(p->score, lookup, site.batch, site.head, lookup_index(lookup, site, bits_of(indices[i])));
        if (sum != open) add_exactly(p->score->sums, open, total), total = 0;
        open = sum, total += kept[i];
    }
    add_exactly(p->score->sums, open, total);
    __syncwarp();
}

// Turns `s` from products into the scores that the function gets, and `dp` into the gradient of those that it gives.
// Off an edge, `visible` has all bits.
INLINE void make_new_gradients(const Params *params, Corner at, const Early *early, bool edge, Bits visible, float *s,
                               float *dp, const float *lse, const float *delta) {
    float weights[SCORES], undo_gain = __fdividef(1, params->scoring.gain);
    subtract_delta(params, early, dp, delta);
    cap_products(params, s);
    move_scores(params, at, early, s);
    UNROLLED_FOR (int i = 0; i < SCORES; i++) weights[i] = s[i];
    apply_function(params, at, early, weights, NULL);
    if (!has_form(params)) hide_where_infinite(weights, &visible), edge = true;
    subtract_shifts(params, at, early, weights);
    recompute_weights(params, weights, lse);
    UNROLLED_FOR (int i = 0; i < SCORES; i++) dp[i] *= weights[i] * undo_gain;
    edge |= hide_if_lost(params, at, early, dp, &visible);
    if (edge) replace_unset(dp, visible, 0);
}

// Takes what make_new_gradients leaves.
INLINE void add_table_gradients(const Params *params, Corner at, const float *s, const float *ds, AddShares add) {
    const Score *score = params->problem.score;
    ROLLED_FOR (int n = 0, count = uniform(score->lookup_count); n < count; n++) {
        if (uniform(score->lookups[n].gradient) < 0) continue;
        const Program *given = &score->partials[n];
        Program partial = {uniform(given->first), uniform(given->end), uniform(given->second)};
        Instruction first = instruction_of_lane(load_instructions(score, partial, partial.first), 0);
        bool is_constant = partial.end == partial.first + 1 && first.code == COPY_CODE && first.a == THE_CONSTANT;
        Stashed room;
        float shares[SCORES], *indices = (float *)IN_LOCAL_MEMORY(room);
        if (is_constant) {
            UNROLLED_FOR (int i = 0; i < SCORES; i++) shares[i] = ds[i] * float_of(first.constant);
        } else {
            UNROLLED_FOR (int i = 0; i < SCORES; i++) shares[i] = s[i];
            interpret(params, at, partial, shares, SECOND_IS_KEPT, indices);
            UNROLLED_FOR (int i = 0; i < SCORES; i++) shares[i] = ds[i] == 0 ? 0 : shares[i] * ds[i];
        }
        add(&params->problem, &score->lookups[n], at, shares, indices);
    }
}
