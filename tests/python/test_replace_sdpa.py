"""replace_sdpa: which calls it takes, which it leaves to PyTorch, and what other threads see."""

import contextlib
import subprocess
import sys
import threading
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as theirs
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import exattn
from adapters import count_calls, working_type
from checking import normal

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_unchanged_model_is_routed_inside_the_block_alone(backend, monkeypatch, mode):
    layer = torch.nn.TransformerEncoderLayer(64, 2, 32, 0.0, batch_first=True).to(backend.device).eval()
    (x,), calls = normal(backend, torch.float32, (2, 30, 64)), count_calls(monkeypatch)
    padding = torch.arange(30, device=backend.device) >= torch.tensor([[30], [20]], device=backend.device)
    with mode(), torch.autocast("cuda", torch.float16, enabled=backend.device == "cuda"):
        with exattn.replace_sdpa():
            found = layer(x, src_key_padding_mask=padding)
        assert calls == ["forward"]
        expected = layer(x, src_key_padding_mask=padding)
    assert calls == ["forward"]
    torch.testing.assert_close(found, expected, atol=1e-2 if backend.device == "cuda" else 1e-5, rtol=0)


def test_blocks_nest_and_reach_other_threads_and_names_imported_earlier(monkeypatch):
    q, calls = torch.randn(1, 2, 9, 8, requires_grad=True), count_calls(monkeypatch)
    with pytest.raises(ZeroDivisionError), exattn.replace_sdpa():
        with exattn.replace_sdpa():
            theirs(q, q, q, is_causal=True, scale=1.0).sum().backward()
        thread = threading.Thread(target=theirs, args=(q, q, q))
        thread.start()
        thread.join()
        raise ZeroDivisionError
    theirs(q, q, q)
    assert calls == ["forward", "backward", "forward"]
    assert torch.backends.mha.get_fastpath_enabled()


def test_torch_func_grad_inside_the_block(monkeypatch):
    gradient, q = torch.func.grad(lambda q: theirs(q, q, q).square().sum()), torch.randn(1, 2, 9, 8)
    calls = count_calls(monkeypatch)
    with exattn.replace_sdpa():
        found = gradient(q)
    torch.testing.assert_close(found, gradient(q))
    assert calls == ["forward", "backward"]


def test_a_model_compiled_inside_the_block(backend, monkeypatch):
    (q,), calls = normal(backend, working_type(backend), (1, 2, 40, 32)), count_calls(monkeypatch)
    with exattn.replace_sdpa():
        compiled = torch.compile(lambda q: theirs(q, q, q, is_causal=True), backend="aot_eager", fullgraph=True)
        compiled(q.requires_grad_()).sum().backward()
    assert calls == ["forward", "backward"]


@pytest.mark.parametrize(
    "masks", [(), ("attn_mask",), ("key_padding_mask",), ("attn_mask", "key_padding_mask")], ids=str
)
def test_the_fused_path_of_multi_head_attention_is_routed(backend, monkeypatch, masks):
    layer = torch.nn.MultiheadAttention(64, 2, batch_first=True, device=backend.device).eval()
    x, layer.in_proj_bias.data, layer.out_proj.bias.data = normal(backend, torch.float32, (9, 9, 64), (192,), (64,))
    hidden = {name: (torch.rand(9, 9, device=backend.device) < 0.5).tril(-1) for name in masks}
    hidden, calls = {name: mask.mT for name, mask in hidden.items()}, count_calls(monkeypatch)
    expected = layer(x, x, x, **hidden)
    with torch.no_grad(), exattn.replace_sdpa():
        found, weights = layer(x, x, x, need_weights=False, **hidden)
        torch.testing.assert_close(layer(x, x, x, **hidden), expected, atol=1e-4, rtol=0)
    assert calls == ["forward"] and weights is None
    torch.testing.assert_close(found, expected[0], atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_block_may_open_while_an_encoder_is_between_its_layers():
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 2).eval()
    call = partial(encoder, torch.randn(2, 9, 16), src_key_padding_mask=torch.arange(9) >= torch.tensor([[9], [5]]))
    with torch.no_grad(), contextlib.ExitStack() as stack:
        expected, second = call(), encoder.layers[1].forward
        encoder.layers[1].forward = lambda *a, **k: stack.enter_context(exattn.replace_sdpa()) or second(*a, **k)
        torch.testing.assert_close(call(), expected)


THREADS = """
import sys, time, torch, exattn
from concurrent.futures import ThreadPoolExecutor

x, busy = torch.randn(1, 2, 64, 16, device=sys.argv[1]), True
expected = torch.softmax(x @ x.mT / 4, -1) @ x

def attend():
    while busy:
        assert (torch.nn.functional.scaled_dot_product_attention(x, x, x) - expected).abs().max() < 1e-2

with ThreadPoolExecutor(3) as pool:
    workers = [pool.submit(attend) for _ in range(3)]
    try:
        for _ in range(200):
            with exattn.replace_sdpa():
                time.sleep(0.001)
    finally:
        busy = False
    for worker in workers:
        worker.result()
"""


def test_blocks_open_and_close_while_other_threads_attend(backend):
    subprocess.run([sys.executable, "-c", THREADS, backend.device], check=True, timeout=200)


def with_math(x):
    with sdpa_kernel(SDPBackend.MATH):
        return theirs(x, x, x)


def with_math_first(x):
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True):
        return theirs(x, x, x)


def wide(x):
    x = x.repeat(1, 1, 1, 73 if x.is_cuda else 2049)
    return theirs(x, x, x)


def penalty(x):
    (gradient,) = torch.autograd.grad(with_math(x.requires_grad_()).square().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)


def three_axes(x, **options):
    """PyTorch takes its plain operators for these, unasked."""
    return theirs(x[0], x[0], x[0], **options).square().sum()


def squared_gradient(function):
    return lambda x: torch.func.grad(function)(x).square().sum()


def along_itself(function, x):
    return torch.func.jvp(function, (x,), (x.flip(2),))[1]


def dual(x):
    torch.manual_seed(0)
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(three_axes(forward_ad.make_dual(x, x.flip(2)), dropout_p=0.5)).tangent


def nested(x):
    x = torch.nested.nested_tensor([x[0], x[1, :, :3]])
    return theirs(x, x, x).unbind()


def subclass(x):
    x = TwoTensor(x, -x)
    return theirs(x, x, x).b


LEFT_EAGERLY = {
    "second derivative": penalty,
    "third derivative": torch.func.grad(squared_gradient(squared_gradient(three_axes))),
    "jvp of jvp": lambda x: along_itself(partial(along_itself, three_axes), x),
    "dual with dropout": dual,
    "nested": nested,
    "subclass": subclass,
    "negated view": lambda x: theirs(torch.complex(x, x).conj().imag, x, x),
}
LEFT = {
    "float64": lambda x: theirs(*[x.double()] * 3),
    "math": with_math,
    "math first": with_math_first,
    "wide heads": wide,
    "dropout of 1": lambda x: theirs(x[0], x[0], x[0], dropout_p=1.0),
    "infinite scale": lambda x: theirs(x[0], x[0], x[0], scale=torch.inf),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(("name", "compiled"), [(n, False) for n in LEFT_EAGERLY | LEFT] + [(n, True) for n in LEFT])
def test_what_exattn_cannot_serve_stays_with_pytorch(backend, monkeypatch, name, compiled):
    (x,), function, calls = (
        normal(backend, torch.float32, (2, 2, 9, 8)),
        (LEFT_EAGERLY | LEFT)[name],
        count_calls(monkeypatch),
    )
    expected = function(x)
    with exattn.replace_sdpa():
        found = (torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function)(x)
    assert not calls
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_mistakes_get_pytorchs_errors():
    q = torch.randn(2, 4, 9, 8)
    for arguments in (
        (q, q.half(), q),
        (q, q[:, :2], q[:, :2]),
        (q, q[..., :4], q),
        (q, q, q, torch.ones(9, 9, dtype=torch.int32)),
        (q, q, q, torch.ones(9, 8)),
        (q, q, q, None, 2.0),
    ):
        with exattn.replace_sdpa(), pytest.raises(RuntimeError):
            theirs(*arguments)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", ["forward", "backward", "both"])
def test_checkpointing_repeats_dropout_wherever_the_backward_pass_runs(backend, monkeypatch, inside, reentrant):
    def during(phase):
        return exattn.replace_sdpa() if inside in (phase, "both") else contextlib.nullcontext()

    q, d_out = normal(backend, torch.float32, (1, 1, 32, 32), (1, 1, 32, 32))
    v, calls = torch.eye(32, device=backend.device)[None, None].requires_grad_(), count_calls(monkeypatch)
    with during("forward"):
        weights = checkpoint(lambda v: theirs(q, q, v, dropout_p=0.5), v, use_reentrant=reentrant)
    with during("backward"):
        weights.backward(d_out)
    assert calls == ([] if inside == "backward" else ["forward", "forward", "backward"])
    torch.testing.assert_close(v.grad, weights.mT @ d_out, atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_after_the_block_compile_and_export_are_pytorchs_own(monkeypatch, mode):
    class Model(torch.nn.Module):
        def forward(self, q):
            return theirs(q, q, q, is_causal=True)

    q, calls = torch.randn(2, 2, 9, 8), count_calls(monkeypatch)
    with exattn.replace_sdpa():
        expected = Model()(q)
    with mode():
        program = torch.export.export(Model(), (q,)).run_decompositions({})
        compiled = torch.compile(Model(), backend="aot_eager", fullgraph=True, dynamic=True)
        torch.testing.assert_close([program.module()(q), compiled(q)], [expected] * 2)
    assert calls == ["forward"] and "aten.scaled_dot_product_attention" in program.graph_module.code
    assert "exattn" not in torch.compiler.config.cache_key_tag
