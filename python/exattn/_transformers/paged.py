"""Continuous batching, with Transformers' cache written by exattn.append and read in place.

A step comes with a slot for each token that it writes, and for each that it would gather. Tables of pages are cut from
those on the device, so that a captured step stays right.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation.continuous_batching import ContinuousBatchingManager, PagedAttentionCache

from exattn._encoding import append
from exattn._interface import attention, merge
from exattn._transformers.host import intercept, is_chosen


class Pool(NamedTuple):
    """A layer's part of the cache. Slot s is row s of `keys` and `values`, and a page starts every `stride` slots."""

    keys: Tensor
    values: Tensor
    page: int
    stride: int
    trash: int  # the slot of every token that is not to be kept
    group: int
    is_first: bool  # of its group
    window: int | None

    def pages(self, rows: Tensor) -> Tensor:
        count = (self.values.shape[0] - self.page) // self.stride + 1
        return rows.as_strided((count, self.page, *rows.shape[1:]), (self.stride * rows.stride(0), *rows.stride()))


class _State:
    def __init__(self) -> None:
        self.in_place: set[int] = set()  # layers that were seen to attend to just what the cache returns
        self.last: tuple[int, Tensor | None] = -1, None  # the layer and the keys of the last call
        self.steps: dict[int, tuple[Tensor, dict[str, Any]]] = {}  # each group's slots and options


_states: weakref.WeakKeyDictionary[PagedAttentionCache, _State] = weakref.WeakKeyDictionary()


def _state(cache: PagedAttentionCache) -> _State:
    return _states.get(cache) or _states.setdefault(cache, _State())


def _pool(cache: Any, layer: int) -> Pool:
    if hasattr(cache, "layer_to_allocator"):
        owner = cache.layer_to_allocator[layer]
        keys, values = owner._kv_token_views[layer]
        page, stride, trash = owner.tokens_per_page, owner.block_physical_stride, owner.write_trash_index
        group, rank, window = owner.index, owner.layer_indices.index(layer), getattr(owner, "sliding_window", None)
    else:  # older releases
        group, rank = cache.layer_index_to_group_indices[layer]
        keys, values = cache.key_cache[rank], cache.value_cache[rank]
        page, stride, trash = cache.block_size, cache.block_size, cache.write_trash_index
        window = cache.sliding_windows[layer] if cache.sliding_windows[layer] > 1 else None
    return Pool(keys, values, page, stride, trash, group, rank == 0, window)


def _plan(pool: Pool, cu_seqlens: Tensor, step: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """The slots for `append`, and the options that read the cache: none if the new tokens are all there is."""
    written, read = step["write_index"][pool.group], step["read_index"][pool.group]
    slots = (written // pool.stride * pool.page + written % pool.stride).masked_fill_(written == pool.trash, -1)
    if read.numel() == 0:
        return slots, {}
    starts, longest = step["cu_seq_lens_k"], step.get("max_length_k") or step["max_seqlen_k"]
    if isinstance(starts, dict):
        kind = "sliding_attention" if pool.window else "full_attention"
        starts, longest = starts[kind], longest[kind]
    lengths = starts.diff()
    if pool.window is None:
        index = starts[:-1, None] + torch.arange(0, longest, pool.page, device=starts.device)
        table = read[index.clamp_(max=read.numel() - 1)] // pool.stride
        return slots, {"page_table": table.int(), "kv_lengths": lengths}
    # A window's keys lie in a ring, which starts anywhere in a page, so each slot counts as a page.
    index, past = starts[:-1, None] + torch.arange(pool.window, device=starts.device), lengths - cu_seqlens.diff()
    return slots, {"page_table": read[index.clamp_(max=read.numel() - 1)].int(), "kv_lengths": past, "offset": past}


def _in_place(q: Tensor, k: Tensor, v: Tensor, cache: Any, layer: int, step: dict[str, Any], options: Any) -> Any:
    pool, steps = _pool(cache, layer), _state(cache).steps
    if pool.is_first or pool.group not in steps:
        steps[pool.group] = _plan(pool, options["cu_seqlens"], step)
    slots, reading = steps[pool.group]
    k_pages, v_pages = pool.pages(pool.keys), pool.pages(pool.values[..., : v.shape[-1]])
    if pool.window is None:
        append(k, v, k_pages, v_pages, slots)
        return attention(q, k_pages, v_pages, **options, **reading) if reading else attention(q, k, v, **options)
    # New tokens may take the slots of keys that some of them still see, so they are written last.
    options = options | {"window": (pool.window - 1, 0), "return_lse": True}
    out, lse = attention(q, k, v, **options)
    if reading:
        k_ring, v_ring = pool.keys[: len(pool.values), None], pool.values[:, None, :, : v.shape[-1]]
        old, old_lse = attention(q, k_ring, v_ring, **options | {"sinks": None}, **reading)
        out = merge((out, old), (lse, old_lse))[0]
    append(k, v, k_pages, v_pages, slots)
    return out


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, step: dict[str, Any], options: dict[str, Any]
) -> Any:
    """The cache is left out of torch.compile, as Transformers leaves it. `step` holds the keywords of the step."""
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    # Older releases hand the cache itself to the attention.
    cache, layer, returned = step.get("exattn_cache") or (step["cache"], module.layer_idx, None)
    if returned is None:
        state = _state(cache)
        if state.last[0] == layer and state.last[1] is key:
            raise NotImplementedError("a layer attends twice, which continuous batching serves in newer Transformers")
        state.last = layer, key
        return _in_place(q, k, v, cache, layer, step, options)[None]
    if returned[0] is key and returned[1] is value:
        _state(cache).in_place.add(layer)
    window = getattr(cache.layer_to_allocator[layer], "sliding_window", None)
    return attention(q, k, v, **options, cu_seqlens_k=step["cu_seq_lens_k"], window=window and (window - 1, 0))[None]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _update(
    original: Callable[..., Any], cache: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Any
) -> Any:
    """A layer may compute its keys from what the cache returns. So the cache gathers until it is seen not to."""
    if not is_chosen(cache.config):
        return original(cache, key_states, value_states, layer_idx, kwargs)
    is_in_place = layer_idx in _state(cache).in_place
    returned = None if is_in_place else original(cache, key_states, value_states, layer_idx, kwargs)
    kwargs["exattn_cache"] = cache, layer_idx, returned
    return returned or (key_states, value_states)


def _keep_exattn(original: Callable[..., None], manager: object, model: Any, *args: Any, **kwargs: Any) -> None:
    if not is_chosen(model.config):
        original(manager, model, *args, **kwargs)


def install() -> None:
    intercept(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_exattn)
    if "kwargs" in inspect.signature(PagedAttentionCache.update).parameters:
        intercept(PagedAttentionCache, "update", _update)
