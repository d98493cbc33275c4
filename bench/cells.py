"""The problems on which exattn races its peers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import exattn
from bench import peers
from bench.machine import Machine
from bench.peers import Attention


class Cell(NamedTuple):
    name: str
    operations: float  # of the forward pass, counting only the pairs that are visible
    inputs: list[Tensor]
    contenders: Callable[[], dict[str, Attention]]
    apart: float = 0.0  # how far a right result lies from a peer's
    tolerance: float | None = None  # of that distance; default: by the machine's type
    bytes_read: int = 0  # if given, the cell is rated by these and not by its operations
    without: str = ""  # "forward" or "backward", if that pass is not to be raced


# batch, queries, keys, heads, key heads, head size, value size, causal
Shape = tuple[int, int, int, int, int, int, int, bool]
# batch, tokens, heads, key heads, head size, causal
SHAPES = {
    "cpu": [
        (2, 512, 12, 12, 64, False),
        (8, 197, 12, 12, 64, False),
        (1, 1024, 12, 12, 64, True),
        (1, 2048, 4, 4, 128, False),
        (1, 2048, 8, 2, 128, True),
        (1, 4096, 3, 1, 64, True),
    ],
    "cuda": [
        *(
            (16384 // tokens, tokens, 2048 // size, 2048 // size, size, causal)
            for size in (64, 128, 256)
            for causal in (False, True)
            for tokens in (1024, 4096, 16384)
        ),
        (2, 8192, 32, 8, 128, True),
        (1, 65536, 4, 1, 128, True),
    ],
}
# tokens, heads and head size of the cells with options
OPTION_SHAPES = {"cpu": (4096, 4, 64), "cuda": (16384, 16, 128)}
DOCUMENTS = (5003, 37, 2911, 812, 129, 1500, 64, 3333, 700, 255, 1, 1639)  # 16,384 tokens


def given(others: dict[str, Attention], **options: Any) -> Callable[[], dict[str, Attention]]:
    return lambda: {name: partial(f, **options) for name, f in (others | {"exattn": exattn.attention}).items()}


def is_causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def plain(machine: Machine) -> Iterator[Cell]:
    for batch, tokens, heads, kv_heads, size, causal in SHAPES[machine.device]:
        yield Cell(
            f"d{size} {'causal' if causal else 'full'} n{tokens} h{heads}/{kv_heads}",
            4 * batch * heads * tokens**2 * size / (1 + causal),
            [machine.normal(batch, tokens, count, size) for count in (heads, kv_heads, kv_heads)],
            given(peers.fastest(machine.device), causal=causal),
        )


def plain_and_sharp(machine: Machine) -> Iterator[Cell]:
    """Also with scores as a trained model has them, wide and with a sink: a fast softmax must not need mild ones."""
    yield from plain(machine)
    if machine.device == "cpu":
        return
    for name in ("bfloat16", "float16"):
        q, k, v = (machine.normal(4, 4096, 16, 128, dtype=getattr(torch, name)) * spread for spread in (3, 1, 1))
        q[..., 0], k[:, 0, :, 0] = 4, 40
        contenders = given(peers.fastest(machine.device), causal=True)
        yield Cell(f"d128 causal n4096 sharp {name}", 2 * q.numel() * 4096, [q, k, v], contenders)


def of_shape(machine: Machine, name: str, shape: Shape, others: dict[str, Attention], dtype: Any = None) -> Cell:
    batch, queries, keys, heads, kv_heads, size, value_size, causal = shape
    if machine.device == "cpu":
        batch, queries, keys, dtype = min(batch, 4), min(queries, 1024), min(keys, 1024), None
    rows = ((queries, heads, size), (keys, kv_heads, size), (keys, kv_heads, value_size))
    operations = 2 * batch * heads * queries * keys * (size + value_size) / (1 + causal)
    inputs = [machine.normal(batch, *row, dtype=dtype) for row in rows]
    return Cell(name, operations, inputs, given(others, causal=causal))


def shapes(machine: Machine) -> Iterator[Cell]:
    """What other models than language models bring, and sizes that are no power of two."""
    fastest, efficient = peers.fastest(machine.device), peers.pytorch(machine.device, "efficient")
    yield of_shape(machine, "vision n197 d64", (256, 197, 197, 12, 12, 64, 64, False), fastest, torch.float16)
    yield of_shape(machine, "diffusion n4429 d72", (2, 4429, 4429, 16, 16, 72, 72, False), fastest)
    yield of_shape(machine, "cross 4096x77 d64", (16, 4096, 77, 10, 10, 64, 64, False), fastest, torch.float16)
    unequal = peers.pytorch(machine.device, "cudnn") | peers.fa3(machine.device)
    yield of_shape(machine, "latent d192/128", (2, 4096, 4096, 16, 16, 192, 128, True), unequal)
    yield of_shape(machine, "wide d512", (4, 4096, 4096, 4, 4, 512, 512, False), efficient)
    yield of_shape(machine, "float32 d128", (1, 4096, 4096, 16, 16, 128, 128, False), efficient, torch.float32)


def lopsided(machine: Machine) -> Iterator[Cell]:
    """One sequence whose tiles are too few for a GPU."""
    for name, shape in {
        "one head n4096": (1, 4096, 4096, 1, 1, 128, 128, False),
        "one head n16384 causal": (1, 16384, 16384, 1, 1, 128, 128, True),
        "h8/1 n2048 causal": (1, 2048, 2048, 8, 1, 128, 128, True),
        "cross 16384x77 h10": (1, 16384, 77, 10, 10, 64, 64, False),
    }.items():
        yield of_shape(machine, name, shape, peers.fastest(machine.device))


def dense_form(machine: Machine, visible: Callable[..., Tensor]) -> Tensor:
    index = torch.arange(OPTION_SHAPES[machine.device][0], device=machine.device)
    return visible(0, 0, index[:, None], index)[None, None]


def documents(machine: Machine) -> tuple[Tensor, Callable[..., Tensor]]:
    """Twelve causal documents: their offsets, and which pairs are visible."""
    tokens = OPTION_SHAPES[machine.device][0]
    offsets = torch.tensor((0, *DOCUMENTS), device=machine.device).cumsum(0) * tokens // sum(DOCUMENTS)
    document = torch.repeat_interleave(offsets.diff())
    return offsets.int(), lambda b, h, i, j: (j <= i) & (document[i] == document[j])


def masked(
    machine: Machine, name: str, visible: Callable[..., Tensor], contenders: Callable[[], dict[str, Attention]]
) -> Cell:
    tokens, heads, size = OPTION_SHAPES[machine.device]
    pairs = int(dense_form(machine, visible).sum())
    return Cell(name, 4 * pairs * heads * size, [machine.normal(1, tokens, heads, size) for _ in "qkv"], contenders)


def general_peer(machine: Machine, visible: Callable[..., Tensor]) -> dict[str, Attention]:
    """PyTorch's best way to any pattern of keys."""
    if machine.device == "cpu":
        return {"torch": partial(peers.sdpa(None), mask=dense_form(machine, visible))}
    return {"flex": peers.flex(visible, OPTION_SHAPES["cuda"][0], "cuda")}


def window(machine: Machine) -> Cell:
    width = OPTION_SHAPES[machine.device][0] // 16

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (i - j <= width)

    others = peers.fa3(machine.device, window_size=(width, 0))
    others["exattn"] = partial(exattn.attention, window=(width, 0))
    return masked(machine, f"window {width}", visible, lambda: general_peer(machine, visible) | others)


def packed_documents(machine: Machine) -> Cell:
    offsets, visible = documents(machine)
    packed = peers.packed_fa3(machine.device, offsets.diff().tolist(), peers.CAUSAL)
    packed["exattn"] = partial(exattn.attention, cu_seqlens=offsets, causal=True)
    others = {name: peers.batched(attention) for name, attention in packed.items()}
    return masked(machine, "packed documents", visible, lambda: general_peer(machine, visible) | others)


def masks(machine: Machine) -> Iterator[Cell]:
    yield window(machine)
    yield packed_documents(machine)
    device, (tokens, heads, size) = machine.device, OPTION_SHAPES[machine.device]
    length = tokens // 4
    q, k, v = (machine.normal(4, length, heads, size) for _ in "qkv")
    operations = 4 * q.numel() * length

    def capped() -> dict[str, Attention]:
        if device == "cpu":
            return given({"standard": peers.standard}, causal=True, softcap=30.0)()
        flex = partial(peers.flex(is_causal, length, device), score=lambda s, b, h, i, j: 30 * torch.tanh(s / 30))
        return {"flex": flex} | given(peers.fa3(device), causal=True, softcap=30.0)()

    yield Cell("softcap causal", operations / 2, [q * 4, k, v], capped)  # mild scores never feel the cap
    bias = machine.normal(1, heads, length, length)
    yield Cell("bias", operations, [q, k, v], given(peers.pytorch(device, "cudnn", "efficient"), bias=bias))
    # Two draws of a 10% dropout lie 0.45 apart, and no dropout at all 0.32 from either.
    yield Cell("dropout", operations, [q, k, v], given(peers.pytorch(device, "cudnn", "fa2"), dropout=0.1), apart=0.45)


def dense_mask(machine: Machine) -> Iterator[Cell]:
    """A group of its own: its peers are so slow that it would hide any other cell in a mean."""
    _, visible = documents(machine)
    contenders = given(peers.pytorch(machine.device, "cudnn", "efficient"), mask=dense_form(machine, visible))
    yield masked(machine, "documents as a dense mask", visible, contenders)
