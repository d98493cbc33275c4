// The multipliers of an 8-bit tensor.
#include "core/check.h"

#include <inttypes.h>

static int64_t rows_of(const Call *call, const exa_tensor *tensor) {
    int32_t axis = tensor->rank - (call->heads_first ? 2 : 3);
    return axis < 0 ? 1 : tensor->shape[axis];
}

// The least shift that leaves at most `blocks`.
static int32_t shift_for(int64_t size, int64_t blocks) {
    int32_t shift = 0;
    while (ceil_div(size, (int64_t)1 << shift) > max64(blocks, 1)) shift++;
    return shift;
}

static exa_status check_rows(const Call *call, const char *name, const exa_tensor *tensor, const char *owner_name,
                             const exa_tensor *owner, Scales *scales) {
    int64_t rows = rows_of(call, owner), blocks = rows_of(call, tensor);
    scales->shift = shift_for(rows, blocks);
    if (blocks == 1 || blocks == ceil_div(rows, (int64_t)1 << scales->shift)) return EXA_OK;
    return exa_fail(EXA_INVALID_VALUE,
                    "%s has shape %s, with %" PRId64 " values for the %" PRId64
                    " rows of %s, but must have 1, or one for each block of 1, 2, 4, 8, ... rows",
                    name, exa_tuple_text(tensor->shape, tensor->rank).text, blocks, rows, owner_name);
}

static exa_status check_columns(const char *name, const exa_tensor *tensor, const char *owner_name,
                                const exa_tensor *owner, Scales *scales) {
    int64_t columns = owner->shape[owner->rank - 1], blocks = tensor->rank ? tensor->shape[tensor->rank - 1] : 1;
    if (blocks <= 1) scales->gap = 0;
    if (blocks == 1) return EXA_OK;
    columns -= (blocks - 1) * scales->gap;
    scales->column_shift = shift_for(columns, blocks);
    int64_t block = (int64_t)1 << scales->column_shift;
    if (block >= COLUMN_STEP && blocks == ceil_div(columns, block)) return EXA_OK;
    return exa_fail(EXA_INVALID_VALUE,
                    "%s has shape %s, with %" PRId64 " values for the %" PRId64
                    " columns of %s%s, but must have 1, or one for each block of 16, 32, 64, ... columns",
                    name, exa_tuple_text(tensor->shape, tensor->rank).text, blocks, max64(columns, 0), owner_name,
                    scales->gap ? " that its gaps leave" : "");
}

exa_status exa_check_scales(Call *call, const char *name, uint8_t traits, const exa_tensor *tensor,
                            const Role *owner_role, const exa_tensor *owner, Scales *scales) {
    if (given(tensor) && !is_eight_bit(owner->type))
        return exa_fail(EXA_INVALID_TYPE, "%s is given, but %s has type %s; only 8-bit tensors have scales", name,
                        owner_role->name, exa_type_name(owner->type));
    // Keys and values are seldom whole numbers. `q`'s scale may be part of the softmax's.
    if (!given(tensor) && owner->type == EXA_INT8 && call->runs && owner_role->dimensions[2] == KEY_HEADS)
        return exa_fail(EXA_INVALID_VALUE, "%s is missing, but %s has type int8; give its scales, or 1 if it has none",
                        name, owner_role->name);
    const uint8_t *axes = owner_role->dimensions;
    traits |= BROADCASTS | (owner_role->traits & (LAID_OUT | PACKS));
    Role role = {name, FLOAT32, traits, {axes[0], ROW_BLOCKS, axes[2], ONE_COLUMN}};
    if (traits & BLOCKWISE) role.types = FLOATS | POWERS_OF_TWO, role.dimensions[3] = COLUMN_BLOCKS;
    TRY(exa_check_tensor(call, &role, -1, tensor, &scales->view));
    if (!given(tensor)) return EXA_OK;
    TRY(check_rows(call, name, tensor, owner_role->name, owner, scales));
    return check_columns(name, tensor, owner_role->name, owner, scales);
}
