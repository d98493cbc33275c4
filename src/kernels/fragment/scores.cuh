// The options that change scores. General variants test each at run time.
#pragma once

#include "kernels/fragment/interpreter.cuh"
#include "kernels/fragment/masking.cuh"
#include "kernels/fragment/score_form.cuh"
#include "kernels/ptx/mma.cuh"

// What can be had before the scores arrive, while the tensor cores work on them.
typedef struct {
    Bits survivors;            // backward only
    uint32_t shifted;          // likewise; see Signals
    uint32_t bias[SCORES / 2]; // pairs along the keys
    FormTerms terms;           // if FORMED
} Early;

INLINE bool has_cap(const Params *params) { return MAY_CAP && (!GENERAL || params->problem.softcap != 0); }

INLINE bool bias_comes_early(const Params *params, Corner at) {
    if (DECODES || (GATHERS && !PORTABLE) || TANGENT) return false; // lines mix heads, or the registers are taken
    return params->scoring.bias_in_pairs && at.key + (KEYS_DOWN ? 16 : WIDTH) <= at.sequence->keys &&
           at.row < at.sequence->queries;
}

// Register i gets the 8 x 8 square that holds scores 2 i and 2 i + 1, with queries down. Rows past the end repeat the
// last one.
INLINE void load_bias_pairs(const View *bias, Corner at, uint32_t *pairs) {
    const uint16_t *corner = (const uint16_t *)bias->data + index_of(bias, at.batch, at.head, at.sequence->q_start, 0) +
                             at.key + first_position();
    int row = at.row + first_line(), last = at.sequence->queries - 1;
    UNROLLED_FOR (int i = 0; i < SCORES / 2; i++)
        pairs[i] =
            __ldca((const uint32_t *)(corner + min(row + row_of(2 * i), last) * bias->stride[ROW] + key_of(2 * i)));
}

INLINE void start_early(const Params *params, Corner at, Early *early) {
    if (!GENERAL && !FORMED) return;
    *early = Early{}; // left unset, its registers would count as in use all through the loop
    if (FORMED) load_terms(params, at, &early->terms);
    else if (bias_comes_early(params, at)) load_bias_pairs(&params->problem.bias, at, early->bias);
    if (BACKWARD && params->scoring.recounts) early->shifted = params->row_blocks.signals->shifted;
    if (BACKWARD && has_dropout(params)) early->survivors = survivor_bits(&params->problem, at);
}

INLINE void add_bias_pairs(float *s, const uint32_t *pairs) {
    UNROLLED_FOR (int i = 0; i < SCORES / 2; i++) {
        uint32_t pair = KEYS_DOWN ? transpose_8x8(pairs[i]) : pairs[i];
        s[2 * i] += half_of_pair(TYPE, pair, false), s[2 * i + 1] += half_of_pair(TYPE, pair, true);
    }
}

// Any strides, and any place. Positions outside the sequence repeat the last ones.
INLINE void add_bias_elements(View bias, int type, Corner at, float *s) {
    Lines lines = lines_of(at);
    int last_row = at.sequence->queries - 1, key = at.key + first_key(), last_key = at.sequence->keys - 1;
    int64_t corner = index_of(&bias, at.batch, 0, at.sequence->q_start, 0);
    UNROLLED_FOR (int i = 0; i < SCORES; i++) {
        // The branch also keeps ptxas from computing all the addresses at once, which would spill.
        if (i % 16 == 0 && (KEYS_DOWN ? at.row + row_of(i) > last_row : at.key + key_of(i) > last_key)) return;
        int64_t index = corner + index_of(&bias, 0, head_in(lines, i), min(row_in(lines, i), last_row),
                                          min(key + key_of(i), last_key));
        if (type == EXA_FLOAT32) s[i] += __ldca((const float *)bias.data + index);
        else s[i] += half_of_pair(bias.type, __ldca((const uint16_t *)bias.data + index), false);
    }
}

INLINE void add_any_bias(const View *bias, Corner at, float *s) {
    if (at.sequence->queries == 0 || at.sequence->keys == 0) return;
    if (bias->type == EXA_FLOAT32) add_bias_elements(*bias, EXA_FLOAT32, at, s);
    else add_bias_elements(*bias, EXA_BFLOAT16, at, s); // or float16
}

INLINE void add_bias(const Params *params, Corner at, const Early *early, float *s) {
    if (BIASED || bias_comes_early(params, at)) add_bias_pairs(s, early->bias);
    else add_any_bias(&params->problem.bias, at, s);
}

INLINE void add_alibi(const View *alibi, Corner at, float *s) {
    Lines lines = lines_of(at);
    float slopes[2], behind[2];
    UNROLLED_FOR (int r = 0; r < 1 + DECODES; r++) {
        slopes[r] = load_float(alibi, index_of(alibi, at.batch, lines.head[r], 0, 0));
        behind[r] = (float)((int64_t)at.sequence->offset + (lines.row[r] - at.key - first_key()));
    }
    UNROLLED_FOR (int i = 0; i < SCORES; i++) {
        int r = DECODES ? line_of(i) : 0, rows_further = DECODES ? 0 : row_of(i);
        s[i] = fmaf(-slopes[r], fabsf(behind[r] + (rows_further - key_of(i))), s[i]);
    }
}

// A bias of -inf replaces even a NaN. Other kernels leave that to the rescue, which these results lack.
enum { REPLACES_BY_BIAS = SCORED && (int)PASS >= BACKWARD_INDEXED_PASS };
INLINE float with_bias(float score, float bias) { return REPLACES_BY_BIAS && bias == -INFINITY ? bias : score + bias; }

// Both, where each position has a key of its own.
INLINE void move_picked_scores(const Problem *p, Corner at, float *s) {
    if ((!present(&p->alibi) && !present(&p->bias)) || at.sequence->keys == 0) return;
    float room[SCORES], *moved = IN_LOCAL_MEMORY(room);
    int row = at.sequence->queries - 1;
    UNROLLED_FOR (int i = 0; i < SCORES; i++) moved[i] = s[i];
    ROLLED_FOR (int i = 0; i < SCORES; i++) {
        int key = picked_key_of(p, at, i), head = picking_head_of(at, i);
        if (present(&p->alibi))
            moved[i] = fmaf(-load_float(&p->alibi, index_of(&p->alibi, at.batch, head, 0, 0)),
                            fabsf((float)((int64_t)at.sequence->offset + row - key)), moved[i]);
        if (present(&p->bias))
            moved[i] = with_bias(
                moved[i], load_float(&p->bias, index_of(&p->bias, at.batch, head, at.sequence->q_start + row, key)));
    }
    __syncwarp();
    UNROLLED_FOR (int i = 0; i < SCORES; i++) s[i] = moved[i];
}

INLINE float cap_score(float x) { return (int)TYPE == EXA_FLOAT32 ? tanhf(x) : fast_tanh(x); }

INLINE void cap_products(const Params *params, float *s) {
    if (!has_cap(params)) return;
    WEAVE(s[i] *= params->scoring.before_tanh, s[i] = cap_score(s[i]), (void)0);
    pin(s, SCORES);
}

// All that comes between the soft cap and a score function.
INLINE void move_scores(const Params *params, Corner at, const Early *early, float *s) {
    if (!GENERAL) return;
    const Problem *p = &params->problem;
    if (params->scoring.to_unit != 1) {
        UNROLLED_FOR (int i = 0; i < SCORES; i++) s[i] *= params->scoring.to_unit;
        pin(s, SCORES);
    }
    if (INDEXED) return move_picked_scores(p, at, s);
    if (present(&p->alibi)) add_alibi(&p->alibi, at, s);
    if (!present(&p->bias)) return;
    if (!REPLACES_BY_BIAS) return add_bias(params, at, early, s);
    float bias[SCORES] = {0};
    add_bias(params, at, early, bias);
    UNROLLED_FOR (int i = 0; i < SCORES; i++) s[i] = with_bias(s[i], bias[i]);
}

INLINE bool has_function(const Params *params) { return FORMED || (SCORED && params->problem.score); }

// Also multiplies `dp` by the function's derivative, unless that is NULL.
INLINE void apply_function(const Params *params, Corner at, const Early *early, float *s, float *dp) {
    if (!has_function(params)) return;
    if (!has_form(params)) {
        const ScoreFunction *function = &params->function;
        return interpret(params, at, dp ? function->sloped : function->value, s, dp ? SECOND_MULTIPLIES : NO_SECOND,
                         dp);
    }
    FormTerms terms = early->terms;
    if (!FORMED) load_terms(params, at, &terms);
    apply_form(params, at, terms, s);
    if (dp) follow_slope(params, at, dp);
}

// Turns capped products into scores, in the unit of params->scoring. `dp` is as above.
INLINE void finish_scores(const Params *params, Corner at, const Early *early, float *s, float *dp) {
    move_scores(params, at, early, s);
    apply_function(params, at, early, s, dp);
}

// All of the above in one go, for kernels that have nothing to do meanwhile. `my_holes` are positions without a key.
INLINE void make_scores(const Params *params, Corner at, bool edge, uint32_t my_holes, float *s) {
    Early early;
    start_early(params, at, &early);
    cap_products(params, s);
    finish_scores(params, at, &early, s, NULL);
    if (!RARELY(edge)) return;
    Bits visible = visible_bits(&params->problem, at, true);
    UNROLLED_FOR (int r = 0; r < 2; r++) visible.line[r] &= ~my_holes;
    replace_unset(s, visible, -INFINITY);
}
