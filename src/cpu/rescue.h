// Sums again what came out infinite or NaN; see core/rescue.h.
#ifndef EXA_CPU_RESCUE_H
#define EXA_CPU_RESCUE_H

#include "cpu/job.h"

void exa_rescue_output(const Problem *p, int32_t batch, int32_t head, int32_t token);
void exa_rescue_gradients(const Job *job, const exa_context *context);

#endif
