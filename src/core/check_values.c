// The contents of offsets, lengths, slots, and page and tile tables. Back ends survive any; this tells the caller.
#include "core/check.h"

#include "core/visible.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

// Copies of device tensors on the host.
typedef struct {
    const Backend *backend;
    const exa_context *context;
    int32_t device, count;
    char *copies[7];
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

static exa_status check_entry(const char *name, const View *list, int32_t index, int32_t least, int32_t most,
                              const char *reason) {
    int64_t value = present(list) ? integer_at(list, index, 0) : least;
    if (value >= least && value <= most) return EXA_OK;
    return exa_fail(EXA_INVALID_VALUE, "%s[%d] is %" PRId64 ", but must be from %d to %d%s", name, index, value, least,
                    most, reason);
}

static exa_status check_bounds(const char *name, const View *bounds, int32_t batch, int32_t rows, const char *reason) {
    for (int32_t i = 0; i <= batch; i++)
        TRY(check_entry(name, bounds, i, i ? (int32_t)integer_at(bounds, i - 1, 0) : 0, rows, reason));
    return EXA_OK;
}

// `p` has its lists on the host.
static exa_status check_pages(Mirror *mirror, const Problem *p) {
    View table = p->page_table;
    TRY(bring_to_host(mirror, &table, (int64_t[]){p->batch, 1, p->keys / p->page_size, 1}));
    for (int32_t i = 0; i < p->batch; i++) {
        Sequence s = sequence_at(p, i);
        int32_t first_key = s.queries ? keys_of_any(&s, (Range){0, s.queries}).begin : s.keys;
        if (first_key >= s.keys) continue;
        for (int32_t entry = first_key / p->page_size; entry <= (s.keys - 1) / p->page_size; entry++) {
            int64_t page = integer_at(&table, i, entry);
            if (page < 0 || page >= p->pages)
                return exa_fail(EXA_INVALID_VALUE,
                                "page_table[%d, %d] is %" PRId64
                                ", but must be one of the %d pages of k, counted from 0",
                                i, entry, page, p->pages);
        }
    }
    return EXA_OK;
}

static exa_status check_sequences(Mirror *mirror, const Problem *p) {
    View q_bounds = p->cu_seqlens, k_bounds = p->cu_seqlens_k, offsets = p->sequence_offsets;
    View q_lengths = p->q_lengths, kv_lengths = p->kv_lengths;
    const char *k_bounds_name = k_bounds.data == q_bounds.data ? "cu_seqlens" : "cu_seqlens_k";
    TRY(bring_list(mirror, &q_bounds, p->batch + 1));
    TRY(bring_list(mirror, &k_bounds, p->batch + 1));
    TRY(bring_list(mirror, &offsets, p->batch));
    TRY(bring_list(mirror, &q_lengths, p->batch));
    TRY(bring_list(mirror, &kv_lengths, p->batch));
    if (present(&q_bounds))
        TRY(check_bounds("cu_seqlens", &q_bounds, p->batch, p->queries, ": offsets neither fall nor run past q"));
    if (present(&k_bounds))
        TRY(check_bounds(k_bounds_name, &k_bounds, p->batch, p->keys, ": offsets neither fall nor run past k"));
    bool paged = present(&p->page_table);
    const char *room = paged ? ", the keys that a row of page_table holds" : ", the keys that the sequence has";
    for (int32_t i = 0; i < p->batch; i++) {
        Range q = allotted_rows(&q_bounds, i, p->queries), k = allotted_rows(&k_bounds, i, p->keys);
        TRY(check_entry("sequence_offsets", &offsets, i, 1 - EXA_MAX_LENGTH, EXA_MAX_LENGTH - 1, ""));
        TRY(check_entry("q_lengths", &q_lengths, i, 0, q.end - q.begin, ", the queries that the sequence has"));
        TRY(check_entry("kv_lengths", &kv_lengths, i, 0, k.end - k.begin, room));
        int32_t keys = used_rows(&kv_lengths, i, k.end - k.begin);
        if (keys > p->max_keys)
            return exa_fail(EXA_INVALID_VALUE, "%s gives sequence %d %d keys, but the mask or bias covers only %d",
                            present(&kv_lengths) ? "kv_lengths" : k_bounds_name, i, keys, p->max_keys);
    }
    if (!paged) return EXA_OK;
    Problem on_host = *p;
    on_host.cu_seqlens = q_bounds, on_host.sequence_offsets = offsets;
    on_host.q_lengths = q_lengths, on_host.kv_lengths = kv_lengths;
    return check_pages(mirror, &on_host);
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
    bool lists = p->packed || present(&p->q_lengths) || present(&p->kv_lengths) || present(&p->sequence_offsets);
    bool tiles = present(&p->tile_mask.tiles), reads = false;
    if (lists || tiles) TRY(decide_to_read(backend, &reads));
    if (!reads) return EXA_OK;
    Mirror mirror = {.backend = backend, .context = context, .device = p->device};
    exa_status status = lists ? check_sequences(&mirror, p) : EXA_OK;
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

static exa_status refuse_token(const char *name, const Append *job, int32_t batch, int32_t token, int64_t value,
                               int64_t count, const char *wanted) {
    Text place = exa_tuple_text((int64_t[]){batch, token}, 2);
    if (job->batch == 1) place = exa_tuple_text((int64_t[]){token}, 1);
    return exa_fail(EXA_INVALID_VALUE, "%s holds %" PRId64 " at %s, but must name one of the %" PRId64 " %s", name,
                    value, place.text, count, wanted);
}

static exa_status check_tokens(Mirror *mirror, const Append *job) {
    View slots = job->slots, positions = job->positions;
    int64_t shape[4] = {job->batch, 1, job->tokens, 1}, capacity = (int64_t)job->pages * job->page_size;
    TRY(bring_to_host(mirror, &slots, shape));
    TRY(bring_to_host(mirror, &positions, shape));
    for (int32_t batch = 0; batch < job->batch; batch++)
        for (int32_t token = 0; token < job->tokens; token++) {
            int64_t slot = integer_at(&slots, batch, token);
            if (slot < -1 || slot >= capacity)
                return refuse_token("slots", job, batch, token, slot, capacity, "slots of k_cache, or be -1 for none");
            if (slot == -1 || !present(&positions)) continue;
            int64_t position = integer_at(&positions, batch, token);
            if (position < 0 || position >= job->angles)
                return refuse_token("positions", job, batch, token, position, job->angles, "rows of cos and sin");
        }
    return EXA_OK;
}

exa_status exa_check_append_values(const Backend *backend, const exa_context *context, const Append *job) {
    bool reads = false;
    if (job->tokens) TRY(decide_to_read(backend, &reads));
    if (!reads) return EXA_OK;
    Mirror mirror = {.backend = backend, .context = context, .device = job->device};
    exa_status status = check_tokens(&mirror, job);
    release(&mirror);
    return status;
}
