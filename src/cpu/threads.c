#include "cpu/threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "core/error.h"
#include "cpu/matrix.h"
#include "cpu/system.h"

#ifdef __x86_64__
#include <xmmintrin.h>

// Round to nearest, mask exceptions, and flush subnormal results: peaked rows make many, at a hundred cycles each.
enum { KERNEL_FLOAT_MODE = 0x9F80 };

typedef uint32_t FloatMode;

static void enter_kernel_mode(FloatMode *callers) { *callers = _mm_getcsr(), _mm_setcsr(KERNEL_FLOAT_MODE); }
static void restore_mode(const FloatMode *callers) { _mm_setcsr(*callers); }
static void relax(void) { _mm_pause(); }
#else
#include <fenv.h>

typedef fenv_t FloatMode;

static void enter_kernel_mode(FloatMode *callers) { (void)fegetenv(callers), (void)fesetenv(FE_DFL_ENV); }
static void restore_mode(const FloatMode *callers) { (void)fesetenv(callers); }
static void relax(void) {}
#endif

// Some ten microseconds of each: less does not pay for waking a thread.
enum { MULTIPLY_ADDS_PER_WORKER = 1 << 19, BYTES_PER_WORKER = 1 << 17 };
enum { ATTEMPTS_BEFORE_YIELDING = 512 };

static int32_t default_threads; // 0 if EXATTN_THREADS is not a count

static void find_default_threads(void) {
    const char *text = getenv("EXATTN_THREADS");
    if (!text || !*text) {
        default_threads = min32(exa_usable_cores(), MAX_THREADS);
        return;
    }
    char *end = NULL;
    long count = strtol(text, &end, 10);
    default_threads = *end ? 0 : clamp(count, 0, MAX_THREADS);
}

exa_status exa_thread_limit(const exa_context *context, int32_t *threads) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (context->threads > 0) {
        *threads = clamp(context->threads, 1, MAX_THREADS);
        return EXA_OK;
    }
    pthread_once(&once, find_default_threads);
    *threads = default_threads;
    if (default_threads > 0) return EXA_OK;
    const char *text = getenv("EXATTN_THREADS");
    return exa_fail(EXA_INVALID_VALUE, "EXATTN_THREADS is \"%.32s\"; it must be a positive integer", text ? text : "");
}

static int32_t workers_for(int32_t threads, double shares) {
    return shares < threads ? max32((int32_t)shares, 1) : threads;
}

int32_t exa_workers_for_arithmetic(int32_t threads, double multiply_adds) {
    return workers_for(threads, multiply_adds / MULTIPLY_ADDS_PER_WORKER);
}

int32_t exa_workers_for_traffic(int32_t threads, double bytes) {
    return workers_for(threads, bytes / BYTES_PER_WORKER);
}

enum { MAX_HOMES = 128 };

// A cache line that goes from core to core costs as much as a small item, so each that is written stands alone.
typedef struct { // NOLINT(clang-analyzer-optin.performance.Padding)
    ItemFunction *function;
    const void *argument;
    int64_t items;
    int32_t homes; // the first items, which `next` passes over
    _Alignas(CACHE_LINE) _Atomic int64_t next;
    struct {
        _Alignas(CACHE_LINE) atomic_bool taken;
    } home[MAX_HOMES];
} Loop;

static void run_unless_taken(Loop *loop, int32_t item, int32_t worker) {
    if (!atomic_exchange(&loop->home[item].taken, true)) loop->function(loop->argument, item, worker);
}

static void run_items(void *argument, int32_t worker) {
    Loop *loop = argument;
    FloatMode callers_mode;
    enter_kernel_mode(&callers_mode);
    if (worker < loop->homes) run_unless_taken(loop, worker, worker);
    for (int32_t item = 0; item < loop->homes; item++)
        if (!loop->home[item].taken) run_unless_taken(loop, item, worker);
    while (loop->next < loop->items) {
        int64_t item = loop->next++;
        if (item < loop->items) loop->function(loop->argument, item, worker);
    }
    restore_mode(&callers_mode);
}

void exa_for_each_at_home(const exa_context *context, int32_t workers, int64_t items, int64_t free_items,
                          ItemFunction *function, const void *argument) {
    // A worker without a home would take another's.
    workers = (int32_t)min64(workers, free_items ? free_items : items);
    Loop loop;
    loop.function = function, loop.argument = argument, loop.items = items;
    loop.homes = free_items ? min32(workers, MAX_HOMES) : 0;
    atomic_init(&loop.next, loop.homes);
    for (int32_t item = 0; item < loop.homes; item++) atomic_init(&loop.home[item].taken, false);
    exa_parallel_for *parallel_for = context->parallel_for ? context->parallel_for : exa_run_on_pool;
    if (workers > 1) parallel_for(context->pool, workers, run_items, &loop);
    else run_items(&loop, 0);
}

void exa_for_each(const exa_context *context, int32_t workers, int64_t items, ItemFunction *function,
                  const void *argument) {
    exa_for_each_at_home(context, workers, items, 0, function, argument);
}

void exa_back_off(int64_t attempt) {
    if (attempt < ATTEMPTS_BEFORE_YIELDING) relax();
    else sched_yield();
}
