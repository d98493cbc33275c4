"""Models with ways of their own: towers, indexers, sinks, tables of layers, and attention that cannot be switched."""

import copy
import pickle
import warnings

import pytest
import torch
import transformers

import architectures
import exattn.transformers  # noqa: F401
import small_models
from adapters import count_calls
from small_configs import small_config
from small_models import pair

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)


def assert_like_eager(ours, eager, inputs=None):
    if inputs is None:
        inputs = architectures.first_that_runs(eager, eager.device)[0]
    expected, counted = architectures.forward_and_backward(eager, inputs)
    assert not list(architectures.differences(architectures.forward_and_backward(ours, inputs, counted)[0], expected))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen2_5_vl", "Qwen2_5_VisionTransformerPretrainedModel"),
        ("qwen3_vl", "Qwen3VLVisionModel"),
        ("glm4v", "Glm4vVisionModel"),
        ("video_llama_3", "VideoLlama3VisionModel"),
        ("qwen2_5_omni", "Qwen2_5OmniAudioEncoder"),
    ],
)
def test_a_tower_makes_one_call_for_all_windows(backend, monkeypatch, family, name):
    (ours, eager), calls = pair(family, name, backend.device), count_calls(monkeypatch)
    assert_like_eager(ours, eager)
    assert calls.count("forward") == 2
    calls.clear()
    ours.set_attn_implementation("sdpa")
    assert_like_eager(ours, eager)
    assert not calls


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("minimax_m3_vl", "MiniMaxM3VLForCausalLM"),
        ("deepseek_v32", "DeepseekV32ForCausalLM"),
        ("gemma4", "Gemma4ForCausalLM"),
    ],
)
def test_generation_after_padding_inside_the_prompt(backend, family, name, cache):
    """The first two choose blocks or keys. Gemma 4 cuts rows from its mask."""
    ours, eager = pair(family, name, backend.device, experts_implementation="eager")
    real = torch.tensor([[1] * 14, [1] * 9 + [0] * 2 + [1] * 3], device=backend.device)
    inputs = {"input_ids": torch.randint_like(real, 4, 30), "attention_mask": real}
    found, expected = ({"logits": architectures.generate(model, inputs, cache)} for model in (ours, eager))
    assert not list(architectures.differences(found, expected))


@pytest.mark.parametrize(("keyword", "size"), [("indices", 1), ("block_indices", 3)])
def test_a_choice_of_keys_narrows_the_mask(backend, keyword, size):
    q, k, v = torch.randn(3, 2, 4, 8, 16, device=backend.device)
    chosen = torch.randint(-1, -(-8 // size), (2, 2, 8, 2), device=backend.device)
    keeps = (chosen[..., None] == torch.arange(8, device=backend.device) // size).any(3).repeat_interleave(2, 1)
    layer, causal = torch.nn.Module(), torch.ones(1, 1, 8, 8, dtype=torch.bool, device=backend.device).tril()
    layer.indexer = type("Indexer", (), {"block_size": size})
    found = transformers.AttentionInterface()["exattn"](layer, q, k, v, causal, **{keyword: chosen})[0]
    weights = (q @ k.mT / 4).masked_fill(~(keeps & causal), -torch.inf).softmax(-1).nan_to_num()
    torch.testing.assert_close(found, (weights @ v).transpose(1, 2), atol=1e-4, rtol=0)


def test_blocks_of_an_unknown_size_are_refused():
    x = torch.ones(1, 2, 4, 8)
    with pytest.raises(NotImplementedError, match="block_indices"):
        transformers.AttentionInterface()["exattn"](torch.nn.Identity(), x, x, x, None, block_indices=x.long())


def test_a_sink_for_each_token(backend):
    q, k, v = (torch.randn(2, 4, 8, 16, device=backend.device, requires_grad=True) for _ in "qkv")
    sinks = torch.randn(2, 4, 8, 1, device=backend.device, requires_grad=True)
    found = transformers.AttentionInterface()["exattn"](None, q, k, v, None, is_causal=False, sinks=sinks)[0]
    expected = (torch.cat([q @ k.mT / 4, sinks], -1).softmax(-1)[..., :-1] @ v).transpose(1, 2)
    results = ([out, *torch.autograd.grad(out.sin().sum(), (q, k, v, sinks))] for out in (found, expected))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_documents_stay_apart_where_the_masks_see_no_positions(backend, compiled):
    ours, eager = pair("qwen2_vl", "Qwen2VLForConditionalGeneration", backend.device)
    documents = [torch.randint(4, 30, (1, length)) for length in (5, 1, 7)]
    packed = transformers.DataCollatorWithFlattening()([{"input_ids": tokens[0]} for tokens in documents])
    ours = torch.compile(ours, backend="eager", fullgraph=True) if compiled else ours
    found = ours(**{name: packed[name].to(backend.device) for name in ("input_ids", "position_ids")}).logits
    expected = torch.cat([eager(tokens.to(backend.device)).logits for tokens in documents], 1)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("family", "name"), [("sam", "SamVisionModel"), ("qwen2_vl", "Qwen2VLTextModel")])
def test_a_model_may_be_copied_pickled_and_switched(monkeypatch, family, name):
    """SAM picks its layers from a table, by the name of the attention."""
    (ours, eager), calls = pair(family, name), count_calls(monkeypatch)
    switched = copy.deepcopy(eager)
    switched.set_attn_implementation("exattn")
    for model in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), switched):
        calls.clear()
        assert_like_eager(model, eager)
        assert calls.count("forward") == 2
        model.set_attn_implementation("eager")
        assert_like_eager(model, eager)
        assert calls.count("forward") == 2


def test_the_attention_function_keeps_the_name_that_pickles_hold():
    assert pickle.loads(b"cexattn.transformers\n_attend\n.") is transformers.AttentionInterface()["exattn"]


@pytest.mark.parametrize("name", ["DebertaModel", "BloomModel", "GitModel", "GPTNeoModel"])
def test_a_model_with_attention_of_its_own_is_refused(name):
    kind = getattr(transformers, name)
    config = small_config(kind.config_class)
    config._attn_implementation = "exattn"
    with pytest.raises(NotImplementedError, match=r"attention code of its own.* cannot be switched"):
        kind(config)


def test_a_refused_switch_changes_nothing():
    model = transformers.DebertaModel(small_config(transformers.DebertaConfig))
    with pytest.raises(NotImplementedError, match="DebertaAttention, which cannot be switched"):
        model.set_attn_implementation("exattn")
    assert model.config._attn_implementation == "eager"


def test_a_part_with_attention_of_its_own_is_named_and_keeps_it(monkeypatch):
    parts = {"encoder": transformers.DebertaConfig, "decoder": transformers.BertConfig}
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*map(small_config, parts.values()))
    with pytest.warns(UserWarning, match="in DebertaAttention, which cannot be switched"):
        ours = small_models.build(transformers.EncoderDecoderModel, config, "exattn")
    with warnings.catch_warnings(action="error"):
        eager = small_models.build(transformers.EncoderDecoderModel, config, "eager")
        small_models.build(transformers.EncoderDecoderModel, config, {"encoder": "eager", "decoder": "exattn"})
    small_models.share_weights(ours, eager)
    calls, tokens = count_calls(monkeypatch), torch.randint(4, 30, (2, 12))
    inputs = {"input_ids": tokens, "attention_mask": small_models.padding("right"), "decoder_input_ids": tokens}
    assert_like_eager(ours, eager, inputs)
    assert calls.count("forward") == 4
