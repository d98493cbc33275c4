// Forward mode and second derivatives on the CPU.
#ifndef EXA_CPU_TANGENTS_H
#define EXA_CPU_TANGENTS_H

#include "core/problem.h"
#include "cpu/threads.h"

// Of one instruction set.
typedef struct {
    ItemFunction *item;
} TangentKernels;

exa_status exa_size_cpu_tangents(const Problem *p, const exa_context *context, size_t *bytes);
exa_status exa_run_cpu_tangents(const Problem *p, const exa_context *context);

#endif
