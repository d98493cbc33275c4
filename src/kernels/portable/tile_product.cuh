// Products of 128 x 128 results whose factors both stream from global memory, a box's worth of terms in each step. Each
// of eight warps owns two fragments. Three stages take turns, and the loads run on from one product into the next.
#pragma once

#include "kernels/portable/products.cuh"

enum {
    FACTOR_BYTES = INDEXED_TILE * ROW_BYTES,
    PRODUCT_STAGES = 3,
    MOST_PRODUCTS = 2 * ((LARGEST_PORTABLE_HEAD + INDEXED_TILE - 1) / INDEXED_TILE),
};
static_assert(TILE_QUERIES == INDEXED_TILE && WIDTH == 64 && WARPS == 8, "two fragments for each warp");
static_assert(2 * PRODUCT_STAGES * FACTOR_BYTES == SHARED_BYTES, "shared memory");

// What lies past its rows or its columns counts as zeros.
typedef struct {
    Address first;
    int64_t stride;      // in bytes
    const int32_t *keys; // if any, row r is keys[r], or zeros for -1
    int rows, columns;
} Matrix;

typedef struct {
    Matrix left, right;
    int steps;
} Product;

static __shared__ Product products[MOST_PRODUCTS];

INLINE int steps_of_terms(int terms) { return max((terms + BOX_ELEMENTS - 1) / BOX_ELEMENTS, 1); }

// The terms run along the matrix's rows, or if `transposed` down its columns.
INLINE Tile factor_tile(uint32_t stage, bool right, bool transposed) {
    return Tile{(2 * stage + right) * FACTOR_BYTES, transposed ? (int)BOX_ELEMENTS : INDEXED_TILE};
}

INLINE void load_matrix_step(Tile tile, const Matrix *matrix, bool transposed, int step) {
    Matrix m = *matrix;
    int chunk = threadIdx.x % 8, column = (transposed ? 0 : step * BOX_ELEMENTS) + chunk * CHUNK_ELEMENTS;
    uint32_t to = chunk_address(tile, threadIdx.x / 8, chunk);
    UNROLLED_FOR (int down = 0; down < tile.height; down += THREADS / 8) {
        int row = (transposed ? step * BOX_ELEMENTS : 0) + down + threadIdx.x / 8;
        row = row >= m.rows ? -1 : m.keys ? m.keys[row] : row;
        Address from = m.first + row * m.stride + column * ELEMENT_BYTES;
        UNROLLED_FOR (int box = 0; box < INDEXED_TILE / tile.height; box++)
            copy_bytes(to + (box * tile.height + down) * ROW_BYTES, from + box * ROW_BYTES, 16,
                       row >= 0 && column + box * BOX_ELEMENTS < m.columns);
    }
}

// Where the loads stand among `count` products.
typedef struct {
    bool left_transposed, right_transposed;
    int count, product, step;
    uint32_t stage;
} Feed;

INLINE void feed_step(Feed *feed) {
    if (feed->product < feed->count) {
        const Product *next = &products[feed->product];
        load_matrix_step(factor_tile(feed->stage, false, feed->left_transposed), &next->left, feed->left_transposed,
                         feed->step);
        load_matrix_step(factor_tile(feed->stage, true, feed->right_transposed), &next->right, feed->right_transposed,
                         feed->step);
        if (++feed->step == next->steps) feed->product++, feed->step = 0;
    }
    commit_copies();
    feed->stage = feed->stage == PRODUCT_STAGES - 1 ? 0 : feed->stage + 1;
}

// Some thread has just written the products.
INLINE Feed start_feed(int count, bool left_transposed, bool right_transposed) {
    Feed feed = {left_transposed, right_transposed, count};
    __syncthreads();
    ROLLED_FOR (int n = 1; n < PRODUCT_STAGES; n++) feed_step(&feed);
    return feed;
}

INLINE int first_tile_row(void) { return my_warp() / 2 * 32; }
INLINE int first_tile_column(void) { return my_warp() % 2 * WIDTH; }

// A warp that has no results only loads.
INLINE void add_step(Feed *feed, bool has_results, float *sums) {
    await_earlier_copies();
    __syncthreads();
    feed_step(feed); // which leaves it at the stage that is full
    if (!has_results) return;
    multiply(sums,
             left_factor(factor_tile(feed->stage, false, feed->left_transposed), feed->left_transposed,
                         first_tile_row() / 16),
             2,
             right_factor(factor_tile(feed->stage, true, feed->right_transposed), feed->right_transposed,
                          first_tile_column() / 16),
             WIDTH / 16, BOX_ELEMENTS);
}
