// Plans a sweep from the real lengths, in one CTA: ranks the sequences, longest first, and chooses each one's cut. The
// plan depends on nothing but the lengths and the number of CTAs, so neither do a call's bits.
//
// Whoever includes this provides the CTA's primitives. A test does so with one thread.
//   PLANNER_THREADS, planner_thread(), sync_planners()
//   add_before(x, carry)   adds up x over this thread and the earlier ones, after *carry, which becomes the total
//   add_to_total(total, x) adds atomically
//   take_place(key, next)  gives next[key] and raises it, to threads in their order; a negative key takes none
#ifndef EXA_SCHEDULE_PLANNER_H
#define EXA_SCHEDULE_PLANNER_H

#include "schedule/cost.h"

enum { LENGTH_CLASSES = 64, RANK_CLASSES = 2 * LENGTH_CLASSES };

// In shared memory.
typedef struct {
    int32_t places[RANK_CLASSES];
    int32_t costs[2], first_claims, partials;
} Planner;

// A tile with a fragment or less of each head spends its time reading keys.
SHARED int32_t queue_of(const Schedule *schedule, const Sequence *s) {
    return schedule->has_queues && s->queries <= FRAGMENT_LINES;
}

// Four classes to each power of two.
SHARED int32_t class_of(const Schedule *schedule, const Sequence *s, Load load) {
    int32_t size = (int32_t)(bits_of((float)load.longest + 1) >> 21) - (127 << 2);
    return queue_of(schedule, s) * LENGTH_CLASSES + max32(LENGTH_CLASSES - 1 - size, 0);
}

// Costs are summed only where tiles may be split. The host has made sure that they then fit.
SHARED int32_t counted_cost(Load load, int32_t most_partials) {
    return most_partials ? load.tiles * (load.mean + TILE_STEPS) : 0;
}

SHARED Sequence sequence_in_sweep(const Problem *p, const Schedule *schedule, int32_t batch) {
    Sequence s = sequence_at(p, batch);
    const int32_t *bounds = schedule->staged_bounds;
    if (!bounds) return s;
    if ((bounds[batch + 1] > bounds[batch]) != schedule->takes_staged) s.queries = 0;
    if (schedule->takes_staged) s.k_start = bounds[batch];
    return s;
}

// Gives room to the keys of sequences that many rows read, while it lasts.
SHARED void choose_staged(const Problem *p, const StagedKeys *staged) {
    int32_t wanted = 0, given = 0;
    ROLLED_FOR (int64_t base = 0; base < p->batch; base += PLANNER_THREADS) {
        int32_t batch = (int32_t)min64(base + planner_thread(), p->batch), rows = 0;
        if (batch < p->batch) {
            Sequence s = sequence_at(p, batch);
            if (s.queries >= staged->fewest_queries && s.keys <= staged->rows) rows = s.keys;
        }
        if (add_before(rows, &wanted) > staged->rows) rows = 0;
        int32_t end = add_before(rows, &given);
        wanted = given;
        if (batch < p->batch) staged->bounds[batch + 1] = end;
    }
    if (planner_thread() == 0) staged->bounds[0] = 0;
    sync_planners();
}

SHARED void rank_sequences(const Problem *p, const Schedule *schedule, int32_t most_partials, Planner *planner) {
    for (int32_t i = planner_thread(); i < (int32_t)(sizeof *planner / sizeof(int32_t)); i += PLANNER_THREADS)
        ((int32_t *)planner)[i] = 0;
    sync_planners();
    RankedSequence mine = {{0}, 0, 0, {{0}}};
    int32_t key = -1;
    // The first round counts each class, and the second places its members.
    ROLLED_FOR (int32_t round = 0; round < 2; round++) {
        ROLLED_FOR (int64_t base = 0; base < p->batch; base += PLANNER_THREADS) {
            mine.batch = (int32_t)min64(base + planner_thread(), p->batch);
            if (mine.batch == p->batch) {
                key = -1;
            } else if (round == 0 || p->batch > PLANNER_THREADS) { // or the thread still has its own
                mine.sequence = sequence_in_sweep(p, schedule, mine.batch);
                mine.load = load_of(&schedule->order, &mine.sequence, schedule->order.planes);
                key = class_of(schedule, &mine.sequence, mine.load);
                if (round == 0) add_to_total(&planner->places[key], 1);
                if (round == 0)
                    add_to_total(&planner->costs[key / LENGTH_CLASSES], counted_cost(mine.load, most_partials));
            }
            int32_t rank = round ? take_place(key, planner->places) : 0;
            if (round && key >= 0) schedule->ranked[rank] = mine;
        }
        sync_planners();
        for (int32_t base = 0, carry = 0; round == 0 && base < RANK_CLASSES; base += PLANNER_THREADS) {
            int32_t n = base + planner_thread(), members = n < RANK_CLASSES ? planner->places[n] : 0;
            int32_t end = add_before(members, &carry);
            if (n < RANK_CLASSES) planner->places[n] = end - members;
        }
        sync_planners();
    }
}

SHARED float share_of_cost(const Planner *planner, int32_t cost) {
    return QUOTIENT((float)cost, fmaxf((float)planner->costs[0] + (float)planner->costs[1], 1));
}

// Each queue gets CTAs in proportion to its cost.
SHARED int32_t ctas_of_queue(const Schedule *schedule, const Planner *planner, int32_t queue) {
    return max32((int32_t)rintf(share_of_cost(planner, planner->costs[queue]) * (float)schedule->ctas), 1);
}

// Likewise each sequence gets partials. `costs` is where its own lies among those of all.
SHARED Budget budget_of(const Schedule *schedule, const Planner *planner, int32_t queue, Range costs,
                        int32_t most_partials) {
    int32_t ctas = ctas_of_queue(schedule, planner, queue);
    Budget budget = {QUOTIENT((float)(costs.begin - (queue ? planner->costs[0] : 0)), (float)ctas),
                     QUOTIENT((float)planner->costs[queue], (float)ctas), ctas,
                     (int32_t)(share_of_cost(planner, costs.end - costs.begin) * (float)most_partials + 0.01F), 0};
    return budget;
}

SHARED void plan_sweep(const Problem *p, const Schedule *schedule, int32_t most_partials, Planner *planner) {
    rank_sequences(p, schedule, most_partials, planner);
    int32_t costs = 0, partials = 0, claims = 0;
    ROLLED_FOR (int64_t base = 0; base < p->batch; base += PLANNER_THREADS) {
        RankedSequence *mine = base + planner_thread() < p->batch ? &schedule->ranked[base + planner_thread()] : NULL;
        Load load = {0, 0, 0};
        if (mine) load = mine->load;
        int32_t queue = mine ? queue_of(schedule, &mine->sequence) : 1, cost = counted_cost(load, most_partials);
        Cut whole = {load.tiles, 1, 0}, cut = whole;
        if (most_partials) {
            int32_t cost_end = add_before(cost, &costs);
            Range own = {cost_end - cost, cost_end};
            Budget budget = budget_of(schedule, planner, queue, own, most_partials);
            if (mine && load.tiles)
                budget.fixed_splits = fixed_splits_of(p, &mine->sequence), cut = choose_cut(load, budget).cut;
            int32_t end = add_before(partials_of(cut, load), &partials);
            cut.first_partial = end - partials_of(cut, load);
            if (end > most_partials) cut = whole;
        }
        int32_t own = cut.whole + partials_of(cut, load), end = add_before(own, &claims);
        if (!mine) continue;
        mine->first_claim = end - own, mine->cut = cut;
        if (queue == 0) add_to_total(&planner->first_claims, own);
        if (cut.splits > 1) add_to_total(&planner->partials, partials_of(cut, load));
    }
    sync_planners();
    Ranking ranking = {{planner->first_claims, claims}, ctas_of_queue(schedule, planner, 0), planner->partials};
    if (planner->costs[1] == 0) ranking.first_ctas = schedule->ctas;
    if (planner_thread() == 0) *schedule->ranking = ranking;
    sync_planners();
}

#endif
