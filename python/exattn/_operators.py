"""The operators that every adapter shares: allocate the results that the caller did not bring, and call C.

Result shapes are cut from the inputs' shapes whatever their rank, so that it is C that refuses a wrong one.
"""

from collections.abc import Collection, Sequence
from typing import Any

from exattn import _native
from exattn._frameworks.base import Array, Arrays, Framework, Problem

GRADIENT_OF = {"q": "dq", "k": "dk", "v": "dv", "bias": "d_bias", "sinks": "d_sinks"}


def lse_shape(shape: Sequence[Any], layout: int) -> Sequence[Any]:
    rows = tuple(shape)[:-1]
    return rows if layout == _native.BHSD else rows[:-2] + rows[:-3:-1]


def value_shape(problem: Problem) -> tuple[Any, ...]:
    """The last axis of the output, or nothing if v has none."""
    values = tuple(getattr(problem["v"], "shape", ()))[-1:]
    tail = tuple(getattr(problem["v_tail"], "shape", ()))[-1:] if "v_tail" in problem else ()
    return (values[0] + tail[0],) if values and tail else values


def add_results(framework: Arrays, problem: Problem, with_lse: bool) -> None:
    q = problem["q"]
    shape = q.shape
    if "out" not in problem:
        values = value_shape(problem) if "v_tail" in problem else getattr(problem["v"], "shape", ())
        has_8_bits = getattr(q.dtype, "itemsize", None) == 1
        if has_8_bits or (values and shape and values[-1] != shape[-1]):
            out_shape = (*shape[:-1], *values[-1:])
            problem["out"] = framework.empty(q, out_shape, framework.bfloat16() if has_8_bits else q.dtype)
        else:
            problem["out"] = framework.empty_output(q)
    if with_lse:
        problem["lse"] = framework.empty(q, lse_shape(shape, problem.get("layout", _native.BSHD)), framework.float32)


def needs_rest(problem: Problem, trained: Collection[str]) -> bool:
    """Whether the gradients of these inputs gain from the bits that a 16-bit output has no room for."""
    has_16_bits = problem["q"].dtype.itemsize == 2 and "float32_results" not in problem
    return has_16_bits and any(name != "v" for name in trained)


def add_gradients(framework: Arrays, problem: Problem, inputs: Sequence[str] = ()) -> None:
    """Of q, k and v, and of the other inputs named."""
    for name in ("q", "k", "v", *inputs):
        if GRADIENT_OF[name] not in problem and isinstance(problem[name], framework.array_type):
            problem[GRADIENT_OF[name]] = framework.empty_like(problem[name])


def forward(framework: Framework, problem: Problem, with_lse: bool) -> tuple[Array, Array]:
    """Adds its results to `problem` too."""
    add_results(framework, problem, with_lse)
    _native.attend(framework.handle, problem, framework.workspace, problem["q"])
    return problem["out"], problem.get("lse")


def backward(framework: Framework, problem: Problem, inputs: Sequence[str] = ()) -> tuple[Array, ...]:
    """`problem` also holds out, lse and d_out. Gives the gradients in the order of GRADIENT_OF, or None."""
    add_gradients(framework, problem, inputs)
    _native.attend(framework.handle, problem, framework.workspace, problem["q"])
    return tuple(map(problem.get, GRADIENT_OF.values()))


def merge(framework: Framework, outs: tuple[Array, ...], lses: tuple[Array, ...], layout: int) -> tuple[Array, Array]:
    first = outs[0]
    out = framework.empty(first, first.shape, first.dtype)
    lse = framework.empty(first, lse_shape(first.shape, layout), framework.float32)
    _native.merge(framework.handle, layout, outs, lses, out, lse)
    return out, lse


def merge_backward(
    framework: Framework,
    outs: tuple[Array, ...],
    lses: tuple[Array, ...],
    layout: int,
    merged: tuple[Array, Array],
    d_merged: tuple[Array, Array | None],
) -> tuple[Array, ...]:
    """The gradients of the outs, then those of the LSEs."""
    d_outs, d_lses = tuple(map(framework.empty_like, outs)), tuple(map(framework.empty_like, lses))
    _native.merge(framework.handle, layout, outs, lses, *merged, (*d_merged, d_outs, d_lses))
    return d_outs + d_lses
