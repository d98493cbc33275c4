// Copies between any strides, and between wider float types, for tensors that the kernels cannot address where they
// lie. It also adds up the slices of a bias's gradient.
#pragma once

#include "kernels/arguments.h"
#include "kernels/ptx/basics.cuh"
#include "kernels/support/jobs.h"

KERNEL __launch_bounds__(SUPPORT_THREADS) exa_copy(const __grid_constant__ Copy job) {
    int64_t chunks = ceil_div(job.to_columns, COLUMN_MULTIPLE), count = chunks * job.rows * job.heads * job.batch;
    await_previous_kernel();
    for (int64_t i = blockIdx.x * SUPPORT_THREADS + threadIdx.x; i < count; i += (int64_t)gridDim.x * SUPPORT_THREADS) {
        int64_t line = i / chunks, token = line / job.heads, batch = token / job.rows;
        int64_t column = (i - line * chunks) * COLUMN_MULTIPLE, head = line - token * job.heads,
                row = token - batch * job.rows;
        int64_t from = index_of(&job.from, batch, head, row, column), to = index_of(&job.to, batch, head, row, column);
        if (is_eight_bit(job.to.type)) {
            UNROLLED_FOR (int j = 0; j < COLUMN_MULTIPLE; j++)
                if (column + j < job.to_columns)
                    job.to.data[to + j * job.to.stride[COLUMN]] =
                        column + j < job.from_columns ? job.from.data[from + j * job.from.stride[COLUMN]] : 0;
            continue;
        }
        float x[COLUMN_MULTIPLE];
        UNROLLED_FOR (int j = 0; j < COLUMN_MULTIPLE; j++)
            x[j] = column + j < job.from_columns ? load_float(&job.from, from + j * job.from.stride[COLUMN]) : 0;
        UNROLLED_FOR (int j = 0; j < COLUMN_MULTIPLE; j++)
            if (column + j < job.to_columns) store_float(&job.to, to + j * job.to.stride[COLUMN], x[j]);
    }
}

// A thread for each element, as there are few of them and many terms.
KERNEL __launch_bounds__(SUPPORT_THREADS) exa_add_terms(const __grid_constant__ Copy job) {
    int64_t count = (int64_t)job.to_columns * job.rows * job.heads * job.batch;
    await_previous_kernel();
    for (int64_t i = blockIdx.x * SUPPORT_THREADS + threadIdx.x; i < count; i += (int64_t)gridDim.x * SUPPORT_THREADS) {
        int64_t line = i / job.to_columns, plane = line / job.rows, batch = plane / job.heads;
        int64_t column = i - line * job.to_columns, row = line - plane * job.rows, head = plane - batch * job.heads;
        const float *from = (const float *)element(&job.from, batch, head, row, column);
        float sum = 0;
#pragma unroll 16
        for (int term = 0; term <= job.more_terms; term++)
            sum += __ldcs(from + term * job.batch * job.from.stride[BATCH]);
        store_float(&job.to, index_of(&job.to, batch, head, row, column), sum);
    }
}

// From e4m3 to float16, which holds it exactly. Both tensors are aligned, and have fewer than 2^31 chunks.
KERNEL __launch_bounds__(SUPPORT_THREADS) exa_widen(const __grid_constant__ Copy job) {
    enum { IN_FLIGHT = 4 };
    uint32_t chunks = job.to_columns / COLUMN_MULTIPLE, count = chunks * job.rows * job.heads * job.batch;
    uint32_t threads = gridDim.x * SUPPORT_THREADS;
    await_previous_kernel();
    for (uint32_t first = blockIdx.x * SUPPORT_THREADS + threadIdx.x; first < count; first += IN_FLIGHT * threads) {
        uint2 bytes[IN_FLIGHT];
        uint4 *to[IN_FLIGHT];
        UNROLLED_FOR (int n = 0; n < IN_FLIGHT; n++) {
            uint32_t i = min(first + n * threads, count - 1), line = i / chunks, token = line / job.heads;
            uint32_t batch = token / job.rows, head = line - token * job.heads, row = token - batch * job.rows;
            uint32_t column = (i - line * chunks) * COLUMN_MULTIPLE;
            bytes[n] = *(const uint2 *)(job.from.data + index_of(&job.from, batch, head, row, 0) + column);
            to[n] = (uint4 *)(job.to.data + 2 * (index_of(&job.to, batch, head, row, 0) + column));
        }
        UNROLLED_FOR (int n = 0; n < IN_FLIGHT; n++)
            *to[n] = make_uint4(halves_of_e4m3(bytes[n].x, false), halves_of_e4m3(bytes[n].x, true),
                                halves_of_e4m3(bytes[n].y, false), halves_of_e4m3(bytes[n].y, true));
    }
}
