"""generate_batch on exattn's paged kernels."""

import contextlib
import dataclasses

import pytest
import torch
import transformers

import exattn.transformers  # noqa: F401
from adapters import working_type
from exattn import _native
from small_models import pair

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]

FIELDS = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
PAGE_SIZE, NEW_TOKENS = "page_size" if "page_size" in FIELDS else "block_size", 6
MODELS = {
    "llama": ("LlamaForCausalLM", {"num_key_value_heads": 1}),
    "mistral": ("MistralForCausalLM", {"sliding_window": 6}),
    "gemma2": ("Gemma2ForCausalLM", {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9}),
    "gpt_oss": ("GptOssForCausalLM", {"num_local_experts": 1, "num_experts_per_tok": 1}),  # sinks
}


def serve(backend, family, name, changes, **settings):
    """Each token must be one that eager attention in float32 ranks first, or nearly so."""
    ours, eager = pair(family, name, backend.device, experts_implementation="eager", **changes)
    prompts = [torch.randint(4, 128, (length,)).tolist() for length in (5, 1, 21, 9)]
    prompts.append([*prompts[2][:13], 7])  # shares pages
    options = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1, pad_token_id=0)
    settings = {PAGE_SIZE: 4, "num_blocks": 64, "max_batch_tokens": 16, "use_cuda_graph": False} | settings
    config = transformers.ContinuousBatchingConfig(**settings)
    results = ours.to(working_type(backend)).generate_batch(prompts, options, config, progress_bar=False)
    assert ours.config._attn_implementation == "exattn"
    for prompt, result in zip(prompts, results.values(), strict=True):
        assert len(result.generated_tokens) == NEW_TOKENS, result.error
        tokens = torch.tensor([prompt + result.generated_tokens], device=backend.device)
        logits = eager(tokens).logits[0, len(prompt) - 1 : -1]
        shortfall = logits.amax(1) - logits.gather(1, tokens[0, len(prompt) :, None])[:, 0]
        assert shortfall.max() <= (1e-4 if backend.device == "cpu" else 0.25)


@pytest.fixture
def problems(backend, monkeypatch):
    seen, attend = [], _native.attend
    monkeypatch.setattr(_native, "attend", lambda handle, *rest: (seen.append(rest[0]), attend(handle, *rest)))
    return seen


@pytest.mark.parametrize("family", MODELS)
def test_the_cache_is_read_in_place(backend, problems, family):
    """Prompts come in chunks, beside tokens of other requests, and windows are shorter than a chunk."""
    serve(backend, family, *MODELS[family])
    assert sum("page_table" in problem for problem in problems) >= 2 * NEW_TOKENS
    assert all(len(problem["k"]) <= 16 for problem in problems if "page_table" not in problem)  # nothing was gathered


def test_padded_steps(backend, problems):
    """Steps are padded for CUDA graphs and for torch.compile, with tokens that all have the same slot."""
    compiled = transformers.CompileConfig(backend="eager", mode=None, fullgraph=False, dynamic=True)
    settings = {"use_cuda_graph": True} if backend.device == "cuda" else {"varlen_compile_config": compiled}
    torch._dynamo.reset()
    serve(backend, "gemma2", *MODELS["gemma2"], q_padding_interval_size=16, kv_padding_interval_size=64, **settings)
    assert any("page_table" in problem for problem in problems)


@pytest.mark.parametrize(
    ("family", "name", "changes"),
    [
        ("deepseek_v3", "DeepseekV3ForCausalLM", {"first_k_dense_replace": 2, "head_dim": 8}),
        ("diffllama", "DiffLlamaForCausalLM", {}),
    ],
)
def test_layers_that_compute_with_what_the_cache_returns(backend, family, name, changes):
    """Older releases cache what the attention is given, in a shape of their own. There the requests must fail."""
    with contextlib.nullcontext() if "page_size" in FIELDS else pytest.raises(AssertionError, match=r"twice|k_cache"):
        serve(backend, family, name, changes)
