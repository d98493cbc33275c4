// Finding the next key that a mask shows to some rows from its table alone, so that an empty tile costs one load.
#ifndef EXA_CPU_KERNEL_SKIPPING_H
#define EXA_CPU_KERNEL_SKIPPING_H

#include "cpu/schedule.h"

// Lines of a mask's table. A broadcast axis has one.
typedef struct {
    int32_t batch;
    Range heads, rows;
} MaskLines;

static MaskLines mask_lines(const TileMask *mask, int32_t batch, Range heads, Range tokens) {
    const int64_t *stride = mask->tiles.stride;
    Range one = {0, 1}, rows = {tokens.begin / EXA_MASK_TILE, (int32_t)ceil_div(tokens.end, EXA_MASK_TILE)};
    return (MaskLines){batch, stride[HEAD] ? heads : one, stride[ROW] ? rows : one};
}

// Returns columns.end if all are empty.
static int32_t first_shown_column(const View *tiles, const MaskLines *lines, Range columns) {
    for (int32_t head = lines->heads.begin; head < lines->heads.end; head++)
        for (int32_t row = lines->rows.begin; row < lines->rows.end; row++) {
            const int32_t *line = (const int32_t *)element(tiles, lines->batch, head, row, 0);
            int32_t column = columns.begin;
            while (column < columns.end && line[column * tiles->stride[COLUMN]] == EXA_TILE_EMPTY) column++;
            columns.end = column;
        }
    return columns.end;
}

// The first of `keys` whose tile is not empty in some line, or keys.end. The mask may be absent.
static int32_t first_shown_key(const TileMask *mask, const MaskLines *lines, Range keys) {
    if (is_empty(keys)) return keys.end;
    if (!present(&mask->tiles)) return keys.begin;
    int32_t begin = keys.begin / EXA_MASK_TILE;
    int32_t end = mask->tiles.stride[COLUMN] ? (int32_t)ceil_div(keys.end, EXA_MASK_TILE) : begin + 1;
    // The reach doubles, so that an empty line is not read to its end for each tile of its neighbour.
    for (int32_t reach = 1; begin < end; begin += reach, reach *= 2) {
        Range columns = {begin, min32(begin + reach, end)};
        int32_t column = first_shown_column(&mask->tiles, lines, columns);
        if (column < columns.end) return max32(column * EXA_MASK_TILE, keys.begin);
    }
    return keys.end;
}

#endif
