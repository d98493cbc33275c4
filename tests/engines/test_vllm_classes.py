"""vLLM's real layers on exattn's real classes, in this process and against float64.

This reaches what a server on the CPU cannot, such as sparse attention, and each refusal without a start of its own.
"""

import contextlib
import copy
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig, get_attn_backend
from vllm.v1.kv_cache_layout import KVCacheLayout

import vllm_models
from exattn.vllm import _refusals
from exattn.vllm._dense_backend import DenseBackend
from exattn.vllm._latent_backend import LatentBackend, SparseBackend
from vllm_server import LOCAL

sys.path.append(str(Path(__file__).parents[1] / "python"))
from engine_steps import TYPE, Case, Dense, Latent, replay

NAME = "layers.0.attn"
IS_0_32 = vllm.__version__.startswith("0.32.")
LAYOUTS = [layout.name for layout in KVCacheLayout]


@pytest.fixture(scope="module")
def first_config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (LOCAL | {"LD_PRELOAD": "", "VLLM_DIST_IDENT": folder.name}).items():
            patch.setenv(name, value)
        model = str(vllm_models.make("latent", folder / "model"))
        settings = {"max_model_len": 1024, "max_num_batched_tokens": 256, "dtype": "bfloat16", "enforce_eager": True}
        with pytest.MonkeyPatch.context() as briefly:
            if not IS_0_32:  # its model runner needs Triton for the CPU, but no layer here does
                briefly.setattr("vllm.triton_utils.HAS_TRITON", True)
            config = EngineArgs(model=model, attention_backend="EXATTN", **settings).create_engine_config()
        with set_current_vllm_config(config):
            init_distributed_environment(1, 0, f"file://{folder / 'group'}", 0, "gloo")
            initialize_model_parallel()
        yield config


@pytest.fixture
def config(first_config):
    config = copy.deepcopy(first_config)
    torch.manual_seed(0)
    with set_current_vllm_config(config), torch.no_grad():
        yield config


def dense_layer(config, heads=4, size=32, **more):
    with set_default_torch_dtype(TYPE):
        return Attention(heads, size, 0.2, 2, cache_config=config.cache_config, prefix=NAME, **more)


def latent_layer(config, heads=2, kind=MLAAttention, **more):
    with set_default_torch_dtype(TYPE):
        projection = ColumnParallelLinear(512, heads * 256, bias=False)
        return kind(
            heads, 0.07, 128, 64, 128, 64, 512, projection, cache_config=config.cache_config, prefix=NAME, **more
        )


def bind(config, scene, layer):
    """Gives the layer a cache of the size that it asks for. Returns what makes the context of a step."""
    spec = layer.get_kv_cache_spec(config) if IS_0_32 else layer.get_kv_cache_config(config).spec
    spec = layer.get_attn_backend().customize_spec(replace(spec, block_size=scene.page))
    columns = spec.page_size_bytes // (scene.page * spec.num_kv_heads * spec.dtype.itemsize)
    layer.bind_kv_cache(scene.new_cache(spec.num_kv_heads, columns).view(spec.dtype))
    builder = layer.get_attn_backend().get_builder_cls()(spec, [NAME], config, torch.device("cpu"))

    def context(step, **more):
        offsets, lengths = step.query_start_loc, step.seq_lens
        sizes = len(lengths), step.num_actual_tokens, int(offsets.diff().max()), int(lengths.max())
        more |= {"causal": step.causal, "seq_lens_cpu_upper_bound": lengths}
        common = CommonAttentionMetadata(offsets, offsets, lengths, *sizes, step.block_table, step.slot_mapping, **more)
        return set_forward_context({NAME: builder.build(0, common)}, config, slot_mapping={NAME: step.slot_mapping})

    return context


def dense_engine(config, scene):
    config.cache_config.cache_dtype, options = scene.case.cache, scene.options
    layer = dense_layer(
        config,
        alibi_slopes=options["alibi"].tolist() if "alibi" in options else None,
        logits_soft_cap=options.get("softcap"),
        per_layer_sliding_window=scene.record["window"],
        mm_prefix_clamp_sliding_window=scene.owner.mm_prefix_clamp_sliding_window,
        sinks=options.get("sinks"),
    )
    assert layer.get_attn_backend() is DenseBackend
    layer._k_scale, layer._v_scale = scene.owner._k_scale, scene.owner._v_scale
    context = bind(config, scene, layer)

    def run(step, qkv):
        images = dict.fromkeys(range(len(step.seq_lens)), scene.IMAGES) if "images" in scene.case.feature else None
        with context(step, mm_req_doc_ranges=images):
            return layer(*qkv.flatten(1).split([128, 64, 64], 1)).unflatten(1, (4, 32))

    return run


@pytest.mark.parametrize(
    "case",
    [
        *(Case("plain", "auto", layout) for layout in LAYOUTS),
        *(Case("plain", cache) for cache in ("fp8", "fp8_per_token_head", "int8_per_token_head")),
        Case("plain", "fp8_e5m2", feature="head_scales"),
        *(Case("windowed", feature=name) for name in ("scores", "not_causal", "some_causal", "images")),
        Case("windowed", feature="clamped_images"),
        Case("plain", feature="images"),
    ],
    ids=str,
)
def test_dense_layers(config, case):
    scene = Dense(case, "cpu")
    replay(scene, vllm=dense_engine(config, scene))


def latent_engine(config, scene):
    config.cache_config.cache_dtype = scene.case.cache
    indexer = SimpleNamespace(topk_indices_buffer=torch.full((300, scene.chosen), 10**6, dtype=torch.int32))
    sparse = {"attn_backend": SparseBackend, "use_sparse": True, "indexer": indexer}  # a CPU would not choose it
    layer = latent_layer(config, sliding_window=scene.record["window"], **sparse if scene.is_sparse else {})
    assert issubclass(layer.get_attn_backend(), LatentBackend)
    layer.kv_b_proj.weight.copy_(scene.weight.flatten(0, 1))
    layer.kv_b_proj.quant_method.process_weights_after_loading(layer.kv_b_proj)
    layer.process_weights_after_loading(*[TYPE] if IS_0_32 else [])
    layer._k_scale.copy_(scene.owner._k_scale)
    context = bind(config, scene, layer)

    def run(step, q, rows, indices):
        indexer.topk_indices_buffer[: len(q)] = indices
        with context(step):
            return layer(q, rows[:, 0, :512], rows[..., 512:], (len(q), 256)).unflatten(1, (2, 128))

    return run


@pytest.mark.parametrize("cache", ["auto", "fp8", "fp8_ds_mla"])
@pytest.mark.parametrize("feature", ["", "sparse"])
def test_latent_layers(config, cache, feature):
    scene = Latent(Case("latent", cache, feature=feature), "cpu")
    replay(scene, vllm=latent_engine(config, scene))


def test_a_latent_layer_keeps_to_its_window(config):
    scene = Latent(Case("windowed"), "cpu")
    replay(scene, vllm=latent_engine(config, scene))


@pytest.mark.parametrize("is_latent", [False, True])
def test_batch_invariance_reaches_every_call(config, monkeypatch, is_latent):
    """A CPU's matrix products depend on the batch, so the bits of attention alone are compared."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    scene = Latent(Case("latent"), "cpu") if is_latent else Dense(Case("plain"), "cpu")
    layer = latent_layer(config) if is_latent else dense_layer(config)
    context = bind(config, scene, layer)
    layer.kv_cache.normal_()
    whole = max(scene.steps, key=lambda step: (step.query_start_loc.diff()[-1] > 128, step.seq_lens[-1]))
    last = replace(whole, num_actual_tokens=1, query_start_loc=torch.tensor([0, 1], dtype=torch.int32))
    last = replace(last, seq_lens=whole.seq_lens[-1:], block_table=whole.block_table[-1:])
    q = scene.normal(whole.num_actual_tokens, layer.num_heads, layer.head_size)

    def attend(step):
        rows = q[-step.num_actual_tokens :]
        with context(step):
            step = get_forward_context().attn_metadata[NAME]
        if is_latent:
            assert not step.num_prefills
            return layer.impl.forward_mqa(rows, layer.kv_cache, step, layer)[0][-1]
        return layer.impl.forward(layer, rows, None, None, layer.kv_cache, step, torch.empty_like(rows))[-1]

    assert torch.equal(attend(whole), attend(last))


def test_a_drafter_warms_up_with_every_slot_at_zero(config):
    layer = dense_layer(config)
    bind(config, Dense(Case("plain"), "cpu"), layer)
    with set_forward_context(None, config, slot_mapping={NAME: torch.zeros(5, dtype=torch.int64)}):
        out = layer(*torch.ones(5, 256, dtype=TYPE).split([128, 64, 64], 1))
    assert not out.any() and layer.kv_cache.isnan().all()


@contextlib.contextmanager
def refused(words):
    with pytest.raises(ValueError, match=rf"^exattn cannot serve [^\n]*{words}[^\n]*\.$"):
        yield


@pytest.mark.parametrize(
    ("needs", "words"),
    [
        ({"kv_cache_dtype": "nvfp4"}, "--kv-cache-dtype nvfp4"),
        ({"kv_cache_dtype": "fp8_ds_mla"}, "--kv-cache-dtype fp8_ds_mla"),
        ({"kv_cache_dtype": "fp8_e5m2", "use_mla": True}, "--kv-cache-dtype fp8_e5m2"),
        ({"kv_cache_dtype": "fp8_ds_mla", "use_mla": True}, "rows of 64"),
        ({"kv_cache_dtype": "float16"}, "float16 with --dtype bfloat16"),
        ({"block_size": 24}, "--block-size 24"),
        ({"use_mla": True, "has_sink": True}, "sinks"),
        ({"use_mla": True, "use_sparse": True}, "sparse attention on the CPU"),
        ({"use_rswa": True}, "R-SWA"),
        ({"use_dcp": True}, "DCP"),
        ({"use_pcp": True, "use_mla": True}, "PCP"),
    ],
)
def test_what_a_layer_needs_is_checked(config, needs, words):
    plain = AttentionSelectorConfig(64, TYPE, "auto", None)
    with refused(words):
        current_platform.get_attn_backend_cls(config.attention_config.backend, plain._replace(**needs))


def test_a_gpu_gets_each_back_end_and_has_its_own_limits(config, monkeypatch):
    def choose(major=9, **needs):
        monkeypatch.setattr(current_platform, "get_device_capability", lambda: SimpleNamespace(major=major))
        needs = AttentionSelectorConfig(576, TYPE, "auto", None)._replace(**needs)
        return current_platform.get_attn_backend_cls(config.attention_config.backend, needs).rpartition(".")[2]

    monkeypatch.setattr(current_platform, "is_cpu", lambda: False)
    with refused("the platform"):
        choose()
    monkeypatch.setattr(current_platform, "is_cuda", lambda: True)
    chosen = choose(), choose(use_mla=True), choose(use_mla=True, use_sparse=True, kv_cache_dtype="fp8_ds_mla")
    assert chosen == ("DenseBackend", "LatentBackend", "SparseBackend")
    with refused("a head size of 640"):
        choose(head_size=640)
    with refused("compute capability"):
        choose(major=7)


@pytest.mark.parametrize(
    ("owner", "name", "words"),
    [
        (lambda config: config.parallel_config, "decode_context_parallel_size", "--decode-context-parallel-size 2"),
        (lambda config: config.attention_config, "hisparse_config", "hisparse_config"),
        (lambda config: config.model_config.hf_text_config, "index_kpool", "index_kpool=2"),
    ],
)
def test_settings_are_checked(config, owner, name, words):
    _refusals.check_settings(config)
    setattr(owner(config), name, 2)
    with refused(words):
        _refusals.check_settings(config)


def test_an_unknown_option_of_a_model_is_not_ignored(config):
    with refused("dual_chunk_attention_config"):
        dense_layer(config, layer_idx=0, dual_chunk_attention_config={"chunk_size": 8})


def test_a_model_that_goes_its_own_way_is_refused(config):
    class OwnLayer(MLAAttention):
        pass

    own_backend = type("Own", (DenseBackend,), {"get_name": staticmethod(lambda: "TRITON_ATTN")})
    layers = config.compilation_config.static_forward_context
    with refused("hands no layer"):
        current_platform.update_block_size_for_backend(config)
    dense_layer(config, attn_backend=own_backend)
    with refused("the model itself chooses TRITON_ATTN"):
        current_platform.update_block_size_for_backend(config)
    layers.clear()
    latent_layer(config, kind=OwnLayer)
    with refused("OwnLayer"):
        current_platform.update_block_size_for_backend(config)


def test_nothing_changes_until_it_is_asked_for(config):
    assert config.scheduler_config.enable_chunked_prefill and config.cache_config.enable_prefix_caching
    config.attention_config.backend = None
    assert get_attn_backend(64, TYPE, "auto").get_name() == "CPU_ATTN"
    assert not [member for member in AttentionBackendEnum if member.is_overridden()]


def python(code, given=b""):
    return subprocess.run([sys.executable, "-c", code], input=given, capture_output=True)


def test_the_name_reaches_a_process_that_has_loaded_no_plugin(config):
    code = "import pickle, sys; assert pickle.load(sys.stdin.buffer).name == 'EXATTN'"
    assert python(code, pickle.dumps(config.attention_config.backend)).returncode == 0


def test_another_release_is_refused_only_when_asked():
    ended = python(
        "import vllm, exattn.vllm; vllm.__version__ = '0.99.1'; exattn.vllm.register()\n"
        "from vllm.config import AttentionConfig\n"
        "print(AttentionConfig.validate_backend_before('cpu_attn').name)\n"
        "AttentionConfig.validate_backend_before('exattn')"
    )
    assert ended.stdout.endswith(b"CPU_ATTN\n")
    assert b"ValueError: vLLM is at 0.99.1, but exattn serves only 0.32" in ended.stderr
