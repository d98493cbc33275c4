"""NumPy arrays, whose results have the same bits as PyTorch tensors'."""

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
    call = build(case, dtype, "cpu")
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


def test_a_masked_array_is_refused():
    q = np.ma.ones((1, 2, 1, 4), np.float32)
    with pytest.raises(TypeError, match=r"^q is a masked array"):
        exattn.attention(q, q, q)
