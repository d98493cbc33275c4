"""What the back end cannot serve. Each stops SGLang at start-up, since going on would give other numbers."""

import re
from typing import Any, NoReturn

NAME = "exattn"
SERIES, FIRST_PATCH = "1.0", 1

# For each setting, the values that are served.
_SETTINGS: dict[str, tuple[object, ...]] = {
    "device": ("cuda", "cpu"),
    "kv_cache_dtype": ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2"),
    "speculative_algorithm": (None,),
    "dllm_algorithm": (None,),
    "training_free_loop": (None,),
    "dcp_size": (1,),
    "attn_cp_size": (1,),
    "enable_prefill_cp": (False,),
    "enable_kv_cache_sharding": (False,),
    "enable_unified_memory": (False,),
    "enable_page_major_kv_layout": (False,),
    "enable_hisparse": (False,),
    "enable_mis": (False,),
    "enable_two_batch_overlap": (False,),
    "enable_torch_compile": (False,),
    "prefill_only_disable_kv_cache": (False,),
}
# Subclasses of these keep scales, indices or other layouts beside the rows.
_POOLS = ("MHATokenToKVPool", "MLATokenToKVPool", "SWAKVPool", "HybridLinearKVPool")


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"exattn cannot serve {what}; choose another --attention-backend")


def is_served(release: str) -> bool:
    found = re.match(rf"{re.escape(SERIES)}\.(\d+)", release)
    return found is not None and int(found[1]) >= FIRST_PATCH


def check_release(release: str) -> None:
    if not is_served(release):
        refuse(f"SGLang {release}, only {SERIES}.{FIRST_PATCH} and later releases of {SERIES}")


def check_settings(settings: Any) -> None:
    for name, served in _SETTINGS.items():
        value = getattr(settings, name)
        if value not in served:
            refuse(f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}"))


def check_model(runner: Any) -> None:
    model, config = type(runner.model).__name__, runner.model_config
    if config.is_encoder_decoder:
        refuse(f"{model}, which has cross-attention")
    if config.is_multimodal and hasattr(runner.model, "prepare_attn_masks"):
        refuse(f"{model} with images, whose masks SGLang hands only to its own back ends")
    if hasattr(runner.model, "is_prefill_aware_swa") and runner.model.is_prefill_aware_swa():
        refuse(f"{model}, whose window keeps the whole prompt")


def check_pool(pool: Any) -> None:
    if type(pool).__name__ not in _POOLS:
        refuse(f"a cache of the kind {type(pool).__name__}")
    if getattr(pool, "is_quantized_kv_cache", False):
        refuse(f"a cache that {type(pool.quant_method).__name__} quantizes")
    if getattr(pool, "kv_cache_layout", "nhd") not in ("nhd", "hnd"):
        refuse(f"a cache in the layout {pool.kv_cache_layout}")


def check_latent(settings: Any, has_eight_bits: bool, backends: tuple[str, str]) -> None:
    if settings.cuda_graph_config.prefill.backend == "full":  # its capture would fix the way that needs no prefix
        refuse("a latent model with --cuda-graph-backend-prefill full")
    if has_eight_bits and set(backends) != {NAME}:  # back ends disagree on whether such a cache is scaled
        refuse("an 8-bit latent cache that it shares with a second back end")


def check_layer(name: str, layer: Any) -> None:
    features = {
        "cross-attention": layer.is_cross_attention,
        f"attention of the type {layer.attn_type.value}": layer.attn_type.value not in ("decoder", "encoder_only"),
        "chunked local attention": layer.use_irope,
        "a window that is anchored at the start": layer.window_anchor_at_start,
        "a temperature that follows the position": layer.xai_temperature_len > 0,
        f"the position encoding {layer.pos_encoding_mode}": layer.pos_encoding_mode != "NONE",
        f"a cap by {layer.logit_capping_method}": layer.logit_cap and layer.logit_capping_method != "tanh",
        f"an output in {layer.out_dtype}": layer.out_dtype is not None,
    }
    for feature, is_used in features.items():
        if is_used:
            refuse(f"{name}, which has {feature}")


def check_arguments(arguments: dict[str, Any]) -> None:
    """A model shows these only in a call, and SGLang makes the first while it warms up."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            refuse(f"a model that passes {name} to its attention")
