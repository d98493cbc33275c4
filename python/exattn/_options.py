"""The one table of attention's options.

_problem.py reads keywords by it. It also gives the operators' schemas, the rules of vmap, the scalars that XLA gets,
and the types that `explain` gives to shapes.
"""

from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from exattn import _native


class Mapped(Enum):
    """What vmap does with a field, to make one call on a larger batch."""

    SHARED = auto()  # it has no batch axis, and is left as it is
    WHOLE = auto()  # its first axis is the batch
    BROADCAST = auto()  # likewise, but that axis may be 1 or missing
    UNCOPIED = auto()  # likewise, but it is too large to be repeated
    OBSTACLE = auto()  # it forces a call for each index


class Option(NamedTuple):
    keyword: str | None  # as in python/native/fields.c; None if users do not give it
    kind: Literal["array", "flag", "enum", "integer", "number", "dtype"]
    mapped: Mapped
    rank: int = 0  # of an array, with its batch axis
    dtype: str | None = None  # an array's usual type; "out" is the output's
    default: Any = None


SHARED, WHOLE, BROADCAST, UNCOPIED, OBSTACLE = Mapped

# Keyed by the C interface's fields. Saved programs hold this order and these defaults, so only add at the end.
OPTIONS = {
    "bias": Option("bias", "array", UNCOPIED, 4, "out"),
    "sinks": Option("sinks", "array", SHARED, dtype="float32"),
    "layout": Option("layout", "enum", SHARED, default=0),
    "causal": Option("causal", "flag", SHARED, default=False),
    "window[0]": Option("window[0]", "integer", SHARED, default=-1),
    "window[1]": Option("window[1]", "integer", SHARED, default=-1),
    "offset": Option("offset", "integer", SHARED),
    "sequence_offsets": Option("offset", "array", WHOLE, 1, "int32"),
    "q_lengths": Option("q_lengths", "array", WHOLE, 1, "int32"),
    "kv_lengths": Option("kv_lengths", "array", WHOLE, 1, "int32"),
    "cu_seqlens": Option("cu_seqlens", "array", OBSTACLE, dtype="int32"),
    "cu_seqlens_k": Option("cu_seqlens_k", "array", OBSTACLE, dtype="int32"),
    "key_start": Option("key_range[0]", "array", BROADCAST, 2, "int32"),
    "key_end": Option("key_range[1]", "array", BROADCAST, 2, "int32"),
    "mask": Option("mask", "array", UNCOPIED, 4, "bool"),
    "block_mask.tiles": Option("mask.tiles", "array", OBSTACLE),
    "block_mask.bits": Option("mask.bits", "array", OBSTACLE),
    "block_mask.queries": Option("mask.queries", "integer", SHARED),
    "block_mask.keys": Option("mask.keys", "integer", SHARED),
    "scale": Option("scale", "number", SHARED),
    "softcap": Option("softcap", "number", SHARED),
    "alibi": Option("alibi", "array", BROADCAST, 2, "float32"),
    "dropout": Option("dropout", "number", OBSTACLE),  # what it keeps follows the place in the batch
    "seed": Option("seed", "integer", SHARED),
    "device_seed": Option("seed", "array", SHARED, dtype="int64"),
    "nondeterministic": Option("deterministic", "flag", SHARED, default=False),
    "page_table": Option("page_table", "array", OBSTACLE, dtype="int32"),
    "q_scale": Option("q_scale", "array", BROADCAST, 4, "float32"),
    "k_scale": Option("k_scale", "array", BROADCAST, 4, "float32"),
    "v_scale": Option("v_scale", "array", BROADCAST, 4, "float32"),
    "batch_invariant": Option("batch_invariant", "flag", SHARED, default=False),
    # These two are no fields, but arguments of PyTorch's operators.
    "float32_results": Option(None, "flag", SHARED, default=False),  # out, or the gradients, are made in float32
    "rest_type": Option(None, "dtype", SHARED),  # see _frameworks/pytorch/rest.py
    "out_rest": Option(None, "array", WHOLE, 4),
    "spare_multiprocessors": Option(None, "integer", SHARED),  # the call's own count, in place of the process's
    "key_indices": Option("key_indices", "array", BROADCAST, 4, "int32"),
    "key_block": Option("key_block", "integer", SHARED),
    "k_tail": Option("k_tail", "array", WHOLE, 4, "out"),
    "v_tail": Option("v_tail", "array", WHOLE, 4, "out"),
    # No field either: out and lse are this problem's own, not merged ones, so its gradients can be differentiated.
    "own_results": Option(None, "flag", SHARED, default=False),
    "k_gap": Option("k_gap", "integer", SHARED),
    "v_gap": Option("v_gap", "integer", SHARED),
}
SCALES = ("q_scale", "k_scale", "v_scale")  # arrays, for which a caller may give numbers

# The rest is in no operator that release 0.1.0 had. A score function is "score.steps", and the first few of TABLES.
TABLES = tuple(f"score.tables[{n}]" for n in range(_native.MAX_SCORE_LOOKUPS))
TANGENT_OF = {name: f"tangents.{name}" for name in ("q", "k", "v", "bias")}
RESULT_TANGENTS = ("tangents.out", "tangents.lse")


def fields_of(*kinds: str) -> tuple[str, ...]:
    return tuple(name for name, option in OPTIONS.items() if option.kind in kinds)
