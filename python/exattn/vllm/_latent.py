"""Layers of latent and of sparse attention, as vLLM calls them. Like the dense one, they do not import vLLM."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import exattn
from exattn._latent_queries import joined
from exattn.vllm._caches import BlockScaledCache, LatentCache, Views, latent_cache
from exattn.vllm._latent_step import LatentStep, Piece
from exattn.vllm._step import first_rows


class LatentLayer:
    def __init__(
        self,
        scale: float,
        kv_lora_rank: int,
        kv_b_proj: Callable[[Tensor], Sequence[Tensor]],
        *,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        batch_invariant: bool = False,
    ) -> None:
        self.scale, self.kv_lora_rank, self.kv_b_proj = float(scale), kv_lora_rank, kv_b_proj
        self.kv_cache_dtype = kv_cache_dtype
        self.views: Views[LatentCache | BlockScaledCache] = Views()
        self.options: dict[str, Any] = {"scale": self.scale}
        if sliding_window is not None:
            self.options["window"] = (sliding_window - 1, sliding_window - 1)
        if batch_invariant:
            self.options["batch_invariant"] = True

    def _cache(self, cache: Tensor) -> LatentCache | BlockScaledCache:
        return self.views.of(cache, latent_cache, self.kv_cache_dtype, self.kv_lora_rank)

    def _visibility(self, step: LatentStep) -> dict[str, Any]:
        return {"causal": step.decode.causal}

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
    ) -> None:
        if kv_cache.numel():
            count = min(kv_c_normed.shape[0], slot_mapping.shape[0])  # either may be padded
            latent, rotary = first_rows(kv_c_normed, count).unsqueeze(1), first_rows(k_pe, count)
            self._cache(kv_cache).write(latent, rotary, first_rows(slot_mapping, count), k_scale)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: LatentStep, layer: Any
    ) -> tuple[Tensor, None]:
        """Queries that have absorbed the keys' projection attend to the cache as it is."""
        if isinstance(q, tuple):
            q = joined(*q)
        step, operands = attn_metadata.decode, self._cache(kv_c_and_k_pe_cache).operands(layer._k_scale)
        operands.update(cu_seqlens=step.query_start_loc, page_table=step.block_table, kv_lengths=step.seq_lens)
        return exattn.attention(q, **operands, **self.options, **self._visibility(attn_metadata)), None

    def _attend_to_piece(
        self, q: Tensor, cache: Tensor, k_scale: Tensor, piece: Piece, out: Tensor
    ) -> tuple[Tensor, Tensor]:
        latent, rotary = self._cache(cache).read(piece.pages, piece.rows, k_scale, q.dtype)
        (_, heads, value_size), keys = out.shape, latent.shape[0]
        expanded = self.kv_b_proj(latent)[0].view(keys, heads, -1)
        k = torch.cat([expanded[..., :-value_size], rotary.unsqueeze(1).expand(-1, heads, -1)], -1)
        places: dict[str, Any] = {"cu_seqlens": piece.cu_seqlens, "cu_seqlens_k": piece.cu_seqlens_k}
        places |= {"offset": piece.offset, "causal": True, **self.options}
        return out, exattn.attention(q, k, expanded[..., -value_size:], out=out, return_lse=True, **places)[1]

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: LatentStep,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        """Long chunks attend to keys that are expanded from the cache, which holds their own tokens by now."""
        if output_scale is not None:
            raise NotImplementedError("output_scale is given, but exattn does not quantize its output")
        out, (first, *others) = output.view(*q.shape[:2], -1), attn_metadata.pieces
        if not others:
            self._attend_to_piece(q, kv_c_and_k_pe_cache, k_scale, first, out)
            return
        # In float32, so that the result is rounded once however many pieces there are.
        total = self._attend_to_piece(q, kv_c_and_k_pe_cache, k_scale, first, torch.empty_like(out, dtype=torch.float))
        room = torch.empty_like(total[0])
        for piece in others:
            part = self._attend_to_piece(q, kv_c_and_k_pe_cache, k_scale, piece, room)
            total = exattn.merge(*zip(total, part, strict=True))
        out.copy_(total[0])


class SparseLayer(LatentLayer):
    """Each token attends to the positions that the engine's indexer has left in `topk_indices_buffer`."""

    topk_indices_buffer: Tensor

    def _visibility(self, step: LatentStep) -> dict[str, Any]:
        return {"key_indices": self.topk_indices_buffer[: step.num_decode_tokens, None]}
