// Which of the library's four passes a call asks for. Neither function needs the interpreter.
#ifndef EXA_PYTHON_PASSES_H
#define EXA_PYTHON_PASSES_H

#include "fields.h"

static inline const exa_gradients *gradients_of(const Call *call) { return call->backward ? &call->gradients : NULL; }

static inline exa_status size_workspace(const Call *call, const exa_context *context, size_t *bytes) {
    if (call->tangent)
        return exa_tangent_workspace_size(&call->problem, gradients_of(call), &call->tangents, context, bytes);
    return exa_workspace_size(&call->problem, gradients_of(call), context, bytes);
}

static inline exa_status run_pass(const Call *call, const exa_context *context) {
    if (call->tangent && call->backward)
        return exa_backward_tangent(&call->problem, &call->gradients, &call->tangents, context);
    if (call->tangent) return exa_forward_tangent(&call->problem, &call->tangents, context);
    if (call->backward) return exa_backward(&call->problem, &call->gradients, context);
    return exa_forward(&call->problem, context);
}

#endif
