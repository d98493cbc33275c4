// The small kernels around the attention kernels, built and loaded as one.

// The portable image is assembled for several chips, which takes three times as long with the rescues inlined.
#if __CUDA_ARCH__ < 900
#define RESCUE_PART static __device__ __noinline__
#endif

#include "kernels/scheduler/combine.cuh"
#include "kernels/scheduler/prepare.cuh"
#include "kernels/support/append.cuh"
#include "kernels/support/copy.cuh"
#include "kernels/support/mask.cuh"
#include "kernels/support/mentions.cuh"
#include "kernels/support/merge.cuh"
#include "kernels/support/preprocess.cuh"
#include "kernels/support/quantize.cuh"
#include "kernels/support/rescue.cuh"
#include "kernels/support/score.cuh"
#include "kernels/support/stage.cuh"
#include "kernels/support/unused.cuh"
