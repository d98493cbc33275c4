// The online softmax of a panel's rows, and the fold of its long sums.
#ifndef EXA_CPU_KERNEL_SOFTMAX_H
#define EXA_CPU_KERNEL_SOFTMAX_H

#include "cpu/kernel/scores.h"

typedef struct {
    _Alignas(CACHE_LINE) float row_max[PANEL_ROWS]; // never below -FLT_MAX, so that -inf minus a peak is not NaN
    float row_sum[PANEL_ROWS];                      // of exp(score - peak)
} Softmax;

// A sink is a first score that has no value. `sinks` may be absent.
static void start_softmax(Softmax *rows, const Panel *panel, const View *sinks) {
    float scores[PANEL_ROWS];
    for (int32_t row = 0; row < PANEL_ROWS; row++) scores[row] = -INFINITY;
    for (int32_t head = 0; present(sinks) && head < panel->heads; head++) {
        float sink = load_scalar(sinks, 0, panel->head + head);
        for (int32_t token = 0; token < panel->tokens; token++) scores[head * panel->tokens + token] = sink;
    }
    for (int32_t row = 0; row < PANEL_ROWS; row += LANES) {
        Floats sink = load(scores + row), peak = larger(sink, splat(-FLT_MAX));
        store(rows->row_max + row, peak);
        store(rows->row_sum + row, exponential(sink - peak));
    }
}

// Adds a tile's totals under the new row maxima, and returns the factors that bring earlier sums under them too.
INLINE Floats raise_softmax(Softmax *rows, int32_t row, Floats peak, Floats total) {
    Floats factor = exponential(load(rows->row_max + row) - peak);
    store(rows->row_sum + row, multiply_add(load(rows->row_sum + row), factor, total));
    store(rows->row_max + row, peak);
    return factor;
}

// Turns the scores into weights under the new row maxima, and sets the factors.
static void weigh_scores(Softmax *rows, const Panel *panel, Tile *tile, const float *row_max, float *factors) {
    for (int32_t row = 0; row < panel->rows; row += LANES) {
        Floats peak = load(row_max + row), total = splat(0);
        FOR_KEYS_WITH_BACKLOG(panel, tile, row) {
            Floats weight = exponential(load(tile->scores + at) - peak);
            store(tile->scores + at, weight);
            total += weight;
        }
        store(factors + row, raise_softmax(rows, row, peak, total));
    }
}

// The words of the keys from `key`, for two vectors of rows. `scores` starts at the first of `keys`.
INLINE void weigh_words(const float *scores, Range keys, bool is_whole, int32_t key, float scale, const Floats *peaks,
                        Floats *totals, float *to) {
    UNROLLED for (int64_t v = 0; v < 2; v++) {
        Floats weights[WORD_ELEMENTS];
        UNROLLED for (int32_t i = 0; i < WORD_ELEMENTS; i++) {
            weights[i] = splat(0);
            if (!is_whole && (key + i < keys.begin || key + i >= keys.end)) continue;
            weights[i] =
                weight_of(load(scores + (int64_t)(key + i - keys.begin) * PANEL_ROWS + v * LANES) * scale - peaks[v]);
            totals[v] += weights[i];
        }
        store(to + v * LANES, word_of(weights));
    }
}

// As weigh_scores and then weights_by_key, in one pass, for scores that have yet to be multiplied by `scale`.
INLINE void weigh_into_words(Softmax *rows, const Panel *panel, const Tile *tile, float scale, const float *row_max,
                             float *factors, float *room) {
    enum { KEYS_PER_ADVANCE = FLOATS_PER_ADVANCE / PANEL_ROWS / 2 };
    const Range keys = within_block(tile->keys), words = words_of_keys(keys);
    for (int32_t row = 0; row < panel->rows; row += 2 * LANES) {
        const Floats peaks[2] = {load(row_max + row), load(row_max + row + LANES)};
        const float *scores = tile->scores + row;
        Floats totals[2] = {0};
        float *to = room + row;
        for (int32_t key = words.begin * WORD_ELEMENTS, end = words.end * WORD_ELEMENTS; key < end;) {
            advance(panel->backlog);
            const int32_t stop = min32(key + KEYS_PER_ADVANCE, end);
            for (; key < stop; key += WORD_ELEMENTS, to += PANEL_ROWS)
                if (key >= keys.begin && key + WORD_ELEMENTS <= keys.end)
                    weigh_words(scores, keys, true, key, scale, peaks, totals, to);
                else weigh_words(scores, keys, false, key, scale, peaks, totals, to);
        }
        for (int32_t v = 0, at = row; v < 2; v++, at += LANES)
            store(factors + at, raise_softmax(rows, at, peaks[v], totals[v]));
    }
}

// The sums of a panel's earlier segments. These are aligned to key 0, so a row's bits do not depend on its task.
typedef struct {
    Softmax rows;
    float *sums;
    bool used;
} Fold;

// A walk may skip the block that starts a segment.
static bool leaves_segment(const KeyBlock *block, int32_t key) {
    return key / SEGMENT_TERMS != block->keys.begin / SEGMENT_TERMS;
}

// Adds the earlier segments' sums to this one's. `rows` is NULL for sums that are not weighted by a softmax.
static void unfold(const Fold *fold, const Panel *panel, Softmax *rows, float *sums, int32_t columns) {
    if (!fold->used) return;
    _Alignas(CACHE_LINE) float factors[PANEL_ROWS];
    for (int32_t row = 0; row < PANEL_ROWS; row += LANES) {
        Floats factor = rows ? exponential(load(fold->rows.row_max + row) - load(rows->row_max + row)) : splat(1);
        store(factors + row, factor);
        if (rows)
            store(rows->row_sum + row, multiply_add(load(fold->rows.row_sum + row), factor, load(rows->row_sum + row)));
    }
    bool by_row = rows && panel->narrow;
    int64_t pitch = by_row ? narrow_pitch(columns) : PANEL_ROWS;
    for (int64_t at = 0, end = pitch * (by_row ? panel->rows : columns); at < end; at += LANES) {
        Floats factor = by_row ? splat(factors[at / pitch]) : load(factors + at % pitch);
        store(sums + at, multiply_add(load(fold->sums + at), factor, load(sums + at)));
    }
}

// Ends a segment, and starts the next from zero.
static void fold_segment(Fold *fold, const Panel *panel, Softmax *rows, float *sums, int32_t columns) {
    int64_t count = (int64_t)narrow_pitch(columns) * PANEL_ROWS;
    settle(panel->backlog);
    unfold(fold, panel, rows, sums, columns);
    memcpy(fold->sums, sums, (size_t)count * sizeof(float));
    clear_floats(sums, count);
    fold->used = true;
    if (rows) fold->rows = *rows, clear_floats(rows->row_sum, PANEL_ROWS);
}

#endif
