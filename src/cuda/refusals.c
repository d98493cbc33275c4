#include "cuda/refusals.h"

#include "cuda/staging.h"

enum { MOST_ITEMS = INT32_MAX / 2 };

static exa_status check_head_sizes(const Problem *p) {
    int32_t size = max32(p->head_size, p->value_size);
    if (size <= LARGEST_PORTABLE_HEAD) return EXA_OK;
    return exa_fail(EXA_UNSUPPORTED, "%s has head size %d, but the GPU kernels take at most %d",
                    size == p->head_size ? "q" : "v", size, LARGEST_PORTABLE_HEAD);
}

static exa_status check_pool(const char *name, const View *pool, int32_t columns) {
    if (exa_is_addressable(pool, columns)) return EXA_OK;
    return exa_fail(
        EXA_UNSUPPORTED,
        "%s is paged, and a GPU does not copy a pool: it needs a head size that is a multiple of %d, dense rows, and an address and strides that are multiples of 16 bytes",
        name, COLUMN_MULTIPLE);
}

exa_status exa_check_gpu_limits(const Problem *p) {
    TRY(check_head_sizes(p));
    if (present(&p->page_table)) {
        TRY(check_pool("k", &p->k, p->head_size));
        TRY(check_pool("v", &p->v, p->value_size));
    }
    // Tiles and slots are counted in 32 bits. Only broadcast tensors that fit a GPU come near this.
    int64_t blocks = ceil_div(max32(p->queries, p->backward ? p->keys : 0), BIAS_TILE);
    if ((p->packed ? blocks + p->batch : blocks * p->batch) > MOST_ITEMS / max32(p->heads, 1))
        return exa_fail(EXA_UNSUPPORTED,
                        "q and k have more than %d blocks of %d rows over all heads, the most that a GPU call takes",
                        MOST_ITEMS, BIAS_TILE);
    return EXA_OK;
}
