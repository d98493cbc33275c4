"""What the three back ends declare to vLLM alike."""

from typing import Any, ClassVar

import torch
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder, MultipleOf

from exattn.vllm._name import NAME
from exattn.vllm._step import Step


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return 64

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability is None or bool(capability.major >= 8)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True


class Builder(AttentionMetadataBuilder):
    supports_draft_decode_metadata_update = True

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """A step holds only the engine's own buffers, so nothing goes stale between drafts."""


def step_of(common: Any) -> Step:
    tensors = common.query_start_loc, common.seq_lens, common.block_table_tensor, common.slot_mapping
    return Step(common.num_actual_tokens, *tensors, causal=common.causal)


def is_rehearsal() -> bool:
    """A drafter warms up without a step and with every slot at 0, and exattn refuses two tokens for one slot."""
    if not is_forward_context_available() or get_forward_context().attn_metadata is not None:
        return False
    return not (current_platform.is_cuda() and torch.cuda.is_current_stream_capturing())  # that will meet real slots
