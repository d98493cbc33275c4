"""The contenders. Each takes q, k and v as (batch, sequence, heads, head size), and exattn's names for options."""

import contextlib
import functools
import importlib
import importlib.util
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Attention = Callable[..., Tensor]
Window = tuple[int | None, int]
CAUSAL: Window = (None, 0)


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


def flex(visible: Callable[..., Tensor], length: int, device: str, **kernel_options: Any) -> Attention:
    """Compiled FlexAttention. On the CPU it has no backward pass."""
    torch.compiler.reset()  # PyTorch compiles one function only eight times
    blocks = create_block_mask(visible, None, None, length, length, device)
    compiled: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    compiled = functools.partial(compiled, block_mask=blocks, kernel_options=kernel_options)
    return lambda *inputs, score=None: compiled(*(t.transpose(1, 2) for t in inputs), score).transpose(1, 2)


def installed(device: str, package: str, module: str) -> Any:
    """A module of GPU kernels, or None without a GPU or without its package."""
    return importlib.import_module(module) if device != "cpu" and importlib.util.find_spec(package) else None


def fa3(device: str, function: str = "flash_attn_func", **options: Any) -> dict[str, Attention]:
    """FlashAttention-3, if it is installed."""
    module = installed(device, "flash_attn_3", "flash_attn_interface")
    return {"fa3": functools.partial(getattr(module, function), **options)} if module else {}


def flash_mla(device: str) -> Any:
    """FlashMLA's module as vLLM ships it, if that is installed."""
    return installed(device, "vllm", "vllm.third_party.flashmla.flash_mla_interface")


def fastest(device: str) -> dict[str, Attention]:
    """The peers for full and causal attention."""
    return pytorch(device, "cudnn", "fa2") | fa3(device)


def offsets(device: str, lengths: Sequence[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def in_window(queries: int, keys: int, window: Window) -> Tensor:
    """With the last query at the last key."""
    (left, right), ahead = window, keys - queries
    return torch.ones(queries, keys, dtype=torch.bool).tril(ahead + right).triu(-keys if left is None else ahead - left)


def packed_pytorch(device: str, queries: list[int], keys: list[int], window: Window) -> dict[str, Attention]:
    """For inputs without a batch axis. On the CPU, PyTorch takes one sequence at a time."""
    if device == "cpu":
        options: list[dict[str, Any]] = [
            {"causal": n == m} if window == CAUSAL and n in (1, m) else {"mask": in_window(n, m, window)}
            for n, m in zip(queries, keys, strict=True)
        ]

        def in_turn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            pieces = (t[None].split_with_sizes(lengths, 1) for t, lengths in ((q, queries), (k, keys), (v, keys)))
            calls = zip(*pieces, options, strict=True)
            return torch.cat([sdpa(None)(*inputs, **given) for *inputs, given in calls], 1).squeeze(0)

        return {"torch": in_turn}
    limits = (offsets(device, queries), offsets(device, keys), max(queries), max(keys))
    sides = {} if window == CAUSAL else {"window_size_left": window[0], "window_size_right": window[1]}
    kernel = torch.ops.aten._flash_attention_forward
    return {"fa2": lambda *inputs: kernel(*inputs, *limits, 0.0, window == CAUSAL, False, **sides)[0]}


def packed_fa3(device: str, lengths: list[int], window: Window) -> dict[str, Attention]:
    starts, longest = offsets(device, lengths), max(lengths)
    limits = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": longest, "max_seqlen_k": longest}
    sides = {"causal": True} if window == CAUSAL else {"window_size": window}
    return fa3(device, "flash_attn_varlen_func", **limits, **sides)


def paged(device: str, queries: list[int], keys: list[int], table: Tensor) -> dict[str, Attention]:
    """FlashAttention-3 and vLLM's fork of it, for packed causal queries over pools, with the original's keywords."""
    lengths = torch.tensor(keys, dtype=torch.int32, device=device)
    step: dict[str, Any] = {"cu_seqlens_q": offsets(device, queries), "max_seqlen_q": max(queries), "causal": True}
    found = fa3(device, "flash_attn_with_kvcache", cache_seqlens=lengths, page_table=table, **step)
    if not (fork := installed(device, "vllm", "vllm.vllm_flash_attn")):
        return found
    step["max_seqlen_k"] = max(keys)

    @functools.cache  # an engine plans once for all its layers, so the plan is not timed
    def plan(**shapes: Any) -> Tensor:
        return fork.get_scheduler_metadata(batch_size=len(keys), cache_seqlens=lengths, **shapes, **step)

    def call(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None = None, **options: Any) -> Tensor:
        shapes = {"num_heads_q": q.shape[1], "num_heads_kv": k.shape[2], "headdim": k.shape[3], "headdim_v": v.shape[3]}
        options["scheduler_metadata"] = plan(**shapes, page_size=k.shape[1], qkv_dtype=k.dtype)
        options |= {"q_v": qv, "seqused_k": lengths, "block_table": table, "fa_version": 3}
        return fork.flash_attn_varlen_func(q, k, v, **options, **step)

    return found | {"vllm-fa3": call}


def batched(attention: Attention) -> Attention:
    """Gives a function of packed inputs a batch of one."""
    return lambda *inputs, **options: attention(*(t.squeeze(0) for t in inputs), **options)[None]


def reading(attention: Attention, *inputs: Tensor) -> Attention:
    """For a peer that cannot read a cell's inputs, and gets the same values in another form."""
    return lambda *_, **options: attention(*inputs, **options)
