"""The kernels of the operators, and their registration with the dispatcher."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from exattn import _native, _operators
from exattn._frameworks.base import Framework
from exattn._frameworks.pytorch import autograd, flops, rest, unscaled, writes
from exattn._frameworks.pytorch.autocast import autocast
from exattn._frameworks.pytorch.schemas import APPENDED, BACKWARD, FORWARD, as_problem, library, ops
from exattn._frameworks.pytorch.vmap import map_as_batch, map_by_index


# With runs=False a kernel only allocates, which is what fake tensors need.
def _attention(framework: Framework, runs: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    flops.register()
    problem = as_problem(arguments)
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
        _operators.forward(framework, problem, with_lse=False)
    return problem["out"], second


def _attention_backward(framework: Framework, runs: bool, *arguments: Any) -> tuple[Tensor, ...]:
    flops.register()
    problem = as_problem(arguments, BACKWARD)
    wanted = [name for name in ("bias", "sinks") if problem.pop(f"needs_d_{name}", False) and name in problem]
    if problem.pop("float32_results", False):
        for name in (*"qkv", *wanted):
            problem[_operators.GRADIENT_OF[name]] = framework.empty(problem[name], problem[name].shape, torch.float32)
    if runs and "out_rest" in problem:
        problem["out_rest"] = rest.unpacked(problem, problem["out_rest"])
    (_operators.backward if runs else _operators.add_gradients)(framework, problem, wanted)
    return tuple(problem[n] if n in problem else problem["q"].new_empty(0) for n in _operators.GRADIENT_OF.values())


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


def register(framework: Framework) -> None:
    for name, kernel, fake in (
        ("attention", partial(_attention, framework, True), partial(_attention, framework, False)),
        (
            "attention_backward",
            partial(_attention_backward, framework, True),
            partial(_attention_backward, framework, False),
        ),
        ("merge", partial(_merge, framework), _fake_merge),
        ("merge_backward", partial(_merge_backward, framework), partial(_fake_merge_backward, framework)),
        ("append", partial(_append, framework), lambda *arguments: None),
        ("appended", writes.appended, writes.fake_appended),
        ("append_within", writes.append_within, lambda *arguments: None),
        ("quantize", partial(_quantize, framework), lambda *arguments: None),
    ):
        library.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"exattn::{name}", fake)
    for name in ("attention", "attention_backward", "merge", "merge_backward"):
        library.impl(name, getattr(autograd, name), "Autograd")
    for name in ("append", "appended", "quantize"):
        library.impl(name, partial(autograd.without_derivative, getattr(ops, name).default), "Autograd")
    torch.library.register_torch_dispatch("exattn::append", FunctionalTensorMode, writes.functional_append)
    torch.library.register_torch_dispatch("exattn::quantize", FunctionalTensorMode, writes.functional_quantize)
    torch.library.register_vmap("exattn::attention", partial(map_as_batch, ops.attention, FORWARD))
    torch.library.register_vmap("exattn::attention_backward", partial(map_as_batch, ops.attention_backward, BACKWARD))
    torch.library.register_vmap("exattn::merge", partial(map_by_index, ops.merge))
    torch.library.register_vmap("exattn::merge_backward", partial(map_by_index, ops.merge_backward))
    library.impl("attention", autocast, "AutocastCPU")
    library.impl("attention", autocast, "AutocastCUDA")
