#include "spare.h"

#include <stdatomic.h>

static _Atomic int64_t spare;

int64_t spare_multiprocessors(void) { return atomic_load_explicit(&spare, memory_order_relaxed); }

PyObject *get_spare_multiprocessors(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyLong_FromLongLong(spare);
}

PyObject *swap_spare_multiprocessors(PyObject *Py_UNUSED(module), PyObject *count) {
    int64_t wanted = PyLong_AsLongLong(count);
    return PyErr_Occurred() ? NULL : PyLong_FromLongLong(atomic_exchange(&spare, wanted));
}
