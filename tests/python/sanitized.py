"""Every family of GPU kernels, also on hostile lengths, for compute-sanitizer to watch.

    compute-sanitizer --tool memcheck --error-exitcode 1 python sanitized.py

Each tensor has an allocation of its own and no guard zone, so that the tool sees the first byte outside it.
With EXATTN_GPU=sm_80 it runs the portable kernels.
"""

import os

import torch

import cases
import exattn
import serving
from backends import collect_reports
from cases import Case
from checking import run
from serving import NO_PAGES, Serving, latent
from test_hostile_lengths import BAD_LENGTHS, BAD_OFFSETS, ROWS
from test_lopsided import LOPSIDED
from test_options import TOGETHER

PADDED = Case(ROWS, causal=True, q_lengths=(ROWS, 200), kv_lengths=(ROWS, 200))
PACKED = Case(packed=(100, 100, 100), packed_keys=(100, 100, 100), causal=True)
CACHE = Serving(keys=960, kv_lengths=(960, 500), page=16)
BYTES = {"types": "-/e4m3/int8", "scales": "-/token/head"}
SERVING = [
    *(CACHE.but(size=size, queries=queries) for size in (64, 128, 256) for queries in (1, 20, 200)),
    *(CACHE.but(size=128, queries=queries, **BYTES) for queries in (1, 20, 200)),
    *(CACHE.but(size=size, queries=300, page=None, types="e4m3/e4m3/e4m3") for size in (64, 128, 256)),
    *(CACHE.but(size=61, queries=queries, **types) for queries in (1, 200) for types in ({}, BYTES)),
    CACHE.but(heads=16, kv_heads=8, softcap=5.0, mask="qk"),
    latent(keys=960, kv_lengths=(960, 500), page=16),
]


def on_gpu(values):
    return torch.tensor(values, device="cuda")


def train():
    for case in [*TOGETHER, *LOPSIDED, Case(ROWS, softcap=5.0), Case(ROWS, dropout=0.1), Case(ROWS, size=512)]:
        run(cases.build(case, torch.bfloat16, "cuda"))
    for size in (64, 128, 192):
        run(cases.build(TOGETHER[0].but(size=size), torch.float32, "cuda"))
    for case, names, hostile in (
        (PADDED, ("q_lengths", "kv_lengths"), BAD_LENGTHS),
        (PACKED, ("cu_seqlens", "cu_seqlens_k"), BAD_OFFSETS),
    ):
        for size in (64, 128, 256):
            call = cases.build(case.but(size=size), torch.bfloat16, "cuda")
            good = call.options
            for call.options in [good, *(good | {name: on_gpu(values)} for name in names for values in hostile)]:
                run(call)


def serve():
    for case in SERVING:
        request = serving.build(case, torch.bfloat16, "cuda")
        for lengths in (case.kv_lengths, *BAD_LENGTHS):
            request.run(kv_lengths=on_gpu(lengths))
        if case.page:
            request.run(page_table=on_gpu(NO_PAGES)[request.arguments["page_table"] % len(NO_PAGES)])


def support():
    q = torch.randn(2, ROWS, 2, 64, dtype=torch.bfloat16, device="cuda")
    out, lse = exattn.attention(q, q, q, return_lse=True)
    exattn.merge([out, out], [lse, lse])
    exattn.quantize(q, torch.int8, hadamard=True)
    for slots in ((0, 2 * ROWS - 1), (2 * ROWS, -2), *BAD_LENGTHS):
        exattn.append(q[0, :2], q[0, :2], q.clone(), q.clone(), on_gpu(slots))


if __name__ == "__main__":
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    collect_reports(setattr)
    for part in (train, serve, support):
        part()
        torch.cuda.synchronize()
        print(part.__name__, "ran", flush=True)
