#include "serving.h"

#include "core/view.h"

#include <string.h>

enum { SPARE_PAGES = 3 };

static Spacing spacing(const Scene *s) { return s->recipe.options & STRIDED && one_in(2) ? ODD_STRIDES : DENSE; }

static exa_tensor paged_copy(const Scene *s, const exa_tensor *t, const exa_tensor *table, int64_t page_size) {
    int32_t layout = s->problem.layout;
    int64_t heads = s->recipe.kv_heads, columns = t->shape[t->rank - 1], pages = count_elements(table) + SPARE_PAGES;
    exa_tensor pool = new_tensor(t->type, spacing(s), 4, laid_out(layout, pages, page_size, heads, columns).i);
    for (int64_t b = 0; b < s->recipe.batch; b++) {
        Rows rows = key_rows(s, b);
        for (int64_t n = 0; n < rows.count * heads; n++) {
            int64_t key = n / heads, page = (int64_t)get(table, AT(0, 0, b, key / page_size));
            for (int64_t c = 0; page >= 0 && page < pages && c < columns; c++)
                memcpy(address_of(&pool, laid_out(layout, page, key % page_size, n % heads, c)),
                       address_of(t, laid_out(layout, b, rows.start + key, n % heads, c)), (size_t)type_bytes(t->type));
        }
    }
    return pool;
}

// The keys that a row of the table must account for: none before the first row's window.
static Rows needed_keys(const Scene *s, int64_t batch) {
    const exa_problem *p = &s->problem;
    int64_t keys = key_rows(s, batch).count, first = 0;
    if (p->has_window && p->window[0] != -1) first = max64(offset_of(s, batch) - p->window[0], 0);
    return (Rows){first, keys - first};
}

void use_pages(Scene *s, int64_t page_size) {
    exa_problem *p = &s->problem;
    int64_t batch = s->recipe.batch, width = s->recipe.keys / page_size, pages = batch * width + SPARE_PAGES;
    int64_t *order = new_memory((size_t)pages * sizeof *order);
    for (int64_t n = 0; n < pages; n++) {
        int64_t place = between(0, n);
        order[n] = order[place], order[place] = n;
    }
    exa_tensor table = TENSOR((int32_t)ONE_OF(EXA_INT32, EXA_INT64), spacing(s), batch, width);
    exa_tensor lengths = TENSOR(EXA_INT32, spacing(s), batch);
    for (int64_t b = 0; b < batch; b++) {
        Rows keys = needed_keys(s, b);
        set(&lengths, AT(0, 0, 0, b), (double)key_rows(s, b).count);
        for (int64_t n = 0; n < width; n++) {
            bool needed = (n + 1) * page_size > keys.start && n * page_size < keys.start + keys.count;
            set(&table, AT(0, 0, b, n), (double)(needed ? order[b * width + n] : ONE_OF(-1, pages, INT32_MAX)));
        }
    }
    p->k = paged_copy(s, &p->k, &table, page_size), p->v = paged_copy(s, &p->v, &table, page_size);
    p->page_table = table, p->kv_lengths = lengths, p->cu_seqlens_k = (exa_tensor){0};
    align_by_both_lengths(s);
}

// One scale for each tensor, head, block of rows or row, or a mix of those.
static exa_tensor new_scales(const Scene *s, const exa_tensor *t) {
    int64_t shape[EXA_MAX_RANK];
    for (int32_t axis = 0; axis < t->rank; axis++) {
        bool is_rows = axis == t->rank - (s->problem.layout == EXA_BHSD ? 2 : 3);
        shape[axis] = axis == t->rank - 1 || one_in(3) ? 1 : ceil_div(t->shape[axis], is_rows ? ONE_OF(1, 2, 16) : 1);
    }
    return new_tensor(EXA_FLOAT32, spacing(s), t->rank, shape);
}

void use_type(const Scene *s, exa_tensor *t, int32_t type, exa_tensor *scales) {
    const exa_tensor old = *t;
    *t = new_tensor(type, spacing(s), old.rank, old.shape);
    bool scaled = scales && is_eight_bit(type);
    if (scaled) *scales = new_scales(s, t);
    double largest = scaled ? 448 : 2;
    for (int64_t n = 0, count = count_elements(t); n < count; n++) {
        Index at = nth_index(t, n);
        if (isnan(get(&old, at))) continue;
        if (!is_eight_bit(type)) set(t, at, uniform(-largest, largest));
        else do
                *(uint8_t *)address_of(t, at) = (uint8_t)between(0, 255);
            while (!(fabs(get(t, at)) <= largest));
        if (scaled && at.i[3] == 0) set(scales, scale_index(s, t, scales, at), uniform(0.002, 0.01));
    }
}

void use_latent_values(Scene *s) {
    exa_problem *p = &s->problem;
    p->v = p->k, p->v_scale = p->k_scale;
    p->v.shape[p->v.rank - 1] = s->recipe.value_size;
}
