#include "tensors.h"

#include "contents.h"
#include "core/operand.h"

#include <string.h>

// Of one tensor, and of all that one input makes: a merge has hundreds. Tensors past these get no memory.
enum { MAX_ELEMENTS = 1 << 20, MAX_TOTAL_ELEMENTS = 24 << 20 };

typedef enum { DENSE, APART, ANYHOW } Spacing;

static bool all_dense; // the fastest paths need several dense tensors at once
static double total_elements;

void start_tensors(void) { all_dense = one_in(2), total_elements = 0; }

Batch any_batch(int64_t sequences) {
    return (Batch){errs() ? PICK(int32_t, -1, 2) : PICK(int32_t, EXA_BSHD, EXA_BHSD), one_in(3), sequences};
}

Shape batched(Batch batch, Shape shape) {
    if (batch.packed) return shape;
    return (Shape){shape.rank + 1, {batch.batch, shape.axes[0], shape.axes[1], shape.axes[2]}};
}

Shape rows_shape(Batch batch, int64_t rows, int64_t heads, int64_t columns) {
    return batched(batch, batch.layout == EXA_BHSD ? SHAPE(heads, rows, columns) : SHAPE(rows, heads, columns));
}

Shape broadcasting(Shape shape) {
    for (int32_t axis = 0; axis < shape.rank; axis++) shape.axes[axis] = one_in(4) ? 1 : shape.axes[axis];
    while (shape.rank && shape.axes[0] == 1 && one_in(2))
        shape = (Shape){shape.rank - 1, {shape.axes[1], shape.axes[2], shape.axes[3]}};
    return shape;
}

Shape scales_shape(Batch batch, int64_t rows, int64_t heads) {
    return broadcasting(rows_shape(batch, ceil_div(rows, ONE_OF(1, 1, 2, 16, 128)), heads, 1));
}

// In any order, with gaps, and some reversed. Vast shapes may wrap.
static void set_strides_apart(exa_tensor *t) {
    int32_t order[EXA_MAX_RANK] = {0}, shuffled = t->rank - one_in(2);
    for (int32_t axis = 0; axis < t->rank; axis++) {
        int64_t place = axis < shuffled ? between(0, axis) : axis;
        order[axis] = order[place], order[place] = axis;
    }
    uint64_t stride = 1;
    for (int32_t n = t->rank - 1; n >= 0; stride *= (uint64_t)t->shape[order[n--]]) {
        if (one_in(4)) stride += (uint64_t)between(1, 2);
        t->strides[order[n]] = (int64_t)(one_in(6) ? -stride : stride);
    }
}

static void set_strides(exa_tensor *t, Spacing spacing) {
    if (spacing == DENSE) return;
    set_strides_apart(t);
    bool stated = false;
    for (int32_t axis = 0; axis < t->rank; axis++) {
        if (spacing == ANYHOW && one_in(2)) t->strides[axis] = one_in(2) ? 0 : between(-9, 9);
        bool means_nothing = t->shape[axis] == 1 || !has_elements(t);
        if (means_nothing ? one_in(4) : spacing == ANYHOW && errs()) t->strides[axis] = extreme_integer();
        stated |= t->strides[axis] != 0;
    }
    // Without the flag, a struct that is cut short amid the strides would describe other memory.
    t->has_strides = !stated || may_err() || one_in(2);
}

static bool is_well_formed(const exa_tensor *t) {
    if (t->rank < 0 || t->rank > EXA_MAX_RANK) return false;
    for (int32_t axis = 0; axis < t->rank; axis++)
        if (t->shape[axis] < 0) return false;
    return true;
}

static void give_memory(exa_tensor *t, Spacing spacing) {
    double count = 1, below = 0, above = 1;
    for (int32_t axis = 0; axis < t->rank; axis++) count *= (double)t->shape[axis];
    if (count == 0) {
        t->data = may_err() || one_in(2) ? NULL : new_memory(0); // cut short, it could seem to have one element
        return;
    }
    for (int32_t axis = 0; axis < t->rank && count <= MAX_ELEMENTS; axis++) {
        double reach = (double)stride_of(t, axis) * (double)(t->shape[axis] - 1);
        below += fmax(-reach, 0), above += fmax(reach, 0);
    }
    if (count > MAX_ELEMENTS || below + above > fmin(MAX_ELEMENTS, MAX_TOTAL_ELEMENTS - total_elements)) {
        note_mistake();
        return;
    }
    total_elements += below + above;
    // An odd alignment costs a few bytes before the start that AddressSanitizer cannot guard.
    size_t size = (size_t)type_bytes(t->type), bytes = (size_t)(below + above) * size;
    size_t skipped = spacing != DENSE && one_in(3) ? size * (size_t)between(1, 3) : 0;
    t->data = new_watched_memory(skipped + bytes) + skipped + (size_t)below * size;
    fill_contents(t);
    if (!errs()) return;
    char *elsewhere = one_in(2) ? borrow_watched_memory(bytes) : one_in(2) ? new_watched_memory(bytes + 1) + 1 : NULL;
    t->data = elsewhere ? elsewhere + (size_t)below * size : NULL;
}

static void spoil_description(exa_tensor *t) {
    int64_t *size = &t->shape[between(0, max32(t->rank - 1, 0))];
    switch (between(0, 5)) {
    case 0: t->type = (int32_t)between(-1, EXA_FLOAT8_E8M0 + 1); break;
    case 1: t->rank = one_in(4) ? PICK(int32_t, INT32_MIN, INT32_MAX) : (int32_t)between(-1, EXA_MAX_RANK + 1); break;
    case 2: t->device = PICK(int32_t, -1, EXA_CUDA(0), INT32_MIN, INT32_MAX); break;
    case 3: *size = extreme_integer(); break;
    default: *size = ONE_OF(-1, 0, 1, *size - 1, *size + 1, 2 * *size);
    }
}

static exa_tensor new_tensor(int32_t type, Shape shape, Spacing spacing) {
    exa_tensor t = {.type = type, .rank = shape.rank};
    memcpy(t.shape, shape.axes, sizeof t.shape);
    if (errs()) {
        if (one_in(8)) return (exa_tensor){0};
        if (one_in(6)) spacing = ANYHOW;
        else spoil_description(&t);
    }
    if (!is_well_formed(&t)) return t;
    set_strides(&t, spacing);
    give_memory(&t, spacing);
    return t;
}

exa_tensor new_input(int32_t type, Shape shape) {
    return new_tensor(type, shape, all_dense ? DENSE : PICK(Spacing, DENSE, APART, APART, ANYHOW));
}

exa_tensor new_output(int32_t type, Shape shape) {
    return new_tensor(type, shape, all_dense ? DENSE : PICK(Spacing, DENSE, APART, APART));
}

exa_tensor new_dense(int32_t type, Shape shape) { return new_tensor(type, shape, DENSE); }

int64_t within(int64_t least, int64_t most) {
    if (most <= least) return least;
    return one_in(3) ? ONE_OF(least, most, most) : between(least, most);
}

void may_spoil_entry(const exa_tensor *t, int64_t least, int64_t most) {
    if (!count_elements(t) || !may_err() || !one_in(6)) return;
    note_mistake();
    set_integer(t, between(0, count_elements(t) - 1), ONE_OF(least - 1, most + 1, extreme_integer()));
}

exa_tensor new_integers(Shape shape, int64_t least, int64_t most) {
    exa_tensor t = new_input(any_integer(), shape);
    for (int64_t n = 0; n < count_elements(&t); n++) set_integer(&t, n, within(least, most));
    may_spoil_entry(&t, least, most);
    return t;
}
