#include "fields.h"

#include <stddef.h>
#include <string.h>

#include "spare.h"

// The forward pass writes a RESULT, and the forward tangent pass a TANGENT. The passes after them read those.
typedef enum { INPUT, RESULT, TANGENT, GRADIENT, FLAG, INTEGER, SEED, NUMBER, STEPS, TABLES, D_TABLES } Kind;

enum { STEP_INTEGERS = 5 }; // operation, a, b, c, and the constant's 32 bits

typedef struct {
    const char *name;
    const char *keyword; // what Python's users call it
    Kind kind;
    size_t place;
    size_t given; // if not 0, the place of the flag that says that the field was given
} Field;

#define RENAMED(name, keyword, kind)                                                                                   \
    { #name, keyword, kind, offsetof(Call, problem.name), 0 }
#define PROBLEM(name, kind) RENAMED(name, #name, kind)
#define FLAGGED(name, kind, field, flag)                                                                               \
    { name, name, kind, offsetof(Call, problem.field), offsetof(Call, problem.flag) }
#define GRADIENTS(name, kind)                                                                                          \
    { #name, #name, kind, offsetof(Call, gradients.name), 0 }
#define TANGENTS(name, kind)                                                                                           \
    { "tangents." #name, "tangents." #name, kind, offsetof(Call, tangents.name), 0 }
#define BLOCK_MASK(name, kind)                                                                                         \
    { "block_mask." #name, "mask." #name, kind, offsetof(Call, block_mask.name), 0 }

static const Field FIELDS[] = {
    PROBLEM(q, INPUT),
    PROBLEM(k, INPUT),
    PROBLEM(v, INPUT),
    PROBLEM(out, RESULT),
    PROBLEM(lse, RESULT),
    PROBLEM(out_rest, RESULT),
    PROBLEM(layout, FLAG),
    PROBLEM(causal, FLAG),
    PROBLEM(nondeterministic, FLAG),
    FLAGGED("scale", NUMBER, scale, has_scale),
    FLAGGED("window[0]", INTEGER, window[0], has_window),
    FLAGGED("window[1]", INTEGER, window[1], has_window),
    FLAGGED("offset", INTEGER, offset, has_offset),
    RENAMED(sequence_offsets, "offset", INPUT),
    PROBLEM(q_lengths, INPUT),
    PROBLEM(kv_lengths, INPUT),
    PROBLEM(cu_seqlens, INPUT),
    PROBLEM(cu_seqlens_k, INPUT),
    RENAMED(key_start, "key_range[0]", INPUT),
    RENAMED(key_end, "key_range[1]", INPUT),
    PROBLEM(mask, INPUT),
    BLOCK_MASK(queries, INTEGER),
    BLOCK_MASK(keys, INTEGER),
    BLOCK_MASK(tiles, INPUT),
    BLOCK_MASK(bits, INPUT),
    PROBLEM(softcap, NUMBER),
    PROBLEM(alibi, INPUT),
    PROBLEM(sinks, INPUT),
    PROBLEM(bias, INPUT),
    PROBLEM(dropout, NUMBER),
    PROBLEM(seed, SEED),
    RENAMED(device_seed, "seed", INPUT),
    PROBLEM(page_table, INPUT),
    PROBLEM(q_scale, INPUT),
    PROBLEM(k_scale, INPUT),
    PROBLEM(v_scale, INPUT),
    PROBLEM(batch_invariant, INTEGER),
    PROBLEM(key_indices, INPUT),
    PROBLEM(key_block, INTEGER),
    PROBLEM(k_tail, INPUT),
    PROBLEM(v_tail, INPUT),
    PROBLEM(row_max, RESULT),
    PROBLEM(k_gap, INTEGER),
    PROBLEM(v_gap, INTEGER),
    {"score.steps", "score.steps", STEPS, offsetof(Call, steps), 0},
    {"score.tables", "score.tables", TABLES, offsetof(Call, tables), 0},
    {"spare_multiprocessors", "spare_multiprocessors", INTEGER, offsetof(Call, spare_multiprocessors), 0},
    GRADIENTS(d_out, INPUT),
    GRADIENTS(d_lse, INPUT),
    GRADIENTS(dq, GRADIENT),
    GRADIENTS(dk, GRADIENT),
    GRADIENTS(dv, GRADIENT),
    GRADIENTS(d_bias, GRADIENT),
    GRADIENTS(d_sinks, GRADIENT),
    {"d_tables", "d_tables", D_TABLES, offsetof(Call, d_tables), 0},
    TANGENTS(q, INPUT),
    TANGENTS(k, INPUT),
    TANGENTS(v, INPUT),
    TANGENTS(bias, INPUT),
    TANGENTS(out, TANGENT),
    TANGENTS(lse, TANGENT),
};

static PyObject *field_numbers, *d_out_name, *tangent_name;

bool prepare_fields(void) {
    field_numbers = PyDict_New();
    d_out_name = PyUnicode_InternFromString("d_out");
    tangent_name = PyUnicode_InternFromString("tangents.out");
    if (!field_numbers || !d_out_name || !tangent_name) return false;
    for (size_t i = 0; i < sizeof FIELDS / sizeof *FIELDS; i++) {
        PyObject *number = PyLong_FromSize_t(i);
        bool added = number && PyDict_SetItemString(field_numbers, FIELDS[i].name, number) == 0;
        Py_XDECREF(number);
        if (!added) return false;
    }
    return true;
}

// Takes over the reference to `text`, which may be NULL.
static PyObject *replaced(PyObject *text, const char *from, const char *to) {
    PyObject *result = text ? PyObject_CallMethod(text, "replace", "ss", from, to) : NULL;
    Py_XDECREF(text);
    return result;
}

void raise_in_keywords(PyObject *exception, const char *message) {
    // A long message may have been cut inside a character.
    PyObject *text = PyUnicode_DecodeUTF8(message, (Py_ssize_t)strlen(message), "replace");
    text = replaced(text, "block_mask", "mask");
    text = replaced(text, "device_name", "device");
    text = replaced(text, "float8_e4m3", "float8_e4m3fn"); // to ml_dtypes and JAX, the first is another type
    text = replaced(text, "float8_e8m0", "float8_e8m0fnu");
    for (const Field *field = FIELDS; field < FIELDS + sizeof FIELDS / sizeof *FIELDS; field++)
        if (strcmp(field->name, field->keyword) != 0) text = replaced(text, field->name, field->keyword);
    if (text) PyErr_SetObject(exception, text);
    Py_XDECREF(text);
}

static void convert_scalar(Kind kind, PyObject *value, void *place) {
    if (kind == NUMBER) {
        *(double *)place = PyFloat_AsDouble(value);
        return;
    }
    PyObject *integer = PyNumber_Index(value);
    if (!integer) return;
    if (kind == SEED) *(uint64_t *)place = PyLong_AsUnsignedLongLong(integer);
    if (kind == INTEGER) *(int64_t *)place = PyLong_AsLongLong(integer);
    if (kind == FLAG) *(int32_t *)place = (int32_t)PyLong_AsLong(integer);
    Py_DECREF(integer);
}

static bool read_scalar(const Framework *framework, const Field *field, PyObject *value, void *place) {
    const char *wanted = field->kind == NUMBER ? "a number" : "an integer";
    // An array would convert, but by waiting for its device and dropping its gradient.
    if (is_array(framework, value)) return refuse_object(value, field->keyword, wanted);
    convert_scalar(field->kind, value, place);
    if (!PyErr_Occurred()) return true;
    bool overflowed = PyErr_ExceptionMatches(PyExc_OverflowError);
    if (!overflowed && !PyErr_ExceptionMatches(PyExc_TypeError) && !PyErr_ExceptionMatches(PyExc_ValueError))
        return false;
    PyErr_Clear();
    if (!overflowed) return refuse_object(value, field->keyword, wanted);
    PyErr_Format(PyExc_ValueError, "%s is %S; it must %s", field->keyword, value,
                 field->kind == SEED ? "lie in [0, 2^64)" : "fit in 64 bits");
    return false;
}

static bool read_step(PyObject *integers, Py_ssize_t first, exa_score_step *step) {
    int32_t words[STEP_INTEGERS];
    for (Py_ssize_t i = 0; i < STEP_INTEGERS; i++) {
        PyObject *integer = PySequence_GetItem(integers, first + i);
        words[i] = integer ? (int32_t)PyLong_AsLongLong(integer) : 0; // a float's bits may come with either sign
        Py_XDECREF(integer);
        if (PyErr_Occurred()) return false;
    }
    float number;
    memcpy(&number, &words[4], sizeof number);
    *step = (exa_score_step){words[0], words[1], words[2], words[3], words[4]};
    if (step->operation == EXA_OP_FLOAT) step->constant = number;
    return true;
}

// This and the next leave it to the library to refuse more than there is room for.
static bool read_steps(PyObject *integers, Call *call) {
    Py_ssize_t count = PySequence_Size(integers);
    if (count < 0) return false;
    if (count % STEP_INTEGERS) {
        PyErr_Format(PyExc_ValueError, "score.steps has %zd integers; it must have %d for each step", count,
                     STEP_INTEGERS);
        return false;
    }
    call->score.step_count = (int32_t)(count / STEP_INTEGERS);
    for (Py_ssize_t n = 0; n < call->score.step_count && n < EXA_MAX_SCORE_STEPS; n++)
        if (!read_step(integers, n * STEP_INTEGERS, &call->steps[n])) return false;
    call->score.steps = call->steps, call->problem.score = &call->score;
    return true;
}

// None is an absent tensor.
static bool read_tables(const Framework *framework, const Field *field, PyObject *arrays, Call *call) {
    if (!PyTuple_Check(arrays)) return refuse_object(arrays, field->keyword, "a tuple");
    exa_tensor *tensors = field->kind == TABLES ? call->tables : call->d_tables;
    Py_ssize_t count = PyTuple_Size(arrays);
    memset(tensors, 0, sizeof call->tables);
    for (Py_ssize_t n = 0; n < count && n < EXA_MAX_SCORE_LOOKUPS; n++) {
        PyObject *array = PyTuple_GetItem(arrays, n);
        if (array != Py_None && !describe_array(framework, array, field->keyword, field->kind == D_TABLES, &tensors[n]))
            return false;
    }
    if (field->kind == TABLES) call->score.tables = tensors, call->score.table_count = (int32_t)count;
    else call->gradients.d_tables = tensors;
    return true;
}

static bool read_field(const Framework *framework, const Field *field, PyObject *value, Call *call) {
    void *place = (char *)call + field->place;
    if (field->given) *(int32_t *)((char *)call + field->given) = 1;
    if (field->kind == STEPS) return read_steps(value, call);
    if (field->kind > STEPS) return read_tables(framework, field, value, call);
    if (field->kind > GRADIENT) return read_scalar(framework, field, value, place);
    bool written = field->kind == (call->backward ? GRADIENT : call->tangent ? TANGENT : RESULT);
    return describe_array(framework, value, field->keyword, written, place);
}

void start_call(Call *call) {
    memset(call, 0, offsetof(Call, steps));
    call->problem.size = sizeof call->problem, call->gradients.size = sizeof call->gradients;
    call->tangents.size = sizeof call->tangents, call->block_mask.size = sizeof call->block_mask;
    call->score.size = sizeof call->score;
    call->spare_multiprocessors = spare_multiprocessors();
}

void finish_call(Call *call) {
    call->backward = call->gradients.d_out.type != 0, call->tangent = call->tangents.out.type != 0;
    if (call->block_mask.tiles.type) call->problem.block_mask = &call->block_mask;
}

static const Field *field_named(const char *name, size_t length) {
    for (const Field *field = FIELDS; field < FIELDS + sizeof FIELDS / sizeof *FIELDS; field++)
        if (strlen(field->name) == length && memcmp(field->name, name, length) == 0) return field;
    return NULL;
}

exa_tensor *tensor_field(Call *call, const char *name, size_t length) {
    const Field *field = field_named(name, length);
    return field && field->kind <= GRADIENT ? (exa_tensor *)((char *)call + field->place) : NULL;
}

bool set_scalar_field(Call *call, const char *name, size_t length, uint64_t bits) {
    const Field *field = field_named(name, length);
    if (!field || field->kind <= GRADIENT || field->kind >= STEPS) return false;
    if (field->given) *(int32_t *)((char *)call + field->given) = 1;
    if (field->kind == FLAG) *(int32_t *)((char *)call + field->place) = (int32_t)bits;
    else memcpy((char *)call + field->place, &bits, sizeof bits);
    return true;
}

bool read_call(const Framework *framework, PyObject *fields, Call *call) {
    start_call(call);
    call->backward = PyDict_Contains(fields, d_out_name) == 1;
    call->tangent = PyDict_Contains(fields, tangent_name) == 1;
    PyObject *name, *value;
    for (Py_ssize_t position = 0; PyDict_Next(fields, &position, &name, &value);) {
        PyObject *number = PyDict_GetItem(field_numbers, name);
        if (!number) {
            PyErr_SetObject(PyExc_KeyError, name);
            return false;
        }
        if (!read_field(framework, &FIELDS[PyLong_AsSize_t(number)], value, call)) return false;
    }
    finish_call(call);
    return true;
}
