// A call as the kernels see it, in plain data. It needs no CUDA header, so that any build can plan.
#ifndef EXA_KERNELS_PARAMS_H
#define EXA_KERNELS_PARAMS_H

#include "schedule/tiles.h"

enum {
    COLUMN_MULTIPLE = 8, // kernels move rows in pieces of 16 bytes
    HOPPER_SHARED_BYTES = 227 * 1024,
    BIAS_TILE = 64,
    LARGEST_HEAD = 256, // of the Hopper kernels, but for a few forward ones
    MLA_KEYS = 576,
    WIDEST_VALUES = 512, // of those
    LARGEST_PORTABLE_HEAD = 576,
    SLICE_BYTES = 512, // of a row of results: what a portable variant above LARGEST_HEAD sums at a time
};

// The names are those of the sources.
typedef enum {
    FORWARD_PASS,
    DECODE_PASS,
    DECODE_THIN_PASS,
    BACKWARD_FUSED_PASS,
    BACKWARD_KEYS_PASS,
    BACKWARD_QUERIES_PASS,
    BIAS_GRADIENT_PASS,
    RECOUNT_PASS
} Pass;
typedef enum { PLAIN_KIND, MASKED_KIND, CAPPED_KIND, DROPPED_KIND, GENERAL_KIND } Kind;

// A loader has two axes; variants.cmake explains them.
typedef enum { BY_TMA, BY_STRIDE, BY_GATHER } Addressing;
typedef enum { NO_CONVERSION, ANY_CONVERSION, BYTE_CONVERSION, FP8_CONVERSION } Conversion;

typedef struct {
    TileOrder order;
    uint32_t *counter; // of claims; NULL where CTAs just stride over tiles of equal cost
    // Where lengths differ: the sequences, longest first, and for each the number of tiles per head before it.
    int32_t *sequences, *tiles_before;
    int32_t tiles, section; // where they do not: tiles per plane, and planes per section
    int32_t split_bits;     // a claim's lowest bits name the part
    // If there are parts, their results in float32, with a head for each part of a head. These are dK and dV; or dQ; or
    // the weighted values and each row's reference and sum.
    View partials[2];
} Schedule;

// What a backward call's kernels tell one another. The first clears it.
typedef struct {
    uint32_t claims[2]; // of the two sweeps
    uint32_t shifted;   // some row's record has a shift
    uint32_t lost;      // some gradient may not be finite
    unsigned long long rescues_claimed, rescues_done;
} Signals;

// The backward pass's scratch, by row block: a block of `rows` queries of one head. One more row block, the last, holds
// no rows.
typedef struct {
    int32_t rows, row_blocks_per_head;
    Signals *signals;
    // `rows` LSEs, in base 2 unless the call is float32; then `rows` deltas, times the gain. A coarse LSE is NaN here
    // until its row is counted again. If no kernel does that, the NaN makes sure that the row is rescued.
    float *statistics;
    float *dq_sums;         // fused schedule only
    uint32_t *semaphores;   // likewise; for each half of a row block's sums, 1 + the key tile that added last
    Reach *reaches;         // under key ranges or a mask
    uint32_t *contributors; // under a mask: a bit for each tile of EXA_MASK_TILE keys
    int32_t contributor_words;
} RowBlocks;

// A piece of a tile whose keys were split.
typedef struct {
    int32_t batch, kv_head, q_start;
    int32_t first, lines;  // of the tile, counted through the group's heads and then the tokens
    int32_t first_partial; // that of the tile's first piece
    int32_t rank, count;   // among the tile's pieces; the count is 0 in a room that is unused
} Partial;

typedef struct {
    StreamKOrder order;
    int32_t rows; // that a room holds
    Partial *partials;
    float *statistics; // for each row of each room, its softmax's reference and sum
    float *sums;       // and its weighted values
} StreamK;

// Softmax reads scores in some unit, which saves a multiplication where nothing is added to them.
typedef struct {
    float before_tanh; // scale / softcap
    float to_unit;     // multiplies the product, or its tanh
    float unit, unit_log2;
    float gain, after_gain; // dS is rounded times the first, so that it fits float16; their product is the scale
    bool recounts;          // a kernel counts rows with a coarse LSE again
    bool textbook;          // each row follows its own maximum at every step, whatever its neighbours need
    bool bias_in_pairs;     // the bias has q's type, and two neighbouring keys load as one word
} Scoring;

// The problem's head sizes are rounded up to COLUMN_MULTIPLE, and its tensors are aligned to match. A cache is never
// moved, so its rows may be unaligned: at any address, with any stride and of any size.
typedef struct {
    Problem problem;
    int32_t group; // query heads for each key head
    Scoring scoring;
    Schedule schedule;
    RowBlocks row_blocks;
    StreamK stream_k;
    int32_t unaligned_columns[2]; // of K and of V: the head size as given, or 0 if the rows are not unaligned
} Params;

SHARED bool is_windowed(const Problem *p) { return p->left != OPEN_WINDOW || p->right != OPEN_WINDOW; }

SHARED bool has_unaligned_rows(const Params *params) {
    return params->unaligned_columns[0] || params->unaligned_columns[1];
}

SHARED bool has_row_lists(const Problem *p) {
    return present(&p->key_start) || present(&p->key_end) || present(&p->tile_mask.tiles);
}

// The tiles of the bias's gradient. Packed sequences start their tiles afresh, as they do their row blocks.
SHARED int64_t bias_row_tiles(const Problem *p) {
    int32_t rows = p->d_bias_shape[ROW];
    return p->packed && rows > 1 ? row_blocks_per_head(p, BIAS_TILE) : ceil_div(rows, BIAS_TILE);
}

SHARED int64_t bias_tiles(const Problem *p) {
    const int32_t *shape = p->d_bias_shape;
    return (int64_t)shape[BATCH] * shape[HEAD] * bias_row_tiles(p) * ceil_div(shape[COLUMN], BIAS_TILE);
}

#endif
