"""Which tokens each rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Chunk(NamedTuple):
    tokens: range  # in the whole sequence
    start: int  # in the shard

    def place_of(self, tokens: range) -> slice:
        """Where some of its tokens lie in the shard."""
        shift = self.start - self.tokens.start
        return slice(tokens.start + shift, tokens.stop + shift)


@dataclass(frozen=True)
class Sharding:
    """Rank r holds chunk r from the front and chunk r from the back, so early and late rows are evenly spread."""

    length: int
    ranks: int

    @classmethod
    def of_shards(cls, name: str, lengths: Sequence[int]) -> Self:
        sharding = cls(sum(lengths), len(lengths))
        expected = [sharding.size(rank) for rank in range(sharding.ranks)]
        if list(lengths) != expected:
            raise ValueError(
                f"{name} has {list(lengths)} tokens on the ranks, but shard cuts {sharding.length} into {expected}"
            )
        return sharding

    def size(self, rank: int) -> int:
        return self.length // self.ranks + (rank < self.length % self.ranks)

    def chunks(self, rank: int) -> tuple[Chunk, Chunk]:
        each, spare = divmod(self.length, self.ranks)
        front = each // 2
        back = each - front
        # A rank's spare token goes to its front chunk, which is never the longer one.
        start, stop = (r * front + min(r, spare) for r in (rank, rank + 1))
        end = self.length - rank * back
        return Chunk(range(start, stop), 0), Chunk(range(end - back, end), stop - start)

    def place_of(self, tokens: range, rank: int) -> slice:
        """Where the rank's share of these tokens lies in its shard. It has no gap, as a shard keeps their order."""
        start, stop = (
            sum(len(overlap(chunk.tokens, range(end))) for chunk in self.chunks(rank))
            for end in (tokens.start, tokens.stop)
        )
        return slice(start, stop)

    def take(self, whole: Tensor, dim: int, rank: int) -> Tensor:
        return concatenated([whole.narrow(dim, tokens.start, len(tokens)) for tokens, _ in self.chunks(rank)], dim)

    def join(self, shards: Sequence[Tensor], dim: int) -> Tensor:
        halves = [
            [shard.narrow(dim, start, len(tokens)) for tokens, start in self.chunks(rank)]
            for rank, shard in enumerate(shards)
        ]
        fronts, backs = zip(*halves, strict=True)
        return concatenated(fronts + backs[::-1], dim)


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def concatenated(portions: Sequence[Tensor], dim: int) -> Tensor:
    with torch.autocast("cpu", enabled=False):  # which refuses to join tensors of the other 16-bit type
        return torch.cat(list(portions), dim)
