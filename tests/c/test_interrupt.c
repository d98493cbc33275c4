// A call that is interrupted at any moment says so or is whole, and no task is left waiting for another.
#include "scene.h"

#include <signal.h>
#include <sys/time.h>

static volatile int32_t interrupt;

static void ring(int signal) { interrupt = signal; }

static void set_alarm(int64_t microseconds) {
    EXPECT(setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = (suseconds_t)microseconds}, NULL) == 0);
}

static exa_status run(const Scene *s, const exa_gradients *gradients, const exa_context *context) {
    return gradients ? exa_backward(&s->problem, gradients, context) : exa_forward(&s->problem, context);
}

static uint64_t hash_outputs(const Scene *s, int32_t first, int32_t end) {
    uint64_t hash = 0;
    for (int32_t n = first; n < end; n++) hash = 31 * hash + hash_elements(output_of(s, n));
    return hash;
}

static void test_pass(const Scene *s, const exa_gradients *gradients) {
    int32_t first = gradients ? 2 : 0, end = gradients ? OUTPUT_COUNT : 2;
    exa_context context = with_workspace((exa_context){.threads = 3, .interrupt = &interrupt}, &s->problem, gradients);
    interrupt = 1;
    EXPECT_FAILURE(run(s, gradients, &context), EXA_INTERRUPTED, "interrupt");
    interrupt = 0;
    EXPECT_OK(run(s, gradients, &context));
    uint64_t whole = hash_outputs(s, first, end);
    exa_status status = EXA_INTERRUPTED;
    for (int64_t delay = 20; status != EXA_OK; delay += delay / 2) {
        for (int32_t n = first; n < end; n++) poison(output_of(s, n));
        interrupt = 0;
        set_alarm(delay < 1000000 ? delay : 0);
        status = run(s, gradients, &context);
        set_alarm(0);
        EXPECT(status == EXA_OK ? hash_outputs(s, first, end) == whole : status == EXA_INTERRUPTED && interrupt);
    }
}

int main(void) {
    static const Recipe recipes[] = {
        {EXA_BFLOAT16, 1, 2, 1, 700, 700, 16, 16, CAUSAL | SINKS},
        {EXA_FLOAT32, 1, 2, 1, 300, 400, 16, 16, BIAS},
        {EXA_FLOAT32, 1, 4, 2, 1, 6000, 32, 32, 0},
        {EXA_FLOAT32, 1, 4, 1, 100, 600, 16, 16, KEY_INDICES},
    };
    EXPECT(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ring}, NULL) == 0);
    for (size_t n = 0; n < COUNT(recipes); n++) {
        describe("recipe %zu", n);
        Scene s;
        make_scene(&s, recipes[n]);
        test_pass(&s, NULL);
        test_pass(&s, &s.gradients);
        free_all_memory();
    }
    return 0;
}
