"""`vllm serve` on exattn against `vllm serve` on its own back end, over HTTP."""

import itertools
import json
import math

import pytest
import torch

import vllm_models
from server import Stopped
from vllm_server import EXATTN, serve

CHUNK, TOKENS = 256, 8
SETTINGS = ("--max-model-len", 1024, "--max-num-batched-tokens", CHUNK, "--enable-prefix-caching")
DRAFTS = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3})
OF_BOTH_SERVERS = {
    # vLLM would else keep only the window at a prompt's end, and no shorter prefix could be reused.
    "windowed": ("--prefix-cache-retention-interval", 128),
    # With vLLM's rotary kernel for the CPU, a latent model's answers depend on the batch, on either back end.
    "latent": ("--compilation-config", json.dumps({"custom_ops": ["all", "-rotary_embedding"]})),
}


def generate(server):
    """Concurrent requests, and then more that share their prefixes."""
    return [
        reply for prompts in vllm_models.prompts() for reply in server.complete_at_once(prompts, TOKENS, logprobs=5)
    ]


def on_the_stock_back_end(ask, model, *settings):
    with serve(model, *settings) as server:
        replies = ask(server)
        assert not server.observed("call") and not server.observed("table"), "exattn ran without being asked for"
    return replies


def requests_of(server):
    """The queries and the keys of each request, in each step."""
    steps = server.observed("table")
    counts = ([end - start for start, end in itertools.pairwise(step["offsets"])] for step in steps)
    return [list(zip(queries, step["lengths"], strict=True)) for queries, step in zip(counts, steps, strict=True)]


@pytest.mark.parametrize(
    ("kind", "options", "more"),
    [
        ("trained", {"page_table"}, ()),
        ("windowed", {"window", "softcap"}, ("--speculative-config", DRAFTS)),
        ("alibi", {"alibi"}, ()),
        ("latent", {"page_table", "cu_seqlens_k"}, ()),
    ],
    ids=["trained", "windowed with drafts", "alibi", "latent"],
)
def test_greedy_tokens_and_log_probabilities_match(tmp_path, kind, options, more):
    model = vllm_models.TRAINED if kind == "trained" else vllm_models.make(kind, tmp_path)
    settings = (*SETTINGS, "--dtype", "float32", *OF_BOTH_SERVERS.get(kind, ()))
    expected = on_the_stock_back_end(generate, model, *settings)
    with serve(model, *settings, *EXATTN, *more) as server:
        replies, steps, calls = generate(server), requests_of(server), server.observed("call")

    assert len(calls) >= len(steps) > TOKENS
    assert options <= {name for call in calls for name in call["call"]}
    assert max(map(len, steps)) > 1, "no requests shared a step"
    assert max(sum(queries for queries, _ in step) for step in steps) == CHUNK, "no prompt was cut"
    assert replies[5]["usage"]["prompt_tokens_details"]["cached_tokens"] >= 384, "no prefix was reused"
    if more:
        assert any(1 < queries <= 4 and keys > 100 for step in steps for queries, keys in step), "no drafts"
    for reply, right in zip(replies, expected, strict=True):
        found, wanted = reply["choices"][0]["logprobs"], right["choices"][0]["logprobs"]
        assert found["tokens"] == wanted["tokens"] and len(found["tokens"]) == TOKENS
        for top, right_top in zip(found["top_logprobs"], wanted["top_logprobs"], strict=True):
            assert sorted(top.values()) == pytest.approx(sorted(right_top.values()), abs=5e-4)


def test_an_8_bit_cache_costs_no_more_than_on_the_stock_back_end():
    """Rounding soon changes a greedy token, so this scores a fixed text, and float32 says who is nearer."""

    def score(server):
        text = " ".join(f"The number after {n} is {n + 1}, and twice {n} is {2 * n}." for n in range(20))
        choice = server.complete(text, 1, prompt_logprobs=0)["choices"][0]
        return torch.tensor([next(iter(token.values()))["logprob"] for token in choice["prompt_logprobs"][1:]])

    narrow = (*SETTINGS, "--dtype", "bfloat16", "--kv-cache-dtype", "fp8")
    exact = on_the_stock_back_end(score, vllm_models.TRAINED, *SETTINGS, "--dtype", "float32")
    stock = on_the_stock_back_end(score, vllm_models.TRAINED, *narrow)
    with serve(vllm_models.TRAINED, *narrow, *EXATTN) as server:
        ours = score(server)
        assert {call["k"] for call in server.observed("call") if "page_table" in call["call"]} == {
            "torch.float8_e4m3fn"
        }
    assert len(ours) > CHUNK
    assert (ours - exact).abs().mean() <= 1.5 * (stock - exact).abs().mean()


def test_an_encoder_gives_the_same_embeddings():
    def embed(server):
        texts = ["Attention", "A second, somewhat longer sentence.", "All work and no play. " * 30]
        return [row["embedding"] for row in server.post("/v1/embeddings", input=texts)["data"]]

    expected = on_the_stock_back_end(embed, vllm_models.ENCODER, "--dtype", "float32")
    with serve(vllm_models.ENCODER, "--dtype", "float32", *EXATTN) as server:
        assert max(map(math.dist, embed(server), expected)) < 1e-5
        assert any("cu_seqlens" in call["call"] for call in server.observed("call"))


def test_a_setting_that_is_not_served_stops_the_server(tmp_path):
    settings = (*EXATTN, "--kv-cache-dtype", "int4_per_token_head")
    sentence = "exattn cannot serve --kv-cache-dtype int4_per_token_head"
    with pytest.raises(Stopped, match=sentence), serve(vllm_models.make("plain", tmp_path), *settings):
        pass
