#include "scene.h"

#include "score.h"

#include <float.h>

enum { MOST_WORK = 3 << 20, LANES = 16, LATENT_KEYS = 576, LATENT_VALUES = 512 };

static int64_t near_a_tile(void) { return ONE_OF(64, 64, 96, 128, 128, 192, 256) + between(0, 1); }
static int64_t any_head_size(void) { return one_in(2) ? between(1, 72) : ONE_OF(8, 16, 32, 32, 64, 96, 128); }

static void choose_sizes(Scene *s, int64_t *group) {
    s->batch = any_batch(between(1, 3)), s->kv_heads = between(1, 2), *group = ONE_OF(1, 1, 2, 3);
    s->type = any_float(), s->head_size = any_head_size();
    s->queries = between(1, 70), s->keys = one_in(3) ? near_a_tile() - 1 : between(1, 300);
    int64_t kind = between(1, 18);
    if (kind <= 7) { // whole panels, mostly in the type that has kernels of its own
        s->queries = one_in(2) ? near_a_tile() : between(64, 200);
        s->type = kind <= 5 ? EXA_BFLOAT16 : s->type;
    } else if (kind <= 10) { // decoding, with keys enough to be split
        s->queries = between(1, 5), s->keys = between(1, 2500);
        s->kv_heads = between(1, 5), *group = ONE_OF(1, 1, 2, 4, 7, 20);
    } else if (kind <= 12) { // next to nothing
        s->batch.batch = between(0, 6), s->kv_heads = between(0, 4), *group = between(0, 4);
        s->queries = between(0, 4), s->keys = between(0, 4);
    } else if (kind == 13) {
        s->head_size = between(129, 600), s->queries = between(1, 70), s->keys = between(1, 20);
    } else if (kind == 14) {
        s->head_size = LATENT_KEYS, s->queries = between(1, 2), s->kv_heads = 1, *group = ONE_OF(4, 16, 40);
    } else if (kind == 15 && one_in(3)) { // sums of more than one segment
        s->batch.batch = s->kv_heads = *group = 1, s->head_size = between(1, 2);
        s->queries = between(1, 8), s->keys = between(16385, 18000);
    }
    s->value_size = s->head_size == LATENT_KEYS ? LATENT_VALUES : one_in(3) ? any_head_size() : s->head_size;
}

static int64_t work_of(const Scene *s, int64_t group) {
    int64_t rows = s->kv_heads * max64(group * s->queries, LANES / 2);
    return (s->batch.packed ? 1 : s->batch.batch) * rows * s->keys * (s->head_size + s->value_size + LANES);
}

static void take_sizes(Scene *s) {
    int64_t group = 0;
    choose_sizes(s, &group);
    while (work_of(s, group) > MOST_WORK) {
        int64_t *sizes[] = {&s->batch.batch, &s->kv_heads, &group, &s->batch.batch, &s->kv_heads, &group, &s->keys};
        int64_t *size = sizes[between(0, COUNT(sizes) - 1)];
        *size = (*size + 1) / 2;
    }
    s->batch.batch = or_vast(s->batch.batch), s->kv_heads = or_vast(s->kv_heads);
    s->heads = s->kv_heads * or_vast(group) + errs();
    s->queries = or_vast(s->queries), s->keys = or_vast(s->keys);
    s->head_size = or_vast(s->head_size), s->value_size = or_vast(s->value_size);
    s->is_served = one_in(s->queries <= 5 ? 2 : 3);
    if (s->is_served && one_in(2)) s->page_size = max64(or_vast(ONE_OF(1, 3, 16, 16, 48, 128, 200)), 1);
    if (s->page_size) s->keys = round_up(s->keys, s->page_size);
}

static exa_tensor new_bounds(const Scene *s, int64_t tokens) {
    int64_t batch = s->batch.batch, at = one_in(4) ? within(0, tokens / 8) : 0;
    exa_tensor bounds = new_output(any_integer(), SHAPE(batch + 1));
    for (int64_t n = 0; n < count_elements(&bounds); n++, at = within(at, tokens))
        set_integer(&bounds, n, n && n == batch && !one_in(4) ? tokens : at);
    may_spoil_entry(&bounds, 0, tokens);
    return bounds;
}

static int64_t allotted_rows(const exa_tensor *bounds, int64_t sequence, int64_t rows) {
    if (!bounds->type) return rows;
    int64_t begin = clamp(get_integer(bounds, sequence), 0, INT32_MAX);
    return max64(clamp(get_integer(bounds, sequence + 1), 0, INT32_MAX) - begin, 0);
}

static exa_tensor new_lengths(const Scene *s, const exa_tensor *bounds, int64_t rows) {
    exa_tensor lengths = new_output(any_integer(), SHAPE(s->batch.batch));
    for (int64_t n = 0; n < count_elements(&lengths); n++)
        set_integer(&lengths, n, within(0, allotted_rows(bounds, n, rows)));
    may_spoil_entry(&lengths, 0, rows);
    return lengths;
}

static void add_sequences(Scene *s) {
    exa_problem *p = &s->problem;
    bool shares_bounds = s->batch.packed && !s->page_size && s->keys >= s->queries && one_in(2);
    if (s->batch.packed) p->cu_seqlens = new_bounds(s, s->queries);
    if ((s->batch.packed && !s->page_size && !shares_bounds) || errs()) p->cu_seqlens_k = new_bounds(s, s->keys);
    const exa_tensor *key_bounds = shares_bounds ? &p->cu_seqlens : &p->cu_seqlens_k;
    if (one_in(5)) p->q_lengths = new_lengths(s, &p->cu_seqlens, s->queries);
    if (s->page_size || one_in(4)) p->kv_lengths = new_lengths(s, key_bounds, s->keys);
    s->longest = key_bounds->type ? between(0, 2) : s->keys;
    for (int64_t n = 0; n + 1 < count_elements(key_bounds); n++)
        s->longest = max64(s->longest, allotted_rows(key_bounds, n, s->keys));
    if (s->longest && errs()) s->longest--;
}

// Sequences may share pages. Entries past a length hold anything.
static void add_page_table(Scene *s, int64_t pages) {
    exa_problem *p = &s->problem;
    int64_t width = s->keys / s->page_size;
    p->page_table = new_output(any_integer(), SHAPE(s->batch.batch, width));
    for (int64_t n = 0; width && n < count_elements(&p->page_table); n++) {
        bool is_used = n % width * s->page_size < get_integer(&p->kv_lengths, n / width);
        set_integer(&p->page_table, n, is_used ? (int64_t)(noise() % (uint64_t)pages) : extreme_integer());
    }
    may_spoil_entry(&p->page_table, 0, pages - 1);
}

static int32_t cache_type(const Scene *s) {
    if (is_eight_bit(s->problem.q.type) && one_in(2)) return s->problem.q.type;
    if (!s->is_served || one_in(3)) return s->type;
    return s->type == EXA_FLOAT32 && one_in(3) ? any_float() : any_8_bits();
}

// `columns` is 1 where scales do not run along a row.
static exa_tensor new_scales(int32_t type, Batch batch, int64_t rows, int64_t heads, int64_t columns) {
    bool is_given = type == EXA_INT8 ? !errs() : is_eight_bit(type) ? !one_in(4) : errs() && one_in(4);
    if (!is_given) return (exa_tensor){0};
    Shape shape = scales_shape(batch, errs() ? rows / 3 : rows, heads);
    if ((columns == 1 && !errs()) || one_in(3)) return new_input(EXA_FLOAT32, shape);
    if (shape.rank) shape.axes[shape.rank - 1] = ceil_div(columns, errs() ? 8 : ONE_OF(16, 32, 32, 64, 128));
    return new_input(one_in(4) ? EXA_FLOAT8_E8M0 : any_float(), shape);
}

// Scales may be malformed.
static int64_t count_gaps(const exa_tensor *scales) {
    if (scales->rank < 1 || scales->rank > EXA_MAX_RANK) return 0;
    return clamp(scales->shape[scales->rank - 1], 1, INT32_MAX) - 1;
}

static void add_cache(Scene *s, Batch batch, int64_t rows, bool of_values) {
    exa_problem *p = &s->problem;
    int32_t type = cache_type(s);
    int64_t size = of_values ? s->value_size : s->head_size, step = size > 64 && one_in(2) ? 64 : 16;
    bool has_tail = size > 16 && (is_eight_bit(type) ? one_in(3) : errs());
    int64_t columns = has_tail ? within(1, (size - 1) / step) * step - errs() : size;
    exa_tensor scales = new_scales(type, batch, rows, s->kv_heads, columns);
    int64_t gap = (scales.type ? one_in(4) : errs()) ? ONE_OF(1, 2, 2, 4, 17) : 0;
    *(of_values ? &p->v : &p->k) =
        new_input(type, rows_shape(batch, rows, s->kv_heads, columns + count_gaps(&scales) * gap));
    *(of_values ? &p->v_scale : &p->k_scale) = scales;
    *(of_values ? &p->v_gap : &p->k_gap) = errs() ? ONE_OF(gap + 1, 1 << 14, extreme_integer()) : gap;
    if (has_tail)
        *(of_values ? &p->v_tail : &p->k_tail) =
            new_input(s->type, rows_shape(batch, rows, s->kv_heads, size - columns + errs()));
}

static exa_tensor first_columns(const exa_tensor *whole, int64_t columns) {
    exa_tensor part = *whole;
    for (int32_t axis = 0; axis < whole->rank; axis++) part.strides[axis] = stride_of(whole, axis);
    part.shape[whole->rank - 1] = columns;
    return part;
}

// As in latent attention.
static void cut_values_from_keys(Scene *s) {
    exa_problem *p = &s->problem;
    int64_t gaps = count_gaps(&p->k_scale), own = p->k.shape[p->k.rank - 1] - gaps * p->k_gap, block = 16;
    int64_t columns = min64(s->value_size, own);
    while (ceil_div(own, block) > gaps + 1) block *= 2;
    p->v_scale = gaps ? first_columns(&p->k_scale, ceil_div(columns, block)) : p->k_scale, p->v_gap = p->k_gap;
    p->v = first_columns(&p->k, columns + count_gaps(&p->v_scale) * p->v_gap);
    if (s->value_size > own) p->v_tail = first_columns(&p->k_tail, s->value_size - own);
}

static void add_inputs(Scene *s) {
    exa_problem *p = &s->problem;
    bool has_8_bit_queries = s->is_served && s->type == EXA_BFLOAT16 && one_in(4);
    p->q =
        new_input(has_8_bit_queries ? any_8_bits() : s->type, rows_shape(s->batch, s->queries, s->heads, s->head_size));
    p->q_scale = new_scales(p->q.type, s->batch, s->queries, s->heads, 1);

    Batch cache = s->batch;
    int64_t rows = s->page_size ? s->page_size : s->keys;
    if (s->page_size) {
        cache.packed = false, cache.batch = max64(or_vast(within(1, s->keys / s->page_size + 1)), 1);
        add_page_table(s, cache.batch);
    }
    add_cache(s, cache, rows, false);
    if (count_elements(&p->k) && !has_erred() && s->value_size <= s->head_size &&
        one_in(s->head_size == LATENT_KEYS ? 1 : 3))
        cut_values_from_keys(s);
    else add_cache(s, cache, rows, true);
}

static void add_key_indices(Scene *s) {
    exa_problem *p = &s->problem;
    p->key_block = errs() ? extreme_integer() : ONE_OF(0, 1, 1, 3, 64, 1 << 20);
    int64_t blocks = ceil_div(min64(s->longest, s->keys), clamp(p->key_block, 1, INT32_MAX));
    Batch batch = s->batch;
    if (one_in(4)) batch.batch = 1;
    Shape shape = SHAPE(s->queries, one_in(3) ? 1 : s->kv_heads, or_vast(between(0, min64(blocks, 300) + 2)));
    p->key_indices = new_input(any_integer(), batched(batch, shape));
    for (int64_t n = 0; n < count_elements(&p->key_indices); n++)
        set_integer(&p->key_indices, n, (int64_t)(noise() % (uint64_t)(max64(blocks, 0) + 1)) - 1);
    may_spoil_entry(&p->key_indices, -1, blocks - 1);
}

static int64_t any_offset(const Scene *s) {
    if (one_in(6)) return ONE_OF(-1, 1) * (EXA_MAX_LENGTH - 1);
    return clamp(within(-s->queries, s->keys), 1 - EXA_MAX_LENGTH, EXA_MAX_LENGTH - 1);
}

// Any numbers are allowed here.
static exa_tensor new_key_limits(const Scene *s, int64_t least, int64_t most) {
    exa_tensor limits = new_input(any_integer(), broadcasting(batched(s->batch, SHAPE(s->queries))));
    for (int64_t n = 0; n < count_elements(&limits); n++)
        set_integer(&limits, n,
                    noise() % 32 ? least + (int64_t)(noise() % (uint64_t)(most - least)) : extreme_integer());
    return limits;
}

// Under kv_lengths alone, such a sequence is taken for one that is padded on the right, and refused.
static bool has_square_sequence(const Scene *s) {
    const exa_problem *p = &s->problem;
    const exa_tensor *key_bounds = p->cu_seqlens_k.type || s->page_size ? &p->cu_seqlens_k : &p->cu_seqlens;
    for (int64_t n = 0; n < count_elements(&p->kv_lengths); n++)
        if (allotted_rows(&p->cu_seqlens, n, s->queries) == allotted_rows(key_bounds, n, s->keys)) return true;
    return false;
}

static void add_positions(Scene *s) {
    exa_problem *p = &s->problem;
    p->causal = one_in(3), p->has_window = one_in(5);
    for (int32_t side = 0; side < 2 && p->has_window; side++)
        p->window[side] = errs() ? extreme_integer() : ONE_OF(-1, 0, between(1, 9), between(1, 300), INT64_MAX);
    if (one_in(8)) {
        p->sequence_offsets = new_input(any_integer(), SHAPE(s->batch.batch));
        for (int64_t n = 0; n < count_elements(&p->sequence_offsets); n++)
            set_integer(&p->sequence_offsets, n, any_offset(s));
        may_spoil_entry(&p->sequence_offsets, 1 - EXA_MAX_LENGTH, EXA_MAX_LENGTH - 1);
    }
    bool needs_anchor = p->q_lengths.type ? !p->kv_lengths.type : has_square_sequence(s);
    p->has_offset = (!p->sequence_offsets.type && (needs_anchor || one_in(8))) != errs();
    if (p->has_offset) p->offset = errs() ? extreme_integer() : any_offset(s);
    if (one_in(8)) p->key_start = new_key_limits(s, -3, s->longest / 2);
    if (one_in(8)) p->key_end = new_key_limits(s, s->longest / 2, s->longest + 3);
}

static const exa_block_mask *new_block_mask(const Scene *s) {
    int64_t mixed = or_vast(between(0, 3)), batch = s->batch.packed || one_in(2) ? 1 : s->batch.batch;
    exa_block_mask blocks = {.size = sizeof blocks, .queries = s->queries, .keys = s->longest};
    blocks.tiles = new_input(EXA_INT32, SHAPE(batch, one_in(2) ? 1 : s->heads, ceil_div(s->queries, EXA_MASK_TILE),
                                              ceil_div(s->longest, EXA_MASK_TILE)));
    for (int64_t n = 0; n < count_elements(&blocks.tiles); n++)
        set_integer(&blocks.tiles, n, within(EXA_TILE_EMPTY, mixed - 1));
    may_spoil_entry(&blocks.tiles, EXA_TILE_EMPTY, mixed - 1);
    if (mixed || one_in(2)) blocks.bits = new_dense(EXA_INT32, SHAPE(mixed, EXA_MASK_TILE, EXA_MASK_TILE / 32));
    if (errs()) *(one_in(2) ? &blocks.queries : &blocks.keys) = extreme_integer();
    return as_passed(&blocks);
}

static double or_bad_number(double usual) {
    return errs() ? PICK(double, NAN, INFINITY, -INFINITY, -1, 1, 1e39, 1e-60, DBL_MAX) : usual;
}

static void add_score_options(Scene *s) {
    exa_problem *p = &s->problem;
    Shape scores = batched(s->batch, SHAPE(s->heads, s->queries, s->longest));
    if (one_in(5)) p->mask = new_input(EXA_BOOL, broadcasting(scores));
    if (one_in(5) && (!p->mask.type || errs())) p->block_mask = new_block_mask(s);
    s->bias_shape = broadcasting(scores);
    if (one_in(5)) p->bias = new_input(any_float(), s->bias_shape);
    if (one_in(6)) p->alibi = new_input(any_float(), broadcasting(SHAPE(s->batch.batch, s->heads)));
    if (one_in(5)) p->sinks = new_input(any_float(), SHAPE(s->heads));
    p->has_scale = one_in(4);
    if (p->has_scale) p->scale = or_bad_number(PICK(double, 0, -0.3, 1, 1e4, FLT_MAX, -FLT_MAX, FLT_TRUE_MIN));
    if (one_in(6)) p->softcap = or_bad_number(PICK(double, 0.5, 30, FLT_MIN, FLT_MAX));
    if (one_in(6)) p->dropout = or_bad_number(PICK(double, 0.1, 0.5, DBL_MIN, 1 - DBL_EPSILON)), p->seed = noise();
    if (one_in(8)) p->device_seed = new_input(EXA_INT64, broadcasting(SHAPE(1)));
}

static int32_t result_type(const Scene *s) { return one_in(4) ? EXA_FLOAT32 : s->type; }
static Shape lse_shape(const Scene *s) { return batched(s->batch, SHAPE(s->heads, s->queries)); }
static Shape out_shape(const Scene *s) { return rows_shape(s->batch, s->queries, s->heads, s->value_size); }

void make_scene(Scene *s) {
    exa_problem *p = &s->problem;
    *s = (Scene){.problem.size = sizeof *p};
    take_sizes(s);
    p->layout = s->batch.layout, p->batch_invariant = one_in(6), p->nondeterministic = one_in(16);
    add_sequences(s);
    add_inputs(s);
    add_positions(s);
    add_score_options(s);
    if (one_in(5)) add_key_indices(s);
    if (one_in(4)) add_score(s);
    if (one_in(4)) p->row_max = new_output(EXA_FLOAT32, lse_shape(s));
    p->out = new_output(result_type(s), out_shape(s));
    if (p->out.type == EXA_FLOAT32 ? errs() : one_in(3)) p->out_rest = new_output(EXA_INT8, out_shape(s));
    if (!s->is_served || one_in(2)) p->lse = new_output(EXA_FLOAT32, lse_shape(s));
}

exa_gradients make_gradients(const Scene *s) {
    const exa_problem *p = &s->problem;
    exa_gradients g = {.size = sizeof g, .d_out = new_input(result_type(s), out_shape(s))};
    if (one_in(4)) g.d_lse = new_input(EXA_FLOAT32, lse_shape(s));
    g.dq = new_output(result_type(s), rows_shape(s->batch, s->queries, s->heads, s->head_size));
    g.dk = new_output(result_type(s), rows_shape(s->batch, s->keys, s->kv_heads, s->head_size));
    g.dv = new_output(result_type(s), rows_shape(s->batch, s->keys, s->kv_heads, s->value_size));
    if (p->bias.type && !p->key_indices.type ? !one_in(4) : errs()) g.d_bias = new_output(any_float(), s->bias_shape);
    if (p->sinks.type ? !one_in(4) : errs()) g.d_sinks = new_output(any_float(), SHAPE(s->heads));
    if (p->score ? !one_in(4) : errs()) g.d_tables = new_table_gradients(s);
    return g;
}

exa_tangents make_tangents(const Scene *s) {
    exa_tangents t = {.size = sizeof t};
    if (!one_in(4)) t.q = new_input(s->type, rows_shape(s->batch, s->queries, s->heads, s->head_size));
    if (!one_in(4)) t.k = new_input(s->type, rows_shape(s->batch, s->keys, s->kv_heads, s->head_size));
    if (!one_in(4)) t.v = new_input(s->type, rows_shape(s->batch, s->keys, s->kv_heads, s->value_size));
    if (one_in(4)) t.bias = new_input(any_float(), s->bias_shape);
    t.out = new_output(result_type(s), out_shape(s)), t.lse = new_output(EXA_FLOAT32, lse_shape(s));
    return t;
}
