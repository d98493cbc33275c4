"""Rows with gaps between their blocks of columns, as in ggml's q8_0. Only the CPU reads them."""

import pytest
import torch
import torch.nn.functional as F

import exattn
from checking import assert_near, assert_same_bits, compare
from test_blockwise_scales import Blockwise, build

Q8_0 = Blockwise(size=128, codes="int8", scale_type="f16")


def with_gaps(arguments, name, block):
    """Views of one buffer, in which each block follows its scale."""
    codes, scales = arguments[name], arguments[f"{name}_scale"]
    gap, blocks, padding = scales.itemsize, scales.shape[-1], -codes.shape[-1] % block
    parts = (
        scales[..., None].view(torch.uint8),
        F.pad(codes.view(torch.uint8), (0, padding)).unflatten(-1, (blocks, -1)),
    )
    buffer = torch.cat(parts, -1)
    return {
        name: buffer.flatten(-2)[..., gap : -padding or None].view(codes.dtype),
        f"{name}_scale": buffer[..., :gap].view(scales.dtype)[..., 0],
        f"{name}_gap": gap,
    }


def parted(request):
    return with_gaps(request.arguments, "k", request.case.block) | with_gaps(request.arguments, "v", request.case.block)


@pytest.mark.only_on("cpu")
@pytest.mark.cases(
    [
        case.but(**changes)
        for case in (Q8_0, Q8_0.but(queries=70, causal=True))
        for changes in (
            {},
            {"page": 7, "kv_lengths": (300, 150), "heads": 6},
            {"layout": "bhsd", "codes": "e4m3", "scale_type": "f32", "block": 64, "indices": 90},
            {"size": 32, "value_size": 75, "mask": "bhqk"},
            {"size": 80, "tail": 16, "block": 16, "codes": "e5m2", "scale_type": "e8m0"},
        )
    ]
)
def test_gaps_change_no_bit(backend, case):
    request = build(case, torch.float32, "cpu")
    found = request.run(**parted(request))
    compare(found, request.expect())
    assert_same_bits(found, request.run())


@pytest.mark.only_on("cpu")
def test_the_rescue_skips_the_gaps(backend):
    request = build(Q8_0.but(scale_type="f32"), torch.float32, "cpu")
    request.arguments["v"] = request.arguments["v"].clamp(min=0)
    expected = request.run()["out"].double() * 2.0**125
    request.arguments["v_scale"] *= 2.0**125
    assert_near("out", request.run(**parted(request))["out"], expected, 2.0**110)


@pytest.mark.unguarded
def test_compiled():
    request = build(Q8_0, torch.float32, "cpu")
    arguments = request.arguments | parted(request)
    found = torch.compile(lambda: exattn.attention(**arguments), backend="aot_eager", fullgraph=True)()
    assert_same_bits({"out": found}, {"out": exattn.attention(**arguments)})


@pytest.mark.unguarded
def test_each_bad_gap_is_named():
    request = build(Q8_0, torch.float32, "cpu")
    good = request.arguments | parted(request)
    for exception, start, changes in (
        (ValueError, "k_gap is -1", {"k_gap": -1}),
        (ValueError, f"v_gap is {2**40}", {"v_gap": 2**40}),
        (TypeError, "v_gap", {"v_gap": "2"}),
        (ValueError, "k_gap is given without k_scale", {"k_scale": None}),
        (ValueError, "k_gap leaves 125 columns", {"k_gap": 3}),
        (ValueError, "k_gap leaves 134 columns", {"k_scale": 0.5}),
        (ValueError, "v_scale .* 131 columns of v that its gaps leave", {"v_gap": 1}),
        (ValueError, "v_scale .* 0 columns of v that its gaps leave", {"v_gap": 1000}),
        (ValueError, "k .* head size", {"k_gap": None}),
    ):
        with pytest.raises(exception, match=f"^{start}"):
            exattn.attention(**good | changes)
    with pytest.raises(NotImplementedError, match=r"^k_gap is given, but only the CPU"):
        exattn.explain(**good, device="h100")
