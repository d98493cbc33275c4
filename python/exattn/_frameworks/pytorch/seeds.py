"""Keeps a compiled backward pass from drawing another dropout seed than the forward pass did."""

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils.checkpoint import CheckpointPolicy


def _is_drawn(node: Node) -> bool:
    seen, waiting = {node}, [node]
    while waiting:
        node = waiting.pop()
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            return True
        waiting += set(node.all_input_nodes) - seen
        seen.update(node.all_input_nodes)
    return False


def keep_seed(seed: Tensor) -> None:
    """To save memory, the partitioner repeats any operator that is not marked, even a random one."""
    mode = get_proxy_mode()
    slot = mode and get_proxy_slot(mb_unwrap_functional_tensor(seed), mode.tracer, None)
    if not slot:
        return
    slot.proxy.node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    if torch._functorch.config.activation_memory_budget == 0 and _is_drawn(slot.proxy.node):
        raise NotImplementedError(
            "activation_memory_budget is 0, which saves nothing, so the backward pass would draw another dropout seed; "
            "set it above 0, or draw the seed outside the compiled function"
        )
