"""Towers for images and sound attend within windows: in one packed call, if they take exattn for FlashAttention."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from exattn._transformers.host import intercept, is_chosen
from exattn._transformers.layers import methods_of

_QUESTION = "is_flash_attention_requested"
_configs: set[type] = set()


def _answer(original: Callable[..., bool], config: object = None, *rest: Any, **keywords: Any) -> bool:
    """Only towers are told so. Elsewhere the answer would drop masks, or fall back to sdpa."""
    return (type(config) in _configs and is_chosen(config)) or original(config, *rest, **keywords)


@functools.cache
def _take_question(file: str) -> None:
    if hasattr(sys.modules.get(file), _QUESTION):
        intercept(sys.modules[file], _QUESTION, _answer)


@functools.cache
def _files_that_pack(kind: type) -> list[str]:
    """Those of the methods that ask the question, and pass the offsets of packed sequences by keyword."""
    askers = (method for method in methods_of(kind) if _QUESTION in method.__code__.co_names)
    return [
        method.__module__
        for method in askers
        if any(type(names) is tuple and "cu_seq_lens_q" in names for names in method.__code__.co_consts)
    ]


def pack_windows(layer: Any) -> None:
    kind: type = type(layer)
    for file in _files_that_pack(kind) if hasattr(layer, "config") else ():
        _configs.add(type(layer.config))
        _take_question(file)
