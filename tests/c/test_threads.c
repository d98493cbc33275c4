// The same bits however the work is shared out, from several callers at once, and after a fork.
#include "bits.h"
#include "process.h"

#include "cpu/threads.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

enum { MAX_WORKERS = 7, CALLERS = 8 };

typedef struct {
    void (*task)(void *argument, int32_t worker);
    void *argument;
    int32_t worker;
} Job;

static void *run_job(void *job) {
    const Job *j = job;
    j->task(j->argument, j->worker);
    return NULL;
}

// Two pools that a caller might lend. Each counts its uses in `pool`.
static void on_new_threads(void *pool, int32_t workers, void (*task)(void *, int32_t), void *argument) {
    pthread_t threads[MAX_WORKERS];
    Job jobs[MAX_WORKERS];
    EXPECT(workers <= MAX_WORKERS);
    ++*(int *)pool;
    for (int32_t w = 0; w < workers; w++) {
        jobs[w] = (Job){task, argument, w};
        EXPECT(pthread_create(&threads[w], NULL, run_job, &jobs[w]) == 0);
    }
    for (int32_t w = 0; w < workers; w++) pthread_join(threads[w], NULL);
}

static void backwards_on_one_thread(void *pool, int32_t workers, void (*task)(void *, int32_t), void *argument) {
    ++*(int *)pool;
    while (workers--) task(argument, workers);
}

static const Recipe recipes[] = {
    {EXA_FLOAT32, 1, 1, 1, 900, 900, 32, 32, CAUSAL},
    {EXA_FLOAT32, 1, 6, 1, 300, 500, 24, 40, WINDOW | SINKS | BIAS},
    {EXA_FLOAT32, 1, 4, 2, 1, 6000, 64, 64, 0},
    {EXA_FLOAT32, 3, 8, 2, 6, 4000, 32, 32, CAUSAL | KV_LENGTHS | SINKS},
    {EXA_FLOAT32, 1, 1, 1, 3000, 20, 16, 16, D_LSE},
    {EXA_BFLOAT16, 5, 4, 2, 700, 800, 16, 16, PACKED | DROPOUT | SOFTCAP | BIAS | FLOAT32_RESULTS},
    {EXA_FLOAT16, 3, 2, 2, 400, 400, 16, 16, BLOCK_MASK | ALIBI | KV_LENGTHS | FLOAT32_RESULTS},
    {EXA_BFLOAT16, 1, 20, 1, 60, 500, 32, 32, KEY_INDICES | SINKS | FLOAT32_RESULTS},
    {EXA_FLOAT32, 2, 4, 2, 1, 6000, 64, 64, KEY_INDICES},
    {EXA_FLOAT32, 2, 3, 1, 500, 400, 16, 16, SCORE | ROW_MAX | CAUSAL},
    {EXA_BFLOAT16, 3, 2, 2, 700, 700, 16, 16, SCORE | PACKED | BIAS},
    {EXA_FLOAT32, 1, 4, 1, 900, 200, 16, 16, SCORE | DROPOUT},
    {EXA_FLOAT32, 1, 4, 2, 40, 300, 16, 16, SCORE | KEY_INDICES},
};

static void test_own_threads_start_only_when_needed(void) {
    describe("starting threads");
    int64_t before = count_threads();
    int uses = 0;
    Scene s;
    make_scene(&s, recipes[0]);
    run_both_passes(&s, (exa_context){.threads = 1});
    run_both_passes(&s, (exa_context){.threads = 4, .parallel_for = backwards_on_one_thread, .pool = &uses});
    EXPECT(count_threads() == before && uses > 0);
    run_both_passes(&s, (exa_context){.threads = 2});
    EXPECT(count_threads() > before);
}

static void test_same_bits(void) {
    for (size_t n = 0; n < COUNT(recipes); n++) {
        Scene s;
        make_scene(&s, recipes[n]);
        uint64_t expected = run_and_hash(&s, (exa_context){.threads = 1});
        int uses = 0;
        const exa_context contexts[] = {
            {.threads = 0},
            {.threads = 1},
            {.threads = 2},
            {.threads = 3},
            {.threads = 7},
            {.threads = MAX_WORKERS, .parallel_for = on_new_threads, .pool = &uses},
            {.threads = 5, .parallel_for = backwards_on_one_thread, .pool = &uses},
        };
        for (size_t c = 0; c < COUNT(contexts); c++) {
            describe("recipe %zu, context %zu", n, c);
            EXPECT(run_and_hash(&s, contexts[c]) == expected);
        }
        free_all_memory();
    }
}

static void take_seat(void *seats, int32_t worker) { ((int32_t *)seats)[worker]++; }

// The pauses outlast the pool's spinning, so that its threads also fall asleep and are woken.
static void *ask_for_seats(void *unused) {
    for (int32_t request = 0; request < 300; request++) {
        int32_t seats[MAX_WORKERS] = {0}, workers = 1 + request % MAX_WORKERS;
        exa_run_on_pool(NULL, workers, take_seat, seats);
        for (int32_t w = 0; w < MAX_WORKERS; w++) EXPECT(seats[w] == (w < workers));
        if (request % 100 == 0) usleep(5000);
    }
    return unused;
}

static void test_each_seat_is_taken_once(void) {
    describe("the pool alone");
    pthread_t threads[CALLERS];
    for (int n = 0; n < CALLERS; n++) EXPECT(pthread_create(&threads[n], NULL, ask_for_seats, NULL) == 0);
    for (int n = 0; n < CALLERS; n++) pthread_join(threads[n], NULL);
}

typedef struct {
    Scene scene;
    exa_context forward, backward;
    uint64_t expected;
} Caller;

static _Atomic int32_t callers_at_work;
static _Atomic bool forks_are_over;

static void call_once(void *caller) {
    const Caller *c = caller;
    poison_outputs(&c->scene);
    EXPECT_OK(exa_forward(&c->scene.problem, &c->forward));
    EXPECT_OK(exa_backward(&c->scene.problem, &c->scene.gradients, &c->backward));
    EXPECT(hash_outputs(&c->scene) == c->expected);
}

static void *call_repeatedly(void *caller) {
    callers_at_work++;
    for (int repeat = 0; repeat < 3 || !forks_are_over; repeat++) call_once(caller);
    return NULL;
}

// ThreadSanitizer lets no child of a threaded process start threads, and AddressSanitizer's locks do not survive a fork
// among running ones.
#if defined(__SANITIZE_THREAD__)
enum { QUIET_FORKS = 0, BUSY_FORKS = 0 };
#elif defined(__SANITIZE_ADDRESS__)
enum { QUIET_FORKS = 1, BUSY_FORKS = 0 };
#else
enum { QUIET_FORKS = 1, BUSY_FORKS = 10 };
#endif

static void test_callers_and_forks(void) {
    describe("several callers, and forks");
    static Caller callers[CALLERS + 1];
    for (Caller *c = callers; c <= callers + CALLERS; c++) {
        make_scene(&c->scene, (Recipe){EXA_FLOAT32, 1, 2, 1, 200 + 10 * (c - callers), 200, 16, 16, CAUSAL});
        c->expected = run_and_hash(&c->scene, (exa_context){.threads = 3});
        c->forward = with_workspace((exa_context){.threads = 3}, &c->scene.problem, NULL);
        c->backward = with_workspace((exa_context){.threads = 3}, &c->scene.problem, &c->scene.gradients);
    }
    for (int n = 0; n < QUIET_FORKS; n++) expect_in_child(call_once, &callers[CALLERS]);
    pthread_t threads[CALLERS];
    for (int n = 0; n < CALLERS; n++) EXPECT(pthread_create(&threads[n], NULL, call_repeatedly, &callers[n]) == 0);
    while (callers_at_work < CALLERS) usleep(100);
    for (int n = 0; n < BUSY_FORKS; n++) expect_in_child(call_once, &callers[CALLERS]);
    forks_are_over = true;
    for (int n = 0; n < CALLERS; n++) pthread_join(threads[n], NULL);
}

int main(void) {
    require_instruction_set();
    test_own_threads_start_only_when_needed();
    test_same_bits();
    test_each_seat_is_taken_once();
    test_callers_and_forks();
    return 0;
}
