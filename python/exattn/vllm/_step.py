"""What one step of the engine tells its layers. vLLM reads and sets these fields, so they have its names."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Step:
    """Its tensors are the engine's own buffers, so a captured graph sees each later step."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool | Tensor = True  # or one flag for each request
    # The first and last key of the image that each token belongs to, or -1.
    mm_prefix_query_range_tensor: Tensor | None = None

    def places(self) -> tuple[Tensor, Tensor]:
        """Each token's request and position, without waiting for the device. Padding gets any that are harmless."""
        ends = self.query_start_loc[1:]
        tokens = torch.arange(self.num_actual_tokens, dtype=ends.dtype, device=ends.device)
        requests = torch.searchsorted(ends, tokens, right=True).clamp_(max=len(ends) - 1)
        return requests, tokens + (self.seq_lens - ends)[requests]


def first_rows(tensor: Tensor, count: int) -> Tensor:
    """A slice costs the host more than this test, and most steps have no padding."""
    return tensor if tensor.shape[0] == count else tensor[:count]
