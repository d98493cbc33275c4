// What a GPU's kernels have found wrong in their input. They write it to the host's memory, so nothing waits for it.
#ifndef EXA_CUDA_REPORTS_H
#define EXA_CUDA_REPORTS_H

#include "core/faults.h"
#include "cuda/gpu.h"

// Where kernels in the current context are to write.
exa_status exa_map_report(const Gpu *gpu, Report **report);
// Fails with what has been written, and forgets it.
exa_status exa_raise_report(const Gpu *gpu);

#endif
