#include "cuda/staging.h"

#include "cuda/decoding.h"

#define LONGEST_STRIDE ((int64_t)1 << 40) // in bytes; TMA's limit
// A map starts COUNTDOWN rows before its tensor. This keeps that within 4 GB, and device memory lies far higher.
#define LONGEST_ROW_STRIDE ((int64_t)1 << 24)

static bool is_aligned(const View *view, int32_t columns, int32_t bytes) {
    if (columns % COLUMN_MULTIPLE || view->stride[COLUMN] != 1 || (uintptr_t)view->data % bytes) return false;
    for (int axis = BATCH; axis <= ROW; axis++) {
        int64_t stride = view->stride[axis], longest = axis == ROW ? LONGEST_ROW_STRIDE : LONGEST_STRIDE;
        if (stride < 0 || stride >= longest / type_bytes(view->type) || stride * type_bytes(view->type) % bytes)
            return false;
    }
    return true;
}

bool exa_is_addressable(const View *view, int32_t columns) { return is_aligned(view, columns, 16); }

Shape exa_query_shape(const Problem *p, int32_t columns) {
    return (Shape){p->packed ? 1 : p->batch, p->heads, p->queries, columns};
}

Shape exa_key_shape(const Problem *p, int32_t columns) {
    if (present(&p->page_table)) return (Shape){p->pages, p->kv_heads, p->page_size, columns};
    return (Shape){p->packed ? 1 : p->batch, p->kv_heads, p->keys, columns};
}

View exa_take_view(Arena *arena, int32_t type, Shape shape) {
    int64_t head = round_up(shape.columns, max32(COLUMN_MULTIPLE, 16 / type_bytes(type))), plane = head * shape.rows;
    View view = {take(arena, (int64_t)shape.batch * shape.heads, plane * type_bytes(type)), type, {0, 0, 0, 1}};
    if (arena->used >= ARENA_LIMIT) return view;
    if (shape.batch > 1) view.stride[BATCH] = plane * shape.heads;
    if (shape.heads > 1) view.stride[HEAD] = plane;
    if (shape.rows > 1) view.stride[ROW] = head;
    return view;
}

static void stage_input(View *view, int32_t type, Shape shape, Arena *arena, Copies *before) {
    if (!present(view) || (view->type == type && exa_is_addressable(view, shape.columns))) return;
    // What is broadcast stays so.
    if (!view->stride[BATCH]) shape.batch = min32(shape.batch, 1);
    if (!view->stride[HEAD]) shape.heads = min32(shape.heads, 1);
    if (!view->stride[ROW]) shape.rows = min32(shape.rows, 1);
    View copy = exa_take_view(arena, type, shape);
    before->copies[before->count++] = (Copy){*view,
                                             copy,
                                             shape.batch,
                                             shape.heads,
                                             shape.rows,
                                             shape.columns,
                                             .to_columns = (int32_t)round_up(shape.columns, COLUMN_MULTIPLE)};
    *view = copy;
}

static void replace_output(View *view, int32_t type, Shape shape, Arena *arena, Copies *after) {
    View copy = exa_take_view(arena, type, shape);
    after->copies[after->count++] =
        (Copy){copy, *view, shape.batch, shape.heads, shape.rows, shape.columns, .to_columns = shape.columns};
    *view = copy;
}

static void stage_output(View *view, Shape shape, Arena *arena, Copies *after) {
    if (present(view) && !exa_is_addressable(view, shape.columns))
        replace_output(view, view->type, shape, arena, after);
}

// Under key_indices, chunks add to it one after the other.
static void stage_key_gradient(const Problem *p, View *view, Shape shape, Arena *arena, Copies *before, Copies *after) {
    if (!is_indexed(p)) {
        stage_output(view, shape, arena, after);
        return;
    }
    replace_output(view, EXA_FLOAT32, shape, arena, after);
    shape.columns = (int32_t)round_up(shape.columns, COLUMN_MULTIPLE);
    exa_add_zeroing(before, view, shape);
}

static bool has_whole_rows(const View *view, const View *tail, int32_t own_columns, int32_t columns) {
    if (!present(tail)) return exa_is_addressable(view, columns);
    return exa_is_addressable(view, own_columns) && exa_is_addressable(tail, columns - own_columns);
}

static void stage_keys_and_values(Params *params, Arena *arena, Copies *before) {
    Problem *p = &params->problem;
    bool latent = p->head_size > LARGEST_HEAD && values_lie_in_keys(p);
    if (exa_reads_cache(p)) {
        bool whole_keys = has_whole_rows(&p->k, &p->k_tail, p->k_columns, p->head_size);
        bool whole_values = latent ? whole_keys : has_whole_rows(&p->v, &p->v_tail, p->v_columns, p->value_size);
        params->unaligned_columns[0] = whole_keys ? 0 : p->head_size;
        params->unaligned_columns[1] = whole_values ? 0 : p->value_size;
        return;
    }
    stage_input(&p->k, p->k.type, exa_key_shape(p, p->head_size), arena, before);
    if (latent) p->v = p->k;
    else stage_input(&p->v, p->v.type, exa_key_shape(p, p->value_size), arena, before);
}

static void stage_tangents(Params *params, Arena *arena, Copies *before) {
    const Problem *p = &params->problem;
    Tangents *t = &params->tangents;
    stage_input(&t->q, p->type, exa_query_shape(p, p->head_size), arena, before);
    stage_input(&t->k, p->type, exa_key_shape(p, p->head_size), arena, before);
    stage_input(&t->v, p->type, exa_key_shape(p, p->value_size), arena, before);
    if (is_jvp(p)) t->out = p->dq;
    else stage_input(&t->out, t->out.type, exa_query_shape(p, p->value_size), arena, before);
}

void exa_stage_tensors(Params *params, Arena *arena, Copies *before, Copies *after) {
    Problem *p = &params->problem;
    Shape q = exa_query_shape(p, p->head_size), k = exa_key_shape(p, p->head_size);
    Shape out = exa_query_shape(p, p->value_size), v = exa_key_shape(p, p->value_size);
    stage_input(&p->q, p->q.type, q, arena, before);
    stage_keys_and_values(params, arena, before);
    bool moves_rest = present(&p->out_rest) && !is_aligned(&p->out_rest, out.columns, COLUMN_MULTIPLE);
    if (p->backward) {
        if (moves_rest) stage_input(&p->out_rest, EXA_INT8, out, arena, before);
        stage_input(&p->out, p->out.type, out, arena, before);
        stage_input(&p->d_out, p->type, out, arena, before);
        stage_output(&p->dq, is_jvp(p) ? out : q, arena, after);
        stage_key_gradient(p, &p->dk, k, arena, before, after);
        stage_key_gradient(p, &p->dv, v, arena, before, after);
        if (p->tangents) stage_tangents(params, arena, before);
    } else {
        stage_output(&p->out, out, arena, after);
        if (moves_rest) stage_output(&p->out_rest, out, arena, after);
    }
    p->head_size = (int32_t)round_up(p->head_size, COLUMN_MULTIPLE);
    p->value_size = (int32_t)round_up(p->value_size, COLUMN_MULTIPLE);
}

void exa_widen_values(Problem *p, Arena *arena, Copies *before) {
    stage_input(&p->v, EXA_FLOAT16, exa_key_shape(p, p->value_size), arena, before);
}

void exa_stage_terms(View *view, Shape shape, int32_t terms, Arena *arena, Copies *after) {
    View all = exa_take_view(arena, EXA_FLOAT32, (Shape){shape.batch * terms, shape.heads, shape.rows, shape.columns});
    after->copies[after->count++] =
        (Copy){all, *view, shape.batch, shape.heads, shape.rows, shape.columns, shape.columns, terms - 1};
    *view = all;
}

void exa_add_zeroing(Copies *copies, const View *view, Shape shape) {
    if (present(view))
        copies->copies[copies->count++] = (Copy){.to = *view, shape.batch, shape.heads, shape.rows, 0, shape.columns};
}
