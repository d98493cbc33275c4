"""The ring: queries stay, and at step s a rank works on the keys of the rank s places before it.

Keys come straight from their owner, and their gradients go straight back. No rank relays anything, so keys that no
row sees need not travel.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import exattn
from exattn.distributed._blocks import Block, blocks_between, fused, keys_needed
from exattn.distributed._method import Gradients, Method, Saved, empty_float32, zero_float32
from exattn.distributed._peers import Swap


class _Step(NamedTuple):
    blocks: list[Block]
    owner: int  # of the keys that they read
    borrowed: slice  # from the owner's shard
    borrower: int  # who reads this rank's keys meanwhile
    lent: slice

    def keys_of(self, block: Block) -> slice:
        """Among the borrowed ones."""
        return slice(block.keys.start - self.borrowed.start, block.keys.stop - self.borrowed.start)


class _Rows(NamedTuple):
    """What the backward pass reads for each query."""

    q: Tensor
    out: Tensor
    d_out: Tensor
    lse: Tensor
    d_lse: Tensor | None

    def cut(self, rows: slice) -> dict[str, Any]:
        tensors = {"q": self.q[:, rows], "out": self.out[:, rows], "d_out": self.d_out[:, rows]}
        return tensors | {"lse": self.lse[..., rows], "d_lse": None if self.d_lse is None else self.d_lse[..., rows]}


def _resized(tensor: Tensor, tokens: slice) -> tuple[int, ...]:
    return len(tensor), tokens.stop - tokens.start, *tensor.shape[2:]


def _lending(step: _Step | None, k: Tensor, v: Tensor) -> list[Swap]:
    if step is None:
        return []
    return [Swap(x[:, step.lent], step.borrower, _resized(x, step.borrowed), step.owner) for x in (k, v)]


def _returning(step: _Step | None, shares: Sequence[Tensor]) -> list[Swap]:
    """Shares of dk and dv go the opposite way."""
    if step is None:
        return []
    return [Swap(share, step.owner, _resized(share, step.lent), step.borrower) for share in shares]


def _add(sums: Sequence[Tensor], tokens: slice, shares: Sequence[Tensor]) -> None:
    for total, share in zip(sums, shares, strict=True):
        total[:, tokens].add_(share)


class Ring(Method):
    def _blocks(self, query_rank: int, key_rank: int) -> list[Block]:
        return blocks_between(self.queries, query_rank, self.keys, key_rank, self.options)

    def _own_step(self, blocks: list[Block]) -> _Step:
        keys = keys_needed(blocks)
        return _Step(fused(blocks), self.peers.rank, keys, self.peers.rank, keys)

    def _step(self, distance: int) -> _Step:
        rank, size = self.peers.rank, self.peers.size
        owner, borrower = (rank - distance) % size, (rank + distance) % size
        blocks = self._blocks(rank, owner)
        return _Step(fused(blocks), owner, keys_needed(blocks), borrower, keys_needed(self._blocks(borrower, rank)))

    def _rows_in_use(self) -> slice:
        bounds = self.options.documents or (0, self.queries.length)
        return self.queries.place_of(range(bounds[0], bounds[-1]), self.peers.rank)

    def _keywords(self, block: Block, **tensors: Tensor | None) -> dict[str, Any]:
        """Of a kernel call on the block, whose tensors are already cut."""
        options, documents = self.options, block.documents
        keywords = options.scores | tensors
        if block.offset is None:
            return keywords
        keywords |= {"window": (options.left, options.right), "offset": block.offset, "alibi": options.alibi}
        if documents is None or options.cu_seqlens is None:
            return keywords
        if options.alibi is not None:
            keywords["alibi"] = options.alibi[documents.start : documents.stop]
        if len(documents) > 1:  # a packed call has no batch axis
            keywords |= {name: tensor[0] for name, tensor in tensors.items() if tensor is not None}
            bounds = options.cu_seqlens[documents.start : documents.stop + 1] - block.first_token
            keywords["cu_seqlens"] = bounds.clamp_(0, block.rows.stop - block.rows.start)
        return keywords

    def _attend(self, step: _Step, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> None:
        """Merges the step's keys into out and lse."""
        for block in step.blocks:
            rows, keys = block.rows, step.keys_of(block)
            old, old_lse, part = out[:, rows], lse[..., rows], empty_float32(out[:, rows])
            keywords = self._keywords(block, q=q[:, rows], k=k[:, keys], v=v[:, keys], out=part)
            _, part_lse = exattn.attention(**keywords, return_lse=True)
            old[...], old_lse[...] = exattn.merge((old, part), (old_lse, part_lse.view(old_lse.shape)))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor | None, Saved]:
        batch, tokens, heads, _ = q.shape
        out = q.new_zeros((batch, tokens, heads, v.shape[-1]), dtype=torch.float32)
        lse = q.new_full((batch, heads, tokens), -torch.inf, dtype=torch.float32)
        if sinks is not None:  # they are the first part, with output zero
            lse[..., self._rows_in_use()] = sinks[:, None]
        steps = [self._step(distance) for distance in range(self.peers.size)]
        borrowed = [x[:, steps[0].borrowed] for x in (k, v)]
        for step, following in zip(steps, [*steps[1:], None], strict=True):
            transfer = self.peers.start(_lending(following, k, v))
            self._attend(step, q, borrowed[0], borrowed[1], out, lse)
            borrowed = transfer.wait()
        rounded = out.to(q.dtype)
        rest = out.sub_(rounded).to(q.dtype) if self.keeps_rest else None
        return rounded, lse if self.return_lse else None, (q, k, v, sinks, rounded, rest, lse)

    def _differentiate(self, step: _Step, k: Tensor, v: Tensor, rows: _Rows, dq: Tensor) -> list[Tensor]:
        """Adds to dq, and returns this rank's shares of the borrowed keys' dk and dv."""
        fills_all = len(step.blocks) == 1  # a lone block reads exactly the borrowed keys
        shares = [(empty_float32 if fills_all else zero_float32)(x) for x in (k, v)]
        for block in step.blocks:
            keys = step.keys_of(block)
            block_dq = empty_float32(dq[:, block.rows])
            dk, dv = shares if fills_all else [empty_float32(x[:, keys]) for x in (k, v)]
            tensors = rows.cut(block.rows) | {"k": k[:, keys], "v": v[:, keys], "dq": block_dq, "dk": dk, "dv": dv}
            exattn.backward(**self._keywords(block, **tensors))
            _add([dq], block.rows, [block_dq])
            if not fills_all:
                _add(shares, keys, [dk, dv])
        return shares

    def _sink_gradient(self, sinks: Tensor, k: Tensor, v: Tensor, rows: _Rows) -> Tensor:
        """That of a part with no keys."""
        d_sinks, tensors = empty_float32(sinks), rows.cut(self._rows_in_use())
        exattn.backward(**tensors, k=k[:, :0], v=v[:, :0], sinks=sinks, d_sinks=d_sinks, **self.options.scores)
        return d_sinks

    def backward(self, saved: Saved, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
        q, k, v, sinks, out, rest, lse = saved
        if rest is not None:  # what it adds to sum(d_out * out) acts as a gradient of the LSE
            d_lse = (0 if d_lse is None else d_lse) - rest.float().mul_(d_out).sum(-1).mT
        rows = _Rows(q, out, d_out, lse, d_lse)
        d_sinks = None if sinks is None else self._sink_gradient(sinks, k, v, rows)
        dq, dk, dv = map(zero_float32, (q, k, v))
        # The rank's own keys need no transfer. Some go first to hide the first one, and the rest hide the last.
        own = self._blocks(self.peers.rank, self.peers.rank)
        steps = [self._own_step(own[: len(own) // 2]), *map(self._step, range(1, self.peers.size))]
        steps.append(self._own_step(own[len(own) // 2 :]))
        borrowed = [x[:, steps[0].borrowed] for x in (k, v)]
        shares: list[Tensor] = []  # of the previous step
        for previous, step, following in zip([None, *steps[:-1]], steps, [*steps[1:], None], strict=True):
            transfer = self.peers.start(_returning(previous, shares) + _lending(following, k, v))
            shares = self._differentiate(step, borrowed[0], borrowed[1], rows, dq)
            borrowed = transfer.wait()
            if previous is not None:  # its shares have come back, ahead of the keys
                _add([dk, dv], previous.lent, borrowed[:2])
                del borrowed[:2]
        _add([dk, dv], steps[-1].lent, shares)
        return dq, dk, dv, d_sinks
