"""Checks of the arguments that are computed with before C sees them, or that C never sees."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from exattn._frameworks.base import plain_number


def number(name: str, value: Any, kind: type = float) -> Any:
    """Callers also pass NumPy's scalars, and tensors with one. A GPU's could be read only by waiting for it."""
    if type(value) is kind:
        return value
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(f"{name} requires grad, but has no gradient; pass a number, or detach it")
    if isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None:
        raise NotImplementedError(f"{name} has a tangent, but no forward-mode derivative; pass a number, or detach it")
    plain = value.item() if isinstance(value, Tensor) and value.is_cpu and value.ndim == 0 else plain_number(value)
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


def is_readable(values: Tensor) -> bool:
    """Only on the CPU does looking not mean waiting. Elsewhere the kernels report bad values."""
    return values.is_cpu and not torch.compiler.is_compiling()


def check_range(name: str, values: Tensor, most: int | Tensor, meaning: str) -> None:
    if is_readable(values) and (bad := (values < 0) | (values > most)).any():
        raise ValueError(f"{name} holds {int(values[bad][0])}; each value must lie from 0 to {meaning}")


def checked_lengths(name: str, leftpad: Tensor | None, q: Tensor, lengths: Tensor) -> Tensor:
    """Kernels take any key range. So a sequence with a bad `leftpad` gets a length of -1, which they report."""
    if leftpad is None:
        return lengths
    check_indices(name, leftpad, q, lengths.shape[0])
    check_range(name, leftpad, lengths, "the length of its sequence")
    return lengths if is_readable(leftpad) else lengths.where((leftpad >= 0) & (leftpad <= lengths), -1)


def check_out(name: str, out: Tensor | None, q: Tensor, v: Tensor) -> None:
    """The result is copied there, which would convert and broadcast."""
    shape, dtype = (*q.shape[:-1], v.shape[-1]), torch.bfloat16 if q.itemsize == 1 else q.dtype
    if out is not None and (out.shape, out.dtype, out.device) != (shape, dtype, q.device):
        raise ValueError(
            f"{name} is {out.dtype} {tuple(out.shape)} on {out.device}; it must be {dtype} {shape} on {q.device}"
        )
