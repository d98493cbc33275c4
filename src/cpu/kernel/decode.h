// A narrow panel's products, straight from the cache. Each strip of keys is read for all of the task's key heads while
// the next one is prefetched, so memory is read once, and in order.
#ifndef EXA_CPU_KERNEL_DECODE_H
#define EXA_CPU_KERNEL_DECODE_H

#include <stdlib.h>

#include "cpu/kernel/hidden_values.h"

// Keys or values, from the start of `keys`.
typedef struct {
    Source source;
    Range keys;
    bool finite; // what is not becomes zero
} Stream;

static Range first_strip(Range keys) { return (Range){keys.begin, min32(keys.begin + STRIP_KEYS, keys.end)}; }

static int64_t head_bytes(const View *view) { return view->stride[HEAD] * type_bytes(view->type); }

// Lists the rows of the task's first key head, and returns how many there are. It stops at a missing key.
static int32_t list_rows(const Walk *walk, const View *view, Range keys, const char *list[STRIP_KEYS]) {
    int32_t count = 0;
    FOR_RUNS(walk->problem, &walk->task, keys) {
        if (is_missing(run)) break;
        Matrix rows = matrix_at(view, run.place.batch, walk->task.kv_head, run.place.row, 0);
        for (int64_t row = 0; row < length_of(run.keys); row++) list[count++] = rows.data + row * rows.row_stride;
    }
    for (int32_t key = count; count > 0 && key < STRIP_KEYS; key++) list[key] = list[0];
    return count;
}

// `list` has room for STRIP_KEYS rows of each of the task's key heads.
static Queue queue_strip(const Walk *walk, Stream stream, const char **list) {
    const View *view = stream.source.view;
    const char *first[STRIP_KEYS];
    int64_t keys = view->stride[COLUMN] == 1 ? list_rows(walk, view, first_strip(stream.keys), first) : 0;
    int64_t heads = walk->task.kv_heads, stride = head_bytes(view);
    const char **end = list;
    if (heads == 1 || llabs(view->stride[HEAD]) > llabs(view->stride[ROW])) {
        for (int64_t head = 0; head < heads; head++)
            for (int64_t key = 0; key < keys; key++) *end++ = first[key] + head * stride;
    } else {
        for (int64_t key = 0; key < keys; key++)
            for (int64_t head = 0; head < heads; head++) *end++ = first[key] + head * stride;
    }
    return (Queue){.next = list, .end = end, .bytes = spanned_columns(stream.source) * type_bytes(view->type)};
}

// Other rows pass through a strip of floats in L1.
static bool can_read_in_place(Source source) {
    return !is_eight_bit(source.view->type) && source.view->stride[COLUMN] == 1 && source.columns % LANES == 0;
}

// `rows` holds the panel's queries or sums. `then` is what will be read after `stream`, whose keys are the tile's.
static void multiply_stream(const Walk *walk, StripProduct product, Stream stream, Stream then, float *rows) {
    const Task *task = &walk->task;
    const Source source = stream.source;
    const char *keys[STRIP_KEYS], *queued[STRIP_KEYS * PANEL_ROWS];
    float *widened = product == DOT_KEYS ? walk->block.k : walk->block.v;
    Queue queue = {.next = queued, .end = queued};
    Strip strip = {.keys = keys, .columns = narrow_pitch(source.columns), .queue = &queue};
    strip.row_count = walk->panels->rows / task->kv_heads;
    int32_t per_register_tile = rows_per_register_tile(product, strip.row_count, strip.columns);
    // With one row to a key head there is no arithmetic to hide a prefetch behind: the loads themselves run ahead,
    // unless gaps hide the stream from the hardware, as where each key is followed by its value.
    bool has_gaps = source.view->stride[HEAD] != source.columns && source.view->stride[ROW] != source.columns;
    bool prefetches = strip.row_count > 1 || task->kv_heads == 1 || has_gaps || !can_read_in_place(source);

    for (float *scores = walk->tile->scores; !is_empty(stream.keys); scores += (int64_t)STRIP_KEYS * PANEL_ROWS) {
        Range now = first_strip(stream.keys);
        stream.keys.begin = now.end;
        if (prefetches) queue = queue_strip(walk, is_empty(stream.keys) ? then : stream, queued);
        queue.per_register_tile = per_register_tile;
        strip.count = length_of(now);
        bool in_place =
            !stream.finite && can_read_in_place(source) && list_rows(walk, source.view, now, keys) == strip.count;
        if (!in_place) list_scratch_rows(widened, strip.count, pitch_of(source.columns), keys);
        strip.type = in_place ? source.view->type : EXA_FLOAT32;
        for (int32_t head = 0; head < task->kv_heads; head++) {
            if (!in_place) load_keys(walk->problem, task, source, task->kv_head + head, now, widened);
            if (stream.finite) keep_finite_floats(widened, strip.count * pitch_of(source.columns));
            int64_t row = (int64_t)head * strip.row_count;
            strip.offset = in_place ? head * head_bytes(source.view) : 0;
            strip.rows = rows + row * strip.columns, strip.tile = scores + row;
            multiply_narrow(&strip, product);
        }
        fetch_rows(&queue, INT32_MAX);
    }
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
