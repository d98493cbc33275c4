"""PyTorch: framework.py takes a call, and the other modules make the operators in `torch.ops.exattn`."""

from exattn._frameworks.base import require

require("torch", "exattn")
