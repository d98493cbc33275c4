"""Takes part where SGLang settles its command line, before it loads a model."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups import choices
from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of, resolved_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

from exattn.sglang._refusals import NAME, check_settings

# SGLang admits these only to a fixed list of its own back ends, those with sinks and windows.
_LISTED_MODELS = ("GptOssForCausalLM", "Exaone4ForCausalLM", "Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
_LISTED_BACKEND = "triton"
_BACKEND_FIELDS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")


def _admit_listed_models(arguments: Any, adjust: Callable[[Any], None]) -> None:
    settings = resolved_view(arguments)
    ours = [field for field in _BACKEND_FIELDS if getattr(settings, field) == NAME]
    if not ours or model_config_of(arguments).hf_config.architectures[0] not in _LISTED_MODELS:
        return adjust(arguments)
    declare_resolution(arguments, NAME, **dict.fromkeys(ours, _LISTED_BACKEND))
    adjust(arguments)
    declare_resolution(arguments, NAME, **dict.fromkeys(ours, NAME))


def _refuse_early(arguments: Any, validate: Callable[[Any], None]) -> None:
    settings = resolved_view(arguments)
    if NAME in attention_backends_of(settings):
        check_settings(settings)
    validate(arguments)


def join_settings() -> None:
    choices.add_deterministic_attention_backend_choices([NAME])
    # A row has the same bits prefilled or decoded, so that mode may keep its prefix cache.
    choices.add_radix_supported_deterministic_attention_backend_choices([NAME])
    register_resolution_hook("handle_model_specific_adjustments")(_admit_listed_models)
    register_resolution_hook("handle_other_validations")(_refuse_early)
