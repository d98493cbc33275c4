// The kernels on AVX-512.
#include "cpu/isa/avx512.h"

enum { PAIRED = 0, DEPTH_STEP = 1 };

#include "cpu/kernel/floats.h"
#include "cpu/kernel/register_tiles.h"
#include "cpu/kernel/table.h"

const Kernels exa_avx512_kernels = KERNEL_TABLE("avx512", 64);
