// A score function's part in a GPU's plan.
#ifndef EXA_CUDA_SCORE_H
#define EXA_CUDA_SCORE_H

#include "cuda/plan.h"

// Follows the plan's scoring, which it may change. Takes room for the function and the sums of its gradients.
void exa_plan_score(Plan *plan, Arena *arena);

// Follows the plan's row blocks.
void exa_plan_table_gradients(Plan *plan, const Gpu *gpu);

#endif
