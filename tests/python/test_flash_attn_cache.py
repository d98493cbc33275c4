"""The caches of exattn.flash_attn and exattn.flash_attn_3: their types, their ends, and bad values."""

from functools import partial

import pytest
import torch

import reference
from adapters import Allocations, assert_within_bound, working_type
from checking import integers, normal
from exattn import _native, flash_attn, flash_attn_3
from exattn.flash_attn.flash_attn_interface import _flash_attn_varlen_forward
from exattn.flash_attn.layers.rotary import apply_rotary_emb

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]
each_interface = pytest.mark.parametrize("interface", [flash_attn, flash_attn_3], ids=["2", "3"])
F32, F16, BF16, E4M3, INT8 = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int8


def assert_right(out, *inputs, **options):
    plain, exact = (reference.attention(*(x.to(t) for x in inputs), **options)[0] for t in (out.dtype, torch.float64))
    assert_within_bound("out", out, plain, exact)


@each_interface
@pytest.mark.parametrize(
    ("name", "types"),
    [
        ("v_cache", (F16, F16, INT8, F16)),
        ("v_cache", (F16, F16, E4M3, F16)),
        ("v_cache", (F16, F16, BF16, F16)),
        ("k_cache", (BF16, F16, F16, F16)),
        ("k_cache", (BF16, E4M3, E4M3, BF16)),
        ("k_cache", (INT8, INT8, INT8, INT8)),
        ("k", (E4M3, E4M3, E4M3, BF16)),
        ("k", (F16, F16, F16, INT8)),
    ],
    ids=str,
)
def test_mixed_types_are_refused_before_the_cache_is_written(backend, interface, name, types):
    q, k_cache, v_cache, new = (
        torch.full((1, rows, 2, 16), value, device=backend.device).to(dtype)
        for (rows, value), dtype in zip(((2, 1.0), (8, 0.0), (8, 0.0), (2, 1.0)), types, strict=True)
    )
    with pytest.raises(TypeError, match=f"^{name} has type torch"):
        interface.flash_attn_with_kvcache(q, k_cache, v_cache, new, new, cache_seqlens=0)
    assert not (k_cache.float().any() or v_cache.float().any())


@each_interface
@pytest.mark.parametrize("types", [(F16, F16, F16), (BF16, F16, F16), (BF16, F32, BF16), (F32, F16, BF16)], ids=str)
def test_autocast_does_not_copy_the_cache(backend, interface, types):
    (q,), caches = normal(backend, types[0], (1, 1, 2, 16)), normal(backend, types[1], *[(1, 4096, 2, 16)] * 2)
    with torch.autocast(backend.device, BF16), Allocations() as allocations:
        out = interface.flash_attn_with_kvcache(q, *caches, q, q, cache_seqlens=9)
    assert allocations.largest < caches[0].nbytes / 4 and out.dtype == types[2]
    assert torch.equal(caches[0][:, 9:10], q.to(types[1]))
    assert_right(out, q, *(x[:, :10] for x in caches))


@each_interface
@pytest.mark.parametrize(
    ("message", "length", "rows"),
    [("cache_seqlens and the new keys come to 9", 7, 8), ("cache_seqlens is 9", 9, 8), ("rotary_cos has 5 rows", 4, 5)],
)
def test_a_length_that_the_host_knows_is_refused_at_once(backend, interface, message, length, rows):
    new, cache, table = normal(backend, working_type(backend), (1, 2, 2, 16), (1, 8, 2, 16), (rows, 8))
    caches = cache.clone(), cache.clone()
    with pytest.raises(ValueError, match=f"^{message}"):
        interface.flash_attn_with_kvcache(
            new, *caches, new, new, rotary_cos=table, rotary_sin=table, cache_seqlens=length
        )
    assert all(torch.equal(x, cache) for x in caches)


BAD_VALUES = {
    "a full cache": ("cache_seqlens", {"cache_seqlens": [7, 2]}),
    "a negative length": ("cache_seqlens", {"cache_seqlens": [-1, 2]}),
    "a negative row": ("cache_batch_idx", {"cache_batch_idx": [-1, 1]}),
    "a row past the cache": ("cache_batch_idx", {"cache_batch_idx": [2, 1]}),
    "a row past the table": ("cache_batch_idx", {"cache_batch_idx": [2, 1], "block_table": [[0], [1]]}),
    "negative padding": ("cache_leftpad", {"cache_leftpad": [-1, 0]}),
    "padding past the keys": ("cache_leftpad", {"cache_leftpad": [7, 0]}),
    "short tables": ("rotary_cos", {"rotary_cos": 5, "rotary_sin": 5}),
}


@pytest.mark.parametrize("case_name", BAD_VALUES)
def test_a_bad_value_is_refused_or_harmless_and_reported(backend, reports, case_name):
    name, given = BAD_VALUES[case_name]
    new, cache = normal(backend, working_type(backend), (2, 2, 1, 32), (2, 8, 1, 32))
    options = {
        key: cache.new_ones(value, 8) if isinstance(value, int) else integers(backend, value)
        for key, value in ({"cache_seqlens": [4, 2]} | given).items()
    }
    caches = cache.clone(), cache.clone()
    call = partial(flash_attn.flash_attn_with_kvcache, new, *caches, new, new, causal=True, **options)
    if backend.device == "cuda":
        assert call()[1].isfinite().all() and reports
    else:
        with pytest.raises(ValueError, match=f"^{name}"):
            call()
        assert all(torch.equal(x, cache) for x in caches)
        torch.compiler.reset()
        with torch.no_grad(), pytest.raises(ValueError, match=r"^(slots|positions|kv_lengths|page_table)"):
            torch.compile(call, backend="eager", fullgraph=True)()  # which hands C what a GPU's kernels get
    assert torch.equal(caches[1][1, :2], cache[1, :2]) and torch.equal(caches[1][1, 4:], cache[1, 4:])


def test_two_sequences_that_append_to_one_row_are_refused():
    new, cache = torch.ones(2, 1, 2, 16), torch.zeros(2, 8, 2, 16)
    with pytest.raises(ValueError, match=r"^cache_batch_idx sends two"):
        flash_attn.flash_attn_with_kvcache(
            new, cache, cache, new, new, cache_seqlens=3, cache_batch_idx=torch.tensor([1, 1])
        )
    assert not cache.any()


@pytest.mark.parametrize("table_type", [F32, F16, BF16])
def test_rotary_tables_of_any_floating_type_need_only_the_rows_in_use(backend, table_type):
    (q, *caches), (angles,) = normal(backend, BF16, (3, 2, 32), *[(1, 64, 2, 32)] * 2), normal(backend, F32, (6, 8))
    tables, offsets = (angles.cos().to(table_type), angles.sin().to(table_type)), integers(backend, [0, 2])
    options = {"cu_seqlens_q": offsets, "cu_seqlens_k_new": offsets, "cache_seqlens": 4, "causal": True}
    out = flash_attn_3.flash_attn_with_kvcache(q, *caches, q, q, None, *tables, **options)  # no sequence has q[2]
    turned = apply_rotary_emb(q, *tables, True, seqlen_offsets=4, cu_seqlens=offsets)[None, :2]
    torch.testing.assert_close(caches[0][:, 4:6], turned)
    assert_right(out[None, :2], turned, *(x[:, :6] for x in caches), causal=True)


@pytest.mark.parametrize(
    ("name", "cos", "sin"),
    [
        *(("rotary_cos has type", *[torch.ones(8, 8, dtype=dtype)] * 2) for dtype in (INT8, torch.float64)),
        ("rotary_sin has shape", torch.ones(8, 8), torch.ones(7, 8)),
        ("rotary_cos has shape", torch.ones(8, 9), torch.ones(8, 9)),
    ],
)
def test_bad_rotary_tables_are_named(name, cos, sin):
    q, cache = torch.ones(1, 1, 2, 16), torch.zeros(1, 8, 2, 16)
    with pytest.raises((TypeError, ValueError), match=f"^{name}"):
        flash_attn.flash_attn_with_kvcache(q, cache, cache, q, q, cos, sin, 0)


@pytest.mark.parametrize("start", [-1, 5])
def test_apply_rotary_emb_reads_no_row_outside_its_tables(backend, reports, start):
    call = partial(apply_rotary_emb, *normal(backend, F32, (1, 2, 2, 16), (6, 8), (6, 8)))
    with pytest.raises(ValueError, match=r"^cos has 6 rows"):
        call(seqlen_offsets=start)
    starts = integers(backend, [start])
    if backend.device == "cuda":
        assert call(seqlen_offsets=starts).isfinite().all() and reports
        return
    for name, function in (("cos", call), ("positions", torch.compile(call, backend="eager", fullgraph=True))):
        with pytest.raises(ValueError, match=f"^{name}"):
            function(seqlen_offsets=starts)


@pytest.mark.parametrize(
    "way", ["2", "3", "paged", "packed", "block_table", "seqused_k", "private seqused_k", "leftpad_k"]
)
def test_as_many_queries_as_the_cache_holds_end_at_the_last_key_in_use(backend, way):
    q, k, v = normal(backend, working_type(backend), *[(2, 16, 2, 32)] * 3)
    lengths, offsets, table = (integers(backend, x) for x in ([16, 9], [0, 16, 32], [[0], [1]]))
    rows, cache = [x.flatten(0, 1) for x in (q, k, v)], {"cache_seqlens": lengths, "causal": True}
    private = partial(_flash_attn_varlen_forward, *rows, offsets, offsets, 16, 16, 0.0, None, True, seqused_k=lengths)
    out = {
        "2": lambda: flash_attn.flash_attn_with_kvcache(q, k, v, **cache),
        "3": lambda: flash_attn_3.flash_attn_with_kvcache(q, k, v, **cache),
        "paged": lambda: flash_attn.flash_attn_with_kvcache(q, k, v, block_table=table, **cache),
        "packed": lambda: flash_attn_3.flash_attn_with_kvcache(
            rows[0], k, v, cu_seqlens_q=offsets, max_seqlen_q=16, **cache
        ),
        "block_table": lambda: flash_attn.flash_attn_varlen_func(
            rows[0], k, v, offsets, integers(backend, [0, 16, 25]), 16, 16, causal=True, block_table=table
        ),
        "seqused_k": lambda: flash_attn_3.flash_attn_varlen_func(
            *rows, offsets, offsets, 16, 16, None, lengths, causal=True
        ),
        "private seqused_k": lambda: private()[0],
        "leftpad_k": lambda: private(leftpad_k=0 * lengths)[0],
    }[way]()
    assert_right(out.view(q.shape), q, k, v, causal=True, kv_lengths=lengths, offset=lengths - 16)


def test_decoding_makes_no_lengths_for_its_queries(monkeypatch):
    seen, attend = [], _native.attend
    monkeypatch.setattr(_native, "attend", lambda handle, *rest: (seen.append(rest[0]), attend(handle, *rest)))
    q, cache = torch.randn(9, 1, 2, 16), torch.randn(9, 4, 2, 16)
    call = partial(flash_attn_3.flash_attn_with_kvcache, k_cache=cache, v_cache=cache, cache_seqlens=3, causal=True)
    torch.testing.assert_close(call(q)[:, 0], call(q[:, 0], cu_seqlens_q=torch.arange(10), max_seqlen_q=1))
    assert ["q_lengths" in problem for problem in seen] == [False, False]
