// Tiles in shared memory, and copying evenly spaced rows into them.
//
// A tile is a row of boxes, each ROW_BYTES wide. The eight chunks of a box's row are swizzled, so that eight rows of
// one chunk lie in different banks.
#pragma once

#include "kernels/ptx/copies.cuh"
#include "kernels/variant.cuh"

enum {
    FLOAT32 = (int)TYPE == EXA_FLOAT32,
    ELEMENT_BYTES = FLOAT32 ? 4 : 2,
    CHUNK_ELEMENTS = 16 / ELEMENT_BYTES,
    BOX_ELEMENTS = ROW_BYTES / ELEMENT_BYTES,
    THREADS = 32 * WARPS,
    // The widest variants keep no tile. Both factors of the scores pass through a band of columns at a time, and the
    // result is made in slices, each with a walk of its own.
    STREAMS = D > LARGEST_HEAD,
    BAND_BOXES = STREAMS ? SLICE_BYTES / ROW_BYTES / 2 : (D + BOX_ELEMENTS - 1) / BOX_ELEMENTS,
    SLICE_BOXES = STREAMS ? SLICE_BYTES / ROW_BYTES : BAND_BOXES,
    BAND = BAND_BOXES * BOX_ELEMENTS,
    SLICE = STREAMS ? SLICE_BOXES * BOX_ELEMENTS : (int)D,
};

extern __shared__ __align__(128) char shared_memory[];

// Unlike lane(), these may be kept in registers.
INLINE uint32_t my_lane(void) { return threadIdx.x % 32; }
INLINE uint32_t my_warp(void) { return threadIdx.x / 32; }

typedef struct {
    uint32_t offset; // in shared memory
    int height;
} Tile;

INLINE uint32_t chunk_offset(Tile tile, uint32_t row, uint32_t chunk) {
    return tile.offset + (chunk / 8 * tile.height + row) * ROW_BYTES + (chunk ^ row) % 8 * 16;
}

INLINE uint32_t chunk_address(Tile tile, uint32_t row, uint32_t chunk) {
    return shared_address(shared_memory) + chunk_offset(tile, row, chunk);
}

INLINE Tile from_box(Tile tile, int box) { return Tile{tile.offset + box * tile.height * ROW_BYTES, tile.height}; }

// Rows of one head in global memory. What lies past their count or their columns arrives as zeros.
typedef struct {
    Address first;
    uint32_t stride; // in bytes, and under 2^24
    int count, columns;
} Rows;

INLINE Rows rows_at(const View *view, int batch, int head, int token, int count, int columns) {
    return Rows{(Address)view->data + index_of(view, batch, head, token, 0) * ELEMENT_BYTES,
                (uint32_t)view->stride[ROW] * ELEMENT_BYTES, count, columns};
}

INLINE Rows from_row(Rows rows, uint32_t row) {
    return Rows{rows.first + (uint64_t)row * rows.stride, rows.stride, rows.count - (int)row, rows.columns};
}

INLINE Rows from_column(Rows rows, int column) {
    return Rows{rows.first + column * ELEMENT_BYTES, rows.stride, rows.count, rows.columns - column};
}

// Q, or dO if `second`.
INLINE Rows query_rows(const Problem *p, const Sequence *s, int batch, int head, bool second) {
    return rows_at(second ? &p->d_out : &p->q, batch, head, s->q_start, s->queries,
                   second ? p->value_size : p->head_size);
}

// K, or V if `second`.
INLINE Rows key_rows(const Problem *p, const Sequence *s, int batch, int head, bool second) {
    return rows_at(second ? &p->v : &p->k, batch, head, s->k_start, s->keys, second ? p->value_size : p->head_size);
}

// The whole CTA starts the copy, and does not wait for it.
INLINE void copy_rows(Tile tile, int boxes, Rows rows) {
    int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    uint32_t to = chunk_address(tile, row, chunk);
    Address from = rows.first + (row * rows.stride + 16 * chunk);
    UNROLLED_FOR (int down = 0; down < tile.height; down += THREADS / 8) {
        UNROLLED_FOR (int box = 0; box < boxes; box++)
            copy_bytes(to + (box * tile.height + down) * ROW_BYTES, from + box * ROW_BYTES, 16,
                       down < rows.count - row && box * BOX_ELEMENTS < rows.columns - chunk * CHUNK_ELEMENTS);
        from += THREADS / 8 * rows.stride;
    }
}

// Afterwards all copies have landed, and all warps have done with what they read before.
INLINE void await_tiles(void) {
    await_copies();
    __syncthreads();
}
