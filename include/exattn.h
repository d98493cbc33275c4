// exattn: exact attention that never writes the queries x keys matrix to memory.
//
// Structs that begin with `size` only ever grow at their end. Set `size` to the struct's sizeof; any other field left
// at zero takes its default. The caller owns every tensor, the workspace and the stream. A function that fails returns
// a status and leaves a message for exa_last_error(). One that refuses its arguments has written no output. All
// functions are thread-safe.
#ifndef EXATTN_H
#define EXATTN_H

#include <stddef.h>
#include <stdint.h>

#define EXA_VERSION "0.2.0"
#define EXA_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum exa_status {
    EXA_OK = 0,
    EXA_INVALID_VALUE = 1, // a rank, size, pointer, device or number is wrong
    EXA_INVALID_TYPE = 2,  // a tensor has a type that its role does not take
    EXA_UNSUPPORTED = 3,   // the request makes sense, but this build or device cannot serve it
    EXA_DEVICE_ERROR = 4,  // the driver is missing or too old, or it failed; outputs may then be partly written
    EXA_INTERRUPTED = 5,   // see exa_context; outputs are partly written
} exa_status;

typedef enum exa_type {
    EXA_FLOAT32 = 1,
    EXA_FLOAT16 = 2,
    EXA_BFLOAT16 = 3,
    EXA_INT32 = 4,
    EXA_INT64 = 5,
    EXA_BOOL = 6,        // one byte; anything but 0 is true
    EXA_FLOAT8_E4M3 = 7, // up to 448, with no infinity
    EXA_FLOAT8_E5M2 = 8,
    EXA_INT8 = 9,
    EXA_FLOAT8_E8M0 = 10, // a power of two; only for k_scale and v_scale
} exa_type;

#define EXA_CPU 0
#define EXA_CUDA(ordinal) (1 + (ordinal))
#define EXA_EVERY_DEVICE (-1) // for exa_check: each GPU that exattn has run on

#define EXA_MAX_RANK 4
#define EXA_MAX_LENGTH (1 << 30) // queries, keys, packed tokens and offsets stay below this

// A tensor left at zero is absent. All tensors of a call lie on one device.
typedef struct exa_tensor {
    void *data;     // aligned to its element; may be NULL if there are no elements
    int32_t type;   // an exa_type
    int32_t device; // EXA_CPU or EXA_CUDA(ordinal)
    int32_t rank;
    int32_t has_strides; // set it if strides that are all zero mean just that
    int64_t shape[EXA_MAX_RANK];
    int64_t strides[EXA_MAX_RANK]; // in elements, of either sign; all zero means dense and row-major
} exa_tensor;

// The order of the axes of q, k, v, out and their gradients. Packed sequences drop the batch axis.
typedef enum exa_layout {
    EXA_BSHD = 0, // (batch, sequence, heads, size)
    EXA_BHSD = 1, // (batch, heads, sequence, size)
} exa_layout;

#define EXA_MASK_TILE 128
#define EXA_TILE_EMPTY (-2)
#define EXA_TILE_FULL (-1)

// A boolean mask cut into square tiles, with bits kept only for tiles that are neither empty nor full.
typedef struct exa_block_mask {
    size_t size;
    int64_t queries, keys; // of the mask that it stands for
    // int32 (batch or 1, heads or 1, query tiles, key tiles): EXA_TILE_EMPTY, EXA_TILE_FULL or an index into `bits`.
    exa_tensor tiles;
    // int32 (mixed tiles, 128, 4), dense: bit j % 32 of [n][i][j / 32] says whether row i of tile n keeps key j.
    exa_tensor bits;
} exa_block_mask;

// What a step of a score function computes. Values are float32 or int32, and `a`, `b` and `c` name earlier steps.
// Operands of one step have one type. Integers wrap around.
typedef enum exa_operation {
    EXA_OP_SCORE = 1, // a float: the score so far
    EXA_OP_BATCH = 2, // these four are integers; the last two count within the sequence
    EXA_OP_HEAD = 3,
    EXA_OP_QUERY = 4,
    EXA_OP_KEY = 5,
    EXA_OP_QUERY_TOKEN = 6, // the same, but in a packed call they count from the start of q, or of an unpaged k
    EXA_OP_KEY_TOKEN = 7,
    EXA_OP_FLOAT = 8, // `constant`
    EXA_OP_INTEGER = 9,
    EXA_OP_LOOKUP = 10, // tables[b][batch][head][a]; the index is clamped to the table

    EXA_OP_ADD = 11, // these take either type
    EXA_OP_SUBTRACT = 12,
    EXA_OP_MULTIPLY = 13,
    EXA_OP_MINIMUM = 14, // a NaN wins, and in a tie the gradient goes to a
    EXA_OP_MAXIMUM = 15,
    EXA_OP_ABS = 16,
    EXA_OP_LESS = 17, // these three give the integer 0 or 1
    EXA_OP_LESS_EQUAL = 18,
    EXA_OP_EQUAL = 19,
    EXA_OP_SELECT = 20, // a if the integer c is not 0, else b

    EXA_OP_FLOOR_DIVIDE = 21, // these take integers. The first two round down, and give 0 for a divisor of 0
    EXA_OP_REMAINDER = 22,
    EXA_OP_AND = 23,
    EXA_OP_OR = 24,
    EXA_OP_XOR = 25,
    EXA_OP_TO_FLOAT = 26,

    EXA_OP_TO_INTEGER = 27, // these take floats. This one rounds towards 0, saturates, and turns NaN into 0
    EXA_OP_DIVIDE = 28,
    EXA_OP_FLOOR = 29,
    EXA_OP_SQRT = 30,
    EXA_OP_EXP = 31,
    EXA_OP_LOG = 32,
    EXA_OP_TANH = 33,
    EXA_OP_SIGMOID = 34,
    EXA_OP_SIN = 35,
    EXA_OP_COS = 36,
} exa_operation;

typedef struct exa_score_step {
    int32_t operation; // an exa_operation
    int32_t a, b, c;
    double constant;
} exa_score_step;

#define EXA_MAX_SCORE_STEPS 96
#define EXA_MAX_SCORE_LOOKUPS 16 // and tables

// A function of the score, as a program without branches. Its last step is the new score, and -inf hides the key.
typedef struct exa_score {
    size_t size;
    int32_t step_count, table_count;
    const exa_score_step *steps; // in the host's memory
    const exa_tensor *tables;    // float32 or int32 (batch or 1, heads or 1, entries), with at least one entry
} exa_score;

// One attention call. The forward pass writes `out` and `lse`; the backward pass reads them and trusts them.
//
// A score is scale * q . k, then soft-capped, then moved by ALiBi and the bias, then put through `score`. A row sees
// the keys that every option keeps. A row that sees none gets output 0, LSE -inf and no gradient. Integer tensors are
// int32 or int64.
typedef struct exa_problem {
    size_t size;
    exa_tensor q;   // (batch, queries, heads, head size): float32, float16, bfloat16 or an 8-bit type
    exa_tensor k;   // (batch, keys, key heads, head size); query head h reads key head h / (heads / key heads)
    exa_tensor v;   // (batch, keys, key heads, value size)
    exa_tensor out; // (batch, queries, heads, value size), in q's type (bfloat16 for 8 bits) or float32
    exa_tensor lse; // float32 (batch, heads, queries), or (heads, tokens) if packed; optional in the forward pass

    int32_t layout;           // an exa_layout
    int32_t causal;           // a row sees no key to the right of its position
    int32_t nondeterministic; // allows a faster backward pass on a GPU, whose last bits differ between runs
    int32_t has_scale;        // these three say that a zero below means zero, not the default
    int32_t has_window;
    int32_t has_offset;
    double scale;      // default: 1 / sqrt(head size)
    int64_t window[2]; // keys seen to the left and to the right of a row's position; -1 is open. Default: both open
    int64_t offset;    // query i stands at key i + offset. Default: the sequence's keys - its queries

    exa_tensor sequence_offsets; // (batch): `offset` for each sequence
    exa_tensor q_lengths;        // (batch): the rows in use; the rest may hold anything
    exa_tensor kv_lengths;       // (batch)
    // (batch + 1): where packed sequences start and end. Masks and biases then broadcast to (heads, query tokens, key
    // position within the sequence), and key ranges to (query tokens).
    exa_tensor cu_seqlens;
    exa_tensor cu_seqlens_k;       // default: cu_seqlens
    exa_tensor key_start, key_end; // each broadcasts to (batch, queries); a row keeps start <= key < end
    exa_tensor mask;               // bool, true keeps; broadcasts to (batch, heads, queries, keys)
    const exa_block_mask *block_mask;

    double softcap;   // c > 0 turns a score s into c * tanh(s / c)
    exa_tensor alibi; // slopes, (heads) or (batch, heads): adds -slope * |position - key|
    exa_tensor sinks; // (heads): one more score in each row, whose value is zero
    exa_tensor bias;  // added to the scores; broadcasts to (batch, heads, queries, keys)

    double dropout;         // the share of weights dropped, in [0, 1)
    uint64_t seed;          // which are dropped follows from the seed and the position alone
    exa_tensor device_seed; // one int64, added to `seed` as the call runs, so that a replayed graph can draw anew

    // The backward pass takes neither pages nor 8-bit types, and needs k and v in q's type. In the forward pass each of
    // k and v has q's type (bfloat16 for 8 bits) or any 8-bit type; under float32 queries, any floating type too.

    // (batch, pages per sequence): key j lies in slot j % page size of page [j / page size]. k and v are then pools,
    // (pages, page size, key heads, size), also in a packed call. Needs kv_lengths, and replaces cu_seqlens_k. Entries
    // past a length, or wholly before every row's window, may hold anything.
    exa_tensor page_table;
    // float32 multipliers of 8-bit tensors; default 1, but k or v in int8 needs them. Each broadcasts to its tensor's
    // shape with a last axis of 1, or has ceil(rows / B) values along the tokens (the slots of a page), one for each
    // block of B = 2, 4, 8, ... rows. k_scale and v_scale may also be float16, bfloat16 or e8m0, and have
    // ceil(columns / B) values along the last axis, one for each block of B = 16, 32, 64, ... columns.
    exa_tensor q_scale, k_scale, v_scale;
    int64_t batch_invariant; // a row's out and LSE depend on nothing but its own query, keys and options, to the bit

    // Optional: int8, shaped like a 16-bit `out`. The forward pass leaves seven more bits of each element here. With
    // them, gradients stay exact where sum(d_out * out) cancels, as among tied scores over values with a large mean.
    exa_tensor out_rest;

    // (batch, queries, key heads or 1, count) in either layout; packed calls drop the batch axis. A row sees only the
    // keys that it names: index n names `key_block` keys from n * key_block, and -1 names none. They are positions in
    // the sequence, also under a page table. A key that is named twice counts twice.
    exa_tensor key_indices;
    int64_t key_block; // default: 1
    // Further columns of an 8-bit k or v whose own are a multiple of 16. They have q's type (bfloat16 for 8 bits) and
    // no scales, as the rotary columns of a latent cache do, and count towards the head size and the value size.
    exa_tensor k_tail, v_tail;

    const exa_score *score;
    // Optional, like `lse`: the largest score of the keys that a row sees, -inf if it sees none, and NaN if its LSE is.
    // Only exa_forward takes it.
    exa_tensor row_max;

    // CPU only: so many elements are skipped between two blocks of columns, as k_scale or v_scale has them. The last
    // axis of k or v counts them too. In ggml's q8_0 the gap is 2, and a head of 128 spans 134.
    int64_t k_gap, v_gap;
} exa_problem;

// Each gradient has the shape of what it belongs to. dq, dk and dv are in q's type or float32.
typedef struct exa_gradients {
    size_t size;
    exa_tensor d_out; // read; in q's type or float32
    exa_tensor d_lse; // read; optional
    exa_tensor dq, dk, dv;
    exa_tensor d_bias, d_sinks; // optional
    const exa_tensor *d_tables; // optional: one for each of the score's tables, float32 or absent
} exa_gradients;

// A direction in which the inputs move, and how fast the results then do. Each is shaped like what it belongs to.
typedef struct exa_tangents {
    size_t size;
    exa_tensor q, k, v; // read; in q's type. An absent one is zero
    exa_tensor bias;    // likewise, but floating; it broadcasts as a bias does, and the problem need not have one
    exa_tensor out;     // in q's type or float32. exa_forward_tangent writes these two; exa_backward_tangent reads them
    exa_tensor lse;     // float32
} exa_tangents;

// Calls task(argument, w) once for each w in [0, workers), on any threads and in any order, and returns when all have
// returned. A task never waits for one that has not started.
typedef void exa_parallel_for(void *pool, int32_t workers, void (*task)(void *argument, int32_t worker),
                              void *argument);

// Where and with what a call runs. NULL stands for a context left at zero.
typedef struct exa_context {
    size_t size;
    void *workspace; // on the tensors' device, at any alignment; may hold anything on entry
    size_t workspace_size;
    // GPU: a CUstream or cudaStream_t; NULL is the legacy default stream. A call neither allocates nor waits, though
    // the driver may do both when a kernel is first used.
    void *stream;
    int64_t threads;                // CPU: default is EXATTN_THREADS, or else every usable core
    exa_parallel_for *parallel_for; // CPU: default is the library's own pool, started on first use
    void *pool;                     // handed to parallel_for
    // CPU, optional: exa_forward and exa_backward end early once a signal handler or another thread makes it non-zero.
    const volatile int32_t *interrupt;
    // Optional, for exa_explain and exa_workspace_size alone: "h100", "h200" or "cpu" takes the place of the tensors'
    // device. Such a GPU need not be there, nor the build have kernels for it.
    const char *device_name;
    // GPU: exa_forward and exa_backward plan for so many fewer, and leave them to other kernels, such as NCCL's. The
    // workspace and a result's last bits may depend on it.
    int64_t spare_multiprocessors;
} exa_context;

typedef enum exa_limit {
    EXA_LIMIT_ARITHMETIC = 0,
    EXA_LIMIT_MEMORY = 1,
    EXA_LIMIT_L2 = 2,
} exa_limit;

typedef enum exa_score_path {
    EXA_SCORE_NONE = 0,
    EXA_SCORE_FUSED = 1, // the function has the fast form
    EXA_SCORE_INTERPRETED = 2,
} exa_score_path;

// How a problem would run, and a model of what that would cost.
typedef struct exa_explanation {
    size_t size;
    char kernel[64]; // for people to read; names may change
    int64_t tile_queries, tile_keys;
    size_t workspace_size;
    int64_t splits; // about how many shares a row's keys, or a key's queries, are cut into, to run side by side

    double operations;     // multiplications and additions of the matrix products, for the pairs that are visible
    double memory_bytes;   // to and from the device's memory
    double l2_bytes;       // GPU: between L2 and the multiprocessors. CPU: between the cores' L2 and what lies beyond
    double least_bytes;    // each input that is in use once, and each output once
    double standard_bytes; // what attention that stores its scores would move to and from memory
    // Each alone, at the device's nominal rate. The arithmetic includes what tiles waste at their edges.
    double arithmetic_seconds, memory_seconds, l2_seconds;
    int32_t limit; // an exa_limit: the longest of those three
    // The cost depends on values that were not read. Lengths count as full, packed sequences as equal, and masks and
    // key ranges as keeping every key.
    int32_t assumes_values;
    int64_t score_path; // an exa_score_path
} exa_explanation;

// Attention over separate sets of keys, to be joined into attention over all of them. Sinks belong to one part only.
typedef struct exa_parts {
    size_t size;
    int32_t count; // 1 to EXA_MAX_PARTS
    int32_t layout;
    const exa_tensor *outs, *lses; // `count` of each, shaped like an exa_problem's; an infinite LSE means no keys
    exa_tensor out, lse;           // exa_merge writes them; exa_merge_backward reads them
} exa_parts;

#define EXA_MAX_PARTS 128

typedef struct exa_part_gradients {
    size_t size;
    exa_tensor d_out, d_lse;           // read; d_lse is optional
    const exa_tensor *d_outs, *d_lses; // written; `count` of each
} exa_part_gradients;

// New keys and values for a plain or paged cache, converted to its type. An 8-bit cache takes them divided by their
// scales and saturated; int8 turns NaN into 0.
typedef struct exa_cache_update {
    size_t size;
    exa_tensor k, v;             // floating: (batch, tokens, key heads, size) or (tokens, key heads, size)
    exa_tensor k_cache, v_cache; // (pages, page size, key heads, size), or (batch, capacity, ...); v's are optional
    // (batch, tokens) or (tokens), all different: slot s is row s % page size of page s / page size. -1 skips a token.
    exa_tensor slots;
    exa_tensor k_scale, v_scale; // of 8-bit caches, as in exa_problem
    // A rotary embedding turns the first 2 * pairs columns of k, by the row of the tables that `positions` names.
    exa_tensor cos, sin;  // floating (positions, pairs)
    exa_tensor positions; // broadcasts to the shape of slots
    int32_t interleaved;  // columns 2i and 2i + 1 are a pair. Default: i and i + pairs
    int32_t layout;       // an exa_layout
    // Writes each new row's scale, as exa_quantize would. Scales then have their cache's shape with a last axis of 1.
    int64_t compute_scales;
} exa_cache_update;

// A tensor in 8 bits. Each scale is the largest finite size among its elements, over the largest value of the type.
typedef struct exa_quantization {
    size_t size;
    exa_tensor x;      // floating: (batch, tokens, heads, size) or (tokens, heads, size)
    exa_tensor out;    // written: x over its scales, in an 8-bit type
    exa_tensor scales; // written: float32, in any shape that exa_problem takes for the scales of `out`
    int32_t layout;    // an exa_layout
    // First turns each row by a fixed orthonormal matrix, which spreads outliers. Done to q and k, it keeps q . k.
    int32_t hadamard;
} exa_quantization;

// The workspace that the forward pass needs or, given `gradients`, the backward pass. It depends on the context's
// threads and on the alignment of the tensors, but reads none of them; a NULL `data` counts as well aligned,
// and a v that is all of k then as a tensor of its own.
EXA_API exa_status exa_workspace_size(const exa_problem *problem, const exa_gradients *gradients,
                                      const exa_context *context, size_t *bytes);
// Takes the same arguments, and likewise runs nothing.
EXA_API exa_status exa_explain(const exa_problem *problem, const exa_gradients *gradients, const exa_context *context,
                               exa_explanation *explanation);

EXA_API exa_status exa_forward(const exa_problem *problem, const exa_context *context);
EXA_API exa_status exa_backward(const exa_problem *problem, const exa_gradients *gradients, const exa_context *context);

// Both read the problem's out and LSE, as exa_backward does, and refuse pages, 8-bit types, key_indices, a soft cap,
// dropout and a score function. The first is forward mode. The second writes to dq, dk, dv and d_bias how fast
// exa_backward's would move, with d_out and d_lse held still: a Hessian-vector product.
EXA_API exa_status exa_forward_tangent(const exa_problem *problem, const exa_tangents *tangents,
                                       const exa_context *context);
EXA_API exa_status exa_backward_tangent(const exa_problem *problem, const exa_gradients *gradients,
                                        const exa_tangents *tangents, const exa_context *context);
// As exa_workspace_size, for those two.
EXA_API exa_status exa_tangent_workspace_size(const exa_problem *problem, const exa_gradients *gradients,
                                              const exa_tangents *tangents, const exa_context *context, size_t *bytes);

// These five need no workspace.
EXA_API exa_status exa_append(const exa_cache_update *update, const exa_context *context);
EXA_API exa_status exa_quantize(const exa_quantization *quantization, const exa_context *context);
EXA_API exa_status exa_merge(const exa_parts *parts, const exa_context *context);
EXA_API exa_status exa_merge_backward(const exa_parts *parts, const exa_part_gradients *gradients,
                                      const exa_context *context);
// Fills `blocks` from a bool (batch or 1, heads or 1, queries, keys) tensor in two calls. Without blocks->bits it
// writes blocks->tiles, numbering the mixed tiles from 0. With it, it reads blocks->tiles and writes the bits.
EXA_API exa_status exa_build_block_mask(const exa_tensor *mask, const exa_block_mask *blocks,
                                        const exa_context *context);

// A GPU's kernels make bad lengths, offsets, pages, slots, tiles and indices harmless, and report them. The next call
// that would run on that GPU then fails with EXA_INVALID_VALUE instead. This waits for the device's work, and fails
// likewise.
EXA_API exa_status exa_check(int32_t device);

// The message of this thread's last failure. It stays valid until the thread's next failure.
EXA_API const char *exa_last_error(void);
// EXA_VERSION of the library that is loaded.
EXA_API const char *exa_version(void);

#ifdef __cplusplus
}
#endif
#endif
