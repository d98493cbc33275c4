// A fragment is a warp's 16 x WIDTH scores, laid out in registers as wgmma and mma.sync both leave them. Its 16 lines
// are queries and its WIDTH positions keys, or the reverse if KEYS_DOWN.
#pragma once

#include "core/dropout.h"
#include "kernels/arguments.h"
#include "kernels/ptx/basics.cuh"
#include "kernels/variant.cuh"

enum { WIDTH = KEYS_DOWN ? TILE_QUERIES : TILE_KEYS / (THIN && !MLA ? (int)WARPS : WARPS_ACROSS), SCORES = WIDTH / 2 };

// Register i lies on line first_line() + 8 * line_of(i), at position first_position() + position_of(i).
INLINE int first_line(void) { return lane() / 4; }
INLINE int first_position(void) { return lane() % 4 * 2; }
INLINE int line_of(int i) { return i / 2 % 2; }
INLINE int position_of(int i) { return i / 4 * 8 + i % 2; }

INLINE int first_row(void) { return KEYS_DOWN ? first_position() : first_line(); }
INLINE int first_key(void) { return KEYS_DOWN ? first_line() : first_position(); }
INLINE int row_of(int i) { return KEYS_DOWN ? position_of(i) : 8 * line_of(i); }
INLINE int key_of(int i) { return KEYS_DOWN ? 8 * line_of(i) : position_of(i); }

// Where a fragment lies in the problem.
typedef struct {
    const Sequence *sequence;
    int32_t batch, head;
    int32_t row, key;  // of its corner, within the sequence; multiples of 16
    RandomPair origin; // of the dropout generator
    // If DECODES, `head` is a key head, `row` counts lines, and this many of them make a token.
    uint32_t group;
} Corner;

// The query heads and rows of a thread's scores.
typedef struct {
    int32_t head[2], row[2];
} Lines;

INLINE Lines lines_of(Corner at) {
    Lines lines = {{at.head}, {at.row + first_row()}};
    if (DECODES)
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            uint32_t line = at.row + first_line() + 8 * r;
            lines.head[r] = at.head * at.group + line % at.group, lines.row[r] = line / at.group;
        }
    return lines;
}

INLINE int head_in(Lines lines, int i) { return lines.head[DECODES ? line_of(i) : 0]; }
INLINE int row_in(Lines lines, int i) { return DECODES ? lines.row[line_of(i)] : lines.row[0] + row_of(i); }

// One bit for each of a thread's scores.
typedef struct {
    uint32_t line[2];
} Bits;

INLINE int bit_of(int i) { return i / 4 * 2 + i % 2; }
INLINE bool is_set(Bits bits, int i) { return bits.line[line_of(i)] >> bit_of(i) & 1; }

INLINE void replace_unset(float *x, Bits bits, float value) {
    UNROLLED_FOR (int i = 0; i < SCORES; i++) x[i] = is_set(bits, i) ? x[i] : value;
}

// Takes each score through three statements in `i`: `prepare`, `evaluate` on the special function unit, and `use`.
//
// That unit is slow, and its pauses are free for other work. But ptxas would prepare all scores first, and use each
// before it is ready. A woven variant spreads the stages evenly, in groups that ptxas cannot mix. Weaving in the
// rounding of the weights gains nothing, and a polynomial for some exponentials loses.
enum { WEAVE_GROUP = 2, PREPARES_AHEAD = WOVEN ? WEAVE_GROUP : 0, USES_BEHIND = WOVEN ? 3 * WEAVE_GROUP : 0 };
INLINE bool is_score(int i) { return 0 <= i && i < SCORES; }
#define WEAVE(prepare, evaluate, use)                                                                                  \
    UNROLLED_FOR (int now = -PREPARES_AHEAD; now < SCORES + USES_BEHIND; now++) {                                      \
        if (int i = now + PREPARES_AHEAD; is_score(i)) (prepare);                                                      \
        if (int i = now; is_score(i)) (evaluate);                                                                      \
        if (int i = now - USES_BEHIND; is_score(i)) (use);                                                             \
        if (WOVEN && is_score(now) && (now + 1) % WEAVE_GROUP == 0) keep_order();                                      \
    }

// Rounds a fragment into the left operand of the next product.
INLINE void pack_fragment(uint32_t *pairs, const float *x) {
    UNROLLED_FOR (int i = 0; i < SCORES / 2; i++) pairs[i] = pack_pair(TYPE, x[2 * i], x[2 * i + 1]);
}
