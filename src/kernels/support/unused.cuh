// Writes the rows that no sequence uses: zero output and gradients, and an LSE of -inf.
#pragma once

#include "core/visible.h"
#include "kernels/support/clear.cuh"

INLINE bool is_used(const Problem *p, bool of_keys, int batch, int token) {
    if (p->batch == 0) return false;
    Sequence s = sequence_at(p, sequence_of_token(p, of_keys, batch, token));
    int row = token - (of_keys ? s.k_start : s.q_start);
    return row >= 0 && row < (of_keys ? s.keys : s.queries);
}

INLINE void clear_token(const View *view, int batch, int token, int heads, int columns) {
    clear_rows(view, element(view, batch, 0, token, 0), heads, view->stride[HEAD], columns, lane(), 32);
}

INLINE void clear_statistic(const Problem *p, const View *view, int batch, int token) {
    if (!present(view)) return;
    ROLLED_FOR (int head = 0; head < p->heads; head++) *(float *)element(view, batch, head, token, 0) = -INFINITY;
}

// Each lane looks at one token, and the warp clears those that are unused.
INLINE void clear_unused(const Problem *p, bool of_keys, uint32_t thread, uint32_t threads) {
    int64_t rows = of_keys ? p->keys : p->queries, count = rows * (p->packed ? 1 : p->batch);
    for (int64_t base = thread - lane(); base < count; base += threads) {
        int my_batch = p->packed ? 0 : (base + lane()) / rows, my_token = base + lane() - my_batch * rows;
        bool unused = base + lane() < count && !is_used(p, of_keys, my_batch, my_token);
        if (unused && !p->backward)
            clear_statistic(p, &p->lse, my_batch, my_token), clear_statistic(p, &p->row_max, my_batch, my_token);
        for (uint32_t left = __ballot_sync(ALL_LANES, unused); left; left &= left - 1) {
            int batch = __shfl_sync(ALL_LANES, my_batch, __ffs(left) - 1),
                token = __shfl_sync(ALL_LANES, my_token, __ffs(left) - 1);
            if (of_keys) {
                clear_token(&p->dk, batch, token, p->kv_heads, p->head_size);
                clear_token(&p->dv, batch, token, p->kv_heads, p->value_size);
            } else if (p->backward) {
                clear_token(&p->dq, batch, token, p->heads, columns_of_dq(p));
            } else {
                clear_token(&p->out, batch, token, p->heads, p->value_size);
                if (present(&p->out_rest)) clear_token(&p->out_rest, batch, token, p->heads, p->value_size);
            }
        }
    }
}
