// A block of keys, and its products with a panel.
#ifndef EXA_CPU_KERNEL_BLOCK_H
#define EXA_CPU_KERNEL_BLOCK_H

#include "cpu/kernel/panel.h"
#include "cpu/kernel/strip.h"

// A product that starts inside a block may run on for the rest of a step.
enum { BLOCK_ROWS = BLOCK_KEYS + DEPTH_STEP - 1, WEIGHT_WORDS = PAIRED * BLOCK_KEYS * PANEL_ROWS / 2 };

// Up to BLOCK_KEYS keys and values as rows of operands, loaded when a panel first needs them.
typedef struct {
    Range keys;
    bool loaded, arranged;                 // the second: `summands` has all of them
    bool screened, spoiled;                // the second: values that are not finite are zeros in `summands`
    bool values_in_keys;                   // so `v` is not loaded
    bool any_missing, missing[BLOCK_KEYS]; // keys in a page outside the pool
    float *k, *v;
    Summands summands; // the values in the forward pass, and the keys in the backward pass
    float *summands_room, *weights_room;
} KeyBlock;

// Blocks are aligned to key 0, so a row's bits do not depend on which other rows share its task.
static int32_t block_start(int32_t key) { return key / BLOCK_KEYS * BLOCK_KEYS; }

static Range within_block(Range keys) { return (Range){keys.begin % BLOCK_KEYS, keys.end - block_start(keys.begin)}; }

// The block that holds `key`.
static void open_block(KeyBlock *block, int32_t key, Range wanted) {
    block->keys = intersect((Range){block_start(key), block_start(key) + BLOCK_KEYS}, wanted);
    block->loaded = block->arranged = block->screened = block->spoiled = block->any_missing = false;
}

static float *take_block_rows(Arena *arena, int32_t columns) { return take_rows(arena, BLOCK_ROWS, columns); }

// Rows of scratch that belong to consecutive keys.
typedef struct {
    float *data;
    int32_t count, columns;
    int64_t pitch;
} KeyRows;

// The part for `keys` of a matrix from take_block_rows.
static KeyRows rows_for(Range keys, float *matrix, int32_t columns) {
    int64_t pitch = pitch_of(columns);
    return (KeyRows){matrix + within_block(keys).begin * pitch, length_of(keys), columns, pitch};
}

static KeyRows values_for(const Problem *p, const KeyBlock *block, Range keys) {
    if (!block->values_in_keys) return rows_for(keys, block->v, p->value_size);
    KeyRows values = rows_for(keys, block->k, p->head_size);
    values.columns = p->value_size;
    return values;
}

// `rows` are those of `keys`.
static void choose_summands(KeyBlock *block, Range keys, KeyRows rows) {
    keys = within_block(keys);
    block->summands =
        arrange_keys(rows.data - keys.begin * rows.pitch, rows.pitch, keys, rows.columns, block->summands_room);
}

// The scores of a narrow panel of one key head, to the bit as the forward pass makes them from the cache.
static void dot_keys_narrow(const Panel *panel, KeyRows keys, float *tile) {
    const char *list[STRIP_KEYS];
    Queue nothing = {0};
    Strip strip = {.keys = list, .heads = 1, .columns = narrow_pitch(keys.columns), .queue = &nothing};
    strip.type = PAIRED ? EXA_BFLOAT16 : EXA_FLOAT32, strip.rows = panel->q, strip.row_count = panel->rows;
    for (int64_t key = 0; key < keys.count; key += STRIP_KEYS) {
        strip.count = (int32_t)min64(keys.count - key, STRIP_KEYS), strip.tile = tile + key * PANEL_ROWS;
        list_scratch_rows(keys.data + key * keys.pitch, strip.count, keys.pitch, list);
        multiply_narrow(&strip, DOT_KEYS);
    }
}

// tile[key][row] = the dot product of the key's row with the panel's; of pairs, times `scale`. `row_max` may be NULL.
static void dot_keys(const Panel *panel, KeyRows keys, const float *transposed, float scale, float *tile,
                     float *row_max) {
    multiply(&(Product){.a = keys.data,
                        .b = transposed,
                        .c = tile,
                        .a_row_stride = keys.pitch,
                        .a_depth_stride = 1,
                        .b_pitch = PANEL_ROWS,
                        .c_pitch = PANEL_ROWS,
                        .rows = keys.count,
                        .columns = panel->rows,
                        .depth = words_of(keys.columns),
                        .ending = row_max ? STORE_ROW_MAX : STORE,
                        .scale = scale,
                        .per_column = row_max,
                        .ahead = panel->ahead});
}

// Each product that waits keeps its own weights.
static float *weights_room(const KeyBlock *block, const Panel *panel) {
    return block->weights_room + (int64_t)panel->backlog->count * WEIGHT_WORDS;
}

// For weights that are made while the product before them still waits.
static float *other_weights_room(const KeyBlock *block, const Panel *panel) {
    const Backlog *backlog = panel->backlog;
    return block->weights_room + (backlog->count && backlog->products->b == block->weights_room ? WEIGHT_WORDS : 0);
}

// A tile as the weights of the next product that sums over its keys.
static const float *as_weights(const Panel *panel, const KeyBlock *block, Range keys, const float *tile) {
    return weights_by_key(tile, within_block(keys), panel->rows, weights_room(block, panel));
}

// Adds the weighted summands to the panel's rows, after rescaling those by `factors` unless it is NULL.
static void sum_over_keys(const Panel *panel, const KeyBlock *block, Range keys, const float *weights, int32_t columns,
                          float *transposed, float *factors) {
    const Summands *summands = &block->summands;
    Range words = words_of_keys(within_block(keys));
    defer(panel->backlog, &(Product){.a = summands->data + words.begin * summands->depth_stride,
                                     .b = weights,
                                     .c = transposed,
                                     .a_row_stride = summands->column_stride,
                                     .a_depth_stride = summands->depth_stride,
                                     .b_pitch = PANEL_ROWS,
                                     .c_pitch = PANEL_ROWS,
                                     .rows = columns,
                                     .columns = panel->rows,
                                     .depth = length_of(words),
                                     .ending = factors ? RESCALE_AND_ADD : ADD,
                                     .per_column = factors,
                                     .ahead = panel->ahead});
}

// Adds the panel's arranged rows, weighted by the tile, to the keys' sums.
static void sum_over_rows(const Panel *panel, const KeyBlock *block, const float *rows, const float *tile,
                          KeyRows sums) {
    defer(panel->backlog, &(Product){.a = weights_by_row(tile, sums.count, panel->rows, weights_room(block, panel)),
                                     .b = rows,
                                     .c = sums.data,
                                     .a_row_stride = PANEL_ROWS / WORD_ELEMENTS,
                                     .a_depth_stride = 1,
                                     .b_pitch = sums.pitch * WORD_ELEMENTS,
                                     .c_pitch = sums.pitch,
                                     .rows = sums.count,
                                     .columns = sums.columns,
                                     .depth = words_of(panel->rows),
                                     .ending = ADD,
                                     .ahead = panel->ahead});
}

#endif
