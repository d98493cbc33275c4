"""Keeps the documents of a packed batch apart."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers import PreTrainedModel, masking_utils
from transformers.utils.import_utils import is_tracing

from exattn._transformers.host import intercept, is_chosen
from exattn._transformers.lazy_mask import LazyMask


def within_documents(options: dict[str, Any], mask: object, cu_seqlens: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """The key range of `options`, narrowed to each token's document: once for all layers, if the mask is a pattern."""
    if is_compiling() or not isinstance(mask, LazyMask) or mask.memory.elements is not None:
        return _narrowed(options, cu_seqlens, tokens)
    if mask.pattern.narrowed is None or mask.pattern.narrowed[0] is not cu_seqlens:
        mask.pattern.narrowed = cu_seqlens, _narrowed(options, cu_seqlens, tokens)
    return mask.pattern.narrowed[1]


def _narrowed(options: dict[str, Any], cu_seqlens: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    index = torch.arange(tokens, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    following = torch.searchsorted(cu_seqlens, index, right=True).clamp(1, cu_seqlens.shape[0] - 1)
    start, end = options.get("key_range", (None, None))
    first, last = cu_seqlens[following - 1], cu_seqlens[following]
    return first if start is None else first.maximum(start), last if end is None else last.minimum(end)


def _restarts(positions: Tensor) -> Tensor:
    """For each token but the first. A mere gap in the positions starts no document."""
    return positions[:, 1:] == positions.amin(1, keepdim=True)


def _find_documents(
    original: Callable[..., Any],
    config: object,
    inputs_embeds: Tensor,
    attention_mask: Any,
    cache: object,
    position_ids: Tensor | None,
    *rest: Any,
    **keywords: Any,
) -> Any:
    """Transformers looks for documents only if there is no cache, but by default a model makes an empty one."""
    found = original(config, inputs_embeds, attention_mask, cache, position_ids, *rest, **keywords)
    if attention_mask is not None or cache is None or position_ids is None or not is_chosen(config):
        return found
    is_done, _, _, queries, keys, *_ = found
    if is_done or queries == 1 or queries != keys or position_ids.shape[1:] != (queries,):
        return found
    restarts = _restarts(position_ids).any()
    if not is_tracing(position_ids) and not restarts:
        return found
    documents: Any = masking_utils.find_packed_sequence_indices(position_ids.expand(inputs_embeds.shape[0], -1))
    return *found[:2], documents * restarts, *found[3:]


def _give_offsets(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Adds what the collator adds with return_flash_attn_kwargs=True."""
    positions = kwargs.get("position_ids")
    if positions is None or positions.shape[:-1] != (1,) or positions.shape[1] == 1 or not is_chosen(model.config):
        return None
    if kwargs.get("attention_mask") is not None or kwargs.get("cu_seq_lens_q") is not None:
        return None
    restarts, tokens = _restarts(positions), positions.shape[1]
    if not is_tracing(positions) and not restarts.any():
        return None
    offsets = torch.nn.functional.pad(restarts[0], (1, 1), value=True).nonzero()[:, 0].int()
    torch._check(offsets.shape[0] > 1)
    added = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": tokens, "max_length_k": tokens}
    return args, kwargs | added


def give_offsets(model: PreTrainedModel) -> None:
    """A decoder with an indexer, or with positions of several axes, does not show its positions to its masks."""
    modules = [module for module in model.modules() if module is not model]
    if any(isinstance(x, PreTrainedModel) for x in modules) or _give_offsets in model._forward_pre_hooks.values():
        return
    is_recurrent = "linear_attention" in (getattr(model.config, "layer_types", None) or ())
    if any(hasattr(module, "indexer") or (hasattr(module, "mrope_section") and not is_recurrent) for module in modules):
        model.register_forward_pre_hook(_give_offsets, with_kwargs=True)


def install() -> None:
    intercept(masking_utils, "_preprocess_mask_arguments", _find_documents)
