"""A mask as keywords of exattn.attention, in memory that is linear in the length."""

from typing import Any

import torch
from torch import Tensor


def _map_tensors(options: dict[str, Any], change: Any) -> dict[str, Any]:
    def changed(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(changed(item) for item in value)
        return change(value) if isinstance(value, Tensor) else value

    return {name: changed(value) for name, value in options.items()}


class Pattern:
    """`options` may hold causal with offset and window, key_range, kv_lengths, and a mask with one row.

    Its tensors are its own, and nothing writes to them.
    """

    narrowed: tuple[Tensor, tuple[Tensor, Tensor]] | None = None  # offsets of documents, and the key range within them

    def __init__(self, batch: int, queries: int, keys: int, options: dict[str, Any]) -> None:
        self.batch, self.queries, self.keys, self.options = batch, queries, keys, options

    def rows(self, first: int, count: int) -> "Pattern":
        options = dict(self.options)
        if "offset" in options:
            options["offset"] += first
        if "key_range" in options:
            options["key_range"] = tuple(
                side if side is None or side.shape[1] == 1 else side[:, first : first + count]
                for side in options["key_range"]
            )
        return Pattern(self.batch, count, self.keys, options)

    def to(self, device: torch.device) -> "Pattern":
        return Pattern(self.batch, self.queries, self.keys, _map_tensors(self.options, lambda x: x.to(device)))

    def build(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """(batch, 1, queries, keys): boolean as for sdpa, or 0 and the lowest number as for eager attention."""
        options, key = self.options, torch.arange(self.keys, device=device)
        keeps = torch.ones(self.batch, 1, self.queries, self.keys, dtype=torch.bool, device=device)
        if "causal" in options:
            position = torch.arange(self.queries, device=device)[:, None] + options["offset"]
            keeps &= key <= position
            if "window" in options:
                keeps &= key >= position - options["window"][0]
        start, end = options.get("key_range", (None, None))
        if start is not None:
            keeps &= key >= start[:, None, :, None]
        if end is not None:
            keeps &= key < end[:, None, :, None]
        if "kv_lengths" in options:
            keeps &= key < options["kv_lengths"][:, None, None, None]
        if "mask" in options:
            keeps &= options["mask"]
        if dtype == torch.bool:
            return keeps
        return torch.full_like(keeps, torch.finfo(dtype).min, dtype=dtype).masked_fill_(keeps, 0)
