// The keys that a row names by `key_indices`. Each index stands for `key_block` picks, which are walked like the keys
// of other calls. The heads of a group share theirs.
#ifndef EXA_CORE_INDICES_H
#define EXA_CORE_INDICES_H

#include "core/faults.h"

SHARED bool is_indexed(const Problem *p) { return present(&p->key_indices); }

SHARED int32_t count_picks(const Problem *p) { return p->index_count * p->key_block; }

// The first key of a row's n-th index, or -1. A GPU reports a bad index here.
SHARED int32_t first_named_key(const Problem *p, int32_t batch, int32_t key_head, int32_t token, int32_t n) {
    int64_t index = index_at(p, batch, key_head, token, n);
    if ((uint64_t)index < (uint64_t)p->max_keys && index * p->key_block < p->max_keys)
        return (int32_t)index * p->key_block;
    if (index != -1 && p->report) p->report->bad_index = 1;
    return -1;
}

// The key of a row's pick, or -1 if it names none of those in `seen`. Any pick may be asked for.
SHARED int32_t picked_key(const Problem *p, int32_t batch, int32_t key_head, int32_t token, Range seen, int32_t pick) {
    if (pick >= count_picks(p)) return -1;
    int32_t n = p->key_block == 1 ? pick : (int32_t)((uint32_t)pick / (uint32_t)p->key_block);
    int32_t first = first_named_key(p, batch, key_head, token, n), key = first + (pick - n * p->key_block);
    return first >= 0 && covers(seen, key, 1) ? key : -1;
}

SHARED int32_t times_picked(const Problem *p, int32_t batch, int32_t key_head, int32_t token, int32_t key) {
    int32_t times = 0, index = key / p->key_block;
    for (int32_t n = 0; n < p->index_count; n++) times += index_at(p, batch, key_head, token, n) == index;
    return times;
}

#endif
