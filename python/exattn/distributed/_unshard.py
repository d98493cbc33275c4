"""Joining the shards on every rank, and the gradient of that."""

from typing import Any

import torch
from torch import Tensor

from exattn.distributed._method import refuse_create_graph
from exattn.distributed._peers import Peers
from exattn.distributed._sharding import Sharding


class Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, sharding: Sharding, peers: Peers) -> Tensor:
        ctx.dim, ctx.sharding, ctx.peers = dim, sharding, peers
        shapes = [(*x.shape[:dim], sharding.size(rank), *x.shape[dim + 1 :]) for rank in range(peers.size)]
        return sharding.join(peers.all_to_all([x.contiguous()] * peers.size, shapes), dim)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        refuse_create_graph()
        (d_whole,), peers = incoming, ctx.peers
        portions = [ctx.sharding.take(d_whole, ctx.dim, rank) for rank in range(peers.size)]
        first, *rest = peers.all_to_all(portions, [portions[peers.rank].shape] * peers.size)
        # In the order of the ranks, which a library's reduction would not promise.
        return sum(rest, first.to(torch.promote_types(first.dtype, torch.float32))), None, None, None
