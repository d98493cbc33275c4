"""Every source and loader of the GPU kernels, also on bad lengths, pages and indices, for compute-sanitizer to watch.

    compute-sanitizer --tool memcheck --error-exitcode 1 python sanitized.py [SHARD SHARDS]

Each tensor has an allocation of its own and no guard zone, so that the tool sees the first byte outside it.
With EXATTN_GPU=sm_80 it runs the portable kernels. test_sanitized.py checks what each job reaches.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

import cases
import checking
import exattn
import score_cases
import serving
import test_blockwise_scales as blockwise
import test_derivatives as derivatives
from backends import collect_reports
from cases import Case
from score_cases import Scored, ScoredServing
from serving import NO_PAGES, Serving, latent
from test_hostile_lengths import BAD_LENGTHS, BAD_OFFSETS, ROWS
from test_options import EVERYTHING


def hostile_options(options):
    """The good ones, and then each list with bad values in turn."""
    yield options
    bad = dict.fromkeys(("q_lengths", "kv_lengths"), BAD_LENGTHS[::2]) | {"page_table": [NO_PAGES]}
    bad |= dict.fromkeys(("cu_seqlens", "cu_seqlens_k"), BAD_OFFSETS[::2]) | {"key_indices": [(*NO_PAGES, ROWS, 0)]}
    for name, good in options.items():
        for values in bad.get(name, ()):
            repeated = torch.tensor(values)[torch.arange(good.numel()) % len(values)]
            yield options | {name: repeated.view(good.shape).to(good.device)}


def training(run):
    def work(case, dtype, device):
        call = cases.build(case, dtype, device)
        good = call.options
        for call.options in hostile_options(good):
            run(call, case)
        call.options = good
        if "bias" in good:  # such rows are counted again
            good["bias"][..., :3, :] = -1e9
        call.v[..., 40 % call.v.shape[-3], :, 0] = torch.nan  # those that do not see it are rescued
        run(call, case)

    return work


@training
def train(call, case):
    if isinstance(case, Scored):
        score_cases.run(call, case.function)
    else:
        checking.run(call)


@training
def move(call, _):
    function, inputs = derivatives.exattn_of(call), derivatives.inputs_of(call)
    derivatives.forward_over_reverse(function, inputs, derivatives.direction_of(call), (call.d_out, call.d_lse))


def serve(case, dtype, device, unused_pages=0):
    request = (blockwise if isinstance(case, blockwise.Blockwise) else serving).build(case, dtype, device)
    if isinstance(case, ScoredServing):
        request.arguments["score"] = score_cases.bound_to(case.function, score_cases.Tensors(device, trained=False))
    if unused_pages:
        request.arguments["page_table"] = F.pad(request.arguments["page_table"], (0, unused_pages), value=-1)
    for options in hostile_options(request.arguments):
        request.run(**options)


# A plan takes the table's width as a sign of long sequences, so small ones can stand in for those.
serve_as_if_long = partial(serve, unused_pages=1000)


def support(_, dtype, device):
    q = torch.randn(2, ROWS, 2, 64).to(device, dtype)
    out, lse = exattn.attention(q, q, q, return_lse=True, return_max=True)[:2]
    exattn.merge([out, out], [lse, lse])
    exattn.quantize(q, torch.int8, hadamard=True)
    for slots in ((0, 2 * ROWS - 1), *(((2 * ROWS, -2), *BAD_LENGTHS) if q.is_cuda else ())):
        exattn.append(q[0, :2], q[0, :2], q.clone(), q.clone(), torch.tensor(slots, device=device))


class Job(NamedTuple):
    work: Callable
    case: Case
    reaches: str  # patterns, each in the name of a main kernel on an H100, which ends in "split" if it splits
    dtype: torch.dtype = torch.bfloat16


PADDED = Case(ROWS, causal=True, q_lengths=(ROWS, 200), kv_lengths=(ROWS, 200))
PACKED = Case(packed=(100, 100, 100), packed_keys=(100, 100, 100), causal=True)
OPTIONS = PADDED.but(**EVERYTHING, mask="b1qk", bias="hqk")
SHORT = Case(49, batch=2, heads=3, causal=True, q_lengths=(49, 5), kv_lengths=(49, 30))
TALL, DEEP = Case(2500, 200, batch=1, kv_heads=1), Case(200, 4200, batch=1, heads=1, causal=True)
SCORED, MOVED = Scored(150, 270, causal=True), Case(150, 270, causal=True, kv_lengths=(270, 99), d_lse=True)
PICKS = Case(40, ROWS, heads=4, kv_heads=2, indices=70, causal=True, kv_lengths=(ROWS, 200))
CACHE = Serving(keys=960, kv_lengths=(960, 500), page=16, causal=True)
MIXED = Serving(packed=(60, *[1] * 40), packed_keys=(300, *range(40)), size=128, page=16, causal=True)
LATENT = latent(keys=960, kv_lengths=(960, 500), page=16, heads=16)
BYTES, FP8 = {"types": "-/e4m3/int8", "scales": "-/token/head"}, {"types": "e4m3/e4m3/e4m3"}
F16, F32 = torch.float16, torch.float32

JOBS = [
    *(
        Job(train, case.but(size=size), f"hopper_forward.*d{size} hopper_backward.*d{size}")
        for case in (PADDED, PACKED, OPTIONS)
        for size in (64, 128, 256)
    ),
    Job(train, PACKED.but(size=96), "forward.*d96 fused.*d96", F16),
    Job(train, PADDED.but(size=192, value_size=128), "forward.*d192 backward.*d192"),
    Job(train, PACKED.but(mask="hqk", tiled=True, key_range="chunks", strides="odd"), "forward.*masked fused.*masked"),
    Job(train, Case(ROWS, softcap=5.0, buffers="float32"), "forward.*capped fused.*capped"),
    Job(train, Case(ROWS, size=128, dropout=0.1), "forward.*dropped fused.*dropped", F16),
    Job(train, Case(200, 320, bias="hqk", narrow=True), "forward.*biased"),
    Job(serve, Serving(ROWS, ROWS, bias="qk", holes=True), "forward.*general"),
    Job(train, Case(ROWS, size=512, batch=1, causal=True), "hopper_forward.*d512"),
    Job(train, PACKED.but(size=512), "backward"),
    *(Job(train, PACKED.but(size=size, deterministic=False), "backward_fused") for size in (64, 128)),
    Job(train, OPTIONS.but(size=328, value_size=400), "portable_decode portable_backward"),
    *(Job(train, OPTIONS.but(size=size), "portable_forward portable_backward", F32) for size in (64, 128, 192)),
    Job(train, Case(130, batch=5, heads=16, causal=True, mask="qk"), "forward"),  # more tiles than CTAs
    # Short sequences, also among longer ones.
    *(Job(train, SHORT.but(size=size, bias="hqk"), "short_forward short_backward") for size in (32, 64, 128)),
    Job(train, Case(packed=(3, 0, 90), causal=True), "short_forward short_backward", F16),
    # Split sweeps, copies of dQ, and a bias's gradient in slices.
    Job(train, TALL, "backward_fused.*split"),
    Job(train, TALL.but(size=256), "backward_keys.*split"),
    Job(train, DEEP.but(size=128, sinks=True), "hopper_forward.*split"),
    Job(train, DEEP.but(queries=70, keys=9000, mask="qk"), "hopper_forward.*split"),
    Job(train, Case(100, batch=40, heads=1, size=32, bias="qk"), "backward_fused"),
    # Score functions, with their tables' gradients.
    *(Job(train, SCORED.but(size=size, function="distance"), "forward.*formed fused.*formed") for size in (64, 128)),
    Job(train, SCORED.but(function="forget_gate", packed=(100, 100, 100)), "forward.*formed fused.*formed"),
    Job(train, SCORED.but(function="every_term", bias="qk"), "forward.*scored fused.*scored"),
    *(Job(train, SCORED.but(size=size, function="every_lookup"), f"hopper.*d{size}_scored") for size in (128, 256)),
    Job(train, SCORED.but(function="every_lookup"), "portable_forward.*scored portable_backward.*scored", F32),
    Job(train, SCORED.but(queries=20, function="every_term", indices=70), "decode_index.*scored indexed.*scored"),
    Job(serve, ScoredServing(keys=960, kv_lengths=(960, 500), page=16, function="distance"), "hopper_forward.*formed"),
    # `explain` does not take tangents.
    *(Job(move, MOVED.but(size=size, bias="hqk"), "") for size in (64, 128, 192)),
    Job(move, PACKED, "", F16),
    # Key indices.
    Job(train, PICKS.but(size=128), "hopper_decode_index backward_indexed"),
    Job(train, PICKS.but(indices=9, key_block=16), "portable_decode_index backward_indexed", F32),
    Job(serve, CACHE.but(indices=70, size=256, **BYTES), "hopper_decode_index"),
    # Decoding.
    *(Job(serve, CACHE.but(size=size), "decode_thin_direct.*split") for size in (64, 128)),
    Job(serve, CACHE.but(size=128, **BYTES), "decode_thin_byte"),
    Job(serve, CACHE.but(softcap=5.0, mask="qk", **FP8), "decode_thin_byte.*general"),
    *(Job(serve, CACHE.but(size=size, queries=12, page=3), "decode_gather") for size in (64, 128, 256)),
    Job(serve, CACHE.but(size=61, **BYTES), "decode_gather.*general"),
    Job(serve, blockwise.Blockwise(kv_lengths=(ROWS, 77), page=16, tail=16), "portable_decode"),
    Job(serve_as_if_long, MIXED.but(**BYTES), "decode_thin"),  # and the forward kernel, for the chunk
    # Latent attention.
    Job(serve, LATENT, "latent_gather"),
    Job(serve, LATENT.but(indices=70, softcap=5.0), "latent_index"),
    Job(serve, LATENT.but(types="-/e4m3/e4m3", scales="-/token/token"), "latent_thin_byte"),
    Job(serve, blockwise.BYTES_656.but(kv_lengths=(ROWS, 77)), "latent_thin_byte"),
    Job(serve, blockwise.BYTES_656.but(indices=70), "latent_thin_index"),
    Job(serve, blockwise.BYTES_656.but(heads=64, kv_lengths=(ROWS, 77)), "latent_gather"),
    # Prefill over a cache: pages by TMA, gathered, and staged.
    *(Job(serve, CACHE.but(size=size, queries=200), f"forward_bf16_d{size}") for size in (64, 128, 256)),
    Job(serve, CACHE.but(queries=200, size=128, page=3), "forward_gather"),
    Job(serve, CACHE.but(queries=200, size=61, **BYTES), "forward_gather.*general"),
    Job(serve, CACHE.but(keys=9000, kv_lengths=(9000, 500), invariant=True), "forward.*general.*split"),
    Job(
        serve_as_if_long, CACHE.but(queries=400, size=128, **BYTES), "forward_gather"
    ),  # and the sweep over staged keys
    # FP8 tensor cores.
    *(Job(serve, CACHE.but(size=size, queries=200, **FP8), "forward_fp8_f16") for size in (64, 128, 256)),
    *(Job(serve, CACHE.but(size=size, queries=200, types="e4m3/e4m3/-"), "fp8_scores") for size in (64, 128, 256)),
    Job(serve, Serving(600, 600, size=128, batch=1, **FP8), "fp8_scores_f16"),
    Job(support, Case(), ""),
]

if __name__ == "__main__":
    shard, shards = map(int, sys.argv[1:] or (0, 1))
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    collect_reports(setattr)
    for job in JOBS[shard::shards]:
        start = time.monotonic()
        job.work(job.case, job.dtype, "cuda")
        torch.cuda.synchronize()
        print(f"{time.monotonic() - start:5.1f} s  {job.case}", flush=True)
