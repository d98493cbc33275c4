#include "cuda/decoding.h"
#include "schedule/stream_k.h"

enum {
    // Up to here the forward kernel's tiles are so empty that one warpgroup on packed heads is faster.
    FEW_QUERIES = 48,
    THIN_LINES = 16,
    FORWARD_TILE = 128,
    LARGEST_TEAM = 8, // its heads of one token then fill 2 KB, which memory serves best
    MOST_COST = INT32_MAX / 2,
};

bool exa_reads_cache(const Problem *p) {
    if (p->backward) return false;
    if (present(&p->page_table)) return true;
    bool few = p->queries <= (int64_t)FEW_QUERIES * (p->packed ? p->batch : 1);
    return p->keys > p->queries && (few || present(&p->kv_lengths));
}

// Whether the call looks like serving, where sequences with few queries may hide among longer ones.
static bool may_be_mixed(const Problem *p) {
    if (p->packed) return present(&p->kv_lengths) || p->keys > p->queries;
    return present(&p->q_lengths) && p->keys > p->queries;
}

static int32_t choose_most_queries(const Problem *p, const Gpu *gpu) {
    // The decoding kernel splits keys by their real lengths, so it also takes a chunk too small to fill the GPU.
    int64_t tiles =
        p->heads * (p->packed ? p->batch + p->queries / FORWARD_TILE : p->batch * ceil_div(p->queries, FORWARD_TILE));
    bool starved = 2 * tiles <= gpu->sms && p->max_keys / 4 >= p->queries && !p->batch_invariant;
    if (p->head_size > LARGEST_HEAD || p->queries <= FEW_QUERIES || starved) return p->queries;
    return may_be_mixed(p) ? FEW_QUERIES : 0;
}

static int32_t choose_members(const Params *params, int32_t tile_rows, int32_t ctas) {
    int32_t tiles = params->problem.kv_heads * (params->group % tile_rows ? 1 : params->group / tile_rows);
    int32_t members = LARGEST_TEAM;
    while (tiles % members || ctas % members) members--;
    return members;
}

static bool suits_thin_tiles(const Params *params) {
    const Problem *p = &params->problem;
    if (p->batch_invariant) return false;
    // Packed sequences are probably all equal, or else single tokens beside a few chunks.
    bool equal = p->queries % p->batch == 0 && p->queries / p->batch <= FEW_QUERIES;
    int64_t queries = !p->packed ? p->queries : equal ? p->queries / p->batch : 1;
    return queries * params->group <= THIN_LINES;
}

const Variant *exa_plan_decoding(Params *params, int32_t family, const Gpu *gpu, Arena *arena) {
    const Problem *p = &params->problem;
    int32_t most_queries = p->batch ? choose_most_queries(p, gpu) : 0;
    if (most_queries == 0) return NULL;
    bool thin = most_queries <= max32(FEW_QUERIES, p->packed ? p->batch : 0) && suits_thin_tiles(params);
    const Variant *variant = thin ? exa_choose_variant(params, DECODE_THIN_PASS, family, gpu) : NULL;
    if (!variant) variant = exa_choose_variant(params, DECODE_PASS, family, gpu);
    int32_t ctas = gpu->sms * variant->residents;
    StreamKOrder order = {variant->tile_queries, variant->tile_keys, params->group, .most_queries = most_queries};
    double lines = (double)order.most_queries * params->group;
    double tiles = p->batch * ceil(lines / order.tile_rows);
    if (p->packed) tiles = fmin(tiles, p->batch + (double)p->queries * params->group / order.tile_rows);
    int64_t cost = ceil_div(p->max_keys, order.tile_keys) + TILE_COST;
    order.members = choose_members(params, order.tile_rows, ctas);
    double most_cost = tiles * p->kv_heads / order.members * (double)cost;
    if (most_cost > MOST_COST || tiles * p->kv_heads * order.tile_rows > MOST_COST) return NULL;

    order.splits = !p->batch_invariant && cost > SHORTEST_RUN + TILE_COST;
    order.teams = (int32_t)fmin(floor((double)ctas / order.members), ceil(most_cost / SHORTEST_RUN));
    StreamK *stream_k = &params->stream_k;
    stream_k->order = order, stream_k->rows = (int32_t)fmin(lines, order.tile_rows);
    if (!order.splits) return variant;
    int64_t rooms = 2 * (int64_t)ctas;
    stream_k->partials = take(arena, rooms, sizeof(Partial));
    stream_k->statistics = take(arena, rooms * stream_k->rows, 2 * sizeof(float));
    stream_k->sums = take(arena, rooms * stream_k->rows * p->value_size, sizeof(float));
    return variant;
}
