"""One layer's attention in one step, over SGLang's cache in place. It does not import SGLang."""

from typing import Any, NamedTuple

from torch import Tensor

import exattn
from exattn.sglang._step import Step


class Cache(NamedTuple):
    """One layer's share of a pool, as (pages, page size, heads, size)."""

    k: Tensor
    v: Tensor | None  # None if latent: the values are then the first columns of the keys
    is_windowed: bool
    k_scale: Tensor | float | None
    v_scale: Tensor | float | None


def _paged(buffer: Tensor, page_size: int) -> Tensor:
    if buffer.ndim == 4:  # already in pages, with the heads first
        return buffer.transpose(1, 2)
    if spare := len(buffer) % page_size:
        buffer = buffer[:-spare]
    return buffer.view(-1, page_size, *buffer.shape[1:])


def cache_of(k: Tensor, v: Tensor | None, page_size: int, writer: Any, is_windowed: bool = False) -> Cache:
    """`writer` is the layer that fills the buffers, which others may share."""
    if v is None:  # models also write a latent cache themselves, and never scale it
        return Cache(_paged(k, page_size), None, is_windowed, None, None)
    scales = (writer.k_scale, writer.v_scale) if k.element_size() == 1 else (None, None)
    return Cache(_paged(k, page_size), _paged(v, page_size), is_windowed, *scales)


def _options(layer: Any) -> dict[str, Any]:
    options = {"causal": layer.attn_type.value == "decoder", "scale": layer.scaling, "softcap": layer.logit_cap or None}
    reach = layer.sliding_window_size  # it does not count a row's own key
    if reach is not None and reach >= 0:
        options["window"] = reach, 0 if options["causal"] else reach
    return options


def attend_to_cache(
    layer: Any, step: Step, cache: Cache, q: Tensor, k: Tensor | None, v: Tensor | None, out: Tensor, **options: Any
) -> None:
    """Appends `k` and `v` unless they are None. All four are (tokens, heads, size)."""
    places = step.windowed if cache.is_windowed else step.full
    assert places is not None
    scales: dict[str, Any] = {"k_scale": cache.k_scale, "v_scale": cache.v_scale}
    if k is not None:
        # SGLang cuts a graph's padding from the rows, but not from the step.
        slots = places.slots if len(places.slots) == len(k) else places.slots[: len(k)]
        exattn.append(k, None if cache.v is None else v, cache.k, cache.v, slots, **scales)
    if step.cu_seqlens is None:
        q, out = q[:, None], out[:, None]
    exattn.attention(
        q,
        cache.k,
        cache.k[..., : out.shape[-1]] if cache.v is None else cache.v,
        page_table=places.page_table,
        kv_lengths=step.kv_lengths,
        cu_seqlens=step.cu_seqlens,
        out=out,
        **scales,
        **_options(layer),
        **options,
    )


def attend_to_new_tokens(layer: Any, step: Step, q: Tensor, k: Tensor, v: Tensor, out: Tensor, **options: Any) -> None:
    """A latent model expands its keys and values for prompts that have no cached prefix."""
    exattn.attention(q, k, v, cu_seqlens=step.cu_seqlens, out=out, **_options(layer), **options)
