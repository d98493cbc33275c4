// NumPy arrays are read through the buffer protocol, PyTorch tensors through DLPack's C exchange table, and others
// through DLPack's capsules. No library is linked, so one binary serves every version of them.
#include "framework.h"

#include <dlfcn.h>
#include <dlpack.h>
#include <pthread.h>

#ifdef __APPLE__
#define TORCH_LIBRARY "libtorch_cpu.dylib"
#else
#define TORCH_LIBRARY "libtorch_cpu.so"
#endif

typedef void TorchTask(int64_t begin, int64_t end, void *argument);
typedef int32_t TorchParallelFor(int64_t begin, int64_t end, int64_t grain, TorchTask *task, void *argument);
typedef int32_t TorchThreadCount(uint32_t *threads);

struct Framework {
    PyTypeObject *array_type;
    const char *noun;
    const DLPackExchangeAPI *exchange; // PyTorch's
    PyObject *export;                  // for a library that is neither of the two
    void *stream;                      // likewise
    bool has_no_data;                  // its arrays are a shape and the name of a type
};

static const char CAPSULE_NAME[] = "exattn.framework";
static Framework numpy = {.noun = "a NumPy array, like the other arguments"};
static Framework torch = {.noun = "a PyTorch tensor, like the other arguments"};
static Framework outlines = {.noun = "a shape, like q", .has_no_data = true};
static TorchParallelFor *torch_parallel_for;
static TorchThreadCount *torch_thread_count;
static PyObject *is_neg_name;
static bool forked;

static void note_fork(void) { forked = true; }

bool prepare_frameworks(void) {
    if (pthread_atfork(NULL, NULL, note_fork) != 0) return PyErr_NoMemory();
    is_neg_name = PyUnicode_InternFromString("is_neg");
    return is_neg_name != NULL;
}

bool refuse_object(PyObject *object, const char *name, const char *wanted) {
    PyObject *type_name = PyType_GetName(Py_TYPE(object));
    if (type_name) PyErr_Format(PyExc_TypeError, "%s must be %s, not %U", name, wanted, type_name);
    Py_XDECREF(type_name);
    return false;
}

static PyObject *capsule_of(Framework *framework, PyObject *array_type) {
    if (!PyType_Check(array_type)) {
        refuse_object(array_type, "array_type", "a class");
        return NULL;
    }
    framework->array_type = (PyTypeObject *)Py_NewRef(array_type);
    return PyCapsule_New(framework, CAPSULE_NAME, NULL);
}

PyObject *numpy_framework(PyObject *Py_UNUSED(module), PyObject *array_type) { return capsule_of(&numpy, array_type); }

PyObject *outline_framework(PyObject *Py_UNUSED(module), PyObject *array_type) {
    return capsule_of(&outlines, array_type);
}

static const DLPackExchangeAPI *exchange_table(PyObject *array_type) {
    PyObject *capsule = PyObject_GetAttrString(array_type, "__dlpack_c_exchange_api__");
    const DLPackExchangeAPIHeader *header = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    PyErr_Clear();
    while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
    return (const DLPackExchangeAPI *)header;
}

PyObject *torch_framework(PyObject *Py_UNUSED(module), PyObject *array_type) {
    void *library = dlopen(TORCH_LIBRARY, RTLD_LAZY | RTLD_NOLOAD);
    if (library) {
        *(void **)&torch_parallel_for = dlsym(library, "torch_parallel_for");
        *(void **)&torch_thread_count = dlsym(library, "torch_get_num_threads");
    }
    const DLPackExchangeAPI *exchange = exchange_table(array_type);
    if (!exchange || !exchange->dltensor_from_py_object_no_sync || !torch_parallel_for || !torch_thread_count)
        return PyErr_Format(PyExc_ImportError, "exattn needs PyTorch 2.11 or later: pip install --upgrade torch");
    torch.exchange = exchange;
    return capsule_of(&torch, array_type);
}

static void free_framework(PyObject *capsule) {
    Framework *framework = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
    Py_DECREF(framework->array_type);
    Py_DECREF(framework->export);
    PyMem_Free(framework);
}

PyObject *dlpack_framework(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *array_type, *export, *stream;
    if (!PyArg_ParseTuple(arguments, "O!OO!", &PyType_Type, &array_type, &export, &PyLong_Type, &stream)) return NULL;
    void *address = PyLong_AsVoidPtr(stream);
    if (PyErr_Occurred()) return NULL;
    Framework *framework = PyMem_Malloc(sizeof *framework);
    if (!framework) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(framework, CAPSULE_NAME, free_framework);
    if (!capsule) {
        PyMem_Free(framework);
        return NULL;
    }
    *framework = (Framework){.array_type = (PyTypeObject *)Py_NewRef(array_type),
                             .noun = "an array of the same library as the other arguments",
                             .export = Py_NewRef(export),
                             .stream = address};
    return capsule;
}

const Framework *framework_from(PyObject *capsule) { return PyCapsule_GetPointer(capsule, CAPSULE_NAME); }

bool is_array(const Framework *framework, PyObject *object) {
    return PyObject_TypeCheck(object, framework->array_type);
}

static PyObject *type_name_of(PyObject *array) {
    PyObject *dtype = PyObject_GetAttrString(array, "dtype"), *text = dtype ? PyObject_Str(dtype) : NULL;
    Py_XDECREF(dtype);
    return text;
}

static bool refuse_type(PyObject *array, const char *name) {
    PyObject *type_name = type_name_of(array);
    const char *text = type_name ? PyUnicode_AsUTF8AndSize(type_name, NULL) : NULL;
    if (text)
        PyErr_Format(PyExc_TypeError,
                     "%s has type %s; numbers must be float32, float16, bfloat16, float8_e4m3fn, float8_e5m2 or int8, "
                     "integers int32 or int64, and masks bool; scales may also be float8_e8m0fnu",
                     name, text);
    Py_XDECREF(type_name);
    return false;
}

static int32_t type_of_dlpack(DLDataType type) {
    if (type.lanes != 1) return 0;
    switch (type.code) {
    case kDLFloat: return type.bits == 32 ? EXA_FLOAT32 : type.bits == 16 ? EXA_FLOAT16 : 0;
    case kDLBfloat: return type.bits == 16 ? EXA_BFLOAT16 : 0;
    case kDLInt: return type.bits == 32 ? EXA_INT32 : type.bits == 64 ? EXA_INT64 : type.bits == 8 ? EXA_INT8 : 0;
    case kDLFloat8_e4m3fn: return EXA_FLOAT8_E4M3;
    case kDLFloat8_e5m2: return EXA_FLOAT8_E5M2;
    case kDLFloat8_e8m0fnu: return EXA_FLOAT8_E8M0;
    case kDLBool: return type.bits == 8 ? EXA_BOOL : 0;
    default: return 0;
    }
}

// PyTorch can note a negation in a flag, leaving the memory as it was.
static bool check_not_negated(PyObject *array, const char *name) {
    PyObject *negated = PyObject_CallMethodObjArgs(array, is_neg_name, NULL);
    bool plain = negated == Py_False;
    if (negated && !plain) PyErr_Format(PyExc_ValueError, "%s is a negated view; pass its resolve_neg()", name);
    Py_XDECREF(negated);
    return plain;
}

// `source` is NULL if the library could not describe the array.
static bool describe_dlpack(const DLTensor *source, PyObject *array, const char *name, exa_tensor *tensor) {
    DLDeviceType device = source ? source->device.device_type : kDLExtDev;
    bool on_gpu = device == kDLCUDA || device == kDLCUDAManaged;
    if (!source || (!on_gpu && device != kDLCPU && device != kDLCUDAHost)) {
        PyErr_Format(PyExc_ValueError,
                     "%s must be a strided tensor of numbers with memory of its own, on the CPU or a CUDA device",
                     name);
        return false;
    }
    tensor->type = type_of_dlpack(source->dtype);
    if (!tensor->type) return refuse_type(array, name);
    tensor->data = source->data ? (char *)source->data + source->byte_offset : NULL;
    tensor->device = on_gpu ? EXA_CUDA(source->device.device_id) : EXA_CPU;
    tensor->rank = source->ndim;
    tensor->has_strides = source->strides != NULL;
    for (int axis = 0; axis < source->ndim && axis < EXA_MAX_RANK; axis++) {
        tensor->shape[axis] = source->shape[axis];
        if (source->strides) tensor->strides[axis] = source->strides[axis];
    }
    return true;
}

static bool describe_tensor(const DLPackExchangeAPI *exchange, PyObject *array, const char *name, exa_tensor *tensor) {
    if (!check_not_negated(array, name)) return false;
    DLTensor source;
    bool described = exchange->dltensor_from_py_object_no_sync(array, &source) == 0;
    return describe_dlpack(described ? &source : NULL, array, name, tensor);
}

static bool refuse_read_only(const char *name) {
    PyErr_Format(PyExc_ValueError, "%s is read-only; it must be writable", name);
    return false;
}

static bool describe_exported(PyObject *export, PyObject *array, const char *name, bool written, exa_tensor *tensor) {
    PyObject *capsule = PyObject_CallFunctionObjArgs(export, array, NULL);
    if (!capsule) return false;
    bool is_old = PyCapsule_IsValid(capsule, "dltensor");
    const DLManagedTensor *old = is_old ? PyCapsule_GetPointer(capsule, "dltensor") : NULL;
    const DLManagedTensorVersioned *versioned = is_old ? NULL : PyCapsule_GetPointer(capsule, "dltensor_versioned");
    const DLTensor *source = old ? &old->dl_tensor : NULL;
    if (versioned && versioned->version.major == DLPACK_MAJOR_VERSION) source = &versioned->dl_tensor;
    bool read_only = source && versioned && versioned->flags & DLPACK_FLAG_BITMASK_READ_ONLY;
    bool described = written && read_only ? refuse_read_only(name) : describe_dlpack(source, array, name, tensor);
    Py_DECREF(capsule); // `export` holds on to it
    return described;
}

static int32_t type_of_buffer(const Py_buffer *buffer) {
    const char *format = buffer->format + (buffer->format[0] == '=' || buffer->format[0] == '<');
    if (!format[0] || format[1]) return 0;
    switch (format[0]) {
    case 'f': return EXA_FLOAT32;
    case 'e': return EXA_FLOAT16;
    case 'b': return EXA_INT8;
    case '?': return EXA_BOOL;
    case 'i':
    case 'l':
    case 'q': return buffer->itemsize == 8 ? EXA_INT64 : EXA_INT32;
    default: return 0;
    }
}

static bool read_type_name(PyObject *array, const char *name, int32_t *type) {
    static const char *const names[] = {[EXA_FLOAT32] = "float32",
                                        [EXA_FLOAT16] = "float16",
                                        [EXA_BFLOAT16] = "bfloat16",
                                        [EXA_INT32] = "int32",
                                        [EXA_INT64] = "int64",
                                        [EXA_BOOL] = "bool",
                                        [EXA_FLOAT8_E4M3] = "float8_e4m3fn",
                                        [EXA_FLOAT8_E5M2] = "float8_e5m2",
                                        [EXA_INT8] = "int8",
                                        [EXA_FLOAT8_E8M0] = "float8_e8m0fnu"};
    PyObject *type_name = type_name_of(array);
    if (!type_name) return false;
    *type = EXA_FLOAT8_E8M0;
    while (*type && PyUnicode_CompareWithASCIIString(type_name, names[*type]) != 0) --*type;
    Py_DECREF(type_name);
    return *type || refuse_type(array, name);
}

static bool describe_outline(PyObject *array, const char *name, exa_tensor *tensor) {
    PyObject *shape = PyObject_GetAttrString(array, "shape");
    tensor->rank = shape ? (int32_t)PyTuple_Size(shape) : 0;
    for (int axis = 0; axis < tensor->rank && axis < EXA_MAX_RANK && !PyErr_Occurred(); axis++)
        tensor->shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
    Py_XDECREF(shape);
    return !PyErr_Occurred() && read_type_name(array, name, &tensor->type);
}

// The buffer protocol lacks the types of ml_dtypes, so such an array shows its memory as integers.
static bool get_integer_buffer(PyObject *array, const char *name, Py_buffer *buffer, int32_t *type) {
    if (!read_type_name(array, name, type)) return false;
    PyObject *integers = PyObject_CallMethod(array, "view", "s", *type == EXA_BFLOAT16 ? "uint16" : "uint8");
    bool got = integers && PyObject_GetBuffer(integers, buffer, PyBUF_RECORDS_RO) == 0;
    Py_XDECREF(integers);
    return got;
}

static bool describe_memory(const Py_buffer *buffer, const char *name, bool written, exa_tensor *tensor) {
    if (written && buffer->readonly) return refuse_read_only(name);
    tensor->data = buffer->buf;
    tensor->rank = buffer->ndim;
    tensor->has_strides = true;
    for (int axis = 0; axis < buffer->ndim && axis < EXA_MAX_RANK; axis++) {
        if (buffer->shape[axis] > 1 && buffer->strides[axis] % buffer->itemsize) {
            PyErr_Format(PyExc_ValueError,
                         "%s has a stride of %zd bytes; it must be a multiple of its %zd-byte elements", name,
                         buffer->strides[axis], buffer->itemsize);
            return false;
        }
        tensor->shape[axis] = buffer->shape[axis];
        tensor->strides[axis] = buffer->strides[axis] / buffer->itemsize;
    }
    return true;
}

static bool describe_ndarray(PyObject *array, const char *name, bool written, exa_tensor *tensor) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(array, &buffer, PyBUF_RECORDS_RO) == 0) {
        tensor->type = type_of_buffer(&buffer);
    } else {
        PyErr_Clear();
        if (!get_integer_buffer(array, name, &buffer, &tensor->type)) return false;
    }
    bool described = tensor->type ? describe_memory(&buffer, name, written, tensor) : refuse_type(array, name);
    PyBuffer_Release(&buffer); // an array's memory stays where it is for as long as the caller holds the array
    return described;
}

bool describe_array(const Framework *framework, PyObject *array, const char *name, bool written, exa_tensor *tensor) {
    if (!is_array(framework, array)) return refuse_object(array, name, framework->noun);
    *tensor = (exa_tensor){0};
    if (framework->has_no_data) return describe_outline(array, name, tensor);
    if (framework->export) return describe_exported(framework->export, array, name, written, tensor);
    return framework->exchange ? describe_tensor(framework->exchange, array, name, tensor)
                               : describe_ndarray(array, name, written, tensor);
}

typedef struct {
    void (*task)(void *argument, int32_t worker);
    void *argument;
} Workers;

static void run_workers(int64_t begin, int64_t end, void *argument) {
    const Workers *workers = argument;
    for (int64_t worker = begin; worker < end; worker++) workers->task(workers->argument, (int32_t)worker);
}

static void run_on_torch_threads(void *Py_UNUSED(pool), int32_t count, void (*task)(void *, int32_t), void *argument) {
    Workers workers = {task, argument};
    torch_parallel_for(0, count, 1, run_workers, &workers);
}

bool describe_context(const Framework *framework, int32_t device, exa_context *context) {
    *context = (exa_context){.size = sizeof *context, .stream = framework->stream};
    if (framework != &torch) return true;
    if (device != EXA_CPU)
        return torch.exchange->current_work_stream(kDLCUDA, device - EXA_CUDA(0), &context->stream) == 0;
    uint32_t threads = 0;
    torch_thread_count(&threads);
    context->threads = threads;
    // In a forked child OpenMP would wait for threads that only the parent has. The library's own pool starts anew.
    if (!forked) context->parallel_for = run_on_torch_threads;
    return true;
}
