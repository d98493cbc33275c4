"""Importing this module makes `attn_implementation="exattn"` known to Hugging Face Transformers."""

from typing import Any

from exattn._frameworks.base import require
from exattn._interface import attention

require("torch", __name__)
require("transformers", __name__)

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from exattn._transformers import choices, documents, paged, switching
from exattn._transformers.conventions import is_causal_without_mask
from exattn._transformers.host import NAME
from exattn._transformers.lazy_mask import mask_options
from exattn._transformers.masks import make_mask

__all__: list[str] = []


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    output_attentions: bool | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    **model_keywords: Any,
) -> tuple[Tensor, None]:
    """For AttentionInterface. A model hands on all keywords of its own call, most of which are not for attention."""
    if output_attentions:
        raise NotImplementedError("output_attentions=True needs attn_implementation='eager'; exattn keeps no weights")
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout": dropout}
    if "write_index" in model_keywords:
        if not (position_bias is sinks is indices is block_indices is None):
            raise NotImplementedError("continuous batching takes no position_bias, sinks, indices or block_indices")
        options |= {"causal": True, "cu_seqlens": cu_seq_lens_q}
        return paged.attend(module, query, key, value, model_keywords, options), None

    (batch, _, keys, _), (query_batch, heads, queries, _) = key.shape, query.shape
    if attention_mask is not None:
        options |= mask_options(attention_mask, batch, queries, keys)
    elif is_causal_without_mask(module, queries, keys) if is_causal is None else is_causal:
        options |= {"causal": True, "window": (sliding_window - 1, 0) if sliding_window else None}
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if indices is not None:
        choices.narrow(options, indices, 1, heads, keys)
    if block_indices is not None:
        choices.narrow(options, block_indices, choices.block_size_of(module, attention_mask), heads, keys)
    if query_batch != batch:  # learned queries, the same for every sequence
        query = query.expand(batch, -1, -1, -1)

    if cu_seq_lens_q is not None:
        if batch != 1:
            raise ValueError(f"cu_seq_lens_q is given with a batch of {batch}; packed sequences need a batch of 1")
        if sinks is None and not any(name in options for name in ("key_range", "mask", "bias")):
            q, k, v = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
            options |= {"cu_seqlens": cu_seq_lens_q, "cu_seqlens_k": model_keywords.get("cu_seq_lens_k")}
            options.pop("offset", None)
            return attention(q, k, v, **options)[None], None
        if queries != keys:
            raise NotImplementedError(
                "packed documents cannot be kept apart under a mask with unequal numbers of queries and keys"
            )
        options["key_range"] = documents.within_documents(options, attention_mask, cu_seq_lens_q, queries)
    if sinks is not None:  # one for each row, which takes its share from all other weights alike
        out, lse = attention(query, key, value, layout="bhsd", return_lse=True, **options)
        return (out * (lse[..., None] - sinks).sigmoid()).to(out.dtype).transpose(1, 2).contiguous(), None
    if queries == 1:  # one view in place of three, where the host bounds the speed
        return attention(query, key, value, layout="bhsd", **options).transpose(1, 2), None
    return attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), **options), None


AttentionInterface.register(NAME, _attend)
setattr(AttentionInterface, NAME, staticmethod(_attend))  # a model that looks there would else get eager attention
AttentionMaskInterface.register(NAME, make_mask)
documents.install()
paged.install()
switching.install()
