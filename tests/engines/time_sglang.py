"""A step of 32 layers through the back end for SGLang, beside the bare calls. It needs no SGLang.

Run it from the repository's root: PYTHONPATH=build/python:. python tests/engines/time_sglang.py
"""

import statistics
from functools import partial
from types import SimpleNamespace

import torch

import exattn
from bench.machine import Cpu, Gpu
from exattn.sglang._layer import attend_to_cache, cache_of
from exattn.sglang._step import make_step

LAYERS, ROUNDS = 32, 7
SHAPES = {"cpu": (2, 256, 64, 4096), "cuda": (64, 4096, 512, 32768)}  # requests, keys, a chunk's tokens, the context
LAYER = SimpleNamespace(attn_type=SimpleNamespace(value="decoder"), scaling=0.08, logit_cap=0, sliding_window_size=-1)


def contenders(machine, page_size, chunk):
    """The last request has `chunk` tokens, and the others one. The table is as wide as in a graph."""
    (requests, keys, _, context), device = SHAPES[machine.device], machine.device
    table = 1 + torch.randperm(requests * keys // page_size, device=device).view(requests, -1)
    slots = (table[..., None] * page_size + torch.arange(page_size, device=device)).flatten(1)
    req_to_token = torch.nn.functional.pad(slots, (0, context - keys)).int()
    counts = torch.tensor([1] * (requests - 1) + [chunk], device=device)
    batch = SimpleNamespace(
        req_pool_indices=torch.arange(requests, device=device),
        seq_lens=torch.full_like(counts, keys),
        extend_seq_lens=counts,
        out_cache_loc=slots[torch.arange(keys, device=device) >= keys - counts[:, None]],
    )
    buffers = machine.normal(2, requests * keys + page_size, 8, 128).unbind()
    pools = [buffer.view(-1, page_size, 8, 128) for buffer in buffers]
    q, k, v = machine.normal(len(batch.out_cache_loc), 48, 128).split([32, 8, 8], 1)
    outs = machine.normal(2, *q.shape).unbind()
    options = {"page_table": req_to_token[:, ::page_size] // page_size, "kv_lengths": batch.seq_lens, "scale": 0.08}
    if chunk > 1:
        options |= {"q": q, "out": outs[0], "cu_seqlens": torch.nn.functional.pad(counts.cumsum(0), (1, 0))}
    else:
        options |= {"q": q[:, None], "out": outs[0][:, None]}

    def bare():
        for _ in range(LAYERS):
            exattn.append(k, v, *pools, batch.out_cache_loc)
            exattn.attention(k=pools[0], v=pools[1], causal=True, **options)
        return outs[:1]

    def through():
        step = make_step(batch, req_to_token, page_size, decodes=chunk == 1)
        for _ in range(LAYERS):
            attend_to_cache(LAYER, step, cache_of(*buffers, page_size, LAYER), q, k, v, outs[1])
        return outs[1:]

    return bare, through


if __name__ == "__main__":
    machine = Gpu("cuda", torch.bfloat16) if torch.cuda.is_available() else Cpu("cpu", torch.bfloat16)
    print(machine)
    for chunk in (1, SHAPES[machine.device][2]):
        for page_size in (1, 64):
            calls = contenders(machine, page_size, chunk)
            if not torch.equal(*(call()[0] for call in calls)):
                raise SystemExit("the back end does not agree with the bare calls")
            timers = [machine.timer(partial(lambda call: call, call)) for call in calls]
            turns = [[1e3 * timer.turn() for timer in timers] for _ in range(ROUNDS)]
            bare, through = map(statistics.median, zip(*turns, strict=True))
            label = f"{'decode' if chunk == 1 else 'mixed'}, pages of {page_size}"
            print(f"{label:20} bare {bare:7.2f} ms, back end {through:7.2f} ms {through / bare - 1:+6.1%}")
