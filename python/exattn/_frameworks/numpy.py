"""NumPy arrays."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from exattn import _native, _operators
from exattn._frameworks.base import Array, Problem, refuse_masked
from exattn._frameworks.untraced import Untraced

_PLAIN_TYPES = frozenset((np.ndarray, int, float, type(None)))


class NumPy(Untraced):
    array_type = np.ndarray
    handle = _native.numpy_framework(np.ndarray)
    float32 = np.float32
    int32 = np.int32

    def check_arrays(self, fields: Problem) -> None:
        for value in fields.values():
            if type(value) not in _PLAIN_TYPES:
                refuse_masked(value, next(name for name in fields if fields[name] is value))

    def attention(self, problem: Problem, return_lse: bool) -> tuple[Array, ...]:
        if "numpy.ma" in sys.modules:  # NumPy loads it on first use
            self.check_arrays(problem)
        return _operators.forward(self, problem, return_lse)

    def backward(self, problem: Problem) -> tuple[Array, ...]:
        self.check_arrays(problem)
        return super().backward(problem)

    def merge(self, outs: tuple[Array, ...], lses: tuple[Array, ...], layout: int) -> tuple[Array, Array]:
        for name, parts in (("outs", outs), ("lses", lses)):
            self.check_arrays({f"{name}[{number}]": part for number, part in enumerate(parts)})
        return super().merge(outs, lses, layout)

    def append(self, arrays: Problem, layout: int, interleaved: bool, compute_scales: bool) -> None:
        self.check_arrays(arrays)
        super().append(arrays, layout, interleaved, compute_scales)

    def empty(self, like: Array, shape: Sequence[int], dtype: Any) -> Array:
        return np.empty(shape, dtype)

    def empty_like(self, like: Array) -> Array:
        rows_are_dense = like.strides[-1:] == (like.itemsize,) and 0 not in like.strides
        return np.empty_like(like, order="K" if rows_are_dense else "C", subok=False)

    def is_on_cpu(self, array: Array) -> bool:
        return True

    def draw_seed(self, like: Array) -> Array:
        return np.random.randint(2**63, size=1, dtype=np.int64)

    def device(self, array: Array) -> None:
        return None

    def broadcast(self, array: Array, shape: Sequence[int]) -> Array:
        return np.broadcast_to(array, shape)

    def to_numpy(self, array: Array) -> Array:
        return array

    def move(self, array: Array, device: object) -> Array:
        return array


FRAMEWORK = NumPy()
