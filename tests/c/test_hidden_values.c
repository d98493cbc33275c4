// Products of pairs run in whole steps, past the keys that a panel sees. What lies there must reach no result, or the
// results would depend on which panels share a task, and so on the number of threads.
#include "scene.h"

#include <math.h>

enum { ROWS = 512, PANEL = 64 };

// Every other panel of rows sees `near` keys, and the rest see them all.
static void test_nan_beside_a_panels_keys(int64_t first, int64_t near, int64_t spoiled, int64_t threads) {
    describe("keys %d to %d, NaN at %d, %d threads", (int)first, (int)(first + near), (int)spoiled, (int)threads);
    Scene s;
    make_scene(&s, (Recipe){EXA_BFLOAT16, 1, 1, 1, ROWS, 200, 32, 32, 0});
    exa_problem *p = &s.problem;
    p->key_start = TENSOR(EXA_INT32, DENSE, 1, ROWS), p->key_end = TENSOR(EXA_INT32, DENSE, 1, ROWS);
    for (int64_t row = 0; row < ROWS; row++) {
        bool is_near = row / PANEL % 2;
        set(&p->key_start, AT(0, 0, 0, row), is_near ? (double)first : 0);
        set(&p->key_end, AT(0, 0, 0, row), is_near ? (double)(first + near) : 200);
    }
    run_forward(&s, (exa_context){.threads = threads});
    double clean[ROWS];
    for (int64_t row = 0; row < ROWS; row++) clean[row] = get(&p->out, AT(0, row, 0, 5));
    set(&p->v, AT(0, spoiled, 0, 5), NAN);
    run_forward(&s, (exa_context){.threads = threads});
    for (int64_t row = 0; row < ROWS; row++) {
        double out = get(&p->out, AT(0, row, 0, 5));
        EXPECT_THAT(row / PANEL % 2 ? out == clean[row] : isnan(out), "row %d is %g", (int)row, out);
    }
    free_all_memory();
}

// An infinity under a weight of 0 may come out as a NaN or as itself, but not by which panels share the task.
static void test_infinity_beside_a_panel_that_hides_keys(void) {
    describe("an infinity that a row sees");
    Scene s;
    make_scene(&s, (Recipe){EXA_FLOAT32, 1, 1, 1, ROWS, 100, 8, 8, 0});
    exa_problem *p = &s.problem;
    fill_uniform(&p->q, 1, 2), set(&p->k, AT(0, 5, 0, 0), -1e4), set(&p->v, AT(0, 5, 0, 3), INFINITY);
    run_forward(&s, (exa_context){.threads = 1});
    bool is_nan = isnan(get(&p->out, AT(0, PANEL, 0, 3)));
    p->key_end = TENSOR(EXA_INT32, DENSE, 1, ROWS);
    fill_uniform(&p->key_end, 100, 100), set(&p->key_end, AT(0, 0, 0, 0), 50);
    run_forward(&s, (exa_context){.threads = 1});
    double out = get(&p->out, AT(0, PANEL, 0, 3));
    EXPECT(is_nan ? isnan(out) : out == INFINITY);
    free_all_memory();
}

// Such a row has an LSE, and yet its dQ stays 0.
static void test_nan_in_d_out_of_a_row_that_sees_only_its_sink(void) {
    describe("a row that sees only its sink");
    Scene s;
    make_scene(&s, (Recipe){EXA_FLOAT32, 1, 1, 1, 20, 10, 8, 8, CAUSAL | SINKS});
    s.gradients.d_sinks = (exa_tensor){0};
    set(&s.gradients.d_out, AT(0, 3, 0, 2), NAN);
    run_both_passes(&s, (exa_context){0});
    expect_reference(&s);
    free_all_memory();
}

int main(void) {
    require_instruction_set();
    test_nan_in_d_out_of_a_row_that_sees_only_its_sink();
    test_infinity_beside_a_panel_that_hides_keys();
    for (int64_t threads = 1; threads <= 4; threads += 3) {
        test_nan_beside_a_panels_keys(0, 33, 33, threads);
        test_nan_beside_a_panels_keys(0, 33, 63, threads);
        test_nan_beside_a_panels_keys(135, 20, 134, threads);
        test_nan_beside_a_panels_keys(135, 20, 128, threads);
    }
    return 0;
}
