// Calls give the same bits when the system refuses memory or threads. The linker sends the library's requests here.
#include "bits.h"
#include "process.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>

enum { THREADS = 4 };

static bool out_of_memory;
static int64_t threads_left;

// NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses, misc-use-internal-linkage): the linker's names
#define REFUSE_IF(condition, refusal, type, name, parameters, ...)                                                     \
    type __real_##name parameters;                                                                                     \
    type __wrap_##name parameters { return (condition) ? (refusal) : __real_##name(__VA_ARGS__); }

// clang-format off
REFUSE_IF(out_of_memory, NULL, void *, malloc, (size_t bytes), bytes)
REFUSE_IF(out_of_memory, NULL, void *, calloc, (size_t count, size_t bytes), count, bytes)
REFUSE_IF(out_of_memory, NULL, void *, aligned_alloc, (size_t alignment, size_t bytes), alignment, bytes)
REFUSE_IF(out_of_memory, NULL, FILE *, fopen, (const char *path, const char *mode), path, mode)
REFUSE_IF(out_of_memory, ENOMEM, int, pthread_atfork, (void (*a)(void), void (*b)(void), void (*c)(void)), a, b, c)
REFUSE_IF(threads_left-- <= 0, EAGAIN, int, pthread_create,
          (pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *), void *argument), thread, how, run, argument)
// clang-format on
// NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses, misc-use-internal-linkage)

static Scene scene;
static uint64_t expected;

static void expect_same_bits(int64_t threads) {
    EXPECT(run_and_hash(&scene, (exa_context){.threads = threads}) == expected);
}

// A child could inherit a locked pool, so a pool that cannot ask to hear of forks must stay unused.
static void test_no_memory_from_the_first_call(void *unused) {
    (void)unused;
    describe("no memory");
    int64_t before = count_threads(); // an emulator has some of its own
    out_of_memory = true, threads_left = THREADS;
    expect_same_bits(0);
    expect_same_bits(THREADS);
    out_of_memory = false;
    EXPECT(count_threads() == before);
}

static void test_threads_come_one_by_one(void) {
    int64_t before = count_threads();
    for (int64_t threads = 1; threads <= THREADS; threads++) {
        describe("%d of %d threads", (int)threads, THREADS);
        threads_left = threads > 1;
        expect_same_bits(THREADS);
        EXPECT(count_threads() == before + threads - 1);
    }
}

int main(void) {
    make_scene(&scene, (Recipe){EXA_BFLOAT16, 2, 2, 1, 300, 310, 16, 16, CAUSAL | KV_LENGTHS | MASK | BIAS | SINKS});
    expected = run_and_hash(&scene, (exa_context){.threads = 1});
    expect_in_child(test_no_memory_from_the_first_call, NULL);
    test_threads_come_one_by_one();
    return 0;
}
