// A call after its checks: defaults filled in, axes in one order, everything within the limits. Plain data, so that it
// can be handed to a GPU kernel as it is.
#ifndef EXA_CORE_PROBLEM_H
#define EXA_CORE_PROBLEM_H

#include "core/view.h"

typedef struct Report Report; // see faults.h
typedef struct Score Score;   // see score.h

// See fine_lse.h. A weight is exp((score - shift) - log_sum).
typedef struct {
    float shift, log_sum;
} FineLse;

// What the backward pass knows of a row, where the kernels' own statistics are not enough.
typedef struct {
    FineLse lse;
    double delta; // d_out . out - d_lse
} RowRecord;

// A mask as tiles of EXA_MASK_TILE squared; see exa_block_mask. An index past `mixed` counts as an empty tile.
typedef struct {
    View tiles;     // int32 (BATCH, HEAD, ROW: query tile, COLUMN: key tile)
    uint32_t *bits; // aligned to 16 bytes
    int64_t mixed;
    int32_t rows;       // of bits in a mixed tile; later rows repeat the last
    uint32_t *bad_tile; // on a GPU, in the call's Report
} TileMask;

// The multipliers of an 8-bit tensor. Rows r with the same r >> shift share one, and columns likewise. They are float32
// and the same all along a row, unless is_blockwise says otherwise.
typedef struct {
    View view;
    int32_t shift, column_shift;
    int32_t gap; // the tensor's elements between two blocks of columns
} Scales;

// A checked exa_tangents.
typedef struct {
    View q, k, v, bias, out, lse;
} Tangents;

// In a packed call the tensors' BATCH strides are 0, and ROW counts tokens; `batch` is still the number of sequences.
// Per-sequence views (lengths, offsets, alibi) keep their BATCH axis.
typedef struct {
    int32_t device, type; // the type is that of q, or bfloat16 if q has 8 bits
    int32_t batch, heads, kv_heads, head_size, value_size;
    int32_t queries, keys; // along ROW of q and of k
    int32_t max_keys;      // no sequence has more: `keys`, or fewer where a packed call's mask or bias is narrower
    bool backward, packed, has_offset, batch_invariant;
    bool shares_bounds;  // the caller gave no cu_seqlens_k
    bool aligns_by_keys; // positions matter, and only kv_lengths says where they are
    bool nondeterministic;
    Report *report; // on a GPU, if the call has lists, indices or a block mask

    float scale, softcap;
    int32_t offset;
    int64_t left, right; // the window, with causal folded in; an open side is OPEN_WINDOW

    View q, k, v, out, lse, out_rest;
    View sequence_offsets, q_lengths, kv_lengths, cu_seqlens, cu_seqlens_k; // (BATCH); packed calls have both cu_
    View key_start, key_end;                                                // (BATCH, ROW); either may be absent
    View mask;          // bool; a back end turns it into `tile_mask` in its workspace
    TileMask tile_mask; // the caller's block mask, if any; never together with `mask`
    View alibi, sinks, bias;

    uint32_t dropout_threshold; // a weight is dropped if its 16 random bits are below this; 0 without dropout
    float dropout_gain;         // 1 / (1 - dropout)
    uint64_t seed;
    View device_seed;

    // With a table (BATCH, ROW), k and v are pools whose BATCH counts pages and whose ROW counts slots in a page.
    // `keys` is then the table's width times the page size, and cu_seqlens_k is absent even in a packed call.
    View page_table;
    int32_t pages, page_size;
    Scales q_scale, k_scale, v_scale;

    View d_out, d_lse, dq, dk, dv, d_sinks;
    View d_bias;             // summed over each axis on which `d_bias_shape` is 1
    int32_t d_bias_shape[4]; // in a packed call COLUMN may be longer than any sequence

    View key_indices; // (BATCH, HEAD: key head, ROW: token of q, COLUMN)
    int32_t index_count, key_block;
    uint32_t *bad_index;          // on a GPU, in the call's Report
    View k_tail, v_tail;          // the columns that follow those of k and v
    int32_t k_columns, v_columns; // of k and v themselves

    const Score *score;       // NULL without one
    const Tangents *tangents; // NULL but in the two tangent passes, which `backward` tells apart
    View row_max;

    // A back end sets these for the backward pass.
    float coarse_lse; // rows with a larger one, in size, are counted again
    int32_t record_rows;
    RowRecord *records;
} Problem;

// A long sum is taken in segments, which are folded into one another in float32. Tensor cores cut each term off below
// 2^-25 of the sum so far, and other additions lose what is below 2^-24, so a segment loses at most 2^-11.
enum { SEGMENT_TERMS = 1 << 14 };

#define OPEN_WINDOW ((int64_t)4 * EXA_MAX_LENGTH)

// A checked exa_parts. The gradients are absent in the forward direction.
typedef struct {
    View out, lse, d_out, d_lse;
} Part;

typedef struct {
    int32_t device, count;
    int32_t batch, heads, rows, columns;
    bool backward;
    Part whole;
    Part parts[EXA_MAX_PARTS];
} Merge;

// A boolean mask to be cut into tiles.
typedef struct {
    int32_t device;
    int32_t batch, heads, queries, keys;
    View mask;
    TileMask tile_mask;
    bool writes_bits; // if not, it writes the tiles
} MaskJob;

#endif
