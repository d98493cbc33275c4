// The traffic model against counting: pairs one by one, a GPU's order of tiles replayed through a cache, and a card.
#include "harness.h"

#include <stdlib.h>

#include "core/check.h"
#include "cuda/plan.h"

enum { WORKERS = 132, L2_BYTES = 50 << 20 };

typedef struct {
    int64_t batch, queries, keys, heads, kv_heads, size;
    int64_t left, right;
} Sizes;

static exa_problem problem;
static exa_gradients gradients;

static exa_tensor shaped(int64_t batch, int64_t rows, int64_t heads, int64_t size) {
    return (exa_tensor){.type = EXA_BFLOAT16, .rank = 4, .shape = {batch, rows, heads, size}};
}

static exa_explanation explain(Sizes s, bool backward, const char *device) {
    describe("%s %s: %ld x %ld x %ld, %ld heads over %ld of %ld, window %ld %ld", device,
             backward ? "backward" : "forward", s.batch, s.queries, s.keys, s.heads, s.kv_heads, s.size, s.left,
             s.right);
    exa_tensor q = shaped(s.batch, s.queries, s.heads, s.size), k = shaped(s.batch, s.keys, s.kv_heads, s.size);
    exa_tensor lse = {.type = EXA_FLOAT32, .rank = 3, .shape = {s.batch, s.heads, s.queries}};
    problem = (exa_problem){sizeof problem, q, k, k, q, lse, .has_window = 1, .window = {s.left, s.right}};
    gradients = (exa_gradients){sizeof gradients, .d_out = q, .dq = q, .dk = k, .dv = k};
    exa_explanation e = {.size = sizeof e};
    exa_context context = {.size = sizeof context, .device_name = device};
    EXPECT_OK(exa_explain(&problem, backward ? &gradients : NULL, &context, &e));
    return e;
}

static void test_counts_of_small_problems(void) {
    for (int n = 0; n < count_cases(600); n++) {
        Sizes s = {between(1, 3), between(1, 400),        between(0, 400),       ONE_OF(2, 4),
                   between(1, 2), ONE_OF(8, 64, 72, 256), ONE_OF(-1, 0, 9, 200), ONE_OF(-1, 0, 30)};
        double pairs = 0, keys_in_use = 0;
        for (int64_t key = 0; key < s.keys; key++) {
            double before = pairs;
            for (int64_t at = s.keys - s.queries; at < s.keys; at++)
                pairs += (s.left < 0 || key >= at - s.left) && (s.right < 0 || key <= at + s.right);
            keys_in_use += pairs > before;
        }
        bool backward = n % 2;
        exa_explanation e = explain(s, backward, n % 4 < 2 ? "cpu" : "h100");
        double planes = (double)(s.batch * s.heads), row = 2.0 * (double)s.size, rows = planes * (double)s.queries;
        double key_rows = (double)(s.batch * s.kv_heads) * 2 * (keys_in_use + (backward ? (double)s.keys : 0));
        EXPECT(e.operations == planes * pairs * row * (backward ? 5 : 2));
        EXPECT(e.least_bytes == rows * (row * (backward ? 4 : 2) + 4) + key_rows * row);
        EXPECT(e.standard_bytes == e.least_bytes + rows * (double)s.keys * 2 * (backward ? 7 : 4));
        EXPECT(e.least_bytes <= e.memory_bytes && e.memory_bytes <= e.l2_bytes && e.splits >= 1 && !e.assumes_values);
    }
}

// A cache of equal blocks, which evicts the one that was used longest ago.
typedef struct {
    int64_t *last_use; // for each block; 0 if it is not held
    int32_t *uses;     // the block of each use
    int64_t clock, oldest, room;
} Cache;

static bool misses(Cache *cache, int32_t block) {
    bool missed = !cache->last_use[block];
    cache->last_use[block] = ++cache->clock, cache->uses[cache->clock] = block;
    for (cache->room -= missed; cache->room < 0; cache->oldest++) {
        int64_t *use = &cache->last_use[cache->uses[cache->oldest]];
        if (*use && *use == cache->oldest) *use = 0, cache->room++;
    }
    return missed;
}

typedef struct {
    int32_t first_block; // of its unit
    Range steps;         // those left; the kernels count down, but for one block
} Worker;

static Worker claim_tile(const Plan *plan, int32_t claim, int32_t step, int32_t unit_steps) {
    const Schedule *schedule = &plan->sweeps[0].schedule;
    const TileOrder *order = &schedule->order;
    Sequence s = sequence_at(&plan->params.problem, 0);
    TilePlace place =
        place_of_claim(order, claim, plan->params.problem.batch * order->planes, schedule->tiles, schedule->section);
    Range held = {place.tile * order->tile_rows, min32((place.tile + 1) * order->tile_rows, tiled_rows(order, &s))};
    return (Worker){place.plane / order->section_unit * unit_steps,
                    blocks_of(order->tiles_keys ? rows_of_any(&s, held) : keys_of_any(&s, held), step)};
}

static Plan plan_last_problem(bool backward) {
    Operand operands[PROBLEM_OPERANDS];
    Problem checked;
    Plan plan;
    EXPECT_OK(exa_check_problem(&(Call){.operands = operands}, &problem, backward ? &gradients : NULL, &checked));
    EXPECT_OK(exa_plan_on_gpu(
        &checked, &(Gpu){.sms = WORKERS, .l2_bytes = L2_BYTES, .shared_bytes = HOPPER_SHARED_BYTES}, NULL, &plan));
    EXPECT(!plan.sweeps[1].variant);
    return plan;
}

// Every worker takes one step at each tick, and claims a tile when it has none left.
static void expect_replay_to_agree(Sizes s, bool backward) {
    exa_explanation e = explain(s, backward, "h100");
    Plan plan = plan_last_problem(backward);
    int32_t step = (int32_t)(backward ? e.tile_queries : e.tile_keys), unit_steps = (int32_t)ceil_div(s.keys, step);
    int32_t blocks = (int32_t)(s.batch * s.kv_heads * unit_steps);
    int32_t claims = (int32_t)s.batch * plan.sweeps[0].schedule.order.planes * plan.sweeps[0].schedule.tiles;
    double loads = 4.0 * (double)s.size * step * (backward ? plan.params.group : 1), sums = backward ? loads : 0;
    Cache cache = {calloc(blocks, sizeof(int64_t)), calloc((size_t)claims * unit_steps + 1, sizeof(int32_t)),
                   .room = (int64_t)(L2_BYTES / 2.0 / (loads + sums))};
    EXPECT(cache.last_use && cache.uses);
    Worker workers[WORKERS] = {0};
    double fetches = 0;
    for (int32_t claim = 0, busy = 1; busy;) {
        busy = 0;
        for (Worker *w = workers; w < workers + WORKERS; w++) {
            if (w->steps.end <= w->steps.begin && claim < claims) *w = claim_tile(&plan, claim++, step, unit_steps);
            if (w->steps.end > w->steps.begin) busy++, fetches += misses(&cache, w->first_block + --w->steps.end);
        }
    }
    // Beyond the least, the backward pass reads d_out once more.
    double once = e.least_bytes - blocks * loads + (backward ? blocks * loads / 2 : 0);
    double l2 = once + (double)cache.clock * (loads + sums), memory = once + fetches * loads;
    EXPECT_THAT(fabs(e.l2_bytes / l2 - 1) < 0.01, "the model has %g bytes of L2, the replay %g", e.l2_bytes, l2);
    // The replay's tiles never wait for one another, so only `make bench` can judge the backward pass's memory.
    double ratio = e.memory_bytes / memory;
    EXPECT_THAT(backward || fmax(ratio, 1 / ratio) < 1.1, "the model has %g bytes of memory, the replay %g",
                e.memory_bytes, memory);
    free(cache.last_use), free(cache.uses);
}

static void test_replays(void) {
    static const Sizes all[] = {
        {16, 1024, 1024, 32, 32, 64, -1, -1},   {4, 4096, 4096, 16, 16, 128, -1, 0},
        {1, 16384, 16384, 16, 16, 128, -1, -1}, {1, 16384, 16384, 16, 16, 128, 1024, 0},
        {2, 8192, 8192, 32, 8, 128, -1, 0},     {1, 65536, 65536, 4, 1, 128, -1, 0},
        {1, 131072, 131072, 2, 2, 128, -1, -1}, {1, 131072, 131072, 4, 4, 128, -1, 0},
        {1, 131072, 131072, 4, 2, 64, 4096, 0},
    };
    for (size_t n = 0; n < 2 * COUNT(all); n++) expect_replay_to_agree(all[n / 2], n % 2);
}

static void test_named_devices(void) {
    Sizes prefill = {1, 8192, 8192, 32, 8, 128, -1, 0}, decoding = {1, 1, 65536, 32, 8, 128, -1, -1};
    const char *names[] = {"h100", "h200", "cpu"};
    for (size_t n = 0; n < COUNT(names); n++) {
        exa_explanation e = explain(decoding, false, names[n]);
        EXPECT(e.limit == EXA_LIMIT_MEMORY && e.splits > 1 && e.memory_bytes == e.least_bytes);
        e = explain(prefill, false, names[n]);
        EXPECT(e.splits == 1 && (n == 2 || e.limit == EXA_LIMIT_ARITHMETIC));
        size_t bytes = 0;
        exa_context context = {.size = sizeof context, .device_name = names[n]};
        EXPECT_OK(exa_workspace_size(&problem, NULL, &context, &bytes));
        EXPECT(bytes == e.workspace_size);
        EXPECT_FAILURE(exa_forward(&problem, &context), EXA_INVALID_VALUE, "device_name is set");
        context.device_name = "h10";
        EXPECT_FAILURE(exa_explain(&problem, NULL, &context, &e), EXA_INVALID_VALUE, "device_name is \"h10\"");
    }
}

int main(void) {
    test_counts_of_small_problems();
    test_named_devices();
    test_replays();
    return 0;
}
