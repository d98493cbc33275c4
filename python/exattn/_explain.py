"""How a call would run, and what it would compute and move."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from exattn import _native, _operators
from exattn._frameworks.base import Array, Arrays
from exattn._frameworks.outline import Outlines, TypeName, is_shape, outline_arguments
from exattn._frameworks.registry import framework_of, named_framework
from exattn._problem import normalise

_PREFIXES = ("n", "u", "m", "", "k", "M", "G", "T", "P", "E")


def _amount(number: float, unit: str) -> str:
    rounded = float(f"{number:.3g}")
    power = min(max(math.floor(math.log10(rounded) / 3), -3), 6) if 0 < rounded < math.inf else 0
    return f"{rounded / 1000**power:.3g} {_PREFIXES[power + 3]}{unit}"


@dataclass(frozen=True)
class Explanation:
    """How a call would run, and a model of its cost. It prints as a table."""

    kernel: str  # for people to read; names may change
    tile_queries: int
    tile_keys: int
    splits: int  # about how many a row's keys (split-KV), or a key's queries (split-Q), are cut into
    workspace_bytes: int
    operations: float  # of the matrix products, for the pairs that are visible
    memory_bytes: float  # to and from the device's memory
    l2_bytes: float
    least_bytes: float  # each input that is in use once, and each output once
    standard_bytes: float  # what attention that stores its scores would move to and from memory
    arithmetic_seconds: float  # each of these alone, at the device's nominal rate
    memory_seconds: float
    l2_seconds: float
    limit: Literal["arithmetic", "memory", "l2"]  # the longest of the three
    assumes_values: bool  # lengths count as full, packed sequences as equal, and masks as keeping every key
    score_path: Literal["fused", "interpreted"] | None = None  # how a score function runs, if there is one

    def __str__(self) -> str:
        def row(name: str, amount: str, seconds: float) -> str:
            return f"{name:11}{amount:>11}{_amount(seconds, 's'):>10}{'  the limit' * (name.lower() == self.limit)}"

        def beside(name: str, moved: float) -> str:
            return f"{name:11}{_amount(moved, 'B'):>11}  {moved / max(self.memory_bytes, 1):.2f} x exattn's memory"

        lines = [
            self.kernel,
            f"tiles of {self.tile_queries} x {self.tile_keys}, {self.splits} split{'s' * (self.splits != 1)},"
            f" {_amount(self.workspace_bytes, 'B')} of workspace",
            row("arithmetic", _amount(self.operations, "FLOP"), self.arithmetic_seconds),
            row("L2", _amount(self.l2_bytes, "B"), self.l2_seconds),
            row("memory", _amount(self.memory_bytes, "B"), self.memory_seconds),
            beside("  least", self.least_bytes),
            beside("  standard", self.standard_bytes),
        ]
        if self.score_path:
            lines.append(f"The score function is {self.score_path}.")
        if self.assumes_values:
            lines.append("This takes lengths as full, packed sequences as equal, and masks as keeping every key.")
        return "\n".join(lines)


class _Shapes(Outlines):
    def lower_score(self, function: Callable[..., Any], q: Array, **sizes: Any) -> tuple[list[int], list[Array]]:
        """Score functions are written in PyTorch."""
        return named_framework("torch").lower_score(function, q, **sizes)


def explain(
    q: Array,
    k: Array,
    v: Array,
    *,
    backward: bool = False,
    device: str | None = None,
    dtype: object = None,
    kv_dtype: object = None,
    **options: Any,
) -> Explanation:
    """Says how `attention(q, k, v, **options)` or its backward pass would run. It runs nothing and reads no array.

    Args:
        q, k, v: Arrays, or just their shapes. With shapes, the options that are arrays are given as shapes too.
        device: "h100", "h200" or "cpu". Such a GPU need not be there. Default: the arrays' device, or this CPU.
        dtype: With shapes, the type of q, or its name. Default: bfloat16.
        kv_dtype: With shapes, that of k and v. Default: dtype.
    """
    if not isinstance(device, str | None):
        raise TypeError(f"device must be a name, such as 'h100', not {type(device).__name__}")
    arguments = {"q": q, "k": k, "v": v} | options
    arrays: Arrays
    if is_shape(q):
        q_type = TypeName.of("bfloat16" if dtype is None else dtype)
        arrays = _Shapes()
        arguments = outline_arguments(arguments, q_type, q_type if kv_dtype is None else TypeName.of(kv_dtype))
    elif dtype is kv_dtype is None:
        arrays = framework_of(q, "q")
    else:
        raise ValueError("dtype and kv_dtype go with shapes, but q is an array, which has its own type")
    out, return_lse = arguments.pop("out", None), arguments.pop("return_lse", False)
    return_max = arguments.pop("return_max", False)
    q, k, v = map(arguments.pop, "qkv")
    problem = normalise(arrays, q, k, v, arguments)
    if out is not None:
        problem["out"] = out
    if return_max and not backward:
        problem["return_max"] = 1
    arrays.check_arrays(problem)
    _operators.add_results(arrays, problem, with_lse=backward or return_lse)
    if backward:
        problem["d_out"] = problem["out"]
        _operators.add_gradients(arrays, problem)
    return Explanation(*_native.explain(arrays.handle, _operators.as_fields(problem), device))
