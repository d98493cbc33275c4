"""A training step of a Swin Transformer: windows of 49 tokens, heads of 32, a trained bias and shifted windows."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import exattn
from bench import peers, steps
from bench.machine import Machine
from bench.peers import Attention

PATCH, WINDOW, HEAD_SIZE, CLASSES = 4, 7, 32, 1000


class Sizes(NamedTuple):
    images: int
    side: int  # in pixels
    width: int  # of the first stage; each later one doubles it and halves the side
    depths: tuple[int, ...]


# The GPU's model is Swin-T, at the batch that each GPU had in its training.
SIZES = {"cpu": Sizes(4, 112, 96, (2, 2)), "cuda": Sizes(128, 224, 96, (2, 2, 6, 2))}


def relative_positions() -> Tensor:
    """For each pair of a window's tokens, its entry in the table of biases."""
    place = (torch.arange(WINDOW)[:, None] * (2 * WINDOW - 1) + torch.arange(WINDOW)).flatten()
    return place[:, None] - place + place[-1]


def shift_mask(side: int, shift: int) -> Tensor:
    """(windows, 1, tokens, tokens), with -inf between tokens that only the roll made neighbours."""
    wrapped = (torch.arange(side) >= side - shift).long().view(-1, WINDOW)
    part = (2 * wrapped[:, None, :, None] + wrapped[:, None]).view(-1, 1, WINDOW**2, 1)
    return torch.where(part == part.mT, 0.0, -torch.inf)


class Block(nn.Module):
    def __init__(self, width: int, side: int, shifted: bool) -> None:
        super().__init__()
        self.shift = WINDOW // 2 if shifted else 0
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, width)
        # A bias on the keys would have no gradient but rounding errors.
        self.projections = nn.ModuleList(nn.Linear(width, width, bias=name != "k") for name in "qkv")
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.table = nn.Parameter(torch.randn(width // HEAD_SIZE, (2 * WINDOW - 1) ** 2))
        self.positions, self.mask = nn.Buffer(relative_positions()), nn.Buffer(shift_mask(side, self.shift))

    def attend(self, windows: Tensor, bias: Tensor, attention: Attention) -> Tensor:
        shape = (-1, WINDOW**2, len(bias), HEAD_SIZE)
        q, k, v = (project(windows).view(shape) for project in self.projections)
        out: Tensor = self.out(attention(q, k, v, bias=bias[None]).reshape(windows.shape))
        return out

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        images, side, _, width = x.shape
        grid, bias = (images, side // WINDOW, WINDOW, side // WINDOW, WINDOW, width), self.table[:, self.positions]
        if self.shift:
            # Each window has a mask of its own. So windows count as heads, and the bias broadcasts over the images.
            windows = self.norm(x).roll((-self.shift, -self.shift), (1, 2)).view(grid).permute(0, 2, 4, 1, 3, 5)
            out = self.attend(windows.contiguous(), (bias + self.mask).flatten(0, 1), attention)
            x = x + out.permute(0, 3, 1, 4, 2, 5).reshape(x.shape).roll((self.shift, self.shift), (1, 2))
        else:
            windows = self.norm(x).view(grid).transpose(2, 3)
            x = x + self.attend(windows.contiguous(), bias, attention).transpose(2, 3).reshape(x.shape)
        change: Tensor = self.mlp(x)
        return x + change


def merge_patches(x: Tensor, factor: int) -> Tensor:
    return x.unflatten(2, (-1, factor)).unflatten(1, (-1, factor)).transpose(2, 3).flatten(3)


class Stage(nn.Module):
    def __init__(self, factor: int, inputs: int, width: int, side: int, depth: int) -> None:
        super().__init__()
        self.factor = factor
        self.embed = nn.Sequential(nn.Linear(factor**2 * inputs, width), nn.LayerNorm(width))
        self.blocks = nn.ModuleList(Block(width, side, n % 2 == 1 and side > WINDOW) for n in range(depth))

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        x = self.embed(merge_patches(x, self.factor))
        for block in self.blocks:
            x = block(x, attention)
        return x


class Swin(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.stages, inputs, side = nn.ModuleList(), 3, sizes.side
        for n, depth in enumerate(sizes.depths):
            factor, width = 2 if n else PATCH, sizes.width << n
            side //= factor
            self.stages.append(Stage(factor, inputs, width, side, depth))
            inputs = width
        self.norm, self.head = nn.LayerNorm(inputs), nn.Linear(inputs, CLASSES)

    def forward(self, x: Tensor, labels: Tensor, attention: Attention) -> Tensor:
        for stage in self.stages:
            x = stage(x, attention)
        return F.cross_entropy(self.head(self.norm(x).mean((1, 2))).float(), labels)


def report(machine: Machine, rounds: int) -> None:
    sizes = SIZES[machine.device]
    with torch.device(machine.device):
        model, labels = Swin(sizes).to(machine.dtype), torch.randint(CLASSES, (sizes.images,))
    images = machine.normal(sizes.images, sizes.side, sizes.side, 3)
    ways = {"sdpa": peers.sdpa(None), "exattn": exattn.attention}
    losses = {way: partial(model, images, labels, attention) for way, attention in ways.items()}
    steps.train(machine, "swin", f"train {sizes.images} images", model, losses, rounds)
