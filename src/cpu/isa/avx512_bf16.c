// The kernels for bfloat16 on AVX-512's dot product of pairs.
#include "cpu/isa/avx512.h"

enum { PAIRED = 1, DEPTH_STEP = 1 };

#include "cpu/isa/avx512_bf16.h"
#include "cpu/kernel/register_tiles.h"
#include "cpu/kernel/table.h"

const Kernels exa_avx512_bf16_kernels = KERNEL_TABLE("avx512_bf16", 64);
