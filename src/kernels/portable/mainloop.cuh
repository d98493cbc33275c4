// The steps of the forward pass and of decoding. Each warp owns a fragment or two of the tile's lines.
#pragma once

#include "kernels/fragment/output.cuh"
#include "kernels/fragment/scores.cuh"
#include "kernels/fragment/softmax.cuh"
#include "kernels/portable/forward_loads.cuh"
#include "kernels/portable/products.cuh"
#include "kernels/portable/store.cuh"

enum { FRAGMENTS = TILE_QUERIES / 16 / WARPS };
static_assert(!FLOAT32 || FRAGMENTS == 1, "float32 weights are summed a fragment at a time");

typedef struct {
    Softmax rows[FRAGMENTS];
    float o[FRAGMENTS * SLICE / 2];
} Sums;

INLINE int first_line_of(int fragment) { return 16 * (my_warp() * FRAGMENTS + fragment); }

// Which of this thread's positions are holes. Any at all make the step an edge.
INLINE uint32_t read_holes(Step *step) {
    if (!GATHERS) return 0;
    uint32_t mine = my_positions(holes);
    if (__any_sync(ALL_LANES, mine)) step->flags |= STEP_EDGE;
    return mine;
}

// All that branches comes before the exponentials, which can then run under the next product.
INLINE void make_weights(const Params *params, Step step, uint32_t my_holes, float *s, Sums *sums) {
    const Scoring *scoring = &params->scoring;
    float unit_log2[2] = {scoring->unit_log2, scoring->unit_log2}, shift[FRAGMENTS][2], shrink[2], added[2];
    UNROLLED_FOR (int f = 0; f < FRAGMENTS; f++)
        make_scores(params, corner_at(params, step, first_line_of(f), 0), step.flags & STEP_EDGE, my_holes,
                    s + f * SCORES);
    UNROLLED_FOR (int f = 0; f < FRAGMENTS; f++) {
        if (RARELY(
                follow_maximum(&sums->rows[f], s + f * SCORES, unit_log2[0], !(GENERAL && scoring->textbook), shrink)))
            UNROLLED_FOR (int i = 0; i < SLICE / 2; i++) sums->o[f * SLICE / 2 + i] *= shrink[line_of(i)];
        choose_shifts(&sums->rows[f], s + f * SCORES, scoring, shift[f]);
    }
    UNROLLED_FOR (int f = 0; f < FRAGMENTS; f++) {
        exponentiate(s + f * SCORES, unit_log2, shift[f], added);
        UNROLLED_FOR (int r = 0; r < 2; r++) sums->rows[f].sum[r] += added[r];
        if (has_dropout(params))
            drop_weights(&params->problem, corner_at(params, step, first_line_of(f), 0), s + f * SCORES);
    }
}

// Sums the values' slice that starts at `column` over a segment. Returns the step that follows it.
INLINE Step sum_segment(const Params *params, int column, bool has_lines, Step step, int *taken, Loads *loads,
                        Sums *sums) {
    const Problem *p = &params->problem;
    ROLLED_FOR (uint32_t steps = 1;; steps++) {
        float s[FRAGMENTS * SCORES];
        clear(s, FRAGMENTS * SCORES);
        ROLLED_FOR (int done = 0; done < (STREAMS ? p->head_size : 1); done += BAND) {
            uint32_t stage = await_stage(p, loads, false);
            if (STREAMS && done + BAND < p->head_size) load_band(params, loads, step, done + BAND);
            else load_slice(params, loads, step, column);
            if (has_lines) add_scores(s, FRAGMENTS, query_tile(stage), key_tile(stage), p->head_size - done);
        }
        uint32_t my_holes = read_holes(&step), stage = await_stage(p, loads, true);
        Step next = next_step(params, taken);
        if (next.flags) load_band(params, loads, next, 0);
        if (has_lines) {
            make_weights(params, step, my_holes, s, sums);
            add_weighted_rows(sums->o, FRAGMENTS, s, key_tile(stage), p->value_size - column);
        }
        if (!next.flags || ends_segment(params, steps, step.first, next.first)) return next;
        step = next;
    }
}

// Likewise over all of the work tile's keys. A warp that has no lines only loads.
INLINE void sum_slice(const Params *params, int column, bool has_lines, Sums *sums) {
    FoldedRows rows[FRAGMENTS];
    float4 o[FRAGMENTS][SLICE / 8];
    int taken = 0;
    Step step = next_step(params, &taken);
    Loads loads;
    if (step.flags) loads = start_loads(params, step);
    ROLLED_FOR (uint32_t flags = 0;; flags = STEP_RESUMES) {
        UNROLLED_FOR (int f = 0; f < FRAGMENTS; f++) sums->rows[f] = Softmax{{-INFINITY, -INFINITY}};
        clear(sums->o, FRAGMENTS * SLICE / 2);
        if (step.flags) step = sum_segment(params, column, has_lines, step, &taken, &loads, sums);
        if (RARELY(flags || step.flags))
            UNROLLED_FOR (int f = 0; f < FRAGMENTS; f++) {
                fold_rows(params, rows + f, flags, &sums->rows[f], NULL);
                fold_output(rows + f, o[f], flags, sums->o + f * SLICE / 2, SLICE / 2);
            }
        if (!step.flags) return;
    }
}

INLINE void store_output(const Params *params, int column, const Sums *sums) {
    bool lost = false;
    UNROLLED_FOR (int f = 0; f < FRAGMENTS; f++)
        lost |= deliver_fragment(params, &own.work_tile, corner_at(params, Step{}, first_line_of(f), 0),
                                 first_line_of(f), column, &sums->rows[f], sums->o + f * SLICE / 2, SLICE);
    ROLLED_FOR (int f = 0; RARELY(lost) && f < FRAGMENTS; f++)
        rescue_lines(params, corner_at(params, Step{}, first_line_of(f), 0), 0, 1, Range{column, column + SLICE});
}
