#include "core/faults.h"

#include <inttypes.h>

#include "core/error.h"
#include "core/operand.h"

static exa_status refuse_entry(const char *name, const Fault *f, const char *reason, const char *remark) {
    return exa_fail(EXA_INVALID_VALUE, "%s[%d] is %" PRId64 ", but must be from %" PRId64 " to %" PRId64 "%s%s", name,
                    f->index, f->value, f->least, f->most, reason, remark);
}

static exa_status refuse_past_mask(const char *name, const Fault *f, const char *remark) {
    return exa_fail(EXA_INVALID_VALUE,
                    "%s gives sequence %d %" PRId64 " keys, but the mask or bias covers only %" PRId64 "%s", name,
                    f->index, f->value, f->most, remark);
}

static Text place_of(const Fault *f) {
    return exa_tuple_text((int64_t[]){f->index, f->column} + f->shared, 2 - f->shared);
}

static exa_status refuse_token(const char *name, const Fault *f, const char *wanted, const char *remark) {
    return exa_fail(EXA_INVALID_VALUE, "%s holds %" PRId64 " at %s, but must name one of the %" PRId64 " %s%s", name,
                    f->value, place_of(f).text, f->most + 1, wanted, remark);
}

// A GPU's kernels say only that they met one, and leave the rest of the fault at zero.
static exa_status refuse_index(const Fault *f, const char *remark) {
    if (f->least == 0)
        return exa_fail(EXA_INVALID_VALUE, "key_indices holds an index below -1 or past the keys%s", remark);
    return exa_fail(EXA_INVALID_VALUE,
                    "key_indices holds %" PRId64 " in column %d of query %d, but must name one of the %" PRId64
                    " keys or blocks of keys, or be -1 for none%s",
                    f->value, f->column, f->index, f->most + 1, remark);
}

exa_status exa_raise(Fault fault, const char *remark) {
    const Fault *f = &fault;
    const char *key_bounds = f->shared ? "cu_seqlens" : "cu_seqlens_k";
    switch ((FaultKind)f->kind) {
    case NO_FAULT: break;
    case BAD_QUERY_BOUND: return refuse_entry("cu_seqlens", f, ": offsets neither fall nor run past q", remark);
    case BAD_KEY_BOUND: return refuse_entry(key_bounds, f, ": offsets neither fall nor run past k", remark);
    case BAD_OFFSET: return refuse_entry("sequence_offsets", f, "", remark);
    case BAD_QUERY_LENGTH: return refuse_entry("q_lengths", f, ", the queries that the sequence has", remark);
    case BAD_KEY_LENGTH: return refuse_entry("kv_lengths", f, ", the keys that the sequence has", remark);
    case BAD_PAGED_LENGTH: return refuse_entry("kv_lengths", f, ", the keys that a row of page_table holds", remark);
    case LENGTH_PAST_MASK: return refuse_past_mask("kv_lengths", f, remark);
    case BOUNDS_PAST_MASK: return refuse_past_mask(key_bounds, f, remark);
    case SHIFTED_DIAGONAL:
        return exa_fail(EXA_INVALID_VALUE,
                        "kv_lengths[%d] is %" PRId64 " of %" PRId64 " keys under as many queries, which alone would "
                        "move every row back by %" PRId64 "; for a batch padded on the right give q_lengths too, or "
                        "else give an offset%s",
                        f->index, f->value, f->most, f->most - f->value, remark);
    case BAD_INDEX: return refuse_index(f, remark);
    case BAD_PAGE:
        return exa_fail(EXA_INVALID_VALUE,
                        "page_table[%d, %d] is %" PRId64 ", but must be one of the %" PRId64
                        " pages of k, counted from 0%s",
                        f->index, f->column, f->value, f->most + 1, remark);
    case BAD_SLOT: return refuse_token("slots", f, "slots of k_cache, or be -1 for none", remark);
    case BAD_POSITION: return refuse_token("positions", f, "rows of cos and sin", remark);
    case REPEATED_SLOT:
        return exa_fail(EXA_INVALID_VALUE,
                        "slots holds %" PRId64 " at %s and for another token too, but each needs a slot of its own, "
                        "or -1 for none%s",
                        f->value, place_of(f).text, remark);
    }
    return EXA_OK;
}
