// A narrow panel's products, straight from the cache. Each strip of keys is read for all of the task's key heads while
// the next one is prefetched, so memory is read once, and in order.
#ifndef EXA_CPU_KERNEL_DECODE_H
#define EXA_CPU_KERNEL_DECODE_H

#include "cpu/kernel/hidden_values.h"
#include "cpu/kernel/strip_scales.h"

// Keys or values, from the start of `keys`.
typedef struct {
    Source source;
    Range keys;
    bool finite; // what is not becomes zero
} Stream;

static Range first_strip(Range keys) { return (Range){keys.begin, min32(keys.begin + STRIP_KEYS, keys.end)}; }

static int64_t head_bytes(const View *view) { return view->stride[HEAD] * type_bytes(view->type); }

// Lists the rows of the task's first key head. Each row of `view` serves 2^shift keys.
static void list_rows(const Walk *walk, const View *view, int32_t shift, Range keys, const char *list[STRIP_KEYS]) {
    int32_t count = 0;
    FOR_RUNS(walk->problem, &walk->task, keys) {
        // No key was missing when the block was opened, but a careless caller may have changed the table since.
        Matrix rows = matrix_at(view, max32(run.place.batch, 0), walk->task.kv_head, 0, 0);
        for (int64_t row = run.place.row; row < run.place.row + length_of(run.keys); row++)
            list[count++] = rows.data + (row >> shift) * rows.row_stride;
    }
    for (int32_t key = count; count > 0 && key < STRIP_KEYS; key++) list[key] = list[0];
}

static void queue_strip(const Walk *walk, Stream stream, Queue *queue) {
    const View *view = stream.source.view;
    if (view->stride[COLUMN] != 1) return;
    FOR_RUNS(walk->problem, &walk->task, first_strip(stream.keys)) {
        if (is_missing(run)) continue;
        Matrix rows = matrix_at(view, run.place.batch, walk->task.kv_head, run.place.row, 0);
        queue_rows(queue, rows.data, (int64_t)spanned_columns(stream.source) * type_bytes(view->type),
                   (Axis){length_of(run.keys), rows.row_stride}, (Axis){walk->task.kv_heads, head_bytes(view)});
    }
}

// How the rows of a stream reach the products.
typedef enum {
    WIDENED,  // through a strip of floats in L1
    IN_PLACE, // and 8 bits times their scales, in registers
    FOLDED,   // 8 bits in place and as they are: a row's one scale multiplies its scores or weights
} Route;

// In place, each group of rows widens the keys again, which costs e4m3 twice as much.
static int32_t most_rows_in_place(int32_t type) {
    return type == EXA_INT8 ? 2 * STRIP_REGISTER_ROWS : type == EXA_FLOAT8_E4M3 ? STRIP_REGISTER_ROWS : 0;
}

// Whether products with codes that lack their scales stay far inside float32's range.
static bool has_modest_queries(const Panel *panel, int32_t columns) {
    Ints extreme = {0};
    for (int64_t at = 0, end = (int64_t)panel->rows * columns; at < end; at += LANES) {
        const Floats size = magnitude(load(panel->q + at));
        extreme |= ((size > 0x1p100F) & is_finite(size)) | ((size < 0x1p-100F) & (size > 0));
    }
    return !any_lane(extreme);
}

static Route choose_route(const Walk *walk, StripProduct product, Source source, int32_t rows) {
    const int32_t type = source.view->type;
    if (walk->block.any_missing || source.view->stride[COLUMN] != 1 || source.columns % LANES) return WIDENED;
    if (!is_eight_bit(type)) return IN_PLACE;
    if (source.own_columns < source.columns || rows > most_rows_in_place(type)) return WIDENED;
    if (source.scales->column_shift) return IN_PLACE;
    return product == SUM_VALUES || has_modest_queries(walk->panels, source.columns) ? FOLDED : IN_PLACE;
}

static Scales constant_scales(const float *value) { return (Scales){.view = {(char *)value, EXA_FLOAT32, {0}}}; }

static void multiply_widened(const Walk *walk, StripProduct product, Stream stream, Strip strip, float *widened) {
    const char *keys[STRIP_KEYS];
    const int64_t pitch = pitch_of(stream.source.columns);
    list_scratch_rows(widened, strip.count, pitch, keys);
    strip.keys = keys, strip.type = EXA_FLOAT32, strip.heads = 1;
    for (int32_t head = 0; head < walk->task.kv_heads; head++) {
        load_keys(walk->problem, &walk->task, stream.source, walk->task.kv_head + head, stream.keys, widened);
        if (stream.finite) keep_finite_floats(widened, strip.count * pitch);
        multiply_narrow(&strip, product);
        strip.rows += (int64_t)strip.row_count * strip.columns, strip.tile += strip.row_count;
    }
}

static float shrink_of(int32_t type) { return type == EXA_FLOAT8_E4M3 ? E4M3_SHRINK : 1; }

// The stream is one strip long. A finite one is widened on any route, and keeps that route's bits.
static void multiply_one_strip(const Walk *walk, StripProduct product, Route route, Stream stream, Strip strip) {
    const char *list[STRIP_KEYS];
    float *widened = product == DOT_KEYS ? walk->block.k : walk->block.v;
    float *scales = widened + STRIP_KEYS * pitch_of(strip.columns);
    const float one = 1, shrunk = 1 / shrink_of(strip.type);
    const Scales ones = constant_scales(&one), as_in_place = constant_scales(&shrunk);
    if (route != WIDENED && is_eight_bit(strip.type)) {
        const Scales *given = present(&stream.source.scales->view) ? stream.source.scales : &ones;
        list_rows(walk, &given->view, given->shift, stream.keys, list);
        gather_scales(&strip, &given->view, list, scales);
        if (stream.finite) keep_finite_floats(scales, count_strip_scales(&strip));
        if (route == FOLDED && product == DOT_KEYS) replace_infinite_scales(&strip, scales);
        if (route == FOLDED) stream.source.scales = &as_in_place;
        else strip.scales = scales;
    }
    if (route == FOLDED && product == SUM_VALUES) fold_scales(&strip, scales);
    if (route == WIDENED || stream.finite) {
        multiply_widened(walk, product, stream, strip, widened);
    } else {
        list_rows(walk, stream.source.view, 0, stream.keys, list), strip.keys = list;
        multiply_narrow(&strip, product);
    }
    if (route == FOLDED && product == DOT_KEYS) fold_scales(&strip, scales);
}

// `operand` holds the panel's queries or sums. `then` is what will be read after `stream`, whose keys are the tile's.
static void multiply_stream(const Walk *walk, StripProduct product, Stream stream, Stream then, float *operand) {
    // Above any code, so that a weight times a scale underflows no sooner than it would times the value.
    const float lift = 0x1p9F;
    const Panel *panel = walk->panels;
    const Source source = stream.source;
    const View *view = source.view;
    Tile *tile = walk->tile;
    Stretch queued[STRIP_KEYS * PANEL_ROWS];
    Queue queue;
    Strip strip = {.head_bytes = head_bytes(view), .type = view->type, .heads = walk->task.kv_heads, .queue = &queue};
    strip.columns = narrow_pitch(source.columns), strip.rows = operand, strip.row_count = panel->rows / strip.heads;
    strip.block_shift = source.scales->column_shift ? source.scales->column_shift : highest_bit(strip.columns) + 1;
    strip.blocks = ((strip.columns - 1) >> strip.block_shift) + 1, strip.gap = source.scales->gap;
    const Route route = choose_route(walk, product, source, strip.row_count);
    const bool lifts = route == FOLDED && product == SUM_VALUES;
    const int32_t register_tiles = count_register_tiles(product, strip.row_count, strip.columns) * strip.heads;
    // With one row to a key head there is little arithmetic to hide a prefetch behind. A short task then leaves it to
    // the hardware, unless holes hide the stream from that, as where each key is followed by its value.
    const bool has_holes = view->stride[HEAD] != source.columns && view->stride[ROW] != source.columns;
    const bool prefetches =
        strip.row_count > 1 || length_of(walk->keys) > BLOCK_KEYS || strip.heads == 1 || has_holes || route == WIDENED;

    strip.tile = lifts ? tile->gradients : tile->scores;
    if (lifts) FOR_TILE(panel, tile) store(strip.tile + at, load(tile->scores + at) * (lift * shrink_of(view->type)));
    for (; !is_empty(stream.keys); strip.tile += (int64_t)STRIP_KEYS * PANEL_ROWS) {
        Stream now = {source, first_strip(stream.keys), stream.finite};
        stream.keys.begin = now.keys.end, strip.count = length_of(now.keys);
        queue = (Queue){.next = queued, .end = queued};
        if (prefetches) queue_strip(walk, is_empty(stream.keys) ? then : stream, &queue);
        queue.per_register_tile = (queue.lines + register_tiles - 1) / register_tiles;
        multiply_one_strip(walk, product, route, now, strip);
        fetch_lines(&queue, INT32_MAX);
    }
    if (lifts) scale_rows(operand, panel->rows, strip.columns, strip.columns, 1 / lift);
    else if (route == FOLDED && view->type == EXA_FLOAT8_E4M3)
        scale_rows(tile->scores, length_of(tile->keys), panel->rows, PANEL_ROWS, E4M3_SHRINK);
}

static void decode_scores(const Walk *walk) {
    Stream keys = {key_source(walk->problem), walk->tile->keys, false};
    Stream values = {value_source(walk->problem), keys.keys, false};
    multiply_stream(walk, DOT_KEYS, keys, values, walk->panels->q);
}

// out = out * factors + the weighted values. Those are summed apart first, so that a long cache rounds less.
static void decode_values(const Walk *walk, float *out, const float *factors) {
    const Problem *p = walk->problem;
    Stream values = {value_source(p), walk->tile->keys, false};
    Stream next_keys = {key_source(p), {walk->block.keys.end, walk->keys.end}, false};
    int64_t pitch = narrow_pitch(p->value_size), rows = walk->panels->rows;
    clear_floats(walk->staging, rows * pitch);
    multiply_stream(walk, SUM_VALUES, values, next_keys, walk->staging);
    values.finite = may_hide(p, walk->panels, walk->tile) && !all_finite_floats(walk->staging, rows * pitch);
    if (values.finite) {
        clear_floats(walk->staging, rows * pitch);
        multiply_stream(walk, SUM_VALUES, values, next_keys, walk->staging);
    }
    for (int64_t row = 0; row < rows; row++)
        for (int64_t at = row * pitch; at < (row + 1) * pitch; at += LANES)
            store(out + at, multiply_add(load(out + at), splat(factors[row]), load(walk->staging + at)));
    if (values.finite) add_spoiled_values(walk, walk->panels, out);
}

#endif
