"""The operators that every adapter shares: allocate the results that the caller did not bring, and call C.

Result shapes are cut from the inputs' shapes whatever their rank, so that it is C that refuses a wrong one.
"""

from collections.abc import Collection, Sequence
from typing import Any, SupportsIndex

from exattn import _native
from exattn._frameworks.base import Array, Arrays, Framework, Problem
from exattn._options import TABLES

GRADIENT_OF = {"q": "dq", "k": "dk", "v": "dv", "bias": "d_bias", "sinks": "d_sinks"}
ANY_GRADIENT_OF = GRADIENT_OF | {table: f"d_tables[{n}]" for n, table in enumerate(TABLES)}


def lse_shape(shape: Sequence[Any], layout: int) -> Sequence[Any]:
    rows = tuple(shape)[:-1]
    return rows if layout == _native.BHSD else rows[:-2] + rows[:-3:-1]


def value_shape(problem: Problem) -> tuple[Any, ...]:
    """The last axis of the output, or nothing if v has none."""
    values = tuple(getattr(problem["v"], "shape", ()))[-1:]
    tail = tuple(getattr(problem["v_tail"], "shape", ()))[-1:] if "v_tail" in problem else ()
    blocks = tuple(getattr(problem.get("v_scale"), "shape", ()))[-1:] if "v_gap" in problem else ()
    if values and blocks and isinstance(problem["v_gap"], SupportsIndex):
        values = (min(max(values[0] - (blocks[0] - 1) * problem["v_gap"], 0), values[0]),)
    return (values[0] + tail[0],) if values and tail else values


def add_results(framework: Arrays, problem: Problem, with_lse: bool) -> None:
    q = problem["q"]
    shape = q.shape
    if "out" not in problem:
        is_plain = "v_tail" not in problem and "v_gap" not in problem
        values = getattr(problem["v"], "shape", ()) if is_plain else value_shape(problem)
        has_8_bits = getattr(q.dtype, "itemsize", None) == 1
        if has_8_bits or (values and shape and values[-1] != shape[-1]):
            out_shape = (*shape[:-1], *values[-1:])
            problem["out"] = framework.empty(q, out_shape, framework.bfloat16() if has_8_bits else q.dtype)
        else:
            problem["out"] = framework.empty_output(q)
    if with_lse:
        problem["lse"] = framework.empty(q, lse_shape(shape, problem.get("layout", _native.BSHD)), framework.float32)
    if "return_max" in problem:
        del problem["return_max"]
        rows = lse_shape(shape, problem.get("layout", _native.BSHD))
        problem["row_max"] = framework.empty(q, rows, framework.float32)


def needs_rest(problem: Problem, trained: Collection[str]) -> bool:
    """Whether the gradients of these inputs gain from the bits that a 16-bit output has no room for."""
    has_16_bits = problem["q"].dtype.itemsize == 2 and "float32_results" not in problem
    return has_16_bits and any(name != "v" for name in trained)


def add_gradients(framework: Arrays, problem: Problem, inputs: Sequence[str] = ()) -> None:
    """Of q, k and v, and of the other inputs named."""
    for name in ("q", "k", "v", *inputs):
        if ANY_GRADIENT_OF[name] not in problem and isinstance(problem[name], framework.array_type):
            problem[ANY_GRADIENT_OF[name]] = framework.empty_like(problem[name])


def add_tangents(framework: Arrays, problem: Problem) -> None:
    """Of out and lse, which `problem` holds."""
    for name in ("out", "lse"):
        problem[f"tangents.{name}"] = framework.empty(problem[name], problem[name].shape, problem[name].dtype)


def as_fields(problem: Problem) -> Problem:
    """A problem has an entry for each table, as for any other array. C takes them, and their gradients, as lists."""
    if "score.steps" not in problem:
        return problem
    fields, tables = dict(problem), [name for name in TABLES if name in problem]
    fields["score.tables"] = tuple(map(fields.pop, tables))
    if "d_out" in problem:
        fields["d_tables"] = tuple(fields.pop(ANY_GRADIENT_OF[name], None) for name in tables)
    return fields


def run(framework: Framework, problem: Problem) -> None:
    """The backward pass if `problem` holds d_out, else the forward pass. With tangents.out, that pass's tangent."""
    _native.attend(framework.handle, as_fields(problem), framework.workspace, problem["q"])


def forward(framework: Framework, problem: Problem, with_lse: bool) -> tuple[Array, ...]:
    """Gives out, the LSE or None, and with return_max the rows' maxima. Adds them to `problem` too."""
    add_results(framework, problem, with_lse)
    run(framework, problem)
    if "row_max" in problem:
        return problem["out"], problem.get("lse"), problem["row_max"]
    return problem["out"], problem.get("lse")


def backward(framework: Framework, problem: Problem, inputs: Sequence[str] = ()) -> tuple[Array, ...]:
    """`problem` also holds out, lse and d_out. Gives the gradients in the order of GRADIENT_OF, or None."""
    add_gradients(framework, problem, inputs)
    run(framework, problem)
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
