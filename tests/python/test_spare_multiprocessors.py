"""Leaving multiprocessors to other kernels: the process's count, and FlashAttention-3's sm_margin."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import exattn
from cases import Case, check_case
from checking import normal
from exattn import _native, flash_attn_3

pytestmark = pytest.mark.unguarded
TOO_MANY = 10_000
REFUSAL = f"spare_multiprocessors is {TOO_MANY}"


def plan(backward=False):
    """With so few tiles, it follows the number of multiprocessors."""
    few, many = (1, 128, 1, 128), (1, 65536, 1, 128)
    q, k = (many, few) if backward else (few, many)
    return exattn.explain(q, k, k, backward=backward, device="h100")


@pytest.mark.parametrize("backward", [False, True])
def test_the_plan_follows_the_count_on_any_thread(backward):
    alone = plan(backward)
    with exattn.set_spare_multiprocessors(100), ThreadPoolExecutor(1) as other_thread:
        beside = plan(backward)
        assert other_thread.submit(plan, backward).result() == beside
    assert beside.splits < alone.splits
    assert plan(backward) == alone


def test_a_block_restores_the_earlier_count():
    assert exattn.get_spare_multiprocessors() == 0
    exattn.set_spare_multiprocessors(np.int32(8))
    try:
        with pytest.raises(KeyError), exattn.set_spare_multiprocessors(16):
            assert exattn.get_spare_multiprocessors() == 16
            raise KeyError
        assert exattn.get_spare_multiprocessors() == 8
    finally:
        exattn.set_spare_multiprocessors(0)


@pytest.mark.parametrize("count", [-1, 2**63, 1.0, "8", None, True], ids=repr)
def test_a_bad_count_is_refused_at_once(count):
    with pytest.raises(ValueError if type(count) is int else TypeError, match=r"^count "):
        exattn.set_spare_multiprocessors(count)
    assert exattn.get_spare_multiprocessors() == 0


def test_a_gpu_must_keep_one_and_the_cpu_ignores_the_count():
    q = torch.randn(1, 70, 2, 16)
    expected = exattn.attention(q, q, q)
    with exattn.set_spare_multiprocessors(TOO_MANY):
        assert torch.equal(exattn.attention(q, q, q), expected)
        with pytest.raises(ValueError, match=REFUSAL):
            plan()


@pytest.fixture
def margins(monkeypatch):
    """The count that each pass brings along. C plans it for a GPU, where it must fit."""
    seen, attend = [], _native.attend

    def noting(framework, fields, *others):
        seen.append(fields.get("spare_multiprocessors"))
        _native.explain(framework, fields, "h100")
        attend(framework, fields, *others)

    monkeypatch.setattr(_native, "attend", noting)
    return seen


def train(way, x, **margin):
    x, offsets = x.detach().requires_grad_(), torch.tensor([0, x.shape[1]], dtype=torch.int32)
    if way == "private":
        with torch.no_grad():
            out, lse, *_ = flash_attn_3._flash_attn_forward(x, x, x, **margin)
            flash_attn_3._flash_attn_backward(out, x, x, x, out, lse, **margin)
        return
    call = {
        "batch": lambda x: flash_attn_3.flash_attn_func(x, x, x, **margin),
        "qkv": lambda x: flash_attn_3.flash_attn_qkvpacked_func(torch.stack([x, x, x], 2), **margin),
        "packed": lambda x: flash_attn_3.flash_attn_varlen_func(x[0], x[0], x[0], offsets, offsets, 70, 70, **margin),
    }
    compiled = torch.compile(call["batch"], fullgraph=True, backend="aot_eager") if way == "compiled" else None
    (compiled or call[way])(x).sum().backward()


@pytest.mark.parametrize("way", ["batch", "qkv", "packed", "private", "compiled"])
def test_sm_margin_reaches_both_passes_and_no_other_call(margins, way):
    x = torch.randn(1, 70, 2, 64).bfloat16()
    with exattn.set_spare_multiprocessors(TOO_MANY):
        train(way, x, sm_margin=16)
        assert exattn.get_spare_multiprocessors() == TOO_MANY
    train(way, x, sm_margin=0)
    assert margins == [16, 16, None, None]


def test_sm_margin_of_a_cache(margins):
    x = torch.randn(1, 70, 2, 64).bfloat16()
    decode = partial(flash_attn_3.flash_attn_with_kvcache, x[:, :1], x, x, cache_seqlens=60)
    decode(sm_margin=16)
    assert margins == [16]
    for margin, error, message in [
        (-1, ValueError, "sm_margin is -1"),
        (1.5, TypeError, r"sm_margin is 1\.5"),
        (TOO_MANY, ValueError, REFUSAL),
    ]:
        with pytest.raises(error, match=message):
            decode(sm_margin=margin)


@pytest.mark.only_on("cuda")
@pytest.mark.cases(
    [
        Case(1100, size=128, heads=8, kv_heads=2, causal=True, only_on="cuda"),
        Case(1, 4200, size=128, heads=8, kv_heads=2, kv_lengths=(4200, 700), only_on="cuda"),
        Case(64, 4200, batch=1, sinks=True, only_on="cuda"),
        Case(2500, 200, batch=1, mask="qk", only_on="cuda"),
        Case(packed=(900, 0, 3, 1400), causal=True, only_on="cuda"),
        Case(49, size=32, batch=150, heads=3, bias="hqk", only_on="cuda"),
    ]
)
def test_results_are_right(backend, dtype, case, monkeypatch):
    monkeypatch.setattr(_native, "swap_spare_multiprocessors", backend.extension.swap_spare_multiprocessors)
    for count in (16, torch.cuda.get_device_properties().multi_processor_count - 1):
        with exattn.set_spare_multiprocessors(count):
            check_case(backend, dtype, case)


@pytest.mark.only_on("cuda")
@pytest.mark.one_per_device
def test_the_count_reaches_autograds_thread(backend):
    q = normal(backend, torch.bfloat16, (1, 70, 2, 64))[0].requires_grad_()
    loss = exattn.attention(q, q, q).sum()
    with exattn.set_spare_multiprocessors(TOO_MANY):
        flash_attn_3.flash_attn_func(q, q, q, sm_margin=16).sum().backward()
        with pytest.raises(ValueError, match=REFUSAL):
            loss.backward()
