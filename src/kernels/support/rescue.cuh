// The last kernel of a backward or tangent pass. It ends at once unless a result is not finite; see core/rescue.h.
#pragma once

#include "core/rescue_tangents.h"
#include "kernels/support/unused.cuh"

// Takes one query or key.
typedef void RescueRow(const Rescue *r, bool of_keys, int head, int row);

INLINE void add_table_shares(const Rescue *r, Pair pair, RowRecord record) {
    const Problem *p = r->p;
    const Score *score = p->score;
    Rescue without = *r;
    without.ignores_score = true;
    float slope, old_score = score_of(&without, pair, &slope);
    double product = dot_own_rows(query_row(r, &p->d_out, pair.head, pair.row), key_row(r, true, pair), r->value_size,
                                  is_seen(pair));
    Site at = {r->batch, pair.head, pair.row, pair.key, r->s->q_start, r->s->k_start};
    float new_score = is_seen(pair) ? run_program(score, score->value, at, old_score, NULL) : -INFINITY;
    float gradient = (float)(weight_under(record.lse, new_score) * (product * dropout_factor(r, pair) - record.delta));
    ROLLED_FOR (int n = 0; n < score->lookup_count && new_score != -INFINITY && gradient != 0; n++) {
        const Lookup *lookup = &score->lookups[n];
        if (lookup->gradient < 0) continue;
        uint32_t index;
        float share = gradient * run_program(score, score->partials[n], at, old_score, &index);
        add_exactly(score->sums, sum_of_entry(score, lookup, r->batch, pair.head, lookup_index(lookup, at, index)),
                    share);
    }
    __syncwarp();
}

// Under key_indices no kernel counts a row again, so one with a coarse LSE adds to the tables' gradients only here.
INLINE void rescue_table_shares(const Rescue *r, int head, int row) {
    const Problem *p = r->p;
    float lse = number_in(query_row(r, &p->lse, head, row), 0);
    if (!is_indexed(p) || !p->score || !p->score->gradient_count || !(isnan(lse) || is_coarse(p, lse))) return;
    RowRecord record = record_row(r, head, row);
    ROLLED_FOR (int first = 0; first < count_picks(p); first += WARP_LANES)
        add_table_shares(r, pair_in_walk(r, head, row, first + warp_lane()), record);
}

INLINE void rescue_gradient(const Rescue *r, bool of_keys, int head, int row) {
    if (of_keys) rescue_key(r, head, row);
    else rescue_query(r, head, row), rescue_table_shares(r, head, row);
}

INLINE void rescue_tangent(const Rescue *r, bool of_keys, int head, int row) {
    if (is_jvp(r->p)) rescue_output_tangent(r, head, row);
    else if (of_keys) rescue_key_tangent(r, head, row);
    else rescue_query_tangent(r, head, row);
}

// The n-th of all heads' queries or keys.
INLINE void rescue_nth(const Problem *p, bool of_keys, uint64_t n, RescueRow rescue_one) {
    uint64_t rows = of_keys ? p->keys : p->queries, heads = of_keys ? p->kv_heads : p->heads;
    int token = n % rows, head = n / rows % heads, batch = n / rows / heads;
    if (!is_used(p, of_keys, batch, token)) return;
    batch = sequence_of_token(p, of_keys, batch, token);
    Sequence s = sequence_at(p, batch);
    Rescue rescue = {p, &s, batch, p->head_size, p->value_size, false, true, rescue_one == rescue_tangent};
    rescue_one(&rescue, of_keys, head, token - (of_keys ? s.k_start : s.q_start));
}

// Warps claim the queries and then the keys, so a key waits only for queries that some warp has begun.
INLINE void rescue_all(const Problem *p, Signals *signals, RescueRow rescue_one) {
    uint64_t batch = p->packed ? 1 : p->batch, queries = batch * p->heads * p->queries;
    uint64_t keys = is_jvp(p) ? 0 : batch * p->kv_heads * p->keys;
    for (bool has_waited = false;;) {
        uint64_t n = OF_LANE(lane() ? 0 : atomicAdd(&signals->rescues_claimed, 1), 0);
        if (n >= queries + keys) return;
        if (n >= queries && !has_waited) {
            while (*(volatile unsigned long long *)&signals->rescues_done < queries) __nanosleep(1000);
            __threadfence();
            has_waited = true;
        }
        __syncwarp();
        rescue_nth(p, n >= queries, n < queries ? n : n - queries, rescue_one);
        __threadfence();
        __syncwarp();
        if (n < queries && lane() == 0) atomicAdd(&signals->rescues_done, 1);
    }
}

KERNEL __launch_bounds__(SUPPORT_THREADS, 1) exa_rescue_gradients(const __grid_constant__ Params params) {
    await_previous_kernel();
    if (params.row_blocks.signals->lost) rescue_all(&params.problem, params.row_blocks.signals, rescue_gradient);
}

KERNEL __launch_bounds__(SUPPORT_THREADS, 1) exa_rescue_tangents(const __grid_constant__ Params params) {
    __shared__ Problem own; // whose tangents the device can read
    await_previous_kernel();
    if (!params.row_blocks.signals->lost) return;
    if (threadIdx.x == 0) own = params.problem, own.tangents = &params.tangents;
    __syncthreads();
    rescue_all(&own, params.row_blocks.signals, rescue_tangent);
}
