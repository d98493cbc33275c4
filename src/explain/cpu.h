// What a CPU call would do, in the terms of the traffic model.
#ifndef EXA_EXPLAIN_CPU_H
#define EXA_EXPLAIN_CPU_H

#include "core/problem.h"

exa_status exa_explain_on_cpu(const Problem *problem, const exa_context *context, exa_explanation *explanation);

#endif
