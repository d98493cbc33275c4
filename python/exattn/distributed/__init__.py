"""Attention over a sequence that is split among the ranks of a torch.distributed group."""

from exattn._frameworks.base import require

require("torch", __name__)

from exattn.distributed._interface import attention, shard, unshard  # noqa: E402

__all__ = ["attention", "shard", "unshard"]
