"""The public functions."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from exattn.distributed import _arguments
from exattn.distributed._agreement import Description, agree
from exattn.distributed._method import Attention, Method
from exattn.distributed._peers import Peers, rank_and_size
from exattn.distributed._ring import Ring
from exattn.distributed._sharding import Sharding
from exattn.distributed._ulysses import Ulysses, check_heads
from exattn.distributed._unshard import Unshard

Function = TypeVar("Function", bound=Callable[..., Any])

_METHODS: dict[str, type[Method]] = {"ring": Ring, "ulysses": Ulysses}


def _outside_graphs(function: Function) -> Function:
    """What a call does depends on what the other ranks report, so torch.compile cannot trace it."""
    return cast(Function, torch.compiler.disable(function))


def shard(x: Tensor, dim: int = 1, *, group: ProcessGroup | None = None) -> Tensor:
    """A copy of this rank's tokens of x: one chunk from its first half and the mirrored one from its second.

    Any length is accepted, and shards differ by at most one token. Nothing is sent, so the gradient of x is this rank's
    share: zero at the other ranks' tokens.

    Args:
        x: The whole sequence, the same on every rank.
        dim: Its axis of tokens.
        group: Default: all processes.
    """
    dim = _arguments.sequence_axis(x, dim)
    rank, ranks = rank_and_size(group)
    return Sharding(x.shape[dim], ranks).take(x, dim, rank)


@_outside_graphs
def unshard(x: Tensor, dim: int = 1, *, group: ProcessGroup | None = None) -> Tensor:
    """The whole sequence on every rank, from each rank's shard x. All ranks must call it.

    The gradient of x is summed over the ranks.
    """
    peers = Peers(group, x)

    def check() -> tuple[int, Description]:
        checked = _arguments.check_unshard(x, dim)
        peers.check_device("x")
        return checked

    axis, (sharding,) = agree(peers, check)
    whole: Tensor = Unshard.apply(x, axis, sharding, peers)
    return whole


@_outside_graphs
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    method: Literal["ring", "ulysses"] = "ring",
    group: ProcessGroup | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: Tensor | None = None,
    sinks: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    layout: Literal["bshd", "bhsd"] = "bshd",
    deterministic: bool = True,
    return_lse: bool = False,
    **others: Any,
) -> Any:
    """This rank's shard of `exattn.attention` on the whole sequence. All ranks must call it, and its backward pass.

    The options mean what they do on one device, and must be the same on every rank. Any other option of
    `exattn.attention` is refused.

    Args:
        q, k, v: This rank's tokens, as `shard` cuts them.
        method: "ring" sends keys and values from rank to rank. "ulysses" gives each rank all tokens of a few heads.
        group: Default: all processes.
        sinks: Their gradient is this rank's share. Sum it over the ranks, like that of any weight that all hold.
        cu_seqlens: Counts the tokens of the whole sequence.

    Returns:
        The shard of out, or those of (out, lse).
    """
    peers = Peers(group, q)

    def check() -> tuple[_arguments.Arguments, Description]:
        if not isinstance(method, str) or method not in _METHODS:
            raise ValueError(f"method is {method!r}; it must be 'ring' or 'ulysses'")
        _arguments.refuse_other_options(others)
        keywords: dict[str, Any] = {"causal": causal, "window": window, "cu_seqlens": cu_seqlens, "layout": layout}
        keywords |= {"scale": scale, "softcap": softcap, "alibi": alibi, "sinks": sinks, "deterministic": deterministic}
        arguments, (facts, lengths) = _arguments.check_attention(q, k, v, keywords)
        peers.check_device("q")
        if method == "ulysses":
            check_heads(arguments.options.heads, arguments.options.key_heads, peers.size)
        own = {"the function called": "attention", "method": method, "return_lse": bool(return_lse)}
        return arguments, Description(own | facts, lengths)

    arguments, (queries, keys) = agree(peers, check)
    _arguments.check_documents_fit(arguments.options, queries.length, keys.length)
    trained = [x for x in (q, k, sinks) if x is not None and x.requires_grad and torch.is_grad_enabled()]
    keeps_rest = bool(trained) and arguments.q.dtype != torch.float32
    plan = _METHODS[method](peers, queries, keys, arguments.options, bool(return_lse), keeps_rest)
    out, lse = Attention.apply(plan, arguments.q, arguments.k, arguments.v, sinks)
    if cu_seqlens is not None:
        out, lse = out.squeeze(0), lse.squeeze(0) if return_lse else None
    if layout == "bhsd":
        out = out.transpose(-3, -2).contiguous()
    return (out, lse) if return_lse else out
