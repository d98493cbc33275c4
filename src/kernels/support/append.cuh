// Writes new keys and values into a cache. One warp for each row.
#pragma once

#include "kernels/support/audit.cuh"
#include "kernels/support/eight_bits.cuh"

// One element of the row that starts at index `row`. Its first 2 * `pairs` columns are turned.
INLINE float appended_element(const Append *job, const View *from, int64_t row, int column, int pairs, int position) {
    float x = load_float(from, row + column * from->stride[COLUMN]);
    if (column >= 2 * pairs) return x;
    Pairing pairing = pairing_of(job, column);
    float partner = load_float(from, row + pairing.partner * from->stride[COLUMN]);
    float cosine = load_float(&job->cos, index_of(&job->cos, 0, 0, position, pairing.pair));
    float sine = load_float(&job->sin, index_of(&job->sin, 0, 0, position, pairing.pair));
    return rotate_with(x, partner, column < pairing.partner, cosine, sine);
}

INLINE void append_row(const Append *job, bool is_value, int batch, int head, int token) {
    const Encoding *encoding = &job->encodings[is_value];
    int position = 0, pairs = is_value ? 0 : job->pairs;
    Place place = place_of_token(job, batch, token, &position);
    if (place.batch < 0) return;
    int64_t row = index_of(&encoding->from, batch, head, token, 0);
    float scale;
    if (job->computes_scales && present(&encoding->scales.view)) {
        float peak = 0;
        for (int column = lane(); column < encoding->columns; column += 32)
            peak = fmaxf(peak, finite_size(appended_element(job, &encoding->from, row, column, pairs, position)));
        scale = scale_for_warp(encoding->to.type, peak);
        if (lane() == 0) *scale_address(&encoding->scales, place.batch, head, place.row) = scale;
    } else {
        scale = scale_at(&encoding->scales, place.batch, head, place.row);
    }
    // Loads go out together: a decoding step is as long as the chain of those that wait for one another.
    enum { AT_ONCE = 4 };
    for (int first = lane(); first < encoding->columns; first += 32 * AT_ONCE) {
        float x[AT_ONCE];
        UNROLLED_FOR (int j = 0; j < AT_ONCE; j++)
            if (first + 32 * j < encoding->columns)
                x[j] = appended_element(job, &encoding->from, row, first + 32 * j, pairs, position);
        UNROLLED_FOR (int j = 0; j < AT_ONCE; j++)
            if (first + 32 * j < encoding->columns)
                store_encoded(&encoding->to, index_of(&encoding->to, place.batch, head, place.row, first + 32 * j),
                              x[j], scale);
    }
}

KERNEL __launch_bounds__(SUPPORT_THREADS) exa_append_rows(const __grid_constant__ Append job) {
    int64_t planes = (int64_t)job.tensors * job.heads, count = planes * job.batch * job.tokens;
    int64_t warps = SUPPORT_THREADS / 32, auditors = slot_auditors(&job);
    await_previous_kernel();
    if (blockIdx.x < auditors) return audit_tokens(&job, auditors);
    for (int64_t i = (blockIdx.x - auditors) * warps + threadIdx.x / 32; i < count;
         i += (gridDim.x - auditors) * warps) {
        int64_t token = i / planes, plane = i - token * planes, batch = token / job.tokens;
        bool is_value = plane >= job.heads;
        append_row(&job, is_value, (int)batch, (int)(is_value ? plane - job.heads : plane),
                   (int)(token - batch * job.tokens));
    }
}
