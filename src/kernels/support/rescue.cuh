// The last kernel of a backward pass. It ends at once unless a gradient is not finite; see core/rescue.h.
#pragma once

#include "core/rescue_gradients.h"
#include "kernels/support/unused.cuh"

// The n-th of all heads' queries or keys.
INLINE void rescue_nth(const Problem *p, bool of_keys, uint64_t n) {
    uint64_t rows = of_keys ? p->keys : p->queries, heads = of_keys ? p->kv_heads : p->heads;
    int token = n % rows, head = n / rows % heads, batch = n / rows / heads;
    if (!is_used(p, of_keys, batch, token)) return;
    batch = sequence_of_token(p, of_keys, batch, token);
    Sequence s = sequence_at(p, batch);
    Rescue rescue = {p, &s, batch, p->head_size, p->value_size, false, true};
    if (of_keys) rescue_key(&rescue, head, token - s.k_start);
    else rescue_query(&rescue, head, token - s.q_start);
}

// Warps claim the queries and then the keys, so a key waits only for queries that some warp has begun.
KERNEL __launch_bounds__(SUPPORT_THREADS, 1) exa_rescue_gradients(const __grid_constant__ Params params) {
    const Problem *p = &params.problem;
    Signals *signals = params.row_blocks.signals;
    await_previous_kernel();
    if (!signals->lost) return;
    uint64_t batch = p->packed ? 1 : p->batch, queries = batch * p->heads * p->queries;
    for (bool has_waited = false;;) {
        uint64_t n = OF_LANE(lane() ? 0 : atomicAdd(&signals->rescues_claimed, 1), 0);
        if (n >= queries + batch * p->kv_heads * p->keys) return;
        if (n >= queries && !has_waited) {
            while (*(volatile unsigned long long *)&signals->rescues_done < queries) __nanosleep(1000);
            __threadfence();
            has_waited = true;
        }
        __syncwarp();
        rescue_nth(p, n >= queries, n < queries ? n : n - queries);
        __threadfence();
        __syncwarp();
        if (n < queries && lane() == 0) atomicAdd(&signals->rescues_done, 1);
    }
}
