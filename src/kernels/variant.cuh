// The switches of the variant being compiled. variants.cmake explains them, and writes switches.h.
#pragma once

#include "kernels/arguments.h"
#include "schedule/steps.h"
#include "switches.h"

enum { BIASED = (int)KIND == BIASED_KIND, GENERAL = (int)KIND >= BIASED_KIND, ROW_LISTS = (int)KIND != PLAIN_KIND };
enum { FORMED = (int)KIND == FORMED_KIND, SCORED = (int)KIND == SCORED_KIND };
enum { JVP = (int)KIND == JVP_KIND, HVP = (int)KIND == HVP_KIND, TANGENT = JVP || HVP };
enum { MAY_CAP = (GENERAL && !TANGENT) || (int)KIND == CAPPED_KIND };
enum { MAY_DROP = (GENERAL && !TANGENT) || (int)KIND == DROPPED_KIND };
enum {
    THIN = (int)PASS == DECODE_THIN_PASS || (int)PASS == DECODE_LATENT_THIN_PASS,
    MLA = (int)PASS == DECODE_LATENT_PASS ||
          (int)PASS == DECODE_LATENT_THIN_PASS, // the values are the keys' first columns
    INDEXED = (int)ADDRESSING == BY_INDEX,
    // A tile's lines run through a group's heads, then through the tokens.
    DECODES = (int)PASS == DECODE_PASS || THIN || MLA || INDEXED,
    BACKWARD = (int)PASS >= SHORT_BACKWARD_PASS,
    TILES_KEYS = (int)PASS == BACKWARD_FUSED_PASS || (int)PASS == BACKWARD_KEYS_PASS,
    KEYS_DOWN = PORTABLE ? (int)PASS == BACKWARD_KEYS_PASS : TILES_KEYS,
    GATHERS = (int)ADDRESSING >= BY_GATHER && !THIN, // into shared memory
    FP8 = (int)CONVERSION >= FP8_SCORES,
    WIDENS = (int)CONVERSION == FP8_CONVERSION, // its values
    HALVES = D > LARGEST_HEAD, // two warpgroups have the same lines, and each sums half of a result's columns
};

enum { TAKES_PAGES = (int)PASS == FORWARD_PASS && (int)ADDRESSING == BY_TMA && D % BOX_COLUMNS == 0 && !BIASED };

enum { TAKES_BLOCKS = MLA || (GATHERS && PORTABLE) }; // see is_blockwise

// Packed GQA: a tile's fragments run through a group's heads, then on along the rows. See locate_line.
enum { PACKS = (int)PASS == FORWARD_PASS && (!PORTABLE || GATHERS) };
#define TILING                                                                                                         \
    (Tiling{TILE_QUERIES, TILE_KEYS, TILES_KEYS, PACKS, DECODES, ROW_LISTS, (int)PASS == BACKWARD_FUSED_PASS, GENERAL, \
            INDEXED})

// See WEAVE. Dropout has better work for the pauses, and the backward pass gains nothing.
enum { WOVEN = !PORTABLE && (int)PASS == FORWARD_PASS && !MAY_DROP };

enum { ROW_BYTES = 2 * BOX_COLUMNS, WARP_BOX_BYTES = 16 * ROW_BYTES };
// Of Q and K. Two 8-bit columns lie where one of 16 bits would.
enum { K_STEPS = FP8 ? D / 32 : D / 16, BOXES = (K_STEPS + 3) / 4 };
// Of one warpgroup's output.
enum { VALUES = HALVES ? WIDEST_VALUES / 2 : VALUE_SIZE ? (int)VALUE_SIZE : (int)D };
enum { VALUE_K_STEPS = VALUES / 16, VALUE_BOXES = (VALUE_K_STEPS + 3) / 4 };
// FP8 values are dequantized to float16, which is quickest and exact.
enum { OUT_TYPE = FP8 ? EXA_BFLOAT16 : (int)TYPE };

// The head size of the keys or the values as they were given, or 0 if their rows are not unaligned.
SHARED int unaligned_columns(const Params *params, bool of_values) {
    return GENERAL ? params->unaligned_columns[of_values] : 0;
}
