// Counts the rows whose LSE is too coarse for the backward pass again; see core/fine_lse.h.
#ifndef EXA_CPU_KERNEL_RECOUNT_H
#define EXA_CPU_KERNEL_RECOUNT_H

#include "core/fine_lse.h"
#include "cpu/kernel/softmax.h"
#include "cpu/kernel/walk.h"

static float *panel_float(const Panel *panel, const View *view, int32_t row) {
    return float_at(view, panel->batch, head_of(panel, row), panel->first_token + panel->token_of[row]);
}

static RowRecord *panel_record(const Walk *walk, const Panel *panel, int32_t row) {
    RowRecord *records = first_record(walk->problem, &walk->task.sequence, panel->batch, head_of(panel, row));
    return records + panel->first_row + panel->token_of[row];
}

// Before the task's walk, whose block it uses.
static void recount_panel(const Job *job, Walk *walk, const Panel *panel) {
    const Problem *p = walk->problem;
    bool any = false;
    for (int32_t row = 0; row < panel->rows; row++) any |= is_coarse(p, *panel_float(panel, &p->lse, row));
    if (!any) return;
    Softmax rows;
    double row_sum[PANEL_ROWS] = {0};
    Range keys = panel->seen_by_any;
    start_softmax(&rows, panel, &p->sinks);
    load_queries(p, panel, walk->staging);
    for (int32_t key = next_key_of(p, panel, 0, keys); key < keys.end && !is_interrupted(job);
         key = next_key_of(p, panel, walk->block.keys.end, keys)) {
        _Alignas(CACHE_LINE) float row_max[PANEL_ROWS], factors[PANEL_ROWS];
        open_block(&walk->block, key, keys);
        if (!find_tile(p, panel, &walk->block, walk->tile)) continue;
        load_block(walk);
        memcpy(row_max, rows.row_max, sizeof row_max);
        score_tile(p, panel, &walk->block, walk->tile, row_max);
        weigh_scores(&rows, panel, walk->tile, row_max, factors);
        for (int32_t row = 0; row < panel->rows; row++)
            row_sum[row] = row_sum[row] * factors[row] + rows.row_sum[row], rows.row_sum[row] = 0;
    }
    for (int32_t row = 0; row < panel->rows; row++) {
        FineLse counted = {rows.row_max[row], (float)log(row_sum[row] + rows.row_sum[row])};
        panel_record(walk, panel, row)->lse = refine_lse(*panel_float(panel, &p->lse, row), counted, SAME_SCORES_SLACK);
    }
}

#endif
