// Runs a score function's programs over a fragment; see core/score.h. Registers cannot be indexed, so it takes some of
// a thread's scores at a time, and turns the rest past them. A result stays in registers for the next instruction, and
// slots lie in local memory.
#pragma once

#include "kernels/fragment/masking.cuh"

// A backward pass has fewer registers to spare, and longer programs.
enum { AT_ONCE = BACKWARD || SCORES < 16 ? 8 : 16, SLOTS = BACKWARD ? MOST_SLOTS : MOST_SLOTS / 2 };

typedef uint4 Slot[AT_ONCE / 4];

// What becomes of a program's second result.
typedef enum { NO_SECOND, SECOND_MULTIPLIES, SECOND_IS_KEPT } SecondResult;

// Where a thread's scores lie, from some of them on.
typedef struct {
    Corner at;
    Lines lines;
    int key;
} Sites;

INLINE Sites sites_of(Corner at) { return Sites{at, lines_of(at), at.key + first_key()}; }

// `i` need not be a constant.
INLINE Site site_of(const Problem *p, const Sites *sites, int i) {
    const Corner *at = &sites->at;
    const Lines *lines = &sites->lines;
    bool is_second = DECODES && line_of(i);
    int key = sites->key + key_of(i);
    return Site{at->batch,
                is_second ? lines->head[1] : lines->head[0],
                is_second ? lines->row[1] : lines->row[0] + (DECODES ? 0 : row_of(i)),
                INDEXED ? max(key_of_pick(p, at->sequence, at->batch, at->head, key), 0) : key,
                at->sequence->q_start,
                at->sequence->k_start};
}

INLINE void store_slot(Slot slot, const uint32_t *x) {
    UNROLLED_FOR (int e = 0; e < AT_ONCE; e += 4) slot[e / 4] = make_uint4(x[e], x[e + 1], x[e + 2], x[e + 3]);
}

// `x` holds the previous result on entry. The last slot has the scores.
INLINE void fetch_operand(const Slot *slots, uint32_t source, uint32_t constant, uint32_t *x) {
    if (source == THE_CONSTANT)
        UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) x[e] = constant;
    if (source >= MOST_SLOTS && source != THE_SCORE) return;
    UNROLLED_FOR (int e = 0; e < AT_ONCE; e += 4) {
        uint4 four = slots[min(source, (uint32_t)SLOTS)][e / 4];
        x[e] = four.x, x[e + 1] = four.y, x[e + 2] = four.z, x[e + 3] = four.w;
    }
}

// The picks' keys take a loop of their own, which keeps the code small.
INLINE void visit_sites(const Problem *p, const Sites *sites, Instruction now, uint32_t *x) {
    const Lookup *lookup = &p->score->lookups[now.code == LOOKUP_CODE ? now.constant : 0];
    if (INDEXED) {
        uint32_t room[AT_ONCE], *found = IN_LOCAL_MEMORY(room);
        UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) found[e] = x[e];
        ROLLED_FOR (int e = 0; e < AT_ONCE; e++) {
            Site site = site_of(p, sites, e);
            found[e] = now.code == LOOKUP_CODE ? look_up(lookup, site, found[e]) : place_at(site, now.constant);
        }
        __syncwarp();
        UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) x[e] = found[e];
        return;
    }
    if (now.code == PLACE_CODE) {
        UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) x[e] = place_at(site_of(p, sites, e), now.constant);
        return;
    }
    Lookup own = *lookup;
    if (uniform(own.along != ALONG_VALUE))
        UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) x[e] = (uint32_t)lookup_index(&own, site_of(p, sites, e), 0);
    UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) {
        int64_t index = index_of(&own.table, sites->at.batch, site_of(p, sites, e).head, 0, 0) +
                        (uint32_t)max(min((int)x[e], own.entries - 1), 0) * own.table.stride[COLUMN];
        x[e] = __ldca((const uint32_t *)own.table.data + index);
    }
}

#define APPLY_TO_ALL(name, result)                                                                                     \
    case name##_CODE:                                                                                                  \
        UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) x[e] = apply_operation(name##_CODE, x[e], b[e]);                    \
        break;

INLINE void run_instruction(const Problem *p, const Sites *sites, Instruction now, Slot *slots, uint32_t *x) {
    uint32_t b[AT_ONCE], takes_b = 0;
    if (now.code == SELECT_CODE) {
        UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) b[e] = x[e];
        fetch_operand(slots, now.c, now.constant, b);
        UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) takes_b |= b[e] ? 0 : 1U << e;
    }
    UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) b[e] = x[e];
    fetch_operand(slots, now.b, now.constant, b), fetch_operand(slots, now.a, now.constant, x);
    switch (now.code) {
        EACH_OPERATION(APPLY_TO_ALL)
    case SELECT_CODE:
        UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) x[e] = takes_b >> e & 1 ? b[e] : x[e];
        break;
    default: visit_sites(p, sites, now, x);
    }
    if (now.to != NOWHERE) store_slot(slots[now.to], x);
}

INLINE uint2 load_instruction(const Score *score, int n) { return __ldca((const uint2 *)score->instructions + n); }

INLINE Instruction agree_on(uint2 words) {
    Instruction instruction;
    words.x = uniform(words.x);
    memcpy(&instruction, &words, sizeof instruction);
    return instruction;
}

// Drops the first scores, and puts their results last.
INLINE void turn_scores(float *s, const uint32_t *results) {
    UNROLLED_FOR (int i = 0; i < SCORES; i++)
        s[i] = i + AT_ONCE < SCORES ? s[i + AT_ONCE] : float_of(results[i % AT_ONCE]);
}

// Replaces the scores with the program's first result. A second that is kept goes to `other` in local memory.
INLINE void interpret(const Params *params, Corner at, Program program, float *s, SecondResult second, float *other) {
    const Problem *p = &params->problem;
    Slot slots[SLOTS + 1];
    Sites sites = sites_of(at);
    uint2 first = load_instruction(p->score, program.first);
    ROLLED_FOR (int done = 0; done < SCORES; done += AT_ONCE) {
        uint32_t x[AT_ONCE], y[AT_ONCE] = {};
        UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) x[e] = bits_of(s[e] * params->function.to_score);
        store_slot(slots[SLOTS], x);
        uint2 next = first;
        ROLLED_FOR (int n = program.first; n < program.end; n++) {
            Instruction now = agree_on(next);
            next = load_instruction(p->score, min(n + 1, program.end - 1));
            run_instruction(p, &sites, now, slots, x);
        }
        if (second != NO_SECOND) fetch_operand(slots, program.second, 0, y);
        if (second == SECOND_IS_KEPT)
            UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) other[done + e] = float_of(y[e]);
        if (second == SECOND_MULTIPLIES) {
            // What the function hides, or makes of a row past the end, may have any slope.
            UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) {
                if (!INDEXED && site_of(p, &sites, e).query >= at.sequence->queries) x[e] = bits_of(-INFINITY);
                y[e] = float_of(x[e]) == -INFINITY ? 0 : bits_of(other[e] * float_of(y[e]));
            }
            turn_scores(other, y);
        }
        turn_scores(s, x);
        if (KEYS_DOWN) sites.lines.row[0] += 2 * AT_ONCE;
        else sites.key += 2 * AT_ONCE;
    }
}
