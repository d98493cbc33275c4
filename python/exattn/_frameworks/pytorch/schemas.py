"""The operators' signatures, and how a problem becomes their arguments."""

from collections.abc import Sequence
from typing import Any

import torch

from exattn._frameworks.base import Problem, plain_number
from exattn._options import OPTIONS, RESULT_TANGENTS, TABLES, TANGENT_OF, fields_of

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
_SCORE = {"score.steps": "SymInt[]?", "score.tables": "Tensor[]"}
_TANGENTS = dict.fromkeys(TANGENT_OF.values(), "Tensor?")
_DECLARED = _INPUTS | _SAVED | _NEEDS | _SCORE | _TANGENTS | dict.fromkeys(RESULT_TANGENTS, "Tensor")
_DECLARED |= {"return_max": "bool", "needs_d_tables": "int"}  # the second has a bit for each table
_FORWARD_OPTIONS = [name for name in OPTIONS if name not in ("out_rest", "own_results")]
_BACKWARD_OPTIONS = [name for name in OPTIONS if name != "rest_type"]
_TANGENT_OPTIONS = [name for name in _BACKWARD_OPTIONS if name not in ("float32_results", "own_results")]
FORWARD = (*_INPUTS, *_FORWARD_OPTIONS)
BACKWARD = (*_SAVED, *_INPUTS, *_NEEDS, *_BACKWARD_OPTIONS)
# Saved programs fix how many results those two have. These have one more: the rows' maxima, and the tables' gradients.
SCORED = (*_INPUTS, "return_max", *_SCORE, *_FORWARD_OPTIONS)
SCORED_BACKWARD = (*_SAVED, *_INPUTS, *_NEEDS, "needs_d_tables", *_SCORE, *_BACKWARD_OPTIONS)
FORWARD_TANGENT = ("out", "lse", *_INPUTS, *_TANGENTS, *_TANGENT_OPTIONS)
BACKWARD_TANGENT = (*_SAVED, *_INPUTS, *_TANGENTS, *RESULT_TANGENTS, "needs_d_bias", *_TANGENT_OPTIONS)
PASSES = {
    "attention": (FORWARD, 2),
    "attention_backward": (BACKWARD, 5),
    "scored_attention": (SCORED, 3),
    "scored_attention_backward": (SCORED_BACKWARD, 6),
    "attention_tangent": (FORWARD_TANGENT, 2),
    "attention_backward_tangent": (BACKWARD_TANGENT, 4),
}  # each operator's arguments, and its count of results
APPENDED = ("k", "v", "k_cache", "v_cache", "slots", "cos", "sin", "positions", "k_scale", "v_scale")
CACHED = ("k_cache", "v_cache", "k_scale", "v_scale")  # those that may be written
_DEFAULTS = {name: option.default for name, option in OPTIONS.items()}
_NUMBERS, _FLAGS = fields_of("integer", "number"), (*fields_of("flag"), "return_max")
_FLOATS = fields_of("number")


def _declaration(name: str) -> str:
    spelling = {"window[0]": "window_left", "window[1]": "window_right"}.get(name, name.replace(".", "_"))
    if name not in OPTIONS:
        return f"{_DECLARED[name]} {spelling}"
    option = OPTIONS[name]
    return f"{_TYPES[option.kind]}{'?' * (option.default is None)} {spelling}={option.default}"


def _schema(names: Sequence[str]) -> str:
    return ", ".join(map(_declaration, names))


_APPENDING = "int layout, bool interleaved, bool compute_scales"
# See writes.py. `views` has "name owner type rank" for each, and `places` its first byte, shape and strides.
_VIEWS = f"str[] views, SymInt[] places, {', '.join(f'Tensor? {name}' for name in APPENDED)}, {_APPENDING}"
WRITING = f"Tensor(a!) a, Tensor(b!) b, Tensor(c!) c, Tensor(d!) d, {_VIEWS}"
TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)

library = torch.library.Library("exattn", "DEF")
for _definition in (
    *(f"{name}({_schema(names)}) -> ({', '.join(['Tensor'] * count)})" for name, (names, count) in PASSES.items()),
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
    for name in _FLOATS:
        if isinstance(problem.get(name), torch.Tensor):  # the dispatcher would take its value and drop its tangent
            raise TypeError(f"{name} must be a number, not Tensor")
    problem = problem | {name: plain_number(problem[name]) for name in _NUMBERS if name in problem}
    seed = problem.get("seed")
    if seed is not None:
        if not 0 <= seed < 2**64:
            raise ValueError(f"seed is {seed}; it must lie in [0, 2^64)")
        problem = problem | {"seed": seed - 2**64 if seed >= 2**63 else seed}  # an operator's integers are signed
    flags = {name: bool(problem.get(name)) for name in _FLAGS}
    problem = _DEFAULTS | problem | flags
    problem["score.tables"] = [problem[name] for name in TABLES if name in problem] if "score.steps" in problem else []
    return [problem.get(name) for name in names]


def as_problem(arguments: Sequence[Any], names: Sequence[str] = FORWARD) -> Problem:
    """The dispatcher leaves out the defaults at the end."""
    pairs = zip(names, arguments, strict=False)
    problem = {name: value for name, value in pairs if value is not None and value is not False}
    if "window[0]" in problem:
        problem.setdefault("window[1]", -1)  # the one default that is not C's
    if "score.tables" in problem:
        tables = problem.pop("score.tables")
        problem |= {TABLES[n]: table for n, table in enumerate(tables)}
    if "seed" in problem:
        problem["seed"] %= 2**64
    return problem
