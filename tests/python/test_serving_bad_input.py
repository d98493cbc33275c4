"""Bad pages, lengths and scales: refused where they can be seen, and harmless on the GPU."""

import pytest
import torch

import exattn
from checking import assert_same_bits, compare, integers, normal
from serving import E4M3, NO_PAGES, Serving, build, check_serving, latent


def bad_calls(new):
    """(exception, the start of its message, changed arguments). The good call has 9 pages of 12 slots, 3 a sequence."""
    whole, single = torch.int32, torch.float32
    return [
        (ValueError, "page_table is given without kv_lengths", {"kv_lengths": None}),
        (TypeError, "page_table", {"page_table": new(2, 3)}),
        (TypeError, "page_table", {"page_table": [[0], [1]]}),
        (ValueError, "page_table", {"page_table": new(6, dtype=whole)}),
        (ValueError, "page_table", {"page_table": new(3, 3, dtype=whole)}),
        (ValueError, "page_table", {"page_table": new(2, 1, dtype=whole).expand(2, 2**27)}),
        (ValueError, "cu_seqlens_k", {name: new(3, dtype=whole) for name in ("cu_seqlens", "cu_seqlens_k")}),
        (ValueError, "k has rank 3", {"k": new(108, 2, 16, dtype=E4M3)}),
        (ValueError, "k .* page size", {"k": new(9, 0, 2, 16, dtype=E4M3)}),
        (ValueError, "v .* pages", {"v": new(8, 12, 2, 16)}),
        (ValueError, "v .* page size", {"v": new(9, 6, 2, 16)}),
        (ValueError, "mask .* page_table", {"mask": new(1, 12, dtype=torch.bool)}),
        (TypeError, "v has type float16", {"v": new(9, 12, 2, 16, dtype=torch.float16)}),
        (TypeError, "v has type torch.uint8", {"v": new(9, 12, 2, 16, dtype=torch.uint8)}),
        (TypeError, "out", {"out": new(2, 1, 4, 16, dtype=E4M3)}),
        (TypeError, "q_scale .* 8-bit", {"q_scale": 0.5}),
        (TypeError, "v_scale .* 8-bit", {"v_scale": new(dtype=single)}),
        (TypeError, "k_scale", {"k_scale": new(1, dtype=whole)}),
        (TypeError, "k_scale", {"k_scale": "1"}),
        *((ValueError, "k_scale is too large", {"k_scale": scale}) for scale in (-1e39, 10**400)),
        *(
            (ValueError, "k_scale", {"k_scale": new(*shape, dtype=single)})
            for shape in ((2,), (4, 1), (9, 12, 2, 16), (2, 12, 2, 1), (4, 1, 1), (13, 1, 1), (0, 1, 1), (1,) * 5)
        ),
    ]


def test_each_bad_argument_is_named(backend):
    def new(*shape, dtype=torch.bfloat16):
        return torch.ones(shape, device=backend.device).to(dtype)

    good = {"q": new(2, 1, 4, 16), "k": new(9, 12, 2, 16, dtype=E4M3), "v": 2 * new(9, 12, 2, 16)}
    good |= {
        "page_table": new(2, 3, dtype=torch.int32),
        "kv_lengths": integers(backend, [36, 1]),
        "out": new(2, 1, 4, 16),
    }
    for exception, start, changes in bad_calls(new):
        with pytest.raises(exception, match=f"^{start}"):
            exattn.attention(**good | changes)
        assert (good["out"] == 1).all(), f"out was touched by the call refused with {start}"
    for blocks in (1, 2, 3, 6, 12):
        assert (exattn.attention(**good, k_scale=new(blocks, 1, 1, dtype=torch.float32)) == 2).all()


@pytest.mark.cases([Serving(page=16), Serving(types="-/-/int8"), Serving(types="e4m3/-/-")])
def test_there_is_no_gradient_through_pages_or_8_bits(backend, case):
    request = build(case.but(keys=20, sinks=True), torch.bfloat16, backend.device)
    results, cause = request.run(), "page_table" if case.page else "8.bit"
    with pytest.raises(NotImplementedError, match=cause):
        exattn.backward(results["out"], **request.arguments, **results)
    request.arguments["sinks"].requires_grad_()
    with pytest.raises(NotImplementedError, match=f"^sinks requires grad.*{cause}"):
        request.run()
    with torch.no_grad():
        assert_same_bits(results, request.run())


@pytest.mark.only_on("cpu")
def test_there_is_no_gradient_through_a_narrower_cache(backend):
    request = build(Serving(keys=20, types="-/bf16/-"), torch.float32, "cpu")
    results = request.run()
    with pytest.raises(TypeError, match=r"^k has type bfloat16"):
        exattn.backward(results["out"], **request.arguments, **results)
    with pytest.raises(NotImplementedError, match=r"^q requires grad, but k has 16 bits"):
        request.run(q=request.arguments["q"].requires_grad_())


PAGED = Serving(keys=960, page=16, causal=True)
KERNELS = [
    PAGED,
    PAGED.but(queries=3, page=3, size=128, types="-/e4m3/int8", scales="-/token/token"),
    PAGED.but(queries=140, page=48, size=256),
    PAGED.but(queries=140, page=192, size=128),
    latent(keys=960, page=64),
]
BAD_LENGTHS = [(-1, 961), (2**31 - 1, -(2**31)), (2**32 + 5, -(2**63))]


def guarded(case, backend, guards):
    request = build(case, torch.bfloat16, backend.device)
    arguments = request.arguments
    arguments |= {name: guards.copy(value) for name, value in arguments.items() if torch.is_tensor(value)}
    if case.latent:
        arguments["v"] = arguments["k"][..., : case.value_size]
    return request


def test_they_are_reported_where_they_are_checked(backend, guards, monkeypatch):
    if backend.device == "cuda":
        monkeypatch.setenv("EXATTN_CHECK", "1")
    request = guarded(PAGED.but(kv_lengths=(960, 17)), backend, guards)
    good, out = request.arguments, torch.zeros_like(request.arguments["q"])
    for lengths in BAD_LENGTHS:
        with pytest.raises(ValueError, match=r"^kv_lengths\[0\] .* page_table"):
            exattn.attention(**good | {"kv_lengths": integers(backend, lengths, torch.int64)}, out=out)
    with pytest.raises(ValueError, match=r"^kv_lengths\[0\] is 960, but must be from 0 to 128"):
        exattn.attention(**good | {"page_table": good["page_table"][:, :8]}, out=out)
    for (sequence, entry), page in zip(((0, 0), (0, 59), (1, 1)), (len(good["k"]), -1, 2**32), strict=True):
        table = good["page_table"].long()
        table[sequence, entry] = page
        with pytest.raises(ValueError, match=rf"^page_table\[{sequence}, {entry}\] is {page},"):
            exattn.attention(**good | {"page_table": table}, out=out)
    assert not out.any()
    compare(request.run(), request.expect())


@pytest.mark.parametrize("bounds", [(1, 9), (0, 6, 4, 8), (0, 9), (-1, 8)], ids=str)
def test_bad_offsets_over_pages(backend, guards, reports, monkeypatch, bounds):
    packed = (8, *[0] * (len(bounds) - 2))
    request = guarded(PAGED.but(packed=packed, packed_keys=(500,) * len(packed)), backend, guards)
    request.arguments["cu_seqlens"].copy_(integers(backend, bounds))
    if backend.device == "cuda":
        out = exattn.attention(**request.arguments, out=guards.copy(torch.zeros_like(request.arguments["q"])))
        assert out.isfinite().all() and reports[0].startswith("cu_seqlens[")
        monkeypatch.setenv("EXATTN_CHECK", "1")
    with pytest.raises(ValueError, match=r"^cu_seqlens\["):
        request.run()


@pytest.mark.cases([Serving(packed=(5, 128, 3), packed_keys=(500, 128, 3), page=page) for page in (None, 16)])
def test_nothing_is_read_past_the_lists(backend, guards, case):
    request = guarded(case, backend, guards)
    compare(request.run(), request.expect())


@pytest.mark.cases([Serving(packed=(1,) * 64, packed_keys=tuple(300 * (n not in (1, 10)) for n in range(64)))])
def test_empty_sequences_leave_their_neighbours_alone(backend, case):
    check_serving(backend, case)


@pytest.mark.only_on("cuda")
@pytest.mark.cases([*KERNELS, Serving(keys=960, kv_lengths=(960, 960))])
def test_hostile_lengths_are_clamped(backend, guards, reports, case):
    request = guarded(case, backend, guards)
    for values in BAD_LENGTHS:
        lengths = guards.copy(integers(backend, values, torch.int64))
        results = request.run(kv_lengths=lengths)
        assert results["out"].isfinite().all()
        assert_same_bits(request.run(kv_lengths=lengths.clamp(0, 960)), results)
        assert reports.pop().startswith("kv_lengths[") and not reports


@pytest.mark.only_on("cuda")
@pytest.mark.cases([case.but(int64=wide) for case in KERNELS for wide in (False, True)])
def test_a_page_outside_the_pool_holds_no_keys(backend, guards, reports, case):
    request = guarded(case, backend, guards)
    table = request.arguments["page_table"]
    lost = torch.rand(table.shape, device="cuda") < 0.3
    lost[0, 0], lost[0, 1], lost[0, -1] = True, False, True
    lost[1] |= case.int64  # a sequence with no page at all
    junk = integers(backend, [len(request.arguments["k"]), *NO_PAGES, *[2**32] * case.int64], table.dtype)
    table.copy_(junk[table % len(junk)].where(lost, table))
    request.options["mask"] = ~lost.repeat_interleave(case.page, 1)[:, None, None]
    compare(request.run(), request.expect())
    assert len(reports) == 1 and reports[0].startswith("page_table[")


@pytest.mark.cases([*KERNELS, PAGED.but(invariant=True), PAGED.but(batch=70, page=1, keys=200)])
def test_one_bad_page_is_found_wherever_it_lies(backend, case):
    request = build(case, torch.bfloat16, backend.device)
    good = request.arguments["page_table"]
    for sequence, entry in ((0, 0), (len(good) - 1, (case.keys - 1) // case.page)):
        table = good.clone()
        table[sequence, entry] = -1
        with pytest.raises(ValueError, match=rf"^page_table\[{sequence}, {entry}\] is -1,"):
            request.run(page_table=table)
            exattn.check()


def test_an_int8_cache_needs_its_scales(backend):
    (q,), slots = normal(backend, torch.bfloat16, (1, 2, 1, 16)), integers(backend, [[0, 1]])
    k_cache, v_cache = torch.zeros(2, *q.shape, dtype=torch.int8, device=backend.device)
    for missing, given in (("k_scale", "v_scale"), ("v_scale", "k_scale")):
        with pytest.raises(ValueError, match=f"^{missing} is missing"):
            exattn.append(q, q, k_cache, v_cache, slots, **{given: 0.1})
        with pytest.raises(ValueError, match=f"^{missing} is missing"):
            exattn.attention(q, k_cache, v_cache, **{given: 0.1})
    assert not k_cache.any() and not v_cache.any()
