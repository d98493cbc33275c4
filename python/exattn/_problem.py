"""The one place where Python's keywords become the C interface's fields. The C library checks their values."""

from numbers import Real
from typing import Any, Never

from exattn import _native
from exattn._block_mask import BlockMask, block_mask_fields
from exattn._frameworks.base import Array, Arrays, Framework, Problem, plain_number


def layout_number(layout: str) -> int:
    if layout not in ("bshd", "bhsd"):
        raise ValueError(f"layout is {layout!r}; it must be 'bshd' or 'bhsd'")
    return _native.BSHD if layout == "bshd" else _native.BHSD


def _pair(value: object, name: str, meaning: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair, {meaning}, not {type(value).__name__} {value!r:.40}")
    return value[0], value[1]


def _put_given(problem: Problem, **fields: object) -> None:
    for name, value in fields.items():
        if value is not None:
            problem[name] = value


def scale_fields(framework: Arrays, like: Array, **scales: float | Array | None) -> Problem:
    """Equal numbers share an array, so that values which are cut from the keys are still seen to be."""
    fields: Problem = {}
    arrays: dict[float, Array] = {}
    for name, given in scales.items():
        scale = given if isinstance(given, framework.array_type) else plain_number(given)
        if isinstance(scale, Real):
            number = float(scale)
            if number not in arrays:
                arrays[number] = framework.empty(like, (1,), framework.float32)
                arrays[number][...] = number  # a fill on the device, which neither copies nor waits
            fields[name] = arrays[number]
        elif scale is not None:
            fields[name] = scale
    return fields


def common_fields(
    framework: Arrays,
    q: Array,
    k: Array,
    v: Array,
    causal: bool,
    offset: int | Array | None,
    scale: float | None,
    kv_lengths: Array | None,
    layout: str,
    deterministic: bool,
) -> Problem:
    """The share of `normalise` that most calls need."""
    problem: Problem = {"q": q, "k": k, "v": v}
    if causal:
        problem["causal"] = 1
    if layout != "bshd":
        problem["layout"] = layout_number(layout)
    if not deterministic:
        problem["nondeterministic"] = 1
    if offset is not None:
        problem["sequence_offsets" if isinstance(offset, framework.array_type) else "offset"] = offset
    if scale is not None:
        problem["scale"] = scale
    if kv_lengths is not None:
        problem["kv_lengths"] = kv_lengths
    return problem


def normalise(
    framework: Arrays,
    q: Array,
    k: Array,
    v: Array,
    /,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    offset: int | Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
    bias: Array | None = None,
    mask: Array | BlockMask | None = None,
    key_range: tuple[Array | None, Array | None] | None = None,
    q_lengths: Array | None = None,
    kv_lengths: Array | None = None,
    cu_seqlens: Array | None = None,
    cu_seqlens_k: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    layout: str = "bshd",
    deterministic: bool = True,
    page_table: Array | None = None,
    q_scale: float | Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    batch_invariant: bool = False,
    **unknown: Never,
) -> Problem:
    if unknown:
        raise TypeError(f"{next(iter(unknown))} is not among the options, which are the keywords of exattn.attention")
    problem = common_fields(framework, q, k, v, causal, offset, scale, kv_lengths, layout, deterministic)
    if window is not None:
        left, right = _pair(window, "window", "(left, right)")
        problem["window[0]"], problem["window[1]"] = -1 if left is None else left, -1 if right is None else right
    if key_range is not None:
        start, end = _pair(key_range, "key_range", "(start, end)")
        _put_given(problem, key_start=start, key_end=end)
    if isinstance(mask, BlockMask) and isinstance(framework, Framework):
        problem |= block_mask_fields(mask, framework, q, layout)
    elif mask is not None:
        problem["mask"] = mask
    if dropout:
        problem["dropout"] = dropout
    if seed is not None:
        problem["device_seed" if isinstance(seed, framework.array_type) else "seed"] = seed
    if not (softcap is alibi is sinks is bias is None):
        _put_given(problem, softcap=softcap, alibi=alibi, sinks=sinks, bias=bias)
    if not (q_lengths is cu_seqlens is cu_seqlens_k is None):
        _put_given(problem, q_lengths=q_lengths, cu_seqlens=cu_seqlens, cu_seqlens_k=cu_seqlens_k)
    if page_table is not None:
        problem["page_table"] = page_table
    if not (q_scale is k_scale is v_scale is None):
        problem |= scale_fields(framework, q, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
    if batch_invariant:
        problem["batch_invariant"] = 1
    return problem
