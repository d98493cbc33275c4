// What the host hands to an attention kernel: the work, and its tensors as TMA knows them.
#ifndef EXA_KERNELS_ARGUMENTS_H
#define EXA_KERNELS_ARGUMENTS_H

#include <cuda.h>

#include "kernels/params.h"

enum {
    // A tensor map has the axes (column, countdown, end row, head, batch) and starts COUNTDOWN rows before its tensor.
    // A box that starts at countdown COUNTDOWN - n and end row r + n holds rows r to r + n, and whatever follows lies
    // outside the map. So one map bounds every sequence: loads give zeros past a length, and stores stop there.
    COUNTDOWN = 256,
    BOX_COLUMNS = 64, // 128 bytes, the width of the swizzle
    STORE_ROWS = 16,  // each warp stores its own rows
};

// For a box that lies wholly outside its map, TMA touches the map's start, which need not be memory. So
// kernels never ask for such a box.
typedef struct {
    CUtensorMap encoded;
    int32_t boxes; // across its columns
} TensorMap;

typedef struct {
    TensorMap map;
    union {
        CUtensorMap narrow; // the same with narrower boxes, if the variant has use for it
        CUtensorMap tangent;
    };
    bool has_tangent;
    int32_t box_lines; // rows times heads
    bool in_sectors;   // every row starts at a multiple of 32 bytes
} InputMap;

// The columns of a variant's last box if it is narrow, or 0. Filling a wide one with zeros is slow.
SHARED int32_t narrow_columns(int32_t size) { return size > BOX_COLUMNS ? size % BOX_COLUMNS : 0; }

typedef struct {
    InputMap q, k, v;
    union {
        InputMap d_out, bias; // the latter in the forward pass
    };
    TensorMap out, dq, dk, dv; // unless float32
    Params params;
} Arguments;

#endif
