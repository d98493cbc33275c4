"""One layer's step through the back end for vLLM, beside the bare calls of `append` and `attention`."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import exattn
from bench.machine import Call, Machine
from exattn.vllm._dense import DenseLayer
from exattn.vllm._latent import LatentLayer, SparseLayer
from exattn.vllm._latent_step import absorbed
from exattn.vllm._step import Step

SHAPES = {"cpu": (4, 1024, 128, 256), "cuda": (64, 4096, 512, 2048)}  # requests, keys, a chunk's tokens, chosen keys
PAGE = 64


def step_of(machine: Machine, chunk: int = 1) -> tuple[Step, dict[str, Any]]:
    """The last request has `chunk` tokens, and the others one. Also returns the step as keywords."""
    requests, keys, *_ = SHAPES[machine.device]
    counts = torch.tensor([1] * (requests - 1) + [chunk], device=machine.device)
    table = torch.randperm(requests * keys // PAGE, device=machine.device).view(requests, -1)
    slots = (table[..., None] * PAGE + torch.arange(PAGE, device=machine.device)).flatten(1)
    new = torch.arange(keys, device=machine.device) >= keys - counts[:, None]
    offsets, lengths = F.pad(counts.cumsum(0), (1, 0)).int(), torch.full_like(counts, keys).int()
    step = Step(requests - 1 + chunk, offsets, lengths, table.int(), slots[new])
    return step, {"cu_seqlens": offsets, "page_table": step.block_table, "kv_lengths": lengths, "scale": 0.08}


def dense(machine: Machine, chunk: int = 1, kind: str = "auto") -> tuple[Call, Call]:
    step, options = step_of(machine, chunk)
    cache = machine.normal(step.block_table.numel(), 8, PAGE, 256).to(
        torch.float8_e4m3fn if kind == "fp8" else machine.dtype
    )
    q, k, v = machine.normal(step.num_actual_tokens, 48, 128).split([32, 8, 8], 1)
    outs, pools = machine.normal(2, *q.shape).unbind(), cache.transpose(1, 2).chunk(2, -1)
    scale = torch.ones((), device=machine.device)
    layer, owner = DenseLayer(128, 0.08, kv_cache_dtype=kind), SimpleNamespace(_k_scale=scale, _v_scale=scale)
    scales: dict[str, Any] = {"k_scale": scale, "v_scale": scale} if kind == "fp8" else {}

    def bare() -> Sequence[Tensor]:
        exattn.append(k, v, pools[0], pools[1], step.slot_mapping, **scales)
        return [exattn.attention(q, pools[0], pools[1], causal=True, out=outs[0], **options, **scales)]

    def through() -> Sequence[Tensor]:
        layer.do_kv_cache_update(owner, k, v, cache, step.slot_mapping)
        return [layer.forward(owner, q, k, v, cache, step, outs[1])]

    return bare, through


def latent(machine: Machine, is_sparse: bool = False) -> tuple[Call, Call]:
    """vLLM hands over each query in two parts, which the back end must join. The bare call gets it whole."""
    (step, options), (tokens, keys, _, chosen) = step_of(machine), SHAPES[machine.device]
    pool, q = machine.normal(step.block_table.numel(), PAGE, 1, 576), machine.normal(tokens, 128, 576)
    rows, values, cache, plan = machine.normal(tokens, 1, 576), pool[..., :512], pool.squeeze(2), absorbed(step)
    parts, new = (q[..., :512].contiguous(), q[..., 384:].contiguous()[..., 128:]), (rows[:, 0, :512], rows[..., 512:])
    owner = SimpleNamespace(_k_scale=None)
    layer = (SparseLayer if is_sparse else LatentLayer)(0.08, 512, lambda rows: [rows])
    if isinstance(layer, SparseLayer):
        layer.topk_indices_buffer = torch.rand(tokens, keys, device=machine.device).topk(chosen).indices.int()
        options["key_indices"] = layer.topk_indices_buffer[:, None]

    def bare() -> Sequence[Tensor]:
        exattn.append(rows, None, pool, None, step.slot_mapping)
        return [exattn.attention(q, pool, values, causal=not is_sparse, **options)]

    def through() -> Sequence[Tensor]:
        layer.do_kv_cache_update(*new, cache, step.slot_mapping, "auto", owner._k_scale)
        return [layer.forward_mqa(parts, cache, plan, owner)[0]]

    return bare, through


def report(machine: Machine, rounds: int) -> None:
    """On a GPU the first figures are a graph's, and the eager ones count the host's work too."""
    requests, keys, chunk, chosen = SHAPES[machine.device]
    cells: dict[str, Callable[[Machine], tuple[Call, Call]]] = {
        "decode h32/8": dense,
        "decode h32/8 e4m3": partial(dense, kind="fp8"),
        f"mixed q{chunk} h32/8": partial(dense, chunk=chunk),
        "latent h128": latent,
        f"sparse {chosen} h128": partial(latent, is_sparse=True),
    }
    for name, make in cells.items():
        bare, through = make(machine)
        if not torch.equal(bare()[0], through()[0]):
            raise SystemExit(f"engine: {name} does not agree with the bare calls")
        timers = [machine.timer(partial(lambda call: call, call)) for call in (bare, through)]
        ways = {"": [timer.turn for timer in timers]}
        if machine.device == "cuda":
            ways["eager "] = [partial(machine.wall_seconds, call, 40) for call in (bare, through)]
        figures = []
        for way, clocks in ways.items():
            turns = [[1e6 * clock() for clock in clocks] for _ in range(rounds)]
            first, second = map(statistics.median, zip(*turns, strict=True))
            figures.append(f"{way}bare {first:7.1f} us, back end {second:7.1f} us {second / first - 1:+6.1%}")
        print(f"{name:20} b{requests} n{keys}", *figures, sep="  ", flush=True)
