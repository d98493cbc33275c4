// Where a sequence's keys lie in a plain or paged cache, and what its 8-bit rows are multiplied by.
#ifndef EXA_CORE_CACHE_H
#define EXA_CORE_CACHE_H

#include "core/visible.h"

// Indices into a tensor and its scales, along BATCH and ROW.
typedef struct {
    int32_t batch, row; // `batch` is -1 where there is no row
} Place;

// `key` lies inside the sequence. A page outside the pool holds no keys.
SHARED Place place_of_key(const Problem *p, int32_t batch, int32_t k_start, uint32_t key) {
    Place place = {batch, k_start + (int32_t)key};
    if (!present(&p->page_table)) return place;
    int64_t page = integer_at(&p->page_table, batch, key / p->page_size);
    place.batch = page >= 0 && page < p->pages ? (int32_t)page : -1, place.row = (int32_t)(key % p->page_size);
    return place;
}

SHARED float scale_at(const Scales *scales, int32_t batch, int32_t head, int32_t row) {
    const View *view = &scales->view;
    return present(view) ? ((const float *)view->data)[index_of(view, batch, head, row >> scales->shift, 0)] : 1;
}

SHARED bool is_same_view(const View *a, const View *b) {
    for (int32_t axis = 0; axis < 4; axis++)
        if (a->stride[axis] != b->stride[axis]) return false;
    return a->data == b->data && a->type == b->type;
}

// Whether the values are the first columns of the keys, as in latent attention. Tensors that are only shapes all lie
// at NULL.
SHARED bool values_lie_in_keys(const Problem *p) {
    return is_same_view(&p->k, &p->v) && (p->k.data ? p->value_size <= p->head_size : p->value_size < p->head_size) &&
           is_same_view(&p->k_scale.view, &p->v_scale.view) && p->k_scale.shift == p->v_scale.shift;
}

#endif
