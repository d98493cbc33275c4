// What can be wrong with the contents of offsets, lengths, pages, slots and indices. Every back end survives these. The
// host finds them before a call, and a GPU's kernels while it runs, with the same tests.
#ifndef EXA_CORE_FAULTS_H
#define EXA_CORE_FAULTS_H

#include "core/encoding.h"

typedef enum {
    NO_FAULT,
    BAD_QUERY_BOUND,
    BAD_KEY_BOUND,
    BAD_OFFSET,
    BAD_QUERY_LENGTH,
    BAD_KEY_LENGTH,
    BAD_PAGED_LENGTH,
    LENGTH_PAST_MASK,
    BOUNDS_PAST_MASK,
    SHIFTED_DIAGONAL,
    BAD_PAGE,
    BAD_SLOT,
    BAD_POSITION,
    REPEATED_SLOT,
    BAD_INDEX,
} FaultKind;

typedef struct {
    int32_t kind;
    int32_t index, column; // of the value, in a list or a table
    bool shared;           // the keys' bounds are the queries', or the tokens have no batch axis
    int64_t value, least, most;
} Fault;

// Where a GPU's kernels leave their first fault. It lies in the host's memory, so that nothing waits to read it.
enum { REPORT_EMPTY, REPORT_CLAIMED, REPORT_WRITTEN };
struct Report {
    uint32_t state;
    uint32_t bad_tile, bad_index; // the kernels that meet one have no registers to say more
    Fault fault;
};

SHARED bool has_lists(const Problem *p) {
    return p->packed || present(&p->q_lengths) || present(&p->kv_lengths) || present(&p->sequence_offsets);
}

SHARED Fault judge_value(FaultKind kind, int32_t index, int32_t column, int64_t value, int64_t least, int64_t most) {
    Fault fault = {value < least || value > most ? kind : NO_FAULT, index, column, false, value, least, most};
    return fault;
}

SHARED Fault judge_entry(FaultKind kind, const View *list, int32_t index, int32_t least, int32_t most) {
    return judge_value(kind, index, 0, present(list) ? integer_at(list, index, 0) : least, least, most);
}

// One of the batch + 1 offsets of packed queries or keys, as the caller gave them.
SHARED Fault judge_bound(const Problem *p, const View *bounds, bool of_keys, int32_t index) {
    int32_t rows = of_keys ? p->keys : p->queries, least = index ? clamp(integer_at(bounds, index - 1, 0), 0, rows) : 0;
    Fault fault = judge_entry(of_keys ? BAD_KEY_BOUND : BAD_QUERY_BOUND, bounds, index, least, rows);
    fault.shared = p->shares_bounds;
    return fault;
}

SHARED Fault judge_sequence(const Problem *p, int32_t index) {
    Range q = allotted_rows(&p->cu_seqlens, index, p->queries), k = allotted_rows(&p->cu_seqlens_k, index, p->keys);
    int32_t queries = q.end - q.begin, room = k.end - k.begin, keys = used_rows(&p->kv_lengths, index, room);
    FaultKind too_long = present(&p->page_table) ? BAD_PAGED_LENGTH : BAD_KEY_LENGTH;
    FaultKind past_mask = present(&p->kv_lengths) ? LENGTH_PAST_MASK : BOUNDS_PAST_MASK;
    Fault fault = judge_entry(BAD_OFFSET, &p->sequence_offsets, index, 1 - EXA_MAX_LENGTH, EXA_MAX_LENGTH - 1);
    if (!fault.kind) fault = judge_entry(BAD_QUERY_LENGTH, &p->q_lengths, index, 0, queries);
    if (!fault.kind) fault = judge_entry(too_long, &p->kv_lengths, index, 0, room);
    if (!fault.kind) fault = judge_value(past_mask, index, 0, keys, 0, p->max_keys);
    // That is a batch padded on the right, not a cache. Without keys there is nothing to shift.
    if (!fault.kind && p->aligns_by_keys && queries == room && keys)
        fault = judge_value(SHIFTED_DIAGONAL, index, 0, keys, room, room);
    fault.shared = p->shares_bounds;
    return fault;
}

// The entries of a sequence's row of the page table that must name pages.
SHARED Range pages_in_use(const Problem *p, int32_t index) {
    Sequence s = sequence_at(p, index);
    Range rows = {0, s.queries}, none = {0, 0};
    int32_t first_key = s.queries ? keys_of_any(&s, rows).begin : s.keys;
    if (first_key >= s.keys) return none;
    Range entries = {first_key / p->page_size, (s.keys - 1) / p->page_size + 1};
    return entries;
}

SHARED Fault judge_page(const Problem *p, int32_t index, int32_t entry) {
    return judge_value(BAD_PAGE, index, entry, integer_at(&p->page_table, index, entry), 0, p->pages - 1);
}

SHARED Fault judge_index(const Problem *p, int32_t batch, int32_t key_head, int32_t token, int32_t n) {
    return judge_value(BAD_INDEX, token, n, index_at(p, batch, key_head, token, n), -1,
                       ceil_div(p->max_keys, p->key_block) - 1);
}

SHARED int64_t count_slots(const Append *job) { return (int64_t)job->pages * job->page_size; }

// Its value is the token's slot if it has no fault.
SHARED Fault judge_token(const Append *job, int32_t batch, int32_t token) {
    Fault fault = judge_value(BAD_SLOT, batch, token, integer_at(&job->slots, batch, token), -1, count_slots(job) - 1);
    if (!fault.kind && fault.value != -1 && present(&job->positions)) {
        int64_t position = integer_at(&job->positions, batch, token);
        Fault rotating = judge_value(BAD_POSITION, batch, token, position, 0, job->angles - 1);
        if (rotating.kind) fault = rotating;
    }
    fault.shared = job->batch == 1;
    return fault;
}

#ifndef __CUDACC__
// Records the fault's message, with `remark` at its end. Returns EXA_OK if it is none.
exa_status exa_raise(Fault fault, const char *remark);
#endif

#endif
