// Finds scales, and writes a tensor in 8 bits under them. One warp for each row.
#pragma once

#include "kernels/support/eight_bits.cuh"

// Element j of a lane is column 32 * j + lane of a piece of the row.
enum { MIXED_IN_LANE = MOST_MIXED_COLUMNS / 32 };

INLINE void mix_columns(const Quantize *job, int first, float x[MIXED_IN_LANE]) {
    UNROLLED_FOR (int j = 0; j < MIXED_IN_LANE; j++) {
        if (first + 32 * j >= job->encoding.columns) continue;
        x[j] = __fmul_rn(with_hadamard_sign(x[j], first + 32 * j + lane()), job->mixing_gain);
        for (int distance = 1; distance < min32(job->mixed_columns, 32); distance *= 2) {
            float other = __shfl_xor_sync(ALL_LANES, x[j], distance);
            x[j] = lane() & distance ? other - x[j] : x[j] + other;
        }
    }
    UNROLLED_FOR (int distance = 1; distance < MIXED_IN_LANE; distance *= 2)
        UNROLLED_FOR (int j = 0; j < MIXED_IN_LANE; j++) {
            if (j & distance || 32 * distance >= job->mixed_columns) continue;
            float low = x[j], high = x[j | distance];
            x[j] = low + high, x[j | distance] = low - high;
        }
}

// Columns past the row's end are zero.
INLINE void load_mixed(const Quantize *job, int64_t row, int first, float x[MIXED_IN_LANE]) {
    const View *from = &job->encoding.from;
    int column = first + lane();
    UNROLLED_FOR (int j = 0; j < MIXED_IN_LANE; j++, column += 32)
        x[j] = column < job->encoding.columns ? load_float(from, row + column * from->stride[COLUMN]) : 0;
    if (job->mixed_columns) mix_columns(job, first, x);
}

INLINE float scale_of_mixed_row(const Quantize *job, int64_t row) {
    float x[MIXED_IN_LANE], peak = 0;
    for (int first = 0; first < job->encoding.columns; first += MOST_MIXED_COLUMNS) {
        load_mixed(job, row, first, x);
        UNROLLED_FOR (int j = 0; j < MIXED_IN_LANE; j++) peak = fmaxf(peak, finite_size(x[j]));
    }
    return scale_for_warp(job->encoding.to.type, peak);
}

INLINE void quantize_row(const Quantize *job, QuantizePhase sweep, int batch, int head, int token) {
    const Encoding *encoding = &job->encoding;
    int64_t row = index_of(&encoding->from, batch, head, token, 0), to = index_of(&encoding->to, batch, head, token, 0);
    float *address = scale_address(&encoding->scales, batch, head, token);
    float scale = sweep == CONVERT_ROWS ? *address : scale_of_mixed_row(job, row);
    if (sweep == RAISE_SCALES) {
        // A stale value from the cache is too low at worst, and saves most rows their turn at a shared address.
        if (lane() == 0 && scale > *address) atomicMax((unsigned *)address, __float_as_uint(scale));
        return;
    }
    if (sweep == SCALE_AND_CONVERT_ROWS && lane() == 0) *address = scale;
    for (int first = 0; first < encoding->columns; first += MOST_MIXED_COLUMNS) {
        float x[MIXED_IN_LANE];
        load_mixed(job, row, first, x);
        int column = first + lane();
        UNROLLED_FOR (int j = 0; j < MIXED_IN_LANE; j++, column += 32)
            if (column < encoding->columns)
                store_encoded(&encoding->to, to + column * encoding->to.stride[COLUMN], x[j], scale);
    }
}

KERNEL __launch_bounds__(SUPPORT_THREADS) exa_quantize_rows(const __grid_constant__ QuantizeStep step) {
    const Quantize *job = &step.job;
    int64_t thread = (int64_t)blockIdx.x * SUPPORT_THREADS + threadIdx.x,
            threads = (int64_t)gridDim.x * SUPPORT_THREADS;
    await_previous_kernel();
    if (step.sweep == ZERO_SCALES) {
        for (int64_t n = thread; n < count_scales(job); n += threads) *nth_scale(job, n) = 0;
        return;
    }
    for (int64_t i = thread / 32; i < count_quantized_rows(job); i += threads / 32) {
        int64_t token = i / job->heads, batch = token / job->rows;
        quantize_row(job, step.sweep, (int)batch, (int)(i - token * job->heads), (int)(token - batch * job->rows));
    }
}
