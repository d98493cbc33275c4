"""PyTorch's flex_attention. Importing this module does not import PyTorch."""

from collections.abc import Callable, Mapping
from typing import Any

from exattn._frameworks.base import Array


def flex_attention(
    query: Array,
    key: Array,
    value: Array,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """torch.nn.attention.flex_attention.flex_attention, with its BlockMask and its results, but without compiling.

    `kernel_options` tune PyTorch's kernels, and change nothing here.
    """
    import exattn._flex_attention.arguments as arguments

    return arguments.attend(query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, return_aux)
