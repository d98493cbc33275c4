// The contents of offsets, lengths, indices, slots, and page and tile tables, read on the host before a call writes.
#include "core/check.h"

#include "core/faults.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Copies of device tensors on the host.
typedef struct {
    const Backend *backend;
    const exa_context *context;
    int32_t device, count;
    char *copies[8];
} Mirror;

// Reading a GPU's memory means waiting, so it happens only on request.
static exa_status decide_to_read(const Backend *backend, bool *reads) {
    const char *setting = backend->read ? getenv("EXATTN_CHECK") : "1";
    *reads = setting && strcmp(setting, "1") == 0;
    if (*reads || !setting || !*setting || strcmp(setting, "0") == 0) return EXA_OK;
    return exa_fail(EXA_INVALID_VALUE, "EXATTN_CHECK is \"%.32s\", but must be 0 or 1", setting);
}

// Points `view` at memory that the host can read.
static exa_status bring_to_host(Mirror *mirror, View *view, const int64_t shape[4]) {
    if (!mirror->backend->read || !present(view)) return EXA_OK;
    int64_t bytes = type_bytes(view->type), below = 0, above = bytes;
    for (int32_t axis = 0; axis < 4; axis++) {
        if (shape[axis] == 0) return EXA_OK;
        int64_t reach = (shape[axis] - 1) * view->stride[axis] * bytes;
        below += max64(-reach, 0), above += max64(reach, 0);
    }
    size_t span = (size_t)(below + above);
    char *copy = mirror->copies[mirror->count++] = malloc(span);
    if (!copy) return exa_fail(EXA_UNSUPPORTED, "EXATTN_CHECK is 1, but the host lacks %zu bytes for a copy", span);
    TRY(mirror->backend->read(mirror->device, mirror->context, view->data - below, copy, span));
    view->data = copy + below;
    return EXA_OK;
}

static exa_status bring_list(Mirror *mirror, View *view, int64_t length) {
    return bring_to_host(mirror, view, (int64_t[]){length, 1, 1, 1});
}

static void release(Mirror *mirror) {
    for (int32_t i = 0; i < mirror->count; i++) free(mirror->copies[i]);
}

static exa_status check_pages(const Problem *p) {
    for (int32_t i = 0; i < p->batch; i++) {
        Range entries = pages_in_use(p, i);
        for (int32_t entry = entries.begin; entry < entries.end; entry++)
            if (judge_page(p, i, entry).kind) return exa_raise(judge_page(p, i, entry), "");
    }
    return EXA_OK;
}

static exa_status check_list(const Problem *p, int32_t batch, int32_t head, int32_t token) {
    int32_t count = p->key_indices.stride[COLUMN] ? p->index_count : 1;
    for (int32_t n = 0; n < count; n++) {
        if (first_named_key(p, batch, head, token, n) >= 0 || !judge_index(p, batch, head, token, n).kind) continue;
        char remark[64];
        (void)snprintf(remark, sizeof remark, " (sequence %d, key head %d)", batch, head);
        return exa_raise(judge_index(p, batch, head, token, n), remark);
    }
    return EXA_OK;
}

// The lengths have been brought to the host.
static exa_status check_indices(Mirror *mirror, Problem *p) {
    if (!is_indexed(p) || !p->index_count || !p->heads || !p->queries) return EXA_OK;
    int32_t heads = p->key_indices.stride[HEAD] ? p->kv_heads : 1;
    TRY(bring_to_host(mirror, &p->key_indices, (int64_t[]){p->batch, heads, p->queries, p->index_count}));
    for (int32_t batch = 0; batch < p->batch; batch++) {
        Sequence s = sequence_at(p, batch);
        for (int32_t token = s.q_start; token < s.q_start + s.queries; token++)
            for (int32_t head = 0; head < heads; head++) TRY(check_list(p, batch, head, token));
    }
    return EXA_OK;
}

static exa_status check_sequences(Mirror *mirror, Problem p) {
    TRY(bring_list(mirror, &p.cu_seqlens, p.batch + 1));
    TRY(bring_list(mirror, &p.cu_seqlens_k, p.batch + 1));
    TRY(bring_list(mirror, &p.sequence_offsets, p.batch));
    TRY(bring_list(mirror, &p.q_lengths, p.batch));
    TRY(bring_list(mirror, &p.kv_lengths, p.batch));
    for (int32_t of_keys = 0; of_keys < 2; of_keys++) {
        const View *bounds = of_keys ? &p.cu_seqlens_k : &p.cu_seqlens;
        for (int32_t i = 0; present(bounds) && i <= p.batch; i++)
            TRY(exa_raise(judge_bound(&p, bounds, of_keys, i), ""));
    }
    for (int32_t i = 0; i < p.batch; i++) TRY(exa_raise(judge_sequence(&p, i), ""));
    TRY(check_indices(mirror, &p));
    if (!present(&p.page_table)) return EXA_OK;
    TRY(bring_to_host(mirror, &p.page_table, (int64_t[]){p.batch, 1, p.keys / p.page_size, 1}));
    return check_pages(&p);
}

static exa_status check_tiles(Mirror *mirror, const char *name, const TileMask *mask, int32_t batch, int32_t heads,
                              int32_t queries, int32_t keys) {
    View tiles = mask->tiles;
    int64_t shape[4] = {batch, heads, ceil_div(queries, EXA_MASK_TILE), ceil_div(keys, EXA_MASK_TILE)};
    if (shape[COLUMN] == 0) return EXA_OK; // there may be 2^49 lines without a tile
    for (int32_t axis = 0; axis < 4; axis++)
        if (tiles.stride[axis] == 0) shape[axis] = min64(shape[axis], 1);
    TRY(bring_to_host(mirror, &tiles, shape));
    for (int64_t line = 0; line < shape[BATCH] * shape[HEAD] * shape[ROW]; line++) {
        int64_t plane = line / shape[ROW], at[4] = {plane / shape[HEAD], plane % shape[HEAD], line % shape[ROW], 0};
        for (; at[COLUMN] < shape[COLUMN]; at[COLUMN]++) {
            int32_t tile = *(const int32_t *)element(&tiles, at[BATCH], at[HEAD], at[ROW], at[COLUMN]);
            if (tile < EXA_TILE_EMPTY || tile >= mask->mixed)
                return exa_fail(
                    EXA_INVALID_VALUE,
                    "%s holds %d at %s, but must hold EXA_TILE_EMPTY, EXA_TILE_FULL or an index below %" PRId64, name,
                    tile, exa_tuple_text(at, 4).text, mask->mixed);
        }
    }
    return EXA_OK;
}

exa_status exa_check_problem_values(const Backend *backend, const exa_context *context, const Problem *p) {
    bool lists = has_lists(p) || is_indexed(p), tiles = present(&p->tile_mask.tiles), reads = false;
    if (lists || tiles) TRY(decide_to_read(backend, &reads));
    if (!reads) return EXA_OK;
    Mirror mirror = {.backend = backend, .context = context, .device = p->device};
    exa_status status = lists ? check_sequences(&mirror, *p) : EXA_OK;
    if (status == EXA_OK && tiles)
        status = check_tiles(&mirror, "block_mask.tiles", &p->tile_mask, p->batch, p->heads, p->queries, p->max_keys);
    release(&mirror);
    return status;
}

exa_status exa_check_mask_job_values(const Backend *backend, const exa_context *context, const MaskJob *job) {
    bool reads = false;
    if (job->writes_bits) TRY(decide_to_read(backend, &reads));
    if (!reads) return EXA_OK;
    Mirror mirror = {.backend = backend, .context = context, .device = job->device};
    exa_status status =
        check_tiles(&mirror, "blocks.tiles", &job->tile_mask, job->batch, job->heads, job->queries, job->keys);
    release(&mirror);
    return status;
}

// `taken` is a hash set of 2^bits slots, each stored plus 1, that is at most half full.
static bool take_slot(uint64_t *taken, int32_t bits, uint64_t slot) {
    uint64_t at = slot * 0x9E3779B97F4A7C15ULL >> (64 - bits);
    for (; taken[at]; at = (at + 1) % ((uint64_t)1 << bits))
        if (taken[at] == slot + 1) return false;
    taken[at] = slot + 1;
    return true;
}

static exa_status check_tokens(Mirror *mirror, Append job) {
    int64_t shape[4] = {job.batch, 1, job.tokens, 1};
    TRY(bring_to_host(mirror, &job.slots, shape));
    TRY(bring_to_host(mirror, &job.positions, shape));
    int32_t bits = 1;
    while ((int64_t)1 << (bits - 1) < min64((int64_t)job.batch * job.tokens, count_slots(&job))) bits++;
    uint64_t *taken = calloc((size_t)1 << bits, sizeof *taken);
    if (!taken) return exa_fail(EXA_UNSUPPORTED, "slots has more tokens than the host has the memory to check");
    mirror->copies[mirror->count++] = (char *)taken;
    for (int32_t batch = 0; batch < job.batch; batch++)
        for (int32_t token = 0; token < job.tokens; token++) {
            Fault fault = judge_token(&job, batch, token);
            if (!fault.kind && fault.value != -1 && !take_slot(taken, bits, (uint64_t)fault.value))
                fault.kind = REPEATED_SLOT;
            TRY(exa_raise(fault, ""));
        }
    return EXA_OK;
}

exa_status exa_check_append_values(const Backend *backend, const exa_context *context, const Append *job) {
    bool reads = false;
    if (job->tokens) TRY(decide_to_read(backend, &reads));
    if (!reads) return EXA_OK;
    Mirror mirror = {.backend = backend, .context = context, .device = job->device};
    exa_status status = check_tokens(&mirror, *job);
    release(&mirror);
    return status;
}
