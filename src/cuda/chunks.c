#include "cuda/chunks.h"

#include "cuda/choice.h"

enum {
    // A chunk's scratch is as large as q and d_out, within these bounds. Each chunk reads and writes the sums of dK and
    // dV.
    FEWEST_CHUNK_BYTES = 128 << 20,
    MOST_CHUNK_BYTES = 1 << 30,
    MOST_CHUNK_TOKENS = 1024, // one warp adds all of a key's shares
    MOST_TOKEN_PICKS = 1 << 24,
};

static exa_status check_limits(const Problem *p, int32_t group) {
    if (present(&p->d_bias)) return exa_fail(EXA_UNSUPPORTED, "d_bias cannot be had with key_indices on a GPU");
    if (round_up(count_picks(p), INDEXED_TILE) * p->kv_heads * ceil_div(group, INDEXED_TILE) > MOST_TOKEN_PICKS)
        return exa_fail(EXA_UNSUPPORTED,
                        "key_indices names more than %d keys for a token, the most that a GPU's backward pass takes",
                        MOST_TOKEN_PICKS);
    if ((double)count_tokens(p) * p->heads >= INT32_MAX ||
        (double)p->keys * p->kv_heads * (p->packed ? 1 : p->batch) >= INT32_MAX)
        return exa_fail(EXA_UNSUPPORTED, "q and k have too many rows for one call with key_indices; split the batch");
    return EXA_OK;
}

exa_status exa_plan_chunks(Params *params, const Gpu *gpu, Arena *arena, const Variant **variant) {
    const Problem *p = &params->problem;
    Chunk *chunk = &params->chunk;
    TRY(check_limits(p, params->group));
    *variant = exa_choose_variant(params, BACKWARD_INDEXED_PASS, PORTABLE_FAMILY, gpu);
    // A share is rounded no worse than the weights that it is made of, but float16 lacks the range.
    int32_t share_type = p->type == EXA_BFLOAT16 ? EXA_BFLOAT16 : EXA_FLOAT32;
    int64_t columns = p->head_size + p->value_size, share_bytes = columns * type_bytes(share_type);
    int64_t weight_bytes = (int64_t)2 * params->group * type_bytes(p->type);
    chunk->picks = (int32_t)round_up(max32(count_picks(p), 1), COLUMN_MULTIPLE);
    int64_t picks = (int64_t)chunk->picks * p->kv_heads,
            inputs = count_tokens(p) * p->heads * columns * type_bytes(p->type);
    int64_t fitting = clamp(inputs, FEWEST_CHUNK_BYTES, MOST_CHUNK_BYTES) / (picks * (share_bytes + weight_bytes));
    chunk->most_tokens = clamp(min64(fitting, count_tokens(p)), 1, MOST_CHUNK_TOKENS);
    picks *= chunk->most_tokens;
    chunk->keys = take(arena, picks, sizeof(int32_t));
    chunk->weights = take(arena, picks, weight_bytes);
    chunk->shares = (View){take(arena, picks, share_bytes), share_type, {[ROW] = columns, [COLUMN] = 1}};
    for (int i = 0; i < 2; i++)
        chunk->mentions[i] = take(arena, count_tokens(p) * p->kv_heads * p->index_count, sizeof *chunk->mentions[i]);
    return EXA_OK;
}

int64_t exa_chunk_ctas(const Params *params) {
    const Chunk *chunk = &params->chunk;
    int64_t down = ceil_div(params->group, INDEXED_TILE), across = ceil_div(chunk->picks, INDEXED_TILE);
    int64_t each =
        chunk->has_weights ? down * ceil_div(params->problem.head_size, INDEXED_TILE) + across : down * across;
    return each * chunk->tokens * params->problem.kv_heads;
}
