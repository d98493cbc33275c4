"""Models of timm and Diffusers inside replace_sdpa, beside themselves in float64."""

import copy

import pytest
import torch

import exattn
from adapters import count_calls

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]


def assert_served(backend, monkeypatch, model, call, shape, layers):
    def both_passes(model, x):
        out = call(model, x.requires_grad_())
        return [t.double() for t in (out, *torch.autograd.grad(out.square().sum(), x))]

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, x, calls = (
        model.to(backend.device).eval(),
        torch.randn(shape, device=backend.device),
        count_calls(monkeypatch),
    )
    expected = both_passes(copy.deepcopy(model).double(), x.double())
    with exattn.replace_sdpa():
        found = both_passes(model, x)
    assert calls == ["forward"] * layers + ["backward"] * layers
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).abs().max() < 1e-4 * exact.abs().max()


@pytest.mark.parametrize("name", ["vit", "swin"])
def test_timm(backend, monkeypatch, name):
    models = pytest.importorskip("timm.models")
    if name == "vit":
        model = models.VisionTransformer(32, 4, embed_dim=32, depth=2, num_heads=2)
    else:  # with a bias, and shifted windows
        model = models.SwinTransformer(32, embed_dim=32, depths=[2], num_heads=[2], window_size=4)
        for block in model.layers[0].blocks:
            block.attn.fused_attn = True
    assert_served(backend, monkeypatch, model, lambda model, x: model(x), (2, 3, 32, 32), 2)


def test_diffusers_with_a_padded_prompt(backend, monkeypatch):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "cross_attention_dim": 8, "norm_num_groups": 2}
    model = pytest.importorskip("diffusers").Transformer2DModel(in_channels=4, **sizes)
    prompt = torch.randn(2, 7, 8, device=backend.device)
    is_real = (torch.arange(7) < torch.tensor([[7], [3]])).to(backend.device)

    def call(model, x):
        return model(x, prompt.to(x.dtype), encoder_attention_mask=is_real).sample

    assert_served(backend, monkeypatch, model, call, (2, 4, 8, 8), 2)
