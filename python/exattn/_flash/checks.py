"""Checks of the arguments that are computed with before C sees them, or that C never sees."""

from typing import Any

import torch
from torch import Tensor

from exattn._framework import plain_number


def number(name: str, value: Any, kind: type = float) -> Any:
    """Callers also pass NumPy's scalars, and tensors with one. A GPU's could be read only by waiting for it."""
    is_readable = isinstance(value, Tensor) and value.is_cpu and value.ndim == 0
    plain = value.item() if is_readable else plain_number(value)
    if not isinstance(plain, (int, kind, torch.SymInt)):
        given = (
            f"a tensor of shape {tuple(value.shape)} on {value.device}" if isinstance(plain, Tensor) else repr(plain)
        )
        raise TypeError(f"{name} is {given}; it must be {'an integer' if kind is int else 'a number'} on the host")
    return plain


def check_indices(name: str, given: object, q: Tensor, rows: int | None = None, rank: int = 1) -> None:
    if not isinstance(given, Tensor):
        raise TypeError(f"{name} is {given!r:.40}; it must be a tensor of int32 or int64")
    if given.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has type {given.dtype}; it must be int32 or int64")
    if given.device != q.device:
        raise ValueError(f"{name} is on device {given.device}; it must be on {q.device}, like q")
    if given.ndim != rank or (rows is not None and given.shape[0] != rows):
        wanted = f"rank {rank}" + ("" if rows is None else f", and a first axis of {rows}")
        raise ValueError(f"{name} has shape {tuple(given.shape)}; it must have {wanted}")


def check_range(name: str, values: Tensor, most: int | Tensor, meaning: str) -> None:
    """Only on the CPU, where looking does not mean waiting."""
    if values.is_cpu and not torch.compiler.is_compiling() and (bad := (values < 0) | (values > most)).any():
        raise ValueError(f"{name} holds {int(values[bad][0])}; each value must lie from 0 to {meaning}")
