#include "cuda/refusals.h"

#include <stdlib.h>

#include "kernels/params.h"

enum { MOST_WORK_TILES = INT32_MAX / 2 };

static exa_status check_head_sizes(const Problem *p) {
    int32_t size = max32(p->head_size, p->value_size);
    if (size <= LARGEST_PORTABLE_HEAD) return EXA_OK;
    return exa_fail(EXA_UNSUPPORTED, "%s has head size %d, but the GPU kernels take at most %d",
                    size == p->head_size ? "q" : "v", size, LARGEST_PORTABLE_HEAD);
}

static exa_status check_tables(const Score *score) {
    for (const Lookup *lookup = score->lookups; lookup < score->lookups + score->lookup_count; lookup++)
        if (llabs(lookup->table.stride[COLUMN]) > INT32_MAX / (int32_t)sizeof(float))
            return exa_fail(EXA_UNSUPPORTED, "score.tables has entries 2 GiB apart or more, which a GPU does not take");
    return EXA_OK;
}

exa_status exa_check_gpu_limits(const Problem *p) {
    TRY(check_head_sizes(p));
    if (p->score) TRY(check_tables(p->score));
    // Tiles and row blocks are counted in 32 bits. Only broadcast tensors that fit a GPU come near this.
    int64_t blocks = ceil_div(max32(p->queries, p->backward ? p->keys : 0), BIAS_TILE);
    if ((p->packed ? blocks + p->batch : blocks * p->batch) > MOST_WORK_TILES / max32(p->heads, 1))
        return exa_fail(EXA_UNSUPPORTED,
                        "q and k have more than %d blocks of %d rows over all heads, the most that a GPU call takes",
                        MOST_WORK_TILES, BIAS_TILE);
    return EXA_OK;
}

exa_status exa_leave_spare(const Gpu *gpu, const exa_context *context, Gpu *rest) {
    int64_t spare = context->spare_multiprocessors;
    if (spare < 0 || spare >= gpu->sms)
        return exa_fail(EXA_INVALID_VALUE, "spare_multiprocessors is %lld, but must be from 0 to %d on this GPU",
                        (long long)spare, gpu->sms - 1);
    *rest = *gpu, rest->sms -= (int32_t)spare;
    return EXA_OK;
}
