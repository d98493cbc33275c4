"""What replace_sdpa puts into PyTorch's dispatcher, which sees calls through any name, from C++ and from any thread.

The kernels are registered when this module is imported, and stay: removing one crashes a thread that is inside it.
While no block is open they pass each call on.
"""

import contextlib
import ctypes
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.backends import cuda as switches
from torch.nn.attention import SDPBackend
from torch.nn.functional import linear

from exattn._explain import explain
from exattn._frameworks.pytorch.symbolic import known
from exattn._sdpa import arguments, axes, shards

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_MULTI_HEAD = torch.ops.aten._native_multi_head_attention.default
_MATH, _FLASH = SDPBackend.MATH.value, SDPBackend.FLASH_ATTENTION.value
_IS_ENABLED = {
    _MATH: switches.math_sdp_enabled,
    _FLASH: switches.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION.value: switches.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION.value: switches.cudnn_sdp_enabled,
}
_MOST_DRAWS = 2**16

_lock = threading.Lock()
_blocks = 0  # that are open
_draws: dict[int, None] = {}  # the generators' states from which exattn has lately drawn dropout, oldest first


@contextlib.contextmanager
def block() -> Iterator[None]:
    _count_block(1)
    try:
        yield
    finally:
        _count_block(-1)


def _count_block(change: int) -> None:
    global _blocks
    with _lock:
        _blocks += change
        # torch.compile's cache on disk must not confuse graphs from inside a block with those from outside.
        config = torch.compiler.config
        config.cache_key_tag = config.cache_key_tag.removesuffix("+exattn") + "+exattn" * bool(_blocks)


def _generator_state(device: torch.device) -> int:
    if device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
        return hash((device.index, generator.initial_seed(), generator.get_offset()))
    state = torch.get_rng_state()
    return hash(ctypes.string_at(state.data_ptr(), state.nbytes))


def _is_inside(query: Tensor, dropout: float) -> bool:
    """Whether a call counts as inside a block.

    One that activation checkpointing repeats must drop the same weights, even if a block has opened or closed since.
    It is known by the generator's state, which checkpointing restores.
    """
    is_open = _blocks > 0
    if not dropout or is_fake(query) or (query.is_cuda and torch.cuda.is_current_stream_capturing()):
        return is_open
    state = _generator_state(query.device)
    if torch._C._current_graph_task_id() >= 0:  # a backward pass is running
        return state in _draws
    with _lock:
        _draws.pop(state, None)
        if is_open:
            _draws[state] = None
        if len(_draws) > _MOST_DRAWS:
            del _draws[next(iter(_draws))]
    return is_open


def _needs_plain_operators(query: Tensor, dropout: float) -> bool:
    """PyTorch's MATH back end has every derivative, which is why programs choose it."""
    transforms = [level.key() for level in get_interpreter_stack() or ()]
    forward = max(transforms.count(TransformType.Jvp), forward_ad._current_level >= 0)
    order = forward + transforms.count(TransformType.Grad)
    if forward > 1 or order > 2 or (dropout and (forward or order > 1)):
        return True
    for backend in torch._C._get_sdp_priority_order():
        if backend in (_IS_ENABLED if query.is_cuda else (_MATH, _FLASH)) and _IS_ENABLED[backend]():
            return bool(backend == _MATH)
    return False


def _is_readable(x: Tensor, query: Tensor) -> bool:
    """Other subclasses may know PyTorch's operators alone."""
    is_plain = type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ or isinstance(x, FakeTensor | FunctionalTensor)
    return (is_plain or shards.is_dtensor(x)) and x.device == query.device and not x.is_neg()


@functools.cache
def _has_kernel(device: torch.device, dtype: torch.dtype, head_size: int, value_size: int) -> bool:
    """The library knows the build, the driver, the chip and its limits."""
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        try:
            q, v = (torch.empty(1, 1, 1, size, dtype=dtype, device=device) for size in (head_size, value_size))
            explain(q, q, v)
        except (TypeError, ValueError, RuntimeError):
            return False
    return True


def _shapes_agree(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    q, k, v = query.shape, key.shape, value.shape
    try:
        is_plain = axes.are_plain(q, k, v, False)
        axes.check_mask(mask, (*(q[:2] if is_plain else axes.leading_shape(q, k, v, enable_gqa)), q[-2], k[-2]))
    except ValueError:
        return False
    return not known((q[-1] != k[-1]) | (k[-2] != v[-2]))


def _serves(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    scale: float | None,
    enable_gqa: bool,
) -> bool:
    """Mistakes are left to PyTorch too, so that a program gets the errors that it expects."""
    tensors = (query, key, value) if mask is None else (query, key, value, mask)
    return (
        query.dtype == key.dtype == value.dtype
        and query.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and (mask is None or mask.dtype in (torch.bool, torch.float32, query.dtype))
        and 0 <= dropout < 1
        and (scale is None or math.fabs(scale) <= torch.finfo(torch.float32).max)
        and not _needs_plain_operators(query, dropout)
        and all(_is_readable(x, query) for x in tensors)
        and _shapes_agree(query, key, value, mask, enable_gqa)
        and not (any(map(shards.is_dtensor, tensors)) and shards.obstacle(query, key, value, mask))
        and _has_kernel(query.device, query.dtype, int(query.shape[-1]), int(value.shape[-1]))
    )


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if _is_inside(query, dropout_p) and _serves(query, key, value, attn_mask, dropout_p, scale, enable_gqa):
        return arguments.attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return _SDPA.decompose(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _multi_head_attention(keys: Any, *given: Any) -> Any:
    """The fused inference path of nn.MultiheadAttention, which would not call the function.

    PyTorch has a switch for that path, but turning it off fails a thread that is midway through nn.TransformerEncoder.
    """
    query, key, value, _, heads, in_weight, in_bias, out_weight, out_bias, *others = given
    mask, need_weights, _, mask_type = others + [None, True, True, None][len(others) :]  # the defaults are left out
    if not _blocks or need_weights or query.is_nested or not (query.is_cpu or query.is_cuda):
        return _MULTI_HEAD.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *given)
    if mask is not None:  # True hides, and a mask of type 1 is (batch, keys)
        mask = ~mask if mask.dtype == torch.bool else mask
        mask = mask[:, None, None] if mask_type == 1 and mask.ndim == 2 else mask
    projections = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    out = _SDPA(*(linear(*projection).unflatten(2, (heads, -1)).transpose(1, 2) for projection in projections), mask)
    return linear(out.transpose(1, 2).flatten(2), out_weight, out_bias), None


_library = torch.library.Library("aten", "IMPL")
for _key in ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA"):
    _library.impl(_SDPA, _attention, _key)
_library.impl(_MULTI_HEAD, _multi_head_attention, "BackendSelect", with_keyset=True)  # just above PyTorch's kernels
