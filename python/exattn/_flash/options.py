"""FlashAttention's arguments as exattn's keywords."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from exattn._flash.checks import number

Options = dict[str, Any]


def _margin(sm_margin: int) -> Options:
    """It travels with the call, and so reaches its backward pass and no other thread's call."""
    count = number("sm_margin", sm_margin, int)
    if count < 0:
        raise ValueError(f"sm_margin is {count}; it must be at least 0")
    return {"_spare": count}


def score_options(
    scale: float | None, causal: bool, window_size: Sequence[int], softcap: float, sm_margin: int = 0
) -> Options:
    if not hasattr(window_size, "__len__") or getattr(window_size, "ndim", 1) != 1 or len(window_size) != 2:
        raise ValueError(f"window_size is {window_size}; it must be a pair, (left, right)")
    left, right = (max(number("a side of window_size", side, int), -1) for side in window_size)
    window, softcap = None if left == right == -1 else (left, right), number("softcap", softcap)
    scale = None if scale is None else number("softmax_scale", scale)
    # NaN goes on to C, which refuses it.
    options = {"scale": scale, "causal": causal, "window": window, "softcap": None if softcap <= 0 else softcap}
    return options | _margin(sm_margin) if sm_margin else options


def alignment(q: Tensor, k: Tensor, options: Options, longest: object) -> Options:
    """In the originals, the last query always stands at the last key in use.

    exattn does not assume that of a sequence with as many queries as room for keys, unless it has `q_lengths`. Making
    them takes a launch, so this does it only where shapes, and the `longest` run of queries, allow such a sequence.
    """
    lengths, offsets, table = options.get("kv_lengths"), options.get("cu_seqlens"), options.get("page_table")
    has_positions = options["causal"] or options["window"] is not None or options.get("alibi") is not None
    if lengths is None or options.get("q_lengths") is not None or not has_positions:
        return {}
    capacity = k.shape[1] * (1 if table is None else table.shape[1])
    if offsets is None:
        return {"q_lengths": torch.full_like(lengths, capacity)} if q.shape[1] == capacity else {}
    if table is not None and (q.shape[0] < capacity or (isinstance(longest, int) and 0 < longest < capacity)):
        return {}
    return {"q_lengths": offsets.diff()}


def places(x: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """For each token of x, its sequence and its index in it. They broadcast to (batch, tokens) or (tokens)."""
    if cu_seqlens is None:
        return torch.arange(x.shape[0], device=x.device)[:, None], torch.arange(x.shape[1], device=x.device)
    tokens = torch.arange(x.shape[0], device=x.device)
    sequence = torch.searchsorted(cu_seqlens[1:-1].contiguous(), tokens, right=True)
    return sequence, tokens - cu_seqlens[sequence]


def key_range(q: Tensor, k: Tensor, options: Options, leftpad: Tensor | None, chunk: int) -> Options:
    """For padding on the left of the keys, and for chunks, which count from the first real key."""
    chunk = number("attention_chunk", chunk, int)
    if leftpad is None and chunk <= 0:
        return {}
    sequence, index = places(q, options.get("cu_seqlens"))
    first = 0 if leftpad is None else leftpad[sequence]
    if chunk <= 0:
        return {"key_range": (first, None)}

    def used(lengths: str, offsets: str, x: Tensor) -> Tensor | int:
        if options.get(lengths) is not None:
            counts: Tensor = options[lengths]
        elif options.get(offsets) is not None:
            counts = options[offsets].diff()
        else:
            return x.shape[1]
        return counts[sequence]

    position = index + used("kv_lengths", "cu_seqlens_k", k) - used("q_lengths", "cu_seqlens", q)
    start = position - (position - first) % chunk
    return {"key_range": (start.clamp(min=first), start + chunk)}
