"""What happens when a model is built with exattn, or switched to it."""

import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module
from transformers import PreTrainedModel

from exattn._transformers import choices, documents, sdpa_layers, towers
from exattn._transformers.host import NAME, intercept, is_chosen
from exattn._transformers.layers import is_switchable, knows_the_interface, own_attention


def _with_configs(module: Module, config: Any) -> Iterator[tuple[Module, Any]]:
    config = module.config if isinstance(module, PreTrainedModel) else config
    yield module, config
    for child in module.children():
        yield from _with_configs(child, config)


def _adapt(model: PreTrainedModel) -> set[Module]:
    """Returns the modules for which exattn is chosen."""
    chosen = set()
    for layer, config in _with_configs(model, None):
        sdpa_layers.follow(layer, config._attn_implementation)
        if is_chosen(config):
            chosen.add(layer)
            towers.pack_windows(layer)
            choices.keep_padding(layer)
            if isinstance(layer, PreTrainedModel):
                documents.give_offsets(layer)
    return chosen


def _tell(model: PreTrainedModel, chosen: set[Module], own: list[Module]) -> None:
    """Refuses a model in which nothing can be switched, and names the layers that others keep."""
    kinds = {type(layer) for layer in own}
    sentence = f"attn_implementation is 'exattn', but {type(model).__name__} has attention code of its own"
    sentence += f" in {', '.join(sorted(kind.__name__ for kind in kinds))}, which cannot be switched"
    is_served = model._supports_sdpa or any(map(is_switchable, chosen))
    if kinds and not is_served and not any(map(knows_the_interface, kinds)):
        raise NotImplementedError(f"{sentence}; use 'eager'")
    if kinds:
        warnings.warn(f"{sentence}; those layers keep it", stacklevel=4)


def _before_building(original: Callable[..., str], model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
    implementation = original(model, *args, **kwargs)
    if implementation == NAME:
        sdpa_layers.extend_tables(model)
    return implementation


def _is_part_of_another(model: PreTrainedModel) -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "__init__")
    owners = (frame.f_locals.get("self") for frame in frames)
    return any(isinstance(owner, PreTrainedModel) and owner is not model for owner in owners)


def _after_building(original: Callable[..., None], model: PreTrainedModel) -> None:
    original(model)
    if not _is_part_of_another(model) and (chosen := _adapt(model)):
        _tell(model, chosen, [layer for layer in own_attention(model) if layer in chosen])


def _switch(
    original: Callable[..., None], model: PreTrainedModel, attn_implementation: Any, *args: Any, **kwargs: Any
) -> None:
    before = model.config._attn_implementation
    original(model, attn_implementation, *args, **kwargs)
    chosen = _adapt(model)
    try:
        _tell(model, chosen, [x for x in own_attention(model) if x in chosen or attn_implementation == NAME])
    except NotImplementedError:
        original(model, before)
        raise


def install() -> None:
    intercept(PreTrainedModel, "get_correct_attn_implementation", _before_building)
    intercept(PreTrainedModel, "post_init", _after_building)
    intercept(PreTrainedModel, "set_attn_implementation", _switch)
