"""The kernels of the operators, and their registration with the dispatcher."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from exattn import _native, _operators
from exattn._frameworks.base import Framework, Problem
from exattn._frameworks.pytorch import autograd, flops, rest, second_order, unscaled, writes
from exattn._frameworks.pytorch.autocast import autocast
from exattn._frameworks.pytorch.dispatch import cut_into_tables
from exattn._frameworks.pytorch.schemas import APPENDED, PASSES, as_problem, library, ops
from exattn._frameworks.pytorch.vmap import map_as_batch, map_by_index
from exattn._options import TABLES


def _attention(framework: Framework, runs: bool, problem: Problem) -> tuple[Tensor | None, ...]:
    if problem.pop("float32_results", False):
        q = problem["q"]
        problem["out"] = framework.empty(q, (*q.shape[:-1], *_operators.value_shape(problem)), torch.float32)
    rest_type = problem.pop("rest_type", None)
    _operators.add_results(framework, problem, rest_type is None)
    second = problem["lse"] if rest_type is None else rest.allocate(problem, rest_type)
    if runs and rest_type is not None:
        problem |= {"lse": rest.lse_in(second), "out_rest": rest.unpacked(problem, second)}
    if runs:
        unscaled.add_scales(problem)
        _operators.run(framework, problem)
    return problem["out"], second, problem.get("row_max")


def _backward(framework: Framework, runs: bool, problem: Problem) -> tuple[Tensor | None, ...]:
    """With tangents, the tangent of that pass."""
    problem.pop("own_results", None)
    wanted = [name for name in ("bias", "sinks") if problem.pop(f"needs_d_{name}", False) and name in problem]
    if problem.pop("float32_results", False):
        for name in (*"qkv", *wanted):
            problem[_operators.GRADIENT_OF[name]] = framework.empty(problem[name], problem[name].shape, torch.float32)
    _operators.add_gradients(framework, problem, wanted)
    d_tables = _add_table_gradients(framework, runs, problem, problem.pop("needs_d_tables", 0))
    if runs:
        _run_with_rest(framework, problem)
    return *map(problem.get, _operators.GRADIENT_OF.values()), d_tables


def _add_table_gradients(framework: Framework, runs: bool, problem: Problem, needs: int) -> Tensor | None:
    if not needs:
        return None
    tables = [name for n, name in enumerate(TABLES) if needs >> n & 1 and name in problem]
    joined: Tensor = framework.empty(problem["q"], (sum(problem[name].numel() for name in tables),), torch.float32)
    if runs:
        problem |= {_operators.ANY_GRADIENT_OF[n]: x for n, x in cut_into_tables(joined, problem, tables).items()}
    return joined


def _tangent(framework: Framework, runs: bool, problem: Problem) -> tuple[Tensor | None, ...]:
    _operators.add_tangents(framework, problem)
    if runs:
        _run_with_rest(framework, problem)
    return problem["tangents.out"], problem["tangents.lse"]


def _run_with_rest(framework: Framework, problem: Problem) -> None:
    if "out_rest" in problem:
        problem["out_rest"] = rest.unpacked(problem, problem["out_rest"])
    _operators.run(framework, problem)


def _pass(kernel: Any, names: Sequence[str], count: int, *arguments: Any) -> tuple[Tensor, ...]:
    """A result that was not asked for is an empty placeholder."""
    flops.register()
    problem = as_problem(arguments, names)
    return tuple([problem["q"].new_empty(0) if x is None else x for x in kernel(problem)[:count]])


def _merge(framework: Framework, outs: list[Tensor], lses: list[Tensor], layout: int = 0) -> tuple[Tensor, Tensor]:
    return _operators.merge(framework, tuple(outs), tuple(lses), layout)


def _fake_merge(outs: list[Tensor], lses: list[Tensor], layout: int = 0) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape), lses[0].new_empty(lses[0].shape)


def _merge_backward(
    framework: Framework,
    d_out: Tensor,
    d_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    outs: list[Tensor],
    lses: list[Tensor],
    layout: int = 0,
) -> list[Tensor]:
    return list(_operators.merge_backward(framework, tuple(outs), tuple(lses), layout, (out, lse), (d_out, d_lse)))


def _fake_merge_backward(framework: Framework, *arguments: Any) -> list[Tensor]:
    return [framework.empty_like(part) for part in (*arguments[4], *arguments[5])]


def _append(framework: Framework, *arguments: Any) -> None:
    arrays = as_problem(arguments, APPENDED)
    if not arguments[-1]:  # compute_scales
        unscaled.add_scales(arrays)
    _native.append(framework.handle, arrays, *arguments[len(APPENDED) :])


def _quantize(framework: Framework, *arguments: Any) -> None:
    _native.quantize(framework.handle, *arguments)


def _register_passes(framework: Framework) -> None:
    for name, kernel, derivative in (
        ("attention", _attention, autograd.attention),
        ("scored_attention", _attention, autograd.attention),
        ("attention_backward", _backward, second_order.attention_backward),
        ("scored_attention_backward", _backward, second_order.attention_backward),
        ("attention_tangent", _tangent, second_order.attention_tangent),
        ("attention_backward_tangent", _backward, second_order.attention_backward_tangent),
    ):
        operator, (names, count) = getattr(ops, name).default, PASSES[name]
        # With runs=False a kernel only allocates, which is what fake tensors need.
        real, fake = (partial(_pass, partial(kernel, framework, runs), names, count) for runs in (True, False))
        library.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(operator, fake)
        library.impl(name, partial(derivative, operator, names), "Autograd")
        torch.library.register_vmap(operator, partial(map_as_batch, operator, names))
        for key in ("AutocastCPU", "AutocastCUDA") if kernel is _attention else ():
            library.impl(name, partial(autocast, operator, names), key)


def register(framework: Framework) -> None:
    _register_passes(framework)
    for name, kernel, fake in (
        ("merge", partial(_merge, framework), _fake_merge),
        ("merge_backward", partial(_merge_backward, framework), partial(_fake_merge_backward, framework)),
        ("append", partial(_append, framework), lambda *arguments: None),
        ("appended", writes.appended, writes.fake_appended),
        ("append_within", writes.append_within, lambda *arguments: None),
        ("quantize", partial(_quantize, framework), lambda *arguments: None),
    ):
        library.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"exattn::{name}", fake)
    for name in ("merge", "merge_backward"):
        library.impl(name, getattr(autograd, name), "Autograd")
    for name, function in (("append", "append"), ("appended", "append"), ("quantize", "quantize")):
        library.impl(name, partial(autograd.without_derivative, function, getattr(ops, name).default), "Autograd")
    torch.library.register_torch_dispatch("exattn::append", FunctionalTensorMode, writes.functional_append)
    torch.library.register_torch_dispatch("exattn::quantize", FunctionalTensorMode, writes.functional_quantize)
    torch.library.register_vmap("exattn::merge", partial(map_by_index, ops.merge))
    torch.library.register_vmap("exattn::merge_backward", partial(map_by_index, ops.merge_backward))
