"""Wrote each folder here, with the release of that name on PYTHONPATH. A release stores only what is new in it.

Each file holds its inputs and the results of the release that wrote it. test_stored.py opens them.
"""

import dataclasses
import importlib
import pickle
from functools import partial
from pathlib import Path

import jax
import numpy as np
import torch

import exattn
import exattn.flash_attn

FOLDER = Path(__file__).with_name(exattn.__version__)
RECORD = Path(__file__).parents[2] / "interface" / "record.txt"


def qkv(tokens, size=8):
    return torch.randn(1, tokens, 2, size), torch.randn(1, tokens, 1, size), torch.randn(1, tokens, 1, size)


def public_callables():
    """Of those that the record lists, all that this release has."""
    found = {}
    for name, fact in (line.split(": ", 1) for line in RECORD.read_text().splitlines() if line.startswith("exattn.")):
        if fact.startswith(("function", "class", "result", "from")):
            module, _, attribute = name.rpartition(".")
            owner = exattn.BlockMask if module == "exattn.BlockMask" else importlib.import_module(module)
            if hasattr(owner, attribute):
                found[name] = getattr(owner, attribute)
    return found


def write_pickles():
    inputs = [x.numpy() for x in qkv(200)]
    mask = exattn.BlockMask.from_function(lambda batch, head, i, j: (j <= i) & ((i - j) % 7 != 3), 200, 200)
    explanation = exattn.explain(*[(2, 4096, 16, 128)] * 3, causal=True, device="h100")
    contents = {
        "mask": {"mask": mask, "inputs": inputs, "out": exattn.attention(*inputs, mask=mask)},
        "explanation": {"object": explanation, "fields": dataclasses.asdict(explanation)},
        "functions": public_callables(),
    }
    for name, content in contents.items():
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(content))


def write_model():
    model = torch.nn.Linear(8, 8)
    mask = exattn.BlockMask.from_dense(torch.rand(20, 20) < 0.7)
    model.attends = [
        partial(exattn.attention, mask=mask, softcap=5.0),
        partial(exattn.scaled_dot_product_attention, is_causal=True),
        partial(exattn.flash_attn.flash_attn_func, window_size=(3, 2)),
    ]
    x = torch.randn(1, 20, 2, 8)
    outs = [attend(model(x), x, x).detach() for attend in model.attends]
    torch.save({"model": model, "x": x, "outs": outs}, FOLDER / "model.pt")


def training(q, k, v, bias, sinks):
    options = {"window": (9, None), "softcap": 5.0, "dropout": 0.25, "seed": 2**64 - 3, "return_lse": True}
    near = exattn.attention(q, k, v, causal=True, bias=bias, sinks=sinks, **options)
    return exattn.merge(*zip(near, exattn.attention(q, v, k, return_lse=True), strict=True))


def by_hand(q, k, v):
    out, lse = exattn.attention(q, k, v, causal=True, return_lse=True)
    return exattn.backward(q, q, k, v, out, lse, causal=True)


def decoding(q, k, v, k_cache, v_cache, slots, table, lengths):
    exattn.append(k, v, k_cache, v_cache, slots, k_scale=0.02, v_scale=0.02)
    out = exattn.attention(q, k_cache, v_cache, page_table=table, kv_lengths=lengths, k_scale=0.02, v_scale=0.02)
    return out, *exattn.quantize(q, torch.int8)


def unscaled(q, k, v, k_cache, v_cache, slots, table, lengths):
    """An int8 cache whose one scale the program applies by itself."""
    exattn.append(k * 50, v * 50, k_cache, v_cache, slots)
    return (exattn.attention(q / 50, k_cache, v_cache, page_table=table, kv_lengths=lengths) / 50,)


def scored(q, k, v, table):
    def score(s, batch, head, i, j):
        return torch.tanh(s) * (j % 3 + 1) + table[head, i - j + 20]

    return exattn.attention(q, k, v, causal=True, score=score, return_lse=True)


def sparse(q, codes, scales, tail, indices):
    cache = {"k_scale": scales, "v_scale": scales, "k_gap": 2, "v_gap": 2, "k_tail": tail}
    return exattn.attention(q, codes, codes, **cache, key_indices=indices, key_block=2, return_max=True)


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def write_first_programs():
    caches = (torch.randint(-99, 99, (3, 4, 1, 8), dtype=torch.int8) for _ in "kv")
    step = (*qkv(1), *caches, torch.tensor([[2]]), torch.tensor([[2, 0]]), torch.tensor([7]))
    cases = {
        training: (*qkv(20), torch.randn(20, 20), torch.randn(2)),
        by_hand: qkv(20),
        decoding: step,
        unscaled: step,
    }
    write_programs(cases)


def write_scored_and_sparse_programs():
    cache = torch.randint(-99, 99, (1, 20, 1, 34), dtype=torch.int8), (torch.rand(1, 20, 1, 2) / 50).half()
    step = torch.randn(1, 3, 2, 40), *cache, torch.randn(1, 20, 1, 8), torch.randint(-1, 10, (1, 3, 1, 4))
    write_programs({scored: (*qkv(20), torch.randn(2, 40)), sparse: step})


def write_programs(cases):
    runs = {}
    for function, inputs in cases.items():
        program = torch.export.export(Program(function), tuple(x.clone() for x in inputs))
        for node in (node for module in program.graph_module.modules() for node in module.graph.nodes):
            node.meta.pop("stack_trace", None)  # which names folders of this machine
        torch.export.save(program, FOLDER / f"{function.__name__}.pt2")
        trains = function in (training, scored)
        used = [x.clone().requires_grad_(trains) for x in inputs]
        results = function(*used)
        gradients = torch.autograd.grad(results, used, results) if trains else None
        runs[function.__name__] = {"inputs": inputs, "results": results, "after": used, "gradients": gradients}
    torch.save(runs, FOLDER / "runs.pt")


def write_jax_program():
    def both_passes(q, k, v, bias, seed):
        options = {"causal": True, "window": (9, None), "scale": 0.3, "dropout": 0.25, "seed": seed, "return_lse": True}
        results, pull = jax.vjp(lambda q, k, v, bias: exattn.attention(q, k, v, bias=bias, **options), q, k, v, bias)
        return *results, *pull(results)

    jax.config.update("jax_traceback_in_locations_limit", 0)
    inputs = [x.numpy() for x in (*qkv(20), torch.randn(20, 20))] + [np.array([5, 6], np.uint32)]
    allowed = [jax.export.DisabledSafetyCheck.custom_call("exattn_attention")]
    program = jax.export.export(jax.jit(both_passes), platforms=["cpu"], disabled_checks=allowed)(*inputs)
    results = list(map(np.asarray, jax.jit(both_passes)(*inputs)))
    content = {"program": bytes(program.serialize()), "inputs": inputs, "results": results}
    (FOLDER / "jax.pickle").write_bytes(pickle.dumps(content))


def write_caches():
    q, k, v = qkv(24, 64)
    q, caches = q[:, -2:].clone(), []
    for dtype in (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2):
        for per in ("tensor", "head", "token", 8):
            k8, k_scale = exattn.quantize(k, dtype, per=per, hadamard=True)
            v8, v_scale = exattn.quantize(v, dtype, per=per)
            q8, q_scale = exattn.quantize(q, dtype, hadamard=True)
            cache = {"k": k8, "v": v8, "k_scale": k_scale, "v_scale": v_scale}
            out = exattn.attention(q8.float() * q_scale, **cache, causal=True)
            caches.append({"per": per, "cache": cache, "out": out})

    angles = torch.randn(24, 16)
    rope = {"cos": angles.cos(), "sin": angles.sin(), "positions": torch.arange(24)}
    pages = {name: torch.zeros(3, 8, 1, 64, dtype=torch.int8) for name in "kv"}
    pages |= {f"{name}_scale": torch.zeros(3, 8, 1, 1) for name in "kv"}
    table = torch.tensor([[2, 0, 1]])
    slots = (table[..., None] * 8 + torch.arange(8)).view(1, 24)
    scales = {name: pages[name] for name in ("k_scale", "v_scale")}
    exattn.append(k, v, pages["k"], pages["v"], slots, **rope, **scales, compute_scales=True)
    out = exattn.attention(q, **pages, page_table=table, kv_lengths=torch.tensor([24]), causal=True)
    paged = {"pages": pages, "table": table, "slots": slots, "rope": rope, "out": out}
    torch.save({"inputs": (q, k, v), "quantized": caches, "paged": paged}, FOLDER / "caches.pt")


def write_dropout():
    """The values are the identity, so the output shows which weights were kept."""
    v = torch.eye(40)[None, :, None].expand(2, -1, 2, -1)
    seeds = [0, 1234, 2**64 - 1, torch.tensor([2**40 + 5]), None]
    kept = []
    for seed in seeds:
        torch.manual_seed(7)
        kept.append(exattn.attention(v * 0, v, v, dropout=0.3, seed=seed) != 0)
    torch.save({"seeds": seeds, "kept": kept}, FOLDER / "dropout.pt")


WRITERS = {
    "0.1.0": (write_pickles, write_model, write_first_programs, write_jax_program, write_caches, write_dropout),
    "0.2.0": (write_scored_and_sparse_programs,),
}

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for write in WRITERS[exattn.__version__]:
        torch.manual_seed(0)
        write()
