// Checking the tensors of a call against their roles, and against one another.
#ifndef EXA_CORE_OPERAND_H
#define EXA_CORE_OPERAND_H

#include "core/view.h"

// A size that several tensors share. The first tensor to have one fixes it for the rest.
typedef enum {
    NO_DIMENSION,
    SINGLE,
    SEQUENCES,
    ONE_SEQUENCE, // the batch of a packed call's block mask
    BOUNDS,       // sequences + 1
    HEADS,
    KEY_HEADS,
    QUERIES,
    KEYS,
    POSITIONS, // the keys of a mask or bias; in a packed call each has its own number
    HEAD_SIZE,
    VALUE_SIZE,
    KEY_COLUMNS, // these four are the parts of the two sizes above, for a tensor with a tail or gaps
    KEY_TAIL,
    VALUE_COLUMNS,
    VALUE_TAIL,
    INDEX_COUNT,
    QUERY_TILES,
    KEY_TILES,
    MIXED_TILES,
    TILE_ROWS,
    ROW_WORDS,
    PAGES,
    PAGE_SLOTS,
    TABLE_WIDTH,
    ROW_BLOCKS,    // of scales; each has its own number
    COLUMN_BLOCKS, // likewise
    ONE_COLUMN,
    ANGLES, // the rows of a rotary table
    PAIRS,
    ENTRIES, // of a score's table; each has its own number
    DIMENSIONS
} Dimension;

enum { MAX_HEAD_SIZE = 16384 };
enum { COLUMN_STEP = 16 }; // a scale, or a tail, starts at a multiple of it, and so never inside a vector

// Sets of types.
enum {
    TYPE_OF_Q = 1,
    FLOAT32 = 1 << EXA_FLOAT32,
    FLOATS = FLOAT32 | 1 << EXA_FLOAT16 | 1 << EXA_BFLOAT16,
    INT32 = 1 << EXA_INT32,
    INT64 = 1 << EXA_INT64,
    INTEGERS = INT32 | INT64,
    BOOLEAN = 1 << EXA_BOOL,
    BYTES = 1 << EXA_INT8,
    EIGHT_BITS = 1 << EXA_FLOAT8_E4M3 | 1 << EXA_FLOAT8_E5M2 | 1 << EXA_INT8,
    POWERS_OF_TWO = 1 << EXA_FLOAT8_E8M0,
};

enum {
    REQUIRED = 1,
    WRITTEN = 2,
    RESULT = 4,         // written in the forward direction, read in the backward one
    LAID_OUT = 8,       // listed in EXA_BSHD's order; EXA_BHSD swaps the sequence and the heads
    PACKS = 16,         // a packed call drops its first axis
    BROADCASTS = 32,    // any axis may have size 1, and leading ones may be missing
    SHARES_PLANES = 64, // the batch and the heads may have size 1
    BLOCKWISE = 128,    // scales that may differ along a row, and have other types than float32
};

typedef struct {
    const char *name;
    uint16_t types;
    uint8_t traits;
    uint8_t dimensions[EXA_MAX_RANK];
} Role;

// A tensor that has passed, and has memory.
typedef struct {
    const char *name;
    const exa_tensor *tensor;
    uintptr_t first, last; // the addresses of its lowest and highest byte
    int32_t index;         // in an array of tensors, or -1
    bool written;
} Operand;

// What is known of a call so far.
typedef struct {
    bool runs; // if not, the call is only planned and needs no data
    bool backward, packed, heads_first;
    int32_t device;
    int32_t q_type; // what TYPE_OF_Q stands for
    const char *device_from;
    int64_t sizes[DIMENSIONS];
    const char *sizes_from[DIMENSIONS]; // NULL while a size is open
    bool writes;                        // some output has elements
    int32_t count;
    Operand *operands; // the caller makes room for all
} Call;

typedef struct {
    char text[112];
} Text;

static inline bool given(const exa_tensor *tensor) { return tensor->type || tensor->data || tensor->rank; }

static inline void fix_size(Call *call, Dimension dimension, int64_t size, const char *from) {
    call->sizes[dimension] = size, call->sizes_from[dimension] = from;
}

static inline bool has_elements(const exa_tensor *tensor) {
    for (int32_t axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] == 0) return false;
    return true;
}

// Fills `view`, which starts at zero and stays so if an optional tensor is absent. `index` is as in Operand.
exa_status exa_check_tensor(Call *call, const Role *role, int32_t index, const exa_tensor *tensor, View *view);
exa_status exa_check_layout(Call *call, int32_t layout);
// Back ends number the heads of all sequences in 32 bits.
exa_status exa_check_planes(const char *name, int32_t batch, int32_t heads);

// For a tensor that has passed: its strides, with the default filled in, and 0 along axes of one element.
void exa_strides_of(const exa_tensor *tensor, int64_t strides[EXA_MAX_RANK]);
Text exa_name_text(const char *name, int32_t index);
Text exa_tuple_text(const int64_t *numbers, int32_t count);

#endif
