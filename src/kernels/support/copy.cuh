// Copies between any strides, and between wider float types, for tensors that the kernels cannot address where they
// lie.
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
