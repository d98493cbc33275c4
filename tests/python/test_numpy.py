"""NumPy arrays, whose results have the same bits as PyTorch tensors'."""

import re

import numpy as np
import pytest
import torch

import exattn
from cases import Case, build
from checking import assert_same_bits, call_of, run

pytestmark = pytest.mark.only_on("cpu")


def as_numpy(value):
    if isinstance(value, tuple):
        return tuple(map(as_numpy, value))
    if not torch.is_tensor(value):
        return value
    if value.dtype == torch.bfloat16:
        array = value.view(torch.int16).numpy().view(pytest.importorskip("ml_dtypes").bfloat16)
    else:
        array = value.numpy()
    array.flags.writeable = False
    return array


def as_torch(array):
    assert type(array) is np.ndarray
    array = array.copy()
    return (
        torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if array.dtype.kind == "V" else torch.tensor(array)
    )


def both_passes(q, k, v, d_out, **options):
    out, lse = exattn.attention(q, k, v, return_lse=True, **options)
    extra = {f"d_{name}": np.full_like(options[name], np.nan) for name in ("bias", "sinks") if name in options}
    dq, dk, dv = exattn.backward(d_out, q, k, v, out, lse, **extra, **options)
    return {name: as_torch(x) for name, x in ({"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv} | extra).items()}


@pytest.mark.cases(
    [
        Case(70, 90, causal=True, heads=4, kv_heads=2, value_size=24),
        Case(70, mask="b1qk", bias="hqk", sinks=True, alibi="h", key_range="random", dropout=0.2, strides="odd"),
        Case(packed=(30, 0, 50), offset=(0, 1, 2), causal=True, int64=True, strides="heads_first"),
        Case(0, 5),
    ]
)
def test_read_only_arrays(backend, dtype, case):
    call = build(case.but(buffers="same"), dtype, "cpu")
    options = {name: as_numpy(value) for name, value in call.options.items()}
    assert_same_bits(run(call), both_passes(*as_numpy((call.q, call.k, call.v, call.d_out)), **options))


@pytest.mark.parametrize("axis", range(4))
def test_negative_strides(backend, axis):
    arrays = [np.flip(array, axis) for array in torch.randn(5, 2, 40, 2, 16).numpy()]
    *inputs, out = arrays
    mask = np.flip(torch.rand(2, 2, 40, 40).numpy() < 0.7, axis)
    expected = run(call_of(*map(as_torch, inputs), mask=as_torch(mask)))
    assert_same_bits(expected, both_passes(*inputs, mask=mask))
    assert exattn.attention(*inputs[:3], mask=mask, out=out) is out
    assert_same_bits({"out": as_torch(out)}, expected)


def test_numpy_scalars_are_numbers():
    q = torch.randn(1, 9, 1, 8).numpy()
    plain = exattn.attention(q, q, q, scale=0.5, window=(2, 0), offset=1, dropout=0.5, seed=3)
    numbers = {"scale": np.float32(0.5), "offset": np.int64(1), "dropout": np.float64(0.5), "seed": np.uint8(3)}
    assert np.array_equal(plain, exattn.attention(q, q, q, window=(np.int32(2), np.int64(0)), **numbers))


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_numpy_scalar_is_the_scale_of_8_bits(kind):
    x = torch.randn(1, 9, 1, 8).numpy()
    q, slots, scale = kind(x), kind(np.arange(9)[None]), abs(x).max() / 127
    results = []
    for number in (scale, float(scale)):
        cache = kind(np.zeros(x.shape, np.int8))
        exattn.append(q, None, cache, None, slots, k_scale=number)
        results.append(exattn.attention(q, cache, cache, k_scale=number, v_scale=number))
        exattn.explain(x.shape, x.shape, x.shape, kv_dtype="int8", k_scale=number)
    assert np.array_equal(*results)


class Measured(np.ma.MaskedArray):
    pass


def calls():
    """Each function, with every argument that may be an array."""

    def zeros(*shape, dtype=np.float32):
        return np.zeros(shape, dtype)

    x, lse, one = zeros(1, 2, 1, 8), zeros(1, 1, 2), np.ones(1, np.int64)
    options = {"q": x, "k": x, "v": x, "bias": zeros(2, 2), "mask": zeros(2, 2, dtype=bool), "sinks": zeros(1)}
    options |= {"alibi": zeros(1), "offset": one, "q_lengths": one, "kv_lengths": one, "seed": one, "dropout": 0.1}
    gradients = {name: x.copy() for name in ("d_out", "out", "dq", "dk", "dv")} | {"lse": lse, "d_lse": lse}
    cache, scale = zeros(1, 2, 1, 8, dtype=np.int8), np.ones(1, np.float32)
    paged = {"q": x[0], "k": cache, "v": cache, "k_scale": scale, "v_scale": scale, "page_table": one[None] - 1}
    new = {"k": x, "v": x, "k_cache": cache, "v_cache": cache.copy(), "slots": np.arange(2)[None], "positions": one - 1}
    return [
        (exattn.attention, options | {"out": x.copy()}),
        (exattn.attention, paged | {"kv_lengths": one, "cu_seqlens": np.array([0, 2])}),
        (exattn.explain, options),
        (exattn.backward, options | gradients | {"d_bias": zeros(2, 2), "d_sinks": zeros(1)}),
        (exattn.append, new | {"cos": zeros(1, 2), "sin": zeros(1, 2), "k_scale": scale, "v_scale": scale}),
        (exattn.quantize, {"x": x, "dtype": np.int8}),
        (exattn.BlockMask.from_dense, {"mask": options["mask"]}),
        (exattn.BlockMask.from_blocks, {"blocks": options["mask"], "block_size": 4}),
    ]


@pytest.mark.parametrize("kind", [np.ma.MaskedArray, Measured])
def test_a_masked_array_is_refused_in_any_argument(kind):
    def refusal(name):
        return pytest.raises(TypeError, match=f"^{re.escape(name)} is a masked array")

    for function, arguments in calls():
        function(**arguments)
        for name in (name for name, value in arguments.items() if isinstance(value, np.ndarray)):
            with refusal(name):
                function(**arguments | {name: arguments[name].view(kind)})
    x, lse = np.zeros((1, 2, 1, 8), np.float32), np.zeros((1, 1, 2), np.float32)
    with refusal("key_range[1]"):
        exattn.attention(x, x, x, key_range=(None, np.ones(2, int).view(kind)))
    with refusal("outs[1]"):
        exattn.merge([x, x.view(kind)], [lse, lse])
    with refusal("lses[0]"):
        exattn.merge([x], [lse.view(kind)])
    with refusal("the mask function's result"):
        exattn.BlockMask.from_function(lambda b, h, i, j: (j <= i).view(kind), 2, 2)
