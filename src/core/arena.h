// Carving the workspace. The same code measures a layout, on an arena without a base, and then places it.
#ifndef EXA_CORE_ARENA_H
#define EXA_CORE_ARENA_H

#include <stddef.h>

#include "core/view.h"

#define ARENA_LIMIT (PTRDIFF_MAX / 2)
enum { ARENA_ALIGNMENT = 128 }; // a cache line of any device

typedef struct {
    char *base;
    int64_t used; // stays at ARENA_LIMIT or above once a size has overflowed
} Arena;

static inline void *take(Arena *arena, int64_t count, int64_t bytes_each) {
    char *start = arena->base ? arena->base + arena->used : NULL;
    bool fits = arena->used < ARENA_LIMIT && (bytes_each == 0 || count <= (ARENA_LIMIT - arena->used) / bytes_each);
    arena->used = fits ? arena->used + round_up(count * bytes_each, ARENA_ALIGNMENT) : ARENA_LIMIT;
    return start;
}

#endif
