// What the narrow products prefetch: the next strip of keys, in the order of memory.
#ifndef EXA_CPU_KERNEL_QUEUE_H
#define EXA_CPU_KERNEL_QUEUE_H

#include <stdlib.h>

#include "cpu/kernel/vector.h"
#include "cpu/matrix.h"

typedef struct {
    const char *line, *end;
} Stretch;

typedef struct {
    Stretch now;
    Stretch *next, *end;
    int32_t lines, per_register_tile;
} Queue;

typedef struct {
    int64_t count, stride; // the second in bytes
} Axis;

// Rows that leave no whole line between them become one.
static void join_rows(Axis *axis, int64_t *bytes) {
    if (axis->stride >= 0 && axis->stride < *bytes + CACHE_LINE)
        *bytes += (axis->count - 1) * axis->stride, axis->count = 1;
}

// Takes at most one stretch for each row.
static void queue_rows(Queue *queue, const char *first, int64_t bytes, Axis a, Axis b) {
    Axis inner = llabs(a.stride) < llabs(b.stride) ? a : b, outer = llabs(a.stride) < llabs(b.stride) ? b : a;
    join_rows(&inner, &bytes);
    if (inner.count == 1) join_rows(&outer, &bytes);
    for (int64_t o = 0; o < outer.count; o++)
        for (int64_t i = 0; i < inner.count; i++) {
            const char *row = first + o * outer.stride + i * inner.stride;
            Stretch stretch = {row - (uintptr_t)row % CACHE_LINE, row + bytes};
            queue->lines += (int32_t)ceil_div(stretch.end - stretch.line, CACHE_LINE), *queue->end++ = stretch;
        }
}

INLINE void fetch_lines(Queue *queue, int32_t count) {
    for (; count > 0; count--, queue->now.line += CACHE_LINE) {
        if (__builtin_expect(queue->now.line >= queue->now.end, 0)) {
            if (queue->next == queue->end) return;
            queue->now = *queue->next++;
        }
        __builtin_prefetch(queue->now.line, 0, 2);
    }
}

// A burst of prefetches stalls like loads do. So a register tile fetches `lines` at each of its steps, if its share
// lasts for that, which is what this returns. The rest of the share is fetched here.
INLINE bool spread_share(Queue *queue, int32_t lines, int64_t steps) {
    const bool spreads = lines > 0 && lines * steps <= queue->per_register_tile;
    fetch_lines(queue, queue->per_register_tile - (spreads ? lines * (int32_t)steps : 0));
    return spreads;
}

#endif
