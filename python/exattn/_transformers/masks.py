"""Makes the mask that a model would get for its default attention, but lazily."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_jit_tracing

from exattn._transformers.conventions import note_skip, takes_sdpa_masks
from exattn._transformers.lazy_mask import lazy_mask
from exattn._transformers.pattern import Pattern
from exattn._transformers.runs import CAUSAL, CAUSAL_WINDOW, FULL, MaskFunction, keeps_runs, runs, terms_of


def _real_keys(attention_mask: Tensor | None, offset: int | Tensor, length: int) -> tuple[Tensor | None, bool]:
    """1 for each key that is no padding, or None if that is all; and whether these may be anything but one run."""
    if attention_mask is None:
        return None, False
    known = attention_mask.shape[1]
    is_captured = torch.compiler.is_compiling() or (attention_mask.is_cuda and torch.cuda.is_current_stream_capturing())
    if isinstance(offset, Tensor):
        index = torch.arange(length, device=attention_mask.device) + offset
        real = (attention_mask[:, index.clamp(max=known - 1)] & (index < known)).int()
    elif not is_captured and offset + length <= known and attention_mask.all():
        return None, False  # the host bounds a generation, and the launches below would cost it 2%
    else:
        real = torch.nn.functional.pad(attention_mask.int(), (-offset, offset + length - known))
    if is_captured:
        return real, True
    count = real[:, 0] + (real[:, 1:] > real[:, :-1]).sum(1)
    is_whole, is_one_run = torch.stack([real.all(), (count == 1).all()]).tolist()
    return None if is_whole else real, not is_one_run


def _range_options(start: Tensor, end: Tensor, batch: int, queries: int) -> dict[str, Any]:
    start, end = start.int(), end.int()
    if queries == 1:  # decoding divides its work by the lengths
        return {"key_range": (start.expand(batch, 1), None), "kv_lengths": end[:, 0].expand(batch)}
    return {"key_range": (start, end)}


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: object = None,
    **_: Any,
) -> Tensor | None:
    """For AttentionMaskInterface."""
    is_boolean, offset = takes_sdpa_masks(type(config)), q_offset - kv_offset
    device = torch.device(device) if isinstance(device, str) else device
    terms = {CAUSAL} if mask_function is masking_utils.causal_mask_function else set(terms_of(mask_function))
    causal, full, static = terms == {CAUSAL}, terms == {FULL}, isinstance(offset, Tensor)
    is_among_keys = static or 0 <= offset <= kv_length - q_length
    is_pattern = (
        causal or full or (is_among_keys and not use_vmap and keeps_runs(mask_function, terms, local_size, device))
    )
    if not (is_pattern and q_length and kv_length) or is_jit_tracing():
        build: Callable[..., Tensor | None] = masking_utils.sdpa_mask if is_boolean else masking_utils.eager_mask
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        rest = {"allow_is_causal_skip": False, "use_vmap": use_vmap, "dtype": dtype, "device": device}
        return build(*sizes, mask_function, attention_mask, **rest)

    real, has_holes = _real_keys(attention_mask, kv_offset, kv_length)
    if full and real is None and allow_is_bidirectional_skip:
        note_skip(type(config))
        return None  # as for eager attention

    # A step with a static cache forbids the skip. It is compiled, so all that changes must lie in tensors.
    has_diagonal = CAUSAL in terms and not static and (q_length > 1 or allow_is_causal_skip)
    options: dict[str, Any] = {}
    if has_diagonal and offset < kv_length - 1:
        options = {"causal": True, "offset": offset}
    if has_diagonal and local_size and terms >= CAUSAL_WINDOW and offset + q_length > local_size:
        options = {"causal": True, "offset": offset, "window": (local_size - 1, 0)}

    start = end = None
    if not (full or (has_diagonal and (causal or terms == CAUSAL_WINDOW))):
        rows = torch.arange(q_length, device=device) + offset
        if causal:
            start, end = torch.zeros_like(rows)[None], rows[None] + 1
        else:
            positions = torch.arange(kv_length, device=device) + kv_offset
            start, end = runs(mask_function, batch_size, positions, rows, local_size)
        end = end.clamp(0, kv_length)
    if real is not None:
        first, last = real.argmax(1, keepdim=True), kv_length - real.flip(1).argmax(1, keepdim=True)
        start, end = (first, last) if start is None or end is None else (start.maximum(first), end.minimum(last))
        if has_holes:
            options["mask"] = real[:, None, None].bool()
    if start is not None and end is not None:
        options |= _range_options(start, end, batch_size, q_length)
    return lazy_mask(Pattern(batch_size, q_length, kv_length, options), torch.bool if is_boolean else dtype, device)
