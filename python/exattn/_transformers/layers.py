"""Tells the attention layers that ask Transformers for their function from those with code of their own."""

import functools
import inspect
import re
import sys
from collections.abc import Iterator
from types import FunctionType

from torch.nn import Module
from transformers import AttentionInterface, PreTrainedModel

from exattn._transformers.sdpa_layers import SdpaLayer

_NO_SOFTMAX = re.compile("(Linear|Delta|Lightning|Deformable)Attention|AttentionBias")


def methods_of(kind: type) -> Iterator[FunctionType]:
    bases = (base for base in kind.__mro__ if base not in PreTrainedModel.__mro__)
    methods = (inspect.unwrap(x) for base in bases for x in vars(base).values() if inspect.isfunction(x))
    return (method for method in methods if inspect.isfunction(method))


def is_switchable(layer: Module) -> bool:
    kind: type = type(layer)
    return _asks_for_its_function(kind)


@functools.cache
def _asks_for_its_function(kind: type) -> bool:
    names = (name for method in methods_of(kind) for name in method.__code__.co_names)
    return issubclass(kind, SdpaLayer) or "ALL_ATTENTION_FUNCTIONS" in names


def knows_the_interface(kind: type) -> bool:
    """Whether the class's file holds the registry of attention functions, which it may reach in a way of its own."""
    names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    return any(type(value) is AttentionInterface for value in names.values())


def own_attention(module: Module) -> Iterator[Module]:
    """The outermost layers that are named for attention, and hold nothing switchable."""
    name = type(module).__name__
    if "Attention" not in name or isinstance(module, PreTrainedModel):
        for child in () if is_switchable(module) else module.children():
            yield from own_attention(child)
    elif not _NO_SOFTMAX.search(name) and not any(map(is_switchable, module.modules())):
        yield module
