// The fast form of a score function; see core/score.h. A thread's scores share few rows, keys and distances, so it
// loads each of those terms once. Every kernel adds them in one order, and so gets the same bits.
//
// Even jumping over the rarer terms costs a tenth of the time, so formed variants leave them out; see `is_simple`.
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

// Keeps an address in one piece and out of the uniform registers, so that adding an index takes one instruction.
INLINE const char *as_base(const char *address) {
    address += threadIdx.z;
    asm volatile("" : "+l"(address));
    return address;
}

INLINE const char *plane_of(const Term *term, Corner at) {
    return as_base(term->entries + at.batch * term->batch_stride + at.head * term->head_stride);
}

INLINE uint32_t load_entry(const char *plane, int stride, int last, int index) {
    return __ldca((const uint32_t *)(plane + (int64_t)max(min(index, last), 0) * stride));
}

INLINE float entry_of(const Term *term, const char *plane, uint32_t index) {
    return float_of(load_entry(plane, term->stride, term->last, index));
}

// Entries in pairs eight apart, going up or down from `first`. No lane reads outside `span`.
INLINE void load_pairs(const Term *term, Corner at, Range span, uint32_t first, int direction, int count, float *x) {
    const char *plane = plane_of(term, at);
    bool is_inside = max((uint32_t)span.begin, (uint32_t)span.end - 1) <= (uint32_t)term->last;
    if (RARELY(!uniform(is_inside && term->stride == sizeof(float)))) {
        UNROLLED_FOR (int n = 0; n < count; n++) x[n] = entry_of(term, plane, first + direction * (n / 2 * 8 + n % 2));
        return;
    }
    UNROLLED_FOR (int n = 0; n < count; n++)
        x[n] = __ldca((const float *)plane + first + direction * (n / 2 * 8 + n % 2));
}

INLINE Range span_around(uint32_t corner, int below, int above) {
    return Range{(int)(corner - below), (int)(corner + above)};
}

INLINE int place_along(bool keys, int i) { return keys == KEYS_DOWN ? line_of(i) : bit_of(i); }

// A term of this thread's rows or `keys`, as it is stored.
INLINE void load_along(const Term *term, Corner at, bool keys, float *x) {
    uint32_t corner = (uint32_t)term->offset + (keys ? at.key : at.row);
    if (term->in_tokens) corner += keys ? at.sequence->k_start : at.sequence->q_start;
    if (keys != KEYS_DOWN)
        return load_pairs(term, at, span_around(corner, 0, WIDTH), corner + first_position(), 1, POSITIONS, x);
    UNROLLED_FOR (int r = 0; r < 2; r++) x[r] = entry_of(term, plane_of(term, at), corner + first_line() + 8 * r);
}

INLINE int distance_of(int i) { return bit_of(i) + 2 - 2 * line_of(i); }

INLINE void load_distances(const Term *term, Corner at, float *x) {
    int direction = KEYS_DOWN ? 1 : -1;
    uint32_t corner = (uint32_t)term->offset + at.row - at.key;
    load_pairs(term, at, span_around(corner, KEYS_DOWN ? 15 : WIDTH - 1, KEYS_DOWN ? WIDTH : 16),
               corner + first_row() - first_key() - 8 * direction, direction, DISTANCES, x);
    if (!FORMED && RARELY(term->factor < 0))
        UNROLLED_FOR (int n = 0; n < DISTANCES; n++) x[n] = -x[n];
}

// What needs no scores.
INLINE void load_terms(const Params *params, Corner at, FormTerms *loaded) {
    const Term *terms = params->function.terms;
    *loaded = FormTerms{};
    if (terms[LINE_TERM].exists) load_along(&terms[LINE_TERM], at, KEYS_DOWN, loaded->of_lines);
    if (terms[DISTANCE_TERM].exists) load_distances(&terms[DISTANCE_TERM], at, loaded->others);
    else if (terms[POSITION_TERM].exists) load_along(&terms[POSITION_TERM], at, !KEYS_DOWN, loaded->others);
}

INLINE void multiply_by_gains(const Params *params, Corner at, float *x) {
    const Term *term = &params->function.terms[GAINS_TERM];
    if (FORMED || !RARELY(term->exists)) return;
    float gains[POSITIONS];
    load_along(term, at, false, gains);
    UNROLLED_FOR (int i = 0; i < SCORES; i++) x[i] *= gains[place_along(false, i)];
    pin(x, SCORES);
}

INLINE void add_pair_terms(const Term *terms, Corner at, float *s) {
    const Term *pair = &terms[PAIR_TERM];
    const char *plane = plane_of(pair, at);
    float rows[POSITIONS], keys[POSITIONS];
    load_along(&terms[PAIR_ROW_TERM], at, false, rows), load_along(&terms[PAIR_KEY_TERM], at, true, keys);
    UNROLLED_FOR (int i = 0; i < SCORES; i++) {
        uint32_t index = bits_of(rows[place_along(false, i)]) + bits_of(keys[place_along(true, i)]);
        s[i] = fmaf(entry_of(pair, plane, index), pair->factor, s[i]);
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
        if (!FORMED && RARELY(has_sides)) {
            UNROLLED_FOR (int n = 0; n < POSITIONS; n++) loaded.others[n] = 0;
            if (terms[POSITION_TERM].exists) load_along(&terms[POSITION_TERM], at, !KEYS_DOWN, loaded.others);
        }
    }
    if (has_sides || gain != 1) {
        UNROLLED_FOR (int r = 0; r < 2; r++) loaded.of_lines[r] *= terms[LINE_TERM].factor; // a sign
        UNROLLED_FOR (int i = 0; i < SCORES; i++)
            s[i] = fmaf(s[i], gain,
                        fmaf(loaded.others[bit_of(i)], terms[POSITION_TERM].factor, loaded.of_lines[line_of(i)]));
        pin(s, SCORES);
    }
    if (!FORMED && RARELY(terms[PAIR_TERM].exists)) add_pair_terms(terms, at, s);
    pin(s, SCORES);
}

// Multiplies by the form's derivative.
INLINE void follow_slope(const Params *params, Corner at, float *dp) {
    multiply_by_gains(params, at, dp);
    if (params->function.slope == 1) return;
    UNROLLED_FOR (int i = 0; i < SCORES; i++) dp[i] *= params->function.slope;
    pin(dp, SCORES);
}
