// The jobs that write rows in another type, exa_append and exa_quantize, and the arithmetic that all back ends share.
#ifndef EXA_CORE_ENCODING_H
#define EXA_CORE_ENCODING_H

#include "core/visible.h"

#include <float.h>

// Rows of floats, and where they go after being divided by their scales.
typedef struct {
    View from, to;
    Scales scales; // laid out like `to`
    int32_t columns;
} Encoding;

typedef struct {
    int32_t device, batch, tokens, heads;
    int32_t pages, page_size; // a plain cache has a page for each sequence
    int32_t tensors;          // 1 without values
    Encoding encodings[2];    // of the keys and of the values
    View slots, positions;    // (BATCH, ROW)
    View cos, sin;            // (ROW: position, COLUMN: pair)
    int32_t angles, pairs;    // their shape; no pairs without a rotary embedding
    bool interleaved, computes_scales;
    Report *report; // on a GPU
} Append;

enum { MOST_MIXED_COLUMNS = 256 };

typedef struct {
    int32_t device, batch, rows, heads;
    Encoding encoding;
    int32_t scale_shape[3]; // BATCH, HEAD, ROW
    int32_t mixed_columns;  // the size of each Hadamard matrix; 0 for none
    float mixing_gain;      // makes it orthonormal
} Quantize;

// Rows that share a scale take three sweeps. A maximum is the same in any order, so the second needs no workspace.
typedef enum { ZERO_SCALES, RAISE_SCALES, CONVERT_ROWS, SCALE_AND_CONVERT_ROWS } QuantizePhase;

typedef struct {
    Quantize job;
    QuantizePhase sweep;
} QuantizeStep;

SHARED int64_t count_scales(const Quantize *job) {
    return (int64_t)job->scale_shape[BATCH] * job->scale_shape[HEAD] * job->scale_shape[ROW];
}

SHARED int64_t count_quantized_rows(const Quantize *job) { return (int64_t)job->batch * job->heads * job->rows; }

SHARED bool rows_share_scales(const Quantize *job) {
    return job->scale_shape[BATCH] != job->batch || job->scale_shape[HEAD] != job->heads ||
           job->scale_shape[ROW] != job->rows;
}

SHARED float *scale_address(const Scales *scales, int32_t batch, int32_t head, int32_t row) {
    return (float *)scales->view.data + index_of(&scales->view, batch, head, row >> scales->shift, 0);
}

SHARED float *nth_scale(const Quantize *job, int64_t n) {
    int64_t heads = job->scale_shape[HEAD], blocks = job->scale_shape[ROW];
    return (float *)element(&job->encoding.scales.view, n / heads / blocks, n % heads, n / heads % blocks, 0);
}

// A token with a slot outside the cache, or a position outside the tables, has no place.
SHARED Place place_of_token(const Append *job, int32_t batch, int32_t token, int32_t *position) {
    Place place = {-1, 0};
    int64_t slot = integer_at(&job->slots, batch, token);
    int64_t angle = job->pairs ? integer_at(&job->positions, batch, token) : 0;
    if (slot < 0 || slot >= (int64_t)job->pages * job->page_size) return place;
    if (job->pairs && (angle < 0 || angle >= job->angles)) return place;
    place.batch = (int32_t)(slot / job->page_size), place.row = (int32_t)(slot % job->page_size);
    *position = (int32_t)angle;
    return place;
}

// A column below 2 * pairs turns with one other.
typedef struct {
    int32_t pair, partner;
} Pairing;

SHARED Pairing pairing_of(const Append *job, int32_t column) {
    Pairing neighbours = {column / 2, column ^ 1}, low = {column, column + job->pairs};
    Pairing high = {column - job->pairs, column - job->pairs};
    if (job->interleaved) return neighbours;
    return column < job->pairs ? low : high;
}

SHARED float rotate_with(float x, float partner, bool is_first, float cosine, float sine) {
    return x * cosine + (is_first ? -partner : partner) * sine;
}

// Stored keys and later queries must agree on these signs, so they can never change.
SHARED float with_hadamard_sign(float x, int32_t column) {
    uint32_t bits = (uint32_t)(column + 1) * 0x9E3779B1U;
    return (bits ^ bits >> 15) * 0x85EBCA6BU >> 31 ? -x : x;
}

SHARED float largest_of_type(int32_t type) {
    return type == EXA_FLOAT8_E4M3 ? 448.0F : type == EXA_FLOAT8_E5M2 ? 57344.0F : 127.0F;
}

// NaN and infinity do not count towards a peak, so that they spoil no other element.
SHARED float finite_size(float x) { return fabsf(x) <= FLT_MAX ? fabsf(x) : 0; }

// Rises with the peak, so the scale of many rows is the largest of theirs.
SHARED float scale_for_peak(int32_t type, float peak) {
    float largest = largest_of_type(type);
    return peak < 2 * FLT_MIN * largest ? 0 : peak / largest;
}

// Whatever is stored under a scale of 0 stands for 0.
SHARED float divisor_for_scale(float scale) { return scale == 0 ? 1 : scale; }

#endif
