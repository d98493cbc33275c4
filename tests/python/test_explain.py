"""What a call says about itself."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import exattn

pytestmark = pytest.mark.unguarded


def test_it_names_a_kernel_and_its_tiles(backend):
    q = torch.empty(1, 1000, 2, 64, dtype=torch.bfloat16, device=backend.device)
    forward, backward = (exattn.explain(q, q, q, causal=True, backward=way) for way in (False, True))
    assert forward.kernel != backward.kernel
    assert min(forward.tile_queries, forward.tile_keys) > 0
    assert backend.name == "cuda" or ("portable" if backend.device == "cuda" else backend.name) in forward.kernel


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_workspace_is_linear_in_the_tokens(backend, backward, masked):
    def workspace(tokens):
        q = torch.empty(1, tokens, 2, 64, dtype=torch.bfloat16, device=backend.device)
        mask = torch.empty(tokens, dtype=torch.bool, device=backend.device) if masked else None
        return exattn.explain(q, q, q, causal=True, mask=mask, backward=backward).workspace_bytes

    few_bytes_a_tile = 8 * 2 * (65536 // 128) ** 2 if masked else 0
    assert workspace(65536) <= 8.1 * workspace(8192) + few_bytes_a_tile + 4096


SHAPES = (2, 300, 8, 64), (2, 900, 2, 64), (2, 900, 2, 32)
ARRAY_OPTIONS = {
    "kv_lengths": ((2,), torch.int32),
    "offset": ((2,), torch.int32),
    "mask": ((300, 900), torch.bool),
    "bias": ((8, 300, 900), torch.float16),
    "sinks": ((8,), torch.float32),
}


@pytest.mark.parametrize("device", [None, "cpu", "h100", "h200"])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("option", [None, *ARRAY_OPTIONS])
def test_shapes_are_explained_like_arrays(device, backward, option):
    common = {"causal": True, "device": device, "backward": backward}
    shaped = {option: ARRAY_OPTIONS[option][0]} if option else {}
    real = {name: torch.empty(shape, dtype=ARRAY_OPTIONS[name][1]) for name, shape in shaped.items()}
    expected = exattn.explain(*(torch.empty(shape, dtype=torch.float16) for shape in SHAPES), **common, **real)
    found = exattn.explain(*SHAPES, dtype=torch.float16, **common, **shaped)
    assert (found.kernel, found.operations, found.least_bytes) == (
        expected.kernel,
        expected.operations,
        expected.least_bytes,
    )
    assert found.assumes_values == (option in ("kv_lengths", "offset", "mask"))
    assert device in (None, "cpu") or found == expected  # on the CPU, PyTorch may have other threads


@pytest.mark.parametrize("queries", [1, 2000])
def test_equal_shapes_of_k_and_v_are_not_taken_for_latent_attention(queries):
    shapes = (1, queries, 4, 512), (1, 2000, 4, 512), (1, 2000, 4, 512)
    arrays = (torch.empty(shape, dtype=torch.bfloat16) for shape in shapes)
    assert exattn.explain(*shapes, device="h100") == exattn.explain(*arrays, device="h100")


def test_a_packed_latent_call_may_have_no_sequences():
    k, offsets = torch.empty(0, 1, 576, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int32)
    assert exattn.explain(k, k, k[..., :512], cu_seqlens=offsets, device="h100").operations == 0


@pytest.mark.parametrize("heads", [3, 5, 20])
def test_the_capacity_of_a_cache_does_not_split_a_prefill(heads):
    def explained(capacity):
        cache = (1, capacity, 1, 128)
        return exattn.explain((1, 3000, heads, 128), cache, cache, kv_lengths=(1,), causal=True, device="h100")

    assert len({explained(capacity).workspace_bytes for capacity in (3000, 2**14, 2**22)}) == 1


def test_a_named_gpu_is_planned_like_the_real_one(backend):
    if backend.name != "cuda" or not (name := torch.cuda.get_device_name().split()[1].lower()).endswith("00"):
        pytest.skip("it needs an H100 or an H200")
    q = torch.empty(1, 4096, 8, 128, dtype=torch.bfloat16, device="cuda")
    real, named = (exattn.explain(q, q, q, causal=True, device=device) for device in (None, name))
    assert (real.kernel, real.l2_bytes) == (named.kernel, named.l2_bytes)
    assert 0.5 < real.memory_seconds / named.memory_seconds < 2  # cards for PCIe have slower memory


def test_decoding_moves_the_cache_once():
    def decode(**options):
        pool = (2048, 16, 8, 128)
        return exattn.explain(
            (4, 1, 32, 128), pool, pool, page_table=(4, 512), kv_lengths=(4,), device="h100", **options
        )

    cache, rest = 4 * 8192 * 8 * 2 * 128, 2 * 4 * 32 * 128 * 2
    wide, narrow = decode(), decode(kv_dtype=np.int8, k_scale=0.5, v_scale=(8, 1))
    assert (wide.memory_bytes, narrow.memory_bytes) == (2 * cache + rest, cache + rest)
    assert wide.limit == narrow.limit == "memory"
    assert wide.splits > 1
    assert decode(batch_invariant=True).splits == 4  # its segments


def test_the_results_that_are_asked_for_count():
    q = torch.empty(1, 100, 2, 8, dtype=torch.bfloat16)
    plain, wide = exattn.explain(q, q, q), exattn.explain(q, q, q, out=q.float(), return_lse=True)
    assert wide.least_bytes - plain.least_bytes == 100 * 2 * (8 * 2 + 4)


def test_packed_sequences_count_as_equal():
    packed = exattn.explain(*[(4096, 8, 64)] * 3, cu_seqlens=(5,), causal=True, device="h100")
    batched = exattn.explain(*[(4, 1024, 8, 64)] * 3, causal=True, device="h100")
    assert (packed.operations, packed.memory_bytes) == (batched.operations, batched.memory_bytes)
    assert "packed sequences as equal" in str(packed)


def test_the_table_needs_no_framework():
    program = """
import exattn, sys
print(exattn.explain(*[(1, 65536, 16, 128)] * 3, causal=True, device="h100"))
assert not {"numpy", "torch", "jax"} & sys.modules.keys()"""
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert [line.split()[0] for line in lines[2:]] == ["arithmetic", "L2", "memory", "least", "standard"]
    assert lines[2].split()[1:3] == ["17.6", "TFLOP"]
    assert lines[2].endswith("the limit")
    assert lines[5].split()[1:3] == ["1.07", "GB"]


@pytest.mark.parametrize("shape", [(0, 5, 2, 8), (1, 0, 2, 8), (1, 2**30 - 1, 1, 8)])
@pytest.mark.parametrize("device", ["cpu", "h200"])
@pytest.mark.parametrize("backward", [False, True])
def test_empty_and_vast_problems_print(shape, device, backward):
    plan = exattn.explain(shape, shape, shape, device=device, backward=backward)
    assert plan.operations == pytest.approx(shape[0] * shape[1] ** 2 * shape[2] * 8 * (10 if backward else 4))
    assert "nan" not in str(plan)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"device": "a100"}, ValueError, 'device is "a100"'),
        ({"device": torch.device("cpu")}, TypeError, "device must be a name"),
        ({"device": "h100", "v": (2, 900, 2, 577)}, NotImplementedError, "v has head size 577"),
        ({"dtype": "float64"}, TypeError, "q has type float64"),
        ({"k": (2, 900, 3, 64)}, ValueError, "k has|v has"),
        ({"q": (2, -300, 8, 64)}, ValueError, "q has"),
        ({"q": (2, 300.0, 8, 64)}, TypeError, "q is"),
        ({"q": (2, 2**70, 8, 64)}, TypeError, "q is"),
        ({"q": (1,) * 9}, ValueError, "q has"),
        ({"v": np.empty(SHAPES[2])}, TypeError, "v must be a shape"),
        ({"mask": exattn.BlockMask.from_blocks(np.ones((3, 8), bool), 128)}, TypeError, "mask must be a shape"),
        ({"q": np.empty(SHAPES[0]), "dtype": "float32"}, ValueError, "dtype"),
        ({"casual": True}, TypeError, "casual"),
    ],
)
def test_bad_input(changes, error, words):
    with pytest.raises(error, match=words):
        exattn.explain(**dict(zip("qkv", SHAPES, strict=True)) | changes)
