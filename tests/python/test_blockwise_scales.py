"""Scales along a row, and the unscaled tails of 8-bit keys and values: the engines' latent caches, read in place."""

import functools
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import exattn
import serving
from checking import assert_near, assert_same_bits, compare, integers, normal
from serving import E4M3, LARGEST, Serving, stored_as

E8M0 = torch.float8_e8m0fnu
SCALE_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "e8m0": E8M0}


@dataclass(frozen=True)
class Blockwise(Serving):
    keys: int | None = 300
    codes: str = "e4m3"
    block: int = 32  # columns
    scale_type: str = "f32"
    tail: int = 0  # the last columns of the keys, and of values that are not cut from them
    order: str | None = None  # of codes, scales and tail in one buffer's rows; after "|", at the end of each page
    plain: str = ""  # "k" or "v", if it keeps the call's type


def cache(**changes):
    return Blockwise(size=576, value_size=512, heads=16, kv_heads=1, latent=True, page=64).but(**changes)


BYTES_656 = cache(block=128, tail=64, order="cst")
BYTES_584 = cache(size=512, block=64, scale_type="e8m0", tail=64, order="cts")
BYTES_528 = cache(size=512, block=32, scale_type="e8m0", order="cs")
LAYOUTS = [BYTES_656, BYTES_584, BYTES_584.but(order="ct|s"), BYTES_528]


def encode(rows, case, dtype):
    """Codes, scales and tail, and the float64 rows that they stand for. A row's depend on nothing but that row."""
    columns, codes_type = rows.shape[-1] - case.tail, serving.TYPES[case.codes]
    blocks = F.pad(rows[..., :columns].float(), (0, -columns % case.block)).unflatten(-1, (-1, case.block))
    headroom = 2 ** (blocks[..., 0].abs() * 64 % 3).floor()  # so that no neighbour's scale would do
    scales = blocks.abs().amax(-1) * headroom / min(LARGEST[codes_type], 448)
    scales = (2 ** scales.log2().ceil() if case.scale_type == "e8m0" else scales).to(SCALE_TYPES[case.scale_type])
    spread = scales.float().repeat_interleave(case.block, -1)[..., :columns]
    parts = {"c": stored_as(rows[..., :columns].float() / spread, codes_type), "s": scales}
    if case.tail:
        parts["t"] = rows[..., columns:].to(dtype)
    return parts, torch.cat([parts["c"].double() * spread.double(), rows[..., columns:].double()], -1)


def in_one_buffer(parts, order):
    """Views of it. Rows are padded to 8 bytes, with NaN."""
    as_bytes = {name: part.contiguous().view(torch.uint8) for name, part in parts.items()}
    regions = [torch.cat([as_bytes[name] for name in names], -1) for names in order.split("|")]
    regions = [F.pad(region, (0, -region.shape[-1] % 8), value=255) for region in regions]
    buffer = torch.cat([region.flatten(1) for region in regions], 1)
    views, sizes = {}, [region[0].numel() for region in regions]
    for names, region, memory in zip(order.split("|"), regions, buffer.split(sizes, 1), strict=True):
        start = 0
        for name in names:
            end = start + as_bytes[name].shape[-1]
            views[name], start = memory.view(region.shape)[..., start:end].view(parts[name].dtype), end
    return views


def build(case, dtype, device):
    request = serving.build(case, dtype, device)
    arguments, exact = request.arguments, request.exact
    for name in "k" if case.latent else "kv".replace(case.plain, ""):
        parts, _ = encode(arguments[name].cpu(), case, request.dtype)
        parts = {key: part.to(device) for key, part in parts.items()}
        parts = in_one_buffer(parts, case.order) if case.order else parts
        arguments |= {name + {"c": "", "s": "_scale", "t": "_tail"}[key]: part for key, part in parts.items()}
        exact[name] = encode(exact[name].cpu(), case, request.dtype)[1].to(device)
    if case.latent:
        columns = min(case.value_size, case.size - case.tail)
        arguments |= {"v": arguments["k"][..., :columns], "v_scale": arguments["k_scale"][..., : columns // case.block]}
        arguments |= {"v_tail": arguments["k_tail"]} if columns < case.value_size else {}
        exact["v"] = exact["k"][..., : case.value_size]
    return request


@functools.lru_cache(maxsize=2)
def _prepared(case, dtype, device):
    request = build(case, dtype, device)
    return request, request.expect()


def check(backend, case, dtype=torch.bfloat16):
    request, expected = _prepared(case, dtype, backend.device)
    compare(request.run(), expected, f"{backend.name} {dtype} {case}\n")


def test_smoke_656_bytes(backend):
    check(backend, BYTES_656.but(kv_lengths=(300, 77)))


def test_smoke_584_bytes(backend):
    check(backend, BYTES_584.but(kv_lengths=(300, 77)))


def test_smoke_528_bytes(backend):
    check(backend, BYTES_528.but(kv_lengths=(300, 77)))


def test_smoke_656_bytes_by_indices(backend):
    check(backend, BYTES_656.but(heads=64, indices=130))


def test_smoke_prefill(backend):
    check(backend, Blockwise(queries=140, size=128, causal=True))


@pytest.mark.cases(
    [
        layout.but(**changes)
        for layout in LAYOUTS
        for changes in (
            {"keys": 1300, "kv_lengths": (1300, 1)},
            {"heads": 128, "queries": 2, "causal": True, "batch": 1},
            {"indices": 200, "heads": 64, "pattern": "top", "kv_lengths": (300, 130)},
            {"indices": 21, "key_block": 3, "page": 16, "packed": (1, 5), "packed_keys": (200, 70), "causal": True},
        )
    ]
)
def test_the_layouts_of_engines(backend, case):
    check(backend, case)


@pytest.mark.cases(
    [
        BYTES_656.but(keys=40001, batch=1, only_on="cuda"),
        BYTES_656.but(heads=5, queries=3, causal=True, window=(100, 0), sinks=True, kv_lengths=(300, 2)),
        BYTES_656.but(heads=32, codes="int8", page=3, kv_lengths=(0, 299)),
        BYTES_656.but(codes="e5m2", block=256, indices=70, buffers="float32"),
        cache(block=128, packed=(1, 0, 2), packed_keys=(200, 70, 33), causal=True),
    ]
)
def test_a_few_latent_heads(backend, case):
    check(backend, case)


@pytest.mark.only_on("cuda")
def test_a_few_latent_heads_over_several_segments(backend):
    with exattn.set_spare_multiprocessors(torch.cuda.get_device_properties().multi_processor_count - 1):
        check(backend, BYTES_656.but(keys=40001, batch=1, only_on="cuda"))


@pytest.mark.unguarded
def test_a_vast_8_bit_latent_call_can_be_planned():
    q = torch.empty(1, 1, 32, 576, dtype=torch.bfloat16).expand(60000, -1, -1, -1)
    pool = torch.empty(9, 64, 1, 576, dtype=torch.float8_e4m3fn)
    table, lengths = (torch.zeros((), dtype=torch.int32).expand(shape) for shape in ((60000, 8192), (60000,)))
    plan = exattn.explain(q, pool, pool[..., :512], page_table=table, kv_lengths=lengths, device="h100")
    assert "latent" in plan.kernel


def test_every_type_of_call(backend, dtype):
    check(backend, BYTES_656, dtype)


@pytest.mark.cases(
    [
        serving.latent(keys=700, heads=16, page=64, types="-/e4m3/e4m3", scales=f"-/{kind}/{kind}", indices=indices)
        for kind in ("-", "tensor", "token")
        for indices in (None, 150)
    ]
)
def test_a_plain_e4m3_latent_cache(backend, case):
    serving.check_serving(backend, case)


@pytest.mark.cases(
    [
        cache(block=64),
        BYTES_656.but(page=None, queries=70, heads=2, causal=True),
        BYTES_656.but(page=1, invariant=True, sinks=True, softcap=5.0),
        BYTES_656.but(types="e4m3/-/-", scales="token/-/-"),
        *(
            case.but(**changes)
            for case in (Blockwise(), Blockwise(queries=140, causal=True))
            for changes in (
                {"block": 16, "scale_type": "bf16", "codes": "e5m2"},
                {"size": 128, "scale_type": "f16", "codes": "int8", "page": 16, "kv_lengths": (300, 150)},
                {"size": 256, "block": 128, "scale_type": "e8m0", "layout": "bhsd"},
                {"size": 75, "value_size": 40, "window": (90, 0)},
                {"size": 192, "value_size": 128, "tail": 64, "page": 48},
                {"size": 53, "tail": 5, "mask": "bhqk", "dropout": 0.2},
                {"size": 128, "block": 128, "scale_type": "f16"},
                {"plain": "k"},
                {"plain": "v", "tail": 16, "packed": (3, 70), "packed_keys": (200, 70)},
            )
        ),
    ]
)
def test_other_shapes(backend, case):
    check(backend, case, backend.dtypes[case.seed % len(backend.dtypes)])


@pytest.mark.parametrize("shape", [(4,), (2, 4), (2, 1, 1, 4), (2, 5, 2, 4)], ids=str)
def test_scales_broadcast_and_serve_blocks_of_rows(backend, shape):
    request = serving.build(Serving(keys=300, size=128, types="-/e4m3/e4m3"), torch.bfloat16, backend.device)
    for name in "kv":
        scales = request.arguments[f"{name}_scale"] = (0.25 + torch.rand(shape)).to(backend.device)
        request.exact[name] *= serving.spread_scales(scales, 300).repeat_interleave(32, -1)
    compare(request.run(), request.expect())


def test_every_e8m0_scale(backend):
    """But 2^-127, which is subnormal in float32."""
    q, k = torch.zeros(2, 255, 1, 1, 64, dtype=torch.bfloat16, device=backend.device)
    powers = torch.arange(1, 256, dtype=torch.uint8, device=backend.device)
    scales = torch.stack([powers, powers.flip(0)], -1).view(255, 1, 1, 2).view(E8M0)
    out = exattn.attention(q, k, torch.ones_like(k).to(E4M3), v_scale=scales)
    serving.assert_same_codes(out, scales.cpu().bfloat16().repeat_interleave(32, -1).to(backend.device))


@pytest.mark.cases([BYTES_656.but(page=None), BYTES_584.but(page=None), Blockwise(queries=70, tail=16)])
@pytest.mark.parametrize("part", ["k", "k_scale", "k_tail"])
def test_a_nan_in_any_part_reaches_only_the_rows_that_see_it(backend, case, part):
    request = build(case, torch.bfloat16, backend.device)
    mask = torch.ones(2, 1, 1, 300, dtype=torch.bool, device=backend.device)
    mask[0, ..., 100] = False
    request.arguments["mask"] = request.options["mask"] = mask
    expected = request.expect()
    for name in {part, part.replace("k", "v")} & request.arguments.keys():
        request.arguments[name].view(torch.uint8)[0, 100, :, -4:] = 255
    compare(request.run(), expected)
    assert request.run(mask=None)["out"][0].isnan().all()


@pytest.mark.cases([BYTES_656, BYTES_584, Blockwise(queries=70)])
def test_sums_that_overflow_before_they_are_divided(backend, case):
    request = build(case, torch.bfloat16, backend.device)
    arguments = request.arguments
    scales = torch.full(arguments["v_scale"].shape, 2.0**126, device=backend.device)
    ones = torch.ones(arguments["v"].shape, device=backend.device).to(E4M3)
    tail = {"v_tail": torch.full_like(arguments["v_tail"], 2.0**126)} if "v_tail" in arguments else {}
    out = request.run(q=arguments["q"] * 0, v=ones, v_scale=scales, **tail)["out"]
    assert_near("out", out, 2.0**126, 2.0**119)


@pytest.mark.one_per_device
def test_each_bad_argument_is_named(backend):
    def new(*shape, dtype=torch.bfloat16):
        return torch.ones(shape).to(dtype).to(backend.device)

    def rows(columns, dtype=torch.bfloat16):
        return new(2, 9, 2, columns, dtype=dtype)

    good = {"q": new(2, 1, 4, 144), "k": rows(128, E4M3), "v": rows(128, E4M3), "k_tail": rows(16)}
    for exception, start, changes in (
        *((ValueError, "k_scale .* 128 columns of k", {"k_scale": rows(n)}) for n in (0, 3, 9, 16, 128)),
        (ValueError, "v_scale .* 128 columns of v", {"v_scale": rows(5, E8M0)}),
        (ValueError, "k_scale .* rows of k", {"k_scale": new(2, 4, 2, 4)}),
        (TypeError, "k_scale has type float8_e4m3fn", {"k_scale": rows(4, E4M3)}),
        (TypeError, "v has type float8_e8m0fnu", {"v": rows(128, E8M0)}),
        (ValueError, "q_scale", {"q": new(2, 1, 4, 144, dtype=E4M3), "q_scale": new(9, dtype=torch.float32)}),
        (TypeError, "q_scale", {"q": new(2, 1, 4, 144, dtype=E4M3), "q_scale": new(1)}),
        (ValueError, "k .* head size", {"k_tail": None}),
        (ValueError, "k_tail .* head size", {"k_tail": rows(32)}),
        (ValueError, "k_tail .* keys", {"k_tail": new(2, 8, 2, 16)}),
        (ValueError, "k_tail has rank 3", {"k_tail": new(9, 2, 16)}),
        (ValueError, "k_tail .* multiple of 16", {"k": rows(120, E4M3), "k_tail": rows(24)}),
        (TypeError, "k_tail has type float16", {"k_tail": rows(16, torch.float16)}),
        (TypeError, "v_tail .* 8-bit", {"v": rows(128), "v_tail": rows(16)}),
        (ValueError, "out .* value size", {"v_tail": rows(16), "out": new(2, 1, 4, 128)}),
    ):
        with pytest.raises(exception, match=f"^{start}"):
            exattn.attention(**good | changes)
    assert exattn.attention(**good, v_tail=rows(7)).shape == (2, 1, 4, 135)


@pytest.mark.one_per_device
def test_append_takes_one_float32_scale_for_a_row(backend):
    k, scales = normal(backend, torch.float32, (1, 2, 64), (1, 4, 2, 2))
    pool, slots = torch.zeros(1, 4, 2, 64, device=backend.device).to(E4M3), integers(backend, [0])
    for exception, bad in ((ValueError, scales), (TypeError, scales[..., :1].half())):
        with pytest.raises(exception, match=r"^k_scale has"):
            exattn.append(k, None, pool, None, slots, k_scale=bad)


@pytest.mark.unguarded
@pytest.mark.parametrize("route", ["numpy", "jax", "compiled", "autocast"])
def test_other_routes(route):
    arguments = build(BYTES_584.but(page=None, indices=40), torch.bfloat16, "cpu").arguments
    expected = exattn.attention(**arguments)

    def converted(convert):
        def to_array(t):
            dtype = getattr(ml_dtypes, str(t.dtype).removeprefix("torch."), None)
            return convert(t.view(torch.uint8).numpy().view(dtype) if dtype else t.numpy())

        out = exattn.attention(**{n: to_array(x) if torch.is_tensor(x) else x for n, x in arguments.items()})
        return torch.from_numpy(np.array(out, np.float32)).bfloat16()

    if route == "numpy":
        found = converted(np.asarray)
    elif route == "jax":
        jax = pytest.importorskip("jax")
        found = converted(lambda array: jax.device_put(array, jax.devices("cpu")[0]))
    elif route == "compiled":
        found = torch.compile(exattn.attention, backend="aot_eager", fullgraph=True)(**arguments)
    else:
        with torch.autocast("cpu", torch.float16):
            found = exattn.attention(**arguments | {"q": arguments["q"].float()})
        expected = expected.half()
    assert_same_bits({"out": found}, {"out": expected})


@pytest.mark.unguarded
def test_explain_counts_a_row_once_with_its_scales_and_tail():
    def least_bytes(keys):
        arguments = build(BYTES_656.but(keys=keys, batch=1, page=None), torch.bfloat16, "cpu").arguments
        return exattn.explain(**arguments).least_bytes

    assert least_bytes(20) - least_bytes(10) == 10 * 656
