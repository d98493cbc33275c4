#include "cpu/tangents.h"

#include "core/error.h"

exa_status exa_size_cpu_tangents(const Problem *p, const exa_context *context, size_t *bytes) {
    (void)p, (void)context, *bytes = 0;
    return exa_fail(EXA_UNSUPPORTED, "tangents are given, but the CPU has no kernel for them");
}

exa_status exa_run_cpu_tangents(const Problem *p, const exa_context *context) {
    return exa_size_cpu_tangents(p, context, &(size_t){0});
}
