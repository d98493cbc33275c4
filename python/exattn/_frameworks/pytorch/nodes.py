"""How results that are already computed get their derivatives.

torch.func.grad refuses what torch.library.register_autograd makes. Nodes act on one level of it, as PyTorch's own do.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from exattn._frameworks.base import Problem

# Takes what was saved, the names of the inputs that need gradients, and those of the results. Gives them by name.
Rule: TypeAlias = Callable[..., Problem]

_has_met_forward_mode = False


def below(operator: Callable[..., Any], *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def is_recorded(values: Iterable[object]) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return False


def tensors_in(fields: Problem) -> list[str]:
    return [name for name, value in fields.items() if isinstance(value, Tensor)]


class _Probe(_SingleLevelFunction):
    """Finds tangents without unpack_dual, which would leave a view of each tensor in a traced graph."""

    @staticmethod
    def forward(ctx: Any, found: list[Tensor | None], *tensors: Tensor) -> Any:
        ctx.found = found
        ctx.set_materialize_grads(False)
        return ()

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        ctx.found += tangents[1:]
        return ()


def may_have_tangents() -> bool:
    """A graph from torch.compile opens its level without telling forward_ad, which knew of it only during tracing."""
    global _has_met_forward_mode
    if forward_ad._current_level >= 0:
        _has_met_forward_mode = True
    return _has_met_forward_mode


def tangents_of(fields: Problem) -> Problem:
    if not may_have_tangents():
        return {}
    names = tensors_in(fields)
    found: list[Tensor | None] = []
    probe: Any = _Probe
    with enable_single_level_autograd_function():
        probe.apply(found, *map(fields.get, names))
    return {name: tangent for name, tangent in zip(names, found, strict=False) if tangent is not None}


def primals_of(fields: Problem, moving: Collection[str]) -> Problem:
    return fields | {name: forward_ad.unpack_dual(fields[name], level=0).primal for name in moving}


class Exattn(_SingleLevelFunction):
    """The one node, whose name profiles and anomaly reports show.

    PyTorch runs `forward` and `jvp` with differentiation off, also for outer levels. So neither computes a thing.
    """

    @staticmethod
    def forward(ctx: Any, parts: tuple[Rule, Problem, Collection[str], Any, Any], *inputs: object) -> Any:
        ctx.rule, saved, ctx.inputs, results, ctx.tangents = parts
        # Masks and lengths are saved too, so that autograd notices if they change before the backward pass.
        # Checkpointing matches tensors by their order, and may repeat an eager call through the dispatcher.
        ctx.names = names = sorted(tensors_in(saved))
        ctx.scalars = {name: value for name, value in saved.items() if name not in names}
        ctx.save_for_backward(*map(saved.get, names))
        ctx.set_materialize_grads(False)
        if "device_seed" in saved:  # checkpointing drops what is saved, and may draw another
            ctx.scalars["device_seed"] = saved["device_seed"]
        return results

    @staticmethod
    def jvp(ctx: Any, *of_inputs: Tensor | None) -> Any:
        tangents, ctx.tangents = ctx.tangents, None
        return tangents

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = dict(zip(ctx.names, ctx.saved_tensors, strict=True), **ctx.scalars)
        wanted = list(compress(ctx.inputs, ctx.needs_input_grad[1:]))
        return None, *map(ctx.rule(saved, wanted, *incoming).get, ctx.inputs)


def attach(
    rule: Rule, saved: Problem, inputs: Problem, results: Sequence[Tensor], tangents: Sequence[Tensor] | None = None
) -> Any:
    """Gives `results`, which now depend on `inputs`. If any of those has a tangent, `tangents` are the results'."""
    node: Any = Exattn
    with enable_single_level_autograd_function():
        parts = rule, saved, tuple(inputs), tuple(results), tangents and tuple(tangents)
        return node.apply(parts, *inputs.values())


def _refuse(message: str, *arguments: Any) -> NoReturn:
    raise NotImplementedError(message)


def refusing(message: str, inputs: Problem, results: Sequence[Tensor]) -> Any:
    """Ties results to all that they depend on, so that their derivative fails instead of being zero."""
    return attach(partial(_refuse, message), {}, inputs, results) if is_recorded(inputs.values()) else results


def tripwires(fields: Problem, names: Iterable[str], message: Callable[[str], str]) -> Problem:
    """To stand among a node's inputs for those that its rule has no gradient for.

    A rule cannot tell which gradients torch.autograd.grad was asked for. But autograd reaches these only if theirs are.
    """
    trained = {name: fields[name] for name in names if is_recorded([fields[name]])}
    return {name: refusing(message(name), {name: x}, [x.detach().new_empty(0)])[0] for name, x in trained.items()}
