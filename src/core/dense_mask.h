// Room in the workspace for the tiles of a dense mask.
#ifndef EXA_CORE_DENSE_MASK_H
#define EXA_CORE_DENSE_MASK_H

#include "core/arena.h"
#include "core/visible.h"

// Sets p->tile_mask, and returns the job of filling it from a mask, or from a bias, whose tiles are only empty or full.
// A broadcast axis is never expanded: it gets one tile, with stride 0. Every tile has room for bits, so a mixed tile's
// index is its place in the table.
static inline MaskJob take_dense_mask(Problem *p, const View *dense, Arena *arena) {
    const int64_t *stride = dense->stride;
    MaskJob job = {.device = p->device, .mask = *dense, .writes_bits = true};
    job.batch = stride[BATCH] ? p->batch : 1, job.heads = stride[HEAD] ? p->heads : 1;
    job.queries = stride[ROW] ? p->queries : 1, job.keys = stride[COLUMN] ? p->max_keys : EXA_MASK_TILE;
    int64_t across = ceil_div(job.keys, EXA_MASK_TILE), plane = across * ceil_div(job.queries, EXA_MASK_TILE);
    TileMask *mask = &job.tile_mask;
    mask->mixed = plane * job.heads * job.batch, mask->rows = clamp(job.queries, 1, EXA_MASK_TILE);
    mask->tiles = (View){take(arena, mask->mixed, sizeof(int32_t)),
                         EXA_INT32,
                         {stride[BATCH] ? plane * job.heads : 0, stride[HEAD] ? plane : 0, stride[ROW] ? across : 0,
                          stride[COLUMN] ? 1 : 0}};
    if (dense->type == EXA_BOOL)
        mask->bits = take(arena, mask->mixed, (int64_t)mask->rows * MASK_ROW_WORDS * (int64_t)sizeof(uint32_t));
    p->tile_mask = *mask;
    return job;
}

#endif
