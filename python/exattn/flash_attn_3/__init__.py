"""Stands in for FlashAttention-3's flash_attn_interface, on the CPU too."""

from exattn._frameworks.base import require

require("torch", __name__)

from exattn.flash_attn_3.flash_attn_interface import (
    _flash_attn_backward,  # noqa: F401
    _flash_attn_forward,  # noqa: F401
    flash_attn_combine,
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
__version__ = "3.0.0"  # the version whose interface this is
