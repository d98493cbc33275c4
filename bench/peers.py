"""The contenders. Each takes q, k and v as (batch, sequence, heads, head size), and exattn's names for options."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Attention = Callable[..., Tensor]


def standard(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, softcap: float | None = None) -> Tensor:
    """Attention that writes the whole score matrix to memory."""
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if causal:
        scores = scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
    return (scores.softmax(-1) @ v).transpose(1, 2)


def sdpa(backend: SDPBackend | None) -> Attention:
    def call(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        bias: Tensor | None = None,
        mask: Tensor | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        added, grouped = mask if bias is None else bias, q.shape[1] != k.shape[1]
        with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, added, dropout, causal, enable_gqa=grouped).transpose(1, 2)

    return call


GPU_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def pytorch(device: str, *gpu_backends: str) -> dict[str, Attention]:
    """PyTorch's own choice on the CPU, and the back ends named on the GPU."""
    return {"torch": sdpa(None)} if device == "cpu" else {name: sdpa(GPU_BACKENDS[name]) for name in gpu_backends}


def flex(
    visible: Callable[..., Tensor], length: int, score: Callable[..., Tensor] | None = None, device: str = "cuda"
) -> Attention:
    """Compiled FlexAttention. On the CPU it has no backward pass."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    blocks = create_block_mask(visible, None, None, length, length, device)
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return lambda *inputs: compiled(*(t.transpose(1, 2) for t in inputs), score, blocks).transpose(1, 2)


def fa3(device: str, function: str = "flash_attn_func", **options: Any) -> dict[str, Attention]:
    """FlashAttention-3, if it is installed."""
    if device == "cpu" or not importlib.util.find_spec("flash_attn_3"):
        return {}
    return {"fa3": functools.partial(getattr(importlib.import_module("flash_attn_interface"), function), **options)}


def fastest(device: str) -> dict[str, Attention]:
    """The peers for full and causal attention."""
    return pytorch(device, "cudnn", "fa2") | fa3(device)
