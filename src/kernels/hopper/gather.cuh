// The loading warps. They follow the leader's steps; some bring the keys and the queries, the others the values.
#pragma once

#include "kernels/hopper/strips.cuh"

INLINE Row row_at(const View *view, const Scales *scales, int head, Place place) {
    if (place.batch < 0) return Row{};
    return Row{(Address)element(view, place.batch, head, place.row, 0), scale_at(scales, place.batch, head, place.row)};
}

INLINE void gather_queries(const Work *work, const Item *item, Ring ring, int warp) {
    const Problem *p = &work->problem;
    ROLLED_FOR (int first = warp * STRIP; first < TILE_QUERIES; first += KEY_WARPS * STRIP) {
        uint32_t line = item->first + first + lane(), group = PACKS_HEADS ? work->group : 1;
        int token = line / group;
        Place place = {token < item->sequence.queries ? item->batch : -1, item->sequence.q_start + token};
        Strip strip = {shared_address(TILES->q[ring.stage]) + first * ROW_BYTES, TILE_QUERIES, p->head_size};
        Row row = row_at(&p->q, &p->q_scale, item->head * group + line % group, place);
        barrier_wait(&TILES->q_free[ring.stage], ring.parity);
        move_strip(&p->q, strip, row, &TILES->q_full[ring.stage]);
    }
}

INLINE Place place_in_step(const Problem *p, const Step *step, int key) {
    return place_of_key(p, step->slab.batch, step->slab.token - step->first, step->first + key);
}

// Widened and loose rows pass through registers, which hold too few to cover memory's latency. The next step is usually
// the block before this one, so that starts for L2 now.
INLINE void prefetch_next_rows(const Problem *p, const View *view, const Step *step, int key, Strip strip) {
    if (step->flags & STEP_LAST || key - TILE_KEYS < step->skipped || lane() >= STRIP) return;
    Place place = place_in_step(p, step, key - TILE_KEYS);
    if (place.batch < 0) return;
    const char *row = element(view, place.batch, step->slab.head, place.row, 0);
    int bytes = strip.loose_columns ? strip.loose_columns * type_bytes(view->type) : strip.columns;
    if (strip.loose_columns && view->stride[COLUMN] != 1) return;
    UNROLLED_FOR (int done = 0; done < (GENERAL ? 2 * D : D); done += 128)
        if (done < bytes) prefetch_line(row + done);
}

INLINE void note_holes(uint32_t stage, int first, bool hole) {
    uint32_t holes = __ballot_sync(ALL_LANES, hole);
    if (lane() < STRIP / 8) ((uint8_t *)TILES->holes[stage])[first / 8 + lane()] = holes >> 8 * lane();
}

INLINE void gather_keys(const Work *work, const Step *step, bool of_values, Ring ring, int warp) {
    const Problem *p = &work->problem;
    const View *view = of_values ? &p->v : &p->k;
    uint32_t tile = shared_address(of_values ? TILES->v[ring.stage] : TILES->k[ring.stage]);
    ROLLED_FOR (int first = warp * STRIP; first < TILE_KEYS; first += KEY_WARPS * STRIP) {
        int key = first + lane();
        bool wanted = lane() < STRIP && key >= step->skipped && key < step->slab.rows;
        Place place = wanted ? place_in_step(p, step, key) : Place{-1, 0};
        Row row = row_at(view, of_values ? &p->v_scale : &p->k_scale, step->slab.head, place);
        Strip strip = {tile + first * ROW_BYTES, TILE_KEYS, of_values ? p->value_size : p->head_size,
                       loose_columns(work, of_values)};
        if (is_eight_bit(view->type) || strip.loose_columns) prefetch_next_rows(p, view, step, key, strip);
        if (of_values)
            barrier_wait(&TILES->v_free[ring.stage], ring.parity); // the leader has waited for the keys' buffer
        else note_holes(ring.stage, first, wanted && place.batch < 0);
        move_strip(view, strip, row, of_values ? &TILES->v_full[ring.stage] : &TILES->k_full[ring.stage]);
    }
}

INLINE void gather(const Work *work, int warp) {
    GIVE_UP_REGISTERS(LOADER_REGISTERS);
    bool of_values = VALUE_WARPS && warp >= KEY_WARPS;
    Ring ring = {0, 1}, queries = {0, 1};
    if (of_values) warp -= KEY_WARPS;
    for (uint32_t n = 0, item = 0;; n++, advance(&ring, of_values ? V_STAGES : K_STAGES)) {
        const Step *step = await_step(&TILES->queues, n);
        uint32_t flags = uniform(step->flags);
        if (flags & STEP_END) break;
        gather_keys(work, step, of_values, ring, warp);
        if (of_values || !(flags & STEP_FIRST)) continue;
        item += !(flags & STEP_RESUMES);
        gather_queries(work, item_at(item - 1), queries, warp);
        advance(&queries, Q_STAGES);
    }
    if (!of_values)
        for (int first = warp * STRIP; first < TILE_KEYS; first += KEY_WARPS * STRIP)
            finish_strip(&TILES->k_full[ring.stage], false);
}
