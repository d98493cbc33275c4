"""One rank's arguments: checked before anything is sent, and brought into the one form that the methods take."""

import inspect
import itertools
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import exattn
from exattn._frameworks.pytorch.autocast import lowered
from exattn._frameworks.pytorch.autograd import refuse_trained_slopes
from exattn.distributed._agreement import Description

_DEFAULTS = {name: parameter.default for name, parameter in inspect.signature(exattn.attention).parameters.items()}


@dataclass(frozen=True)
class Options:
    heads: int
    key_heads: int
    left: int | None  # keys that a row sees on each side of its position; None is open
    right: int | None
    documents: list[int] | None  # cu_seqlens, on the host
    cu_seqlens: Tensor | None
    alibi: Tensor | None  # (batch or documents, heads)
    scores: dict[str, Any]  # keywords that every kernel call takes unchanged


@dataclass(frozen=True)
class Arguments:
    """q, k and v are (batch, tokens, heads, size), with a batch of one if they are packed."""

    q: Tensor
    k: Tensor
    v: Tensor
    options: Options


def _require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a PyTorch tensor, not {type(value).__name__}")


def sequence_axis(x: Tensor, dim: int) -> int:
    _require_tensor("x", x)
    if not hasattr(dim, "__index__"):
        raise TypeError(f"dim must be an integer, not {type(dim).__name__}")
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim is {dim}, but x has {x.ndim} axes")
    return operator.index(dim) % x.ndim


def _tensor_facts(name: str, tensor: Tensor, dim: int) -> dict[str, str]:
    sizes = ("tokens" if axis == dim else str(size) for axis, size in enumerate(tensor.shape))
    return {
        f"{name}'s shape": f"({', '.join(sizes)})",
        f"{name}'s type": str(tensor.dtype),
        f"{name}'s device": tensor.device.type,
    }


def _is_differentiated(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def check_unshard(x: Tensor, dim: int) -> tuple[int, Description]:
    dim = sequence_axis(x, dim)
    facts = {"the function called": "unshard", "dim": dim, "x's need for a gradient": _is_differentiated(x)}
    return dim, Description(facts | _tensor_facts("x", x, dim), {"x": x.shape[dim]})


def refuse_other_options(others: dict[str, Any]) -> None:
    """Those of exattn.attention pass at their defaults, so that a caller can hand its keywords to either function."""
    for name, value in others.items():
        if name not in _DEFAULTS:
            raise TypeError(f"{name} is not among the options of exattn.distributed.attention")
        if not isinstance(value, int | float | None) or value != _DEFAULTS[name]:
            raise NotImplementedError(f"{name} is given, but exattn.distributed.attention does not take it")


def _read_documents(cu_seqlens: Tensor) -> list[int]:
    documents: list[int] = cu_seqlens.tolist()
    for index, (least, offset) in enumerate(itertools.pairwise([0, *documents])):
        if offset < least:
            raise ValueError(f"cu_seqlens[{index}] is {offset}, but must be at least {least}: offsets never fall")
    return documents


def check_documents_fit(options: Options, queries: int, keys: int) -> None:
    """Given the lengths of the whole sequence, which a rank alone does not know."""
    if options.documents is None:
        return
    if queries != keys:
        raise ValueError(f"k has {keys} tokens in all, but with cu_seqlens it must have the {queries} of q")
    if options.documents[-1] > queries:
        raise ValueError(f"cu_seqlens ends at {options.documents[-1]}, but the ranks hold {queries} tokens in all")


def _check_with_library(inputs: dict[str, Tensor], keywords: dict[str, Any], backward: bool) -> None:
    """What the library accepts for the shard, it accepts for every block that is cut from any rank's."""
    for name, tensor in inputs.items():
        if tensor.element_size() == 1:
            raise NotImplementedError(f"{name} has type {tensor.dtype}, but must have 16 or 32 bits across devices")
    if isinstance(cu_seqlens := keywords["cu_seqlens"], Tensor):
        keywords = keywords | {"cu_seqlens": torch.zeros_like(cu_seqlens)}  # the real ones run past a shard
    with torch.no_grad():
        exattn.explain(*map(inputs.get, "qkv"), **keywords, backward=backward)
    if torch.is_grad_enabled():
        refuse_trained_slopes(keywords)


def _options(q: Tensor, k: Tensor, keywords: dict[str, Any]) -> Options:
    window, cu_seqlens, alibi = keywords["window"] or (None, None), keywords["cu_seqlens"], keywords["alibi"]
    left, right = (None if side in (None, -1) else operator.index(side) for side in window)
    documents = None if cu_seqlens is None else _read_documents(cu_seqlens)
    sequences = len(q) if documents is None else len(documents) - 1
    scores = {name: None if keywords[name] is None else float(keywords[name]) for name in ("scale", "softcap")}
    # Copies, so that the backward pass sees what the ranks agreed on.
    return Options(
        q.shape[2],
        k.shape[2],
        left,
        0 if keywords["causal"] else right,
        documents,
        None if cu_seqlens is None else cu_seqlens.clone(),
        None if alibi is None else alibi.detach().clone().expand(sequences, q.shape[2]),
        scores | {"deterministic": bool(keywords["deterministic"])},
    )


def check_attention(q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any]) -> tuple[Arguments, Description]:
    inputs, sinks = {"q": q, "k": k, "v": v}, keywords["sinks"]
    for name, tensor in inputs.items():
        _require_tensor(name, tensor)
    if sinks is not None:
        _require_tensor("sinks", sinks)
    inputs = lowered(inputs)
    needs = {name: _is_differentiated(tensor) for name, tensor in (inputs | {"sinks": sinks}).items()}
    _check_with_library(inputs, keywords, backward=any(needs.values()))

    dim = q.ndim - (2 if keywords["layout"] == "bhsd" else 3)
    q, k, v = (tensor.movedim(dim, -3)[(None,) * (4 - tensor.ndim)] for tensor in inputs.values())
    options = _options(q, k, keywords)
    facts: dict[str, Any] = {"layout": keywords["layout"], "causal": bool(keywords["causal"])}
    facts |= {"window": str((options.left, options.right)), **options.scores, "cu_seqlens": options.documents}
    for name, tensor in inputs.items():
        facts |= _tensor_facts(name, tensor, dim)
    facts |= {name: None if keywords[name] is None else keywords[name].tolist() for name in ("alibi", "sinks")}
    facts |= {f"{name}'s need for a gradient": need for name, need in needs.items()}
    return Arguments(q, k, v, options), Description(facts, {"q": q.shape[1], "k": k.shape[1]})
