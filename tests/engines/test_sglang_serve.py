"""SGLang itself serves small models on exattn, on the CPU. Transformers in float64 says what they must answer."""

import pytest
import torch

import sglang_models
from server import Stopped
from sglang_server import serve

CHUNKED = "--chunked-prefill-size 32"
FLOAT32_STEP = 2e-5  # of the largest value, as in the library's guarantee


def converse(server):
    rounds = sglang_models.rounds_of_prompts()
    answers = [pair for prompts in rounds for pair in zip(prompts, server.generate(prompts, 16), strict=True)]
    assert any(answer["meta_info"]["cached_tokens"] for _, answer in answers)
    steps = server.observed("new")
    assert any(step["new"] and len(step["new"]) > 1 for step in steps)
    assert any(step["new"] is None and len(step["rows"]) > 1 for step in steps)
    return answers


def assert_layers_are_exact(server, bound=FLOAT32_STEP):
    errors = [event["error"] for event in server.observed("error")]
    assert len(errors) == 2 * len(server.observed("new")) > 0  # two layers
    assert all(error <= bound for error in errors), max(errors)


def assert_answers_are_the_models(model, answers):
    for prompt, answer in answers:
        served, tokens, _ = zip(*answer["meta_info"]["output_token_logprobs"], strict=True)
        with torch.no_grad():
            exact = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert list(tokens) == exact.argmax(-1).tolist()
        torch.testing.assert_close(torch.tensor(served).double(), exact.amax(-1).double(), atol=1e-3, rtol=0)


def options_used(server):
    return {name for event in server.observed("call") for name in event["call"]}


@pytest.mark.parametrize(
    ("kind", "arguments", "options"),
    [
        ("llama", "--page-size 1 --enable-mixed-chunk", set()),
        ("gemma2", "--page-size 4", {"window", "softcap"}),
        ("gpt_oss", "--page-size 16", {"window", "sinks"}),
        ("exaone4", "--page-size 2", {"window"}),
        ("deepseek_v3", "--page-size 8", set()),
    ],
)
def test_answers_are_those_of_the_model_in_float64(tmp_path, kind, arguments, options):
    model = sglang_models.save(kind, tmp_path)
    with serve(tmp_path, f"--dtype float32 {CHUNKED} {arguments}", EXATTN_TEST_AS_IN_GRAPH="1") as server:
        answers = converse(server)
        assert_layers_are_exact(server)
        assert_answers_are_the_models(model, answers)
        assert options | {"page_table", "cu_seqlens"} <= options_used(server)
        assert "batch_invariant" not in options_used(server)
        assert any(event["expanded"] for event in server.observed("expanded")) == (kind == "deepseek_v3")


def test_bfloat16_in_a_cache_with_the_heads_first(tmp_path):
    sglang_models.save("llama", tmp_path)
    with serve(tmp_path, f"--dtype bfloat16 {CHUNKED} --page-size 4", SGLANG_USE_HND_KVCACHE="1") as server:
        converse(server)
        assert_layers_are_exact(server, torch.finfo(torch.bfloat16).eps)
        assert {(event["cache"], event["axes"]) for event in server.observed("cache")} == {("torch.bfloat16", 4)}


def test_an_encoder_sees_both_ways(tmp_path):
    model, prompts = sglang_models.save("bert", tmp_path), sglang_models.rounds_of_prompts()[0]
    with serve(tmp_path, "--dtype float32 --is-embedding") as server:
        answers = server.post("/encode", input_ids=prompts)
        assert_layers_are_exact(server)
    for prompt, answer in zip(prompts, answers, strict=True):
        exact = torch.nn.functional.normalize(model(torch.tensor([prompt])).last_hidden_state[0, 0], dim=0)
        torch.testing.assert_close(torch.tensor(answer["embedding"]).double(), exact, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--enable-torch-compile", "--enable-torch-compile;"),
        ("--dtype float16 --kv-cache-dtype bf16", r"model.layers.0.self_attn.attn \(k "),
    ],
)
def test_what_cannot_be_served_stops_the_server(tmp_path, arguments, reason):
    sglang_models.save("llama", tmp_path)
    with pytest.raises(Stopped, match=f"exattn cannot serve {reason}"), serve(tmp_path, arguments):
        pass
