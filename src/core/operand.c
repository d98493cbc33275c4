#include "core/operand.h"

#include "core/error.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

// Of a tensor's elements and of the bytes that it spans. No machine has more, and sums of a few still fit in 64 bits.
#define MAX_EXTENT ((int64_t)1 << 56)

static const struct {
    const char *name;
    int32_t axis, least, most;
} dimensions[DIMENSIONS] = {
    [SINGLE] = {"length", BATCH, 1, 1},
    [SEQUENCES] = {"batch", BATCH, 0, INT32_MAX - 1},
    [ONE_SEQUENCE] = {"batch", BATCH, 1, 1},
    [BOUNDS] = {"batch + 1", BATCH, 1, INT32_MAX},
    [HEADS] = {"heads", HEAD, 0, INT32_MAX},
    [KEY_HEADS] = {"key heads", HEAD, 0, INT32_MAX},
    [QUERIES] = {"queries", ROW, 0, EXA_MAX_LENGTH - 1},
    [KEYS] = {"keys", ROW, 0, EXA_MAX_LENGTH - 1},
    [POSITIONS] = {"keys", COLUMN, 0, EXA_MAX_LENGTH - 1},
    [HEAD_SIZE] = {"head size", COLUMN, 1, MAX_HEAD_SIZE},
    [VALUE_SIZE] = {"value size", COLUMN, 1, MAX_HEAD_SIZE},
    [KEY_COLUMNS] = {"columns", COLUMN, 1, MAX_HEAD_SIZE},
    [KEY_TAIL] = {"columns", COLUMN, 1, MAX_HEAD_SIZE},
    [VALUE_COLUMNS] = {"columns", COLUMN, 1, MAX_HEAD_SIZE},
    [VALUE_TAIL] = {"columns", COLUMN, 1, MAX_HEAD_SIZE},
    [INDEX_COUNT] = {"count", COLUMN, 0, EXA_MAX_LENGTH - 1},
    [QUERY_TILES] = {"query tiles", ROW, 0, INT32_MAX},
    [KEY_TILES] = {"key tiles", COLUMN, 0, INT32_MAX},
    [MIXED_TILES] = {"mixed tiles", HEAD, 0, INT32_MAX},
    [TILE_ROWS] = {"tile rows", ROW, EXA_MASK_TILE, EXA_MASK_TILE},
    [ROW_WORDS] = {"words in a row", COLUMN, EXA_MASK_TILE / 32, EXA_MASK_TILE / 32},
    [PAGES] = {"pages", BATCH, 0, INT32_MAX},
    [PAGE_SLOTS] = {"page size", ROW, 1, EXA_MAX_LENGTH - 1},
    [TABLE_WIDTH] = {"pages per sequence", ROW, 0, EXA_MAX_LENGTH - 1},
    [ROW_BLOCKS] = {"blocks of rows", ROW, 0, EXA_MAX_LENGTH - 1},
    [COLUMN_BLOCKS] = {"blocks of columns", COLUMN, 0, INT32_MAX},
    [ONE_COLUMN] = {"last axis", COLUMN, 1, 1},
    [ANGLES] = {"positions", ROW, 0, INT32_MAX},
    [PAIRS] = {"pairs", COLUMN, 1, MAX_HEAD_SIZE / 2},
    [ENTRIES] = {"entries", COLUMN, 1, INT32_MAX},
};

// The dimensions that a role has in this call.
typedef struct {
    int32_t rank;
    uint8_t dimensions[EXA_MAX_RANK];
} Form;

static void append(Text *to, const char *separator, const char *word) {
    size_t used = strlen(to->text);
    snprintf(to->text + used, sizeof to->text - used, "%s%s", used ? separator : "", word);
}

Text exa_name_text(const char *name, int32_t index) {
    Text result;
    snprintf(result.text, sizeof result.text, index < 0 ? "%s" : "%s[%d]", name, index);
    return result;
}

Text exa_tuple_text(const int64_t *numbers, int32_t count) {
    Text result = {"("};
    for (int32_t i = 0; i < count; i++) {
        char number[24];
        snprintf(number, sizeof number, "%" PRId64, numbers[i]);
        append(&result, i ? ", " : "", number);
    }
    append(&result, "", ")");
    return result;
}

static Text form_text(const Form *form) {
    Text result = {""};
    for (int32_t axis = 0; axis < form->rank; axis++) append(&result, ", ", dimensions[form->dimensions[axis]].name);
    return result;
}

static Text types_text(uint32_t types) {
    Text result = {""};
    for (int32_t type = EXA_FLOAT32; type <= EXA_FLOAT8_E8M0; type++)
        if (types >> type & 1) append(&result, types >> (type + 1) ? ", " : " or ", exa_type_name(type));
    return result;
}

static Text device_text(int32_t device) {
    Text result = {"cpu"};
    if (device != EXA_CPU) snprintf(result.text, sizeof result.text, "cuda:%d", device - EXA_CUDA(0));
    return result;
}

#define NAME(operand) (exa_name_text((operand)->name, (operand)->index).text)
#define SHAPE(tensor) (exa_tuple_text((tensor)->shape, (tensor)->rank).text)

static exa_status check_type(const Call *call, const Role *role, const Operand *operand) {
    int32_t type = operand->tensor->type;
    uint32_t types = role->types & TYPE_OF_Q ? (role->types & ~TYPE_OF_Q) | 1U << call->q_type : role->types;
    if (type < EXA_FLOAT32 || type > EXA_FLOAT8_E8M0)
        return exa_fail(EXA_INVALID_TYPE, "%s has type %d, which is no exa_type; it must be %s", NAME(operand), type,
                        types_text(types).text);
    if (types >> type & 1) return EXA_OK;
    return exa_fail(EXA_INVALID_TYPE, "%s has type %s, but must be %s%s", NAME(operand), exa_type_name(type),
                    types_text(types).text, role->types & TYPE_OF_Q ? ", given the type of q" : "");
}

static exa_status check_device(Call *call, const Operand *operand) {
    int32_t device = operand->tensor->device;
    if (device < 0)
        return exa_fail(EXA_INVALID_VALUE, "%s has device %d, but must have EXA_CPU or EXA_CUDA(ordinal)",
                        NAME(operand), device);
    if (!call->device_from) call->device = device, call->device_from = operand->name;
    if (device == call->device) return EXA_OK;
    return exa_fail(EXA_INVALID_VALUE, "%s is on device %s, but must be on %s, like %s", NAME(operand),
                    device_text(device).text, device_text(call->device).text, call->device_from);
}

static Form form_of(const Call *call, const Role *role) {
    Form form = {0};
    bool swaps = role->traits & LAID_OUT && call->heads_first;
    for (int32_t i = role->traits & PACKS && call->packed; i < EXA_MAX_RANK && role->dimensions[i]; i++)
        form.dimensions[form.rank++] = role->dimensions[swaps && (i == 1 || i == 2) ? 3 - i : i];
    return form;
}

static exa_status check_rank(const Role *role, const Form *form, const Operand *operand) {
    int32_t rank = operand->tensor->rank;
    bool broadcasts = role->traits & BROADCASTS;
    if (rank == form->rank || (broadcasts && rank >= 0 && rank < form->rank)) return EXA_OK;
    return exa_fail(EXA_INVALID_VALUE, "%s has rank %d, but must have rank %s%d: (%s)", NAME(operand), rank,
                    broadcasts ? "0 to " : "", form->rank, form_text(form).text);
}

static exa_status check_shape(Call *call, const Role *role, const Form *form, const Operand *operand) {
    const exa_tensor *tensor = operand->tensor;
    for (int32_t axis = 0; axis < tensor->rank; axis++) {
        Dimension d = form->dimensions[form->rank - tensor->rank + axis];
        int64_t size = tensor->shape[axis];
        bool may_be_one = role->traits & BROADCASTS || (role->traits & SHARES_PLANES && dimensions[d].axis <= HEAD);
        if (call->sizes_from[d]) {
            if (size == call->sizes[d] || (size == 1 && may_be_one)) continue;
            return exa_fail(EXA_INVALID_VALUE,
                            "%s has shape %s, read as (%s), but its %s must be %s%" PRId64 " to %s %s", NAME(operand),
                            SHAPE(tensor), form_text(form).text, dimensions[d].name,
                            may_be_one && call->sizes[d] != 1 ? "1 or " : "", call->sizes[d],
                            may_be_one ? "broadcast with" : "match", call->sizes_from[d]);
        }
        if (dimensions[d].least == dimensions[d].most && size != dimensions[d].most)
            return exa_fail(EXA_INVALID_VALUE, "%s has shape %s, read as (%s), but its %s must be %d", NAME(operand),
                            SHAPE(tensor), form_text(form).text, dimensions[d].name, dimensions[d].most);
        if (size < dimensions[d].least || size > dimensions[d].most)
            return exa_fail(EXA_INVALID_VALUE, "%s has shape %s, read as (%s), but its %s must be from %d to %d",
                            NAME(operand), SHAPE(tensor), form_text(form).text, dimensions[d].name, dimensions[d].least,
                            dimensions[d].most);
        if (!may_be_one) fix_size(call, d, size, operand->name);
    }
    return EXA_OK;
}

// An empty tensor is counted as if its empty axes had one element, so that its other sizes can be multiplied safely.
static exa_status check_element_count(const Operand *operand) {
    const exa_tensor *tensor = operand->tensor;
    int64_t count = 1;
    for (int32_t axis = 0; axis < tensor->rank; axis++)
        if (__builtin_mul_overflow(count, max64(tensor->shape[axis], 1), &count) || count > MAX_EXTENT)
            return exa_fail(EXA_INVALID_VALUE, "%s has shape %s, whose size overflows; at most 2^56 elements are taken",
                            NAME(operand), SHAPE(tensor));
    return EXA_OK;
}

void exa_strides_of(const exa_tensor *tensor, int64_t strides[EXA_MAX_RANK]) {
    bool stated = tensor->has_strides;
    for (int32_t axis = 0; axis < tensor->rank; axis++) stated |= tensor->strides[axis] != 0;
    // The strides of an empty tensor mean nothing, and frameworks put anything there.
    stated = stated && has_elements(tensor);
    int64_t dense = 1;
    for (int32_t axis = tensor->rank - 1; axis >= 0; axis--) {
        int64_t stride = stated ? tensor->strides[axis] : dense;
        strides[axis] = tensor->shape[axis] == 1 ? 0 : stride;
        dense *= max64(tensor->shape[axis], 1);
    }
}

// Finds the operand's first and last byte. Returns false if they lie too far apart, or outside the address space.
static bool locate(Operand *operand, const int64_t *strides) {
    const exa_tensor *tensor = operand->tensor;
    int64_t bytes = type_bytes(tensor->type), below = 0, above = bytes - 1;
    for (int32_t axis = 0; axis < tensor->rank; axis++) {
        int64_t reach = 0;
        if (__builtin_mul_overflow(strides[axis], (tensor->shape[axis] - 1) * bytes, &reach)) return false;
        if (reach < -MAX_EXTENT || reach > MAX_EXTENT) return false;
        below += max64(-reach, 0), above += max64(reach, 0);
    }
    uintptr_t address = (uintptr_t)tensor->data;
    operand->first = address - (uintptr_t)below, operand->last = address + (uintptr_t)above;
    return below + above < MAX_EXTENT && (!address || (operand->first <= address && address <= operand->last));
}

static exa_status check_memory(Call *call, Operand *operand, const int64_t *strides) {
    const exa_tensor *tensor = operand->tensor;
    if (!tensor->data && call->runs)
        return exa_fail(EXA_INVALID_VALUE, "%s has NULL data, but its shape %s has elements", NAME(operand),
                        SHAPE(tensor));
    if ((uintptr_t)tensor->data & (uintptr_t)(type_bytes(tensor->type) - 1))
        return exa_fail(EXA_INVALID_VALUE, "%s has data at %p, but %s must be aligned to %d bytes", NAME(operand),
                        tensor->data, exa_type_name(tensor->type), type_bytes(tensor->type));
    if (!locate(operand, strides))
        return exa_fail(
            EXA_INVALID_VALUE,
            "%s has shape %s and strides %s, whose extent overflows; it must span under 2^56 bytes of the address space",
            NAME(operand), SHAPE(tensor), exa_tuple_text(strides, tensor->rank).text);
    call->writes |= operand->written;
    call->operands[call->count++] = *operand;
    return EXA_OK;
}

exa_status exa_check_tensor(Call *call, const Role *role, int32_t index, const exa_tensor *tensor, View *view) {
    if (!given(tensor) && !(role->traits & REQUIRED)) return EXA_OK;
    bool written = role->traits & WRITTEN || (role->traits & RESULT && !call->backward);
    Operand operand = {.name = role->name, .tensor = tensor, .index = index, .written = written};
    Form form = form_of(call, role);
    if (!given(tensor))
        return exa_fail(EXA_INVALID_VALUE, "%s is missing; this call needs it, with shape (%s)", NAME(&operand),
                        form_text(&form).text);
    TRY(check_type(call, role, &operand));
    TRY(check_device(call, &operand));
    TRY(check_rank(role, &form, &operand));
    TRY(check_shape(call, role, &form, &operand));
    TRY(check_element_count(&operand));
    int64_t strides[EXA_MAX_RANK] = {0};
    exa_strides_of(tensor, strides);
    if (has_elements(tensor)) TRY(check_memory(call, &operand, strides));

    view->data = tensor->data, view->type = tensor->type;
    for (int32_t axis = 0; axis < tensor->rank; axis++)
        view->stride[dimensions[form.dimensions[form.rank - tensor->rank + axis]].axis] = strides[axis];
    return EXA_OK;
}

exa_status exa_check_layout(Call *call, int32_t layout) {
    call->heads_first = layout == EXA_BHSD;
    if (layout == EXA_BSHD || layout == EXA_BHSD) return EXA_OK;
    return exa_fail(EXA_INVALID_VALUE, "layout is %d, but must be EXA_BSHD or EXA_BHSD", layout);
}

exa_status exa_check_planes(const char *name, int32_t batch, int32_t heads) {
    if ((int64_t)batch * heads <= INT32_MAX) return EXA_OK;
    return exa_fail(EXA_INVALID_VALUE, "%s has a batch of %d and %d heads, but their product must be at most %d", name,
                    batch, heads, INT32_MAX);
}
