"""Older models pick a class of layer from a table, by the name of the attention. Their sdpa class serves exattn."""

import functools
import sys
from typing import Any, Never

import torch
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from exattn._sdpa import scaled_dot_product_attention
from exattn._transformers.host import NAME


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = func is torch.nn.functional.scaled_dot_product_attention
        return (scaled_dot_product_attention if is_attention else func)(*args, **kwargs or {})


class SdpaLayer(Module):
    """Stands before a layer that calls PyTorch's attention."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _Redirect():
            return super().forward(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_layer, (type(self).__bases__[1],), self.__getstate__()


@functools.cache
def _on_exattn(kind: type) -> type:
    return type(kind.__name__, (SdpaLayer, kind), {"__module__": kind.__module__})


def _new_layer(kind: type) -> object:
    return object.__new__(_on_exattn(kind))


@functools.cache
def _tables(file: str) -> list[dict[str, Any]]:
    values = getattr(sys.modules.get(file), "__dict__", {}).values()
    return [
        x for x in values if type(x) is dict and isinstance(x.get("eager"), type) and issubclass(x["eager"], Module)
    ]


def _refuse(kind: type, *args: Any, **kwargs: Any) -> Never:
    raise NotImplementedError(
        f"attn_implementation is 'exattn', but {kind.__name__} has attention code of its own, "
        "which cannot be switched; use 'eager'"
    )


def extend_tables(model: Module) -> None:
    """Comes before the model makes its layers, where a missing name would be a bare KeyError."""
    for kind in type(model).__mro__:
        for table in _tables(kind.__module__):
            eager, sdpa = table["eager"], table.get("sdpa", table["eager"])
            table[NAME] = functools.partial(_refuse, eager) if sdpa is eager else _on_exattn(sdpa)


def follow(layer: Module, implementation: str) -> None:
    """Switches to or from exattn. Transformers leaves such a layer as it was built."""
    if implementation == NAME or isinstance(layer, SdpaLayer):
        for table in _tables(type(layer).__module__):
            eager, sdpa = table["eager"], table.get("sdpa", table["eager"])
            if sdpa is not eager and type(layer) in (eager, sdpa, _on_exattn(sdpa)):
                layer.__class__ = _on_exattn(sdpa) if implementation == NAME else table.get(implementation, sdpa)
