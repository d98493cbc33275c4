"""A training step of a Llama on packed documents of uneven length, with grouped heads."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import exattn
from bench import cells, peers, steps
from bench.machine import Machine
from bench.peers import Attention


class Sizes(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    mlp_width: int
    vocabulary: int
    documents: tuple[int, ...]


# The GPU's model is four layers of Llama 3.2 1B, with Llama 2's vocabulary.
SIZES = {
    "cpu": Sizes(1, 256, 4, 1, 512, 512, tuple(-(-length // 8) for length in cells.DOCUMENTS)),
    "cuda": Sizes(4, 2048, 32, 8, 8192, 32000, cells.DOCUMENTS),
}
# In training each batch has new lengths, and cuDNN would make a plan for each.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def sdpa_by_document(q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...]) -> Tensor:
    """One mask for all the documents would cost every pair of tokens."""
    documents = zip(*(t[None].split_with_sizes(lengths, 1) for t in (q, k, v)), strict=True)
    with sdpa_kernel(BACKENDS):
        return torch.cat([peers.sdpa(None)(*document, causal=True) for document in documents], 1).squeeze(0)


def sdpa_jagged(q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...], offsets: Tensor) -> Tensor:
    """One call on nested tensors, which cannot have grouped heads."""
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    nest = partial(torch.nested.nested_tensor_from_jagged, min_seqlen=min(lengths), max_seqlen=max(lengths))
    q, k, v = (nest(t, offsets).transpose(1, 2) for t in (q, k, v))
    with sdpa_kernel(BACKENDS):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).values()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


class Layer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        linear, width = partial(nn.Linear, bias=False), sizes.width
        self.head_size = width // sizes.heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        counts = (sizes.heads, sizes.kv_heads, sizes.kv_heads)
        self.projections = nn.ModuleList(linear(width, count * self.head_size) for count in counts)
        self.gate, self.up = linear(width, sizes.mlp_width), linear(width, sizes.mlp_width)
        self.out, self.down = linear(width, width), linear(sizes.mlp_width, width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attention: Attention) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (project(normed).view(len(x), -1, self.head_size) for project in self.projections)
        x = x + self.out(attention(rotate(q, cos, sin), rotate(k, cos, sin), v).flatten(1))
        normed = self.mlp_norm(x)
        change: Tensor = self.down(F.silu(self.gate(normed)) * self.up(normed))
        return x + change


class Llama(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.embed = nn.Embedding(sizes.vocabulary, sizes.width)
        self.layers = nn.ModuleList(Layer(sizes) for _ in range(sizes.layers))
        self.norm, self.head = nn.RMSNorm(sizes.width, 1e-5), nn.Linear(sizes.width, sizes.vocabulary, bias=False)
        positions, half = torch.cat([torch.arange(n) for n in sizes.documents]), sizes.width // sizes.heads // 2
        angles = positions[:, None, None] * 500000.0 ** (-torch.arange(half) / half)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor, labels: Tensor, attention: Attention) -> Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin, attention)
        return F.cross_entropy(self.head(self.norm(x)).float(), labels)


def report(machine: Machine, rounds: int) -> None:
    sizes = SIZES[machine.device]
    with torch.device(machine.device):
        model = Llama(sizes).to(machine.dtype)
        tokens, labels = torch.randint(sizes.vocabulary, (2, sum(sizes.documents)))
        offsets = torch.tensor((0, *sizes.documents)).cumsum(0)
    ways: dict[str, Attention] = {"sdpa": partial(sdpa_by_document, lengths=sizes.documents)}
    if machine.device != "cpu":  # the CPU has no causal kernel for nested tensors
        ways["sdpa jagged"] = partial(sdpa_jagged, lengths=sizes.documents, offsets=offsets)
    ways["exattn"] = partial(exattn.attention, causal=True, cu_seqlens=offsets.int())
    losses = {way: partial(model, tokens, labels, attention) for way, attention in ways.items()}
    steps.train(machine, "packed-llama", f"train {len(tokens)} tokens", model, losses, rounds)
