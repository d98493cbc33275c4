"""Transformers' masks as a range of keys for each query, in memory that is linear in the length.

Transformers hands on only tensors with four axes, so the ranges travel as int32 (batch, 1, queries, 2), from which a
model may cut rows. If the padding may have holes, they are (batch, 1, 1, n): the starts, then the ends, then a flag for
each key. Any other pattern is built as Transformers builds it.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils

MaskFunction = Callable[..., Any]  # of (batch, head, query, key)

_CAUSAL = "causal_mask_function"
_WINDOW = "sliding_window_overlay"
# Each of these, and so their conjunction, keeps a run of keys around the query's own.
_RUNS = {
    "and_masks",
    _CAUSAL,
    _WINDOW,
    "bidirectional_mask_function",
    "sliding_window_bidirectional_overlay",
    "chunked_overlay",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
}

# What a model's code does with its masks.
_OWN_ATTENTION = "own attention"  # it would add the ranges to its scores, or take None to mean no causal mask
_KNOWS_IF_CAUSAL = "knows if causal"  # sdpa relies on a layer's is_causal, which elsewhere may be missing or wrong
_EAGER_ONLY = "eager only"  # it counts on a floating mask, and may compute with it
_FORBIDS_SKIP = "forbids skip"  # it asks for a whole mask, to work on


def _parts(function: Any) -> Iterator[str]:
    """The names of the functions that a mask function was made from. torch.compile shows only the outermost."""
    if not isinstance(function, FunctionType):
        yield type(function).__name__
        return
    yield function.__code__.co_qualname.partition(".")[0]
    for cell in () if torch.compiler.is_dynamo_compiling() else function.__closure__ or ():
        held = cell.cell_contents
        for part in held if isinstance(held, tuple) else (held,):
            if callable(part):
                yield from _parts(part)


def _runs(keeps: MaskFunction, batch: int, positions: Tensor, rows: Tensor, reach: int | None) -> tuple[Tensor, Tensor]:
    """A run ends where a key does not see its neighbour, or about `reach` keys away. `rows` index `positions`."""
    count = positions.shape[0]
    index, sequences = torch.arange(count, device=rows.device), torch.arange(batch, device=rows.device)[:, None]

    def sees(query: Tensor, key: Tensor) -> Tensor:
        inside = key.clamp(0, count - 1)
        seen: Tensor = keeps(sequences, 0, positions[query], positions[inside])
        return (seen & (key == inside)).expand(batch, -1)

    start = index.masked_fill(sees(index[None], index[None] - 1), 0).cummax(1).values[:, rows]
    last = index.masked_fill(sees(index[None], index[None] + 1), count).flip(1).cummin(1).values.flip(1)[:, rows]
    rows = rows[None]
    if reach is not None:
        start = start.maximum(rows - reach + (~sees(rows, rows - reach)).long())
        last = last.minimum(rows + reach - (~sees(rows, rows + reach)).long())
    if torch.compiler.is_dynamo_compiling():  # where the parts are hidden
        beyond = sees(rows, start - 1) | sees(rows, last + 1)
        torch._assert_async(~beyond.any(), "exattn cannot read this mask inside torch.compile; build it outside")
    return start, last + 1


def _models_beside(config_type: type) -> list[type[PreTrainedModel]]:
    name = config_type.__module__.replace(".configuration_", ".modeling_")
    classes = (x for x in getattr(sys.modules.get(name), "__dict__", {}).values() if isinstance(x, type))
    return [x for x in classes if issubclass(x, PreTrainedModel) and x.__module__ == name]


def _forbids_skip(model: type) -> bool:
    """Only its source tells: for a packed batch or a static cache, Transformers overrides what the model passes."""
    try:
        source = inspect.getsource(sys.modules[model.__module__])
    except (OSError, TypeError):
        return False
    return re.search(r"""allow_is_causal_skip["']?\s*[=:]\s*False""", source) is not None


@functools.cache
def _survey(config_type: type) -> frozenset[str]:
    models, habits = _models_beside(config_type), set()
    module = sys.modules[models[0].__module__] if models else None
    if module and module.__name__.startswith("transformers.") and not hasattr(module, "ALL_ATTENTION_FUNCTIONS"):
        habits.add(_OWN_ATTENTION)
    if {x._supports_sdpa for x in models} == {True}:
        habits.add(_KNOWS_IF_CAUSAL)
    # A caller's own configuration may extend a model's.
    for kind in (x for x in config_type.__mro__ if x not in PreTrainedConfig.__mro__):
        models = _models_beside(kind)
        takers = [x for x in models if x.config_class is kind] or models  # a file may hold several towers
        if not all(x._supports_sdpa or x._supports_flash_attn for x in takers):
            habits.add(_EAGER_ONLY)
        if models and _forbids_skip(models[0]):
            habits.add(_FORBIDS_SKIP)
    return frozenset(habits)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _habits(config_type: type) -> frozenset[str]:
    """torch.compile would trace through the cache."""
    return _survey(config_type)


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
    device: torch.device | str = "cpu",
    config: object = None,
    **kwargs: Any,
) -> Tensor | None:
    """For AttentionMaskInterface. None leaves it to the attention layer, if that knows whether it is causal."""
    compiling, habits = torch.compiler.is_dynamo_compiling(), _habits(type(config))
    if _OWN_ATTENTION in habits:
        raise NotImplementedError(
            f"attn_implementation is 'exattn', but the model of {type(config).__name__} has attention code of its own"
        )
    parts, offset = set(_parts(mask_function)), q_offset - kv_offset
    causal, full = parts == {_CAUSAL}, parts == {"bidirectional_mask_function"}
    # A model that forbids a skip means to work on the mask. Packing and static caches forbid it too.
    packed = "packed_sequence_mask_function" in parts or (compiling and "and_masks" in parts and attention_mask is None)
    static = isinstance(offset, Tensor)
    is_overridden = (packed or (static and q_length == 1)) and _FORBIDS_SKIP not in habits
    is_opaque = allow_is_causal_skip or allow_is_bidirectional_skip or is_overridden
    is_among_keys = full or causal or static or 0 <= offset <= kv_length - q_length
    is_eager = _EAGER_ONLY in habits
    if is_eager or use_vmap or not (parts <= _RUNS and is_opaque and is_among_keys and q_length and kv_length):
        sizes = {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
        kwargs |= sizes | {"q_offset": q_offset, "kv_offset": kv_offset, "attention_mask": attention_mask}
        build = masking_utils.eager_mask if is_eager else masking_utils.sdpa_mask
        return build(
            mask_function=mask_function, allow_is_causal_skip=False, use_vmap=use_vmap, device=device, **kwargs
        )

    real, has_holes = _real_keys(attention_mask, kv_offset, kv_length)
    is_aligned = not static and offset == kv_length - q_length
    is_plain = real is None and (full or (causal and is_aligned))
    if is_plain and (q_length == 1 or _KNOWS_IF_CAUSAL in habits):
        return None

    rows = torch.arange(q_length, device=device) + offset
    if causal or full:
        start, end = torch.zeros_like(rows), rows + 1 if causal else torch.full_like(rows, kv_length)
    else:
        positions = torch.arange(kv_length, device=device) + kv_offset
        start, end = _runs(mask_function, batch_size, positions, rows, local_size)
    if real is not None:
        start = start.maximum(real.argmax(1, keepdim=True))
        end = end.minimum(kv_length - real.flip(1).argmax(1, keepdim=True))
    columns = [start, end.clamp(max=kv_length), *([real] if real is not None and has_holes else [])]
    ranges = torch.cat([column.int().expand(batch_size, -1) for column in columns], 1)
    ranges = ranges.view(batch_size, 1, 2, q_length).mT if len(columns) == 2 else ranges[:, None, None]
    if not torch.compiler.is_compiling():
        # The ranges say it all, but a plain causal mask or window is faster. A copy loses only this note.
        options: dict[str, Any] = {}
        if _CAUSAL in parts and not static and q_length > 1:
            options = {"causal": True, "offset": offset}
            options["window"] = (local_size - 1, 0) if _WINDOW in parts and local_size else None
        if not (is_plain or (options and real is None and parts <= {"and_masks", _CAUSAL, _WINDOW} and local_size)):
            options |= _unpack(ranges, q_length, kv_length)
        ranges.__dict__["_exattn_options"] = (q_length, kv_length, options)
    return ranges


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
    runs = real[:, 0] + (real[:, 1:] > real[:, :-1]).sum(1)
    is_whole, is_one_run = torch.stack([real.all(), (runs == 1).all()]).tolist()
    return None if is_whole else real, not is_one_run


def _unpack(ranges: Tensor, queries: int, keys: int) -> dict[str, Any]:
    if ranges.shape[1:] == (1, queries, 2):
        start, end, holes = ranges[:, 0, :, 0], ranges[:, 0, :, 1], {}
    elif ranges.shape[1:] == (1, 1, 2 * queries + keys):
        start, end = ranges[:, 0, 0, :queries], ranges[:, 0, 0, queries : 2 * queries]
        holes = {"mask": ranges[..., 2 * queries :] != 0}
    else:
        raise ValueError(f"attention_mask is int32 {tuple(ranges.shape)}; one with four axes must be bool or floating")
    # Decoding divides its work by the lengths.
    options = {"key_range": (start, None), "kv_lengths": end[:, 0]} if queries == 1 else {"key_range": (start, end)}
    return options | holes


def mask_options(mask: Tensor, queries: int, keys: int) -> dict[str, Any]:
    """The keywords of exattn.attention for what make_mask gave, or for a caller's own mask."""
    if not torch.compiler.is_compiling():
        note = mask.__dict__.get("_exattn_options")
        if note is not None and note[:2] == (queries, keys):
            return dict(note[2])
    if mask.ndim != 4:
        raise ValueError(f"attention_mask reaches attention with rank {mask.ndim}; it must have rank 4 there")
    if mask.dtype == torch.int32:
        return _unpack(mask, queries, keys)
    return {"bias" if mask.is_floating_point() else "mask": mask}
