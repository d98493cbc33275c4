"""From a Python function to the program: each operation's values and slopes, hoisting, refusals and torch.compile."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import cases
import checking
import exattn
import score_cases
from exattn._frameworks.pytorch.score import lower
from score_cases import INF, Scored, Tensors

pytestmark = pytest.mark.one_per_device

SIZES = BATCH, HEADS, QUERIES, KEYS = 2, 3, 45, 38


def new_scores(function, scores):
    """A row that sees one key has that key's score for its LSE."""
    q, k = (scores.new_zeros(BATCH, length, HEADS, 8) for length in (QUERIES, KEYS))
    seen = torch.arange(QUERIES, device=q.device) * 7 % KEYS
    bias, key_range = scores[..., None].expand(SIZES), (seen, seen + 1)
    return exattn.attention(q, k, k, bias=bias, key_range=key_range, score=function, return_lse=True)[1]


def by_torch(function, scores):
    b, h, i = torch.meshgrid(*(torch.arange(n, device=scores.device) for n in SIZES[:3]), indexing="ij")
    function(*(x[0, 0, 0] for x in (scores, b, h, i, i)))  # it may draw its tensors, which vmap would forbid
    each = torch.vmap(lambda *scalars: function(*scalars) + 0 * scalars[0])
    return each(*(x.flatten() for x in (scores, b, h, i, i * 7 % KEYS))).view_as(scores)


def check(backend, function):
    """The scores are quarters, so they meet every corner and tie."""
    results = []
    scores = torch.randint(-14, 15, SIZES[:3]).to(backend.device) / 4
    weights = torch.randn(SIZES[:3]).to(backend.device)
    for run, dtype in ((new_scores, torch.float32), (by_torch, torch.float64)):
        tensors, leaf = Tensors(backend.device, dtype), scores.to(dtype).requires_grad_()
        values = run(lambda *arguments, tensors=tensors: function(tensors, *arguments), leaf)
        leaves = [leaf, *tensors.leaves.values()]
        results.append([values, *torch.autograd.grad(values, leaves, weights.to(dtype), materialize_grads=True)])
    for found, exact in zip(*results, strict=True):
        largest = exact.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(found.double(), exact, rtol=2e-5, atol=1e-6 + 4e-6 * largest)


def path_of(function):
    q, k = (torch.zeros(BATCH, length, HEADS, 64, dtype=torch.bfloat16) for length in (QUERIES, KEYS))
    tensors = Tensors("cpu")
    return exattn.explain(q, k, k, score=lambda *arguments: function(tensors, *arguments), device="h100").score_path


def expression(text):
    return eval(f"lambda t, s, b, h, i, j: {text}", {"torch": torch, "F": F, "INF": INF, "math": math})


UNARY = """abs neg sign relu floor ceil trunc round frac square exp exp2 expm1 sin cos sinh cosh tanh erf sigmoid"""
OF_THE_SCORE = [
    *(f"torch.{name}(s)" for name in UNARY.split()),
    *(f"(s + 4).{name}()" for name in ("reciprocal", "sqrt", "rsqrt", "log", "log2", "log10", "log1p")),
    *(f"F.{name}(s * 8)" for name in ("logsigmoid", "softplus", "silu", "mish", "elu", "relu6", "softsign")),
    "F.gelu(s) + F.gelu(s, approximate='tanh')",
    "F.leaky_relu(s, 0.3) + F.hardtanh(s, -2, max_val=1) + F.softplus(s, beta=2, threshold=30)",
    "torch.nn.ReLU(inplace=True)(s + 1) + (s * 2).mul_(s)",
    "torch.tan(s / 3) + torch.special.expit(s)",
    "1e6 * (torch.log1p(s * 1e-6) + torch.expm1(s * 1e-6))",
    "torch.erf(s * 1e-4) * 1e4 + torch.addcmul(s, s, s, value=0.5) + s.new_tensor(2)",
    "s + torch.nan_to_num((i * j % 3 - 1) / (i * j % 2), 5.0, 7.0, -9.0)",
    "s**3 + 2**s + (s + 4) ** -1.5 + s.abs() ** 2.5 + (s + 5) ** -2 + s**0",
    "(s + 4) ** (j / 16) + s ** (j % 3 + 1.0) + torch.pow(j + 1, s / 4)",
    "s.clamp(-1, 2) + s.clamp(max=0.5) + torch.clip(s, min=j / 8 - 2)",
    "torch.maximum(s, j / 4 - 4) + 3 * torch.min(j / 4 - 4, s)",
    "s % 0.75 + torch.fmod(s, -0.75) + s.remainder(-1.5) + 7 % (i * j / 4 + 1)",
    "s * torch.div(i / 4 - j, 0.75, rounding_mode='floor') + torch.div(i / 4 - j, 1.5, rounding_mode='trunc')",
    "torch.logaddexp(s, j / 4 - 4) + torch.lerp(s, s * s, 0.25)",
    "torch.add(s, j, alpha=0.5) - torch.sub(2, s, alpha=3) + torch.rsub(s, 1) + 1 / (s + 4)",
    "s.where(s > 0, 2 * s) + torch.where(s.ge(1), 1, s) + s.masked_fill(s != 2, 3)",
    "s + (s > 0) + ((s < 1) & (s >= -1)) * 2.0 + ~(s == 0) * 4 + torch.logical_xor(s, j % 2)",
    "s + (1 / s.floor()).isinf() + (0 / s.floor()).isnan() * 2 + (1 / s.ceil()).isfinite() * 4",
    "s.to(torch.float64).type_as(s) + s.long() + (s * 3).int() // 2 + s.bool()",
    "torch.ones_like(s) * s + s.new_full((), 2) + torch.zeros_like(j, dtype=s.dtype, device=s.device)",
    "s * t.normal('one', 1) + t.normal('scalar') * s.tanh() + torch.tensor(0.5)",
    "s + t.normal('by_score', 9)[(s + 4).long()]",
]
OF_THE_INDICES = [
    "s + t.normal('x', 45)[i] * (t.normal('x', 45)[i] * t.normal('x', 45)[j]).detach() + (1 << (i * j % 4))",
    "s + t.normal('x', 3)[h] / (2 * i + 2 * j - 5) + 99 // (2 * i + 2 * j - 5)",
    "s * t.normal('dense', 45, 45)[i, t.integers('logical', 0, 45, 2, 38)[b, j]]",
    "s * ((i * j) % 7 - (i * j - 300) // 11 + torch.fmod(i * j - 300, 11) + (i * j) % -5)",
    "s * (((i * j) << 2) + ((i * j - 99) >> 3) + (~(i * j) & 12) + ((i * 99) >> (j % 8) & 1)) / 999",
    "s * (i * j).sign() * ((i - 2 * j) ** 2 % 9) * torch.minimum(i, j).clamp(2, 9)",
    "s * ((i * j).to(torch.int8) + (i * j).to(torch.uint8) + (i.short() * 999 * j.short()).sign())",
    "s * ((i.int() * 123456789 * j.int()) >> 28)",
    "s + (i > j) + (i + 3 <= j) + (i * j == 0) + ((i > 9) + (j > 9)) + (i > 9) * (j > 9) + (i + j) / 8",
    "s * t.normal('dense', 2, 45, 38, 3)[b, i, j, h] + t.normal('chained', 3, 38, 45)[h][j][i]",
    "s * t.normal('x', 3, 5, 38)[h, :, j].sum() + t.normal('y', 45, 2, 3)[i, ..., h][-1]",
    "s * t.normal('flipped', 3, 200)[2 - h, 2 * (j - i) + 100] + t.normal('wraps', 50)[i - j]",
    "s + t.normal('by_head', 3, 7)[h // 2, t.integers('graph', -7, 7, 2, 45, 38)[b, i, j]]",
    "s * (t.normal('x', 45, 6)[i].tanh() * 2)[t.integers('kind', 0, 6, 38)[j]]",
    "s + torch.atan((i * j % 11).float()) + torch.lgamma(abs(i - j) + 1.0) / 99",
    "s + torch.dot(t.normal('u', 45, 3)[i], t.normal('v', 38, 3)[j])",
    "s - (t.normal('u', 45, 2)[i] - t.normal('v', 38, 2)[j]).pow(2).sum(-1).sqrt()",
    "s * (t.normal('u', 45, 2)[i] * t.normal('v', 38, 2)[j])[1]",
]
FUSED = [
    "s",
    "s + 2",
    "(s + i) / 3 - (j * 2.0 - s) * t.normal('x', 3)[h]",
    "s + (i.float() - j.float()).abs().sqrt() + (i >= j) + (j - i + t.integers('shift', 0, 9, 2)[b]) % 5",
    "s + 0.25 * (t.normal('x', 45)[i] - t.normal('x', 45)[j]) + t.normal('y', 38)[j] * h",
    "torch.where(i >= j, s, -INF)",
    "torch.where(i < j, -INF, s + torch.log((i - j + 1).float()))",
    "torch.where((i > j + 9) | (j % 5 == 0) | (i == 3), -INF, s * 2) / 3",
    "torch.where(i > j, s + 1, s - t.normal('x', 3)[h]) + torch.where(i % 2 == 0, s, 2 * s)",
    "torch.where((j < 9) | (i // 4 >= j // 4), s, torch.full_like(s, -INF))",
    "s + t.normal('x', 3, 32)[h, torch.where(i - j < 8, (i - j).clamp(min=0), 4 * (i - j).clamp(min=1).log().long())]",
    "s + t.normal('x', 30)[t.integers('p', 0, 30, 45)[i] - t.integers('p', 0, 30, 45)[j]].tanh() * t.normal('y', 3)[h]",
    "s - torch.sqrt((i // 8 - j // 8) ** 2 + (i % 8 - j % 8) ** 2)",
    "s + t.normal('dense', 2, 3, 45, 38)[b, h, i, j]",
    "s + F.linear(F.linear((i - j).to(s.dtype)[None], t.normal('w', 5, 1)).tanh(), t.normal('v', 3, 5))[h]",
    "s + F.embedding(i - j + 38, t.normal('x', 90, 3))[h] + sum(x * 2 for x in t.normal('y', 38, 2)[j])",
]


@pytest.mark.parametrize("text", OF_THE_SCORE + OF_THE_INDICES + FUSED)
def test_values_and_gradients_are_those_of_torch(backend, text):
    check(backend, expression(text))


@pytest.mark.parametrize("text", FUSED)
def test_algebra_reaches_the_fast_form(text):
    assert path_of(expression(text)) == "fused"


def drawn(draw, depth, kind):
    """An expression whose corners lie where float32 and float64 agree."""
    leaves = {
        "integer": ["i", "j", "(i - j)", "h", "b", "(j // 8)", "(i % 4)", "t.integers('n', -9, 9, 2, 45)[b, i]"],
        "float": ["s", "s", "(j / 8)", "t.normal('x', 3, 45)[h, i]", "t.normal('x', 3, 45)[h, j]", "t.normal('y')"],
    }
    forms = {
        "integer": ["(I + I)", "(I - I)", "(3 - I)", "(I * 2)", "(I // 3)", "(I % 5)", "abs(I)", "I.clamp(-4, 6)"],
        "float": [
            "(F + F)",
            "(F - F)",
            "(F * 0.5)",
            "(F * F)",
            "(-F)",
            "(F + I / 8)",
            "torch.where(B, F, F)",
            "F.tanh()",
        ],
        "bool": ["(I < I)", "(I >= I)", "(I == I)", "(I > 2)", "(B & B)", "(B | B)", "(~B)"],
    }
    forms["float"] += ["t.normal('z', 7, 9)[I % 7, I.clamp(-9, 8)]", "t.normal('w', 4000)[I]"]
    if kind != "bool" and (depth <= 0 or draw.random() < 0.15):
        return draw.choice(leaves[kind])
    kinds, form = {"I": "integer", "F": "float", "B": "bool"}, draw.choice(forms[kind][: 4 if depth <= 0 else None])
    return "".join(drawn(draw, depth - 1, kinds[letter]) if letter in kinds else letter for letter in form)


@pytest.mark.parametrize("seed", range(40))
def test_drawn_functions(backend, seed):
    draw = random.Random(seed)
    text = f"s + {drawn(draw, 3, 'float')}"
    check(backend, expression(f"torch.where({drawn(draw, 2, 'bool')}, {text}, -INF)" if seed % 2 else text))


def lowered(function, q=None, **changes):
    sizes = {"batch": 4, "heads": 16, "queries": 4096, "keys": 4096, "cu_seqlens": None, "cu_seqlens_k": None}
    return lower(function, torch.zeros(()) if q is None else q, **sizes | changes)


def test_slices_are_views_and_what_reads_no_tensor_is_kept():
    table, decay = torch.randn(16, 8192), torch.randn(4, 16, 4096)
    (view,) = lowered(lambda s, b, h, i, j: s + table[h, i - j + 4096])[1]
    assert view.data_ptr() == table[0, 1:].data_ptr()
    (both,) = lowered(lambda s, b, h, i, j: s + decay[b, h, i] - decay[b, h, j])[1]
    assert both.data_ptr() == decay.data_ptr()
    first, second = (lowered(lambda s, b, h, i, j: s + (j - i) * torch.exp2(-h))[1][0] for _ in range(2))
    assert first is second


def test_the_tables_of_a_packed_call_grow_with_its_tokens():
    offsets, x = torch.arange(0, 4097, 8), torch.randn(512, 16, 16)

    def function(s, b, h, i, j):
        return s * x[b, h, i] + x[b, h, j] + x[b, h, i - j] + x[b, h, 0] * (i - j)

    tables = lowered(function, batch=512, cu_seqlens=offsets, cu_seqlens_k=offsets)[1]
    assert max(table.numel() for table in tables) <= 16 * 8192


def test_each_call_sees_the_functions_values_and_tensors(backend):
    scores, state = torch.randn(SIZES[:3]).to(backend.device), {}

    def function(s, b, h, i, j):
        return s * state["gain"] + state["table"][j] + (i + state["shift"]) // 2

    with torch.inference_mode():  # what is kept from here must serve training too
        state |= {"gain": 1, "table": scores[0, 0].clone(), "shift": 1}
        new_scores(function, scores)
    for change in ({}, {"gain": 2.0}, {"shift": 1.0}, {"shift": 4}, {}):
        state |= change | {"table": torch.randn(QUERIES).to(backend.device).requires_grad_()}
        for _ in range(2):
            state["table"].data.add_(1)
            torch.testing.assert_close(new_scores(function, scores), by_torch(function, scores))


def test_indices_wrap_and_are_then_clamped(backend):
    scores, table = torch.zeros(SIZES[:3], device=backend.device), torch.randn(10).to(backend.device)
    for index in (lambda i, j: i - j, lambda i, j: i * j - 99, lambda i, j: 2 * i - j):
        found = new_scores(lambda s, b, h, i, j, index=index: s + table[index(i, j)], scores)
        expected = by_torch(lambda s, b, h, i, j, index=index: table[index(i, j).clamp(-10, 9)], scores)
        torch.testing.assert_close(found, expected)


def test_the_gradient_of_a_16_bit_table_is_rounded_once():
    table = torch.zeros(2, dtype=torch.bfloat16, requires_grad=True)
    (found,) = lowered(lambda s, b, h, i, j: s + table[j % 2])[1]
    assert torch.autograd.grad(found.sum(), table)[0].tolist() == [2048, 2048]


def logarithmic(t, s, b, h, i, j):
    return s - t.normal("gain", 8)[h] * torch.log(1 + t.normal("rate", 8)[h].exp() * (i - j))


def logarithmic_everywhere(t, s, b, h, i, j):
    return logarithmic(t, s, b, h, i, torch.minimum(i, j))


@pytest.mark.unguarded
@pytest.mark.parametrize("compiled", [False, True])
def test_entries_that_no_score_reads_spoil_no_gradient(backend, compiled):
    torch.compiler.reset()
    call = cases.build(Scored(40, causal=True), backend.dtypes[0], backend.device)
    attention = torch.compile(exattn.attention, fullgraph=True, backend="aot_eager", disable=not compiled)
    results = score_cases.run(call, logarithmic, attention=attention)
    checking.compare(results, score_cases.expect(call, logarithmic_everywhere))


def test_the_gradient_of_a_large_gather_has_the_same_bits(backend):
    table, threads = torch.randn(16, 5).to(backend.device).requires_grad_(), torch.get_num_threads()
    (found,) = lowered(lambda s, b, h, i, j: s + table[h // 4, (i - j) % 5], table)[1]
    incoming = torch.randn_like(found)
    try:
        torch.set_num_threads(4)
        first, *others = (torch.autograd.grad(found, table, incoming, retain_graph=True)[0] for _ in range(5))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(first, other) for other in others)


def test_no_table_of_all_pairs_is_larger_than_the_callers():
    dense, graph, x = torch.randn(512, 512), torch.randint(9, (2, 512, 512)), torch.randn(16, 9, requires_grad=True)
    for function in (lambda s, b, h, i, j: s + dense[i, j] * h, lambda s, b, h, i, j: s + x[h, graph[b, i, j]]):
        assert max(table.numel() for table in lowered(function, batch=2, queries=512, keys=512)[1]) <= graph.numel()


def test_wide_integers_are_exact_or_refused():
    scores, times = torch.zeros(SIZES[:3]), 2**40 + torch.arange(QUERIES) * 3

    def hoisted(s, b, h, i, j):
        return s + (times[i] - times[0]) * (times[j] % 7) + ((i - j) * 2**50 >> 48)

    torch.testing.assert_close(new_scores(hoisted, scores), by_torch(hoisted, scores))
    with pytest.raises(RuntimeError, match="the kernels have 32 bits"):
        new_scores(lambda s, b, h, i, j: s + (times[i] == times[j]), scores)
    with pytest.raises(RuntimeError, match="the kernels have 32 bits"):  # they fit, but their difference need not
        new_scores(lambda s, b, h, i, j: s + ((times % 2**31 - 2**31)[i] - (times % 9)[j]), scores)
    with pytest.raises(NotImplementedError, match="mul on integers that may need more than 32 bits"):
        lowered(lambda s, b, h, i, j: s + i * j % 7, queries=2**17, keys=2**17)
    assert new_scores(lambda s, b, h, i, j: s + (s + 1e12).long() % 7, scores).isnan().all()


def repeated(function, times, x):
    for _ in range(times):
        x = function(x)
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda t, s, b, h, i, j: repeated(lambda x: (x + x) / 2, 40, s + t.normal("key", KEYS)[j]),
        lambda t, s, b, h, i, j: s + repeated(lambda x: (x + x) / 2, 30, (i * j).sin()),
        lambda t, s, b, h, i, j: torch.where(repeated(lambda x: x & x, 40, (i < 30) & (j > 3)), s, -INF),
    ],
)
def test_a_value_that_is_used_twice_is_traced_once(backend, function):
    check(backend, function)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.round())
    backward = staticmethod(lambda context, gradient: gradient)


TRAINED = torch.zeros(99, requires_grad=True)


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda s, b, h, i, j: torch.lgamma(s), NotImplementedError, "lgamma on the score"),
        (lambda s, b, h, i, j: s.detach(), NotImplementedError, "detach on the score"),
        (lambda s, b, h, i, j: torch.atan2(TRAINED[i], TRAINED[j]), NotImplementedError, "atan2 on both the query"),
        (lambda s, b, h, i, j: s if i > j else -s, NotImplementedError, "`if`"),
        (lambda s, b, h, i, j: s * [1, 2][h], NotImplementedError, "an index into a list"),
        (lambda s, b, h, i, j: math.exp(s), NotImplementedError, "math module"),
        (lambda s, b, h, i, j: s.item(), NotImplementedError, r"item\(\)"),
        (lambda s, b, h, i, j: s + torch.rand_like(i.float()), NotImplementedError, "rand_like"),
        (lambda s, b, h, i, j: s + torch.take(TRAINED, i), NotImplementedError, "take on a tensor that needs"),
        (lambda s, b, h, i, j: StraightThrough.apply(s), NotImplementedError, "autograd.Function"),
        (lambda s, b, h, i, j: TRAINED.detach().add_(s), NotImplementedError, "add_.*writes"),
        (lambda s, b, h, i, j: TRAINED[i, j], IndexError, "2 indices"),
        (lambda s, b, h, i, j: None, TypeError, "one number for each score"),
        (lambda s, b, h, i, j: TRAINED * h, TypeError, "one number for each score"),
        (lambda s, b, h, i, j: sum(torch.sin(s * n) for n in range(99)), NotImplementedError, "steps"),
        (lambda s, b, h, i, j: repeated(torch.sin, 3000, s), NotImplementedError, "3000 operations.*too long"),
        (lambda s, b, h, i, j: s + repeated(torch.sin, 3000, j), NotImplementedError, "3001 operations.*too long"),
        (lambda s, b, h, i, j: s if s.is_cuda else -s, NotImplementedError, "the property is_cuda"),
        (lambda s, b, h, i, j: s + TRAINED.detach().numpy()[j], NotImplementedError, "NumPy"),
        ("s + 1", TypeError, "score must be a function"),
    ],
)
def test_refusals_name_the_cause(function, error, words):
    q = torch.zeros(1, 64, 2, 8)
    with pytest.raises(error, match=words):
        exattn.attention(q, q, q, score=function)


@pytest.mark.unguarded
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_jit_trace_is_refused():
    with pytest.raises(NotImplementedError, match=r"use torch\.export"):
        torch.jit.trace(lambda q: exattn.attention(q, q, q, score=lambda s, *_: s.tanh()), torch.zeros(1, 64, 2, 8))


@pytest.mark.unguarded
def test_writes_in_place_and_numbers_that_change_under_the_compiler():
    scores, step = torch.randn(SIZES[:3]), torch.tensor(0.25)

    def with_gain(run, gain):
        def function(s, b, h, i, j):
            same = product = s * gain
            product += j
            product /= 4
            other = s + 1
            other -= step
            return same + other

        return run(function, scores)

    torch.compiler.reset()
    compiled = torch.compile(with_gain, fullgraph=True, backend="eager")
    for run, gain in ((with_gain, 1.5), (compiled, 1.5), (compiled, 2.5)):
        torch.testing.assert_close(run(new_scores, gain), with_gain(by_torch, gain))


@pytest.mark.unguarded
def test_the_compiler_does_not_drop_a_functions_own_gradient():
    torch.compiler.reset()
    q = torch.zeros(1, 8, 2, 8, requires_grad=True)
    with pytest.raises(NotImplementedError, match=r"autograd\.Function"):
        torch.compile(exattn.attention, backend="eager")(q, q, q, score=lambda s, *_: StraightThrough.apply(s))


@pytest.mark.unguarded
def test_the_compiler_does_not_swap_the_operands_of_a_product():
    torch.compiler.reset()
    q, rows, weight = torch.randn(1, 8, 2, 8), torch.randn(8, 3), torch.randn(3, 3)

    def function(s, b, h, i, j):
        return s + (rows[j] @ weight)[0]

    found = torch.compile(exattn.attention, backend="eager")(q, q, q, score=function)
    torch.testing.assert_close(found, exattn.attention(q, q, q, score=function))


@pytest.mark.unguarded
def test_a_function_may_break_the_compilers_graph():
    def function(s, b, h, i, j):
        term = TRAINED[i - j] + i * j % 3
        torch._dynamo.graph_break()
        return s + term

    torch.compiler.reset()
    q = torch.randn(1, 8, 2, 8)
    found = torch.compile(exattn.attention, backend="eager")(q, q, q, score=function)
    torch.testing.assert_close(found, exattn.attention(q, q, q, score=function))


@pytest.mark.parametrize("shape", [(0, 5, 2, 8), (2, 0, 2, 8)])
def test_an_empty_call_may_capture_empty_tensors(backend, shape):
    q = torch.zeros(shape, device=backend.device)
    assert exattn.attention(q, q, q, score=lambda s, b, h, i, j: s + q[b, i, h, 0]).shape == shape


@pytest.mark.unguarded
@pytest.mark.parametrize(
    "text",
    [
        "(x[0, 0] - s) / x[0, 1] + x[1, 1] / (s * s + 1) + (s < x[0, 2]) + (x[0, 3] < s) + (s + 4) ** x[1, 0]",
        "torch.where(n[i] >= n[j], F.softplus(s).to(x.dtype) + x[h][n[j] % 5].float(), s - x[0, 0] * (i - j))",
        "s + x[h, ..., j][None].sum() + (x[:, 1] * h)[h] + F.embedding(j, x.T)[h].type((s * 2).dtype)",
        "modules[0](s) + modules[1](j)[h] + modules[2]((i - j).float()[None])[h]",
        "s + x[h][n[3]] + (i // n[2]) * (j % n[3]) + (i >> n[1]) + (j & n[5]) + x[h] @ x[0] + torch.matmul(x, x[h])[1]",
    ],
)
def test_the_compiler_records_what_an_eager_call_does(text):
    x, n = torch.randn(2, 9), torch.arange(9)
    modules = torch.nn.LeakyReLU(), torch.nn.Embedding(9, 2), torch.nn.Linear(1, 2)
    function = eval(f"lambda s, b, h, i, j: {text}", {"torch": torch, "F": F, "x": x, "n": n, "modules": modules})

    def program():
        return lowered(function, x, heads=2, queries=9, keys=9)

    torch.compiler.reset()
    (steps, tables), (own_steps, own_tables) = torch.compile(program, fullgraph=True, backend="eager")(), program()
    assert steps == own_steps and all(map(torch.equal, tables, own_tables))


@pytest.mark.unguarded
@pytest.mark.parametrize(
    ("scored", "compiler"), [(Scored(70, keys=90, function="image"), "inductor"), (Scored(packed=(9, 70)), "aot_eager")]
)
def test_both_passes_under_the_compiler(backend, scored, compiler):
    torch.compiler.reset()
    call = cases.build(scored, backend.dtypes[0], backend.device)
    compiled = torch.compile(exattn.attention, fullgraph=True, backend=compiler)
    first = score_cases.run(call, scored.function, attention=compiled)
    checking.compare(first, score_cases.expect(call, scored.function))
    with torch.compiler.set_stance("fail_on_recompile"):
        checking.assert_same_bits(first, score_cases.run(call, scored.function, attention=compiled))


@pytest.mark.unguarded
def test_new_lengths_seldom_compile_again():
    torch.compiler.reset()
    table, graphs = torch.randn(2, 300, requires_grad=True), []

    def attend(q):
        return exattn.attention(q, q, q, score=lambda s, b, h, i, j: s + table[h, i - j] + table[b % 2, j])

    compiled = torch.compile(attend, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for batch, length in ((2, 20), (3, 70), (4, 71), (5, 100), (2, 128), (3, 99)):
        q = torch.randn(batch, length, 2, 8)
        found, expected = compiled(q), attend(q)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), table) for out in (found, expected)))
    assert len(graphs) == 2


def test_transforms_of_torch_func():
    q, tables = torch.randn(1, 20, 2, 8), torch.randn(3, 7)

    def loss(table):
        return exattn.attention(q, q, q, score=lambda s, b, h, i, j: s + table[(i - j) % 7].exp()).square().sum()

    expected = [torch.autograd.grad(loss(table), table)[0] for table in tables.clone().requires_grad_()]
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(tables), torch.stack(expected))
