"""PyTorch's scaled_dot_product_attention. Importing this module does not import PyTorch."""

import contextlib
from collections.abc import Iterator
from typing import Any

from exattn._frameworks.base import Array, require


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """torch.nn.functional.scaled_dot_product_attention, with its shapes, broadcasting and top-left causal mask."""
    import exattn._sdpa.arguments as arguments

    arguments.refuse_context_parallel()
    return arguments.attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


@contextlib.contextmanager
def replace_sdpa() -> Iterator[None]:
    """While it is open, exattn takes every call of PyTorch's scaled_dot_product_attention that it can serve."""
    require("torch", "exattn.replace_sdpa")
    from exattn._sdpa.replacement import block

    with block():
        yield
