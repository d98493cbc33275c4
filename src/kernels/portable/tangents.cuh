// The fragments of fragment/tangents.cuh at any head size, from up to five products that stream one after the other.
#pragma once

#include "kernels/fragment/tangents.cuh"
#include "kernels/portable/stream.cuh"

// In the order in which they run.
enum { Q_BY_K, D_OUT_BY_V, D_OUT_BY_MOVED_V, MOVED_Q_BY_K, Q_BY_MOVED_K, PRODUCTS };

// An absent tangent has no rows.
INLINE Bands factors_of_product(const Params *params, Corner tile, int n) {
    const Problem *p = &params->problem;
    const Tangents *t = &params->tangents;
    const Sequence *s = tile.sequence;
    bool of_values = n == D_OUT_BY_V || n == D_OUT_BY_MOVED_V;
    const View *by_query = of_values ? &p->d_out : n == MOVED_Q_BY_K ? &t->q : &p->q;
    const View *by_key = n == D_OUT_BY_V ? &p->v : of_values ? &t->v : n == Q_BY_MOVED_K ? &t->k : &p->k;
    int columns = of_values ? p->value_size : p->head_size, key_head = (uint32_t)tile.head / params->group;
    Rows queries = rows_at(by_query, tile.batch, tile.head, s->q_start, present(by_query) ? s->queries : 0, columns);
    Rows keys = rows_at(by_key, tile.batch, key_head, s->k_start, present(by_key) ? s->keys : 0, columns);
    queries = from_row(queries, tile.row), keys = from_row(keys, tile.key);
    return KEYS_DOWN ? Bands{keys, queries} : Bands{queries, keys};
}

// The bands of the first product are on their way on entry, and those of `after` on return. The base fragment is dS
// if `with_dp`, and else P.
INLINE void stream_tangents(const Params *params, Corner tile, bool edge, RowStatistics rows, bool with_dp,
                            uint32_t *stage, Bands after, float *base, float *moved) {
    Corner at = tile;
    (KEYS_DOWN ? at.key : at.row) += 16 * my_warp();
    clear(base, SCORES), clear(moved, SCORES);
    ROLLED_FOR (int n = 0, next; n < PRODUCTS; n = next) {
        float x[SCORES];
        next = n == Q_BY_K && !with_dp ? MOVED_Q_BY_K : n + 1;
        stream_scores(x, stage, factors_of_product(params, tile, n),
                      next < PRODUCTS ? factors_of_product(params, tile, next) : after);
        if (n == Q_BY_K) {
            make_visible_weights(params, at, edge, x, rows.lse);
            UNROLLED_FOR (int i = 0; i < SCORES; i++) base[i] = x[i], moved[i] = with_dp ? x[i] : 0;
        } else if (HVP && n == D_OUT_BY_V) {
            subtract_delta(params, NULL, x, rows.delta);
            UNROLLED_FOR (int i = 0; i < SCORES; i++) base[i] *= x[i];
        } else if (HVP && n == D_OUT_BY_MOVED_V) {
            subtract_delta(params, NULL, x, rows.delta_tangent);
            UNROLLED_FOR (int i = 0; i < SCORES; i++) moved[i] *= x[i];
        } else {
            float factor = n == MOVED_Q_BY_K ? 1 : params->problem.scale;
            if (n == MOVED_Q_BY_K) finish_score_tangents(params, at, x, rows.lse_tangent);
            UNROLLED_FOR (int i = 0; i < SCORES; i++) moved[i] = fmaf(base[i], x[i] * factor, moved[i]);
        }
    }
}
