"""The back end among SGLang's own layers, pools and settings, for what a server on the CPU does not reach."""

import importlib.metadata
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import sglang_models
import sglang_server

os.environ.update(sglang_server.VARIABLES | sglang_server.quick_start())
sys.path.insert(0, str(sglang_server.SITE))

import sglang
from sglang.srt.arg_groups import resolution_hooks
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache import memory_pool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from sglang_observer import exact_output

import exattn
from exattn.sglang import _refusals, register

HEADS, SIZE, PAGE, TOKENS = 4, 64, 4, 10
SLOTS = torch.tensor([*range(12, 16), *range(4, 10)])


@pytest.fixture(scope="module")
def settle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    sglang_models.save("llama", folder)
    load_plugins()

    def settled(**settings):
        arguments = ServerArgs(**{"model_path": str(folder)} | settings, device="cpu", random_seed=0)
        arguments.resolve_once()
        return arguments

    return settled


@pytest.fixture(scope="module")
def arguments(settle):
    return settle(attention_backend="exattn")


def layer_of(**options):
    return RadixAttention(
        **{"num_heads": HEADS, "head_dim": SIZE, "num_kv_heads": 1} | options, scaling=0.1, layer_id=0
    )


def pool_of(dtype=torch.float32, kind=memory_pool.MHATokenToKVPool, **shape):
    shape = shape or {"head_num": 1, "head_dim": SIZE}
    return kind(16, PAGE, dtype, layer_num=1, device="cpu", enable_memory_saver=False, **shape)


def backend_of(arguments, layers, pool, **config):
    requests = memory_pool.ReqToTokenPool(2, 18, "cpu", False)
    requests.req_to_token[2, :TOKENS] = SLOTS
    runner = SimpleNamespace(
        server_args=arguments,
        model=layers if isinstance(layers, torch.nn.Module) else torch.nn.ModuleList(layers),
        model_config=SimpleNamespace(**{"is_encoder_decoder": False, "is_multimodal": False} | config),
        req_to_token_pool=requests,
        token_to_kv_pool=pool,
        runner_ids=None,
        dtype=torch.float32,
        kv_cache_dtype=pool.dtype,
        device="cpu",
        page_size=PAGE,
    )
    return ATTENTION_BACKENDS["exattn"](runner)


def prefill(backend, layer, *tensors, padding=0, **options):
    batch = ForwardBatch(
        forward_mode=ForwardMode.EXTEND,
        batch_size=1,
        input_ids=None,
        req_pool_indices=torch.tensor([2]),
        seq_lens=torch.tensor([TOKENS]),
        seq_lens_sum=TOKENS,
        out_cache_loc=torch.cat([SLOTS, SLOTS.new_zeros(padding)]),
        extend_seq_lens=torch.tensor([TOKENS], dtype=torch.int32),
        global_num_token_non_padded_cpu=TOKENS,
    )
    backend.init_forward_metadata(batch)
    with forward_context(ForwardContext(attn_backend=backend), forward_batch=batch):
        return layer(*tensors, batch, **options)


def assert_exact(out, layer, q, k, v):
    exact = exact_output(layer, q.double().view(TOKENS, HEADS, -1), k.double(), v.double(), None).flatten(1)
    torch.testing.assert_close(out.double(), exact, atol=2e-5 * exact.abs().max(), rtol=0)


def test_the_entry_point_is_installed():
    (entry,) = importlib.metadata.entry_points(group="sglang.srt.plugins", name="exattn")
    assert entry.load() is register


def test_nothing_changes_unless_exattn_is_chosen(settle, monkeypatch):
    beside = settle()._resolved_overrides
    monkeypatch.setattr(resolution_hooks, "_HOOKS", {})
    assert beside == settle()._resolved_overrides


@pytest.mark.parametrize("kind", ["gpt_oss", "exaone4", "gemma4_text"])
def test_models_with_a_list_of_back_ends_admit_exattn_and_no_other(settle, tmp_path, kind):
    sglang_models.save(kind, tmp_path)
    assert resolved_view(settle(model_path=str(tmp_path), attention_backend="exattn")).attention_backend == "exattn"
    with pytest.raises(AssertionError, match="torch_native"):
        settle(model_path=str(tmp_path), attention_backend="torch_native")


def test_deterministic_mode_is_batch_invariant_and_keeps_the_prefix_cache(settle):
    with mock.patch.dict(os.environ):  # that mode sets variables
        arguments = settle(attention_backend="exattn", enable_deterministic_inference=True)
    assert not resolved_view(arguments).disable_radix_cache
    layer, q, (k, v) = layer_of(), torch.randn(TOKENS, HEADS * SIZE), torch.randn(2, TOKENS, 1, SIZE)
    backend = backend_of(arguments, [layer], pool_of())
    with mock.patch.object(exattn, "attention", wraps=exattn.attention) as attention:
        assert_exact(prefill(backend, layer, q, k, v), layer, q, k, v)
    assert attention.call_args.kwargs["batch_invariant"] is True


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_scaled_cache_holds_what_sglang_would_write_and_serves_a_layer_that_shares_it(arguments, dtype):
    writer, reader, pool, theirs = layer_of(), layer_of(), pool_of(dtype), pool_of(dtype)
    writer.k_scale, writer.v_scale = torch.nn.Parameter(torch.tensor(0.25), requires_grad=False), 2.0
    backend = backend_of(arguments, [writer, reader], pool)
    q, (k, v) = torch.randn(TOKENS, HEADS * SIZE), torch.randn(2, TOKENS, 1, SIZE)
    out = prefill(backend, writer, q, k, v)
    theirs.set_kv_buffer(writer, SLOTS, k.clone(), v.clone(), writer.k_scale, writer.v_scale)
    k_rows, v_rows = (buffer.double() for buffer in theirs.get_kv_buffer(0))
    assert all(map(torch.equal, (buffer.double() for buffer in pool.get_kv_buffer(0)), (k_rows, v_rows)))
    assert_exact(out, writer, q, k_rows[SLOTS] * 0.25, v_rows[SLOTS] * 2)
    assert torch.equal(prefill(backend, reader, q, None, None, save_kv_cache=False), out)


def test_padding_is_cut_off_and_the_given_output_is_filled(arguments):
    layer = layer_of()
    q, (k, v) = torch.randn(TOKENS + 3, HEADS * SIZE), torch.randn(2, TOKENS + 3, 1, SIZE)
    out = prefill(backend_of(arguments, [layer], pool_of()), layer, q, k, v, padding=3)
    assert_exact(out[:TOKENS], layer, q[:TOKENS], k[:TOKENS], v[:TOKENS])
    assert not out[TOKENS:].any()


def test_latent_rows_may_come_in_two_parts(arguments):
    layer = layer_of(v_head_dim=48)
    pool = pool_of(kind=memory_pool.MLATokenToKVPool, kv_lora_rank=48, qk_rope_head_dim=16)
    q, k = torch.randn(TOKENS, HEADS, SIZE), torch.randn(TOKENS, 1, SIZE)
    backend, v = backend_of(arguments, [layer], pool), k[..., :48]
    out = prefill(backend, layer, q[..., :48], v, v, q_rope=q[..., 48:], k_rope=k[..., 48:])
    assert_exact(out, layer, q, k, v)


@pytest.mark.parametrize("name", _refusals._SETTINGS)
def test_each_refused_setting_is_sglangs_and_is_named(arguments, name):
    settings = {field: getattr(resolved_view(arguments), field) for field in _refusals._SETTINGS}
    with pytest.raises(NotImplementedError, match=f"^exattn cannot serve --{name.replace('_', '-')} other;"):
        _refusals.check_settings(SimpleNamespace(**settings | {name: "other"}))


@pytest.mark.parametrize("field", ["attention_backend", "decode_attention_backend"])
def test_drafts_are_refused_before_a_model_is_loaded(settle, field):
    with pytest.raises(NotImplementedError, match="cannot serve --speculative-algorithm NGRAM;"):
        settle(**{field: "exattn"}, speculative_algorithm="NGRAM")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"is_cross_attention": True}, "cross-attention"),
        ({"attn_type": AttentionType.DECODER_BIDIRECTIONAL}, "decoder_bidirectional"),
        ({"use_irope": True}, "chunked local attention"),
        ({"window_anchor_at_start": True}, "anchored"),
        ({"xai_temperature_len": 1024}, "temperature"),
        ({"pos_encoding_mode": "ALIBI"}, "ALIBI"),
        ({"logit_cap": 30.0, "logit_capping_method": "clamp"}, "clamp"),
        ({"out_dtype": torch.float16}, "float16"),
        ({"qk_head_dim": 20000}, "20000"),
    ],
)
def test_a_layer_that_cannot_be_served_is_named(arguments, options, reason):
    layer = layer_of()
    assert options.keys() <= vars(layer).keys()
    vars(layer).update(options)
    with pytest.raises(NotImplementedError, match=f"^exattn cannot serve 1\\b.*{reason}"):
        backend_of(arguments, [layer_of(), layer], pool_of())


@pytest.mark.parametrize(
    ("method", "config", "reason"),
    [
        (None, {"is_encoder_decoder": True}, "cross-attention"),
        ("prepare_attn_masks", {"is_multimodal": True}, "with images"),
        ("is_prefill_aware_swa", {}, "whole prompt"),
    ],
)
def test_a_model_that_cannot_be_served_is_named(arguments, method, config, reason):
    model = type("Model", (torch.nn.Module,), {method: lambda self: True} if method else {})()
    with pytest.raises(NotImplementedError, match=f"^exattn cannot serve Model.*{reason}"):
        backend_of(arguments, model, pool_of(), **config)


def test_another_pool_is_named(arguments):
    with pytest.raises(NotImplementedError, match="cache of the kind NoOpMHATokenToKVPool"):
        backend_of(arguments, [layer_of()], pool_of(kind=memory_pool.NoOpMHATokenToKVPool))


def test_another_release_is_named(arguments, monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "0.5.23")
    with pytest.raises(NotImplementedError, match=r"cannot serve SGLang 0\.5\.23"):
        backend_of(arguments, [layer_of()], pool_of())
