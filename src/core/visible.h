// What a row sees: its keys under the window, key ranges, indices and masks, and where those lie in a cache. Rows and
// keys count from the start of their sequence.
#ifndef EXA_CORE_VISIBLE_H
#define EXA_CORE_VISIBLE_H

#include "core/problem.h"

typedef struct {
    int32_t begin, end; // empty if end <= begin
} Range;

typedef struct {
    int32_t q_start, k_start; // its first rows in the tensors
    int32_t queries, keys;    // rows in use
    int32_t offset;           // row i stands at key i + offset
    int32_t low, high;        // the window keeps i + low <= key < i + high
} Sequence;

// The rows set aside for one sequence, used or not.
SHARED Range allotted_rows(const View *cu_seqlens, int32_t index, int32_t rows) {
    Range range = {0, rows};
    if (!present(cu_seqlens)) return range;
    range.begin = clamp(integer_at(cu_seqlens, index, 0), 0, rows);
    range.end = clamp(integer_at(cu_seqlens, index + 1, 0), range.begin, rows);
    return range;
}

SHARED int32_t used_rows(const View *lengths, int32_t index, int32_t most) {
    return present(lengths) ? clamp(integer_at(lengths, index, 0), 0, most) : most;
}

SHARED void place_window(const Problem *p, Sequence *s) {
    s->low = clamp(s->offset - p->left, -s->queries, s->keys);
    s->high = clamp(s->offset + p->right + 1, -s->queries, s->keys);
}

SHARED Sequence windowed_sequence(const Problem *p, int32_t queries, int32_t keys) {
    Sequence s = {0, 0, queries, keys, p->has_offset ? p->offset : keys - queries, 0, 0};
    place_window(p, &s);
    return s;
}

// Whatever the offsets and lengths hold, the result lies inside the tensors.
SHARED Sequence sequence_at(const Problem *p, int32_t index) {
    Range q = allotted_rows(&p->cu_seqlens, index, p->queries), k = allotted_rows(&p->cu_seqlens_k, index, p->keys);
    Sequence s;
    s.q_start = q.begin, s.k_start = k.begin;
    s.queries = used_rows(&p->q_lengths, index, q.end - q.begin);
    s.keys = used_rows(&p->kv_lengths, index, min32(k.end - k.begin, p->max_keys));
    s.offset = p->has_offset ? p->offset : s.keys - s.queries;
    if (present(&p->sequence_offsets))
        s.offset = clamp(integer_at(&p->sequence_offsets, index, 0), -EXA_MAX_LENGTH, EXA_MAX_LENGTH);
    place_window(p, &s);
    return s;
}

// The last of some sequences, of which there is one, that starts at or before a token.
SHARED int32_t sequence_at_offset(const View *offsets, Range among, int32_t token) {
    while (among.end - among.begin > 1) {
        int32_t middle = among.begin + (among.end - among.begin) / 2;
        if (integer_at(offsets, middle, 0) <= token) among.begin = middle;
        else among.end = middle;
    }
    return among.begin;
}

// The sequence that a token would belong to. There is one.
SHARED int32_t sequence_of_token(const Problem *p, bool of_keys, int32_t batch, int32_t token) {
    Range all = {0, p->batch};
    return p->packed ? sequence_at_offset(of_keys ? &p->cu_seqlens_k : &p->cu_seqlens, all, token) : batch;
}

SHARED Range intersect(Range a, Range b) {
    Range both = {max32(a.begin, b.begin), min32(a.end, b.end)};
    return both;
}

SHARED bool covers(Range range, int32_t first, int32_t count) {
    return range.begin <= first && first + count <= range.end;
}

// The keys that the window shows to some row of `rows`, which is not empty and lies inside the sequence.
SHARED Range keys_of_any(const Sequence *s, Range rows) {
    Range keys = {max32(rows.begin + s->low, 0), min32(rows.end - 1 + s->high, s->keys)};
    return keys;
}

// The keys that the window shows to every one of those rows.
SHARED Range keys_of_all(const Sequence *s, Range rows) {
    Range keys = {max32(rows.end - 1 + s->low, 0), min32(rows.begin + s->high, s->keys)};
    return keys;
}

// The rows to which the window shows some key of `keys`, which is not empty and lies inside the sequence.
SHARED Range rows_of_any(const Sequence *s, Range keys) {
    Range rows = {clamp((int64_t)keys.begin - s->high + 1, 0, s->queries),
                  clamp((int64_t)keys.end - s->low, 0, s->queries)};
    return rows;
}

// The keys that one row keeps under the window and its key range.
SHARED Range keys_of_row(const Problem *p, const Sequence *s, int32_t batch, int32_t row) {
    Range rows = {row, row + 1}, keys = {0, 0};
    if (row >= s->queries) return keys;
    keys = keys_of_any(s, rows);
    if (present(&p->key_start))
        keys.begin = max32(keys.begin, clamp(integer_at(&p->key_start, batch, s->q_start + row), 0, s->keys));
    if (present(&p->key_end))
        keys.end = min32(keys.end, clamp(integer_at(&p->key_end, batch, s->q_start + row), 0, s->keys));
    return keys;
}

// The keys that a row names by `key_indices`. Each index stands for `key_block` picks, which are walked like the keys
// of other calls. The heads of a group share theirs.

SHARED int64_t index_at(const Problem *p, int32_t batch, int32_t key_head, int32_t token, int32_t n) {
    const View *view = &p->key_indices;
    int64_t at = index_of(view, batch, key_head, token, n);
    return view->type == EXA_INT64 ? ((const int64_t *)view->data)[at] : ((const int32_t *)view->data)[at];
}

SHARED bool is_indexed(const Problem *p) { return present(&p->key_indices); }

SHARED int32_t count_picks(const Problem *p) { return p->index_count * p->key_block; }

// The first key of a row's n-th index, or -1. A GPU reports a bad index here.
SHARED int32_t first_named_key(const Problem *p, int32_t batch, int32_t key_head, int32_t token, int32_t n) {
    int64_t index = index_at(p, batch, key_head, token, n);
    if ((uint64_t)index < (uint64_t)p->max_keys && index * p->key_block < p->max_keys)
        return (int32_t)index * p->key_block;
    if (index != -1 && p->bad_index) *p->bad_index = 1;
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

// Reading a tiled mask. `token` is a row of q: in a packed call, q_start + row.

enum { MASK_ROW_WORDS = EXA_MASK_TILE / 32, MASK_TILE_WORDS = EXA_MASK_TILE * MASK_ROW_WORDS };
enum { TILE_MIXED = 0 }; // beside EXA_TILE_EMPTY and EXA_TILE_FULL, where the index of the bits does not matter

// EXA_TILE_EMPTY, EXA_TILE_FULL or a valid index into the bits.
SHARED int32_t mask_tile(const TileMask *mask, int32_t batch, int32_t head, int32_t token, int32_t key) {
    int64_t at = index_of(&mask->tiles, batch, head, (uint32_t)token / EXA_MASK_TILE, (uint32_t)key / EXA_MASK_TILE);
    int32_t tile = ((const int32_t *)mask->tiles.data)[at];
    if (tile >= EXA_TILE_EMPTY && tile < mask->mixed) return tile;
    if (mask->bad_tile) *mask->bad_tile = 1;
    return EXA_TILE_EMPTY;
}

// In a mixed tile, the row's words from the one that holds `key`.
SHARED uint32_t *mask_words(const TileMask *mask, int32_t tile, uint32_t token, uint32_t key) {
    int32_t row = min32((int32_t)(token % EXA_MASK_TILE), mask->rows - 1);
    return mask->bits + ((int64_t)tile * mask->rows + row) * MASK_ROW_WORDS + key % EXA_MASK_TILE / 32;
}

// Bit n says whether the row keeps key / 32 * 32 + n. Bits past the last key mean nothing.
SHARED uint32_t mask_word(const TileMask *mask, int32_t tile, int32_t token, int32_t key) {
    if (tile < 0) return tile == EXA_TILE_FULL ? ~0U : 0;
    return *mask_words(mask, tile, token, key);
}

SHARED int64_t mask_tile_count(const MaskJob *job) {
    return ceil_div(job->queries, EXA_MASK_TILE) * ceil_div(job->keys, EXA_MASK_TILE) * job->heads * job->batch;
}

// Where a sequence's keys lie in a plain or paged cache, and what its 8-bit rows are multiplied by.

// Indices into a tensor and its scales, along BATCH and ROW.
typedef struct {
    int32_t batch, row; // `batch` is -1 where there is no row
} Place;

// A negative entry comes out too large, so that a GPU need not wait for it only to extend its sign.
SHARED uint64_t page_of_key(const Problem *p, int32_t batch, uint32_t key) {
    const char *entry = element(&p->page_table, batch, 0, key / p->page_size, 0);
    return p->page_table.type == EXA_INT64 ? *(const uint64_t *)entry : *(const uint32_t *)entry;
}

// `key` lies inside the sequence. `page` is its entry if that has been read already, or else NULL. A page outside the
// pool holds no keys.
SHARED Place place_in_cache(const Problem *p, int32_t batch, int32_t k_start, uint32_t key, const uint64_t *page) {
    Place place = {batch, k_start + (int32_t)key};
    if (!present(&p->page_table)) return place;
    uint64_t entry = page ? *page : page_of_key(p, batch, key);
    place.batch = entry < (uint64_t)p->pages ? (int32_t)entry : -1, place.row = (int32_t)(key % p->page_size);
    return place;
}

SHARED Place place_of_key(const Problem *p, int32_t batch, int32_t k_start, uint32_t key) {
    return place_in_cache(p, batch, k_start, key, NULL);
}

SHARED float scale_at(const Scales *scales, int32_t batch, int32_t head, int32_t row) {
    const View *view = &scales->view;
    return present(view) ? ((const float *)view->data)[index_of(view, batch, head, row >> scales->shift, 0)] : 1;
}

// Whether the rows of k or v take more than scale_at to read: they have a tail, or scales along them or in few bits.
SHARED bool is_blockwise(const Problem *p, bool of_values) {
    const View *scales = of_values ? &p->v_scale.view : &p->k_scale.view;
    return present(of_values ? &p->v_tail : &p->k_tail) ||
           (present(scales) && (scales->type != EXA_FLOAT32 || scales->stride[COLUMN]));
}

SHARED bool has_blockwise_rows(const Problem *p) { return is_blockwise(p, false) || is_blockwise(p, true); }

SHARED float power_of_e8m0(uint32_t bits) { return bits == 0xFF ? NAN : float_of(bits ? bits << 23 : 1U << 22); }

SHARED float scale_of_column(const Scales *scales, int32_t head, Place place, int32_t column) {
    const View *view = &scales->view;
    if (!present(view)) return 1;
    int64_t index = index_of(view, place.batch, head, place.row >> scales->shift, column >> scales->column_shift);
    return view->type == EXA_FLOAT8_E8M0 ? power_of_e8m0(((const uint8_t *)view->data)[index]) : number_at(view, index);
}

// Where a column lies in its row.
SHARED int32_t with_gaps(const Scales *scales, int32_t column) {
#ifdef __CUDACC__ // a GPU refuses gaps
    (void)scales;
    return column;
#else
    return column + (column >> scales->column_shift) * scales->gap;
#endif
}

// What an element of k or v stands for.
SHARED float key_number(const Problem *p, bool of_values, int32_t head, Place place, int32_t column) {
    const View *view = of_values ? &p->v : &p->k, *tail = of_values ? &p->v_tail : &p->k_tail;
    int32_t past = column - (of_values ? p->v_columns : p->k_columns);
    bool in_tail = present(tail) && past >= 0;
    const Scales *scales = of_values ? &p->v_scale : &p->k_scale;
    if (in_tail) view = tail;
    float x = number_at(view, index_of(view, place.batch, head, place.row, in_tail ? past : with_gaps(scales, column)));
    return in_tail ? x : x * scale_of_column(scales, head, place, column);
}

SHARED bool is_same_view(const View *a, const View *b) {
    for (int32_t axis = 0; axis < 4; axis++)
        if (a->stride[axis] != b->stride[axis]) return false;
    return a->data == b->data && a->type == b->type;
}

// Whether the values are the first columns of the keys, as in latent attention. Tensors that are only shapes all lie
// at NULL.
SHARED bool values_lie_in_keys(const Problem *p) {
    bool tails_agree = present(&p->v_tail) ? is_same_view(&p->k_tail, &p->v_tail) && p->k_columns == p->v_columns
                                           : !present(&p->k_tail) || p->v_columns <= p->k_columns;
    return is_same_view(&p->k, &p->v) && (p->k.data ? p->value_size <= p->head_size : p->value_size < p->head_size) &&
           is_same_view(&p->k_scale.view, &p->v_scale.view) && p->k_scale.shift == p->v_scale.shift &&
           p->k_scale.column_shift == p->v_scale.column_shift && p->k_scale.gap == p->v_scale.gap && tails_agree;
}

#endif
