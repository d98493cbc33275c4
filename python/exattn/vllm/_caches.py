"""vLLM's caches as exattn's pools. All are views, so every order of memory is read in place."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

import exattn
from exattn.vllm._step import first_rows

_EIGHT_BITS = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "fp8_per_token_head": torch.float8_e4m3fn,
    "int8_per_token_head": torch.int8,
}
DENSE_TYPES = ["auto", "float16", "bfloat16", *_EIGHT_BITS]
LATENT_TYPES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_ds_mla"]
SCALE_BYTES = 16  # after a row with scales of its own: two floats, and padding that keeps rows aligned

Cache = TypeVar("Cache")


class Views(Generic[Cache]):
    """Keeps the views of the last cache, since making them costs the host as much as a call."""

    def __init__(self) -> None:
        self.place: object = None
        self.views: Cache

    def of(self, cache: Tensor, make: Callable[..., Cache], *arguments: Any) -> Cache:
        place = cache.data_ptr(), cache.shape, cache.stride()
        if place != self.place:
            self.place, self.views = place, make(cache, *arguments)
        return self.views


def _by_head(scale: Tensor) -> Tensor:
    return scale.unsqueeze(1) if scale.ndim == 1 else scale


class DenseCache:
    """(pages, key heads, page size, columns). A row holds a key, its value, and perhaps their scales."""

    def __init__(self, cache: Tensor, kind: str, size: int) -> None:
        rows = cache.transpose(1, 2)
        self.own_scales: dict[str, Tensor] = {}
        if kind.endswith("per_token_head"):
            rows, scales = rows[..., :-SCALE_BYTES], rows[..., -SCALE_BYTES:].view(torch.float32)
            self.own_scales = {"k_scale": scales[..., :1], "v_scale": scales[..., 1:2]}
        self.has_8_bits = kind in _EIGHT_BITS
        rows = rows.view(_EIGHT_BITS[kind]) if self.has_8_bits else rows
        self.k, self.v = rows[..., :size], rows[..., size:]

    def scales(self, layer: Any) -> dict[str, Tensor]:
        if self.own_scales or not self.has_8_bits:
            return self.own_scales
        return {"k_scale": _by_head(layer._k_scale), "v_scale": _by_head(layer._v_scale)}

    def write(self, layer: Any, k: Tensor, v: Tensor, slots: Tensor) -> None:
        count = min(k.shape[0], slots.shape[0])  # either may be padded
        scales: dict[str, Any] = self.scales(layer)
        k, v, slots = first_rows(k, count), first_rows(v, count), first_rows(slots, count)
        exattn.append(k, v, self.k, self.v, slots, compute_scales=bool(self.own_scales), **scales)


class LatentCache:
    """(pages, page size, columns). A row holds the latent vector and the rotary key, with one scale for the layer."""

    def __init__(self, cache: Tensor, kind: str, rank: int) -> None:
        self.has_8_bits = kind in _EIGHT_BITS
        self.cache, self.rank = cache, rank
        self.rows = (cache.view(_EIGHT_BITS[kind]) if self.has_8_bits else cache).unsqueeze(2)
        self.latent, self.rotary = self.rows[..., :rank], self.rows[..., rank:]

    def operands(self, scale: Tensor) -> dict[str, Any]:
        return {"k": self.rows, "v": self.latent} | ({"k_scale": scale, "v_scale": scale} if self.has_8_bits else {})

    def write(self, latent: Tensor, rotary: Tensor, slots: Tensor, scale: Tensor) -> None:
        """`latent` and `rotary` are (tokens, 1, columns)."""
        given = scale if self.has_8_bits else None
        if self.rotary.shape[-1]:
            exattn.append(latent, rotary, self.latent, self.rotary, slots, k_scale=given, v_scale=given)
        else:
            exattn.append(latent, None, self.latent, None, slots, k_scale=given)

    def read(self, pages: Tensor, rows: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Copies of the latent vectors and the rotary keys."""
        if self.has_8_bits:
            found = (self.cache.view(torch.uint8)[pages, rows].view(self.rows.dtype).float() * scale).to(dtype)
        else:
            found = self.cache[pages, rows].to(dtype)
        return found[:, : self.rank].contiguous(), found[:, self.rank :]


class BlockScaledCache:
    """Rows of 656 bytes: 512 e4m3, a float32 scale for each 128 of them, and 64 rotary columns in bfloat16."""

    def __init__(self, cache: Tensor) -> None:
        self.cache = cache
        self.codes, self.scales, self.rotary = self._parts(cache.unsqueeze(2))
        # `append` makes a scale for each head, so each block of columns poses as one.
        self.blocks, self.block_scales = self.codes.squeeze(2).unflatten(2, (4, 128)), self.scales.mT

    @staticmethod
    def _parts(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        codes, scales, rotary = rows.split([512, 16, 128], -1)
        return codes.view(torch.float8_e4m3fn), scales.view(torch.float32), rotary.view(torch.bfloat16)

    def operands(self, scale: Tensor) -> dict[str, Any]:
        return {"k": self.codes, "v": self.codes, "k_scale": self.scales, "v_scale": self.scales, "k_tail": self.rotary}

    def write(self, latent: Tensor, rotary: Tensor, slots: Tensor, scale: Tensor) -> None:
        blocks = latent.view(-1, 4, 128)
        exattn.append(blocks, None, self.blocks, None, slots, k_scale=self.block_scales, compute_scales=True)
        exattn.append(rotary, None, self.rotary, None, slots)

    def read(self, pages: Tensor, rows: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        codes, scales, rotary = self._parts(self.cache[pages, rows])
        return (codes.float().view(-1, 4, 128) * scales[..., None]).flatten(1).to(dtype), rotary


def latent_cache(cache: Tensor, kind: str, rank: int) -> LatentCache | BlockScaledCache:
    return BlockScaledCache(cache) if kind == "fp8_ds_mla" else LatentCache(cache, kind, rank)
