"""Arrays that are only a shape and a type, so that a call can be explained without memory or a framework."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from exattn import _native
from exattn._frameworks.base import Array, Arrays
from exattn._options import OPTIONS, SCALES


class TypeName(str):
    @classmethod
    def of(cls, dtype: object) -> "TypeName":
        """Takes a name, or a type of any framework."""
        return cls(str(getattr(dtype, "__name__", dtype)).removeprefix("torch."))

    @property
    def itemsize(self) -> int:
        return 1 if self.startswith(("float8", "int8")) else 2 if self.endswith("16") else 4


@dataclass(frozen=True)
class Outline:
    shape: tuple[int, ...]
    dtype: object


class Outlines(Arrays):
    array_type = Outline
    handle = _native.outline_framework(Outline)
    float32 = "float32"

    def bfloat16(self) -> object:
        return "bfloat16"

    def empty(self, like: Array, shape: Sequence[int], dtype: object) -> Array:
        return Outline(tuple(shape), dtype)

    def empty_like(self, like: Array) -> Array:
        return like


def is_shape(value: object) -> bool:
    return isinstance(value, tuple | list)


def _outline(value: object, name: str, dtype: object) -> object:
    """Anything but a shape is left for the checks that every call has."""
    if not isinstance(value, tuple | list):
        return value
    if not all(hasattr(size, "__index__") and abs(size) < 2**63 for size in value):
        raise TypeError(f"{name} is {value!r:.60}, but a shape must hold integers of 64 bits")
    return Outline(tuple(value), dtype)


def outline_arguments(arguments: dict[str, Any], dtype: TypeName, kv_dtype: TypeName) -> dict[str, Any]:
    """Gives each shape the type that its role usually has."""
    out_type = "bfloat16" if dtype.itemsize == 1 else dtype
    types: dict[str, object] = {"q": dtype, "k": kv_dtype, "v": kv_dtype, "out": out_type}
    types |= {x.keyword: out_type if x.dtype == "out" else x.dtype for x in OPTIONS.values() if x.keyword and x.dtype}
    outlined = dict(arguments)
    for name, value in arguments.items():
        if name in types:
            outlined[name] = _outline((1,) if name in SCALES and isinstance(value, Real) else value, name, types[name])
        elif f"{name}[0]" in types and is_shape(value):
            outlined[name] = tuple(_outline(end, name, types[f"{name}[0]"]) for end in value)
    return outlined
