// The loads of the forward pass and of decoding. Two stages take turns: while the warps read one, the other fills with
// the next band of keys or slice of values.
#pragma once

#include "kernels/portable/gather.cuh"
#include "kernels/portable/walk.cuh"

enum {
    STAGE_BYTES = TILE_KEYS * SLICE_BOXES * ROW_BYTES,
    QUERY_BYTES = TILE_QUERIES * BAND_BOXES * ROW_BYTES,
    MASK_WORDS = TILE_KEYS / 32,
};
static_assert(2 * STAGE_BYTES + (STREAMS ? 0 : QUERY_BYTES) == SHARED_BYTES, "shared memory");
static_assert(!STREAMS || TILE_QUERIES == TILE_KEYS, "two bands take the room of a slice");
static_assert(GATHERS || !STREAMS, "only gathering loads part of a row");

// A bit for each of a step's keys whose page lies outside the pool, or that a hidden pick stands for.
static __shared__ uint32_t holes[MASK_WORDS];

typedef struct {
    uint32_t stage; // the offset of the one being filled
    int key_head;
    Rows keys, values;        // unless gathering
    float scale, query_scale; // if gathering: of this lane's rows on their way
} Loads;

INLINE Tile key_tile(uint32_t stage) { return Tile{stage, TILE_KEYS}; }
INLINE Tile query_tile(uint32_t stage) { return Tile{STREAMS ? stage + QUERY_BYTES : 2 * STAGE_BYTES, TILE_QUERIES}; }

INLINE void load_queries(const Params *params, Loads *loads, int column) {
    const Problem *p = &params->problem;
    const WorkTile *work_tile = &own.work_tile;
    Tile tile = query_tile(loads->stage);
    if (!GATHERS)
        return copy_rows(
            tile, BAND_BOXES,
            from_row(query_rows(p, &work_tile->sequence, work_tile->batch, work_tile->head, false), work_tile->first));
    HeadRow at = line_of_tile(params, TILING, work_tile, my_row_in(tile));
    Place place = {at.row < work_tile->sequence.queries ? work_tile->batch : -1, work_tile->sequence.q_start + at.row};
    loads->query_scale =
        gather_rows(tile, BAND_BOXES, &p->q, &p->q_scale, at.head, place, Range{column, p->head_size}, 0);
}

// Keys that no row may see are not read.
INLINE Place look_up(const Problem *p, Step step, bool notes_holes) {
    Tile tile = key_tile(0);
    int key = step.first + my_row_in(tile), bytes = strip_of(tile) / 8;
    bool wanted = (int)my_lane() < strip_of(tile) && covers(own.reach.any, key, 1);
    const WorkTile *work_tile = &own.work_tile;
    if (INDEXED && wanted) key = key_of_pick(p, &work_tile->sequence, work_tile->batch, work_tile->head, key);
    Place place =
        wanted && key >= 0 ? place_of_key(p, work_tile->batch, work_tile->sequence.k_start, key) : Place{-1, 0};
    if (!notes_holes) return place;
    uint32_t missing = __ballot_sync(ALL_LANES, (INDEXED || wanted) && place.batch < 0);
    if ((int)my_lane() < bytes) ((uint8_t *)holes)[my_warp() * bytes + my_lane()] = missing >> 8 * my_lane();
    return place;
}

INLINE float gather_keys(const Params *params, const Loads *loads, Step step, bool of_values, int column) {
    const Problem *p = &params->problem;
    int boxes = of_values ? SLICE_BOXES : BAND_BOXES, unaligned = unaligned_columns(params, of_values);
    Range columns = {column, of_values ? p->value_size : p->head_size};
    Place place = look_up(p, step, !of_values);
    if (!RARELY(is_blockwise(p, of_values)))
        return gather_rows(key_tile(loads->stage), boxes, of_values ? &p->v : &p->k,
                           of_values ? &p->v_scale : &p->k_scale, loads->key_head, place, columns, unaligned);
    if (unaligned) columns.end = unaligned;
    read_blockwise_strip(key_tile(loads->stage), boxes, p, of_values, loads->key_head, place, columns);
    return 0;
}

INLINE void load_band(const Params *params, Loads *loads, Step step, int column) {
    if (!GATHERS) return copy_rows(key_tile(loads->stage), BAND_BOXES, from_row(loads->keys, step.first));
    loads->scale = gather_keys(params, loads, step, false, column);
    if (STREAMS) load_queries(params, loads, column);
}

INLINE void load_slice(const Params *params, Loads *loads, Step step, int column) {
    if (!GATHERS) return copy_rows(key_tile(loads->stage), SLICE_BOXES, from_row(loads->values, step.first));
    loads->scale = gather_keys(params, loads, step, true, column);
}

// Starts all that the first step's scores need.
INLINE Loads start_loads(const Params *params, Step step) {
    const Problem *p = &params->problem;
    const WorkTile *work_tile = &own.work_tile;
    Loads loads = {0, key_head_of_tile(params, TILING, work_tile)};
    loads.keys = key_rows(p, &work_tile->sequence, work_tile->batch, loads.key_head, false);
    loads.values = key_rows(p, &work_tile->sequence, work_tile->batch, loads.key_head, true);
    if (!STREAMS) load_queries(params, &loads, 0);
    load_band(params, &loads, step, 0);
    if (GATHERS && !STREAMS && p->q.type != TYPE) {
        await_copies();
        dequantize_rows(query_tile(0), BAND_BOXES, p->q.type, loads.query_scale);
    }
    return loads;
}

// Returns the stage that now holds a slice or a band, and frees the other.
INLINE uint32_t await_stage(const Problem *p, Loads *loads, bool slice) {
    uint32_t full = STREAMS ? loads->stage : slice * STAGE_BYTES;
    await_copies();
    if (GATHERS && !is_blockwise(p, slice))
        dequantize_rows(key_tile(full), slice ? SLICE_BOXES : BAND_BOXES, slice ? p->v.type : p->k.type, loads->scale);
    if (STREAMS && !slice) dequantize_rows(query_tile(full), BAND_BOXES, p->q.type, loads->query_scale);
    __syncthreads();
    loads->stage = full ^ STAGE_BYTES;
    return full;
}
