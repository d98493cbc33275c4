// The fast form of a score function; see core/score.h. A thread's scores share few rows, keys and distances, so it
// loads each of those terms once. Every kernel adds them in one order, and so gets the same bits.
#pragma once

#include "kernels/fragment/fragment.cuh"

enum { POSITIONS = SCORES / 2, DISTANCES = POSITIONS + 2 };
enum { LINE_TERM = KEYS_DOWN ? KEY_TERM : ROW_TERM, POSITION_TERM = KEYS_DOWN ? ROW_TERM : KEY_TERM };

typedef struct {
    float of_lines[2];
    float others[DISTANCES]; // of the distances if there are such terms, else of the positions
} FormTerms;

// Where lines mix heads, the function is interpreted instead.
INLINE bool has_form(const Params *params) { return FORMED || (SCORED && !DECODES && params->function.has_form); }

INLINE const char *plane_of(const Term *term, Corner at) {
    return term->entries + at.batch * term->batch_stride + at.head * term->head_stride;
}

INLINE uint32_t entry_of(const Term *term, const char *plane, uint32_t index) {
    return __ldca((const uint32_t *)(plane + (int64_t)max(min((int)index, term->last), 0) * term->stride));
}

INLINE int count_along(bool keys) { return keys == KEYS_DOWN ? 2 : POSITIONS; }
INLINE int place_along(bool keys, int i) { return keys == KEYS_DOWN ? line_of(i) : bit_of(i); }

// A term of this thread's rows or `keys`, as it is stored.
INLINE void load_along(const Term *term, Corner at, bool keys, uint32_t *x) {
    const char *plane = plane_of(term, at);
    uint32_t first = (uint32_t)term->offset + (keys ? at.key + first_key() : at.row + first_row());
    if (term->in_tokens) first += keys ? at.sequence->k_start : at.sequence->q_start;
    UNROLLED_FOR (int n = 0; n < count_along(keys); n++)
        x[n] = entry_of(term, plane, first + (keys == KEYS_DOWN ? 8 * n : n / 2 * 8 + n % 2));
}

// Zeros if there is no such term.
INLINE void load_summands(const Term *term, Corner at, bool keys, float *x) {
    uint32_t bits[POSITIONS] = {};
    if (term->exists) load_along(term, at, keys, bits);
    UNROLLED_FOR (int n = 0; n < count_along(keys); n++) x[n] = float_of(bits[n]) * term->factor;
}

INLINE int distance_of(int i) { return bit_of(i) + 2 - 2 * line_of(i); }

INLINE void load_distances(const Term *term, Corner at, float *x) {
    const char *plane = plane_of(term, at);
    uint32_t first = (uint32_t)term->offset + (at.row + first_row()) - (at.key + first_key());
    UNROLLED_FOR (int n = 0; n < DISTANCES; n++)
        x[n] = float_of(entry_of(term, plane, first + (KEYS_DOWN ? 1 : -1) * (n / 2 * 8 + n % 2 - 8))) * term->factor;
}

// What needs no scores.
INLINE void load_terms(const Params *params, Corner at, FormTerms *loaded) {
    const Term *terms = params->function.terms;
    *loaded = FormTerms{};
    load_summands(&terms[LINE_TERM], at, KEYS_DOWN, loaded->of_lines);
    if (terms[DISTANCE_TERM].exists) load_distances(&terms[DISTANCE_TERM], at, loaded->others);
    else load_summands(&terms[POSITION_TERM], at, !KEYS_DOWN, loaded->others);
}

INLINE void multiply_by_gains(const Params *params, Corner at, float *x) {
    const Term *term = &params->function.terms[GAINS_TERM];
    if (!RARELY(term->exists)) return;
    uint32_t gains[POSITIONS];
    load_along(term, at, false, gains);
    UNROLLED_FOR (int i = 0; i < SCORES; i++) x[i] *= float_of(gains[place_along(false, i)]);
    pin(x, SCORES);
}

INLINE void add_pair_terms(const Term *terms, Corner at, float *s) {
    const Term *pair = &terms[PAIR_TERM];
    const char *plane = plane_of(pair, at);
    uint32_t rows[POSITIONS], keys[POSITIONS];
    load_along(&terms[PAIR_ROW_TERM], at, false, rows), load_along(&terms[PAIR_KEY_TERM], at, true, keys);
    UNROLLED_FOR (int i = 0; i < SCORES; i++) {
        uint32_t index = rows[place_along(false, i)] + keys[place_along(true, i)];
        s[i] = fmaf(float_of(entry_of(pair, plane, index)), pair->factor, s[i]);
    }
}

INLINE void apply_form(const Params *params, Corner at, FormTerms loaded, float *s) {
    const Term *terms = params->function.terms;
    bool has_sides = terms[ROW_TERM].exists || terms[KEY_TERM].exists;
    float gain = params->function.to_score * params->function.slope;
    multiply_by_gains(params, at, s);
    if (terms[DISTANCE_TERM].exists) {
        UNROLLED_FOR (int i = 0; i < SCORES; i++) s[i] = fmaf(s[i], gain, loaded.others[distance_of(i)]);
        pin(s, SCORES);
        gain = 1;
        if (has_sides) load_summands(&terms[POSITION_TERM], at, !KEYS_DOWN, loaded.others);
    }
    if (has_sides || gain != 1) {
        UNROLLED_FOR (int i = 0; i < SCORES; i++)
            s[i] = fmaf(s[i], gain, __fadd_rn(loaded.of_lines[line_of(i)], loaded.others[bit_of(i)]));
        pin(s, SCORES);
    }
    if (terms[PAIR_TERM].exists) add_pair_terms(terms, at, s);
    pin(s, SCORES);
}

// Multiplies by the form's derivative.
INLINE void follow_slope(const Params *params, Corner at, float *dp) {
    multiply_by_gains(params, at, dp);
    if (params->function.slope == 1) return;
    UNROLLED_FOR (int i = 0; i < SCORES; i++) dp[i] *= params->function.slope;
    pin(dp, SCORES);
}
