// What a sequence's tiles cost, and which of them to split. The unit is a step. The host plans a call without lengths
// with these, and the planner kernel each sequence of the others.
#ifndef EXA_SCHEDULE_COST_H
#define EXA_SCHEDULE_COST_H

#include "kernels/params.h"

enum {
    TILE_STEPS = 2,    // loading a tile, and storing its results
    COMBINE_STEPS = 4, // starting the combine kernel
    PARTIALS_PER_CTA = 4,
};
#define PARTIAL_STEPS 0.025F // of the whole GPU, to write one and read it back
#define LEAST_GAIN 0.97F     // the estimates are rough

// One thread plans a sequence while the whole call waits, so these estimates avoid exact division.
SHARED float quotient_up(float a, float b) { return ceilf(QUOTIENT(a, b) - 0x1p-10F); }

SHARED int32_t steps_of_tile(const TileOrder *order, const Sequence *s, int32_t tile) {
    Range lines = {tile * order->tile_rows, (tile + 1) * order->tile_rows};
    Range held = rows_of_lines(order->pack, FRAGMENT_LINES, lines, tiled_rows(order, s));
    Range blocks = blocks_of(order->tiles_keys ? rows_of_any(s, held) : keys_of_any(s, held), order->step_rows);
    return (blocks.end - blocks.begin) * order->step_heads;
}

// Three tiles stand for a plane's. Key ranges and masks do not count.
SHARED Load load_of(const TileOrder *order, const Sequence *s, int32_t planes) {
    int32_t tiles = tiles_in_plane(order, s);
    Load load = {tiles * planes, 0, 0};
    int64_t sum = 0;
    ROLLED_FOR (int32_t i = 0, steps = 0; tiles && i < 3; i++) {
        if (i == 0 || (tiles > 1 && tiles + i > 3))
            steps = steps_of_tile(order, s, (tiles - 1) * i / 2); // or it is the same tile
        load.longest = max32(load.longest, steps), sum += (int64_t)steps << (i == 1 && tiles > 2);
    }
    load.mean = (int32_t)(tiles > 2 ? (sum + 2) / 4 : (sum + 1) / 3);
    return load;
}

SHARED float cost_of(Load load) { return (float)load.tiles * (float)(load.mean + TILE_STEPS); }

// When some tiles can start, and when the call ends if all its work is spread evenly.
typedef struct {
    float start, deadline;
    int32_t ctas, most_partials;
    int32_t fixed_splits; // if a tile can be split in only one way
} Budget;

SHARED int32_t fixed_splits_of(const Problem *p, const Sequence *s) {
    Range segments = segments_of(p->type, s);
    return sums_in_segments(p) ? max32(segments.end - segments.begin, 1) : 0;
}

// Tiles of like cost run in waves, and only the last wave is split. Others balance themselves, longest first.
SHARED bool runs_in_waves(Load load) { return 5.0F * (float)load.mean >= 4.0F * (float)load.longest; }

// When the call ends if `count` of the tiles, which may start at budget.start, are each split so many ways.
SHARED float end_of_call(Load load, Budget budget, int32_t count, int32_t splits) {
    float work_tiles = (float)count * (float)splits, ctas = (float)budget.ctas;
    float split_steps = quotient_up((float)load.longest, (float)splits) + TILE_STEPS;
    float spread = QUOTIENT((float)count * (float)load.mean + work_tiles * TILE_STEPS, ctas);
    float own =
        runs_in_waves(load) ? quotient_up(work_tiles, ctas) * split_steps : fmaxf(split_steps, spread + TILE_STEPS);
    float others = budget.deadline + QUOTIENT((work_tiles - (float)count) * TILE_STEPS, ctas);
    return fmaxf(budget.start + own, others) + (splits > 1 ? COMBINE_STEPS + work_tiles * PARTIAL_STEPS : 0);
}

typedef struct {
    Cut cut;
    float end;
} Choice;

SHARED Choice choose_cut(Load load, Budget budget) {
    int32_t waves = runs_in_waves(load) ? load.tiles / budget.ctas : 0, count = load.tiles - waves * budget.ctas;
    budget.start += (float)waves * (float)(load.mean + TILE_STEPS);
    Choice best = {{load.tiles, 1, 0}, budget.start};
    if (count == 0) return best;
    best.end = end_of_call(load, budget, count, 1);
    // Past this, another split costs more in partials than it saves.
    float paying = sqrtf(QUOTIENT((float)load.longest, (float)count * PARTIAL_STEPS)) + 1;
    int32_t fitting = budget.most_partials / count, most = min32(min32((int32_t)paying, load.longest / 2), fitting);
    float slack = fmaxf(budget.deadline - budget.start - TILE_STEPS, 1),
          for_wave = QUOTIENT((float)budget.ctas + 0.125F, (float)count);
    // The fewest splits that meet the deadline, and then the most that fit one wave, two, and so on.
    ROLLED_FOR (int32_t tried = 0; tried <= PARTIALS_PER_CTA && most > 1; tried++) {
        int32_t splits =
            (int32_t)fminf(tried ? (float)tried * for_wave : quotient_up((float)load.longest, slack), (float)most);
        if (budget.fixed_splits) splits = budget.fixed_splits <= fitting ? budget.fixed_splits : 1;
        float end = splits > 1 ? end_of_call(load, budget, count, splits) * (1 / LEAST_GAIN) : best.end;
        if (end < best.end) best.end = end, best.cut.whole = load.tiles - count, best.cut.splits = splits;
        if (budget.fixed_splits || (tried && splits == most)) break;
    }
    return best;
}

SHARED int32_t partials_of(Cut cut, Load load) { return (load.tiles - cut.whole) * cut.splits; }

#endif
