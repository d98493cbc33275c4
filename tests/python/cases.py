"""A case is a row of a table: shapes and options in a few words, from which the same tensors are made anywhere."""

import dataclasses
import functools
import itertools
from dataclasses import dataclass

import torch

import checking

ARRANGEMENTS = ("dense", "heads_first", "slice", "odd", "every_other", "rows_innermost")


@dataclass(frozen=True)
class Case:
    queries: int = 150
    keys: int | None = None  # default: as many as queries
    size: int = 64
    value_size: int | None = None
    batch: int = 2
    heads: int = 2
    kv_heads: int | None = None
    layout: str = "bshd"
    strides: str = "dense"  # one of ARRANGEMENTS, for every tensor of the call
    buffers: str | None = None  # results go to the caller's tensors, which are of the "same" type or "float32"
    spread: float = 1.0  # of the scores

    causal: bool = False
    window: tuple | None = None
    offset: int | tuple | None = None
    key_range: str | None = None  # "random", "chunks", "prefix" or "padding"
    q_lengths: tuple | None = None
    kv_lengths: tuple | None = None
    packed: tuple | None = None  # the rows set aside for each sequence; replaces batch, queries and keys
    packed_keys: tuple | None = None
    spare: int = 0  # packed rows before the first sequence and after the last
    int64: bool = False
    mask: str | None = None  # its axes, from "bhqk", with 1 where it broadcasts
    tiled: bool = False
    indices: int | None = None  # in each row's list
    key_block: int = 1
    index_axes: str = "bh"  # the batch and the key heads, with 1 where the lists broadcast
    pattern: str = "random"  # see _key_indices

    scale: float | None = None
    softcap: float | None = None
    alibi: str | None = None  # "h" or "bh"
    sinks: bool = False
    bias: str | None = None  # its axes
    holes: bool = False  # parts of the bias are -inf
    narrow: bool = False  # slopes, sinks and bias have q's type, not float32
    dropout: float = 0.0
    d_lse: bool = False
    deterministic: bool = True

    only_on: str | None = None  # a case too large for the CPU's reference, or one that the GPU refuses

    def runs_on(self, device):
        return self.only_on in (None, device)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def __str__(self):
        fields = [f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default and f.name != "only_on"]
        values = {f.name: getattr(self, f.name) for f in fields}
        text = ",".join(name if value is True else f"{name}={value!s:.60}" for name, value in values.items())
        return text.replace(" ", "") or "default"


def arranged(tensor, arrangement):
    """The same values in other memory. Gaps hold NaN."""
    if arrangement == "dense" or tensor.ndim == 0:
        return tensor
    if arrangement in ("heads_first", "rows_innermost"):
        axes = (max(-3, -tensor.ndim), max(-2, -tensor.ndim) if arrangement == "heads_first" else -1)
        return tensor.transpose(*axes).contiguous().transpose(*axes)
    *outer, columns = tensor.shape
    start, step, gap = {"slice": (8, 1, 24), "odd": (1, 1, 3), "every_other": (0, 2, columns)}[arrangement]
    filling = torch.nan if tensor.is_floating_point() else 1
    larger = tensor.new_full([*(n + 1 for n in outer), columns + gap], filling)
    view = larger[(*(slice(n) for n in outer), slice(start, start + step * columns, step))]
    return view.copy_(tensor)


def _patchy(shape):
    """Booleans with patches that are all false, all true and mixed, larger than a tile and not aligned to one."""
    *outer, rows, columns = (1,) * max(2 - len(shape), 0) + tuple(shape)
    shares = torch.tensor([0.0, 1.0, 0.7])[torch.randint(3, (*outer, rows // 200 + 1, columns // 200 + 1))]
    shares[..., 0, 0] = 0.7
    shares = shares[..., torch.arange(rows) // 200, :][..., torch.arange(columns) // 200]
    return (torch.rand(shares.shape) < shares).view(shape)


def _key_range(kind, rows, keys):
    """`rows` is (batch, queries), or (tokens) if packed."""
    position = torch.arange(rows[-1])
    if kind == "random":  # some are reversed, and some run past either end
        start = torch.randint(-5, keys + 1, rows)
        return start, start + torch.randint(-5, keys + 9, rows)
    if kind == "chunks":
        start = position // 100 * 100 % max(keys, 1)
        return start, start + 100
    if kind == "prefix":
        return None, (position + 1).clamp(min=keys // 3)
    return torch.randint(keys * 3 // 4 + 1, (*rows[:-1], 1)), None


def _key_indices(case, no_query, keys):
    """Rows that are not in use hold indices that would be refused."""
    rows = no_query.shape if case.packed or case.index_axes[0] == "b" else (1, case.queries)
    shape = (*rows, (case.kv_heads or case.heads) if case.index_axes[1] == "h" else 1, case.indices)
    blocks, column = -(-keys // case.key_block), torch.arange(case.indices)
    indices = torch.randint(blocks, shape)
    if case.pattern == "random":  # with repeats, holes, and some rows that name nothing
        indices = indices.where(torch.rand(shape) > 0.1, -1)
        indices.flatten(0, -2)[5::7] = -1
    elif case.pattern == "top":  # as a model chooses: all different, and filled up with -1
        indices = torch.rand(*shape[:-1], max(blocks, case.indices)).argsort()[..., : case.indices]
        indices = indices.where(indices < blocks, -1).sort(descending=True).values
    elif case.pattern == "late":  # whole tiles are empty before the first key
        indices = indices.where(column >= case.indices - 3, -1)
    else:  # "crowded": all rows name the same few, again and again
        indices = indices % 3 * (blocks - 1) // 2
    unused = no_query if rows == no_query.shape else no_query.all(0, keepdim=True)
    return indices.where(~unused[..., None, None], torch.where(column % 2 == 0, -9, 2**31 - 1))


def _bounds(lengths, spare):
    return list(itertools.accumulate(lengths, initial=spare))


def _unused_rows(case, rows, allotted, lengths):
    """Boolean, and shaped like q or k without their last two axes."""
    if allotted is None:
        return torch.arange(rows) >= torch.tensor(lengths or [rows] * case.batch).view(case.batch, 1)
    unused = torch.ones(sum(allotted) + 2 * case.spare, dtype=torch.bool)
    for start, length in zip(_bounds(allotted, case.spare), lengths or allotted, strict=False):
        unused[start : start + length] = False
    return unused


def _options(case, rows, keys, dtype):
    sequences = case.batch if case.packed is None else len(case.packed)
    sizes = {"b": sequences, "h": case.heads, "q": rows[-1], "k": keys, "1": 1}
    number = dtype if case.narrow else torch.float32
    options = {name: getattr(case, name) for name in ("causal", "window", "offset", "scale", "softcap")}
    lists = {"q_lengths": case.q_lengths, "kv_lengths": case.kv_lengths}
    queries, room = (case.packed, case.packed_keys or case.packed) if case.packed else (rows[-1:] * sequences, [keys])
    if case.kv_lengths and not case.q_lengths and set(queries) & set(room):  # key lengths alone could be refused
        lists["q_lengths"] = queries
    if isinstance(case.offset, tuple):
        lists["offset"] = case.offset
    for name, allotted in (("cu_seqlens", case.packed), ("cu_seqlens_k", case.packed_keys)):
        lists[name] = None if allotted is None else _bounds(allotted, case.spare)
    options |= {name: torch.tensor(values, dtype=torch.int64) for name, values in lists.items() if values is not None}
    if case.key_range:
        options["key_range"] = _key_range(case.key_range, rows, keys)
    if case.mask:
        options["mask"] = _patchy([sizes[axis] for axis in case.mask])
    if case.alibi:
        options["alibi"] = (2 ** (-1 - 7 * torch.rand([sizes[axis] for axis in case.alibi]))).to(number)
    if case.sinks:
        options["sinks"] = (2 + 2 * torch.randn(case.heads)).to(number)
    if case.bias:
        bias = torch.randn([sizes[axis] for axis in case.bias]).to(number)
        options["bias"] = bias.where(_patchy(bias.shape), -torch.inf) if case.holes else bias
    if case.dropout:
        options |= {"dropout": case.dropout, "seed": 2**63 + 12345}
    return {name: value for name, value in options.items() if value is not None}


def build(case, dtype, device):
    """Rows past a length, or outside every packed sequence, hold NaN."""
    torch.manual_seed(1)
    keys = case.queries if case.keys is None else case.keys
    allotted_keys = case.packed if case.packed_keys is None else case.packed_keys
    no_query = _unused_rows(case, case.queries, case.packed, case.q_lengths)
    no_key = _unused_rows(case, keys, allotted_keys, case.kv_lengths)
    kv_heads, value_size = case.kv_heads or case.heads, case.value_size or case.size
    result_type = torch.float32 if case.buffers == "float32" else dtype

    def placed(value):
        if isinstance(value, tuple):
            return tuple(map(placed, value))
        if not torch.is_tensor(value):
            return value
        value = value.int() if value.dtype == torch.int64 and not case.int64 else value
        return arranged(value.to(device), case.strides)

    def rows(unused, heads, size, spread=1.0, stored_as=dtype):
        values = (torch.randn(*unused.shape, heads, size) * spread).masked_fill(unused[..., None, None], torch.nan)
        return placed(values.to(dtype).to(stored_as))

    q, k = rows(no_query, case.heads, case.size, case.spread), rows(no_key, kv_heads, case.size)
    v, d_out = rows(no_key, kv_heads, value_size), rows(no_query, case.heads, value_size, stored_as=result_type)
    longest = keys if case.packed is None else max([*allotted_keys, 2])
    options = _options(case, no_query.shape, longest, dtype)
    if case.indices is not None:
        options |= {"key_indices": _key_indices(case, no_query, longest), "key_block": case.key_block}
    options = {name: placed(value) for name, value in options.items()}
    call = checking.Call(q, k, v, d_out, None, options, case.layout, case.deterministic, case.tiled)
    if case.d_lse:
        call.d_lse = placed(rows(no_query, case.heads, 1, stored_as=torch.float32)[..., 0].mT.contiguous())
    if case.buffers:
        models = {"out": d_out, "dq": q, "dk": k, "dv": v}
        call.buffers = {n: placed(torch.empty(t.shape, dtype=result_type, device=device)) for n, t in models.items()}
    return call


@functools.lru_cache(maxsize=2)
def _prepared(case, dtype, device):
    with torch.device(case.only_on or "cpu"):  # a case for every device draws the same numbers for all
        call = build(case, dtype, device)
    return call, checking.expect(call)


def check_case(backend, dtype, case):
    call, expected = _prepared(case, dtype, backend.device)
    checking.compare(checking.run(call), expected, f"{backend.name} {dtype} {case}\n")
