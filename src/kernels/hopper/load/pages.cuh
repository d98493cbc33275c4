// Pages by TMA. The pool's map has the page as its batch axis, so a step's keys are a box from each of some pages, and
// the consumers are those of any other call. One warp brings the keys and one the values.
#pragma once

#include "kernels/hopper/query_tiles.cuh"

INLINE bool has_pages(const Params *params) { return TAKES_PAGES && present(&params->problem.page_table); }

// Lane n looks up the n-th box. Its page is -1 if nothing of it is wanted, and -2 if it lies outside the pool.
INLINE Place find_box(const Arguments *a, const Step *step) {
    int first = lane() * a->k.box_lines;
    if (first >= step->slab.rows || first + a->k.box_lines <= step->skipped) return Place{-1, 0};
    Place place = place_of_key(&a->params.problem, step->slab.batch, 0, step->first + first);
    return Place{place.batch < 0 ? -2 : place.batch, place.row};
}

// Whatever has no page arrives as zeros, so that the barrier always expects the same bytes.
INLINE void load_any_boxes(char *to, int boxes, const InputMap *input, const Step *step, const Place *places,
                           Barrier *full) {
    int rows = input->box_lines;
    ROLLED_FOR (int first = 0; first < TILE_KEYS; places++, first += rows) {
        Slab slab = {places->batch, step->slab.head, places->row,
                     places->batch < 0 ? 0 : min(step->slab.rows - first, rows)};
        load_rows(to + first * ROW_BYTES, TILE_KEYS, rows, Range{0, boxes}, input, slab, full);
    }
}

// The usual step. One thread issues all of its boxes within a step's time, so each must take few instructions.
INLINE void load_whole_boxes(char *to, int boxes, const InputMap *input, int head, const Place *places, Barrier *full) {
    int rows = input->box_lines;
    Place next = places[0];
    ROLLED_FOR (uint32_t room = shared_address(to), end = room + TILE_KEYS * ROW_BYTES; room < end;
                room += rows * ROW_BYTES) {
        Slab slab = {next.batch, head, next.row, rows};
        next = *++places;
        UNROLLED_FOR (int box = 0; box < boxes; box++)
            load_box(room + box * TILE_KEYS * ROW_BYTES, &input->map.encoded, slab, box, full);
    }
}

INLINE void load_boxes(char *to, int boxes, const InputMap *input, const Step *step, const Place *places, bool is_whole,
                       Barrier *full) {
    int head = uniform(step->slab.head);
    if (!elected()) return;
    if (RARELY(!is_whole || input->map.boxes < boxes)) load_any_boxes(to, boxes, input, step, places, full);
    else load_whole_boxes(to, boxes, input, head, places, full);
}

// A page outside the pool holds no keys.
INLINE void note_missing_pages(const Arguments *a, Step *step, uint32_t stage, Place mine) {
    uint32_t missing = __ballot_sync(ALL_LANES, mine.batch == -2);
    if (lane() < TILE_KEYS / 8)
        ((uint8_t *)TILES->holes[stage])[lane()] = -(missing >> (8 * lane() >> highest_bit(a->k.box_lines)) & 1);
    if (missing && lane() == 0) step->flags |= STEP_EDGE;
    __syncwarp();
}

// The producer has waited for the keys' buffer.
INLINE void follow_with_pages(const Arguments *a, bool of_values) {
    PipelineState ring = {0, 1};
    for (uint32_t n = 0;; n++, advance(&ring, of_values ? V_STAGES : K_STAGES)) {
        Step *step = (Step *)await_step(&TILES->queues, n);
        uint32_t flags = uniform(step->flags);
        if (flags & STEP_END) return;
        Place mine = FP8 && of_values && flags & STEP_NO_VALUES ? Place{-1, 0} : find_box(a, step);
        Place *places = TILES->pages[of_values];
        if (lane() < TILE_KEYS / 8) places[lane()] = mine;
        bool is_whole = __all_sync(ALL_LANES, step->slab.rows == TILE_KEYS &&
                                                  (mine.batch >= 0 || lane() * a->k.box_lines >= TILE_KEYS));
        __syncwarp();
        Barrier *full = of_values ? &TILES->v_full[ring.stage] : &TILES->k_full[ring.stage];
        if (of_values) {
            barrier_wait(&TILES->v_empty[ring.stage], ring.phase);
            load_boxes(TILES->v[ring.stage], VALUE_BOXES << HALVES, &a->v, step, places, is_whole, full);
        } else {
            load_boxes(TILES->k[ring.stage], BOXES, &a->k, step, places, is_whole, full);
            if (WIDENS) load_boxes(TILES->k[ring.stage] + KEY_TILE_BYTES, BOXES, &a->v, step, places, is_whole, full);
            __syncwarp();
            note_missing_pages(a, step, ring.stage, mine);
        }
        __syncwarp();
        if (elected()) barrier_expect(full, of_values ? sizeof TILES->v[0] : KEY_STAGE_BYTES);
    }
}
