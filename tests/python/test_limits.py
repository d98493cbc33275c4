"""Counts past 2^16 and offsets past 2^31, at little cost in time."""

import pytest
import torch

import exattn
from cases import Case, check_case
from checking import Call, assert_near, assert_same_bits, call_of, integers, normal, run

pytestmark = pytest.mark.unguarded


@pytest.fixture(autouse=True)
def give_memory_back():
    yield
    torch.cuda.empty_cache()


def vast(backend, elements, dtype):
    """On the CPU only the pages that are touched cost anything."""
    try:
        return torch.empty(elements, dtype=dtype, device=backend.device)
    except RuntimeError:
        pytest.skip(f"needs {elements * dtype.itemsize >> 30} GiB in one piece")


@pytest.mark.cases([Case(3, size=8, batch=66000, heads=1), Case(3, size=8, batch=1, heads=66000, causal=True)])
def test_more_sequences_or_heads_than_a_grid_has_rows(backend, case):
    check_case(backend, torch.bfloat16, case)


@pytest.mark.only_on("cuda")
def test_many_single_tokens_whose_padded_scratch_would_pass_32_bits(backend):
    q, k, v, d_out = torch.randn(4, 8300, 1, 16, 128, dtype=torch.bfloat16, device="cuda")
    results = run(call_of(q, k, v, d_out))
    for name, value in (("out", v), ("dv", d_out), ("dq", 0), ("dk", 0)):
        assert_near(name, results[name], value, 1e-3)


@pytest.mark.parametrize("axis", range(3), ids=["batch", "row", "head"])
def test_strides_that_reach_past_2_to_the_31_elements(backend, axis):
    shape, names = [3, 130, 3, 64], ("q", "k", "v", "d_out", "out", "dq", "dk", "dv")
    steps = shape.pop(axis)
    stride = (2**31 // (steps - 1) // 64 + 1) * 64
    memory = vast(backend, (steps - 1) * stride + len(names) * shape[0] * shape[1] * 64, torch.bfloat16)
    lines = memory.as_strided((steps, len(names) * shape[0] * shape[1] * 64), (stride, 1))
    far = dict(zip(names, (t.movedim(0, axis) for t in lines.view(steps, len(names), *shape).unbind(1)), strict=True))
    near = normal(backend, torch.bfloat16, *[far["q"].shape] * 4)
    inputs = [far.pop(name).copy_(tensor) for name, tensor in zip(names, near, strict=False)]
    dense = {name: torch.empty_like(near[0]) for name in far}
    assert_same_bits(*(run(Call(*x, options={"causal": True}, buffers=b)) for x, b in ((near, dense), (inputs, far))))


def test_packed_sequences_that_start_past_2_to_the_31_elements_of_d_out(backend):
    q, k, v, near = normal(backend, torch.bfloat16, *[(140, 2, 96)] * 4)
    far = vast(backend, 139 * 2**24 + 192, near.dtype).as_strided(near.shape, (2**24, 96, 1)).copy_(near)
    offsets = integers(backend, [0, 60, 70, 130, 140])
    assert_same_bits(*(run(call_of(q, k, v, d_out, cu_seqlens=offsets)) for d_out in (near, far)))


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_a_mask_or_bias_whose_rows_reach_past_2_to_the_32_bytes(backend, name):
    q, k, v, d_out, near = normal(backend, torch.bfloat16, *[(1, 136, 1, 64)] * 4, (136, 136))
    near = near > 0 if name == "mask" else near
    step = 2**25 // near.itemsize
    far = vast(backend, 135 * step + 136, near.dtype).as_strided((136, 136), (step, 1)).copy_(near)
    assert_same_bits(*(run(call_of(q, k, v, d_out, **{name: tensor})) for tensor in (near, far)))


@pytest.mark.only_on("cuda")
def test_a_dense_mask_of_more_than_2_to_the_32_elements(backend):
    length = 73728
    q, k, v, d_out = torch.randn(4, 1, length, 1, 64, dtype=torch.bfloat16, device="cuda")
    mask = vast(backend, length * length, torch.bool).zero_()
    mask[:: length + 1] = True
    results = run(call_of(q, k, v, d_out, mask=mask.view(length, length)))
    assert_near("out", results["out"], v, 0.04)
    assert_near("dv", results["dv"], d_out, 0.04)


@pytest.mark.only_on("cpu")
@pytest.mark.one_per_device
def test_a_mask_of_more_than_2_to_the_32_elements_that_overlap(backend):
    length = 66000
    q, k, v = normal(backend, torch.bfloat16, *[(1, length, 1, 8)] * 3)
    line = torch.arange(2 * length) == length - 1
    assert_near("out", exattn.attention(q, k, v, mask=line.as_strided((length, length), (1, 1))), v.flip(1), 0.04)
