#include "scene.h"

#include "core/view.h"

static bool has(const Scene *s, uint32_t options) { return s->recipe.options & options; }
static Spacing spacing(const Scene *s) { return has(s, STRIDED) && !one_in(3) ? ODD_STRIDES : DENSE; }
static int32_t any_integer(void) { return (int32_t)ONE_OF(EXA_INT32, EXA_INT64); }
static int32_t any_float(void) { return (int32_t)ONE_OF(EXA_FLOAT32, EXA_FLOAT16, EXA_BFLOAT16); }
static int64_t entry(const exa_tensor *list, int64_t n) { return (int64_t)get(list, AT(0, 0, 0, n)); }

static Rows rows_of(const exa_tensor *bounds, const exa_tensor *lengths, int64_t batch, int64_t rows) {
    Rows result = {0, rows};
    if (bounds->type) result = (Rows){entry(bounds, batch), entry(bounds, batch + 1) - entry(bounds, batch)};
    if (lengths->type) result.count = entry(lengths, batch);
    return result;
}

Rows query_rows(const Scene *s, int64_t batch) {
    return rows_of(&s->problem.cu_seqlens, &s->problem.q_lengths, batch, s->recipe.queries);
}

Rows key_rows(const Scene *s, int64_t batch) {
    const exa_problem *p = &s->problem;
    if (p->page_table.type) return (Rows){0, entry(&p->kv_lengths, batch)};
    return rows_of(p->cu_seqlens_k.type ? &p->cu_seqlens_k : &p->cu_seqlens, &p->kv_lengths, batch, s->recipe.keys);
}

int64_t offset_of(const Scene *s, int64_t batch) {
    const exa_problem *p = &s->problem;
    if (p->sequence_offsets.type) return entry(&p->sequence_offsets, batch);
    return p->has_offset ? p->offset : key_rows(s, batch).count - query_rows(s, batch).count;
}

Index scale_index(const Scene *s, const exa_tensor *t, const exa_tensor *scales, Index index) {
    int32_t back = s->problem.layout == EXA_BHSD ? 2 : 3;
    for (int64_t blocks = t->shape[t->rank - back]; blocks > scales->shape[t->rank - back]; blocks = (blocks + 1) / 2)
        index.i[4 - back] /= 2;
    return index;
}

// `shape` starts with the batch, which a packed scene drops.
static exa_tensor batched(const Scene *s, int32_t type, int32_t rank, const int64_t *shape) {
    return new_tensor(type, spacing(s), rank - has(s, PACKED), shape + has(s, PACKED));
}

static exa_tensor rows_tensor(const Scene *s, int32_t type, int64_t rows, int64_t heads, int64_t columns) {
    return batched(s, type, 4, laid_out(s->problem.layout, s->recipe.batch, rows, heads, columns).i);
}

// Like batched(), but some axes shrink to one element, and leading ones may go. A mask to be tiled keeps its rank,
// its queries and its keys.
static exa_tensor broadcasting(const Scene *s, int32_t type, int32_t rank, int64_t *shape, bool is_tiled) {
    for (int32_t axis = 0; axis < rank - (is_tiled ? 2 : 0); axis++) shape[axis] = one_in(4) ? 1 : shape[axis];
    int32_t first = has(s, PACKED);
    while (first < rank && shape[first] == 1 && !is_tiled && one_in(2)) first++;
    if (is_tiled && first) shape[first = 0] = 1;
    return new_tensor(type, spacing(s), rank - first, shape + first);
}

static exa_tensor random_bounds(const Scene *s, int64_t tokens) {
    int64_t batch = s->recipe.batch, at = one_in(4) ? between(0, tokens / 8) : 0;
    exa_tensor bounds = TENSOR(any_integer(), spacing(s), batch + 1);
    for (int64_t n = 0; n <= batch; n++) {
        set(&bounds, AT(0, 0, 0, n), (double)(n && n == batch && !one_in(4) ? tokens : at));
        if (n < batch && !one_in(6)) at += between(0, min64(tokens - at, 2 * tokens / batch));
    }
    return bounds;
}

static exa_tensor random_lengths(const Scene *s, Rows (*allotted)(const Scene *, int64_t)) {
    exa_tensor lengths = TENSOR(any_integer(), spacing(s), s->recipe.batch);
    for (int64_t n = 0; n < s->recipe.batch; n++) {
        int64_t most = allotted(s, n).count;
        set(&lengths, AT(0, 0, 0, n), (double)(one_in(3) ? ONE_OF(0, most) : between(0, most)));
    }
    return lengths;
}

void align_by_both_lengths(Scene *s) {
    exa_problem *p = &s->problem;
    if (!p->kv_lengths.type || p->q_lengths.type) return;
    bool is_square = false;
    const exa_tensor *key_bounds = p->cu_seqlens_k.type ? &p->cu_seqlens_k : &p->cu_seqlens;
    for (int64_t n = 0; n < s->recipe.batch; n++) {
        int64_t room = p->page_table.type ? p->page_table.shape[1] * p->k.shape[p->layout == EXA_BHSD ? 2 : 1]
                                          : rows_of(key_bounds, &(exa_tensor){0}, n, s->recipe.keys).count;
        is_square |= query_rows(s, n).count == room;
    }
    if (!is_square) return;
    exa_tensor lengths = TENSOR(any_integer(), spacing(s), s->recipe.batch);
    for (int64_t n = 0; n < s->recipe.batch; n++) set(&lengths, AT(0, 0, 0, n), (double)query_rows(s, n).count);
    p->q_lengths = lengths;
}

static void add_positions(Scene *s) {
    const Recipe *r = &s->recipe;
    exa_problem *p = &s->problem;
    if (has(s, PACKED)) p->cu_seqlens = random_bounds(s, r->queries);
    if (has(s, PACKED) && r->queries != r->keys) p->cu_seqlens_k = random_bounds(s, r->keys);
    if (has(s, Q_LENGTHS)) p->q_lengths = random_lengths(s, query_rows);
    if (has(s, KV_LENGTHS) || (has(s, Q_LENGTHS) && !has(s, OFFSET | SEQUENCE_OFFSETS)))
        p->kv_lengths = random_lengths(s, key_rows);
    align_by_both_lengths(s);
    p->causal = has(s, CAUSAL), p->has_window = has(s, WINDOW);
    for (int side = 0; side < 2 && p->has_window; side++)
        p->window[side] = one_in(3) ? between(-1, 1) : between(2, 150);
    if (has(s, SEQUENCE_OFFSETS)) {
        p->sequence_offsets = TENSOR(any_integer(), spacing(s), r->batch);
        fill_uniform(&p->sequence_offsets, (double)-r->queries / 2, (double)r->keys);
    } else if (has(s, OFFSET)) {
        p->has_offset = 1, p->offset = one_in(3) ? 0 : between(-r->queries / 2, r->keys);
    }
    if (!has(s, KEY_RANGE)) return;
    double keys = (double)r->keys / (double)(has(s, PACKED) ? max64(r->batch, 1) : 1);
    if (!one_in(4)) p->key_start = broadcasting(s, any_integer(), 2, (int64_t[]){r->batch, r->queries}, false);
    if (!one_in(4)) p->key_end = broadcasting(s, any_integer(), 2, (int64_t[]){r->batch, r->queries}, false);
    fill_uniform(&p->key_start, -3, 0.6 * keys);
    fill_uniform(&p->key_end, 0.4 * keys, keys + 3);
}

// The shape of a mask or bias. In a packed scene it is only as wide as the longest sequence, or a little wider.
static Index score_shape(const Scene *s) {
    int64_t keys = has(s, PACKED) ? 0 : s->recipe.keys;
    for (int64_t n = 0; has(s, PACKED) && n < s->recipe.batch; n++) keys = max64(keys, key_rows(s, n).count);
    return AT(s->recipe.batch, s->recipe.heads, s->recipe.queries, keys + (has(s, PACKED) ? between(0, 2) : 0));
}

// Whole tiles are empty, full or mixed, so that each of the three paths is taken.
static void fill_mask(const exa_tensor *mask) {
    int64_t shift = between(0, 3);
    for (int64_t n = 0, count = count_elements(mask); n < count; n++) {
        Index at = nth_index(mask, n);
        int64_t kind = (shift + at.i[0] + at.i[1] + at.i[2] / EXA_MASK_TILE + 3 * (at.i[3] / EXA_MASK_TILE)) % 4;
        set(mask, at, kind == 0 || (kind != 2 && one_in(2)));
    }
}

void build_block_mask(const exa_tensor *mask, Spacing tile_spacing, exa_block_mask *blocks) {
    const int64_t *shape = mask->shape;
    *blocks = (exa_block_mask){.size = sizeof *blocks, .queries = shape[2], .keys = shape[3]};
    blocks->tiles = TENSOR(EXA_INT32, tile_spacing, shape[0], shape[1], ceil_div(shape[2], EXA_MASK_TILE),
                           ceil_div(shape[3], EXA_MASK_TILE));
    EXPECT_OK(exa_build_block_mask(mask, blocks, NULL));
    int64_t mixed = 0;
    for (int64_t n = 0; n < count_elements(&blocks->tiles); n++)
        mixed += get(&blocks->tiles, nth_index(&blocks->tiles, n)) >= 0;
    blocks->bits = TENSOR(EXA_INT32, DENSE, mixed, EXA_MASK_TILE, EXA_MASK_TILE / 32);
    EXPECT_OK(exa_build_block_mask(mask, blocks, NULL));
}

static void add_mask(Scene *s) {
    if (!has(s, MASK | BLOCK_MASK)) return;
    s->mask = broadcasting(s, EXA_BOOL, 4, score_shape(s).i, has(s, BLOCK_MASK));
    fill_mask(&s->mask);
    if (has(s, BLOCK_MASK)) {
        build_block_mask(&s->mask, spacing(s), &s->block_mask);
        s->problem.block_mask = &s->block_mask;
    } else {
        s->problem.mask = s->mask;
    }
}

static void add_score_options(Scene *s) {
    const Recipe *r = &s->recipe;
    exa_problem *p = &s->problem;
    if (has(s, SCALE)) p->has_scale = 1, p->scale = one_in(5) ? 0 : uniform(-2, 2) / sqrt((double)r->head_size);
    if (has(s, SOFTCAP)) p->softcap = uniform(0.5, 10);
    if (has(s, ALIBI)) {
        p->alibi =
            one_in(2) ? TENSOR(any_float(), spacing(s), r->heads) : TENSOR(any_float(), spacing(s), r->batch, r->heads);
        fill_uniform(&p->alibi, 0, 0.05);
    }
    if (has(s, SINKS)) {
        p->sinks = TENSOR(any_float(), spacing(s), r->heads);
        s->gradients.d_sinks = TENSOR(any_float(), spacing(s), r->heads);
        fill_uniform(&p->sinks, -2, 5);
    }
    if (has(s, BIAS)) {
        p->bias = broadcasting(s, any_float(), 4, score_shape(s).i, false);
        if (!has(s, KEY_INDICES))
            s->gradients.d_bias = new_tensor(any_float(), spacing(s), p->bias.rank, p->bias.shape);
        for (int64_t n = 0, count = count_elements(&p->bias); n < count; n++)
            set(&p->bias, nth_index(&p->bias, n), one_in(16) ? -INFINITY : uniform(-2, 2));
    }
    if (has(s, DROPOUT)) {
        p->dropout = uniform(0.05, 0.6), p->seed = (uint64_t)between(0, INT64_MAX - 1) << 1;
        if (one_in(2)) p->device_seed = TENSOR(EXA_INT64, DENSE, 1);
        fill_uniform(&p->device_seed, -1e9, 1e9);
    }
}

// With repeats and holes. Every index lies below the longest sequence's keys, whatever else limits them.
static void add_key_indices(Scene *s) {
    const Recipe *r = &s->recipe;
    exa_problem *p = &s->problem;
    int64_t keys = 0;
    for (int64_t n = 0; n < r->batch; n++) keys = max64(keys, key_rows(s, n).count);
    p->key_block = ONE_OF(1, 1, 1, 3, 64);
    int64_t blocks = ceil_div(keys, p->key_block), count = between(blocks / 4, blocks + 2);
    int64_t shape[] = {one_in(4) ? 1 : r->batch, r->queries, one_in(3) ? 1 : r->kv_heads, count};
    p->key_indices = batched(s, any_integer(), 4, shape);
    for (int64_t n = 0, end = count_elements(&p->key_indices); n < end; n++)
        set(&p->key_indices, nth_index(&p->key_indices, n), (double)(one_in(8) ? -1 : between(-1, blocks - 1)));
}

static void fill_rows(const Scene *s, const exa_tensor *t, Rows (*used)(const Scene *, int64_t), int64_t heads) {
    for (int64_t b = 0; b < s->recipe.batch; b++) {
        Rows rows = used(s, b);
        for (int64_t n = 0; n < rows.count * heads; n++)
            for (int64_t c = 0; c < t->shape[t->rank - 1]; c++)
                set(t, laid_out(s->problem.layout, b, rows.start + n / heads, n % heads, c), uniform(-2, 2));
    }
}

void make_scene(Scene *s, Recipe r) {
    *s = (Scene){.recipe = r, .problem.size = sizeof s->problem, .gradients.size = sizeof s->gradients};
    exa_problem *p = &s->problem;
    exa_gradients *g = &s->gradients;
    p->layout = has(s, HEADS_FIRST) ? EXA_BHSD : EXA_BSHD;
    add_positions(s);
    add_mask(s);
    add_score_options(s);
    if (has(s, KEY_INDICES)) add_key_indices(s);
    if (has(s, SCORE)) add_score_function(s);

    int32_t result = has(s, FLOAT32_RESULTS) ? EXA_FLOAT32 : r.type;
    p->q = rows_tensor(s, r.type, r.queries, r.heads, r.head_size);
    p->k = rows_tensor(s, r.type, r.keys, r.kv_heads, r.head_size);
    p->v = rows_tensor(s, r.type, r.keys, r.kv_heads, r.value_size);
    p->out = rows_tensor(s, result, r.queries, r.heads, r.value_size);
    p->lse = batched(s, EXA_FLOAT32, 3, (int64_t[]){r.batch, r.heads, r.queries});
    if (has(s, ROW_MAX)) s->row_max = batched(s, EXA_FLOAT32, 3, (int64_t[]){r.batch, r.heads, r.queries});
    g->d_out = rows_tensor(s, result, r.queries, r.heads, r.value_size);
    if (has(s, D_LSE)) g->d_lse = batched(s, EXA_FLOAT32, 3, (int64_t[]){r.batch, r.heads, r.queries});
    g->dq = rows_tensor(s, result, r.queries, r.heads, r.head_size);
    g->dk = rows_tensor(s, result, r.keys, r.kv_heads, r.head_size);
    g->dv = rows_tensor(s, result, r.keys, r.kv_heads, r.value_size);
    fill_rows(s, &p->q, query_rows, r.heads);
    fill_rows(s, &p->k, key_rows, r.kv_heads);
    fill_rows(s, &p->v, key_rows, r.kv_heads);
    fill_rows(s, &g->d_out, query_rows, r.heads);
    fill_uniform(&g->d_lse, -2, 2);
}

uint32_t random_options(void) {
    uint32_t options = 0;
    int64_t rarity = ONE_OF(2, 4, 8);
    for (int bit = 0; bit < OPTION_COUNT; bit++) options |= (uint32_t)one_in(rarity) << bit;
    return options;
}

exa_context with_workspace(exa_context context, const exa_problem *problem, const exa_gradients *gradients) {
    context.size = sizeof context;
    EXPECT_OK(exa_workspace_size(problem, gradients, &context, &context.workspace_size));
    // The bytes ahead of it vary its alignment where it touches the lower guard page.
    size_t skipped = (size_t)between(0, 2);
    context.workspace = (char *)new_memory(context.workspace_size + skipped) + skipped;
    return context;
}

void run_forward(const Scene *s, exa_context context) {
    exa_problem problem = s->problem;
    problem.row_max = s->row_max;
    exa_context forward = with_workspace(context, &problem, NULL);
    EXPECT_OK(exa_forward(&problem, &forward));
}

void run_both_passes(const Scene *s, exa_context context) {
    run_forward(s, context);
    exa_context backward = with_workspace(context, &s->problem, &s->gradients);
    EXPECT_OK(exa_backward(&s->problem, &s->gradients, &backward));
}

const exa_tensor *output_of(const Scene *s, int32_t n) {
    const exa_gradients *g = &s->gradients;
    if (n >= ROW_MAX_OUTPUT) return n == ROW_MAX_OUTPUT ? &s->row_max : &s->function.d_tables[n - FIRST_TABLE_OUTPUT];
    return (const exa_tensor *[]){&s->problem.out, &s->problem.lse, &g->dq, &g->dk, &g->dv, &g->d_bias, &g->d_sinks}[n];
}

void poison_outputs(const Scene *s) {
    for (int32_t n = 0; n < OUTPUT_COUNT; n++) poison(output_of(s, n));
}

bool outputs_are_poisoned(const Scene *s) {
    for (int32_t n = 0; n < OUTPUT_COUNT; n++)
        if (!is_poisoned(output_of(s, n))) return false;
    return true;
}
