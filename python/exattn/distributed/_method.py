"""What the ring and Ulysses have in common, and their place in autograd."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from exattn.distributed._arguments import Options
from exattn.distributed._peers import Peers
from exattn.distributed._sharding import Sharding

Saved = Sequence[Any]  # tensors, and None for absent sinks
Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]  # of q, k, v and the sinks


@dataclass(frozen=True)
class Method(ABC):
    """Tensors are (batch, tokens, heads, size), and the LSE is (batch, heads, tokens)."""

    peers: Peers
    queries: Sharding
    keys: Sharding
    options: Options
    return_lse: bool
    keeps_rest: bool  # the backward pass gets more bits of the output than its type holds

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor | None, Saved]:
        """out, the LSE if it is asked for, and what `backward` needs."""

    @abstractmethod
    def backward(self, saved: Saved, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
        """Autograd rounds the gradients to their inputs' types."""


def empty_float32(like: Tensor) -> Tensor:
    return like.new_empty(like.shape, dtype=torch.float32)


def zero_float32(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.float32)


def refuse_create_graph() -> None:
    """Transfers leave no trace in a graph, so a second derivative would be wrong in silence."""
    if torch.is_grad_enabled():
        raise NotImplementedError("exattn.distributed has no second derivative")


class Attention(torch.autograd.Function):
    """One node, whose incoming gradients are never None: every rank then sends the same, whatever its loss uses."""

    @staticmethod
    def forward(ctx: Any, method: Method, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Any:
        out, lse, saved = method.forward(q, k, v, sinks)
        ctx.method = method
        ctx.save_for_backward(*saved)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        refuse_create_graph()
        d_out, d_lse = (None if gradient is None else gradient.resolve_neg() for gradient in incoming)
        return None, *ctx.method.backward(ctx.saved_tensors, d_out, d_lse)
