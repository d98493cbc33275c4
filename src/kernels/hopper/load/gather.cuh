// Gathering warps, for rows that TMA cannot load. They follow the producer's steps; some bring the keys and the
// queries, the others the values.
#pragma once

#include "kernels/hopper/query_tiles.cuh"
#include "kernels/ptx/basics.cuh"
#include "kernels/ptx/copies.cuh"

// One warp moves a strip of rows into a tile, from wherever each lies, and dequantizes 8-bit rows on the way.

enum {
    // Eight lanes take a box's columns, so the warp takes four rows at once: a band.
    BANDS = STRIP / 4,
    BANDS_IN_FLIGHT = BANDS * BOXES <= 18 ? BANDS : 16 / BOXES,
    READS_ONCE = DECODES && !INDEXED,
    UNALIGNED_BANDS = BANDS < 4 ? BANDS : 4, // of one box; each element in flight takes a register
};

// Lane i holds row i of the strip.
typedef struct {
    Address data; // 0 for a row of zeros
    float scale;
} Row;

typedef struct {
    uint32_t address; // of the strip's first row, in the tile's first box
    int tile_rows, columns;
    int unaligned_columns;
} Strip;

INLINE int my_column(void) { return lane() % 8 * COLUMN_MULTIPLE; }

INLINE Address row_of_band(Row row, int band) { return __shfl_sync(ALL_LANES, row.data, 4 * band + lane() / 8); }
INLINE float scale_of_band(Row row, int band) { return __shfl_sync(ALL_LANES, row.scale, 4 * band + lane() / 8); }

INLINE uint32_t chunk_address(Strip strip, int band) {
    int row = 4 * band + lane() / 8;
    return strip.address + row * ROW_BYTES + (lane() ^ row) % 8 * 16;
}

INLINE void copy_strip(Strip strip, Row row) {
    int column = my_column();
    UNROLLED_FOR (int band = 0; band < BANDS; band++) {
        Address from = row_of_band(row, band);
        uint32_t to = chunk_address(strip, band);
        UNROLLED_FOR (int box = 0; box < BOXES; box++)
            copy_chunk(to + box * strip.tile_rows * ROW_BYTES, from + 2 * column + box * ROW_BYTES,
                       from && column + box * BOX_COLUMNS < strip.columns, cache_policy(READS_ONCE));
    }
}

// Each value is multiplied in float32 and rounded once, as if the cache had been dequantized beforehand.
INLINE void store_dequantized(int type, uint32_t to, uint2 bytes, float scale) {
    uint32_t pairs[4];
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        pairs[i] = halves_of_bytes(type, i < 2 ? bytes.x : bytes.y, i % 2);
        pairs[i] = pack_pair(TYPE, half_of_pair(EXA_FLOAT16, pairs[i], false) * scale,
                             half_of_pair(EXA_FLOAT16, pairs[i], true) * scale);
    }
    store_chunk(to, pairs);
}

INLINE void store_bands(int type, Strip strip, Row row, int first, const uint2 (*bytes)[BOXES]) {
    UNROLLED_FOR (int i = 0; i < BANDS_IN_FLIGHT; i++) {
        float scale = scale_of_band(row, first + i);
        uint32_t to = chunk_address(strip, first + i);
        UNROLLED_FOR (int box = 0; box < BOXES; box++)
            store_dequantized(type, to + box * strip.tile_rows * ROW_BYTES, bytes[i][box], scale);
    }
}

INLINE void dequantize_strip(int type, Strip strip, Row row) {
    int column = my_column();
    ROLLED_FOR (int first = 0; first < BANDS; first += BANDS_IN_FLIGHT) {
        uint2 bytes[BANDS_IN_FLIGHT][BOXES];
        UNROLLED_FOR (int i = 0; i < BANDS_IN_FLIGHT; i++) {
            Address from = row_of_band(row, first + i);
            UNROLLED_FOR (int box = 0; box < BOXES; box++)
                bytes[i][box] =
                    load_eight_bytes(from + column + box * BOX_COLUMNS,
                                     from && column + box * BOX_COLUMNS < strip.columns, cache_policy(READS_ONCE));
        }
        if (type == EXA_FLOAT8_E4M3) store_bands(EXA_FLOAT8_E4M3, strip, row, first, bytes);
        else if (type == EXA_INT8) store_bands(EXA_INT8, strip, row, first, bytes);
        else store_bands(EXA_FLOAT8_E5M2, strip, row, first, bytes);
    }
}

INLINE void move_unaligned_strip(const View *view, int bytes, Strip strip, Row row) {
    ROLLED_FOR (int n = 0; n < BANDS * BOXES; n += UNALIGNED_BANDS) {
        int first = n % BANDS, box = n / BANDS;
        uint4 x[UNALIGNED_BANDS];
        UNROLLED_FOR (int i = 0; i < UNALIGNED_BANDS; i++)
            x[i] = load_unaligned_chunk(view, bytes, row_of_band(row, first + i), my_column() + box * BOX_COLUMNS,
                                        strip.unaligned_columns);
        UNROLLED_FOR (int i = 0; i < UNALIGNED_BANDS; i++) {
            uint32_t to = chunk_address(strip, first + i) + box * strip.tile_rows * ROW_BYTES;
            uint32_t words[4] = {x[i].x, x[i].y, x[i].z, x[i].w};
            if (bytes == 1) store_dequantized(view->type, to, uint2{x[i].x, x[i].y}, scale_of_band(row, first + i));
            else store_chunk(to, words);
        }
    }
}

// Makes STRIP_ARRIVALS arrivals, whether or not copies are in flight.
INLINE void finish_strip(Barrier *full, bool copied) {
    if (copied) barrier_arrive_after_chunks(full);
    __syncwarp();
    if (lane() == 0) barrier_arrive_times(full, copied ? 1 : STRIP_ARRIVALS);
}

INLINE void move_strip(const View *view, Strip strip, Row row, Barrier *full) {
    bool copied = false;
    if (RARELY(strip.unaligned_columns)) {
        if (is_eight_bit(view->type)) move_unaligned_strip(view, 1, strip, row);
        else move_unaligned_strip(view, 2, strip, row);
    } else if (is_eight_bit(view->type)) {
        dequantize_strip(view->type, strip, row);
    } else {
        copy_strip(strip, row);
        copied = true;
    }
    finish_strip(full, copied);
}

INLINE void note_holes(uint32_t stage, int first, bool hole) {
    uint32_t holes = __ballot_sync(ALL_LANES, hole);
    if (lane() < STRIP / 8) ((uint8_t *)TILES->holes[stage])[first / 8 + lane()] = holes >> 8 * lane();
}

INLINE Row row_at(const View *view, const Scales *scales, int head, Place place) {
    if (place.batch < 0) return Row{};
    return Row{(Address)element(view, place.batch, head, place.row, 0), scale_at(scales, place.batch, head, place.row)};
}

INLINE Row query_row_at(const Params *params, const WorkTile *work_tile, int line) {
    HeadRow at = line_of_tile(params, TILING, work_tile, line);
    Place place = {at.row < work_tile->sequence.queries ? work_tile->batch : -1, work_tile->sequence.q_start + at.row};
    return row_at(&params->problem.q, &params->problem.q_scale, at.head, place);
}

// With one buffer for Q, its load must wait for the previous work tile's last scores. Two lanes take each row.
INLINE void prefetch_gathered_queries(const Params *params, const WorkTile *work_tile, int warp) {
    Address row = query_row_at(params, work_tile, warp * STRIP + lane() / 2).data;
    int bytes = params->problem.head_size * type_bytes(params->problem.q.type);
    ROLLED_FOR (int done = lane() % 2 * 128; row && done < bytes; done += 256)
        prefetch_line((const char *)row + done); // NOLINT(performance-no-int-to-ptr)
    __syncwarp();
}

INLINE void gather_queries(const Params *params, const WorkTile *work_tile, PipelineState ring, int warp) {
    const Problem *p = &params->problem;
    ROLLED_FOR (int first = warp * STRIP; first < TILE_QUERIES; first += KEY_WARPS * STRIP) {
        Strip strip = {shared_address(TILES->q[ring.stage]) + first * ROW_BYTES, TILE_QUERIES, p->head_size};
        Row row = query_row_at(params, work_tile, first + lane());
        barrier_wait(&TILES->q_empty[ring.stage], ring.phase);
        move_strip(&p->q, strip, row, &TILES->q_full[ring.stage]);
    }
}

INLINE Place place_in_step(const Problem *p, const WorkTile *work_tile, const Step *step, int key) {
    key += step->first;
    // The loop would otherwise hold all that this reads of the problem in registers.
    if (INDEXED) key = key_of_pick(p + opaque(0), &work_tile->sequence, work_tile->batch, work_tile->head, key);
    return INDEXED && key < 0 ? Place{-1, 0} : place_of_key(p, step->slab.batch, step->slab.token - step->first, key);
}

// Dequantized and unaligned rows pass through registers, which hold too few to cover memory's latency. The next step is
// usually the block before this one, so that starts for L2 now.
INLINE void prefetch_next_rows(const Problem *p, const View *view, const Step *step, int key, Strip strip) {
    if (INDEXED || step->flags & STEP_LAST || key - TILE_KEYS < step->skipped || lane() >= STRIP) return;
    Place place = place_in_step(p, NULL, step, key - TILE_KEYS);
    if (place.batch < 0) return;
    const char *row = element(view, place.batch, step->slab.head, place.row, 0);
    int bytes = strip.unaligned_columns ? strip.unaligned_columns * type_bytes(view->type) : strip.columns;
    if (strip.unaligned_columns && view->stride[COLUMN] != 1) return;
    UNROLLED_FOR (int done = 0; done < (GENERAL ? 2 * D : D); done += 128)
        if (done < bytes) prefetch_line(row + done);
}

// A strip of a step's keys or values, each lane's row of which has been looked up.
typedef struct {
    const WorkTile *work_tile;
    const Step *step;
    bool of_values;
    PipelineState ring;
    int first; // in the tile
    Place place;
    bool is_hole;
} KeyStrip;

// It waits for the buffer if it must, and notes the holes.
typedef void StripMover(const Problem *p, KeyStrip keys, Strip strip);

INLINE void move_key_strip(const Problem *p, KeyStrip keys, Strip strip) {
    const View *view = keys.of_values ? &p->v : &p->k;
    uint32_t stage = keys.ring.stage;
    Row row = row_at(view, keys.of_values ? &p->v_scale : &p->k_scale, keys.step->slab.head, keys.place);
    if (is_eight_bit(view->type) || strip.unaligned_columns)
        prefetch_next_rows(p, view, keys.step, keys.first + lane(), strip);
    if (keys.of_values) barrier_wait(&TILES->v_empty[stage], keys.ring.phase); // the producer has waited for K's
    else note_holes(stage, keys.first, keys.is_hole);
    move_strip(view, strip, row, keys.of_values ? &TILES->v_full[stage] : &TILES->k_full[stage]);
}

INLINE void gather_keys(const Params *params, KeyStrip keys, StripMover *move) {
    const Problem *p = &params->problem;
    uint32_t tile = shared_address(keys.of_values ? TILES->v[keys.ring.stage] : TILES->k[keys.ring.stage]);
    ROLLED_FOR (; keys.first < TILE_KEYS; keys.first += KEY_WARPS * STRIP) {
        int key = keys.first + lane();
        bool wanted = lane() < STRIP && key >= keys.step->skipped && key < keys.step->slab.rows;
        keys.place = wanted ? place_in_step(p, keys.work_tile, keys.step, key) : Place{-1, 0};
        keys.is_hole = (INDEXED || wanted) && keys.place.batch < 0;
        move(p, keys,
             Strip{tile + keys.first * ROW_BYTES, TILE_KEYS, keys.of_values ? p->value_size : p->head_size,
                   unaligned_columns(params, keys.of_values)});
    }
}

INLINE void gather(const Params *params, int warp, StripMover *move) {
    GIVE_UP_REGISTERS(LOADER_REGISTERS);
    bool of_values = VALUE_WARPS && warp >= KEY_WARPS;
    PipelineState ring = {0, 1}, queries = {0, 1};
    if (of_values) warp -= KEY_WARPS;
    for (uint32_t n = 0, work_tile = 0;; n++, advance(&ring, of_values ? V_STAGES : K_STAGES)) {
        const Step *step = await_step(&TILES->queues, n);
        uint32_t flags = uniform(step->flags);
        if (flags & STEP_END) break;
        work_tile += (flags & (STEP_FIRST | (int)STEP_RESUMES)) == STEP_FIRST;
        if (MLA && flags & STEP_FIRST) prefetch_gathered_queries(params, work_tile_at(work_tile - 1), warp);
        gather_keys(params, KeyStrip{work_tile_at(work_tile - 1), step, of_values, ring, warp * STRIP}, move);
        if (of_values || !(flags & STEP_FIRST)) continue;
        gather_queries(params, work_tile_at(work_tile - 1), queries, warp);
        advance(&queries, Q_STAGES);
    }
    if (!of_values)
        for (int first = warp * STRIP; first < TILE_KEYS; first += KEY_WARPS * STRIP)
            finish_strip(&TILES->k_full[ring.stage], false);
}
