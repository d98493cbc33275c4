// Appending to a cache.
#include "promises.h"
#include "targets.h"

#include <string.h>

typedef struct {
    exa_cache_update own;
    const exa_cache_update *passed;
} Arguments;

static exa_status run_append(const void *arguments, Attempt attempt) {
    return exa_append(((const Arguments *)arguments)->passed, context_as_passed(attempt));
}

static bool *is_taken; // for each slot; made on first use, as only a call that ran is known to have few of them

static bool has_a_token(const void *arguments, const int64_t index[EXA_MAX_RANK]) {
    const exa_cache_update *u = &((const Arguments *)arguments)->own;
    int32_t rows = u->layout == EXA_BHSD ? 2 : 1;
    if (!is_taken) {
        size_t slots = (size_t)(u->k_cache.shape[0] * u->k_cache.shape[rows]);
        is_taken = memset(new_memory(slots), 0, slots);
        for (int64_t token = 0; token < count_elements(&u->slots); token++)
            if (get_integer(&u->slots, token) >= 0) is_taken[get_integer(&u->slots, token)] = true;
    }
    return is_taken[index[0] * u->k_cache.shape[rows] + index[rows]];
}

static exa_tensor new_scales(const exa_tensor *cache, bool computed, Batch pool, int64_t page_size, int64_t heads) {
    bool is_given = is_eight_bit(cache->type) ? computed || cache->type == EXA_INT8 || !one_in(4) : errs();
    if (!is_given) return (exa_tensor){0};
    if (computed && !errs()) return new_output(EXA_FLOAT32, rows_shape(pool, page_size, heads, 1));
    return new_input(EXA_FLOAT32, scales_shape(pool, page_size, heads));
}

static void add_rotation(exa_cache_update *u, Shape tokens, int64_t head_size) {
    int64_t angles = max64(or_vast(between(1, 9)), 1), pairs = within(1, head_size / 2) + errs();
    u->cos = new_input(any_float(), SHAPE(angles, pairs)), u->sin = new_input(any_float(), SHAPE(angles, pairs));
    u->positions = new_integers(broadcasting(tokens), 0, angles - 1);
    u->interleaved = one_in(2);
}

// No two tokens may have one slot.
static void skip_repeats(const exa_tensor *slots) {
    int64_t count = count_elements(slots);
    if (count > 64) note_mistake();
    for (int64_t n = 1; n < min64(count, 64); n++)
        for (int64_t earlier = 0; earlier < n; earlier++)
            if (get_integer(slots, n) == get_integer(slots, earlier)) set_integer(slots, n, -1);
}

static int64_t any_size(void) { return or_vast(one_in(6) ? between(250, 600) : between(1, 40)); }
static int32_t any_cache_type(void) { return one_in(2) ? any_8_bits() : any_float(); }

void fuzz_append(void) {
    Batch batch = any_batch(or_vast(between(1, 2))), pool = {batch.layout, false, or_vast(between(1, 3))};
    int64_t tokens = or_vast(between(0, 5)), heads = or_vast(between(1, 3)), page_size = or_vast(between(1, 5));
    int64_t head_size = any_size(), value_size = any_size();
    bool has_values = !one_in(4);
    Arguments a = {.own = {.size = sizeof a.own, .layout = batch.layout}};
    exa_cache_update *u = &a.own;
    u->k = new_input(any_float(), rows_shape(batch, tokens, heads, head_size));
    u->k_cache = new_output(any_cache_type(), rows_shape(pool, page_size, heads, head_size));
    if (has_values) u->v = new_input(any_float(), rows_shape(batch, tokens, heads, value_size));
    if (has_values) u->v_cache = new_output(any_cache_type(), rows_shape(pool, page_size, heads, value_size));
    u->compute_scales = is_eight_bit(u->k_cache.type) || is_eight_bit(u->v_cache.type) ? one_in(2) : errs();
    u->k_scale = new_scales(&u->k_cache, u->compute_scales, pool, page_size, heads);
    u->v_scale = new_scales(&u->v_cache, u->compute_scales, pool, page_size, heads);
    u->slots = new_integers(batched(batch, SHAPE(tokens)), -1, pool.batch * page_size - 1);
    if (!errs()) skip_repeats(&u->slots);
    if (head_size > 1 && one_in(2)) add_rotation(u, batched(batch, SHAPE(tokens)), head_size);
    else u->interleaved = errs();

    a.passed = as_passed(u), is_taken = NULL;
    Trial trial = {APPEND, &a, run_append, has_a_token, {&u->k_cache, &u->v_cache}};
    if (u->compute_scales) trial.outputs[2] = &u->k_scale, trial.outputs[3] = &u->v_scale;
    expect_promises(&trial);
}
