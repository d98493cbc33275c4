"""The operators' signatures, and how a problem becomes their arguments."""

from collections.abc import Sequence
from typing import Any

import torch

from exattn._frameworks.base import Problem, plain_number

# The C interface's fields, each with its type and its default. Saved programs hold them, so only add at the end.
OPTIONS: dict[str, tuple[str, Any]] = {
    "bias": ("Tensor?", None),
    "sinks": ("Tensor?", None),
    "layout": ("int", 0),
    "causal": ("bool", False),
    "window[0]": ("SymInt", -1),
    "window[1]": ("SymInt", -1),
    "offset": ("SymInt?", None),
    "sequence_offsets": ("Tensor?", None),
    "q_lengths": ("Tensor?", None),
    "kv_lengths": ("Tensor?", None),
    "cu_seqlens": ("Tensor?", None),
    "cu_seqlens_k": ("Tensor?", None),
    "key_start": ("Tensor?", None),
    "key_end": ("Tensor?", None),
    "mask": ("Tensor?", None),
    "block_mask.tiles": ("Tensor?", None),
    "block_mask.bits": ("Tensor?", None),
    "block_mask.queries": ("SymInt?", None),
    "block_mask.keys": ("SymInt?", None),
    "scale": ("float?", None),
    "softcap": ("float?", None),
    "alibi": ("Tensor?", None),
    "dropout": ("float?", None),
    "seed": ("SymInt?", None),
    "device_seed": ("Tensor?", None),
    "nondeterministic": ("bool", False),
    "page_table": ("Tensor?", None),
    "q_scale": ("Tensor?", None),
    "k_scale": ("Tensor?", None),
    "v_scale": ("Tensor?", None),
    "batch_invariant": ("bool", False),
    "float32_results": ("bool", False),  # not a field: out, or the gradients, are made in float32
    "rest_type": ("ScalarType?", None),  # not a field: see rest.py
    "out_rest": ("Tensor?", None),
}
_INPUTS = {"q": "Tensor", "k": "Tensor", "v": "Tensor"}
_SAVED = {"d_out": "Tensor", "d_lse": "Tensor?", "out": "Tensor", "lse": "Tensor"}
_NEEDS = {"needs_d_bias": "bool", "needs_d_sinks": "bool"}
FORWARD = (*_INPUTS, *(name for name in OPTIONS if name != "out_rest"))
BACKWARD = (*_SAVED, *_INPUTS, *_NEEDS, *(name for name in OPTIONS if name != "rest_type"))
APPENDED = ("k", "v", "k_cache", "v_cache", "slots", "cos", "sin", "positions", "k_scale", "v_scale")
CACHED = ("k_cache", "v_cache", "k_scale", "v_scale")  # those that may be written
_DEFAULTS = {name: default for name, (_, default) in OPTIONS.items()}
_NUMBERS = tuple(name for name, (kind, _) in OPTIONS.items() if kind.startswith(("float", "SymInt")))


def _schema(names: Sequence[str]) -> str:
    renamed = {"window[0]": "window_left", "window[1]": "window_right"}
    required = {name: f"{kind} {name}" for name, kind in (_SAVED | _INPUTS | _NEEDS).items()}
    options = {n: f"{kind} {renamed.get(n, n.replace('.', '_'))}={default}" for n, (kind, default) in OPTIONS.items()}
    return ", ".join((required | options)[name] for name in names)


_APPENDING = "int layout, bool interleaved, bool compute_scales"
# See writes.py. `views` has "name owner type rank" for each, and `places` its first byte, shape and strides.
_VIEWS = f"str[] views, SymInt[] places, {', '.join(f'Tensor? {name}' for name in APPENDED)}, {_APPENDING}"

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
    f"append_within(Tensor(a!) a, Tensor(b!) b, Tensor(c!) c, Tensor(d!) d, {_VIEWS}) -> ()",
    "quantize(Tensor x, Tensor(a!) out, Tensor(b!) scales, int layout, bool hadamard) -> ()",
):
    library.define(_definition, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
ops = torch.ops.exattn


def as_arguments(problem: Problem, names: Sequence[str] = FORWARD) -> list[Any]:
    problem = problem | {name: plain_number(problem[name]) for name in _NUMBERS if name in problem}
    seed = problem.get("seed")
    if seed is not None:
        if not 0 <= seed < 2**64:
            raise ValueError(f"seed is {seed}; it must lie in [0, 2^64)")
        problem = problem | {"seed": seed - 2**64 if seed >= 2**63 else seed}  # an operator's integers are signed
    flags = {name: bool(problem.get(name)) for name in ("causal", "nondeterministic", "batch_invariant")}
    problem = _DEFAULTS | problem | flags
    return [problem.get(name) for name in names]


def as_problem(arguments: Sequence[Any], names: Sequence[str] = FORWARD) -> Problem:
    """The dispatcher leaves out the defaults at the end."""
    pairs = zip(names, arguments, strict=False)
    problem = {name: value for name, value in pairs if value is not None and value is not False}
    if "seed" in problem:
        problem["seed"] %= 2**64
    return problem
