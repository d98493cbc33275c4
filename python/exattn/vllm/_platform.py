"""Three methods of vLLM's platform, which do as before unless EXATTN is asked for.

A registered name is not enough: it stands for one class where we have three, and the CPU's platform ignores it.
"""

from typing import Any

from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from exattn import __version__
from exattn.vllm import _refusals

logger = init_logger("vllm.exattn")  # vLLM prints only its own loggers


def _choose(needs: Any) -> str:
    kind = "Sparse" if needs.use_sparse else "Latent" if needs.use_mla else "Dense"
    path = f"exattn.vllm._{'dense' if kind == 'Dense' else 'latent'}_backend.{kind}Backend"
    _refusals.check_platform(current_platform, needs.use_sparse)
    _refusals.check_needs(resolve_obj_by_qualname(path), needs, current_platform)
    logger.info_once("Using exattn %s for %s attention.", __version__, kind.lower())
    return path


def install(ours: Any) -> None:
    platform, others = current_platform, set()
    stock_choose, stock_adjust = platform.get_attn_backend_cls, platform.check_and_update_config
    stock_after_loading = platform.update_block_size_for_backend

    def choose(selected_backend: Any, attn_selector_config: Any, *more: Any, **keywords: Any) -> Any:
        if selected_backend is ours:
            return _choose(attn_selector_config)
        path = stock_choose(selected_backend, attn_selector_config, *more, **keywords)
        others.add(path)  # a draft model, or a kind of layer, may have a back end of its own
        return path

    def adjust(config: Any) -> None:
        scheduler, cache = config.scheduler_config, config.cache_config
        asked = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
        stock_adjust(config)
        if config.attention_config.backend is ours and config.model_config is not None:
            _refusals.check_settings(config)
            if platform.is_cpu() and config.model_config.use_mla:  # switched off for the sake of vLLM's own kernel
                scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = asked

    def after_loading(config: Any) -> None:
        if config.attention_config.backend is ours:
            _refusals.check_layers(config, tuple(map(resolve_obj_by_qualname, others)))
            _refusals.check_device(config.device_config.device)
        stock_after_loading(config)

    platform.get_attn_backend_cls = choose
    platform.check_and_update_config = adjust
    platform.update_block_size_for_backend = after_loading
