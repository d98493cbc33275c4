// Zeroing rows of an output, which is aligned to eight elements like all that the kernels write.
#pragma once

#include "kernels/arguments.h"
#include "kernels/ptx/basics.cuh"
#include "kernels/support/jobs.h"

// `threads` threads together zero `count` rows, `stride` elements apart.
INLINE void clear_rows(const View *view, char *first, int count, int64_t stride, int columns, int thread, int threads) {
    int bytes = type_bytes(view->type), chunks = columns * bytes / (bytes == 1 ? 8 : 16);
    for (int64_t i = thread; i < (int64_t)count * chunks; i += threads) {
        char *row = first + i / chunks * stride * bytes;
        if (bytes == 1) ((uint2 *)row)[i % chunks] = uint2{};
        else ((uint4 *)row)[i % chunks] = uint4{};
    }
}
