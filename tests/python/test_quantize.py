"""Making 8-bit tensors and their scales."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import exattn
import reference
from cases import ARRANGEMENTS, arranged
from checking import assert_near, normal
from serving import E4M3, E5M2, INT8, LARGEST, assert_same_codes, spread_scales, stored_as

each_type = pytest.mark.parametrize("stored", [E4M3, E5M2, INT8], ids=str)


def peaks(x, per):
    sizes = x.float().nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
    if per in ("tensor", "head"):
        return sizes.amax(tuple(range(x.ndim - (2 if per == "head" else 1))), keepdim=True)
    block = 1 if per == "token" else per
    return F.pad(sizes, (0, 0, 0, 0, 0, -x.shape[-3] % block)).unflatten(-3, (-1, block)).amax(-3)


def check(x, stored, per, layout="bshd"):
    turn = (lambda t: t.transpose(-3, -2)) if layout == "bhsd" else (lambda t: t)
    out, scales = map(turn, exattn.quantize(turn(x), stored, per=per, layout=layout))
    assert_same_codes(scales, (peaks(x, per).double() / LARGEST[stored]).float())
    divisors = spread_scales(scales.where(scales != 0, 1), x.shape[-3])
    quotients = x.float() / divisors
    assert_same_codes(out, stored_as(quotients.nan_to_num(0) if stored == INT8 else quotients, stored))


@each_type
@pytest.mark.parametrize("per", ["tensor", "head", "token", 2, 128, 1024])
def test_each_group_fills_the_type(backend, stored, per):
    shapes = ((2, 300, 3, 64), (130, 2, 13), (2, 5, 1, 576))
    for source, shape in zip((torch.bfloat16, torch.float32, torch.float16), shapes, strict=True):
        x, sizes = normal(backend, source, shape, (*shape[:-1], 1))
        for layout in ("bshd", "bhsd"):
            check(x * (2 * sizes).exp().clamp(max=1000), stored, per, layout)


@pytest.mark.parametrize("strides", ARRANGEMENTS)
def test_any_strides(backend, strides):
    check(arranged(*normal(backend, torch.bfloat16, (2, 20, 3, 40)), strides), E4M3, 8)


@each_type
def test_every_float16_is_rounded_to_nearest_even_and_saturated(backend, stored):
    numbers = torch.arange(-(2**15), 2**15, device=backend.device).short().view(torch.float16).float()
    x = torch.stack([numbers, *(numbers.nextafter(numbers * factor) for factor in (0, 2))]).view(-1, 1, 256)
    cache = torch.zeros(1, *x.shape, device=backend.device).to(stored)
    exattn.append(x, None, cache, None, torch.arange(len(x), device=backend.device), k_scale=1)
    assert_same_codes(cache[0], stored_as(x.nan_to_num(0) if stored == INT8 else x, stored))


@each_type
@pytest.mark.parametrize("per", ["tensor", "token", 4])
def test_zeros_nan_and_infinity_spoil_nothing_else(backend, stored, per):
    (x,) = normal(backend, torch.float32, (1, 16, 2, 32))
    x[:, :4], x[:, 4:8], x[:, 9, 0, 3], x[:, 10, 1, 5], x[:, 11, 1, 6] = 0, torch.nan, torch.nan, torch.inf, -3e38
    check(x, stored, per)


def test_many_rows_under_one_scale(backend):
    (x,) = normal(backend, torch.bfloat16, (2, 9000 if backend.device == "cpu" else 40000, 2, 16))
    for per in ("tensor", "head", 128, "token"):
        check(x, E4M3, per)


def test_no_rows(backend):
    out, scales = exattn.quantize(torch.empty(2, 0, 3, 8, device=backend.device), INT8, per="head")
    assert out.shape == (2, 0, 3, 8) and scales.flatten().tolist() == [0, 0, 0]


def hadamard_matrix(size):
    """The signs are fixed for ever: keys that were stored under them must still fit new queries."""
    bits = (torch.arange(size) + 1) * 0x9E3779B1 & 0xFFFFFFFF
    signs = 1 - 2 * ((bits ^ bits >> 15) * 0x85EBCA6B >> 31 & 1)
    block = torch.ones(1, 1, dtype=torch.float64)
    while len(block) < min(size & -size, 256):
        block = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]).double(), block) / 2**0.5
    return signs[:, None] * torch.block_diag(*[block] * (size // len(block)))


@pytest.mark.parametrize("size", [2, 16, 64, 72, 96, 128, 192, 256, 576, 1024])
@pytest.mark.parametrize("per", ["token", 4])
def test_the_hadamard_rotation(backend, size, per):
    (x,), matrix = normal(backend, torch.bfloat16, (2, 10, 3, size)), hadamard_matrix(size)
    assert_near("matrix", matrix @ matrix.T, torch.eye(size), 1e-12)
    exact = x.double() @ matrix.to(backend.device)
    out, scales = exattn.quantize(x, INT8, per=per, hadamard=True)
    assert_near("scales", scales, peaks(exact, per) / 127, 1e-7)
    assert_near("out", out * spread_scales(scales, 10), exact, 0.501 * spread_scales(scales, 10))


def test_blocks_and_the_rotation_each_lower_the_error_on_outliers(backend):
    inputs = normal(backend, torch.float64, *[(1, 512, 2, 128)] * 3)
    inputs[1][..., 7] += 30
    inputs[2][:, 3] *= 40
    exact, _ = reference.attention(*inputs)

    def error(per, hadamard):
        arguments = {}
        for name, x in zip("qkv", inputs, strict=True):
            pair = exattn.quantize(x.float(), INT8, per=per, hadamard=hadamard and name != "v")
            arguments[name], arguments[f"{name}_scale"] = pair
        return (exattn.attention(**arguments) - exact).norm() / exact.norm()

    assert error(128, True) < 0.8 * error(128, False) < 0.8**2 * error("tensor", False)


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("stored", [ml_dtypes.float8_e4m3fn, np.dtype(ml_dtypes.float8_e5m2), np.int8], ids=str)
def test_numpy_arrays(backend, stored):
    x = np.random.default_rng(0).normal(size=(5, 2, 16)).astype(np.float32)
    out, scales = exattn.quantize(x, stored)
    assert out.dtype == stored and np.allclose(out.astype(np.float32) * scales, x, rtol=0.126, atol=0.02)


def test_each_bad_argument_is_named(backend):
    (x,) = normal(backend, torch.bfloat16, (1, 4, 2, 9))
    for exception, start, changes in [
        (TypeError, "x", {"x": [1.0]}),
        (TypeError, "x", {"x": x.double()}),
        (TypeError, "x", {"x": x.to(E4M3)}),
        *((ValueError, "x has rank", {"x": t}) for t in (x[0, 0], x[0, 0, 0, 0], x[None])),
        *((TypeError, "dtype", {"dtype": dtype}) for dtype in (torch.bfloat16, torch.uint8, "int8", np.int8, None)),
        *((ValueError, "per", {"per": per}) for per in ("row", 0, -4, 48, 2.0, None)),
        (ValueError, "x .* hadamard", {"hadamard": True}),
        (ValueError, "layout", {"layout": "sbhd"}),
        (NotImplementedError, "x requires grad", {"x": x.clone().requires_grad_()}),
    ]:
        with pytest.raises(exception, match=rf"^{start}\b"):
            exattn.quantize(**{"x": x, "dtype": E4M3} | changes)
