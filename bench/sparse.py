"""Keys that each token chooses, over a latent cache, as in DeepSeek's sparse attention."""

import torch

import exattn
from bench.machine import Machine

SHAPES = {"cpu": (64, 512, 4096, 128), "cuda": (4096, 2048, 32768, 128)}  # queries, keys named by each, keys, heads
SIZE, VALUE_SIZE = 576, 512


def report(machine: Machine, rounds: int) -> None:
    """Rates count two products for each named pair in the forward pass, and five in the backward pass."""
    queries, count, keys, heads = SHAPES[machine.device]
    q, k = machine.normal(1, queries, heads, SIZE), machine.normal(1, keys, 1, SIZE)
    d_out, v = machine.normal(1, queries, heads, VALUE_SIZE), k[..., :VALUE_SIZE]
    indices = torch.rand(1, queries, 1, keys, device=machine.device).topk(count).indices.int()
    out, lse = exattn.attention(q, k, v, key_indices=indices, return_lse=True)
    seconds, _ = machine.race(
        {
            "forward": lambda: lambda: [exattn.attention(q, k, v, key_indices=indices)],
            "backward": lambda: lambda: exattn.backward(d_out, q, k, v, out, lse, key_indices=indices),
        },
        rounds,
    )
    columns, (unit, per_unit) = {"forward": SIZE + VALUE_SIZE, "backward": 3 * SIZE + 2 * VALUE_SIZE}, machine.rate_unit
    for name, time in seconds.items():
        rate = 2 * queries * count * heads * columns[name] / time / per_unit
        print(f"{name:8} q{queries} {count} of n{keys} h{heads} {time * 1e3:9.2f} ms {rate:7.1f} {unit}", flush=True)
    if len(seconds) < len(columns):
        raise SystemExit("sparse: exattn did not run both passes")
