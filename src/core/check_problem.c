// The tensors of an attention call.
#include "core/check.h"

#include <inttypes.h>
#include <string.h>

// A tensor of a public struct, and the view of a Problem that has the same name.
typedef struct {
    size_t tensor, view;
    Role role;
} Field;

// clang-format off
#define FIELD(owner, name, types, traits, ...) \
    {offsetof(owner, name), offsetof(Problem, name), {#name, types, traits, {__VA_ARGS__}}}
#define MAIN (REQUIRED | LAID_OUT | PACKS)

static const Field operands[] = {
    FIELD(exa_problem, out,              TYPE_OF_Q | FLOAT32, MAIN | RESULT,      SEQUENCES, QUERIES, HEADS, VALUE_SIZE),
    FIELD(exa_problem, lse,              FLOAT32,             PACKS | RESULT,     SEQUENCES, HEADS, QUERIES),
    FIELD(exa_problem, row_max,          FLOAT32,             PACKS | WRITTEN,    SEQUENCES, HEADS, QUERIES),
    FIELD(exa_problem, out_rest,         BYTES, LAID_OUT | PACKS | RESULT,        SEQUENCES, QUERIES, HEADS, VALUE_SIZE),
    FIELD(exa_problem, cu_seqlens,       INTEGERS,            0,                  BOUNDS),
    FIELD(exa_problem, cu_seqlens_k,     INTEGERS,            0,                  BOUNDS),
};
static const Field options[] = {
    FIELD(exa_problem, sequence_offsets, INTEGERS,            0,                  SEQUENCES),
    FIELD(exa_problem, q_lengths,        INTEGERS,            0,                  SEQUENCES),
    FIELD(exa_problem, kv_lengths,       INTEGERS,            0,                  SEQUENCES),
    FIELD(exa_problem, key_start,        INTEGERS,            PACKS | BROADCASTS, SEQUENCES, QUERIES),
    FIELD(exa_problem, key_end,          INTEGERS,            PACKS | BROADCASTS, SEQUENCES, QUERIES),
    FIELD(exa_problem, key_indices,      INTEGERS,         PACKS | SHARES_PLANES, SEQUENCES, QUERIES, KEY_HEADS, INDEX_COUNT),
    FIELD(exa_problem, mask,             BOOLEAN,             PACKS | BROADCASTS, SEQUENCES, HEADS, QUERIES, POSITIONS),
    FIELD(exa_problem, bias,             FLOATS,              PACKS | BROADCASTS, SEQUENCES, HEADS, QUERIES, POSITIONS),
    FIELD(exa_problem, alibi,            FLOATS,              BROADCASTS,         SEQUENCES, HEADS),
    FIELD(exa_problem, sinks,            FLOATS,              0,                  HEADS),
    FIELD(exa_problem, device_seed,      INT64,               BROADCASTS,         SINGLE),
};
static const Field derivatives[] = {
    FIELD(exa_gradients, d_out,   TYPE_OF_Q | FLOAT32, MAIN,           SEQUENCES, QUERIES, HEADS, VALUE_SIZE),
    FIELD(exa_gradients, d_lse,   FLOAT32,             PACKS,          SEQUENCES, HEADS, QUERIES),
    FIELD(exa_gradients, dq,      TYPE_OF_Q | FLOAT32, MAIN | WRITTEN, SEQUENCES, QUERIES, HEADS, HEAD_SIZE),
    FIELD(exa_gradients, dk,      TYPE_OF_Q | FLOAT32, MAIN | WRITTEN, SEQUENCES, KEYS, KEY_HEADS, HEAD_SIZE),
    FIELD(exa_gradients, dv,      TYPE_OF_Q | FLOAT32, MAIN | WRITTEN, SEQUENCES, KEYS, KEY_HEADS, VALUE_SIZE),
    FIELD(exa_gradients, d_sinks, FLOATS,              WRITTEN,        HEADS),
    FIELD(exa_gradients, d_bias,  FLOATS, PACKS | BROADCASTS | WRITTEN, SEQUENCES, HEADS, QUERIES, POSITIONS),
};
// clang-format on

#define COUNT(array) (sizeof(array) / sizeof *(array))
_Static_assert(
    COUNT(operands) + COUNT(options) + COUNT(derivatives) + 12 + (size_t)2 * EXA_MAX_SCORE_LOOKUPS <= PROBLEM_OPERANDS,
    "also q, k, v, their scales and tails, the page table, the two of a block mask, the workspace and a score's");

static exa_status check_fields(Call *call, const Field *fields, size_t count, const void *owner, Problem *p) {
    for (const Field *field = fields; field < fields + count; field++) {
        const exa_tensor *tensor = (const exa_tensor *)((const char *)owner + field->tensor);
        TRY(exa_check_tensor(call, &field->role, -1, tensor, (View *)((char *)p + field->view)));
    }
    return EXA_OK;
}

static Role cache_role(const Call *call, bool paged, const char *name, Dimension columns) {
    uint16_t types = (call->q_type == EXA_FLOAT32 && !call->backward ? FLOATS : TYPE_OF_Q) | EIGHT_BITS;
    if (paged) return (Role){name, types, REQUIRED | LAID_OUT, {PAGES, PAGE_SLOTS, KEY_HEADS, columns}};
    return (Role){name, types, MAIN, {SEQUENCES, KEYS, KEY_HEADS, columns}};
}

// What differs between k and v.
typedef struct {
    const char *name, *tail, *scales, *both, *gap;
    Dimension size, columns, tail_columns;
} CacheNames;

// Fixes the size of the whole row, or holds the row to it.
static exa_status check_tail(Call *call, const CacheNames *names, const Role *owner_role, int32_t owner_type,
                             const exa_tensor *tail, View *view) {
    if (!is_eight_bit(owner_type))
        return exa_fail(EXA_INVALID_TYPE, "%s is given, but %s has type %s; only 8-bit tensors have a tail",
                        names->tail, names->name, exa_type_name(owner_type));
    Role role = *owner_role;
    role.name = names->tail, role.types = TYPE_OF_Q, role.dimensions[3] = names->tail_columns;
    TRY(exa_check_tensor(call, &role, -1, tail, view));
    int64_t own = call->sizes[names->columns], more = call->sizes[names->tail_columns];
    if (own % COLUMN_STEP)
        return exa_fail(EXA_INVALID_VALUE, "%s follows %" PRId64 " columns of %s, but must follow a multiple of %d",
                        names->tail, own, names->name, COLUMN_STEP);
    bool is_open = !call->sizes_from[names->size];
    int64_t wanted = is_open ? MAX_HEAD_SIZE : call->sizes[names->size];
    if (is_open ? own + more > wanted : own + more != wanted)
        return exa_fail(EXA_INVALID_VALUE,
                        "%s adds %" PRId64 " columns to the %" PRId64 " of %s, but together they must be %s %" PRId64,
                        names->tail, more, own, names->name, is_open ? "at most" : "the head size of q,", wanted);
    if (is_open) fix_size(call, names->size, own + more, names->both);
    return EXA_OK;
}

static exa_status check_gap(const CacheNames *names, int64_t gap, const exa_tensor *scales) {
    if (gap < 0 || gap > MAX_HEAD_SIZE)
        return exa_fail(EXA_INVALID_VALUE, "%s is %" PRId64 ", but must be from 0 to %d", names->gap, gap,
                        MAX_HEAD_SIZE);
    if (!gap || given(scales)) return EXA_OK;
    return exa_fail(EXA_INVALID_VALUE, "%s is given without %s, whose blocks of columns it parts", names->gap,
                    names->scales);
}

// As check_tail, for a row that has gaps and no tail.
static exa_status check_columns_left(Call *call, const CacheNames *names) {
    int64_t columns = call->sizes[names->columns];
    if (!call->sizes_from[names->size]) fix_size(call, names->size, columns, names->name);
    if (columns == call->sizes[names->size]) return EXA_OK;
    return exa_fail(EXA_INVALID_VALUE,
                    "%s leaves %" PRId64 " columns of %s, but must leave the head size of q, %" PRId64, names->gap,
                    columns, names->name, call->sizes[names->size]);
}

static exa_status check_cache(Call *call, const exa_problem *problem, bool of_values, Problem *p) {
    static const CacheNames all_names[] = {
        {"k", "k_tail", "k_scale", "k and k_tail", "k_gap", HEAD_SIZE, KEY_COLUMNS, KEY_TAIL},
        {"v", "v_tail", "v_scale", "v and v_tail", "v_gap", VALUE_SIZE, VALUE_COLUMNS, VALUE_TAIL}};
    const CacheNames *names = &all_names[of_values];
    const exa_tensor *tensor = of_values ? &problem->v : &problem->k;
    const exa_tensor *tail = of_values ? &problem->v_tail : &problem->k_tail;
    const exa_tensor *multipliers = of_values ? &problem->v_scale : &problem->k_scale;
    const int64_t gap = of_values ? problem->v_gap : problem->k_gap;
    Scales *scales = of_values ? &p->v_scale : &p->k_scale;
    TRY(check_gap(names, gap, multipliers));
    scales->gap = (int32_t)gap;
    Dimension columns = given(tail) || gap ? names->columns : names->size;
    Role role = cache_role(call, given(&problem->page_table), names->name, columns);
    TRY(exa_check_tensor(call, &role, -1, tensor, of_values ? &p->v : &p->k));
    TRY(exa_check_scales(call, names->scales, BLOCKWISE, multipliers, &role, tensor, scales));
    if (scales->gap) call->sizes[columns] -= (multipliers->shape[multipliers->rank - 1] - 1) * gap;
    *(of_values ? &p->v_columns : &p->k_columns) = (int32_t)call->sizes[columns];
    if (given(tail)) return check_tail(call, names, &role, tensor->type, tail, of_values ? &p->v_tail : &p->k_tail);
    return gap ? check_columns_left(call, names) : EXA_OK;
}

static exa_status check_inputs(Call *call, const exa_problem *problem, Problem *p) {
    static const Role q = {"q", FLOATS | EIGHT_BITS, MAIN, {SEQUENCES, QUERIES, HEADS, HEAD_SIZE}};
    TRY(exa_check_tensor(call, &q, -1, &problem->q, &p->q));
    call->q_type = is_eight_bit(p->q.type) ? EXA_BFLOAT16 : p->q.type;
    TRY(check_cache(call, problem, false, p));
    TRY(check_cache(call, problem, true, p));
    return exa_check_scales(call, "q_scale", 0, &problem->q_scale, &q, &problem->q, &p->q_scale);
}

static exa_status check_differentiable(const exa_problem *problem) {
    if (given(&problem->page_table))
        return exa_fail(EXA_UNSUPPORTED, "page_table is given, but the backward pass takes no paged cache");
    const int32_t types[] = {problem->q.type, problem->k.type, problem->v.type};
    for (int32_t i = 0; i < 3; i++)
        if (is_eight_bit(types[i]))
            return exa_fail(EXA_UNSUPPORTED, "%c has type %s, but the backward pass takes no 8-bit input", "qkv"[i],
                            exa_type_name(types[i]));
    return EXA_OK;
}

// Mistakes that deserve a better message than a wrong type or shape would give.
static exa_status check_combinations(const exa_problem *problem, const exa_gradients *gradients, bool reads_results) {
    int32_t mask_type = problem->mask.type;
    if (problem->bias.type == EXA_BOOL)
        return exa_fail(EXA_INVALID_TYPE, "bias has type bool, but must be floating; pass a boolean tensor as mask");
    if (mask_type == EXA_FLOAT32 || mask_type == EXA_FLOAT16 || mask_type == EXA_BFLOAT16)
        return exa_fail(EXA_INVALID_TYPE, "mask has type %s, but must be bool; pass what is added to scores as bias",
                        exa_type_name(mask_type));
    if (given(&problem->mask) && problem->block_mask)
        return exa_fail(EXA_INVALID_VALUE, "mask is given together with block_mask; give one of them");
    if (given(&problem->cu_seqlens_k) && !given(&problem->cu_seqlens))
        return exa_fail(EXA_INVALID_VALUE, "cu_seqlens_k is given without cu_seqlens; a packed call needs that too");
    if (given(&problem->page_table) && !given(&problem->kv_lengths))
        return exa_fail(EXA_INVALID_VALUE, "page_table is given without kv_lengths; a paged cache needs them too");
    if (given(&problem->page_table) && given(&problem->cu_seqlens_k))
        return exa_fail(EXA_INVALID_VALUE, "cu_seqlens_k is given together with page_table, which takes its place");
    if (given(&problem->out_rest) && problem->out.type == EXA_FLOAT32)
        return exa_fail(EXA_INVALID_TYPE, "out_rest is given, but out has type float32; only 16 bits leave a rest");
    if (!reads_results) return EXA_OK;
    TRY(check_differentiable(problem));
    if (!given(&problem->lse))
        return exa_fail(EXA_INVALID_VALUE, "lse is missing; the backward pass needs what the forward pass wrote");
    if (given(&problem->row_max)) return exa_fail(EXA_INVALID_VALUE, "row_max is given, but only exa_forward takes it");
    if (!gradients) return EXA_OK;
    if (gradients->d_tables && !problem->score)
        return exa_fail(EXA_INVALID_VALUE, "d_tables is given without score; give both, or leave it out");
    if (given(&gradients->d_bias) && !given(&problem->bias))
        return exa_fail(EXA_INVALID_VALUE, "d_bias is given without bias; give both, or leave it out");
    if (given(&gradients->d_bias) && given(&problem->key_indices))
        return exa_fail(EXA_UNSUPPORTED, "d_bias is given, but a bias has no gradient under key_indices");
    if (given(&gradients->d_sinks) && !given(&problem->sinks))
        return exa_fail(EXA_INVALID_VALUE, "d_sinks is given without sinks; give both, or leave it out");
    return EXA_OK;
}

static exa_status check_pages(Call *call, const exa_tensor *table, Problem *p) {
    static const Role role = {"page_table", INTEGERS, 0, {SEQUENCES, TABLE_WIDTH}};
    TRY(exa_check_tensor(call, &role, -1, table, &p->page_table));
    p->pages = (int32_t)call->sizes[PAGES], p->page_size = (int32_t)call->sizes[PAGE_SLOTS];
    int64_t keys = call->sizes[TABLE_WIDTH] * p->page_size;
    fix_size(call, KEYS, keys, "page_table");
    if (keys < EXA_MAX_LENGTH) return EXA_OK;
    return exa_fail(EXA_INVALID_VALUE,
                    "page_table has shape %s, or %" PRId64 " keys a sequence in pages of %d, but must have under 2^30",
                    exa_tuple_text(table->shape, table->rank).text, keys, p->page_size);
}

static exa_status take_sizes(Call *call, const exa_problem *problem, Problem *p) {
    const int64_t *sizes = call->sizes;
    if (call->packed) fix_size(call, SEQUENCES, sizes[BOUNDS] - 1, "cu_seqlens");
    if (given(&problem->page_table)) TRY(check_pages(call, &problem->page_table, p));
    if (!call->packed) fix_size(call, POSITIONS, sizes[KEYS], call->sizes_from[KEYS]);
    p->device = call->device, p->type = call->q_type;
    p->batch = (int32_t)sizes[SEQUENCES], p->heads = (int32_t)sizes[HEADS], p->kv_heads = (int32_t)sizes[KEY_HEADS];
    p->queries = (int32_t)sizes[QUERIES], p->keys = p->max_keys = (int32_t)sizes[KEYS];
    p->head_size = (int32_t)sizes[HEAD_SIZE], p->value_size = (int32_t)sizes[VALUE_SIZE];
    if (p->kv_heads ? p->heads % p->kv_heads : p->heads)
        return exa_fail(EXA_INVALID_VALUE, "k has %d heads, but their number must divide the %d heads of q",
                        p->kv_heads, p->heads);
    return exa_check_planes(p->heads ? "q" : "k", p->batch, max32(p->heads, p->kv_heads));
}

// In a packed call, no sequence can have more keys than a mask or bias has columns.
void exa_limit_keys(const exa_tensor *tensor, Problem *p) {
    int64_t columns = tensor->rank ? tensor->shape[tensor->rank - 1] : 1;
    if (columns != 1) p->max_keys = (int32_t)min64(p->max_keys, columns);
}

static exa_status take_bias_shape(const exa_tensor *bias, const exa_tensor *d_bias, Problem *p) {
    if (d_bias->rank != bias->rank || memcmp(d_bias->shape, bias->shape, (size_t)bias->rank * sizeof(int64_t)) != 0)
        return exa_fail(EXA_INVALID_VALUE, "d_bias has shape %s, but must have the shape of bias, %s",
                        exa_tuple_text(d_bias->shape, d_bias->rank).text, exa_tuple_text(bias->shape, bias->rank).text);
    int32_t missing = EXA_MAX_RANK - bias->rank;
    for (int32_t axis = 0; axis < EXA_MAX_RANK; axis++)
        p->d_bias_shape[axis] = axis < missing ? 1 : (int32_t)bias->shape[axis - missing];
    return EXA_OK;
}

exa_status exa_check_problem(Call *call, const exa_problem *problem, const exa_gradients *gradients, Problem *p) {
    *p = (Problem){.backward = gradients != NULL, .packed = given(&problem->cu_seqlens)};
    call->backward |= p->backward, call->packed = p->packed;
    TRY(exa_check_layout(call, problem->layout));
    TRY(check_combinations(problem, gradients, call->backward));
    TRY(check_inputs(call, problem, p));
    TRY(check_fields(call, operands, COUNT(operands), problem, p));
    TRY(take_sizes(call, problem, p));
    TRY(check_fields(call, options, COUNT(options), problem, p));
    p->index_count = (int32_t)call->sizes[INDEX_COUNT];
    TRY(exa_check_numbers(problem, p));
    if (problem->block_mask) TRY(exa_check_block_mask(call, problem->block_mask, p));
    if (gradients) TRY(check_fields(call, derivatives, COUNT(derivatives), gradients, p));
    if (gradients && present(&p->d_bias)) TRY(take_bias_shape(&problem->bias, &gradients->d_bias, p));

    p->shares_bounds = !present(&p->cu_seqlens_k);
    if (p->shares_bounds && !present(&p->page_table)) p->cu_seqlens_k = p->cu_seqlens;
    if (present(&p->mask)) exa_limit_keys(&problem->mask, p);
    if (present(&p->bias)) exa_limit_keys(&problem->bias, p);
    p->key_block = min32(p->key_block, max32(p->max_keys, 1)); // a longer one names the same keys, with more picks
    // An empty mask or bias leaves no score to act on, and no element that a back end could read.
    if (present(&p->mask) && !has_elements(&problem->mask)) p->mask = (View){0};
    if (present(&p->bias) && !has_elements(&problem->bias)) p->bias = p->d_bias = (View){0};
    return EXA_OK;
}
