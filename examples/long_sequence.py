"""Checks a million tokens against float64. Under torchrun, it then splits a layer's sequence among the processes.

python examples/long_sequence.py
torchrun --standalone --nproc-per-node 2 examples/long_sequence.py
"""

import argparse
import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

import exattn
import exattn.distributed

HEADS, HEAD_SIZE = 4, 64
WIDTH = HEADS * HEAD_SIZE


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.sinks = nn.Parameter(torch.zeros(HEADS))

    def forward(self, x: Tensor, attention: Callable[..., Tensor]) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda):
            q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_SIZE)).unbind(2)
            y: Tensor = self.mix(attention(q, k, v, causal=True, sinks=self.sinks).flatten(2))
        return y


def check_a_million_tokens(device: torch.device) -> None:
    """Terms of one sign make a long sum drift, and more so once a sink has made it large. A CPU takes the last rows."""
    tokens, checked = 2**20, 16
    q = torch.randn(1, tokens if device.type == "cuda" else checked, 1, 32, device=device).half()
    k, v = torch.randn(2, 1, tokens, 1, 32, device=device).half()
    q[..., 0], k[..., 0], v = 4, 0, v + 1
    visible = torch.ones(checked, tokens, dtype=torch.bool, device=device).tril(tokens - checked)
    for name, first_key in (("values with a mean", 0), ("behind a sink", 20)):
        k[:, 0, :, 0] = first_key
        out = exattn.attention(q, k, v, causal=True)[0, -checked:, 0]
        scores = q[0, -checked:, 0].double() @ k[0, :, 0].double().T / 32**0.5
        exact = scores.where(visible, -torch.inf).softmax(-1) @ v[0, :, 0].double()
        steps = float((out - exact).abs().max() / exact.abs().max() / torch.finfo(out.dtype).eps)
        print(f"{tokens:,} tokens, {name}: off by {steps:.2f} rounding steps")
        if not steps <= 2:
            raise SystemExit("that is more than 2")


def join_group() -> torch.device:
    """NCCL needs a GPU for each process. Over gloo they can share one."""
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    backend = "nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo"
    dist.init_process_group(backend, timeout=timedelta(minutes=2))
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=4096, help="of the sequence that is split")
    parser.add_argument("--method", choices=("ring", "ulysses"), default="ring")
    settings = parser.parse_args()
    if os.environ.get("RANK", "0") == "0":
        check_a_million_tokens(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    if "LOCAL_RANK" not in os.environ:
        return
    device = join_group()

    torch.manual_seed(0)  # the same weights and data on every rank
    layer, (x, target) = Layer().to(device), torch.randn(2, 1, settings.tokens, WIDTH).to(device)
    weights = list(layer.parameters())

    y = layer(exattn.distributed.shard(x), partial(exattn.distributed.attention, method=settings.method))
    loss = (y - exattn.distributed.shard(target)).square().sum() / target.numel()
    gradients = torch.autograd.grad(loss, weights)
    for share in (loss := loss.detach(), *gradients):
        dist.all_reduce(share)

    if dist.get_rank() == 0:
        whole_loss = (layer(x, exattn.attention) - target).square().mean()
        pairs = zip(gradients, torch.autograd.grad(whole_loss, weights), strict=True)
        gap = max(float((ours - whole).norm() / whole.norm()) for ours, whole in pairs)
        print(f"loss on {dist.get_world_size()} ranks: {loss:.6f}")
        print(f"loss on one device: {whole_loss:.6f}")
        print(f"largest relative difference of a gradient: {gap:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
