"""The first derivatives: one set of rules for eager calls, which go straight to C, and for the operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from exattn import _operators
from exattn._frameworks.base import Framework, Problem, refuse_gradients
from exattn._frameworks.pytorch import dispatch, nodes, rest, second_order
from exattn._frameworks.pytorch.schemas import FORWARD, as_arguments, as_problem, ops
from exattn._frameworks.pytorch.seeds import keep_seed
from exattn._operators import ANY_GRADIENT_OF, GRADIENT_OF


def _refuse_serving_gradients(problem: Problem) -> None:
    """What the backward pass would refuse is refused at the forward call, where the traceback helps."""
    widths = [getattr(getattr(problem[name], "dtype", None), "itemsize", 0) for name in "qkv"]
    if "page_table" in problem:
        obstacle = "page_table is given, and a paged cache"
    elif 1 in widths:
        obstacle = f"{'qkv'[widths.index(1)]} has 8 bits, and such an input"
    elif widths[0] == 4 and 2 in widths:
        obstacle = f"{'qkv'[widths.index(2)]} has 16 bits under float32 queries, and such a cache"
    else:
        return
    refuse_gradients(problem, obstacle)


def refuse_trained_slopes(problem: Problem) -> None:
    if getattr(problem.get("alibi"), "requires_grad", False):
        raise NotImplementedError("alibi requires grad, but slopes have no gradient; detach them, or use a bias")


def _refuse_trained_bias(problem: Problem) -> None:
    if "key_indices" in problem and getattr(problem.get("bias"), "requires_grad", False):
        raise NotImplementedError("bias requires grad, but has no gradient under key_indices; detach it")


def refuse_what_has_no_gradient(problem: Problem) -> None:
    if "out" in problem:
        raise ValueError("out= has no autograd, but an argument requires grad; leave it out, or use torch.no_grad()")
    _refuse_serving_gradients(problem)
    _refuse_trained_bias(problem)
    refuse_trained_slopes(problem)


def _through_attention(
    eager: Framework | None, problem: Problem, wanted: Sequence[str], d_out: Tensor | None, d_lse: Tensor | None
) -> Problem:
    """Without `eager`, both passes are the operators'."""
    if d_lse is not None and d_lse.ndim > problem["lse"].ndim:  # it went as words to an inner level of torch.func
        d_lse = d_lse[..., 0]
    problem = second_order.with_incoming(problem, d_out, d_lse)
    if eager is None or dispatch.is_needed_backward(problem) or nodes.is_recorded(problem.values()):
        return dispatch.gradients(problem | {"own_results": True}, wanted)
    _operators.add_gradients(eager, problem, wanted)
    _operators.run(eager, problem)
    return {name: problem[ANY_GRADIENT_OF[name]] for name in wanted}


def eager_attention(framework: Framework, problem: Problem) -> tuple[Tensor, ...]:
    names = ANY_GRADIENT_OF if "score.steps" in problem else GRADIENT_OF
    trained = [name for name in names if name in problem and getattr(problem[name], "requires_grad", False)]
    if _operators.needs_rest(problem, trained):
        _operators.add_results(framework, problem, with_lse=False)
        problem["out_rest"] = torch.empty_like(problem["out"], dtype=torch.int8)
    results = _operators.forward(framework, problem, with_lse=True)
    problem.pop("row_max", None)
    node: Any = nodes.Exattn  # no level of torch.func is open, which would take `attach`
    parts = partial(_through_attention, framework), problem, trained, results[:2], None
    return (*node.apply(parts, *map(problem.get, trained)), *results[2:])


def _forward(operator: Any, names: Sequence[str], problem: Problem, keeps_rest: bool) -> tuple[Tensor, ...]:
    """Leaves the problem as the backward pass takes it, and gives the results in the form that it asked for."""
    if "device_seed" in problem:
        keep_seed(problem["device_seed"])
    returns_words = "rest_type" in problem
    if keeps_rest:
        problem.setdefault("rest_type", rest.word_type())
    problem["out"], second, *row_max = nodes.below(operator, *as_arguments(problem, names))
    if problem.pop("rest_type", None) is None:
        problem["lse"] = second
    else:
        problem["lse"], problem["out_rest"] = rest.lse_in(second).contiguous(), rest.as_saved(problem, second)
    problem.pop("float32_results", None)
    problem.pop("return_max", None)
    return problem["out"], second if returns_words else problem["lse"], *row_max


def _tangents(problem: Problem, moving: Problem, second: Tensor) -> tuple[Tensor, Tensor]:
    """Of out, and of the LSE or the words that hold it."""
    if not second.is_floating_point():
        raise NotImplementedError("this graph was traced without forward mode, and keeps its LSE as integers")
    still = nodes.primals_of(problem, moving) | {name: problem[name].detach() for name in ("out", "lse")}
    moved = second_order.along(still, moving)
    of_out, of_lse = moved["tangents.out"], moved["tangents.lse"]
    return of_out, of_lse if second is problem["lse"] else pad(of_lse[..., None], (0, second.shape[-1] - 1))


def _parts(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> Problem:
    return {f"{name}[{n}]": x for name, parts in (("outs", outs), ("lses", lses)) for n, x in enumerate(parts)}


def _through_merge(saved: Problem, wanted: Sequence[str], d_out: Tensor | None, d_lse: Tensor | None) -> Problem:
    if dispatch.is_batched(d_out, d_lse):  # that vmap cannot loop over an operator that takes lists
        raise NotImplementedError("merge takes no is_grads_batched=True or vectorize=True; use torch.func.jacrev")
    saved, count = second_order.with_incoming(saved, d_out, d_lse), saved["count"]
    outs, lses = ([saved[f"{name}[{n}]"] for n in range(count)] for name in ("outs", "lses"))
    found = ops.merge_backward.default(*map(saved.get, ("d_out", "d_lse", "out", "lse")), outs, lses, saved["layout"])
    return _parts(found[:count], found[count:])


def _refuse_tangents(function: str, fields: Problem) -> None:
    """A kernel that never looks at a tangent would make it zero."""
    if nodes.tangents_of(fields):
        raise NotImplementedError(f"exattn.{function} has no forward-mode derivative")


# The kernels of the dispatcher's Autograd key.


def without_derivative(function: str, operator: Callable[..., Any], *arguments: Any) -> Any:
    if nodes.may_have_tangents():
        _refuse_tangents(function, {str(n): value for n, value in enumerate(arguments)})
    return nodes.below(operator, *arguments)


def attention(operator: Any, names: Sequence[str], *arguments: Any) -> Any:
    if names is FORWARD and not (nodes.is_recorded(arguments) or nodes.may_have_tangents()):  # most calls
        return nodes.below(operator, *arguments)
    problem = as_problem(arguments, names)
    is_recorded, moving = nodes.is_recorded(problem.values()), nodes.tangents_of(problem)
    if not (is_recorded or moving):
        return nodes.below(operator, *arguments)
    if moving:
        second_order.refuse_other_tangents(problem, moving)
    if is_recorded:  # C refuses the rest in the backward pass; an exported program may never run one
        refuse_trained_slopes(problem)
    inputs = {name: problem[name] for name in nodes.tensors_in(problem)}
    trained = [name for name, x in inputs.items() if name in moving or (is_recorded and x.requires_grad)]
    results = _forward(operator, names, problem, _operators.needs_rest(problem, trained))
    tangents = _tangents(problem, moving, results[1]) if moving else None
    return *nodes.attach(partial(_through_attention, None), problem, inputs, results[:2], tangents), *results[2:]


def merge(outs: list[Tensor], lses: list[Tensor], layout: int = 0) -> Any:
    parts = _parts(outs, lses)
    _refuse_tangents("merge", parts)
    out, lse = merged = nodes.below(ops.merge.default, outs, lses, layout)
    if not nodes.is_recorded(parts.values()):
        return merged
    saved = parts | {"out": out, "lse": lse, "layout": layout, "count": len(outs)}
    return nodes.attach(_through_merge, saved, parts, merged)


def merge_backward(*arguments: Any) -> list[Tensor]:
    sources = dict(zip(("d_out", "d_lse", "out", "lse"), arguments, strict=False)) | _parts(*arguments[4:6])
    _refuse_tangents("merge", sources)
    gradients = nodes.below(ops.merge_backward.default, *arguments)
    return list(nodes.refusing("exattn.merge has no second derivative", sources, gradients))
