// The gradients of a score function's tables. A task adds up its terms in a fixed order, and hands those subtotals to
// the exact sums, for which the order of the tasks does not matter.
#ifndef EXA_CPU_KERNEL_TABLE_GRADIENTS_H
#define EXA_CPU_KERNEL_TABLE_GRADIENTS_H

#include "cpu/kernel/scores.h"

enum { SUBTOTALS = 2048 };

// A direct-mapped cache before the exact sums, which are slow to add to and shared among threads.
typedef struct {
    int64_t owners[SUBTOTALS]; // among the score's sums
    double values[SUBTOTALS];
} Subtotals;

static bool trains_tables(const Problem *p) { return p->score && p->score->gradient_count > 0; }

static void hand_over(const Score *score, Subtotals *subtotals, int64_t place) {
    if (subtotals->values[place] != 0)
        add_exactly(score->sums, (uint64_t)subtotals->owners[place], (float)subtotals->values[place]);
    subtotals->values[place] = 0;
}

static void open_subtotals(Subtotals *subtotals) { memset(subtotals, 0, sizeof *subtotals); }

static void close_subtotals(const Score *score, Subtotals *subtotals) {
    for (int64_t place = 0; place < SUBTOTALS; place++) hand_over(score, subtotals, place);
}

INLINE void add_term(const Score *score, Subtotals *subtotals, int64_t owner, double term) {
    int64_t place = owner & (SUBTOTALS - 1);
    if (subtotals->owners[place] != owner) hand_over(score, subtotals, place), subtotals->owners[place] = owner;
    subtotals->values[place] += term;
}

static int64_t owner_of(const Chunk *chunk, const Lookup *lookup, int32_t head, int64_t index) {
    return sum_of_entry(chunk->score, lookup, chunk->panel->batch, head, index);
}

static void scatter_terms(const Chunk *chunk, const Lookup *lookup, Lines entries, const float *terms,
                          Subtotals *subtotals) {
    const Panel *panel = chunk->panel;
    for (int32_t first = 0; first < panel->rows; first += panel->tokens) {
        int64_t plane = owner_of(chunk, lookup, head_of(panel, first), 0);
        for (int64_t line = 0; line < length_of(chunk->keys); line++)
            for (int64_t row = first; row < first + panel->tokens; row++)
                add_term(chunk->score, subtotals, plane + ((const Bits *)entries.data)[line * entries.pitch + row],
                         terms[line * PANEL_ROWS + row]);
    }
}

static void sum_by_key(const Chunk *chunk, const Lookup *lookup, const float *terms, Subtotals *subtotals) {
    for (int32_t line = 0; line < length_of(chunk->keys); line++, terms += PANEL_ROWS) {
        Floats lanes = splat(0);
        float sum = 0;
        for (int32_t row = 0; row < chunk->panel->rows; row += LANES) lanes += load(terms + row);
        UNROLLED for (int32_t lane = 0; lane < LANES; lane++) sum += lanes[lane];
        int64_t index = lookup_index(lookup, site_of(chunk, line), 0);
        add_term(chunk->score, subtotals, owner_of(chunk, lookup, chunk->panel->head, index), sum);
    }
}

// A row's terms, or a diagonal's. Lines that lie LANES apart come in turn, as a load that overlaps a recent store only
// in part would wait for it.
static void sum_by_run(const Chunk *chunk, const Lookup *lookup, const float *terms, Subtotals *subtotals) {
    const Panel *panel = chunk->panel;
    int32_t last = length_of(chunk->keys) - 1, slant = lookup->along == ALONG_DISTANCE;
    float sums[CHUNK_KEYS + PANEL_ROWS] = {0};
    for (int32_t first = 0; first < LANES; first++)
        for (int64_t line = first; line <= last; line += LANES) {
            float *run = sums + slant * (last - line);
            for (int32_t row = 0; row < panel->rows; row += LANES)
                store(run + row, load(run + row) + load(terms + line * PANEL_ROWS + row));
        }
    int64_t first = lookup_index(lookup, site_of(chunk, last), 0), step = lookup->along != ALONG_NOTHING;
    for (int32_t i = 0; i < panel->rows + slant * last; i++)
        add_term(chunk->score, subtotals, owner_of(chunk, lookup, panel->head, first + i * step), sums[i]);
}

// From the gradients of the new scores.
static void add_table_gradients(const Problem *p, const Panel *panel, Tile *tile, Subtotals *subtotals) {
    const Score *score = p->score;
    Chunk chunk = {.score = score, .panel = panel, .rooms = tile->rooms};
    _Alignas(CACHE_LINE) float terms[CHUNK_FLOATS];
    FOR_CHUNKS(chunk, tile->keys, at) {
        for (int32_t n = 0; n < score->lookup_count; n++) {
            const Lookup *lookup = &score->lookups[n];
            if (lookup->gradient < 0) continue;
            Lines indices = interpret(&chunk, score->partials[n], tile->old_scores + at, terms);
            FOR_LINES(panel, length_of(chunk.keys)) {
                int64_t own = line * PANEL_ROWS + row;
                Floats term = chained(load(tile->gradients + at + own), load(terms + own));
                store(terms + own, choose(lane_numbers() < (int32_t)(rows - row), term, splat(0)));
            }
            if (lookup->along == ALONG_VALUE || !is_rectangle(&chunk))
                scatter_terms(&chunk, lookup, find_entries(&chunk, lookup, indices), terms, subtotals);
            else (lookup->along == ALONG_KEY ? sum_by_key : sum_by_run)(&chunk, lookup, terms, subtotals);
        }
    }
}

#endif
