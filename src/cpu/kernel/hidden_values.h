// A weight of 0 does not hide a NaN or an infinity. So where a tile hides keys, its products read such values as zeros,
// and they are then added to the rows that see them. The other rows keep their bits.
#ifndef EXA_CPU_KERNEL_HIDDEN_VALUES_H
#define EXA_CPU_KERNEL_HIDDEN_VALUES_H

#include "core/rescue.h"
#include "cpu/kernel/walk.h"

static bool may_hide(const Problem *p, const Panel *panel, const Tile *tile) {
    return is_edge(panel, tile) || tile->mixed || present(&p->bias) || p->score;
}

// Pairs reach past a tile's keys with weights of 0, so they hide some in any tile.
static void screen_values(Walk *walk, const Panel *panel) {
    const Problem *p = walk->problem;
    KeyBlock *block = &walk->block;
    if (block->screened || !(PAIRED || may_hide(p, panel, walk->tile))) return;
    KeyRows values = values_for(p, block, block->keys), copy = rows_for(block->keys, block->v, p->value_size);
    block->screened = true, block->spoiled = !all_finite(values.data, values.count, values.columns, values.pitch);
    if (!block->spoiled) return;
    for (int64_t key = 0; key < values.count; key++)
        keep_finite(values.data + key * values.pitch, 1, values.columns, 0, copy.data + key * copy.pitch);
    choose_summands(block, block->keys, copy);
    block->arranged = true;
}

// A tile that hides nothing multiplies the values as they are. Its bits must not depend on whether another panel of
// its task has screened them, so they are loaded again.
static void forget_screening(KeyBlock *block) {
    if (!PAIRED && block->spoiled) block->loaded = block->arranged = block->screened = block->spoiled = false;
}

// `out` is laid out like the panel's queries.
static void add_spoiled_values(const Walk *walk, const Panel *panel, float *out) {
    const Problem *p = walk->problem;
    Rescue r = {p, &walk->task.sequence, panel->batch, p->head_size, p->value_size, false, false, false};
    int64_t across = panel->narrow ? 1 : PANEL_ROWS, down = panel->narrow ? narrow_pitch(p->value_size) : 1;
    settle(walk->backlog);
    for (int32_t key = walk->tile->keys.begin; key < walk->tile->keys.end; key++)
        for (int32_t row = 0, loaded_head = -1, finite = 0; row < panel->rows; row++) {
            int32_t head = head_of(panel, row), kv_head = key_head_of(p, head);
            if (kv_head != loaded_head) {
                load_keys(p, &walk->task, value_source(p), loaded_head = kv_head, (Range){key, key + 1}, walk->staging);
                finite = all_finite_floats(walk->staging, narrow_pitch(p->value_size));
            }
            if (finite) continue;
            Pair pair = pair_at(&r, head, panel->first_row + panel->token_of[row], key_at(panel->list, key));
            if (!is_wanted_and_seen(&r, pair, is_seen(pair))) continue;
            for (int64_t column = 0; column < p->value_size; column++)
                if (!isfinite(walk->staging[column])) out[row * down + column * across] += walk->staging[column];
        }
}

#endif
