// The one matrix product under both passes: C = A B. A and B are made of words (operands.h), and C of floats.
//
// Each element of C is summed in the same order wherever it lies, so the backward pass gets the forward pass's scores
// exactly.
#ifndef EXA_CPU_KERNEL_PRODUCT_H
#define EXA_CPU_KERNEL_PRODUCT_H

#include "cpu/kernel/lookahead.h"

typedef enum {
    STORE,          // C = A B, times `scale` if the words are pairs
    STORE_ROW_MAX,  // likewise, and `per_column` rises to each column's maximum
    ADD,            // C += A B
    RESCALE_AND_ADD // C = C * per_column + A B
} Ending;

// B and C have room for `columns` rounded up to whole vectors, and A and C for `rows` rounded up to DEPTH_STEP.
typedef struct {
    const float *a, *b;
    float *c;
    int64_t a_row_stride, a_depth_stride, b_pitch, c_pitch;
    int32_t rows, columns, depth;
    Ending ending;
    float scale;
    float *per_column;
    Lookahead *ahead;
} Product;

enum { MOST_DEFERRED = 3, ADVANCES_PER_TILE = 32 };

// Where a unit of its own multiplies, the sums of one tile wait here, and run beside the next tile's softmax.
typedef struct {
    _Alignas(CACHE_LINE) char callers_state[CACHE_LINE];
    float factors[MOST_DEFERRED][PANEL_ROWS]; // each product's `per_column`
    Product products[MOST_DEFERRED];
    int32_t count, done; // products
    int32_t row, column; // of the next register tile
    int32_t patches, credit;
} Backlog;

// A thread multiplies only between these two.
static void open_products(Backlog *backlog);
static void close_products(Backlog *backlog);
// For the endings that store.
static void multiply(const Product *p);
// For those that add. A, B and C must then be left alone until the backlog is settled.
static void defer(Backlog *backlog, const Product *p);
// Runs one of ADVANCES_PER_TILE equal shares of the backlog.
INLINE void advance(Backlog *backlog);
static void settle(Backlog *backlog);

#endif
