"""vLLM's classes for latent attention, and for the sparse attention that an indexer steers over the same cache."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.v1.attention.backend import AttentionCGSupport, MLAAttentionImpl

from exattn.vllm import _caches, _latent_step, _refusals
from exattn.vllm._backend import Backend, Builder, is_rehearsal, step_of
from exattn.vllm._latent import LatentLayer, SparseLayer
from exattn.vllm._latent_step import LatentStep

# Sizes that the tensors show, and what matters only to other back ends.
_UNUSED = {"q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim", "v_head_dim", "attn_type"}
_UNUSED |= {"indexer", "topk_indices_buffer", "index_group_builder"}


class SparseBuilder(Builder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> LatentStep:
        return _latent_step.absorbed(step_of(common_attn_metadata))


class LatentBuilder(Builder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # a long chunk's calls depend on its length

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(_latent_step.MOST_ABSORBED_QUERIES, supports_spec_as_decode=True)
        # vLLM leaves room to expand so many keys. Their copy with the rotary columns and the sums must fit too.
        room = MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(vllm_config)
        self.most_keys = max(room // 4, min(room, vllm_config.scheduler_config.max_num_batched_tokens))
        # Expanded keys give other bits than absorbed queries, and a window leaves most of them unseen.
        layers = vllm_config.compilation_config.static_forward_context
        self.expands = not envs.VLLM_BATCH_INVARIANT and not any(layers[name].sliding_window for name in layer_names)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> LatentStep:
        common, step = common_attn_metadata, step_of(common_attn_metadata)
        if common.max_query_len <= self.reorder_batch_threshold or not self.expands or not step.causal:
            return _latent_step.absorbed(step)
        offsets, lengths = common.query_start_loc_cpu.tolist(), common.seq_lens_cpu_upper_bound.tolist()
        page_size = self.kv_cache_spec.block_size
        return _latent_step.split(step, offsets, lengths, self.reorder_batch_threshold, page_size, self.most_keys)


class LatentImpl(LatentLayer, MLAAttentionImpl):
    supports_pcp = False

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        sliding_window: int | None,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        kv_b_proj: Any,
        **others: Any,
    ) -> None:
        _refusals.check_options(**{name: value for name, value in others.items() if name not in _UNUSED})
        super().__init__(
            scale,
            kv_lora_rank,
            kv_b_proj,
            sliding_window=sliding_window,
            kv_cache_dtype=kv_cache_dtype,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # says only that k_scale is 1
    ) -> None:
        if not is_rehearsal():
            super().do_kv_cache_update(kv_c_normed, k_pe, kv_cache, slot_mapping, kv_cache_dtype, k_scale)


class SparseImpl(SharedTopkIndicesBuffer, SparseLayer, LatentImpl):
    is_sparse = True
    supports_dense_mha_prefill = False

    def __init__(self, *, indexer: object = None, topk_indices_buffer: Tensor | None = None, **others: Any) -> None:
        super().__init__(**others)
        self.init_topk_indices_buffer(indexer, topk_indices_buffer)

    def record_logical_topk_ready(self) -> None:
        """Other back ends now turn positions into slots. exattn takes them as they are."""


class LatentBackend(Backend):
    supported_kv_cache_dtypes = _caches.LATENT_TYPES

    @staticmethod
    def get_impl_cls() -> type:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type:
        return LatentBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return not cls.is_sparse()


class SparseBackend(LatentBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type:
        return SparseBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True
