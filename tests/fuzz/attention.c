// Planning and running both passes, and their tangents.
#include "contents.h"
#include "promises.h"
#include "scene.h"
#include "targets.h"

#include <math.h>
#include <string.h>

typedef struct {
    const exa_problem *problem;
    const exa_gradients *gradients;
    bool backward; // a mistake may have made `gradients` NULL
    const exa_tangents *tangents;
} Pass;

static exa_context any_gpu(void) {
    int64_t spare = errs() ? ONE_OF(132, extreme_integer()) : ONE_OF(0, 0, 16, 131);
    return (exa_context){sizeof(exa_context), .device_name = "h100", .spare_multiprocessors = spare};
}

static void explain_on_gpu(const Pass *pass) {
    exa_explanation e = {.size = sizeof e};
    exa_context gpu = any_gpu();
    clear_message();
    exa_status status = exa_explain(pass->problem, pass->gradients, &gpu, &e);
    if (status == EXA_UNSUPPORTED && *exa_last_error()) return; // a GPU takes less than a CPU
    expect_message_or_success("exa_explain", status);
    EXPECT(e.least_bytes >= 0 && e.operations >= 0 && isfinite(e.arithmetic_seconds + e.memory_seconds + e.l2_seconds),
           "exa_explain gave a cost that is negative or not finite");
}

static size_t plan_tangents(const Pass *pass, const exa_context *context) {
    size_t bytes = 0, on_gpu = 0;
    exa_context gpu = any_gpu();
    clear_message();
    exa_status status = exa_tangent_workspace_size(pass->problem, pass->gradients, pass->tangents, &gpu, &on_gpu);
    if (status != EXA_UNSUPPORTED) expect_message_or_success("exa_tangent_workspace_size", status);
    clear_message();
    status = exa_tangent_workspace_size(pass->problem, pass->gradients, pass->tangents, context, &bytes);
    expect_message_or_success("exa_tangent_workspace_size", status);
    return bytes;
}

// Returns the size of the workspace, or 0 after a refusal.
static size_t plan(const Pass *pass, const exa_context *context) {
    if (pass->tangents) return plan_tangents(pass, context);
    size_t bytes = SIZE_MAX;
    clear_message();
    exa_status status = exa_workspace_size(pass->problem, pass->gradients, context, &bytes);
    expect_message_or_success("exa_workspace_size", status);
    EXPECT(status == EXA_OK ? bytes <= PTRDIFF_MAX : bytes == SIZE_MAX, "exa_workspace_size left %zu bytes", bytes);

    exa_explanation whole = {.size = sizeof whole, .workspace_size = SIZE_MAX};
    EXPECT(exa_explain(pass->problem, pass->gradients, context, &whole) == status && whole.workspace_size == bytes,
           "exa_explain and exa_workspace_size disagree");
    exa_explanation *any = as_passed(&whole);
    clear_message();
    expect_message_or_success("exa_explain", exa_explain(pass->problem, pass->gradients, context, any));
    explain_on_gpu(pass);
    return status == EXA_OK ? bytes : 0;
}

static exa_status run_pass(const void *arguments, Attempt attempt) {
    const Pass *pass = arguments;
    size_t bytes = plan(pass, &attempt.context), skipped = (size_t)between(0, 255);
    if (bytes && !attempt.is_repeat && errs()) bytes--;
    attempt.context.workspace = memset((char *)new_memory(skipped + bytes) + skipped, attempt.filling, bytes);
    attempt.context.workspace_size = bytes;
    if (!attempt.is_repeat && errs()) attempt.context.workspace = NULL;
    const exa_context *context = context_as_passed(attempt);
    clear_message();
    if (pass->tangents)
        return pass->backward ? exa_backward_tangent(pass->problem, pass->gradients, pass->tangents, context)
                              : exa_forward_tangent(pass->problem, pass->tangents, context);
    return pass->backward ? exa_backward(pass->problem, pass->gradients, context) : exa_forward(pass->problem, context);
}

static void try_pass(const Trial *trial) {
    if (is_vast()) plan(trial->arguments, context_as_passed(first_attempt()));
    else expect_promises(trial);
}

static void try_tangents(const Scene *s, const exa_problem *problem, exa_gradients g) {
    const exa_problem *p = &s->problem;
    if ((p->key_indices.type || p->softcap != 0 || p->dropout != 0 || p->score) && !errs()) return;
    exa_tangents t = make_tangents(s);
    Pass pass = {.problem = problem, .tangents = as_passed(&t)};
    if (!pass.tangents) return;
    try_pass(&(Trial){FORWARD_TANGENT, &pass, run_pass, .outputs = {&t.out, &t.lse}});
    if (!errs()) g.d_sinks = (exa_tensor){0};
    pass.gradients = as_passed(&g), pass.backward = true;
    try_pass(&(Trial){BACKWARD_TANGENT, &pass, run_pass, .outputs = {&g.dq, &g.dk, &g.dv, &g.d_bias}});
}

void fuzz_attention(void) {
    Scene s;
    make_scene(&s);
    const exa_problem *p = &s.problem;
    Pass pass = {.problem = as_passed(&s.problem)};
    try_pass(&(Trial){FORWARD, &pass, run_pass, .outputs = {&p->out, &p->lse, &p->row_max, &p->out_rest}});
    if (s.is_served && !errs()) return;

    // The backward pass trusts these two, and must survive any.
    if (one_in(8)) fill_contents(one_in(2) ? &p->out : &p->lse);
    if (!errs()) s.problem.row_max = (exa_tensor){0};
    pass.problem = as_passed(&s.problem);
    exa_gradients g = make_gradients(&s);
    pass.gradients = as_passed(&g), pass.backward = true;
    Trial backward = {BACKWARD, &pass, run_pass, .outputs = {&g.dq, &g.dk, &g.dv, &g.d_bias, &g.d_sinks}};
    for (int32_t n = 0; g.d_tables && n < s.table_count; n++) backward.outputs[5 + n] = &g.d_tables[n];
    try_pass(&backward);
    if (one_in(3)) try_tangents(&s, pass.problem, g);
}
