// exattn._native: the C interface for Python. python/exattn/_native.pyi gives the signatures.
#include "fields.h"
#include "interrupt.h"
#include "passes.h"
#include "spare.h"
#include "xla.h"

static bool succeeded(exa_status status) {
    switch (status) {
    case EXA_OK: return true;
    case EXA_INVALID_VALUE: raise_in_keywords(PyExc_ValueError, exa_last_error()); break;
    case EXA_INVALID_TYPE: raise_in_keywords(PyExc_TypeError, exa_last_error()); break;
    case EXA_UNSUPPORTED: raise_in_keywords(PyExc_NotImplementedError, exa_last_error()); break;
    default: raise_in_keywords(PyExc_RuntimeError, exa_last_error()); break;
    }
    return false;
}

static PyObject *none_if(bool success) { return success ? Py_NewRef(Py_None) : NULL; }

static bool read_attention(const Framework *framework, PyObject *fields, Call *call, exa_context *context) {
    if (!framework || !read_call(framework, fields, call) ||
        !describe_context(framework, call->problem.q.device, context))
        return false;
    context->spare_multiprocessors = call->spare_multiprocessors;
    return true;
}

static bool run_watched(const Call *call, exa_context *context, bool *interrupted) {
    if (!watch_for_ctrl_c(&call->problem, context)) return false;
    PyThreadState *thread = PyEval_SaveThread();
    exa_status status = run_pass(call, context);
    PyEval_RestoreThread(thread);
    stop_watching(context);
    *interrupted = status == EXA_INTERRUPTED;
    return *interrupted || succeeded(status);
}

static bool attend_once(PyObject *arguments, bool *interrupted) {
    PyObject *capsule, *fields, *allocate, *like;
    if (!PyArg_ParseTuple(arguments, "OO!OO", &capsule, &PyDict_Type, &fields, &allocate, &like)) return false;
    const Framework *framework = framework_from(capsule);
    Call call;
    exa_context context;
    size_t bytes;
    if (!read_attention(framework, fields, &call, &context) || !succeeded(size_workspace(&call, &context, &bytes)))
        return false;
    if (!bytes) return run_watched(&call, &context, interrupted);

    // Freeing it after the launch is safe: the framework hands it out again only in the order of this stream.
    PyObject *workspace = PyObject_CallFunction(allocate, "OK", like, (unsigned long long)(bytes + 3) / 4);
    exa_tensor words;
    bool success = workspace && describe_array(framework, workspace, "workspace", true, &words);
    if (success) {
        context.workspace = words.data;
        context.workspace_size = (size_t)words.shape[0] * 4;
        success = run_watched(&call, &context, interrupted);
    }
    Py_XDECREF(workspace);
    return success;
}

// If the handler of Ctrl-C raises nothing, the call starts again. The handler may have changed the arrays.
static PyObject *attend(PyObject *Py_UNUSED(module), PyObject *arguments) {
    for (bool interrupted = true; interrupted;)
        if (!attend_once(arguments, &interrupted) || (interrupted && PyErr_CheckSignals() != 0)) return NULL;
    return Py_NewRef(Py_None); // the Py_RETURN_NONE of Python 3.12 omits the reference that 3.11 needs
}

static PyObject *explain(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *fields;
    const char *device_name = NULL;
    Call call;
    exa_context context;
    exa_explanation e = {.size = sizeof e};
    if (!PyArg_ParseTuple(arguments, "OO!|z", &capsule, &PyDict_Type, &fields, &device_name) ||
        !read_attention(framework_from(capsule), fields, &call, &context))
        return NULL;
    context.device_name = device_name;
    if (!succeeded(exa_explain(&call.problem, gradients_of(&call), &context, &e))) return NULL;
    const char *limit = e.limit == EXA_LIMIT_ARITHMETIC ? "arithmetic" : e.limit == EXA_LIMIT_MEMORY ? "memory" : "l2";
    const char *path = e.score_path == EXA_SCORE_FUSED ? "fused" : e.score_path ? "interpreted" : NULL;
    return Py_BuildValue("sLLLKddddddddsNz", e.kernel, (long long)e.tile_queries, (long long)e.tile_keys,
                         (long long)e.splits, (unsigned long long)e.workspace_size, e.operations, e.memory_bytes,
                         e.l2_bytes, e.least_bytes, e.standard_bytes, e.arithmetic_seconds, e.memory_seconds,
                         e.l2_seconds, limit, PyBool_FromLong(e.assumes_values), path);
}

static bool describe_each(const Framework *framework, PyObject *arrays, int32_t count, const char *name, bool written,
                          exa_tensor *tensors) {
    if (PyTuple_Size(arrays) != count) {
        PyErr_Format(PyExc_ValueError, "%s has %zd arrays; it must have %d, like outs", name, PyTuple_Size(arrays),
                     count);
        return false;
    }
    for (int32_t i = 0; i < count && i < EXA_MAX_PARTS; i++) { // the library refuses more
        char indexed[32];
        PyOS_snprintf(indexed, sizeof indexed, "%s[%d]", name, i);
        if (!describe_array(framework, PyTuple_GetItem(arrays, i), indexed, written, &tensors[i])) return false;
    }
    return true;
}

// Merges or, given the gradients, goes backward.
static PyObject *merge(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *outs, *lses, *out, *lse, *d_out = NULL, *d_lse, *d_outs, *d_lses;
    int layout;
    if (!PyArg_ParseTuple(arguments, "OiO!O!OO|(OOO!O!)", &capsule, &layout, &PyTuple_Type, &outs, &PyTuple_Type, &lses,
                          &out, &lse, &d_out, &d_lse, &PyTuple_Type, &d_outs, &PyTuple_Type, &d_lses))
        return NULL;
    const Framework *framework = framework_from(capsule);
    if (!framework) return NULL;
    exa_tensor(*lists)[EXA_MAX_PARTS] = PyMem_Malloc(4 * sizeof *lists);
    if (!lists) return PyErr_NoMemory();

    int32_t count = (int32_t)PyTuple_Size(outs);
    exa_parts parts = {.size = sizeof parts, .count = count, .layout = layout, .outs = lists[0], .lses = lists[1]};
    exa_part_gradients gradients = {.size = sizeof gradients, .d_outs = lists[2], .d_lses = lists[3]};
    exa_context context;
    bool success = describe_each(framework, outs, count, "outs", false, lists[0]) &&
                   describe_each(framework, lses, count, "lses", false, lists[1]) &&
                   describe_array(framework, out, "out", !d_out, &parts.out) &&
                   describe_array(framework, lse, "lse", !d_out, &parts.lse) &&
                   describe_context(framework, parts.out.device, &context);
    if (success && d_out)
        success = describe_array(framework, d_out, "d_out", false, &gradients.d_out) &&
                  (d_lse == Py_None || describe_array(framework, d_lse, "d_lse", false, &gradients.d_lse)) &&
                  describe_each(framework, d_outs, count, "d_outs", true, lists[2]) &&
                  describe_each(framework, d_lses, count, "d_lses", true, lists[3]);
    if (success) {
        PyThreadState *thread = PyEval_SaveThread();
        exa_status status = d_out ? exa_merge_backward(&parts, &gradients, &context) : exa_merge(&parts, &context);
        PyEval_RestoreThread(thread);
        success = succeeded(status);
    }
    PyMem_Free(lists);
    return none_if(success);
}

static PyObject *build_block_mask(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *dense, *tiles, *bits = NULL;
    if (!PyArg_ParseTuple(arguments, "OOO|O", &capsule, &dense, &tiles, &bits)) return NULL;
    const Framework *framework = framework_from(capsule);
    exa_tensor mask;
    exa_block_mask blocks = {.size = sizeof blocks};
    exa_context context;
    if (!framework || !describe_array(framework, dense, "mask", false, &mask) ||
        !describe_array(framework, tiles, "tiles", !bits, &blocks.tiles) ||
        (bits && !describe_array(framework, bits, "bits", true, &blocks.bits)) ||
        !describe_context(framework, mask.device, &context))
        return NULL;
    blocks.queries = mask.shape[2], blocks.keys = mask.shape[3];
    PyThreadState *thread = PyEval_SaveThread();
    exa_status status = exa_build_block_mask(&mask, &blocks, &context);
    PyEval_RestoreThread(thread);
    return none_if(succeeded(status));
}

static bool describe_cache_update(const Framework *framework, PyObject *arrays, exa_cache_update *update) {
    bool scales_are_written = update->compute_scales;
    const struct {
        const char *name;
        exa_tensor *tensor;
        bool written;
    } fields[] = {
        {"k", &update->k, false},
        {"v", &update->v, false},
        {"k_cache", &update->k_cache, true},
        {"v_cache", &update->v_cache, true},
        {"slots", &update->slots, false},
        {"k_scale", &update->k_scale, scales_are_written},
        {"v_scale", &update->v_scale, scales_are_written},
        {"cos", &update->cos, false},
        {"sin", &update->sin, false},
        {"positions", &update->positions, false},
    };
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) {
        PyObject *array = PyDict_GetItemString(arrays, fields[i].name);
        if (!array || array == Py_None) continue;
        if (!describe_array(framework, array, fields[i].name, fields[i].written, fields[i].tensor)) return false;
    }
    return true;
}

static PyObject *append(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *arrays;
    int layout, interleaved, compute_scales;
    if (!PyArg_ParseTuple(arguments, "OO!ipp", &capsule, &PyDict_Type, &arrays, &layout, &interleaved, &compute_scales))
        return NULL;
    const Framework *framework = framework_from(capsule);
    exa_cache_update update = {
        .size = sizeof update, .interleaved = interleaved, .layout = layout, .compute_scales = compute_scales};
    exa_context context;
    if (!framework || !describe_cache_update(framework, arrays, &update) ||
        !describe_context(framework, update.k.device, &context))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    exa_status status = exa_append(&update, &context);
    PyEval_RestoreThread(thread);
    return none_if(succeeded(status));
}

static PyObject *quantize(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *x, *out, *scales;
    exa_quantization job = {.size = sizeof job};
    if (!PyArg_ParseTuple(arguments, "OOOOip", &capsule, &x, &out, &scales, &job.layout, &job.hadamard)) return NULL;
    const Framework *framework = framework_from(capsule);
    exa_context context;
    if (!framework || !describe_array(framework, x, "x", false, &job.x) ||
        !describe_array(framework, out, "out", true, &job.out) ||
        !describe_array(framework, scales, "scales", true, &job.scales) ||
        !describe_context(framework, job.x.device, &context))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    exa_status status = exa_quantize(&job, &context);
    PyEval_RestoreThread(thread);
    return none_if(succeeded(status));
}

static PyObject *check(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyThreadState *thread = PyEval_SaveThread();
    exa_status status = exa_check(EXA_EVERY_DEVICE);
    PyEval_RestoreThread(thread);
    return none_if(succeeded(status));
}

static PyMethodDef functions[] = {
    {"numpy_framework", numpy_framework, METH_O, NULL},
    {"torch_framework", torch_framework, METH_O, NULL},
    {"outline_framework", outline_framework, METH_O, NULL},
    {"dlpack_framework", dlpack_framework, METH_VARARGS, NULL},
    {"xla_handlers", xla_handlers, METH_NOARGS, NULL},
    {"attend", attend, METH_VARARGS, NULL},
    {"explain", explain, METH_VARARGS, NULL},
    {"merge", merge, METH_VARARGS, NULL},
    {"build_block_mask", build_block_mask, METH_VARARGS, NULL},
    {"append", append, METH_VARARGS, NULL},
    {"quantize", quantize, METH_VARARGS, NULL},
    {"check", check, METH_NOARGS, NULL},
    {"get_spare_multiprocessors", get_spare_multiprocessors, METH_NOARGS, NULL},
    {"swap_spare_multiprocessors", swap_spare_multiprocessors, METH_O, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "exattn._native", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) { // NOLINT(misc-use-internal-linkage): Python looks it up
    if (!prepare_frameworks() || !prepare_fields()) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        (PyModule_AddStringConstant(module, "VERSION", exa_version()) ||
         PyModule_AddIntConstant(module, "BSHD", EXA_BSHD) || PyModule_AddIntConstant(module, "BHSD", EXA_BHSD) ||
         PyModule_AddIntConstant(module, "MAX_PARTS", EXA_MAX_PARTS) ||
         PyModule_AddIntConstant(module, "MAX_SCORE_STEPS", EXA_MAX_SCORE_STEPS) ||
         PyModule_AddIntConstant(module, "MAX_SCORE_LOOKUPS", EXA_MAX_SCORE_LOOKUPS) ||
         PyModule_AddIntConstant(module, "MASK_TILE", EXA_MASK_TILE) ||
         PyModule_AddIntConstant(module, "TILE_EMPTY", EXA_TILE_EMPTY) ||
         PyModule_AddIntConstant(module, "TILE_FULL", EXA_TILE_FULL)))
        Py_CLEAR(module);
    return module;
}
