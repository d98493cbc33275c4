"""Exact attention that never writes the queries x keys matrix to memory, for PyTorch, JAX, NumPy and CuPy."""

from exattn._block_mask import BlockMask
from exattn._encoding import append, quantize
from exattn._explain import Explanation, explain
from exattn._flash import replace_flash_attn
from exattn._flex_attention import flex_attention
from exattn._interface import attention, backward, check, merge
from exattn._native import VERSION as _VERSION
from exattn._sdpa import replace_sdpa, scaled_dot_product_attention
from exattn._spare import get_spare_multiprocessors, set_spare_multiprocessors

__all__ = [
    "BlockMask",
    "Explanation",
    "append",
    "attention",
    "backward",
    "check",
    "explain",
    "flex_attention",
    "get_spare_multiprocessors",
    "merge",
    "quantize",
    "replace_flash_attn",
    "replace_sdpa",
    "scaled_dot_product_attention",
    "set_spare_multiprocessors",
]
__version__ = _VERSION
