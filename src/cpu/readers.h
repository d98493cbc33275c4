// The first and last tokens that read each block of keys. The backward tasks note them, whichever option hid the rest,
// and the gradient of the bias then looks no further. A hull does not depend on the order in which it grew.
#ifndef EXA_CPU_READERS_H
#define EXA_CPU_READERS_H

#include "cpu/schedule.h"

struct Readers {
    _Atomic int32_t begin, end;
};

static inline int64_t count_key_blocks(const Job *job) {
    return ceil_div(job->problem.max_keys, job->kernels->block_keys);
}

// Packed sequences share theirs, which keeps the table linear in the tokens.
static inline int64_t count_readers(const Job *job) {
    return count_key_blocks(job) * (job->problem.packed ? 1 : job->problem.batch);
}

static inline Readers *readers_at(const Job *job, int32_t batch, int32_t key) {
    return job->readers + (job->problem.packed ? 0 : batch) * count_key_blocks(job) + key / job->kernels->block_keys;
}

static inline void clear_readers(const Job *job) {
    for (int64_t i = 0, count = count_readers(job); i < count; i++)
        atomic_init(&job->readers[i].begin, INT32_MAX), atomic_init(&job->readers[i].end, 0);
}

static inline void note_readers(const Job *job, int32_t batch, int32_t key, Range tokens) {
    Readers *readers = readers_at(job, batch, key);
    int32_t begin = readers->begin, end = readers->end;
    while (tokens.begin < begin && !atomic_compare_exchange_weak(&readers->begin, &begin, tokens.begin)) continue;
    while (tokens.end > end && !atomic_compare_exchange_weak(&readers->end, &end, tokens.end)) continue;
}

// `keys` starts a block.
static inline Range readers_of(const Job *job, int32_t batch, Range keys) {
    Range tokens = {0, 0};
    for (int32_t key = keys.begin; key < keys.end; key += job->kernels->block_keys) {
        const Readers *readers = readers_at(job, batch, key);
        tokens = hull(tokens, (Range){readers->begin, readers->end});
    }
    return tokens;
}

#endif
