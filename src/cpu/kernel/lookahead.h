// Fetching the caller's rows into L2 while the products run. One head's rows lie far apart, which defeats the
// hardware's prefetcher; and a burst of prefetches stalls like loads do. So a tile lists what comes next, and each
// register tile of its products fetches a little of that.
#ifndef EXA_CPU_KERNEL_LOOKAHEAD_H
#define EXA_CPU_KERNEL_LOOKAHEAD_H

#include "cpu/kernel/vector.h"
#include "cpu/matrix.h"

// Each key and each value of a block may lie in a page of its own.
enum { LOOKAHEAD_SPANS = 2 * BLOCK_KEYS + 8, MULTIPLY_ADDS_PER_LINE = 1536 };

typedef struct {
    const char *row;
    int64_t stride;
    int32_t rows, bytes;
} Span;

// A stack: what is listed last is fetched first.
typedef struct {
    Span spans[LOOKAHEAD_SPANS];
    int32_t count;
    int32_t lasting; // spans at the bottom that outlive the tile
} Lookahead;

static void forget_spans(Lookahead *ahead) { ahead->count = ahead->lasting = 0; }

static void expect_rows(Lookahead *ahead, Matrix matrix, int32_t rows, int32_t columns) {
    if (rows <= 0 || matrix.column_stride != type_bytes(matrix.type) || ahead->count == LOOKAHEAD_SPANS) return;
    ahead->spans[ahead->count++] = (Span){matrix.data, matrix.row_stride, rows, columns * type_bytes(matrix.type)};
}

// Fetches whole rows, at least one, in proportion to the arithmetic that hides them.
INLINE void look_ahead(Lookahead *ahead, int32_t multiply_adds) {
    for (int32_t bytes = multiply_adds / (MULTIPLY_ADDS_PER_LINE / CACHE_LINE); bytes > 0 && ahead->count > 0;) {
        Span *span = &ahead->spans[ahead->count - 1];
        for (int32_t at = 0; at < span->bytes; at += CACHE_LINE) __builtin_prefetch(span->row + at, 0, 2);
        __builtin_prefetch(span->row + span->bytes - 1, 0, 2);
        bytes -= span->bytes;
        if (--span->rows > 0) span->row += span->stride;
        else ahead->lasting = min32(ahead->lasting, --ahead->count);
    }
}

#endif
