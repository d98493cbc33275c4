"""Cases of the forward pass alone, whose caches may be paged or have 8 bits.

The bound is that of checking.py. The exact inputs are the stored values times their scales, and plain attention starts
from those, rounded to the type of the call. Hopper sums the products of e4m3 queries and keys in about 14 bits, so
when both are e4m3, each score there may also be off by 2^-10 * scale * sum(|q * k|).
"""

import functools
import zlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import cases
import checking
import exattn
import reference

E4M3, E5M2, INT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8
TYPES = {"e4m3": E4M3, "e5m2": E5M2, "int8": INT8, "bf16": torch.bfloat16, "f16": torch.float16, "-": None}
LARGEST = {E4M3: 448, E5M2: 57344, INT8: 127}
NO_PAGES = (-1, 2**31 - 1, -(2**31), 10**6)


@dataclass(frozen=True)
class Serving(cases.Case):
    queries: int = 1
    keys: int | None = 1300
    heads: int = 8
    kv_heads: int | None = 2
    page: int | None = None  # the slots in a page
    types: str = "-/-/-"  # of q, k and v, from TYPES
    scales: str = "-/-/-"  # each "tensor", "head", "plane", "row", "token" (a row of one head) or a block's rows
    latent: bool = False  # the values are the first columns of the keys
    zero_scale: bool = False  # of the first sequence's second block of values
    invariant: bool = False

    @property
    def seed(self):
        return zlib.crc32(str(self).encode())


def latent(**changes):
    return Serving(size=576, value_size=512, kv_heads=1, latent=True).but(**changes)


def stored_as(values, dtype):
    """Rounds and saturates. NaN stays, or in int8 becomes the largest value."""
    if dtype == INT8:
        return values.nan_to_num(127).round().clamp(-127, 127).to(dtype)
    return values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def assert_same_codes(result, expected):
    """Any NaN equals any other."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    result, expected = result.double(), expected.double()
    wrong = (result != expected) & ~(result.isnan() & expected.isnan())
    assert not wrong.any(), f"{result[wrong][0]} for {expected[wrong][0]}: {checking.where_wrong('dk', wrong)}"


def spread_scales(scales, rows):
    """One for each row, from one for each block of a power of two."""
    if scales.ndim < 3 or scales.shape[-3] == 1:
        return scales
    block = next(2**shift for shift in range(31) if -(-rows // 2**shift) == scales.shape[-3])
    return scales.repeat_interleave(block, -3)[..., :rows, :, :]


def _random_scales(values, kind):
    """They differ up to fourfold, and are NaN where they cover no row that is in use."""
    if kind == "tensor":
        return torch.tensor(0.043, device=values.device)
    used = values[..., :1].isfinite()
    if kind.isdigit():
        used = F.pad(used, (0, 0, 0, 0, 0, -used.shape[-3] % int(kind))).unflatten(-3, (-1, int(kind))).any(-3)
    for axis in {"head": range(used.ndim - 2), "plane": [-3], "row": [-2]}.get(kind, []):
        used = used.any(axis, keepdim=True)
    return (0.025 * 4 ** torch.rand(used.shape).to(values.device)).where(used, torch.nan)


def _narrowed(values, dtype, kind, zero_scale=False):
    """The stored tensor, its scales, and the float64 values that they stand for."""
    if kind == "-":
        stored = values if dtype is None else stored_as(values.float(), dtype)
        return stored, torch.ones((), device=values.device) if dtype == INT8 else None, stored.double()
    scales = _random_scales(values, kind)
    stored = stored_as(values.float() / spread_scales(scales, values.shape[-3]), dtype)
    if zero_scale:
        scales[0, 1] = 0
    return stored, scales, stored.double() * spread_scales(scales, values.shape[-3]).double()


class Pages:
    """Scatters sequences over a shuffled pool. Unused slots and pages hold NaN, and unused entries name no page."""

    def __init__(self, starts, lengths, capacity, size, device):
        """`starts` are the sequences' first rows, counted through all axes before the heads."""
        width = -(-capacity // size)
        self.size, self.count = size, len(lengths) * width + 3
        table = torch.randperm(self.count, device="cpu")[3:].view(len(lengths), width).to(device)
        key, lengths = torch.arange(width * size, device=device), torch.tensor(lengths, device=device)[:, None]
        used = key < lengths
        self.rows = (torch.tensor(starts, device=device)[:, None] + key)[used]
        self.slots = (table[:, key // size] * size + key % size)[used]
        junk = torch.tensor(NO_PAGES, device=device)[table % len(NO_PAGES)]
        self.table, self.lengths = table.where(used[:, ::size], junk).int(), lengths[:, 0].int()

    def scatter(self, tensor):
        pool = torch.full((self.count * self.size, *tensor.shape[-2:]), torch.nan, device=tensor.device)
        pool[self.slots] = tensor.flatten(0, -3).float()[self.rows]
        pool = pool.unflatten(0, (self.count, self.size))
        return stored_as(pool, tensor.dtype) if tensor.dtype == INT8 else pool.to(tensor.dtype)

    def gather(self, pool, shape):
        tensor = pool.new_full(shape, torch.nan)
        tensor.view(-1, *shape[-2:])[self.rows] = pool.flatten(0, 1)[self.slots]
        return tensor


def _pages_of(case, call):
    if case.packed is None:
        allotted, starts = [call.k.shape[1]] * case.batch, [n * call.k.shape[1] for n in range(case.batch)]
    else:
        allotted = case.packed_keys or case.packed
        starts = call.options.get("cu_seqlens_k", call.options["cu_seqlens"]).tolist()[:-1]
    return Pages(starts, case.kv_lengths or allotted, max(allotted), case.page, call.k.device)


def _paged_options(case, options, pages):
    """A mask or bias covers the whole table, unless the call is packed."""
    options = {name: value for name, value in options.items() if name != "cu_seqlens_k"}
    for name, filling in (("mask", True), ("bias", torch.nan)):
        if name in options and case.packed is None and options[name].shape[-1] > 1:
            options[name] = F.pad(options[name], (0, -options[name].shape[-1] % pages.size), value=filling)
    table = cases.arranged(pages.table.long() if case.int64 else pages.table, case.strides)
    return options | {"page_table": table, "kv_lengths": pages.lengths}


@dataclass
class Request:
    """Its tensors have the default order of axes, whatever the layout."""

    case: Serving
    dtype: torch.dtype
    arguments: dict  # of exattn.attention
    exact: dict  # q, k and v in float64, without pages
    options: dict  # of the reference

    def run(self, **changes):
        def turned(tensor):
            return tensor.transpose(-3, -2) if self.case.layout == "bhsd" and tensor.ndim >= 3 else tensor

        arguments = self.arguments | changes
        for name in {"q", "k", "v", "q_scale", "k_scale", "v_scale", "out"} & set(arguments):
            arguments[name] = turned(arguments[name].fill_(torch.nan) if name == "out" else arguments[name])
        out, *rows = exattn.attention(**arguments, layout=self.case.layout, return_lse=True)
        return {"out": turned(out)} | dict(zip(("lse", "row_max"), rows, strict=False))

    def _short_sum_allowances(self, out, lse):
        """From attention whose every score is raised by the error that it may have."""
        q, k, v = self.exact.values()
        options = {"scale": q.shape[-1] ** -0.5} | self.options
        raised_q, raised_k = torch.cat([q, q.abs() / 2**10], -1), torch.cat([k, k.abs()], -1)
        sizes, _ = reference.attention(q, k, v.abs(), **options)
        raised_sizes, raised_lse = reference.attention(raised_q, raised_k, v.abs(), **options)
        rise = checking.difference(raised_lse, lse)
        growth = rise.exp().mT[..., None]
        return {"out": raised_sizes * growth - sizes + out.abs() * (growth - 1), "lse": rise}

    def expect(self):
        exact = reference.attention(**self.exact, **self.options)
        options = {n: t.to(self.dtype) if n in ("bias", "sinks") else t for n, t in self.options.items()}
        plain = reference.attention(*(t.to(self.dtype) for t in self.exact.values()), **options)
        short_sums = self.case.types.startswith("e4m3/e4m3") and self.arguments["q"].is_cuda
        allowances = self._short_sum_allowances(*exact) if short_sums else {"out": 0.0, "lse": 0.0}
        return {
            name: checking.Expected(value, checking.largest_error(rough, value), 0.0, self.dtype, allowances[name])
            for name, value, rough in zip(("out", "lse"), exact, plain, strict=True)
        }


def build(case, dtype, device):
    """`dtype` is that of whatever the case does not give another."""
    types, kinds = [TYPES[name] for name in case.types.split("/")], case.scales.split("/")
    dtype = dtype if types[0] is None else torch.bfloat16
    with torch.device(case.only_on or "cpu"):  # a case for every device draws the same numbers for all
        call = cases.build(case, dtype, device)
        torch.manual_seed(case.seed)
        pages = _pages_of(case, call) if case.page else None
        arguments, exact = _paged_options(case, call.options, pages) if pages else dict(call.options), {}
        for name, values, stored_type, kind in zip("qkv", (call.q, call.k, call.v), types, kinds, strict=True):
            is_paged = pages and name != "q"
            placed = pages.scatter(values) if is_paged else values
            stored, scales, meant = _narrowed(placed, stored_type, kind, case.zero_scale and name == "v")
            arguments[name] = cases.arranged(stored, case.strides)
            exact[name] = pages.gather(meant, values.shape) if is_paged else meant
            if scales is not None:
                arguments[f"{name}_scale"] = cases.arranged(scales, case.strides)
    if case.latent:
        arguments["v"], exact["v"] = (t["k"][..., : case.value_size] for t in (arguments, exact))
        arguments |= {"v_scale": arguments["k_scale"]} if "k_scale" in arguments else {}
    if case.tiled:
        mask = arguments["mask"][(None,) * (4 - arguments["mask"].ndim)]
        arguments["mask"] = exattn.BlockMask.from_dense(mask.expand(-1, -1, call.q.shape[-3], -1))
    if case.buffers:
        arguments["out"] = call.buffers["out"]
    return Request(case, dtype, arguments | {"batch_invariant": case.invariant}, exact, call.options)


@functools.lru_cache(maxsize=2)
def _prepared(case, dtype, device):
    request = build(case, dtype, device)
    return request, request.expect()


def check_serving(backend, case, dtype=None):
    """Without a `dtype`, the cases of a table take the back end's types in turn."""
    dtype = dtype or backend.dtypes[case.seed % len(backend.dtypes)]
    request, expected = _prepared(case, dtype, backend.device)
    checking.compare(request.run(), expected, f"{backend.name} {request.dtype} {case}\n")
