// A call as the kernels see it, in plain data. It needs no CUDA header, so that any build can plan.
#ifndef EXA_KERNELS_PARAMS_H
#define EXA_KERNELS_PARAMS_H

#include "core/score.h"
#include "schedule/tiles.h"

enum {
    COLUMN_MULTIPLE = 8, // kernels move rows in chunks of 16 bytes
    HOPPER_SHARED_BYTES = 227 * 1024,
    BIAS_TILE = 64,
    SHORT_ROWS = 64,    // the most queries and keys that the short kernels take
    LARGEST_HEAD = 256, // of the Hopper kernels, but for a few
    MLA_KEYS = 576,
    WIDEST_VALUES = 512,        // of those
    LARGEST_TANGENT_HEAD = 128, // of the Hopper kernels
    LARGEST_PORTABLE_HEAD = 576,
    SLICE_BYTES = 512, // of a row of results: what a portable variant above LARGEST_HEAD sums at a time
};

// The names are those of the sources.
typedef enum {
    FORWARD_PASS,
    DECODE_PASS,
    DECODE_THIN_PASS,
    DECODE_LATENT_THIN_PASS,
    DECODE_LATENT_PASS,
    SHORT_FORWARD_PASS,
    SHORT_BACKWARD_PASS,
    BACKWARD_FUSED_PASS,
    BACKWARD_KEYS_PASS,
    BACKWARD_QUERIES_PASS,
    BACKWARD_INDEXED_PASS,
    BIAS_GRADIENT_PASS,
    TABLE_GRADIENT_PASS,
    RECOUNT_PASS
} Pass;
typedef enum {
    PLAIN_KIND,
    MASKED_KIND,
    CAPPED_KIND,
    DROPPED_KIND,
    FORMED_KIND,
    BIASED_KIND,
    GENERAL_KIND,
    SCORED_KIND,
    JVP_KIND,
    HVP_KIND
} Kind;

// A loader has two axes; variants.cmake explains them.
typedef enum { BY_TMA, BY_STRIDE, BY_GATHER, BY_INDEX } Addressing;
typedef enum { NO_CONVERSION, ANY_CONVERSION, BYTE_CONVERSION, FP8_SCORES, FP8_CONVERSION } Conversion;

// Of the tiles of a sequence, or of a whole call without lengths, the last ones may be split.
typedef struct {
    int32_t whole, splits; // tiles that are not, and into how many each other one is
    int32_t first_partial;
} Cut;

typedef struct {
    int32_t tiles, longest, mean; // the last two in steps
} Load;

typedef struct __attribute__((aligned(16))) {
    Sequence sequence;
    int32_t batch, first_claim;
    union {
        Load load; // until the cut is chosen
        Cut cut;
    };
} RankedSequence;

// Where lengths differ, the planner kernel ranks the sequences in two queues: those that arithmetic bounds, and those
// that memory does. Some CTAs start on each, so that both kinds of work run together.
typedef struct {
    int32_t ends[2];    // of the queues' claims
    int32_t first_ctas; // that start on the first
    int32_t partials;   // in use
} Ranking;

typedef struct {
    TileOrder order;
    int32_t ctas;       // that are resident together
    bool has_queues;    // if not, all sequences are in the first
    uint32_t *counters; // of claims, one for each queue; NULL if each CTA takes one work tile
    Ranking *ranking;   // NULL without lengths
    RankedSequence *ranked;
    // If some sequences' keys are staged, where each one's start among those. One sweep takes them, and another the
    // rest.
    int32_t *staged_bounds;
    bool takes_staged;
    int32_t tiles, section, claims; // without lengths: tiles in a plane, planes in a section, and all work tiles
    Cut cut;
} Schedule;

// Dense copies of the keys and values that a long prefill reads again and again, in the types that suit its kernel.
typedef struct {
    View k, v;
    int32_t rows; // that there is room for; 0 if nothing is staged
    int32_t fewest_queries;
    bool takes_scales; // the copies are multiplied by them
    int32_t *bounds;   // as cu_seqlens_k; a sequence that is not staged has no rows
} StagedKeys;

// What one split of a tile has summed, in float32.
typedef struct __attribute__((aligned(16))) {
    int32_t batch, plane;
    int32_t start, rows; // of the sequence: its first row in the tensor, and how many it has
    int32_t first;       // line or key of the tile
    int32_t first_partial;
    int32_t split, splits; // no splits in a partial that is unused
} Partial;

typedef enum { OF_OUT, OF_DQ, OF_DK_AND_DV } Summed;

// A pool of them, which the combine kernel turns into results.
typedef struct {
    Summed summed;
    int32_t count, lines, columns; // that there is room for, and of each; a line of dV follows that of dK
    int32_t pack, height;          // see locate_line
    int32_t stride, skew, wrap;    // see partial_of_split
    Partial *records;
    float *statistics; // of the output: for each line, its softmax's reference and sum
    float *values;
    const int32_t *used; // NULL if all records are written
} Partials;

// What a backward call's kernels tell one another. The first clears it.
typedef struct {
    uint32_t claims[2]; // of the two sweeps
    uint32_t shifted;   // some row's record has a shift
    uint32_t lost;      // some gradient may not be finite
    unsigned long long rescues_claimed, rescues_done;
} Signals;

// The backward pass's scratch, by row block. One more, the last, holds no rows.
typedef struct {
    int32_t rows, row_blocks_per_head;
    Signals *signals;
    // `rows` LSEs, in base 2 unless the call is float32; then `rows` deltas, times the gain. A coarse LSE is NaN here
    // until its row is counted again. If no kernel does that, the NaN makes sure that the row is rescued.
    float *statistics;
    float *tangent_statistics; // of a Hessian-vector product: likewise their tangents, in natural units
    bool of_tangents;          // the preprocess kernel is to make those
    float *dq_sums;            // fused schedule only
    uint32_t *semaphores;      // likewise; for each half of a row block's sums, 1 + the key tile that added last
    int32_t copies; // of those sums, a power of two. Key tile t adds to copy t % copies, which shortens the waits
    int32_t sums_per_head;  // see sums_of_block
    Reach *reaches;         // under key ranges or a mask
    uint32_t *contributors; // under a mask: a bit for each tile of EXA_MASK_TILE keys
    int32_t contributor_words;
    // In long sequences with key ranges or a mask, for each EXA_MASK_TILE keys: the row blocks that may see them, as
    // their end and as INT32_MAX less their start.
    int32_t *key_spans;
} RowBlocks;

// The backward pass under key_indices takes some tokens at a time; see portable/backward_indexed.cu. A list is the
// indices of one token and key head.
typedef struct {
    int32_t first_token, tokens; // counted through the whole batch
    int32_t most_tokens;         // in a chunk
    int32_t picks;               // of a list, rounded up to COLUMN_MULTIPLE
    bool has_weights;            // false in a chunk's first launch, which makes them
    int32_t *keys;               // (list, pick): -1 if its token does not see it
    char *weights;               // (list, P or dS, head of the group, pick), in the call's type
    View shares;                 // (ROW: list and pick, COLUMN): what a pick adds to dK, and then to dV
    // For each index of every chunk: the row of dK where its keys start, and its number in the chunk. The first array
    // ends up sorted by the former.
    uint32_t (*mentions[2])[2];
} Chunk;

enum { INDEXED_TILE = 128 };

// A term of a score function's fast form; see core/score.h.
typedef struct {
    const char *entries;
    int64_t batch_stride, head_stride; // in bytes
    int32_t stride, last, offset;      // of the entries: in bytes, the last one's index, and that of place 0
    float factor;
    bool exists, in_tokens;
} Term;

// What kernels need of a score function at every step. The rest lies in the workspace.
typedef struct {
    bool has_form;
    bool is_simple; // it adds a term of the distance, or else those of the row and the key, and has no others
    float to_score; // what is still to multiply a score by
    float slope;    // of the form
    Program value, sloped;
    Term terms[TERMS];
    int32_t slices; // of a row's keys, for the tables' gradients; 0 if there are none
} ScoreFunction;

// Softmax reads scores in some unit, which saves a multiplication where nothing is added to them.
typedef struct {
    float before_tanh; // scale / softcap
    float to_unit;     // multiplies the product, or its tanh
    float unit, unit_log2;
    float gain, after_gain; // dS is rounded times the first, so that it fits float16; their product is the scale
    bool recounts;          // a kernel counts rows with a coarse LSE again
    bool textbook;          // each row follows its own maximum at every step, whatever its neighbours need
    bool bias_in_boxes;     // TMA can load it
    bool bias_in_pairs;     // the bias has q's type, and two neighbouring keys load as one word
} Scoring;

// The problem's head sizes are rounded up to COLUMN_MULTIPLE, and its tensors are aligned to match. A cache is never
// moved, so its rows may be unaligned: at any address, with any stride and of any size.
typedef struct {
    Problem problem;
    int32_t group;       // query heads for each key head
    bool has_block_mask; // the problem's tile mask is the caller's
    Scoring scoring;
    StreamKOrder stream_k;
    Partials partials;
    int32_t unaligned_columns[2]; // of K and of V: the head size as given, or 0 if the rows are aligned
    // Decoding reads none of what follows.
    Schedule schedule;
    RowBlocks row_blocks;
    int32_t short_rows;  // sequences of up to so many go to a short kernel: 0, 16, 32 or 64
    Partials dq_copies;  // if there are several
    View mask_spans;     // of a wide mask: for each row of tiles, the first that is not empty, and the end of the last
    int32_t bias_slices; // of the broadcast axes; if several, each sums into a batch of its own in d_bias
    Chunk chunk;
    union {
        ScoreFunction function;
        Tangents tangents; // the problem's own are the host's
    };
} Params;

// A JVP is planned as a backward pass with one sweep, whose dQ is the output's tangent.
SHARED bool is_jvp(const Problem *p) { return p->tangents && !present(&p->d_out); }
SHARED int32_t columns_of_dq(const Problem *p) { return is_jvp(p) ? p->value_size : p->head_size; }

SHARED bool is_windowed(const Problem *p) { return p->left != OPEN_WINDOW || p->right != OPEN_WINDOW; }

SHARED int64_t count_tokens(const Problem *p) { return (int64_t)p->queries * (p->packed ? 1 : p->batch); }
SHARED int64_t count_key_rows(const Problem *p) { return (int64_t)p->keys * p->kv_heads * (p->packed ? 1 : p->batch); }

SHARED bool has_unaligned_rows(const Params *params) {
    return params->unaligned_columns[0] || params->unaligned_columns[1];
}

// TMA loads pages in boxes of so many rows, or 0 if it cannot: the swizzle repeats after eight.
SHARED int32_t rows_in_page_box(const Problem *p, int32_t tile_keys) {
    return p->page_size % 8 ? 0 : min32(p->page_size & -p->page_size, tile_keys);
}

SHARED bool has_row_lists(const Problem *p) {
    return present(&p->key_start) || present(&p->key_end) || present(&p->tile_mask.tiles);
}

// The tiles of the bias's gradient. Packed sequences start their tiles afresh, as they do their row blocks.
SHARED int64_t bias_row_tiles(const Problem *p) {
    int32_t rows = p->d_bias_shape[ROW];
    return p->packed && rows > 1 ? row_blocks_per_head(p, BIAS_TILE) : ceil_div(rows, BIAS_TILE);
}

SHARED int64_t bias_tiles(const Problem *p) {
    const int32_t *shape = p->d_bias_shape;
    return (int64_t)shape[BATCH] * shape[HEAD] * bias_row_tiles(p) * ceil_div(shape[COLUMN], BIAS_TILE);
}

#endif
