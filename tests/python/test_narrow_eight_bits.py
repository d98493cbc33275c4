"""The CPU's narrow products over 8-bit caches, which they read in place."""

import pytest
import torch

import exattn
import serving
import test_blockwise_scales as blockwise
from checking import assert_near, assert_same_bits, compare
from serving import Serving

pytestmark = pytest.mark.only_on("cpu")

BY_TOKEN = Serving(keys=300, size=64, types="-/int8/int8", scales="-/token/token")
BY_BLOCK = blockwise.Blockwise(size=64, codes="int8")
CACHES = [BY_TOKEN, BY_TOKEN.but(types="-/e4m3/e4m3"), BY_TOKEN.but(types="-/e5m2/e5m2"), BY_BLOCK.but(codes="e4m3")]


def build(case):
    return (blockwise if isinstance(case, blockwise.Blockwise) else serving).build(case, torch.float32, "cpu")


@pytest.mark.cases(
    [
        *(case.but(heads=3 * group, kv_heads=3) for case in CACHES for group in (1, 2, 3, 7)),
        *(BY_TOKEN.but(scales=f"-/{kind}/{kind}", page=5) for kind in ("tensor", "head", "row", "2")),
        *(BY_BLOCK.but(scale_type=name, block=16, size=80, indices=50) for name in blockwise.SCALE_TYPES),
        BY_BLOCK.but(block=64, scale_type="e8m0", heads=40, kv_heads=40, dropout=0.2),
        BY_TOKEN.but(types="-/e4m3/e4m3", scales="-/-/-", queries=3, causal=True, layout="bhsd"),
    ]
)
def test_every_layout_of_scales(backend, case):
    request = build(case)
    compare(request.run(), request.expect())


@pytest.mark.cases(CACHES)
@pytest.mark.parametrize("name", ["k", "v", "k_scale", "v_scale"])
def test_a_hidden_nan_changes_no_bit(backend, case, name):
    request = build(case)
    mask = torch.ones(2, 8, 1, 300, dtype=torch.bool)
    mask[:, 1:, :, 100] = False
    clean = request.run(mask=mask)["out"]
    spoiled = request.arguments[name]
    spoiled.view(torch.uint8)[:, 100, :, -4:] = 255
    out = request.run(mask=mask)["out"]
    assert_same_bits({"out": out[:, :, 1:]}, {"out": clean[:, :, 1:]})
    assert out[:, :, 0].isnan().any() == (spoiled.dtype != torch.int8)


@pytest.mark.cases(CACHES)
@pytest.mark.parametrize(("k", "v"), [(2.0**-116, 2.0**-106), (2.0**110, 2.0**120)])
def test_scales_of_any_size(backend, case, k, v):
    """The queries make up for the keys' scales."""
    request = build(case)
    expected = request.run()["out"]
    for name, factor in (("q", 1 / k), ("k_scale", k), ("v_scale", v)):
        request.arguments[name] = request.arguments[name] * factor
    assert_near("out", request.run()["out"] / v, expected.double(), 2e-5)


@pytest.mark.parametrize("codes", [torch.int8, serving.E4M3])
def test_an_infinite_scale_does_not_hide_a_key(backend, codes):
    k, v = torch.ones(2, 1, 2, 1, 16)
    k[0, 1], k[0, 1, 0, 0] = -1, 0
    scales = torch.tensor([1, torch.inf]).view(1, 2, 1, 1)
    assert exattn.attention(torch.ones(1, 1, 1, 16), k.to(codes), v.to(codes), k_scale=scales, v_scale=1).isnan().all()


def test_tiny_queries_times_small_codes_do_not_underflow(backend):
    q, (k, v) = torch.randn(1, 1, 1, 64).sign(), torch.randn(2, 1, 40, 1, 64).to(serving.E4M3)
    exact = (q.double()[0, 0] @ k.double()[0, :, 0].T / 8).softmax(-1) @ v.double()[0, :, 0]
    assert_near("out", exattn.attention(q * 2.0**-118, k, v, k_scale=2.0**118)[0, 0], exact, 2e-5)
