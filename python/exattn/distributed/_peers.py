"""Moves tensors between the ranks of a group, whatever its back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_HOST = torch.device("cpu")


class Swap(NamedTuple):
    """Sends a tensor to one rank, and receives one of the same type from another."""

    tensor: Tensor
    destination: int
    shape: Sequence[int]  # of what arrives
    source: int  # this rank if, and only if, the destination is


@dataclass
class Transfer:
    batch: list[dist.P2POp]  # keeps what is sent alive until it has left
    works: list[dist.Work]
    received: list[Tensor]
    device: torch.device

    def wait(self) -> list[Tensor]:
        """On NCCL it is the current stream that waits, not the host."""
        for work in self.works:
            work.wait()
        received = [tensor.to(self.device) for tensor in self.received]
        self.batch, self.works, self.received = [], [], []
        return received


def rank_and_size(group: dist.ProcessGroup | None) -> tuple[int, int]:
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError(f"group does not hold this process, which has rank {dist.get_rank()}; only members may call")
    return rank, dist.get_world_size(group)


class Peers:
    def __init__(self, group: dist.ProcessGroup | None, like: object) -> None:
        """`like` names the device. It may be anything, as a rank with bad arguments must still reach the others."""
        self.rank, self.size = rank_and_size(group)
        self.group = group
        self.device = like.device if isinstance(like, Tensor) else _HOST
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        # Gloo's send and recv read any pointer as the host's.
        self._wire = _HOST if self._backends.get(self.device.type) == "gloo" else self.device

    def check_device(self, name: str) -> None:
        if self.device.type not in self._backends:
            raise ValueError(f"{name} is on {self.device}, but the group carries only {' and '.join(self._backends)}")

    def gather_integers(self, values: list[int]) -> list[list[int]]:
        """Every rank's values, on the host. All must give equally many."""
        if "cpu" in self._backends:
            device = _HOST
        else:
            device = self.device if self.device.type in self._backends else torch.device(next(iter(self._backends)))
        gathered = torch.empty(self.size * len(values), dtype=torch.int64, device=device)
        dist.all_gather_into_tensor(gathered, torch.tensor(values, dtype=torch.int64, device=device), self.group)
        return gathered.view(self.size, -1).tolist()

    def connect(self) -> None:
        """NCCL's first operation needs every rank, but a transfer may leave some out."""
        if self._wire != _HOST and "cpu" in self._backends:  # otherwise gather_integers has been that operation
            dist.all_reduce(torch.zeros(1, device=self._wire), group=self.group)

    def start(self, swaps: Sequence[Swap]) -> Transfer:
        """Posts one batch, which must meet the same batch on each peer: between two ranks, tensors pair in order."""
        batch, received = [], []
        for tensor, destination, shape, source in swaps:
            if destination == self.rank:
                received.append(tensor)
                continue
            received.append(torch.empty(shape, dtype=tensor.dtype, device=self._wire))
            if received[-1].numel():
                batch.append(dist.P2POp(dist.irecv, received[-1], group=self.group, group_peer=source))
            if tensor.numel():
                sent = tensor.resolve_conj().resolve_neg().contiguous().to(self._wire)  # only its memory travels
                batch.append(dist.P2POp(dist.isend, sent, group=self.group, group_peer=destination))
        return Transfer(batch, dist.batch_isend_irecv(batch) if batch else [], received, self.device)

    def all_to_all(self, portions: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Sends portion r to rank r, and returns what each rank sent here."""
        return self.start([Swap(portions[peer], peer, shapes[peer], peer) for peer in range(self.size)]).wait()
