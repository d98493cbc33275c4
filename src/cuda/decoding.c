#include "cuda/decoding.h"

#include "cuda/choice.h"
#include "schedule/stream_k.h"

enum {
    FEW_QUERIES = RANGED_QUERIES, // the most that decoding is ever considered for
    LARGEST_TEAM = 8,             // its heads of one token then fill 2 KB, which memory serves best
    MOST_COST = INT32_MAX / 2,
    SECOND_KERNEL_MICROSECONDS = 5,
    BYTES_IN_A_MICROSECOND = 3000000,
    TILES_IN_A_MICROSECOND = 44, // that the GPU starts and ends
};

bool exa_reads_cache(const Problem *p) {
    if (p->backward) return false;
    if (present(&p->page_table) || is_indexed(p) || has_blockwise_rows(p)) return true;
    bool few = p->queries <= (int64_t)FEW_QUERIES * (p->packed ? p->batch : 1);
    return p->keys > p->queries && (few || present(&p->kv_lengths));
}

// Whether the call looks like serving, where sequences with few queries may hide among longer ones.
static bool may_be_mixed(const Problem *p) {
    if (p->packed) return present(&p->kv_lengths) || p->keys > p->queries;
    return present(&p->q_lengths) && p->keys > p->queries;
}

// What a tile takes for a key, if an SM's share of memory takes 1 for a key of 16 bits.
static float time_of_tile(const Problem *p, const Variant *variant) {
    bool has_bytes = is_eight_bit(p->k.type) || is_eight_bit(p->v.type);
    if (is_thin(variant)) return has_bytes ? 0.5F : 0.35F;
    if (variant->addressing < BY_GATHER) return variant->conversion >= FP8_SCORES ? 0.45F : 0.49F;
    return (has_bytes ? 1.2F : 0.45F) + (variant->pass == FORWARD_PASS ? 0.3F : 0);
}

static int64_t count_tiles(const Params *params, const Variant *variant, int64_t queries) {
    int64_t rows = variant->pass != FORWARD_PASS ? 1 : exa_can_pack(params) ? FRAGMENT_LINES : variant->tile_queries;
    return ceil_div(round_up(queries, rows) * params->group, variant->tile_queries);
}

// Likewise for all tiles of a key head. Where memory bounds several variants, fewer tiles win.
static float time_of_sequence(const Params *params, const Variant *variant, int64_t queries) {
    const Problem *p = &params->problem;
    if (!variant) return INFINITY;
    float tiles = (float)count_tiles(params, variant, queries);
    float memory = (float)(type_bytes(p->k.type) + type_bytes(p->v.type)) / 4;
    return fmaxf(tiles * time_of_tile(p, variant), memory) + tiles / 128;
}

// Packed sequences are probably all equal, or else single tokens beside a few chunks.
static bool seems_uniform(const Problem *p) {
    return p->packed ? p->queries % p->batch == 0 && p->queries / p->batch <= FEW_QUERIES : p->queries <= FEW_QUERIES;
}

int32_t exa_longest_likely_chunk(const Problem *p) {
    if (!p->packed) return p->queries;
    return seems_uniform(p) ? p->queries / p->batch : p->queries - p->batch + 1;
}

static int32_t usual_queries(const Problem *p) {
    if (!may_be_mixed(p) && !p->packed) return p->queries;
    return seems_uniform(p) ? p->queries / (p->packed ? p->batch : 1) : 1;
}

static bool is_latent(const Problem *p, int32_t family) {
    return family == HOPPER_FAMILY && p->head_size > LARGEST_HEAD;
}

static const Variant *choose_wide_variant(const Params *params, int32_t family, const Gpu *gpu) {
    return exa_choose_variant(params, is_latent(&params->problem, family) ? DECODE_LATENT_PASS : DECODE_PASS, family,
                              gpu);
}

bool exa_can_decode(const Params *params, int32_t family, const Gpu *gpu) {
    const Problem *p = &params->problem;
    bool is_usual = p->head_size <= LARGEST_HEAD && !is_indexed(p) && !has_blockwise_rows(p);
    return is_usual || choose_wide_variant(params, family, gpu);
}

static const Variant *choose_decoding_variant(const Params *params, int32_t family, const Gpu *gpu) {
    const Problem *p = &params->problem;
    const Variant *wide = choose_wide_variant(params, family, gpu);
    Pass pass = is_latent(p, family) ? DECODE_LATENT_THIN_PASS : DECODE_THIN_PASS;
    const Variant *thin = params->scoring.textbook ? NULL : exa_choose_variant(params, pass, family, gpu);
    int32_t queries = usual_queries(p);
    if (is_latent(p, family)) queries = typical_sequence(p).queries; // its kernel takes the chunks too
    if (is_indexed(p)) queries = 1;
    return time_of_sequence(params, thin, queries) <= time_of_sequence(params, wide, queries) ? thin : wide;
}

// By taking single tokens from the tiled kernel. A cache is seldom more than a quarter full.
static float microseconds_saved(const Params *params, const Variant *decoding, const Variant *tiled) {
    const Problem *p = &params->problem;
    float keys = present(&p->cu_seqlens_k) ? (float)p->keys : (float)p->batch * (float)p->max_keys / 4;
    float bytes = 2 * keys * (float)p->kv_heads * (float)(p->head_size + p->value_size);
    float tiles = (float)p->batch * (float)p->kv_heads *
                  (float)(count_tiles(params, tiled, 1) - count_tiles(params, decoding, 1));
    return (time_of_sequence(params, tiled, 1) - time_of_sequence(params, decoding, 1)) * bytes /
               BYTES_IN_A_MICROSECOND +
           tiles / TILES_IN_A_MICROSECOND;
}

// A tie goes to the decoding kernel, which needs no planner, unless there are chunks for the tiled one anyway. Under
// batch invariance only the latter splits tiles.
static int32_t choose_most_queries(const Params *params, const Variant *decoding, const Variant *tiled) {
    const Problem *p = &params->problem;
    if (p->head_size > LARGEST_HEAD || is_indexed(p)) return p->queries;
    if (p->batch_invariant && exa_can_pack(params)) return 0;
    int32_t most = usual_queries(p) - 1, limit = min32(p->queries, FEW_QUERIES);
    if (!tiled) return p->queries;
    if (seems_uniform(p) ? time_of_sequence(params, decoding, most + 1) > time_of_sequence(params, tiled, most + 1)
                         : microseconds_saved(params, decoding, tiled) < SECOND_KERNEL_MICROSECONDS)
        return 0;
    while (most < limit && time_of_sequence(params, decoding, most + 1) <= time_of_sequence(params, tiled, most + 1))
        most++;
    return most;
}

static int32_t choose_members(const Params *params, int32_t tile_rows, int32_t ctas) {
    int32_t tiles = params->problem.kv_heads * (params->group % tile_rows ? 1 : params->group / tile_rows);
    int32_t members = LARGEST_TEAM;
    while (tiles % members || ctas % members) members--;
    return members;
}

// Plans nothing if the runs' costs would not fit 32 bits.
static void plan_runs(Params *params, const Variant *variant, int32_t most_queries, const Gpu *gpu, Arena *arena,
                      Sweep *sweep) {
    const Problem *p = &params->problem;
    int32_t ctas = gpu->sms * variant->residents;
    StreamKOrder order = {variant->tile_queries, variant->tile_keys, params->group, .most_queries = most_queries};
    double lines = (double)order.most_queries * params->group;
    double tiles = p->batch * ceil(lines / order.tile_rows);
    if (p->packed) tiles = fmin(tiles, p->batch + (double)p->queries * params->group / order.tile_rows);
    if (is_indexed(p))
        tiles = (double)count_tokens(p) * (double)ceil_div(params->group, order.tile_rows), lines = params->group;
    int64_t cost = ceil_div(is_indexed(p) ? count_picks(p) : p->max_keys, order.tile_keys) + TILE_COST;
    order.members = choose_members(params, order.tile_rows, ctas);
    double most_cost = tiles * p->kv_heads / order.members * (double)cost;
    if (most_cost > MOST_COST || tiles * p->kv_heads * order.tile_rows > MOST_COST) return;

    order.splits = !p->batch_invariant && cost > SHORTEST_RUN + TILE_COST;
    order.teams = (int32_t)fmin(floor((double)ctas / order.members), ceil(most_cost / SHORTEST_RUN));
    params->stream_k = order;
    sweep->variant = variant, sweep->grid = (int64_t)order.teams * order.members;
    if (!order.splits) return;
    sweep->partials = (Partials){OF_OUT,
                                 2 * (int32_t)sweep->grid,
                                 (int32_t)fmin(lines, order.tile_rows),
                                 p->value_size,
                                 .pack = params->group,
                                 .height = 1,
                                 .stride = 2 * order.members,
                                 .skew = 1,
                                 .wrap = -1};
    exa_take_partials(&sweep->partials, arena);
}

void exa_plan_decoding(Params *params, const Variant *tiled, int32_t family, const Gpu *gpu, Arena *arena,
                       Sweep *sweep) {
    const Problem *p = &params->problem;
    bool has_no_other = p->head_size > LARGEST_HEAD || is_indexed(p);
    if (p->batch == 0 || (p->queries > FEW_QUERIES && !may_be_mixed(p) && !has_no_other)) return;
    const Variant *variant = choose_decoding_variant(params, family, gpu);
    int32_t most_queries = variant ? choose_most_queries(params, variant, tiled) : 0;
    if (most_queries == 0) return;
    plan_runs(params, variant, most_queries, gpu, arena, sweep);
    const Variant *wide = sweep->variant || !has_no_other ? NULL : choose_wide_variant(params, family, gpu);
    if (wide) plan_runs(params, wide, most_queries, gpu, arena, sweep);
}
