"""Registers `torch.ops.exattn`, which torch.compile, torch.export, vmap and tensor subclasses see.

The first call with tensors does that too. Import this before loading an exported program that holds these operators.
"""

import exattn._frameworks.pytorch.framework  # noqa: F401 (which registers them)

__all__: list[str] = []
