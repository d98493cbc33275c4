#include "promises.h"

#include "core/error.h"
#include "core/operand.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

// The second makes NaN in each floating type.
enum { FIRST_FILLING = 0x5A, SECOND_FILLING = 0xFF };
enum { RAN, EMPTY, REFUSED, OUTCOMES };

static const char *const names[FUNCTIONS] = {"exa_forward",          "exa_backward", "exa_forward_tangent",
                                             "exa_backward_tangent", "exa_merge",    "exa_merge_backward",
                                             "exa_append",           "exa_quantize", "exa_build_block_mask"};
static int64_t outcomes[FUNCTIONS][OUTCOMES];

// The last worker takes nearly all items, and its scratch lies last.
static void backwards_on_one_thread(void *pool, int32_t workers, void (*task)(void *, int32_t), void *argument) {
    (void)pool;
    while (workers--) task(argument, workers);
}

static exa_context any_context(void) {
    exa_context context = {.size = sizeof context, .threads = between(1, 3)};
    if (!one_in(8)) context.parallel_for = backwards_on_one_thread, context.threads = ONE_OF(0, 1, 2, 7, 1 << 16);
    return context;
}

Attempt first_attempt(void) {
    Attempt attempt = {any_context(), FIRST_FILLING, false};
    if (errs()) attempt.context.threads = one_in(2) ? -1 : extreme_integer();
    return attempt;
}

const exa_context *context_as_passed(Attempt attempt) {
    if (!attempt.is_repeat) return as_passed(&attempt.context);
    return memcpy(new_memory(sizeof attempt.context), &attempt.context, sizeof attempt.context);
}

void clear_message(void) { exa_fail(EXA_OK, "%s", ""); }

void expect_message_or_success(const char *function, exa_status status) {
    const char *message = exa_last_error();
    if (status == EXA_OK) return;
    EXPECT(status <= EXA_DEVICE_ERROR && *message, "%s gave status %d with the message \"%s\"", function, status,
           message);
    EXPECT(has_erred(), "%s refused a good call: %s", function, message);
}

// Runs the statement after it with a cursor `c` at each element of each output. `n` counts through them all.
#define FOR_OUTPUTS(trial)                                                                                             \
    for (int64_t output = 0, n = 0; output < COUNT((trial)->outputs) && (trial)->outputs[output]; output++)            \
        for (Cursor c = first_element((trial)->outputs[output]); c.left; advance(&c), n++)

static size_t count_outputs(const Trial *trial) {
    size_t total = 0;
    for (int64_t n = 0; n < COUNT(trial->outputs) && trial->outputs[n]; n++) total += count_elements(trial->outputs[n]);
    return total;
}

static uint64_t filled(const Cursor *c, uint8_t filling) {
    return filling * (0x0101010101010101ULL >> (64 - 8 * c->bytes));
}

static uint64_t exchange(const Cursor *c, uint64_t bits) {
    uint64_t old = 0;
    copy_element(&old, c->at, c->bytes);
    copy_element(c->at, &bits, c->bytes);
    return old;
}

// Moves the outputs' elements to the array that it returns. NULL means a refusal.
static uint64_t *make_attempt(const Trial *trial, Attempt attempt) {
    const char *name = names[trial->function];
    FOR_OUTPUTS(trial) exchange(&c, filled(&c, attempt.filling));
    remember_watched_memory();
    clear_message();
    exa_status status = trial->run(trial->arguments, attempt);
    expect_message_or_success(name, status);
    if (status != EXA_OK) {
        EXPECT(!attempt.is_repeat, "%s refused what it had accepted: %s", name, exa_last_error());
        EXPECT(watched_memory_is_unchanged(), "%s wrote to a tensor, though it refused: %s", name, exa_last_error());
        return NULL;
    }
    uint64_t *results = new_memory(count_outputs(trial) * sizeof *results);
    FOR_OUTPUTS(trial) results[n] = exchange(&c, filled(&c, attempt.filling));
    EXPECT(watched_memory_is_unchanged(), "%s wrote to an input, or between the elements of an output", name);
    return results;
}

// A result may equal one filling by chance, but not both.
static void expect_same_again(const Trial *trial, const uint64_t *first) {
    const uint64_t *second = make_attempt(trial, (Attempt){any_context(), SECOND_FILLING, true});
    FOR_OUTPUTS(trial) {
        bool written = !trial->is_written || trial->is_written(trial->arguments, c.index);
        bool untouched = first[n] == filled(&c, FIRST_FILLING) && second[n] == filled(&c, SECOND_FILLING);
        EXPECT(written ? first[n] == second[n] : untouched,
               "%s left %#" PRIx64 " and then %#" PRIx64 " at %s in output %" PRId64 ", which it must %s",
               names[trial->function], first[n], second[n], exa_tuple_text(c.index, EXA_MAX_RANK).text, output,
               written ? "write, with the same bits" : "not touch");
    }
}

bool expect_promises(const Trial *trial) {
    const uint64_t *results = make_attempt(trial, first_attempt());
    outcomes[trial->function][!results ? REFUSED : count_outputs(trial) ? RAN : EMPTY]++;
    if (!results) return false;
    bool repeats = trial->is_written || one_in(2);
    FOR_OUTPUTS(trial) repeats |= results[n] == filled(&c, FIRST_FILLING);
    if (repeats) expect_same_again(trial, results);
    FOR_OUTPUTS(trial) exchange(&c, results[n]);
    return true;
}

void print_outcomes(void) {
    for (int32_t f = 0; f < FUNCTIONS; f++)
        fprintf(stderr, "%-20s %8" PRId64 " ran %8" PRId64 " empty %8" PRId64 " refused\n", names[f], outcomes[f][RAN],
                outcomes[f][EMPTY], outcomes[f][REFUSED]);
}
