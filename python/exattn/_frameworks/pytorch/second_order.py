"""The derivatives of gradients and of tangents.

With J the Jacobian of (out, lse) by x = (q, k, v, bias), the backward pass gives J^T g, and the forward tangent J t.
The backward tangent gives H t, the derivative of J^T g along t. H is symmetric, so each rule is made of those three.
A rule counts the whole dependence on x, so the results that these passes read get no gradient of their own.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from exattn._frameworks.base import Problem
from exattn._frameworks.pytorch import dispatch, nodes
from exattn._frameworks.pytorch.schemas import as_problem
from exattn._operators import GRADIENT_OF
from exattn._options import OPTIONS, RESULT_TANGENTS, TANGENT_OF

_READ_RESULTS = ("out", "lse", "out_rest", *RESULT_TANGENTS)
_INCOMING = ("d_out", "d_lse")
_NO_SCORE = "score is given, but forward mode and second derivatives do not take it"
_NO_THIRD = "exattn has no third derivative"
_NOT_OWN = "exattn.backward has no forward-mode or second derivative; differentiate exattn.attention twice instead"


def _no_gradient(name: str) -> str:
    return f"{name} requires grad, but has no gradient through a tangent or a second derivative; detach it"


def refuse_other_tangents(problem: Problem, moving: Collection[str], others: Collection[str] = ()) -> None:
    """A kernel that never looks at a tangent would make it zero. C refuses the options that the passes do not take."""
    if "score.steps" in problem:
        raise NotImplementedError(_NO_SCORE)
    for name in moving:
        if name not in TANGENT_OF and name not in others:
            keyword = OPTIONS[name].keyword
            raise NotImplementedError(f"{keyword} has a tangent, but forward mode takes those of q, k, v and bias only")


def with_incoming(problem: Problem, d_out: Tensor | None, d_lse: Tensor | None) -> Problem:
    """Autograd gives None for a result that the loss does not use."""
    out = problem["out"]
    problem["d_out"] = out.new_zeros(()).expand(out.shape) if d_out is None else d_out.resolve_neg()
    if d_lse is None:
        problem.pop("d_lse", None)
    else:
        problem["d_lse"] = d_lse.resolve_neg()
    return problem


def along(problem: Problem, direction: Problem) -> Problem:
    """The problem, moving in a direction that is keyed by x's names, and with the tangents of its results."""
    moved = {name: value for name, value in problem.items() if not name.startswith("tangents.")}
    moved |= {field: direction[name].to(problem[name].dtype) for name, field in TANGENT_OF.items() if name in direction}
    if "out" in direction and "lse" in direction:  # forward mode has made them already
        known = direction["out"].to(problem["out"].dtype), direction["lse"]
    else:
        known = dispatch.tangents(moved)
    return moved | dict(zip(RESULT_TANGENTS, known, strict=True))


def _direction(problem: Problem, cotangents: Sequence[Tensor | None]) -> Problem:
    """A pass gives placeholders for the gradients that it was not asked for."""
    pairs = zip(GRADIENT_OF, cotangents, strict=False)
    return {name: x for name, x in pairs if x is not None and (name in "qkv" or f"needs_d_{name}" in problem)}


def _inputs(problem: Problem, served: Collection[str], message: Any) -> Problem:
    others = [name for name in nodes.tensors_in(problem) if name not in served and name not in _READ_RESULTS]
    return {name: problem[name] for name in served if name in problem} | nodes.tripwires(problem, others, message)


def _as_tangents(gradients: Problem) -> Problem:
    return {field: gradients.get(name) for name, field in TANGENT_OF.items()}


def _trained_tangents(wanted: Collection[str]) -> list[str]:
    return [name for name, field in TANGENT_OF.items() if field in wanted]


def _through_gradients(problem: Problem, wanted: Sequence[str], *cotangents: Tensor | None) -> Problem:
    """H t for x, and J t for g."""
    direction = _direction(problem, cotangents)
    if "sinks" in direction:
        raise NotImplementedError("the gradient of sinks has no second derivative; detach sinks, or that gradient")
    if not direction:
        return {}
    moved = along(problem, direction)
    of_x = dispatch.hessian_product(moved, wanted) if any(name in wanted for name in TANGENT_OF) else {}
    return of_x | {"d_out": moved["tangents.out"], "d_lse": moved["tangents.lse"]}


def _through_tangents(problem: Problem, wanted: Sequence[str], d_out: Tensor | None, d_lse: Tensor | None) -> Problem:
    """H t for x, and J^T g for t."""
    if d_out is None and d_lse is None:
        return {}
    problem, trained = with_incoming(problem, d_out, d_lse), _trained_tangents(wanted)
    of_x = dispatch.hessian_product(problem, wanted) if any(name in wanted for name in TANGENT_OF) else {}
    return of_x | _as_tangents(dispatch.gradients(problem | {"own_results": True}, trained) if trained else {})


def _through_hessian_product(problem: Problem, wanted: Sequence[str], *cotangents: Tensor | None) -> Problem:
    """For t alone, which is how torch.autograd.functional.hvp gets its product."""
    direction, trained = _direction(problem, cotangents), _trained_tangents(wanted)
    return _as_tangents(dispatch.hessian_product(along(problem, direction), trained)) if direction and trained else {}


def _tangents_of_gradients(problem: Problem, moving: Problem, gradients: Sequence[Tensor]) -> list[Tensor]:
    """H t + J^T g'."""
    refuse_other_tangents(problem, moving, (*_READ_RESULTS, *_INCOMING))
    problem, terms = nodes.primals_of(problem, moving), []
    wanted = [name for name in ("bias", "sinks") if f"needs_d_{name}" in problem]
    if any(name in moving for name in TANGENT_OF):
        if "sinks" in wanted:
            raise NotImplementedError("sinks requires grad, but its gradient has no forward-mode derivative; detach it")
        terms.append(dispatch.hessian_product(along(problem, moving), wanted))
    if any(name in moving for name in _INCOMING):
        terms.append(dispatch.gradients(_moving_incoming(problem, moving), wanted))
    return _sums(terms, gradients)


def _moving_incoming(problem: Problem, moving: Problem) -> Problem:
    d_out, d_lse = (moving[name].to(problem[name].dtype) if name in moving else None for name in _INCOMING)
    return with_incoming(dict(problem), d_out, d_lse)


def _sums(terms: Sequence[Problem], gradients: Sequence[Tensor]) -> list[Tensor]:
    parts = [[term[name] for term in terms if name in term] for name in GRADIENT_OF]
    return [sum(x[1:], x[0]) if x else like.new_zeros(like.shape) for x, like in zip(parts, gradients, strict=False)]


# The kernels of the dispatcher's Autograd key.


def attention_backward(operator: Any, names: Sequence[str], *arguments: Any) -> Any:
    if not (torch.is_grad_enabled() or nodes.may_have_tangents()):
        return nodes.below(operator, *arguments)
    problem = as_problem(arguments, names)
    moving = nodes.tangents_of(problem)
    obstacle = _NO_SCORE if "score.steps" in problem else None if "own_results" in problem else _NOT_OWN
    if obstacle and moving:
        raise NotImplementedError(obstacle)
    gradients = nodes.below(operator, *arguments)
    if obstacle:
        return nodes.refusing(obstacle, {name: problem[name] for name in nodes.tensors_in(problem)}, gradients)
    if not (moving or nodes.is_recorded(arguments)):
        return gradients
    tangents = _tangents_of_gradients(problem, moving, gradients) if moving else None
    inputs = _inputs(problem, (*TANGENT_OF, *_INCOMING), _no_gradient)
    return nodes.attach(_through_gradients, problem, inputs, gradients, tangents)


def attention_tangent(operator: Any, names: Sequence[str], *arguments: Any) -> Any:
    problem = as_problem(arguments, names)
    if nodes.tangents_of(problem):
        raise NotImplementedError(
            "exattn has no forward-mode derivative of a tangent; take the other derivative in reverse mode, as "
            "torch.func.hessian does"
        )
    tangents = nodes.below(operator, *arguments)
    if not nodes.is_recorded(arguments):
        return tangents
    inputs = _inputs(problem, (*TANGENT_OF, *TANGENT_OF.values()), _no_gradient)
    return nodes.attach(
        _through_tangents, problem | dict(zip(RESULT_TANGENTS, tangents, strict=True)), inputs, tangents
    )


def attention_backward_tangent(operator: Any, names: Sequence[str], *arguments: Any) -> Any:
    problem = as_problem(arguments, names)
    moving = nodes.tangents_of(problem)
    if any(name not in _INCOMING for name in moving):
        raise NotImplementedError(_NO_THIRD)
    product, tangents = nodes.below(operator, *arguments), None
    if not (moving or nodes.is_recorded(arguments)):
        return product
    still = nodes.primals_of(problem, moving)
    inputs = _inputs(still, tuple(TANGENT_OF.values()), lambda name: _NO_THIRD)
    if moving:  # as it is when a loss on a tangent is differentiated inside its dual level. H is linear in g
        wanted = ["bias"] if "needs_d_bias" in problem else []
        tangents = _sums([dispatch.hessian_product(_moving_incoming(still, moving), wanted)], product)
        inputs |= {f"{name}'": problem[name] for name in moving}  # so that PyTorch asks for the tangents
    return nodes.attach(_through_hessian_product, problem, inputs, product, tangents)
