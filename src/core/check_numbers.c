// The options of an attention call that are not tensors.
#include "core/check.h"

#include <float.h>
#include <inttypes.h>

static exa_status check_scores(const exa_problem *problem, Problem *p) {
    double scale = problem->has_scale || problem->scale != 0 ? problem->scale : 1 / sqrt(p->head_size);
    if (!(fabs(scale) <= FLT_MAX))
        return exa_fail(EXA_INVALID_VALUE, "scale is %g, but must be finite in float32", scale);
    double softcap = problem->softcap;
    if (softcap != 0 && !(softcap >= FLT_MIN && softcap <= FLT_MAX))
        return exa_fail(EXA_INVALID_VALUE, "softcap is %g, but must be positive and finite in float32, or 0 for none",
                        softcap);
    p->scale = (float)scale, p->softcap = (float)softcap;
    return EXA_OK;
}

static int64_t window_side(int64_t keys) { return keys == -1 ? OPEN_WINDOW : min64(keys, OPEN_WINDOW); }

static exa_status check_window(const exa_problem *problem, Problem *p) {
    const int64_t *window = problem->window;
    if (window[0] < -1 || window[1] < -1)
        return exa_fail(EXA_INVALID_VALUE, "window is %s, but each side must be 0 or more keys, or -1 for open",
                        exa_tuple_text(window, 2).text);
    bool has_window = problem->has_window || window[0] || window[1];
    p->left = window_side(has_window ? window[0] : -1);
    p->right = problem->causal ? 0 : window_side(has_window ? window[1] : -1);
    return EXA_OK;
}

static exa_status check_positions(const exa_problem *problem, Problem *p) {
    int64_t offset = problem->offset;
    if (offset <= -EXA_MAX_LENGTH || offset >= EXA_MAX_LENGTH)
        return exa_fail(EXA_INVALID_VALUE, "offset is %" PRId64 ", but must be from %d to %d", offset,
                        1 - EXA_MAX_LENGTH, EXA_MAX_LENGTH - 1);
    p->offset = (int32_t)offset, p->has_offset = problem->has_offset || offset;
    if (p->has_offset && present(&p->sequence_offsets))
        return exa_fail(EXA_INVALID_VALUE, "offset is %d, but sequence_offsets is given too; give one of them",
                        p->offset);
    bool positions_matter = p->left < OPEN_WINDOW || p->right < OPEN_WINDOW || present(&p->alibi);
    bool aligns_by_lengths = positions_matter && !p->has_offset && !present(&p->sequence_offsets);
    p->aligns_by_keys = aligns_by_lengths && present(&p->kv_lengths) && !present(&p->q_lengths);
    if (aligns_by_lengths && present(&p->q_lengths) && !present(&p->kv_lengths))
        return exa_fail(EXA_INVALID_VALUE,
                        "q_lengths alone would align the last query in use with the last key, and show rows their "
                        "future; with causal, a window or alibi, give kv_lengths or an offset too");
    return EXA_OK;
}

static exa_status check_dropout(const exa_problem *problem, Problem *p) {
    double dropout = problem->dropout;
    if (!(dropout >= 0 && dropout < 1))
        return exa_fail(EXA_INVALID_VALUE, "dropout is %g, but must be at least 0 and below 1", dropout);
    if (dropout > 0) p->dropout_threshold = (uint32_t)clamp(llround(dropout * 65536), 1, 65535);
    p->dropout_gain = (float)(65536.0 / (65536 - p->dropout_threshold));
    p->seed = problem->seed;
    return EXA_OK;
}

static exa_status check_key_block(const exa_problem *problem, Problem *p) {
    int64_t block = problem->key_block, most = (EXA_MAX_LENGTH - 1) / max32(p->index_count, 1);
    if (block > 1 && !present(&p->key_indices))
        return exa_fail(EXA_INVALID_VALUE, "key_block is %" PRId64 ", but key_indices is missing; give both", block);
    if (block < 0 || block > most)
        return exa_fail(EXA_INVALID_VALUE,
                        "key_block is %" PRId64 ", but must be from 1 to %" PRId64
                        ", so that a row's %d indices name under 2^30 keys",
                        block, most, p->index_count);
    p->key_block = (int32_t)max64(block, 1);
    return EXA_OK;
}

exa_status exa_check_numbers(const exa_problem *problem, Problem *p) {
    p->batch_invariant = problem->batch_invariant;
    p->nondeterministic = problem->nondeterministic && !problem->batch_invariant;
    TRY(check_scores(problem, p));
    TRY(check_window(problem, p));
    TRY(check_positions(problem, p));
    TRY(check_key_block(problem, p));
    return check_dropout(problem, p);
}
