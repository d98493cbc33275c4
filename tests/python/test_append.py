"""Writing new keys and values into a cache."""

import ml_dtypes
import numpy as np
import pytest
import torch

import exattn
from cases import ARRANGEMENTS, arranged
from checking import assert_near, assert_same_bits, compare, integers, normal
from serving import E4M3, E5M2, INT8, LARGEST, Serving, assert_same_codes, build, spread_scales, stored_as
from test_limits import give_memory_back, vast  # noqa: F401

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def filled(backend, dtype, *shape):
    return torch.full(shape, 3.0, device=backend.device).to(dtype)


def some_slots(backend, capacity, *shape):
    """All different, and a fifth of them -1."""
    slots = torch.randperm(capacity)[: np.prod(shape)].view(shape)
    return slots.where(torch.rand(shape) > 0.2, -1).to(backend.device)


def written(cache, slots, rows):
    """A copy of the cache, with rows that already have its type."""
    result = cache.float().flatten(0, 1).clone()
    result[slots[slots >= 0]] = rows.float()[slots >= 0]
    return result.view(cache.shape).to(cache.dtype)


def tables(backend, positions, pairs, dtype=torch.float32):
    angles = torch.arange(positions)[:, None] * 1e4 ** -(torch.arange(pairs) / pairs)
    return {"cos": angles.cos().to(backend.device, dtype), "sin": angles.sin().to(backend.device, dtype)}


def turned(x, cos, sin, positions, interleaved=False):
    """In float64, as a product of complex numbers."""
    pairs, x = cos.shape[1], x.double().clone()
    halves = (slice(0, pairs), slice(pairs, 2 * pairs))
    first, second = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else halves
    z = (
        torch.complex(x[..., first], x[..., second])
        * torch.complex(cos.double(), sin.double())[positions][..., None, :]
    )
    x[..., first], x[..., second] = z.real, z.imag
    return x


@pytest.mark.parametrize("stored", [*FLOATS, E4M3, E5M2, INT8], ids=str)
def test_rows_are_converted_and_nothing_else_changes(backend, guards, stored):
    for source, (size, value_size), page in zip(FLOATS, ((64, 128), (13, 1), (576, 300)), (16, 1, 50), strict=True):
        k, v = (40 * t for t in normal(backend, source, (3, 7, 2, size), (3, 7, 2, value_size)))
        caches = [guards.copy(filled(backend, stored, 150 // page, page, 2, n)) for n in (size, value_size)]
        slots = some_slots(backend, 150 // page * page, 3, 7)
        expected = [written(c, slots, stored_as(t.float(), stored)) for c, t in zip(caches, (k, v), strict=True)]
        exattn.append(k, v, *caches, slots, **{"k_scale": 1, "v_scale": 1} if stored == INT8 else {})
        for cache, value in zip(caches, expected, strict=True):
            assert_same_codes(cache, value)


@pytest.mark.parametrize("strides", ARRANGEMENTS)
def test_any_strides_in_either_layout(backend, strides):
    for layout, tokens in (("bshd", (2, 9)), ("bhsd", (2, 9)), ("bshd", (18,)), ("bhsd", (18,))):
        k, v = normal(backend, torch.bfloat16, (*tokens, 3, 40), (*tokens, 3, 40))
        caches, slots = (
            [filled(backend, t, 5, 6, 3, 40) for t in (torch.bfloat16, E4M3)],
            some_slots(backend, 30, *tokens),
        )
        expected = [written(caches[0], slots, k), written(caches[1], slots, v.to(E4M3))]
        placed = [arranged(t, strides) for t in (k, v, *caches)]
        given = [t.transpose(-3, -2) if layout == "bhsd" else t for t in placed]
        exattn.append(*given, arranged(slots.int(), strides), layout=layout)
        for cache, value in zip(placed[2:], expected, strict=True):
            assert_same_codes(cache, value)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "pairs"), [(128, 64), (128, 16), (7, 3), (2, 1), (700, 300)])
def test_a_rotary_embedding_turns_the_keys_alone(backend, interleaved, size, pairs):
    for table_type, positions in zip(
        FLOATS, (torch.randint(99, (2, 5)), torch.arange(5), torch.tensor(98)), strict=True
    ):
        (k,), slots = normal(backend, torch.float16, (2, 5, 3, size)), some_slots(backend, 12, 2, 5)
        rotary = tables(backend, 99, pairs, table_type) | {"positions": positions.to(backend.device)}
        keys, values = (filled(backend, torch.float32, 3, 4, 3, size) for _ in "kv")
        expected = written(keys, slots, turned(k, **rotary, interleaved=interleaved)), written(values, slots, k)
        exattn.append(k, k, keys, values, slots, **rotary, interleaved=interleaved)
        assert_near("keys", keys, expected[0], 1e-6)
        assert_near("values", values, expected[1])


@pytest.mark.parametrize("stored", [E4M3, E5M2, INT8], ids=str)
def test_given_scales_divide(backend, stored):
    (k,), slots = normal(backend, torch.bfloat16, (40, 2, 64)), some_slots(backend, 48, 40)
    for shape in ((), (2, 1), (4, 1, 2, 1), (4, 3, 1, 1), (4, 12, 2, 1)):
        cache, scales = filled(backend, stored, 4, 12, 2, 64), (0.002 + torch.rand(shape) / 30).to(backend.device)
        divisors = spread_scales(scales, 12).expand(4, 12, 2, 1).flatten(0, 1)[slots]
        expected = written(cache, slots, stored_as(k.float() / divisors, stored))
        exattn.append(k, None, cache, None, slots, k_scale=scales)
        assert_same_codes(cache, expected)
    expected = written(cache, slots, stored_as(k.float() * 8, stored))
    exattn.append(k, None, cache, None, slots, k_scale=0.125)
    assert_same_codes(cache, expected)


@pytest.mark.parametrize("stored", [E4M3, E5M2, INT8], ids=str)
@pytest.mark.parametrize("size", [20, 576])
def test_computed_scales_are_those_of_quantize(backend, guards, stored, size):
    (k, v), slots = normal(backend, torch.bfloat16, *[(2, 10, 3, size)] * 2), some_slots(backend, 24, 2, 10)
    slots[0, 0], v[0, 0] = 24, 0
    caches = [filled(backend, stored, 7, 4, 3, size) for _ in "kv"]
    scales = {name: guards.copy(filled(backend, torch.float32, 7, 4, 3, 1)) for name in ("k_scale", "v_scale")}
    outputs = [caches[0], scales["k_scale"], caches[1], scales["v_scale"]]
    parts = [*exattn.quantize(k, stored), *exattn.quantize(v, stored)]
    expected = [written(output, slots, rows) for output, rows in zip(outputs, parts, strict=True)]
    exattn.append(k, v, *caches, slots, **scales, compute_scales=True)
    for output, value in zip(outputs, expected, strict=True):
        assert_same_codes(output, value)


def test_scales_are_computed_after_turning_and_only_for_8_bits(backend):
    (k,), slots = normal(backend, torch.bfloat16, (12, 2, 64)), torch.arange(12, device=backend.device)
    rotary = tables(backend, 12, 32) | {"positions": slots}
    keys, scales = filled(backend, INT8, 1, 12, 2, 64), filled(backend, torch.float32, 1, 12, 2, 1)
    values, exact = filled(backend, torch.bfloat16, 1, 12, 2, 64), turned(k, **rotary)
    exattn.append(k, k, keys, values, slots, **rotary, k_scale=scales, compute_scales=True)
    assert_near("scales", scales[0], exact.abs().amax(-1, keepdim=True) / LARGEST[INT8], 1e-7)
    assert_near("keys", (keys * scales)[0], exact, 0.501 * scales[0])
    assert_near("values", values[0], k)


@pytest.mark.parametrize(("stored", "page"), [(None, 16), (None, 1), (E4M3, 3), (INT8, 16)], ids=str)
def test_generating_token_by_token_matches_one_causal_call(backend, stored, page):
    """Two prompts are prefilled together, and then both texts grow a token at a time until each ends."""
    prompts, ends, device = (21, 2), (48, 30), backend.device
    text = build(Serving(48, 48, q_lengths=ends, kv_lengths=ends, causal=True), torch.bfloat16, device)
    q, k, v = (text.arguments[name] for name in "qkv")
    rotary, table = tables(backend, 48, 32), torch.randperm(96 // page + 2, device=device)[2:].view(2, -1)
    pools = [
        stored_as(torch.full((table.numel() + 2, page, 2, 64), torch.nan).to(device), stored or q.dtype) for _ in "kv"
    ]
    scales = {
        name: torch.full((*pools[0].shape[:3], 1), torch.nan).to(device) for name in ("k_scale", "v_scale") if stored
    }
    out, lengths, turned_q = torch.zeros_like(q), torch.zeros(2, dtype=torch.int64, device=device), torch.zeros_like(q)

    for step in range(max(end - prompt for end, prompt in zip(ends, prompts, strict=True)) + 1):
        spans = [
            range(prompt + step - 1 if step else 0, min(prompt + step, end))
            for prompt, end in zip(prompts, ends, strict=True)
        ]
        new = integers(backend, [(n, row) for n, span in enumerate(spans) for row in span], torch.int64).unbind(1)
        (sequences, positions), counts = new, integers(backend, [0, *map(len, spans)])
        slots = table[sequences, positions // page] * page + positions % page
        exattn.append(
            k[new], v[new], *pools, slots, **rotary, positions=positions, **scales, compute_scales=bool(stored)
        )
        exattn.append(q[new], None, turned_q, None, sequences * 48 + positions, **rotary, positions=positions)
        lengths += counts[1:]
        options = {"cu_seqlens": counts.cumsum(0), "page_table": table, "kv_lengths": lengths}
        out[new] = exattn.attention(turned_q[new], *pools, **options, **scales, causal=True, batch_invariant=True)

    cached = {name: pool.float()[table].flatten(1, 2).to(pool.dtype) for name, pool in zip("kv", pools, strict=True)}
    cached |= {name: scale[table].flatten(1, 2) for name, scale in scales.items()}
    assert_same_bits({"out": out}, text.run(q=turned_q, **cached, batch_invariant=True))
    for name, tensor in (("q", turned_q), ("k", cached["k"]), ("v", cached["v"])):
        meant = text.exact[name] if name == "v" else turned(text.exact[name], **rotary, positions=torch.arange(48))
        text.exact[name] = tensor.double() * cached.get(f"{name}_scale", 1)
        used = meant.isfinite()
        assert_near(name, text.exact[name][used], meant[used], 0.2 if stored else 0.02)
    compare({"out": out}, text.expect())


@pytest.mark.parametrize("slot", [24, 25, -2, 2**31 - 1, -(2**31), 2**32 + 1, -(2**63)])
def test_a_slot_outside_the_cache(backend, guards, reports, monkeypatch, slot):  # 24 is the next slot of a full cache
    k, cache = (
        filled(backend, torch.float16, 3, 32, 128) * 2,
        guards.copy(filled(backend, torch.float16, 1, 24, 32, 128)),
    )
    slots = integers(backend, [5, slot, 23], torch.int64)
    monkeypatch.setenv("EXATTN_CHECK", str(int(backend.device == "cuda")))
    with pytest.raises(ValueError, match=rf"^slots holds {slot} at \(1\), .* 24 slots"):
        exattn.append(k, None, cache, None, slots)
    assert (cache == 3).all()
    if backend.device == "cuda":
        monkeypatch.delenv("EXATTN_CHECK")
        expected = written(cache, integers(backend, [5, -1, 23]), k)
        exattn.append(k, None, cache, None, slots)
        assert_same_codes(cache, expected)
        assert reports[0].startswith(f"slots holds {slot} at (1)")


@pytest.mark.parametrize(("tokens", "capacity"), [(2, 8), (3000, 4096), (700, 2**23)])
def test_two_tokens_for_one_slot(backend, tokens, capacity):
    k, cache = (
        filled(backend, torch.float16, 2, tokens // 2, 1, 1) * 2,
        filled(backend, torch.float16, 1, capacity, 1, 1),
    )
    slots = (capacity - 1 - torch.arange(tokens, device=backend.device) * (capacity // tokens))[torch.randperm(tokens)]
    repeated = slots.clone()
    repeated[-1] = repeated[0]
    with pytest.raises(ValueError, match=rf"^slots holds {slots[0]} at .* another token"):
        exattn.append(k, None, cache, None, repeated.view(2, -1))
        exattn.check()
    assert backend.device == "cuda" or (cache == 3).all()
    exattn.append(k, None, cache, None, slots.view(2, -1))
    exattn.append(k, None, cache, None, torch.full_like(slots, -1).view(2, -1))
    exattn.check()
    assert (cache == 6).sum() == tokens


@pytest.mark.parametrize("position", [9, -1, 2**32])
def test_a_position_outside_the_tables(backend, reports, monkeypatch, position):
    k, cache = filled(backend, torch.float16, 2, 1, 8) * 2, filled(backend, torch.float16, 1, 2, 1, 8)
    rotary = tables(backend, 9, 4) | {"positions": integers(backend, [0, position], torch.int64)}
    monkeypatch.setenv("EXATTN_CHECK", str(int(backend.device == "cuda")))
    with pytest.raises(ValueError, match=rf"^positions holds {position} at \(1\)"):
        exattn.append(k, None, cache, None, integers(backend, [0, 1]), **rotary)
    assert (cache == 3).all()
    exattn.append(k, None, cache, None, integers(backend, [0, -1]), **rotary)
    if backend.device == "cuda":
        monkeypatch.delenv("EXATTN_CHECK")
        exattn.append(k, None, cache, None, integers(backend, [0, 1]), **rotary)
        assert reports[0].startswith(f"positions holds {position} at (1)")
    assert cache[0, :, 0, 0].tolist() == [6, 3]


def test_each_bad_argument_is_named(backend):
    def new(*shape, dtype=torch.bfloat16):
        return filled(backend, dtype, *shape)

    good = {"k": 2 * new(2, 3, 2, 16), "v": 2 * new(2, 3, 2, 8), "slots": integers(backend, [[0, 1, 2], [3, 4, 5]])}
    good |= {"k_cache": new(4, 6, 2, 16, dtype=E4M3), "v_cache": new(4, 6, 2, 8)}
    rotary, single = {"cos": new(9, 8), "sin": new(9, 8), "positions": good["slots"]}, torch.float32
    for exception, start, changes in [
        (TypeError, "k", {"k": None}),
        (TypeError, "k", {"k": new(2, 3, 2, 16, dtype=E4M3)}),
        (ValueError, "k", {"k": new(2, 16)}),
        (ValueError, "v is missing", {"v": None}),
        (ValueError, "v_cache is missing", {"v_cache": None}),
        (ValueError, "v", {"v": new(2, 4, 2, 8)}),
        (ValueError, "k_cache", {"k_cache": new(4, 6, 2, 24)}),
        (ValueError, "k_cache", {"k_cache": new(24, 2, 16)}),
        (ValueError, "k_cache overlaps itself", {"k_cache": new(1, 6, 2, 16).expand(4, -1, -1, -1)}),
        (ValueError, "v_cache", {"v_cache": new(3, 8, 2, 8)}),
        (ValueError, "v_cache .* overlaps k_cache", {"v_cache": good["k_cache"][..., :8]}),
        (TypeError, "v_cache", {"v_cache": new(4, 6, 2, 8, dtype=torch.int32)}),
        (TypeError, "slots", {"slots": [0]}),
        (TypeError, "slots", {"slots": new(2, 3)}),
        (ValueError, "slots", {"slots": good["slots"].flatten()}),
        (TypeError, "v_scale .* 8-bit", {"v_scale": 2.0}),
        (ValueError, "k_scale", {"k_scale": new(4, 1, 1, dtype=single)}),
        (ValueError, "k_scale is missing", {"compute_scales": True}),
        (ValueError, "k_scale .* compute_scales", {"compute_scales": True, "k_scale": new(4, 3, 2, 1, dtype=single)}),
        (TypeError, "compute_scales", {"compute_scales": True, "k_cache": new(4, 6, 2, 16)}),
        *((ValueError, f"{name} is missing", rotary | {name: None}) for name in rotary),
        (ValueError, "positions .* without cos", {"positions": good["slots"]}),
        (ValueError, "interleaved .* without cos", {"interleaved": True}),
        (ValueError, "sin", rotary | {"sin": new(9, 4)}),
        (ValueError, "cos has 16 columns", rotary | {"cos": new(9, 16), "sin": new(9, 16)}),
        (ValueError, "layout", {"layout": "sbhd"}),
        (NotImplementedError, "v requires grad", {"v": new(2, 3, 2, 8).requires_grad_()}),
    ]:
        with pytest.raises(exception, match=rf"^{start}\b"):
            exattn.append(**good | changes)
        assert all((good[name].float() == 3).all() for name in ("k_cache", "v_cache")), f"{start}: a cache was touched"
    exattn.append(**good)
    assert (good["v_cache"][0] == 6).all()


def test_no_tokens(backend):
    cache = filled(backend, torch.bfloat16, 2, 4, 2, 8)
    exattn.append(cache.new_empty(0, 2, 8), None, cache, None, integers(backend, []))
    assert (cache == 3).all()


def test_autograd_notices_a_changed_cache(backend):
    q, cache = normal(backend, torch.bfloat16, (1, 1, 2, 8), (1, 4, 2, 8))
    out = exattn.attention(q.requires_grad_(), cache, cache)
    exattn.append(q.detach(), None, cache, None, integers(backend, [[1]]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.unguarded
def test_a_cache_past_2_to_the_31_elements(backend):
    cache = vast(backend, 2**32 + 4096, INT8).as_strided((5, 1, 32, 128), (2**30, 4096, 128, 1)).zero_()
    k = torch.arange(1.0, 5, device=backend.device)[:, None, None].expand(4, 32, 128)
    exattn.append(k, None, cache, None, integers(backend, [1, 2, 3, 4]), k_scale=1)
    assert_near("cache", cache, torch.arange(5)[:, None, None, None])


def test_a_long_prompt(backend):
    tokens = 3000 if backend.device == "cpu" else 70000
    (k,), slots = normal(backend, torch.bfloat16, (tokens, 3, 16)), some_slots(backend, tokens, tokens)
    cache = filled(backend, torch.bfloat16, tokens // 8, 8, 3, 16)
    expected = written(cache, slots, k)
    exattn.append(k, None, cache, None, slots)
    assert_same_codes(cache, expected)


@pytest.mark.only_on("cuda")
@pytest.mark.unguarded
def test_a_captured_step_appends_and_then_attends(backend):
    q, k = normal(backend, torch.bfloat16, (1, 1, 4, 64), (1, 1, 1, 64))
    cache, lengths, graph = filled(backend, E4M3, 1, 8, 1, 64), integers(backend, [1]), torch.cuda.CUDAGraph()

    def step():
        exattn.append(k, None, cache, None, lengths[None] - 1, k_scale=0.5)
        return exattn.attention(q, cache, cache, kv_lengths=lengths, k_scale=0.5, v_scale=0.5)

    step()
    with torch.cuda.graph(graph):
        out = step()
    for _ in range(7):
        k.normal_()
        lengths += 1
        graph.replay()
        assert_same_bits({"out": out}, {"out": step()})


@pytest.mark.only_on("cpu")
def test_numpy_arrays(backend):
    k, cache = np.full((1, 1, 4), 1.5, np.float16), np.zeros((1, 2, 1, 4), ml_dtypes.float8_e4m3fn)
    exattn.append(k, None, cache, None, np.array([1]), k_scale=0.5)
    assert cache[0, :, 0, 0].tolist() == [0, 3]
    cache.flags.writeable = False
    with pytest.raises(ValueError, match=r"^k_cache is read-only"):
        exattn.append(k, None, cache, None, np.array([0]))
