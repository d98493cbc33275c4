// Attention under a score function, and row maxima: hidden keys, the rescue and a coarse LSE. The tests of attention,
// serving and threads combine them with the other options.
#include "bits.h"

#include <math.h>

// Hides the keys whose table entry is 0. The slope is not finite there, and neither is the derivative by the table.
static void hide_by_table(Scene *s, exa_tensor shown) {
    Function *f = &s->function;
    start_function(f);
    int32_t gate = add_lookup(f, shown, true, INPUT(f, KEY));
    int32_t open = BINARY(f, ADD, BINARY(f, DIVIDE, INPUT(f, SCORE), gate), UNARY(f, LOG, gate));
    int32_t is_shut = BINARY(f, EQUAL, gate, NUMBER(f, 0));
    BINARY(f, MULTIPLY, STEP(f, SELECT, .a = NUMBER(f, -INFINITY), .b = open, .c = is_shut), UNARY(f, EXP, gate));
    s->problem.score = &f->score, s->gradients.d_tables = f->d_tables;
}

static void test_hidden_keys_change_no_bit(void) {
    for (int64_t queries = 1; queries < 200; queries *= 12)
        for (int n = 0; n < 2; n++) {
            describe("hidden keys, %d queries, case %d", (int)queries, n);
            Scene s;
            make_scene(&s, (Recipe){n ? EXA_BFLOAT16 : EXA_FLOAT32, 1, 2, 1, queries, 300, 32, 16, ROW_MAX | SOFTCAP});
            exa_tensor shown = TENSOR(EXA_FLOAT32, DENSE, 1, 1, 300);
            for (int64_t key = 0; key < 300; key++) set(&shown, AT(0, 0, 0, key), key % 3 ? uniform(0.9, 1) : 0);
            hide_by_table(&s, shown);
            uint64_t clean = run_and_hash(&s, (exa_context){0});
            expect_reference(&s);
            for (int64_t key = 0; key < 300; key += 3)
                set(key % 2 ? &s.problem.k : &s.problem.v, AT(0, key, 0, key % 16), one_in(2) ? NAN : INFINITY);
            EXPECT(run_and_hash(&s, (exa_context){0}) == clean);
            set(&s.problem.v, AT(0, 1, 0, 4), NAN);
            run_forward(&s, (exa_context){0});
            for (int64_t column = 0; column < 16; column++)
                EXPECT(!isnan(get(&s.problem.out, AT(0, queries - 1, 1, column))) == (column != 4));
            free_all_memory();
        }
}

// Sums of these values overflow before they are divided, so the rescue runs the function, beside a hidden NaN.
static void test_rescue(void) {
    describe("the rescue");
    Scene s;
    make_scene(&s, (Recipe){EXA_FLOAT32, 1, 2, 1, 20, 90, 8, 8, ROW_MAX});
    exa_tensor shown = TENSOR(EXA_FLOAT32, DENSE, 1, 1, 90);
    fill_uniform(&shown, 0.9, 1), set(&shown, AT(0, 0, 0, 7), 0);
    hide_by_table(&s, shown);
    fill_uniform(&s.problem.q, -0.1, 0.1), fill_uniform(&s.problem.v, 1e38, 3e38);
    set(&s.problem.v, AT(0, 7, 0, 0), NAN), set(&s.problem.k, AT(0, 7, 0, 0), NAN);
    run_forward(&s, (exa_context){0});
    expect_forward_reference(&s);

    // Here d_out . v overflows. Only dQ, dK and dV are rescued.
    s.gradients.d_tables = NULL, s.function.d_tables[0] = (exa_tensor){0};
    fill_uniform(&s.problem.v, -3e38, 3e38), fill_uniform(&s.problem.k, -1e-3, 1e-3);
    set(&s.problem.v, AT(0, 7, 0, 0), NAN), set(&s.problem.k, AT(0, 7, 0, 0), NAN);
    run_both_passes(&s, (exa_context){0});
    expect_reference(&s);
    free_all_memory();
}

// The backward pass counts such rows again, and must do so under the function.
static void test_coarse_lse(void) {
    describe("a coarse LSE");
    Scene s;
    make_scene(&s, (Recipe){EXA_FLOAT32, 1, 2, 1, 70, 200, 8, 8, ROW_MAX});
    Function *f = &s.function;
    start_function(f);
    exa_tensor table = TENSOR(EXA_FLOAT32, DENSE, 1, 2, 200);
    for (int64_t n = 0; n < 400; n++) set(&table, nth_index(&table, n), (double)between(0, 5) - 1e7);
    add_lookup(f, table, true, INPUT(f, KEY));
    s.problem.score = &f->score, s.gradients.d_tables = f->d_tables;
    run_both_passes(&s, (exa_context){0});
    expect_reference(&s);
    free_all_memory();
}

static void test_row_max_beside_sinks_and_nan(void) {
    for (int64_t queries = 2; queries < 100; queries *= 40) {
        describe("row maxima of %d queries", (int)queries);
        Scene s;
        make_scene(&s, (Recipe){EXA_FLOAT32, 1, 2, 1, queries, 3000, 32, 32, ROW_MAX | SINKS});
        fill_uniform(&s.problem.sinks, 50, 60);
        run_forward(&s, (exa_context){0});
        expect_forward_reference(&s);
        uint64_t with_lse = hash_elements(&s.row_max);
        poison(&s.row_max), s.problem.lse = (exa_tensor){0};
        run_forward(&s, (exa_context){0});
        EXPECT(hash_elements(&s.row_max) == with_lse);
        set(&s.problem.q, AT(0, 1, 1, 0), NAN), fill_uniform(&s.row_max, 0, 0);
        run_forward(&s, (exa_context){0});
        for (int64_t n = 0; n < 2 * queries; n++)
            EXPECT(!isnan(get(&s.row_max, nth_index(&s.row_max, n))) == (n != queries + 1));
        free_all_memory();
    }
}

int main(void) {
    require_instruction_set();
    test_hidden_keys_change_no_bit();
    test_rescue();
    test_coarse_lse();
    test_row_max_beside_sinks_and_nan();
    return 0;
}
