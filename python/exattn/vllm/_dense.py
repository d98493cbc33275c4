"""A layer of ordinary attention, as vLLM calls it. It does not import vLLM, so it runs wherever PyTorch does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import exattn
from exattn.vllm._caches import DenseCache, Views
from exattn.vllm._step import Step, first_rows

_OPEN = 2**31 - 1


class DenseLayer:
    def __init__(
        self,
        head_size: int,
        scale: float,
        *,
        alibi_slopes: Sequence[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        sinks: Tensor | None = None,
        is_encoder: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        self.head_size, self.scale, self.kv_cache_dtype = head_size, float(scale), kv_cache_dtype
        self.sinks, self.is_encoder = sinks, is_encoder
        self.reach = None if sliding_window is None else sliding_window - 1  # vLLM counts a row's own key
        self.views: Views[DenseCache] = Views()
        self.options: dict[str, Any] = {"scale": self.scale}
        if logits_soft_cap:
            self.options["softcap"] = float(logits_soft_cap)
        if alibi_slopes is not None:  # vLLM makes its layers with their device as the default
            self.options["alibi"] = torch.as_tensor(alibi_slopes, dtype=torch.float32)
        if batch_invariant:
            self.options["batch_invariant"] = True

    def _cache(self, kv_cache: Tensor) -> DenseCache:
        return self.views.of(kv_cache, DenseCache, self.kv_cache_dtype, self.head_size)

    def _visibility(self, layer: Any, step: Step) -> dict[str, Any]:
        """A window reaches both ways unless the row is causal."""
        window = {} if self.reach is None else {"window": (self.reach, self.reach)}
        if isinstance(step.causal, Tensor):
            requests, positions = step.places()
            return {"key_range": (None, (positions + 1).masked_fill_(step.causal[requests] == 0, _OPEN)), **window}
        if self.is_encoder or not step.causal:
            return window
        if (images := step.mm_prefix_query_range_tensor) is None:
            return {"causal": True, **window}
        # A token sees its whole image too. Both sets hold its own key, so their union is a range.
        positions, (first, last) = step.places()[1], images.unbind(1)
        start = None if self.reach is None else (positions - self.reach).clamp_(min=0)
        if start is not None and not getattr(layer, "mm_prefix_clamp_sliding_window", False):
            start = start.minimum(first).where(first >= 0, start)
        return {"key_range": (start, positions.maximum(last) + 1)}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self.is_encoder and kv_cache.numel():
            self._cache(kv_cache).write(layer, key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("output_scale is given, but exattn does not quantize its output")
        if (step := attn_metadata) is None:  # the engine is measuring its memory
            return output.zero_()
        count, options = step.num_actual_tokens, self.options | self._visibility(layer, step)
        if self.sinks is not None:
            options["sinks"] = self.sinks
        if self.is_encoder:
            k, v = first_rows(key, count), first_rows(value, count)
        else:
            cache = self._cache(kv_cache)
            k, v = cache.k, cache.v
            options.update(cache.scales(layer), page_table=step.block_table, kv_lengths=step.seq_lens)
        q, out = first_rows(query, count), first_rows(output, count)
        exattn.attention(q, k, v, cu_seqlens=step.query_start_loc, out=out, **options)
        return output
