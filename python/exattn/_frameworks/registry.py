"""Which library an array belongs to. A framework's module is loaded on first use, since it imports that library."""

import sys

from exattn._frameworks.base import Array, Framework, refuse_masked

_ARRAY_TYPES = {"torch": "Tensor", "numpy": "ndarray", "jax": "Array"}

_by_type: dict[type, Framework] = {}


def named_framework(package: str) -> Framework:
    # Import statements, because torch.compile runs those as it traces, but cannot follow importlib.
    if package == "torch":
        from exattn._frameworks.pytorch.framework import FRAMEWORK as TORCH

        return TORCH
    if package == "jax":
        from exattn._frameworks.jax.framework import FRAMEWORK as JAX

        return JAX
    from exattn._frameworks.numpy import FRAMEWORK as NUMPY

    return NUMPY


def framework_of(array: Array, name: str) -> Framework:
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling() and isinstance(array, torch.Tensor):
        return named_framework("torch")  # or each change to the table would make it compile again
    return _by_type.get(type(array)) or _recognise(array, name)


def _recognise(array: Array, name: str) -> Framework:
    kind = type(array)
    refuse_masked(array, name)
    for package, array_type in _ARRAY_TYPES.items():
        if package in sys.modules and isinstance(array, getattr(sys.modules[package], array_type)):
            return _by_type.setdefault(kind, named_framework(package))
    if hasattr(kind, "__dlpack__"):
        from exattn._frameworks.dlpack import DLPack

        return DLPack(array, name)
    raise TypeError(f"{name} must be a NumPy array or a PyTorch tensor, or of JAX or DLPack, not {kind.__name__}")
