"""What exattn cannot serve in vLLM. Each check runs at start-up, and raises one sentence."""

from typing import Any, NoReturn

import torch

import exattn

LARGEST_HEAD_ON_A_GPU = 576
# Other latent layers reach past forward_mha and forward_mqa, into the metadata of vLLM's own back ends.
_LATENT_LAYERS = ("MLAAttention", "DeepseekV32Attention")


def refuse(what: str) -> NoReturn:
    raise ValueError(f"exattn cannot serve {what}.")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_platform(platform: Any, is_sparse: bool) -> None:
    if not (platform.is_cuda() or platform.is_cpu()):
        refuse(f"the platform {platform.device_name}; it needs an NVIDIA GPU or a CPU")
    if is_sparse and platform.is_cpu():
        refuse("sparse attention on the CPU, where vLLM has no indexer")


def check_settings(config: Any) -> None:
    for phase in ("decode", "prefill"):
        if (size := getattr(config.parallel_config, f"{phase}_context_parallel_size")) > 1:
            refuse(f"--{phase}-context-parallel-size {size}; it must be 1")
    if config.attention_config.hisparse_config is not None:
        refuse("hisparse_config, which keeps a part of the cache on the host")
    if (pool := getattr(config.model_config.hf_text_config, "index_kpool", None) or 1) > 1:
        refuse(f"a model with index_kpool={pool}, whose indexer chooses pooled keys")


def check_needs(backend: Any, needs: Any, platform: Any) -> None:
    """`needs` is what vLLM asks of a back end for one layer."""
    cache, dtype = needs.kv_cache_dtype, _name(needs.dtype)
    if not backend.supports_kv_cache_dtype(cache):
        refuse(f"--kv-cache-dtype {cache} in this model; choose from {', '.join(backend.supported_kv_cache_dtypes)}")
    if cache in ("float16", "bfloat16") and dtype not in (cache, "float32"):
        refuse(f"--kv-cache-dtype {cache} with --dtype {dtype}; give both the same type")
    if cache == "fp8_ds_mla" and (dtype, needs.head_size) != ("bfloat16", 576):
        refuse(f"--kv-cache-dtype fp8_ds_mla for rows of {needs.head_size} {dtype}; it holds 576 bfloat16")
    if not backend.supports_block_size(needs.block_size):
        refuse(f"--block-size {needs.block_size}; it must be a multiple of 16")
    if platform.is_cuda() and needs.head_size > LARGEST_HEAD_ON_A_GPU:
        refuse(f"a head size of {needs.head_size} on a GPU; the largest is {LARGEST_HEAD_ON_A_GPU}")
    if reasons := backend.validate_configuration(device_capability=platform.get_device_capability(), **needs._asdict()):
        refuse(f"this model with these settings: {', '.join(reasons)}")


def check_options(**options: object) -> None:
    """A model may hand its back end any keyword, and one that is ignored would change the numbers."""
    for name, value in options.items():
        if value is not None:
            refuse(f"a model whose attention takes {name}")


def check_layers(config: Any, others: tuple[type, ...]) -> None:
    """Some models pick a back end whatever is asked for. `others` are those that the settings chose."""
    served = False
    for name, layer in config.compilation_config.static_forward_context.items():
        if not (hasattr(layer, "impl") and hasattr(layer, "get_attn_backend")):
            continue
        backend = layer.get_attn_backend()
        if backend.get_name() == "EXATTN":
            served = True
            if backend.is_mla() and type(layer).__name__ not in _LATENT_LAYERS:
                refuse(f"{name}, a latent layer of the model's own ({type(layer).__name__})")
        elif not issubclass(backend, others):
            refuse(f"{name}, for which the model itself chooses {backend.get_name()}")
    # A stage of a pipeline may hold no attention.
    if not served and config.parallel_config.pipeline_parallel_size == 1:
        refuse(f"{config.model_config.architecture}, which hands no layer to an attention back end")


def check_device(device: torch.device) -> None:
    """A build without GPU kernels, or a GPU that is too old, would else show only in the first step."""
    row = torch.zeros(1, 1, 1, 64, dtype=torch.bfloat16, device=device)
    exattn.attention(row, row, row)
