"""What exattn needs from an array library."""

import importlib
import re
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from exattn import _native
from exattn._options import OPTIONS

Array: TypeAlias = Any  # naming the frameworks' types would import them
Problem: TypeAlias = dict[str, Any]  # keyed by the names of the C structs' fields; what is left out keeps its default

_OLDEST = {"torch": ("PyTorch", [2, 11]), "jax": ("JAX", [0, 10]), "transformers": ("Transformers", [5, 17])}
_MOST_KEPT_WORDS = 2**24


class Arrays(ABC):
    """What describing a call takes. Arrays from `empty` and its like lie on the device of `like`, and hold anything."""

    array_type: type
    handle: object  # tells the extension how to read the arrays
    float32: object

    def bfloat16(self) -> object:
        return importlib.import_module("torch" if self.array_type.__module__ == "torch" else "ml_dtypes").bfloat16

    @abstractmethod
    def empty(self, like: Array, shape: Sequence[int], dtype: object) -> Array: ...

    @abstractmethod
    def empty_like(self, like: Array) -> Array:
        """Keeps the order of the strides, if the last axis is the innermost."""

    def empty_output(self, q: Array) -> Array:
        """Dense, with the shape and type of q."""
        return self.empty(q, q.shape, q.dtype)

    def check_arrays(self, fields: Problem) -> None:  # noqa: B027 (most libraries have nothing to add)
        """Refuses arrays of which C would not see the whole meaning."""

    def lower_score(self, function: Callable[..., Any], q: Array, **sizes: Any) -> tuple[list[int], list[Array]]:
        """A score function as five integers for each of its steps, and its tables."""
        raise NotImplementedError(
            f"score is given, but takes only PyTorch tensors, and q is a {type(q).__name__}; use bias, alibi or softcap"
        )


class Framework(Arrays):
    """What running one takes."""

    int32: object

    def __init__(self) -> None:
        self._kept = threading.local()

    def workspace(self, like: Array, words: int) -> Array:
        """A thread keeps a small one on the CPU, where malloc would return its pages and fault them in at each call."""
        if words > _MOST_KEPT_WORDS or not self.is_on_cpu(like):
            return self.empty(like, (words,), self.float32)
        if getattr(self._kept, "words", 0) < words:
            self._kept.array, self._kept.words = self.empty(like, (words,), self.float32), words
        return self._kept.array

    @abstractmethod
    def is_on_cpu(self, array: Array) -> bool: ...

    @abstractmethod
    def draw_seed(self, like: Array) -> Array:
        """One int64 from the framework's own generator."""

    @abstractmethod
    def attention(self, problem: Problem, return_lse: bool) -> tuple[Array, ...]:
        """The forward operator, under the framework's differentiation. It gives what _operators.forward gives."""

    @abstractmethod
    def backward(self, problem: Problem) -> tuple[Array, ...]:
        """The backward operator, which writes into the gradients that the problem holds."""

    @abstractmethod
    def merge(self, outs: tuple[Array, ...], lses: tuple[Array, ...], layout: int) -> tuple[Array, Array]:
        """The merge operator, under the framework's differentiation."""

    def append(self, arrays: Problem, layout: int, interleaved: bool, compute_scales: bool) -> None:
        _native.append(self.handle, arrays, layout, interleaved, compute_scales)

    def quantize(self, x: Array, out: Array, scales: Array, layout: int, hadamard: bool) -> None:
        _native.quantize(self.handle, x, out, scales, layout, hadamard)

    @abstractmethod
    def note_written(self, arrays: Iterable[Array]) -> None:
        """Called after the caller's own arrays were written in place."""

    @abstractmethod
    def device(self, array: Array) -> object: ...

    @abstractmethod
    def broadcast(self, array: Array, shape: Sequence[int]) -> Array: ...

    @abstractmethod
    def to_numpy(self, array: Array) -> Array: ...

    @abstractmethod
    def move(self, array: Array, device: object) -> Array:
        """Takes a NumPy array or one of the framework's own."""


def require(package: str, user: str) -> None:
    """Imports a package, or says what to install."""
    title, oldest = _OLDEST[package]
    try:
        version = [int(number) for number in re.findall(r"\d+", importlib.import_module(package).__version__)[:2]]
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        version = []
    if version < oldest:
        raise ImportError(f"{user} needs {title} {oldest[0]}.{oldest[1]} or later: pip install --upgrade {package}")


def plain_number(value: Any) -> Any:
    """A NumPy scalar as Python's own. torch.compile traces one as an array, which no operator takes for a number."""
    return value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else value


def refuse_masked(value: object, name: str) -> None:
    """NumPy's masked arrays show only their data to C and to JAX."""
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        keyword = (name in OPTIONS and OPTIONS[name].keyword) or name
        raise TypeError(
            f"{keyword} is a masked array, whose mask would be ignored; pass a plain array, such as its filled(), "
            "and hide keys with a boolean mask="
        )


def refuse_gradients(fields: Problem, obstacle: str) -> None:
    for name, value in fields.items():
        if getattr(value, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
            raise NotImplementedError(f"{name} requires grad, but {obstacle} has no backward pass; use torch.no_grad()")
