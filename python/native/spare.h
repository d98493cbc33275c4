// The multiprocessors that calls leave to other kernels. The count belongs to the process, since autograd and XLA call
// on threads of their own.
#ifndef EXA_PYTHON_SPARE_H
#define EXA_PYTHON_SPARE_H

#include "framework.h"

int64_t spare_multiprocessors(void); // needs no interpreter

PyObject *get_spare_multiprocessors(PyObject *module, PyObject *unused);
// Returns the count that it replaces.
PyObject *swap_spare_multiprocessors(PyObject *module, PyObject *count);

#endif
