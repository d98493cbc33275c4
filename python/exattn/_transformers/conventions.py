"""Which of Transformers' two conventions a model's masks follow: eager attention's, or sdpa's."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from exattn._transformers.layers import knows_the_interface

# torch.compile then calls the function as it is, where it would trace through a cache.
_untraced: Callable[[Callable[..., bool]], Callable[..., bool]] = torch.compiler.assume_constant_result
_skipping: set[type] = set()


def _subclasses(kind: type[Any]) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


@functools.cache
def _all_support_sdpa(config_type: type) -> bool:
    takers = [model for model in _subclasses(PreTrainedModel) if model.config_class is config_type]
    return any(map(knows_the_interface, takers)) and all(model._supports_sdpa for model in takers)


@_untraced
def takes_sdpa_masks(config_type: type) -> bool:
    """Eager attention's floating mask suits every model, and sdpa's boolean one those that say so."""
    return _all_support_sdpa(config_type)


@_untraced
def note_skip(config_type: type) -> bool:
    """The model was given None for a mask that hides nothing."""
    _skipping.add(config_type)
    return True


@_untraced
def _is_builtin(layer_type: type) -> bool:
    return layer_type.__module__.startswith("transformers.")


@_untraced
def _has_skipped(config_type: type) -> bool:
    return config_type in _skipping


def is_causal_without_mask(layer: object, queries: int, keys: int) -> bool:
    """Eager attention never reads a layer's `is_causal`, so it is missing or wrong in many that do not need it."""
    config_type = type(getattr(layer, "config", None))
    if not getattr(layer, "is_causal", True) or _has_skipped(config_type):
        return False
    return not _is_builtin(type(layer)) or (queries == keys and takes_sdpa_masks(config_type))
