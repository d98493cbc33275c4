"""vLLM's three classes for ordinary attention: what it can do, what a step holds, and a layer."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionCGSupport, AttentionImpl, AttentionType
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges

from exattn.vllm import _caches, _refusals
from exattn.vllm._backend import Backend, Builder, is_rehearsal, step_of
from exattn.vllm._dense import DenseLayer
from exattn.vllm._step import Step


class DenseBuilder(Builder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        # A step with an image makes another call than the one that was captured.
        has_images = vllm_config.model_config.is_mm_prefix_lm
        return AttentionCGSupport.UNIFORM_BATCH if has_images else AttentionCGSupport.ALWAYS

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        common, step = common_attn_metadata, step_of(common_attn_metadata)
        if common.mm_req_doc_ranges:
            images = np.full((step.num_actual_tokens, 2), -1, np.int32)
            lengths = common.seq_lens_cpu_upper_bound
            if fill_mm_prefix_query_ranges(images, common.mm_req_doc_ranges, common.query_start_loc_cpu, lengths):
                step.mm_prefix_query_range_tensor = torch.from_numpy(images).to(self.device, non_blocking=True)
        return step


class DenseImpl(DenseLayer, AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **unknown: object,
    ) -> None:
        unknown.pop("layer_idx", None)  # comes along with options, and means nothing alone
        _refusals.check_options(**unknown)
        super().__init__(
            head_size,
            scale,
            alibi_slopes=alibi_slopes,
            sliding_window=sliding_window,
            kv_cache_dtype=kv_cache_dtype,
            logits_soft_cap=logits_soft_cap,
            sinks=sinks,
            is_encoder=attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY),
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )
        self.num_heads, self.num_kv_heads, self.attn_type = num_heads, num_kv_heads or num_heads, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not is_rehearsal():
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)


class DenseBackend(Backend):
    supported_kv_cache_dtypes = _caches.DENSE_TYPES
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type:
        return DenseImpl

    @staticmethod
    def get_builder_cls() -> type:
        return DenseBuilder

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if spec.state_content_bytes is not None or not spec.kv_quant_mode.is_per_token_head:
            return spec
        if (columns := spec.head_size + spec.head_size_v) % 4:
            _refusals.refuse(f"scales for each token at a head size of {spec.head_size}; they would be unaligned")
        return replace(spec, state_content_bytes=columns + _caches.SCALE_BYTES)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in tuple(AttentionType)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True
