// The GPU's schedule, timed in steps over drawn problems: no CTA works much longer than an even share.
#include "replay.h"
#include "tensors.h"

enum { SMS = 132, MOST_SEQUENCES = 160, TICKS = 5 }; // in a step; a link of dQ's chain takes one less

static int32_t offsets[MOST_SEQUENCES + 1], lengths[MOST_SEQUENCES];

static int32_t spread(double least, double most) { return (int32_t)(least * pow(most / least, uniform(0, 1))); }

static Problem draw_heads(bool backward) {
    View tensor = {NULL, EXA_BFLOAT16, {[COLUMN] = 1}};
    Problem p = {.type = EXA_BFLOAT16, .scale = 1, .left = OPEN_WINDOW, .backward = backward};
    p.q = p.k = p.v = p.out = p.d_out = p.dq = p.dk = p.dv = tensor;
    p.kv_heads = (int32_t)ONE_OF(1, 2, 4, 8, 12), p.heads = p.kv_heads * (int32_t)ONE_OF(1, 1, 4, 7, 8);
    p.head_size = p.value_size = (int32_t)ONE_OF(64, 128, 128, 256);
    return p;
}

static Problem draw_batch(bool backward) {
    Problem p = draw_heads(backward);
    p.right = one_in(2) ? 0 : OPEN_WINDOW, p.queries = spread(65, 12000);
    p.keys = p.max_keys = p.right == 0 || one_in(2) ? p.queries : spread(65, 50000);
    p.batch = max32(spread(1024, 16384) / max32(p.queries, p.keys), 1);
    return p;
}

// Documents for training, or an engine's chunks among decoding sequences.
static Problem draw_packed(bool backward, bool serves) {
    Problem p = draw_heads(backward);
    int32_t chunks = (int32_t)between(0, 3), median = spread(200, 8000);
    p.packed = true, p.batch = spread(2, serves ? MOST_SEQUENCES : 24);
    for (int32_t n = 0; n < p.batch; n++) {
        int32_t queries = !serves || n < chunks ? spread(8, 3000) : 1;
        offsets[n + 1] = p.queries += queries;
        lengths[n] = queries + (n == 0 && one_in(4) ? 100000 : (int32_t)(median * pow(4, uniform(-1, 1))));
    }
    p.cu_seqlens = (View){(char *)offsets, EXA_INT32, {[BATCH] = 1}};
    p.keys = p.max_keys = serves ? 1 << 17 : p.queries;
    if (!serves) p.cu_seqlens_k = p.cu_seqlens;
    else p.page_table = p.kv_lengths = (View){(char *)lengths, EXA_INT32, {[BATCH] = 1}}, p.page_size = 16;
    return p;
}

typedef struct {
    const Walk *walk;
    int32_t queue, done, ready; // steps, and the tick at which it can go on
} Cta;

static const Walk *claim(const Replay *replay, int32_t cta, int32_t *queue, int32_t *taken) {
    const Ranking *ranking = replay->params.schedule.ranking;
    if (replay->tiling.streams_k) {
        while (*queue < replay->count && replay->walks[*queue].cta != cta) ++*queue;
        return *queue < replay->count ? &replay->walks[(*queue)++] : NULL;
    }
    int32_t ends[3] = {0, ranking ? ranking->ends[0] : replay->count, replay->count};
    if (ends[*queue] + taken[*queue] == ends[*queue + 1]) *queue ^= 1;
    return ends[*queue] + taken[*queue] < ends[*queue + 1] ? &replay->walks[ends[*queue] + taken[*queue]++] : NULL;
}

// Returns the steps until the last CTA ends. They are visited from the last one down, so a wait takes a tick at least.
static double run_ctas(const Replay *replay, int32_t count) {
    const Schedule *schedule = &replay->params.schedule;
    Cta ctas[3 * SMS] = {0};
    int32_t taken[2] = {0, 0}, end = 0;
    for (int32_t n = 0; n < count && schedule->has_queues; n++) ctas[n].queue = n >= schedule->ranking->first_ctas;
    for (int32_t tick = 0; tick <= end; tick++)
        for (Cta *cta = ctas + count - 1; cta >= ctas; cta--) {
            if (cta->ready > tick) continue;
            if (cta->walk && cta->done < cta->walk->count) {
                bool goes = add_in_turn(replay, cta->walk, &cta->walk->steps[cta->done]);
                cta->done += goes, cta->ready = tick + (goes ? TICKS : TICKS - 1);
            } else {
                cta->walk = claim(replay, (int32_t)(cta - ctas), &cta->queue, taken), cta->done = 0;
                cta->ready = cta->walk ? tick + TILE_STEPS * TICKS : INT32_MAX;
            }
            if (cta->walk) end = max32(end, cta->ready);
        }
    return (double)end / TICKS;
}

// An even share of the work over the time taken, beyond the few steps that any call needs to start and to combine.
static double measure_balance(const Problem *p) {
    enum { FIXED_STEPS = 10 };
    Plan plan;
    double share = FIXED_STEPS, steps = 0;
    plan_call(p, HOPPER_FAMILY, SMS, &plan);
    for (const Sweep *sweep = plan.sweeps; sweep < plan.sweeps + 2; sweep++) {
        if (!sweep->variant) continue;
        Replay replay = replay_sweep(&plan, sweep);
        for (const Walk *walk = replay.walks; walk < replay.walks + replay.count; walk++)
            share += (walk->count + (walk->tile.partial < 0 ? TILE_STEPS : 0.0)) / (SMS * sweep->variant->residents);
        steps += run_ctas(&replay, (int32_t)sweep->grid);
        free_replay(&replay);
    }
    free_all_memory();
    return fmin(share / steps, 1);
}

int main(void) {
    for (int kind = 0; kind < 5; kind++) {
        double logs = 0;
        int trials = 100;
        for (int trial = 0; trial < trials; trial++) {
            describe("kind %d, call %d", kind, trial);
            Problem p = kind < 2 ? draw_batch(kind) : draw_packed(kind == 3, kind == 4);
            double balance = measure_balance(&p);
            EXPECT_THAT(balance > 2.0 / 3, "the balance is %.2f", balance);
            logs += log(balance);
        }
        EXPECT_THAT(exp(logs / trials) > 0.9, "the mean balance is %.2f", exp(logs / trials));
    }
    return 0;
}
