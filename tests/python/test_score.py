"""Score functions in the kernels, against float64. test_score_tracing.py has the way from Python to the program."""

import pytest
import torch

import cases
import checking
import exattn
import score_cases
from score_cases import FUSED, INF, INTERPRETED, Scored, ScoredServing, Tensors, bound_to, type_for

BOTH_PATHS = ("every_term", "every_lookup")
RAGGED = Scored(200, keys=270)
PACKED = Scored(packed=(140, 0, 1, 67), packed_keys=(150, 9, 70, 131), spare=3)


def on_both_paths(*table):
    return [case.but(function=function) for case in table for function in BOTH_PATHS]


@pytest.mark.cases([RAGGED.but(function=function.__name__, d_lse=True) for function in (*FUSED, *INTERPRETED)])
def test_each_function(backend, case):
    score_cases.check_case(backend, type_for(backend, case), case)


@pytest.mark.one_per_device
@pytest.mark.cases(
    [
        Scored(size=128, queries=300, batch=1, causal=True, function=function.__name__, trained=False)
        for function in (*FUSED, *INTERPRETED)
    ]
)
def test_each_function_untrained(backend, case):
    score_cases.check_case(backend, type_for(backend, case), case)


@pytest.mark.cases(on_both_paths(Scored(140, keys=135, batch=1)))
def test_each_type(backend, dtype, case):
    score_cases.check_case(backend, dtype, case)


@pytest.mark.cases(
    on_both_paths(
        RAGGED.but(size=128, batch=1),
        RAGGED.but(size=256, batch=1, heads=1),
        Scored(size=41, value_size=72, batch=1, strides="odd"),
        Scored(270, keys=140, causal=True, batch=1),
        Scored(20, keys=33, batch=5, heads=4),
        Scored(3, keys=700, heads=8, kv_heads=2, causal=True),
        PACKED.but(causal=True, d_lse=True),
    )
    + [
        Scored(1100, size=size, causal=causal, function=function, trained=trained, only_on="cuda")
        for size, causal in ((64, False), (128, True), (256, True))
        for function in (*BOTH_PATHS, "distance", "forget_gate", "pair", "band")
        for trained in (False, True)
    ]
)
def test_shapes(backend, case):
    score_cases.check_case(backend, type_for(backend, case), case)


OPTIONS = on_both_paths(
    Scored(heads=6, kv_heads=2, batch=1, causal=True),
    Scored(300, batch=1, window=(90, 20), offset=(-30,)),
    Scored(q_lengths=(150, 31), kv_lengths=(7, 140), key_range="random"),
    Scored(260, batch=1, mask="1hqk"),
    Scored(260, batch=1, mask="11qk", tiled=True),
    Scored(bias="bhqk"),
    Scored(bias="1h1k", softcap=2.0, alibi="bh"),
    Scored(softcap=3.0, size=128, batch=1),
    Scored(dropout=0.25, sinks=True, d_lse=True),
    Scored(70, keys=300, indices=40, heads=4, kv_heads=2),
    Scored(70, keys=300, indices=5, key_block=16, causal=True),
    Scored(packed=(130, 5, 40), q_lengths=(100, 5, 0), kv_lengths=(130, 2, 9), int64=True, sinks=True),
    PACKED.but(bias="hqk", dropout=0.1),
    PACKED.but(indices=20),
) + [PACKED.but(function=function) for function in ("forget_gate", "documents", "integer_operations", "band")]
OPTIONS += [Scored(260, batch=1, bias="1hqk", holes=True, function=function) for function in ("pair", "documents")]


@pytest.mark.one_per_device
@pytest.mark.cases(OPTIONS)
def test_with_other_options(backend, case):
    score_cases.check_case(backend, type_for(backend, case), case)


@pytest.mark.only_on("cuda")
@pytest.mark.cases(OPTIONS + [case.but(trained=False) for case in OPTIONS])
def test_with_other_options_in_each_family_of_kernels(backend, case):
    score_cases.check_case(backend, type_for(backend, case), case)


@pytest.mark.cases(
    on_both_paths(
        ScoredServing(size=128, kv_lengths=(1300, 77)),
        ScoredServing(queries=4, keys=600, page=16, causal=True, sinks=True, kv_lengths=(600, 130)),
        ScoredServing(keys=600, size=128, page=64, types="-/e4m3/e4m3", scales="-/head/token"),
        ScoredServing(keys=300, types="-/int8/int8", scales="-/token/token", softcap=4.0),
        ScoredServing(queries=140, keys=300, heads=2, batch=1, types="e4m3/e4m3/e4m3", scales="head/head/head"),
        ScoredServing(packed=(1, 140, 3), packed_keys=(500, 200, 64), heads=4, page=16, causal=True),
        ScoredServing(queries=2, keys=600, page=16, indices=50),
        ScoredServing(keys=300, size=576, value_size=512, kv_heads=1, latent=True, batch=1),
        ScoredServing(queries=5, keys=400, invariant=True),
    )
)
def test_serving(backend, case):
    score_cases.check_serving(backend, case)


@pytest.mark.parametrize("function", [*FUSED, *INTERPRETED])
def test_explain_names_the_path(function):
    explanation = exattn.explain(*[(2, 200, 2, 64)] * 3, score=bound_to(function, Tensors("cpu")), device="h100")
    assert explanation.score_path == ("fused" if function in FUSED else "interpreted")


@pytest.mark.parametrize("function", ["band", "blocks", "documents"])
def test_a_key_that_the_function_hides_may_hold_anything(backend, function):
    call = cases.build(Scored(40, keys=200, batch=1), backend.dtypes[0], backend.device)
    expected = score_cases.expect(call, function)
    call.k[:, 100::3], call.v[:, 101::3], call.k[:, 102::3] = torch.nan, torch.nan, INF
    checking.compare(score_cases.run(call, function), expected)


def faint(t, s, b, h, i, j):
    """It keeps -inf, and is interpreted."""
    return s * (1 + torch.sigmoid(t.normal("row", 2, 400)[h, i] * t.normal("key", 400)[j])).detach() + distance_of(
        t, h, i, j
    )


def rising(t, s, b, h, i, j):
    """Its LSE is too coarse for the backward pass."""
    return s + 4.0 * j + t.normal("key", 400)[j]


def distance_of(t, h, i, j):
    return t.normal("distance", 2, 800)[h, i - j + 400]


@pytest.mark.parametrize("function", [faint, rising])
def test_a_key_that_the_bias_hides_may_hold_anything(backend, function):
    call = cases.build(Scored(40, keys=200, batch=1, bias="11qk"), backend.dtypes[0], backend.device)
    call.options["bias"][..., 100::3] = -INF
    expected = score_cases.expect(call, function)
    call.k[:, 100::3] = torch.nan
    checking.compare(score_cases.run(call, function), expected)


def test_a_term_that_the_function_hides_may_hold_anything(backend):
    q, k, v = checking.normal(backend, backend.dtypes[0], *[(1, 200, 2, 64)] * 3)
    terms, found = torch.randn(200, device=backend.device), []
    for hidden in (0.0, torch.nan):
        table = terms.masked_fill(torch.arange(200, device=backend.device) >= 150, hidden).requires_grad_()
        out = exattn.attention(q, k, v, score=lambda s, b, h, i, j, t=table: torch.where(i - j >= 50, s + t[j], -INF))
        found.append(torch.autograd.grad(out, table, v)[0])
    torch.testing.assert_close(*found, rtol=0.02, atol=0.02 * found[0].abs().max().item())


@pytest.mark.parametrize("function", BOTH_PATHS)
def test_batch_invariance_holds_over_any_pages(backend, function):
    q, k, v = checking.normal(backend, backend.dtypes[-1], *[(1, 192, 2, 128)] * 3)
    options = {"score": bound_to(function, Tensors(backend.device, trained=False)), "batch_invariant": True}
    whole, lengths = exattn.attention(q, k, v, **options), torch.tensor([192], device=backend.device)
    for page in (1, 16):
        pools, table = (x.view(-1, page, 2, 128) for x in (k, v)), torch.arange(192 // page, device=backend.device)
        assert torch.equal(exattn.attention(q, *pools, page_table=table[None], kv_lengths=lengths, **options), whole)


@pytest.mark.parametrize("curve", [lambda s: s, torch.tanh], ids=["fused", "interpreted"])
def test_a_nan_in_a_table_reaches_the_rows_that_see_it(backend, curve):
    q, k, v = checking.normal(backend, backend.dtypes[0], *[(1, 200, 2, 64)] * 3)
    terms = torch.zeros(200, device=backend.device)
    terms[150] = torch.nan
    out = exattn.attention(q, k, v, causal=True, score=lambda s, b, h, i, j: curve(s) + terms[j])
    assert out[:, 150:].isnan().all() and out[:, :150].isfinite().all()


def steep(t, s, b, h, i, j):
    return s + (j - i) * 4.0 * (2 * h - 1)


def huge(t, s, b, h, i, j):
    return s + torch.where(j % 50 == 7, 0.0, -1e30)


def sharp(t, s, b, h, i, j):
    return s * 30


def exponential(t, s, b, h, i, j):
    return torch.exp(s)


@pytest.mark.parametrize("function", [steep, huge, sharp, exponential])
def test_scores_far_apart(backend, function):
    score_cases.check(cases.build(Scored(140, keys=400, batch=1), backend.dtypes[0], backend.device), function)


@pytest.mark.one_per_device
@pytest.mark.cases(on_both_paths(Scored(400, batch=3, heads=4, causal=True), PACKED))
def test_the_same_bits_on_every_run_and_any_number_of_threads(backend, case):
    call, threads = cases.build(case, torch.bfloat16, backend.device), torch.get_num_threads()
    first = score_cases.run(call, case.function)
    try:
        for count in (3, 2):
            torch.set_num_threads(count)
            checking.assert_same_bits(first, score_cases.run(call, case.function))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.unguarded
@pytest.mark.only_on("cuda")
@pytest.mark.cases([*on_both_paths(RAGGED, PACKED), *(RAGGED.but(function=x) for x in ("slopes", "documents", "band"))])
def test_a_captured_graph_follows_the_tensors(backend, case):
    call, tensors, graph = cases.build(case, torch.bfloat16, "cuda"), Tensors("cuda"), torch.cuda.CUDAGraph()
    score_cases.run(call, case.function, tensors=tensors)
    with torch.cuda.graph(graph):
        results = score_cases.run(call, case.function, tensors=tensors)
    for _ in range(2):
        call.q.mul_(-1)
        for tensor in tensors.made.values():
            tensor.detach().copy_(tensor.detach().flip(-1))
        graph.replay()
        checking.assert_same_bits(score_cases.run(call, case.function, tensors=tensors), results)
