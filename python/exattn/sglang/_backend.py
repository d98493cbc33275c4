"""The class that SGLang calls."""

import functools
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import attention_backends_of, resolved_view
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
from torch import Tensor

import exattn
from exattn._latent_queries import joined
from exattn.sglang import _refusals
from exattn.sglang._layer import attend_to_cache, attend_to_new_tokens, cache_of
from exattn.sglang._step import make_step

_WINDOWED = IdSpaceKind.SLIDING_WINDOW


def _try_heads(name: str, layer: Any, runner: Any) -> None:
    """The library knows its limits on each device, so a call of one token asks it."""
    q = torch.zeros(1, 1, layer.tp_q_head_num, layer.qk_head_dim, dtype=runner.dtype, device=runner.device)
    k, v = (
        torch.zeros(1, 1, layer.tp_k_head_num, size, dtype=runner.kv_cache_dtype, device=runner.device)
        for size in (layer.qk_head_dim, layer.v_head_dim)
    )
    try:
        exattn.attention(q, k, v)
    except (TypeError, ValueError, NotImplementedError) as reason:
        _refusals.refuse(f"{name} ({reason})")


class Backend(AttentionBackend):
    needs_cpu_seq_lens = False

    def __init__(self, runner: Any) -> None:
        super().__init__()
        settings = resolved_view(runner.server_args)
        _refusals.check_settings(settings)
        _refusals.check_model(runner)
        # SGLang's wrappers and models read these.
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.runner_ids, self.data_type, self.kv_cache_dtype = runner.runner_ids, runner.dtype, runner.kv_cache_dtype

        router = self.kv_layers
        pools = [router.view(sub_pool.name) for sub_pool in router.sub_pools()]
        for pool in (self.token_to_kv_pool, *pools):
            _refusals.check_pool(pool)
        if any(isinstance(pool, MLATokenToKVPool) for pool in pools):
            _refusals.check_latent(settings, self.kv_cache_dtype.itemsize == 1, attention_backends_of(settings))

        self._writers: dict[int, Any] = {}
        for name, layer in runner.model.named_modules():
            if isinstance(layer, RadixAttention):
                _refusals.check_layer(name, layer)
                _try_heads(name, layer, runner)
                self._writers.setdefault(layer.layer_id, layer)  # layers that share a cache follow its writer

        self._page_size = runner.page_size
        self._batch_invariant = settings.enable_deterministic_inference
        self._to_windowed = (
            functools.partial(self.runner_ids.ids_in, _WINDOWED) if router.routes_to(_WINDOWED) else None
        )

    def _begin(self, batch: Any, longest: int | None) -> None:
        self.forward_metadata = make_step(
            batch,
            self.req_to_token_pool.req_to_token,
            self._page_size,
            decodes=batch.forward_mode.is_decode(),
            longest=longest,
            to_windowed=self._to_windowed,
        )

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if not forward_batch.forward_mode.is_idle():
            lengths = forward_batch.seq_lens_cpu
            self._begin(forward_batch, None if lengths is None else max([1, *lengths.tolist()]))

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self._begin(forward_batch, None)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """There is none: a graph records the making of its step, from buffers that SGLang refills."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    get_cpu_graph_seq_len_fill_value = get_cuda_graph_seq_len_fill_value

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        _refusals.check_arguments(others)
        tokens, heads = len(q), layer.tp_q_head_num
        q = q.reshape(tokens, heads, -1)
        if q_rope is not None:
            q = joined(q, q_rope.reshape(tokens, heads, -1))
        if k is not None and k_rope is not None:
            k = torch.cat([k, k_rope.reshape(*k.shape[:2], -1)], -1)
        given = forward_batch._attn_output  # the next piece of a graph reads it
        out = q.new_empty(tokens, heads, layer.v_head_dim) if given is None else given.view(tokens, heads, -1)
        step, options = self.forward_metadata, {"sinks": sinks, "batch_invariant": self._batch_invariant}

        stored = self.kv_layers.read(layer.layer_id)
        keys, is_latent = stored.key(), isinstance(stored.view, MLATokenToKVPool)
        if is_latent and keys.shape[1:] != (layer.tp_k_head_num, layer.qk_head_dim):
            if k is None or v is None or save_kv_cache or any(forward_batch.extend_prefix_lens_cpu):
                _refusals.refuse("a latent model that expands its cached keys")
            attend_to_new_tokens(layer, step, q, k, v, out, **options)
        else:
            is_windowed = self._to_windowed is not None and self.kv_layers.plays(layer.layer_id, _WINDOWED)
            writer = self._writers.get(layer.layer_id, layer)
            cache = cache_of(keys, None if is_latent else stored.value(), self._page_size, writer, is_windowed)
            attend_to_cache(layer, step, cache, q, k if save_kv_cache else None, v, out, **options)
        return out.flatten(1)

    forward_decode = forward_extend  # the step knows which it is
