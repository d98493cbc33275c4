"""The operators' signatures, and how a problem becomes their arguments."""

from collections.abc import Sequence
from typing import Any

import torch

from exattn._frameworks.base import Problem, plain_number
from exattn._options import OPTIONS, fields_of

_TYPES = {
    "array": "Tensor",
    "flag": "bool",
    "enum": "int",
    "integer": "SymInt",
    "number": "float",
    "dtype": "ScalarType",
}
_INPUTS = {"q": "Tensor", "k": "Tensor", "v": "Tensor"}
_SAVED = {"d_out": "Tensor", "d_lse": "Tensor?", "out": "Tensor", "lse": "Tensor"}
_NEEDS = {"needs_d_bias": "bool", "needs_d_sinks": "bool"}
FORWARD = (*_INPUTS, *(name for name in OPTIONS if name not in ("out_rest", "own_results")))
BACKWARD = (*_SAVED, *_INPUTS, *_NEEDS, *(name for name in OPTIONS if name != "rest_type"))
APPENDED = ("k", "v", "k_cache", "v_cache", "slots", "cos", "sin", "positions", "k_scale", "v_scale")
CACHED = ("k_cache", "v_cache", "k_scale", "v_scale")  # those that may be written
_DEFAULTS = {name: option.default for name, option in OPTIONS.items()}
_NUMBERS, _FLAGS = fields_of("integer", "number"), fields_of("flag")


def _declaration(name: str) -> str:
    if name not in OPTIONS:
        return f"{(_SAVED | _INPUTS | _NEEDS)[name]} {name}"
    option, spelling = OPTIONS[name], {"window[0]": "window_left", "window[1]": "window_right"}.get(name, name)
    return f"{_TYPES[option.kind]}{'?' * (option.default is None)} {spelling.replace('.', '_')}={option.default}"


def _schema(names: Sequence[str]) -> str:
    return ", ".join(map(_declaration, names))


_APPENDING = "int layout, bool interleaved, bool compute_scales"
# See writes.py. `views` has "name owner type rank" for each, and `places` its first byte, shape and strides.
_VIEWS = f"str[] views, SymInt[] places, {', '.join(f'Tensor? {name}' for name in APPENDED)}, {_APPENDING}"
WRITING = f"Tensor(a!) a, Tensor(b!) b, Tensor(c!) c, Tensor(d!) d, {_VIEWS}"
TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)

library = torch.library.Library("exattn", "DEF")
for _definition in (
    f"attention({_schema(FORWARD)}) -> (Tensor, Tensor)",
    f"attention_backward({_schema(BACKWARD)}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "merge(Tensor[] outs, Tensor[] lses, int layout=0) -> (Tensor, Tensor)",
    "merge_backward(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, Tensor[] outs, Tensor[] lses, int layout=0)"
    " -> Tensor[]",
    "append(Tensor k, Tensor? v, Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor slots, Tensor? cos, Tensor? sin,"
    f" Tensor? positions, Tensor(c!)? k_scale, Tensor(d!)? v_scale, {_APPENDING}) -> ()",
    f"appended(Tensor a, Tensor b, Tensor c, Tensor d, {_VIEWS}) -> (Tensor, Tensor, Tensor, Tensor)",
    f"append_within({WRITING}) -> ()",
    "quantize(Tensor x, Tensor(a!) out, Tensor(b!) scales, int layout, bool hadamard) -> ()",
):
    library.define(_definition, tags=TAGS)
ops = torch.ops.exattn


def as_arguments(problem: Problem, names: Sequence[str] = FORWARD) -> list[Any]:
    problem = problem | {name: plain_number(problem[name]) for name in _NUMBERS if name in problem}
    seed = problem.get("seed")
    if seed is not None:
        if not 0 <= seed < 2**64:
            raise ValueError(f"seed is {seed}; it must lie in [0, 2^64)")
        problem = problem | {"seed": seed - 2**64 if seed >= 2**63 else seed}  # an operator's integers are signed
    flags = {name: bool(problem.get(name)) for name in _FLAGS}
    problem = _DEFAULTS | problem | flags
    return [problem.get(name) for name in names]


def as_problem(arguments: Sequence[Any], names: Sequence[str] = FORWARD) -> Problem:
    """The dispatcher leaves out the defaults at the end."""
    pairs = zip(names, arguments, strict=False)
    problem = {name: value for name, value in pairs if value is not None and value is not False}
    if "window[0]" in problem:
        problem.setdefault("window[1]", -1)  # the one default that is not C's
    if "seed" in problem:
        problem["seed"] %= 2**64
    return problem
