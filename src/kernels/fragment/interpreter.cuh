// Runs a score function's programs over a fragment; see core/score.h. Registers cannot be indexed, so it takes some of
// a thread's scores at a time, and turns the rest past them. The scores and the previous result stay in registers, and
// slots lie in local memory.
#pragma once

#include "kernels/fragment/masking.cuh"
#include "kernels/fragment/score_form.cuh"

// A backward pass has fewer registers to spare, and longer programs.
enum { AT_ONCE = BACKWARD || SCORES < 16 ? 8 : 16, SLOTS = BACKWARD ? MOST_SLOTS : MOST_SLOTS / 2 };

typedef uint4 Slot[AT_ONCE / 4];

// What an instruction may read.
typedef struct {
    uint32_t scores[AT_ONCE], previous[AT_ONCE];
    Slot *slots;
} Values;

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

// `x` may be the previous result itself.
INLINE void fetch_operand(const Values *values, uint32_t source, uint32_t constant, uint32_t *x) {
    if (source == THE_PREVIOUS) {
        UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) x[e] = values->previous[e];
    } else if (source < MOST_SLOTS) {
        UNROLLED_FOR (int e = 0; e < AT_ONCE; e += 4) {
            uint4 four = values->slots[source][e / 4];
            x[e] = four.x, x[e + 1] = four.y, x[e + 2] = four.z, x[e + 3] = four.w;
        }
    } else {
        UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) x[e] = source == THE_SCORE ? values->scores[e] : constant;
    }
    UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) x[e] = opaque(x[e]); // or its uses are copied into each branch
}

// The picks' keys take a loop of their own, which keeps the code small.
INLINE void visit_picks(const Problem *p, const Sites *sites, Instruction now, uint32_t *x) {
    uint4 room[AT_ONCE / 4];
    uint32_t *found = (uint32_t *)IN_LOCAL_MEMORY(room);
    UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) found[e] = x[e];
    ROLLED_FOR (int e = 0; e < AT_ONCE; e++) {
        Site site = site_of(p, sites, e);
        found[e] = now.code == LOOKUP_CODE ? look_up(&p->score->lookups[now.constant], site, found[e])
                                           : place_at(site, now.constant);
    }
    __syncwarp();
    UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) x[e] = found[e];
}

// Places and indices move evenly with the query and the key, from those of each line's `first` score.
INLINE void spread_evenly(const uint32_t *first, int per_query, int per_key, uint32_t *x) {
    UNROLLED_FOR (int e = 0; e < AT_ONCE; e++)
        x[e] = first[line_of(e)] + position_of(e) * (KEYS_DOWN ? per_query : per_key);
}

INLINE void find_places(const Problem *p, const Sites *sites, uint32_t operation, uint32_t *x) {
    uint32_t first[2] = {(uint32_t)place_at(site_of(p, sites, 0), operation),
                         (uint32_t)place_at(site_of(p, sites, 2), operation)};
    spread_evenly(first, operation == EXA_OP_QUERY || operation == EXA_OP_QUERY_TOKEN,
                  operation == EXA_OP_KEY || operation == EXA_OP_KEY_TOKEN, x);
}

INLINE void look_up_all(const Problem *p, const Sites *sites, Lookup lookup, uint32_t *x) {
    const char *planes[2];
    uint32_t first[2];
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        Site site = site_of(p, sites, 2 * r);
        planes[r] = as_base(lookup.table.data + sizeof(float) * index_of(&lookup.table, site.batch, site.head, 0, 0));
        first[r] = (uint32_t)lookup_index(&lookup, site, 0);
    }
    if (uniform(lookup.along != ALONG_VALUE))
        spread_evenly(first, lookup.along & ALONG_QUERY, (lookup.along == ALONG_KEY) - (lookup.along == ALONG_DISTANCE),
                      x);
    int stride = (int)lookup.table.stride[COLUMN] * sizeof(float);
    UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) x[e] = load_entry(planes[line_of(e)], stride, lookup.entries - 1, x[e]);
}

#define APPLY_TO_ALL(name, result)                                                                                     \
    case name##_CODE:                                                                                                  \
        UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) x[e] = apply_operation(name##_CODE, x[e], b[e]);                    \
        break;

INLINE void run_instruction(const Problem *p, const Sites *sites, Instruction now, Values *values) {
    uint32_t b[AT_ONCE] = {}, *x = values->previous, takes_a = 0;
    if (now.c != NOWHERE) {
        uint32_t c[AT_ONCE];
        fetch_operand(values, now.c, now.constant, c);
        UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) takes_a += min(c[e], 1U) << e;
    }
    if (now.b != NOWHERE) fetch_operand(values, now.b, now.constant, b);
    if (now.a != NOWHERE && now.a != THE_PREVIOUS) fetch_operand(values, now.a, now.constant, x);
    if (now.code < LOOKUP_CODE) switch (now.code) {
            EACH_OPERATION(APPLY_TO_ALL)
        default: UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) x[e] = takes_a >> e & 1 ? x[e] : b[e];
        }
    else if (INDEXED) visit_picks(p, sites, now, x);
    else if (now.code == PLACE_CODE) find_places(p, sites, now.constant, x);
    else look_up_all(p, sites, p->score->lookups[now.constant], x);
    if (now.to != NOWHERE)
        UNROLLED_FOR (int e = 0; e < AT_ONCE; e += 4)
            values->slots[now.to][e / 4] = make_uint4(x[e], x[e + 1], x[e + 2], x[e + 3]);
}

// Each lane keeps one of a program's instructions, from the `first` on.
INLINE uint2 load_instructions(const Score *score, Program program, int first) {
    return __ldca((const uint2 *)score->instructions + min(first + lane(), program.end - 1));
}

INLINE Instruction instruction_of_lane(uint2 kept, int n) {
    Instruction instruction;
    uint2 words = {__shfl_sync(ALL_LANES, kept.x, n), __shfl_sync(ALL_LANES, kept.y, n)};
    memcpy(&instruction, &words, sizeof instruction);
    return instruction;
}

// Drops the first scores, and puts their results last.
INLINE void turn_scores(float *s, const uint32_t *results) {
    UNROLLED_FOR (int i = AT_ONCE; i < SCORES; i++) s[i - AT_ONCE] = s[i];
    UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) s[SCORES - AT_ONCE + e] = float_of(results[e]);
}

// Replaces the scores with the program's first result. A second that is kept goes to `other` in local memory.
INLINE void interpret(const Params *params, Corner at, Program program, float *s, SecondResult second, float *other) {
    const Problem *p = &params->problem;
    Slot slots[SLOTS];
    Sites sites = sites_of(at);
    uint2 first = load_instructions(p->score, program, program.first);
    ROLLED_FOR (int done = 0; done < SCORES; done += AT_ONCE) {
        Values values = {{}, {}, slots};
        uint32_t *x = values.previous, y[AT_ONCE] = {};
        UNROLLED_FOR (int e = 0; e < AT_ONCE; e++) values.scores[e] = bits_of(s[e] * params->function.to_score);
        uint2 kept = first;
        ROLLED_FOR (int n = 0; n < program.end - program.first; n++) {
            if (n && n % 32 == 0) kept = load_instructions(p->score, program, program.first + n);
            run_instruction(p, &sites, instruction_of_lane(kept, n % 32), &values);
        }
        if (second != NO_SECOND) fetch_operand(&values, program.second, 0, y);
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
