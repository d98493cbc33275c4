"""The one place where Python's keywords become the C interface's fields. The C library checks their values."""

import math
from numbers import Integral, Real
from typing import Any, TypeAlias

from exattn import _native
from exattn._block_mask import BlockMask, block_mask_fields
from exattn._frameworks.base import Array, Arrays, Framework, Problem, plain_number
from exattn._options import OPTIONS, SCALES, TABLES, fields_of

Keywords: TypeAlias = dict[str, Any]
_LARGEST_FLOAT32 = 2.0**128 - 2.0**104


def layout_number(layout: str) -> int:
    if layout not in ("bshd", "bhsd"):
        raise ValueError(f"layout is {layout!r}; it must be 'bshd' or 'bhsd'")
    return _native.BSHD if layout == "bshd" else _native.BHSD


def _pair(value: object, name: str, meaning: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair, {meaning}, not {type(value).__name__} {value!r:.40}")
    return value[0], value[1]


def scale_fields(framework: Arrays, like: Array, **scales: float | Array | None) -> Problem:
    """Equal numbers share an array, so that values which are cut from the keys are still seen to be."""
    fields: Problem = {}
    arrays: dict[float, Array] = {}
    for name, given in scales.items():
        scale = given if isinstance(given, framework.array_type) else plain_number(given)
        if isinstance(scale, Real):
            size: Any = abs(scale)  # float() would overflow
            if _LARGEST_FLOAT32 < size < math.inf:
                raise ValueError(f"{name} is too large for float32")
            number = float(scale)
            if number not in arrays:
                arrays[number] = framework.empty(like, (1,), framework.float32)
                arrays[number][...] = number  # a fill on the device, which neither copies nor waits
            fields[name] = arrays[number]
        elif scale is not None:
            fields[name] = scale
    return fields


def _read_window(framework: Arrays, problem: Problem, options: Keywords) -> None:
    left, right = _pair(options["window"], "window", "(left, right)")
    problem["window[0]"], problem["window[1]"] = -1 if left is None else left, -1 if right is None else right


def _read_key_range(framework: Arrays, problem: Problem, options: Keywords) -> None:
    ends = zip(("key_start", "key_end"), _pair(options["key_range"], "key_range", "(start, end)"), strict=True)
    problem |= {name: end for name, end in ends if end is not None}


def _read_offset(framework: Arrays, problem: Problem, options: Keywords) -> None:
    offset = options["offset"]
    problem["sequence_offsets" if isinstance(offset, framework.array_type) else "offset"] = offset


def _read_seed(framework: Arrays, problem: Problem, options: Keywords) -> None:
    seed = options["seed"]
    problem["device_seed" if isinstance(seed, framework.array_type) else "seed"] = seed


def _read_mask(framework: Arrays, problem: Problem, options: Keywords) -> None:
    mask = options["mask"]
    if isinstance(mask, BlockMask) and isinstance(framework, Framework):
        problem |= block_mask_fields(mask, framework, problem["q"], options.get("layout", "bshd"))
    else:
        problem["mask"] = mask


def _read_scales(framework: Arrays, problem: Problem, options: Keywords) -> None:
    """The first that is met reads them all."""
    scales = {name: options.get(name) for name in SCALES if name not in problem}
    problem |= scale_fields(framework, problem["q"], **scales)


def _read_key_block(framework: Arrays, problem: Problem, options: Keywords) -> None:
    block = options["key_block"]
    if isinstance(block, Integral) and block == 0:  # which C would take for the default
        raise ValueError("key_block is 0, but must be at least 1")
    if not isinstance(block, int) or block != 1:
        problem["key_block"] = block


def _score_sizes(framework: Arrays, problem: Problem, options: Keywords) -> Keywords:
    """A score function is lowered before C checks the call, so what gives these is checked here."""
    starts, key_starts, table = options.get("cu_seqlens"), options.get("cu_seqlens_k"), options.get("page_table")
    rank = 4 if starts is None else 3
    given = (("q", problem["q"], rank), ("k", problem["k"], rank if table is None else 4), ("page_table", table, 2))
    for name, array, wanted in (*given, ("cu_seqlens", starts, 1), ("cu_seqlens_k", key_starts, 1)):
        if array is None and name != "k":
            continue
        if not isinstance(array, framework.array_type):
            raise TypeError(f"{name} must be an array like q, not {type(array).__name__}")
        if len(array.shape) != wanted:  # type: ignore[attr-defined]
            raise ValueError(f"{name} has shape {tuple(array.shape)}, but must have {wanted} axes")  # type: ignore[attr-defined]
    rows, heads = (-2, -3) if options.get("layout") == "bhsd" else (-3, -2)
    q, k = problem["q"].shape, problem["k"].shape
    return {
        "batch": q[0] if starts is None else starts.shape[0] - 1,
        "heads": q[heads],
        "queries": q[rows],
        "keys": k[rows] if table is None else k[rows] * table.shape[1],
        "cu_seqlens": starts,
        "cu_seqlens_k": None if table is not None else starts if key_starts is None else key_starts,
    }


def _read_score(framework: Arrays, problem: Problem, options: Keywords) -> None:
    function = options["score"]
    if not callable(function):
        raise TypeError(f"score must be a function of (score, batch, head, query, key), not {type(function).__name__}")
    steps, tables = framework.lower_score(function, problem["q"], **_score_sizes(framework, problem, options))
    if len(tables) > len(TABLES):
        raise NotImplementedError(f"score has {len(tables)} tables, but may have at most {len(TABLES)}")
    problem["score.steps"] = steps
    problem |= {TABLES[n]: table for n, table in enumerate(tables)}


def _read_spare(framework: Arrays, problem: Problem, options: Keywords) -> None:
    problem["spare_multiprocessors"] = options["_spare"]


# Keywords with a form of their own. The table says how to read the others, and most calls give only those.
_READERS = {
    "window": _read_window,
    "key_range": _read_key_range,
    "offset": _read_offset,
    "seed": _read_seed,
    "mask": _read_mask,
    "key_block": _read_key_block,
    "score": _read_score,
    "_spare": _read_spare,  # private to the stand-ins
} | dict.fromkeys(SCALES, _read_scales)
_AS_GIVEN = {name for name, option in OPTIONS.items() if option.keyword == name and name.isidentifier()}
_AS_GIVEN -= {*_READERS, "layout"}
_FLAGS = _AS_GIVEN.intersection(fields_of("flag"))
_UNLESS_FALSE = _FLAGS | {"dropout"}
_UNLESS_NONE = _AS_GIVEN - _UNLESS_FALSE


def normalise(framework: Arrays, q: Array, k: Array, v: Array, options: Keywords, draws_seed: bool = False) -> Problem:
    """Looks only at the keywords that are given, so a call pays for no other, and none can be passed over."""
    problem: Problem = {"q": q, "k": k, "v": v}
    for keyword, value in options.items():
        if keyword in _UNLESS_NONE:
            if value is not None:
                problem[keyword] = value
        elif keyword in _UNLESS_FALSE:
            if value:
                problem[keyword] = 1 if keyword in _FLAGS else value
        elif keyword == "layout":
            if value != "bshd":
                problem["layout"] = layout_number(value)
        elif keyword == "deterministic":
            if not value:
                problem["nondeterministic"] = 1
        elif keyword not in _READERS:
            raise TypeError(f"{keyword} is not among the options, which are the keywords of exattn.attention")
        elif value is not None:
            _READERS[keyword](framework, problem, options)
    if "dropout" in problem and draws_seed and options.get("seed") is None and isinstance(framework, Framework):
        problem["device_seed"] = framework.draw_seed(q)
    return problem
