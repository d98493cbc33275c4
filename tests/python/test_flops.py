"""FlopCounterMode counts two products in the forward pass and five in the backward pass, as for PyTorch's kernels."""

import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import exattn
from adapters import working_type
from checking import integers, normal

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]


def counted(function, *inputs, **options):
    with FlopCounterMode(display=False) as counter:
        out = function(*inputs, **options)
        forward = counter.get_total_flops()
        if out.requires_grad:
            out.sum().backward()
    return forward, counter.get_total_flops() - forward


def of_pytorch(batch, queries, keys):
    q, k, v, out = (batch, 4, queries, 32), (batch, 4, keys, 32), (batch, 4, keys, 16), (batch, 4, queries, 16)
    return torch.tensor([sdpa_flop_count(q, k, v), sdpa_backward_flop_count(out, q, k, v)])


@pytest.mark.parametrize("on_meta", [False, True])
def test_a_batch(backend, on_meta):
    inputs = normal(backend, working_type(backend), (3, 10, 4, 32), (3, 20, 2, 32), (3, 20, 2, 16))
    inputs, expected = [(x.to("meta") if on_meta else x).requires_grad_() for x in inputs], tuple(of_pytorch(3, 10, 20))
    assert counted(exattn.attention, *inputs, causal=True) == expected
    turned = (x.transpose(1, 2).contiguous() for x in inputs)
    assert counted(exattn.scaled_dot_product_attention, *turned, enable_gqa=True) == expected


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_score_functions_and_tangents(backend):
    (x,) = normal(backend, working_type(backend), (1, 10, 2, 32))
    product = 2 * 2 * 10 * 10 * 32
    scored = counted(exattn.attention, x.requires_grad_(), x, x, score=lambda s, b, h, i, j: s * 2)
    assert scored == (2 * product, 5 * product)
    tangent = counted(lambda: torch.func.jvp(exattn.attention, (x, x, x), (x.detach(),) * 3)[1])
    assert tangent == ((2 + 5) * product, 10 * product)


def test_packed_sequences_count_by_their_lengths(backend):
    inputs = [x.requires_grad_() for x in normal(backend, working_type(backend), (10, 4, 32), (20, 2, 32), (20, 2, 16))]
    offsets = {"cu_seqlens": integers(backend, [0, 3, 10]), "cu_seqlens_k": integers(backend, [0, 15, 20])}
    assert counted(exattn.attention, *inputs, **offsets) == tuple(of_pytorch(1, 3, 15) + of_pytorch(1, 7, 5))
    inputs, offsets = [x.detach().to("meta") for x in inputs], {name: x.to("meta") for name, x in offsets.items()}
    assert counted(exattn.attention, *inputs, **offsets)[0] == of_pytorch(2, 5, 10)[0]


def test_a_paged_cache_counts_by_its_lengths(backend):
    inputs = normal(backend, working_type(backend), (2, 1, 4, 32), (4, 16, 2, 32), (4, 16, 2, 16))
    options = {"page_table": integers(backend, [[0, 1], [2, 3]]), "kv_lengths": integers(backend, [20, 5])}
    assert counted(exattn.attention, *inputs, **options)[0] == of_pytorch(1, 1, 25)[0]


def test_a_counter_that_is_older_than_the_first_call():
    program = """
import exattn, torch
from torch.utils.flop_counter import FlopCounterMode
counter, q = FlopCounterMode(display=False), torch.ones(1, 3, 1, 8)
with counter, torch.inference_mode():
    exattn.attention(q, q, q)
print(counter.get_total_flops())
"""
    assert int(subprocess.check_output([sys.executable, "-c", program], timeout=200)) == 4 * 3 * 3 * 8
