// A tile: one panel against one block of keys. Both passes find its keys and make its scores here, with every option.
// An option is a short pass of its own over the tile, so a tile that it leaves alone pays nothing for it.
#ifndef EXA_CPU_KERNEL_SCORES_H
#define EXA_CPU_KERNEL_SCORES_H

#include <float.h>

#include "core/visible.h"
#include "cpu/kernel/block.h"
#include "cpu/kernel/interpreter.h"

enum { TILE_FLOATS = BLOCK_KEYS * PANEL_ROWS, BLOCK_WORDS = BLOCK_KEYS / 32, BIAS_PITCH = BLOCK_KEYS + LINE_FLOATS };

_Static_assert(EXA_MASK_TILE % BLOCK_KEYS == 0 && BLOCK_KEYS % 32 == 0, "a block is whole words of one mask tile");
_Static_assert(PANEL_ROWS <= EXA_MASK_TILE && PANEL_ROWS % LANES == 0, "a panel meets at most two mask tiles");

// The matrices are [key - keys.begin][row]. Lanes past the panel's rows hold anything, and reach no result.
typedef struct {
    float scores[TILE_FLOATS];
    float gradients[TILE_FLOATS]; // backward
    float cap_derivatives[TILE_FLOATS];
    float dropout_factors[TILE_FLOATS];
    float bias[TILE_FLOATS], bias_rows[PANEL_ROWS * BIAS_PITCH];
    uint32_t mask_words[BLOCK_WORDS][PANEL_ROWS]; // from the start of the block
    Range keys;
    bool mixed; // the mask words apply
    // Only a score function has these, and the first two only in the backward pass.
    float *old_scores, *slopes, *rooms;
    bool has_slopes; // they are not all 1
} Tile;

static Tile *take_tile(const Problem *p, Arena *arena) {
    Tile *tile = take(arena, 1, sizeof(Tile));
    int64_t differentiates = p->score && p->backward;
    float *old_scores = take_floats(arena, differentiates, TILE_FLOATS);
    float *slopes = take_floats(arena, differentiates, TILE_FLOATS), *rooms = take_rooms(p, arena);
    if (tile) tile->old_scores = old_scores, tile->slopes = slopes, tile->rooms = rooms, tile->has_slopes = false;
    return tile;
}

// Runs the statement after it for each vector of the tile, which holds `key` for the rows from `row` and lies at `at`.
#define FOR_TILE(panel, tile)                                                                                          \
    for (int32_t key = (tile)->keys.begin, last = (tile)->keys.end, rows = (panel)->rows, line = 0; key < last;        \
         key++, line += PANEL_ROWS)                                                                                    \
        for (int32_t row = 0, at = line; row < rows; row += LANES, at += LANES)

enum { FLOATS_PER_ADVANCE = TILE_FLOATS * (PANEL_ROWS / LANES) / ADVANCES_PER_TILE };

// Runs the statement after it for the vectors of the rows from `row`, key by key, and the backlog beside them.
#define FOR_KEYS_WITH_BACKLOG(panel, tile, row)                                                                        \
    for (int64_t at = (row), end = (int64_t)length_of((tile)->keys) * PANEL_ROWS; at < end;)                           \
        for (int64_t stop = (advance((panel)->backlog), min64(at + FLOATS_PER_ADVANCE, end)); at < stop;               \
             at += PANEL_ROWS)

// Narrows the tile to the keys between the first and the last that the mask keeps.
static void read_mask(const TileMask *mask, const Panel *panel, Tile *tile) {
    int32_t first_key = block_start(tile->keys.begin), first = panel->first_token, last = first + panel->tokens - 1;
    int32_t upper[PANEL_ROWS], lower[PANEL_ROWS], heads = panel->heads;
    bool full = true, empty = true;
    for (int32_t head = 0; head < heads; head++) {
        upper[head] = mask_tile(mask, panel->batch, panel->head + head, first, first_key);
        lower[head] = mask_tile(mask, panel->batch, panel->head + head, last, first_key);
        full &= upper[head] == EXA_TILE_FULL && lower[head] == EXA_TILE_FULL;
        empty &= upper[head] == EXA_TILE_EMPTY && lower[head] == EXA_TILE_EMPTY;
    }
    if (full) return;
    Range kept = {0, 0};
    for (int32_t w = 0; w < BLOCK_WORDS && !empty; w++) {
        int32_t key = first_key + 32 * w;
        uint32_t any = 0, *words = tile->mask_words[w];
        for (int32_t head = 0; head < heads; head++)
            for (int32_t token = first; token <= last; token++) {
                bool is_upper = token / EXA_MASK_TILE == first / EXA_MASK_TILE;
                any |= *words++ = mask_word(mask, is_upper ? upper[head] : lower[head], token, key);
            }
        if (any) kept = hull(kept, (Range){key + __builtin_ctz(any), key + 32 - __builtin_clz(any)});
    }
    tile->keys = intersect(tile->keys, kept);
    tile->mixed = true;
}

// A list's keys lie in any tiles of the mask.
static void gather_mask(const TileMask *mask, const Panel *panel, Tile *tile) {
    memset(tile->mask_words, 0, sizeof tile->mask_words);
    for (int32_t pick = tile->keys.begin; pick < tile->keys.end; pick++) {
        int32_t key = panel->list[pick], token = panel->first_token;
        uint32_t kept = 0, *words = tile->mask_words[pick % BLOCK_KEYS / 32];
        for (int32_t head = 0; head < panel->heads; head++) {
            if (head == 0 || mask->tiles.stride[HEAD])
                kept = mask_word(mask, mask_tile(mask, panel->batch, panel->head + head, token, key), token, key);
            words[head] |= (kept >> key % 32 & 1) << pick % 32;
        }
    }
    tile->mixed = true;
}

static void gather_bias(const View *bias, const Panel *panel, int32_t head, Range picks, float *to) {
    int64_t row = index_of(bias, panel->batch, panel->head + head, panel->first_token, 0);
    for (int32_t pick = picks.begin; pick < picks.end; pick++)
        *to++ = number_at(bias, row + panel->list[pick] * bias->stride[COLUMN]);
}

// Returns whether any of the bias is above -inf. If none is, the tile does not get it.
static bool read_bias(const View *bias, const Panel *panel, Tile *tile) {
    bool one_row = panel->heads == 1 && !bias->stride[ROW];
    int32_t keys = length_of(tile->keys), tokens = one_row ? 1 : panel->tokens, rows = tokens * panel->heads;
    for (int32_t head = 0; head < panel->heads; head++) {
        float *to = tile->bias_rows + (int64_t)head * tokens * BIAS_PITCH;
        if (panel->list) gather_bias(bias, panel, head, tile->keys, to);
        else load_rows(panel_matrix(panel, bias, head, tile->keys.begin), tokens, keys, to, BIAS_PITCH);
    }
    Ints shown = {0};
    for (int32_t key = 0; key < keys && !any_lane(shown); key += LANES)
        for (int64_t row = 0; row < rows; row++)
            shown |= (load(tile->bias_rows + row * BIAS_PITCH + key) != -INFINITY) & (lane_numbers() < keys - key);
    if (!any_lane(shown)) return false;
    transpose(tile->bias_rows, one_row ? 0 : BIAS_PITCH, panel->rows, keys, tile->bias, PANEL_ROWS);
    return true;
}

// Returns whether the panel may see any key of the block.
static bool find_tile(const Problem *p, const Panel *panel, const KeyBlock *block, Tile *tile) {
    tile->keys = intersect(panel->seen_by_any, block->keys);
    tile->mixed = false;
    if (!is_empty(tile->keys) && present(&p->tile_mask.tiles))
        (panel->list ? gather_mask : read_mask)(&p->tile_mask, panel, tile);
    if (is_empty(tile->keys)) return false;
    if (!present(&p->bias) || read_bias(&p->bias, panel, tile)) return true;
    if (!p->score) return false;
    FOR_TILE(panel, tile) store(tile->bias + at, splat(-INFINITY)); // the function may bring these keys back
    return true;
}

static void cap_scores(float cap, const Panel *panel, Tile *tile) {
    float inverse_cap = fminf(1 / cap, FLT_MAX);
    FOR_TILE(panel, tile) {
        Floats derivative;
        store(tile->scores + at, soft_cap(load(tile->scores + at), cap, inverse_cap, &derivative));
        store(tile->cap_derivatives + at, derivative);
    }
}

// A distance fits in 32 bits, and is rounded once, whichever panel the row is in.
static void add_alibi(const Panel *panel, Tile *tile) {
    int64_t position = panel->position;
    const int32_t *list = panel->list;
    FOR_TILE(panel, tile) {
        Ints behind = (Ints)((Words)load(panel->token_of + row) + (uint32_t)(position - key_at(list, key)));
        Floats distance = magnitude(__builtin_convertvector(behind, Floats));
        store(tile->scores + at, multiply_add(-load(panel->slopes + row), distance, load(tile->scores + at)));
    }
}

// A bias of -inf hides even a NaN, as it does where it fills the tile.
static void add_bias(const Panel *panel, Tile *tile) {
    FOR_TILE(panel, tile) {
        Floats bias = load(tile->bias + at);
        store(tile->scores + at, choose(bias == -INFINITY, bias, load(tile->scores + at) + bias));
    }
}

static bool is_all_ones(const Panel *panel, Lines x) {
    Ints others = {x.pitch != 0};
    FOR_LINES(panel, 1) others |= (vector_of(x, line, row) != 1) & (lane_numbers() < (int32_t)(rows - row));
    return !any_lane(others);
}

static void apply_function(const Problem *p, const Panel *panel, Tile *tile) {
    Chunk chunk = {.score = p->score, .panel = panel, .rooms = tile->rooms};
    FOR_CHUNKS(chunk, tile->keys, at) {
        float *scores = tile->scores + at;
        if (p->score->gradient_count) copy_lines(&chunk, lines_in(scores, true), tile->old_scores + at);
        Lines slopes = interpret(&chunk, p->backward ? p->score->sloped : p->score->value, scores, scores);
        if (at == 0) tile->has_slopes = p->backward && !is_all_ones(panel, slopes);
        if (tile->has_slopes) copy_lines(&chunk, slopes, tile->slopes + at);
    }
}

// A score without a gradient passes none on, whatever the function's derivative is there.
INLINE Floats chained(Floats gradient, Floats derivative) {
    return choose(gradient != 0, gradient * derivative, splat(0));
}

// Hidden scores are replaced, not lowered, so that no NaN survives.
INLINE void keep_scores(float *scores, Ints kept) { store(scores, choose(kept, load(scores), splat(-INFINITY))); }

static void apply_ranges(const Panel *panel, Tile *tile) {
    const Range all = panel->seen_by_all, keys = tile->keys;
    const int32_t first = keys.begin < all.begin ? keys.begin : max32(keys.begin, all.end);
    for (int32_t row = 0; row < panel->rows; row += LANES) {
        const Ints begin = (Ints)load(panel->key_begin + row), end = (Ints)load(panel->key_end + row);
        float *scores = tile->scores + (int64_t)(first - keys.begin) * PANEL_ROWS + row;
        for (int32_t key = first; key < keys.end; key++, scores += PANEL_ROWS)
            keep_scores(scores, (begin <= key) & (end > key));
    }
}

static void apply_mask(const Panel *panel, Tile *tile) {
    FOR_TILE(panel, tile) {
        uint32_t bit = (uint32_t)key % BLOCK_KEYS;
        keep_scores(tile->scores + at, ((Words)load(&tile->mask_words[bit / 32][row]) & 1U << bit % 32) != 0);
    }
}

static void hide_missing_keys(const Panel *panel, const KeyBlock *block, Tile *tile) {
    FOR_TILE(panel, tile) {
        if (block->missing[key - block->keys.begin]) store(tile->scores + at, splat(-INFINITY));
    }
}

static void raise_row_max(const Panel *panel, const Tile *tile, float *row_max) {
    for (int32_t row = 0; row < panel->rows; row += LANES)
        store(row_max + row, largest_of(tile->scores + row, length_of(tile->keys), PANEL_ROWS, load(row_max + row)));
}

static bool is_edge(const Panel *panel, const Tile *tile) {
    return tile->keys.begin < panel->seen_by_all.begin || tile->keys.end > panel->seen_by_all.end;
}

// Turns dot products into scores. Also raises `row_max`, unless it is NULL, to each row's largest.
static void apply_options(const Problem *p, const Panel *panel, const KeyBlock *block, Tile *tile, float *row_max) {
    if (p->softcap != 0) cap_scores(p->softcap, panel, tile);
    if (present(&p->alibi)) add_alibi(panel, tile);
    if (present(&p->bias)) add_bias(panel, tile);
    if (p->score) apply_function(p, panel, tile);
    if (is_edge(panel, tile)) apply_ranges(panel, tile);
    if (tile->mixed) apply_mask(panel, tile);
    if (block->any_missing) hide_missing_keys(panel, block, tile);
    if (row_max) raise_row_max(panel, tile, row_max);
}

static bool changes_scores(const Problem *p) {
    return p->softcap != 0 || present(&p->alibi) || present(&p->bias) || p->score;
}

// `scale` stands for the rest of the problem's.
static void score_tile_at_scale(const Problem *p, const Panel *panel, const KeyBlock *block, Tile *tile, float scale,
                                float *row_max) {
    bool hides = is_edge(panel, tile) || tile->mixed || block->any_missing;
    bool plain = !panel->narrow && !hides && !changes_scores(p);
    KeyRows keys = rows_for(tile->keys, block->k, p->head_size);
    if (panel->narrow) dot_keys_narrow(panel, keys, tile->scores);
    else dot_keys(panel, keys, panel->q, scale, tile->scores, plain ? row_max : NULL);
    if (!plain) apply_options(p, panel, block, tile, row_max);
}

// The scores of a loaded block, and their row maxima as above.
static void score_tile(const Problem *p, const Panel *panel, const KeyBlock *block, Tile *tile, float *row_max) {
    score_tile_at_scale(p, panel, block, tile, rest_of_scale(p->scale), row_max);
}

// The generator pairs rows, and keys, that lie 8 apart within a run of 16. A panel need not start where a run does.
enum { DROPOUT_RUN = 16, DROPOUT_PAIRS = DROPOUT_RUN / 2, DROPOUT_ROWS = PANEL_ROWS + DROPOUT_RUN };

// The word that serves `key` and key + 8, for each of `runs` runs of rows. The compiler vectorises this.
INLINE void draw_words(RandomPair origin, uint32_t first_row, uint32_t runs, uint32_t key, uint32_t *words) {
    uint32_t early[DROPOUT_ROWS / 2], late[DROPOUT_ROWS / 2];
    for (uint32_t i = 0; i < runs * DROPOUT_PAIRS; i++) {
        RandomPair register_tile = dropout_patch(origin, first_row + i + i / DROPOUT_PAIRS * DROPOUT_PAIRS, key);
        early[i] = register_tile.x, late[i] = register_tile.y;
    }
    for (size_t run = 0; run < runs; run++, words += DROPOUT_RUN) {
        memcpy(words, early + run * DROPOUT_PAIRS, DROPOUT_PAIRS * sizeof(uint32_t));
        memcpy(words + DROPOUT_PAIRS, late + run * DROPOUT_PAIRS, DROPOUT_PAIRS * sizeof(uint32_t));
    }
}

static void draw_for_one_head(const Problem *p, const Panel *panel, Tile *tile, float gain) {
    const uint32_t skipped = (uint32_t)panel->first_row % DROPOUT_RUN, first_row = (uint32_t)panel->first_row - skipped;
    const uint32_t threshold = p->dropout_threshold;
    const Range keys = tile->keys;
    const RandomPair origin = panel->dropout_origins[0];
    for (int32_t run = keys.begin / DROPOUT_RUN * DROPOUT_RUN; run < keys.end; run += DROPOUT_RUN)
        for (int32_t key = run; key < run + DROPOUT_PAIRS; key++) {
            uint32_t words[DROPOUT_ROWS];
            if (skipped) draw_words(origin, first_row, DROPOUT_ROWS / DROPOUT_RUN, (uint32_t)key, words);
            else draw_words(origin, first_row, PANEL_ROWS / DROPOUT_RUN, (uint32_t)key, words);
            UNROLLED for (int32_t later = 0; later < 2; later++) {
                int64_t line = key + later * DROPOUT_PAIRS - keys.begin;
                if (line < 0 || line >= length_of(keys)) continue;
                for (size_t row = 0; row < PANEL_ROWS; row++) {
                    bool kept = patch_keeps((RandomPair){words[skipped + row], 0}, false, later, threshold);
                    tile->dropout_factors[line * PANEL_ROWS + row] = kept ? gain : 0;
                }
            }
        }
}

static void draw_for_each_row(const Problem *p, const Panel *panel, Tile *tile, float gain) {
    const uint32_t threshold = p->dropout_threshold;
    float *factors = tile->dropout_factors;
    for (int32_t key = tile->keys.begin; key < tile->keys.end; key++, factors += PANEL_ROWS)
        for (int32_t row = 0; row < panel->rows; row++) {
            uint32_t token = (uint32_t)(panel->first_row + panel->token_of[row]);
            factors[row] =
                dropout_keeps(panel->dropout_origins[row], token, (uint32_t)key_at(panel->list, key), threshold) ? gain
                                                                                                                 : 0;
        }
}

// Sets each dropout factor to the gain or to 0.
static void draw_dropout(const Problem *p, const Panel *panel, Tile *tile, float gain) {
    (panel->heads == 1 && !panel->list ? draw_for_one_head : draw_for_each_row)(p, panel, tile, gain);
}

static void multiply_elements(const Panel *panel, const Tile *tile, float *values, const float *factors) {
    FOR_TILE(panel, tile) store(values + at, load(values + at) * load(factors + at));
}

#endif
