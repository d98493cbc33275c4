"""Ulysses: the ranks trade their shards of all heads for the whole sequence of a few, and trade the results back."""

import math
from typing import Any

import torch
from torch import Tensor

import exattn
from exattn.distributed._method import Gradients, Method, Saved, empty_float32, zero_float32
from exattn.distributed._sharding import Sharding, concatenated


def check_heads(heads: int, key_heads: int, ranks: int) -> None:
    if heads % ranks:
        raise ValueError(f"q has {heads} heads, but method='ulysses' needs a multiple of the {ranks} ranks; use 'ring'")
    if key_heads % ranks and ranks % key_heads:
        raise ValueError(
            f"k has {key_heads} heads, but method='ulysses' needs a multiple or a divisor of the {ranks} ranks; "
            "use 'ring'"
        )


class Ulysses(Method):
    def _heads_of(self, rank: int, heads: int) -> slice:
        """If there are fewer heads than ranks, several ranks get the same one."""
        first = rank * heads // self.peers.size
        return slice(first, first + math.ceil(heads / self.peers.size))

    def _to_heads(self, shard: Tensor, sharding: Sharding) -> Tensor:
        ranks = range(self.peers.size)
        portions = [shard[:, :, self._heads_of(rank, shard.shape[2])] for rank in ranks]
        shapes = [(len(shard), sharding.size(rank), *portions[0].shape[2:]) for rank in ranks]
        return sharding.join(self.peers.all_to_all(portions, shapes), 1)

    def _portions_of_shard(self, whole: Tensor, sharding: Sharding) -> list[Tensor]:
        portions = [sharding.take(whole, 1, rank) for rank in range(self.peers.size)]
        return self.peers.all_to_all(portions, [portions[self.peers.rank].shape] * self.peers.size)

    def _to_shard(self, whole: Tensor, sharding: Sharding) -> Tensor:
        return concatenated(self._portions_of_shard(whole, sharding), 2)

    def _summed_shard(self, whole: Tensor) -> Tensor:
        """Of the gradient of a key head that several ranks hold."""
        portions, heads = self._portions_of_shard(whole, self.keys), self.options.key_heads
        total = zero_float32(portions[0].expand(-1, -1, heads, -1))
        for rank, portion in enumerate(portions):
            total[:, :, self._heads_of(rank, heads)].add_(portion)
        return total

    def _keywords(self, sinks: Tensor | None, **tensors: Tensor | None) -> dict[str, Any]:
        options, heads = self.options, self._own_heads()
        if options.cu_seqlens is not None:  # a packed call has no batch axis
            tensors = {name: tensor[0] for name, tensor in tensors.items() if tensor is not None}
        return {
            **options.scores,
            **tensors,
            "window": (options.left, options.right),
            "cu_seqlens": options.cu_seqlens,
            "alibi": None if options.alibi is None else options.alibi[:, heads],
            "sinks": None if sinks is None else sinks[heads],
        }

    def _own_heads(self) -> slice:
        return self._heads_of(self.peers.rank, self.options.heads)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor | None, Saved]:
        q, k, v = self._to_heads(q, self.queries), self._to_heads(k, self.keys), self._to_heads(v, self.keys)
        out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=torch.float32 if self.keeps_rest else q.dtype)
        _, lse = exattn.attention(**self._keywords(sinks, q=q, k=k, v=v, out=out), return_lse=True)
        lse = lse.view(len(q), q.shape[2], q.shape[1])
        shard_lse = self._to_shard(lse.mT, self.queries).mT.contiguous() if self.return_lse else None
        return self._to_shard(out.to(q.dtype), self.queries), shard_lse, (q, k, v, sinks, out, lse)

    def backward(self, saved: Saved, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
        q, k, v, sinks, out, lse = saved
        d_out = self._to_heads(d_out, self.queries)
        d_lse = None if d_lse is None else self._to_heads(d_lse.mT, self.queries).mT
        is_shared = self.options.key_heads < self.peers.size
        dq, (dk, dv) = torch.empty_like(q), map(empty_float32 if is_shared else torch.empty_like, (k, v))
        d_sinks = None if sinks is None else zero_float32(sinks)
        keywords = self._keywords(sinks, d_out=d_out, q=q, k=k, v=v, out=out, lse=lse, d_lse=d_lse, dq=dq, dk=dk, dv=dv)
        exattn.backward(**keywords, d_sinks=None if d_sinks is None else d_sinks[self._own_heads()])
        dk, dv = (self._summed_shard(x) if is_shared else self._to_shard(x, self.keys) for x in (dk, dv))
        return self._to_shard(dq, self.queries), dk, dv, d_sinks
