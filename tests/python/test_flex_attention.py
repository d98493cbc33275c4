"""exattn.flex_attention against float64, with PyTorch's own BlockMask."""

import inspect
import itertools

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.experimental._paged_attention import PagedAttention

import cases
import checking
import exattn
import score_cases
from exattn._flex_attention import masks
from score_cases import Scored, Tensors

pytestmark = pytest.mark.one_per_device

CASE = Scored(200, keys=300, size=32, heads=4, kv_heads=2, d_lse=True)


def through_flex(block_mask, function=exattn.flex_attention):
    def attention(q, k, v, score, return_lse, mask=None):
        turned = (x.transpose(1, 2) for x in (q, k, v))
        out, lse = function(*turned, score, block_mask, enable_gqa=True, return_lse=return_lse)
        return out.transpose(1, 2), lse

    return attention


def check(backend, block_mask, dense, function="distance", attention=exattn.flex_attention):
    call = cases.build(CASE, backend.dtypes[0], backend.device)
    call.options = {} if dense is None else {"mask": dense}
    results = score_cases.run(call, function, attention=through_flex(block_mask, attention))
    checking.compare(results, score_cases.expect(call, function))


def both_masks(backend, mask_mod, batch=None, heads=None, **options):
    sizes = CASE.queries, CASE.keys
    block_mask = flex.create_block_mask(mask_mod, batch, heads, *sizes, device=backend.device, **options)
    return block_mask, flex.create_mask(mask_mod, batch, heads, *sizes, device=backend.device)


def options_of(block_mask):
    q, k = (block_mask.kv_indices.new_zeros(2, 4, n, 1) for n in block_mask.seq_lengths)
    return masks.mask_options(block_mask, q, k)


def test_it_has_the_arguments_of_pytorchs():
    def arguments(function):
        return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]

    assert arguments(exattn.flex_attention) == arguments(flex.flex_attention)


def test_without_a_mask(backend):
    check(backend, None, None, "every_term")


BANDS = {
    "all": flex.noop_mask,
    "causal": lambda b, h, i, j: i >= j,
    "strict": lambda b, h, i, j: i > j + 20,
    "reversed": lambda b, h, i, j: i <= j - 7,
    "window": flex.and_masks(lambda b, h, i, j: j <= i + 100, lambda b, h, i, j: i - j < 30),
    "ahead": lambda b, h, i, j: (j - i - 150).abs() < 9,
}


@pytest.mark.parametrize("name", BANDS)
def test_a_band_needs_no_tiles(backend, name):
    block_mask, dense = both_masks(backend, BANDS[name])
    assert "mask" not in options_of(block_mask)
    check(backend, block_mask, dense)


@pytest.mark.parametrize("block_size", [128, 256, (32, 80)])
@pytest.mark.parametrize("name", ["dilated", "nothing", "by head", "documents"])
def test_other_masks(backend, name, block_size, monkeypatch):
    for step in ("CPU_STEP", "GPU_STEP"):  # so that the tiles come in several parts
        monkeypatch.setattr(f"exattn._masks.tiling.{step}", 5)
    document = torch.randint(90, (2, 300)).eq(0).cumsum(-1).to(backend.device)
    mask_mod, batch, heads = {
        "dilated": (lambda b, h, i, j: ((i - j) % 3 == 0) & (i >= j), None, None),
        "nothing": (lambda b, h, i, j: i > j + 999, None, None),
        "by head": (lambda b, h, i, j: j < i * h, None, 4),
        "documents": (lambda b, h, i, j: document[b, i] == document[b][j], 2, None),
    }[name]
    check(backend, *both_masks(backend, mask_mod, batch, heads, BLOCK_SIZE=block_size))


def blocks_of(backend, rows):
    """Counts and indices from lists of columns."""
    indices = [[*row, 0, 0, 0][:3] for row in rows]
    return [checking.integers(backend, [[x]]) for x in (list(map(len, rows)), indices)]


def test_the_tables_overrule_the_function_outside_partial_blocks(backend):
    def mask_mod(b, h, i, j):
        return i + 50 * h >= j

    tables = *blocks_of(backend, [[0], [1]]), *blocks_of(backend, [[2], []])
    for function in (mask_mod, BANDS["causal"]):
        block_mask = flex.BlockMask.from_kv_blocks(*tables, mask_mod=function, seq_lengths=(200, 300))
        dense = flex.create_mask(function, 1, 4, 200, 300, device=backend.device).clone()
        dense[..., :128, 128:256], dense[..., :128, 256:] = False, True
        dense[..., 128:, :128] = dense[..., 128:, 256:] = False
        check(backend, block_mask, dense)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_changes_to_a_mask_are_seen(backend, mode):
    q, k, v = checking.normal(backend, backend.dtypes[0], (1, 2, 200, 32), *[(1, 2, 300, 32)] * 2)
    with mode():
        shift, state = checking.integers(backend, 5), {"stride": 2}
        counts, indices = blocks_of(backend, [[0, 1], [0, 1, 2]])

        def mask_mod(b, h, i, j):
            return (i + shift >= j) & (j % state["stride"] == 0)

        block_mask = flex.BlockMask.from_kv_blocks(counts, indices, mask_mod=mask_mod, seq_lengths=(200, 300))
        for change in (
            shift.neg_,
            lambda: shift.data.fill_(70),
            lambda: state.update(stride=3),
            lambda: counts.sub_(1),
        ):
            exattn.flex_attention(q, k, v, block_mask=block_mask)
            change()
            listed = block_mask.to_dense().bool().repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :200, :300]
            dense = flex.create_mask(mask_mod, 1, 1, 200, 300, device=backend.device) & listed
            expected = exattn.attention(q, k, v, mask=dense, layout="bhsd")
            torch.testing.assert_close(exattn.flex_attention(q, k, v, block_mask=block_mask), expected)


def test_a_mask_is_read_once(backend, monkeypatch):
    limit = checking.integers(backend, 150)
    block_mask, dense = both_masks(backend, lambda b, h, i, j: (j < limit) | (i == j))
    check(backend, block_mask, dense)
    monkeypatch.delattr("exattn._masks.flex.block_states")
    check(backend, block_mask, dense)


def test_pytorchs_paged_attention(backend):
    q, k, v = checking.normal(backend, backend.dtypes[0], *[(2, 2, 256, 32)] * 3)
    pages, pools = PagedAttention(6, 128, 2, backend.device), [q.new_zeros(1, 2, 768, 32) for _ in range(2)]
    for length, sequence in itertools.product((100, 256), range(2)):
        pages.reserve(*(checking.integers(backend, x, torch.int64) for x in (sequence, length)))
    positions = torch.arange(256, device=backend.device).expand(2, -1)
    pages.assign(torch.arange(2, device=backend.device), positions, k, v, *pools)
    score = score_cases.bound_to("distance", Tensors(backend.device, trained=False))
    logical = flex.create_block_mask(BANDS["causal"], 2, None, 256, 256, device=backend.device)
    found = exattn.flex_attention(q, *pools, pages.get_score_mod(score), pages.convert_logical_block_mask(logical))
    expected = exattn.attention(q, k, v, causal=True, score=score, layout="bhsd")
    checking.assert_near("out", found, expected.double(), 2 * checking.rounding_step(q.dtype) * v.abs().max())


@pytest.mark.parametrize(("lse", "largest"), list(itertools.product((False, True), repeat=2)))
def test_auxiliary_results(backend, lse, largest):
    q, k, v = (x.requires_grad_() for x in checking.normal(backend, torch.float32, *[(2, 2, 40, 16)] * 3))
    request = flex.AuxRequest(lse=lse, max_scores=largest)
    out, found = exattn.flex_attention(q, k, v, lambda s, b, h, i, j: s + h, scale=0.5, return_aux=request)
    scores = q.double() @ k.double().mT / 2 + torch.arange(2, device=q.device)[:, None, None]
    expected = flex.AuxOutput(
        scores.logsumexp(-1).float() if lse else None, scores.amax(-1).float() if largest else None
    )
    assert type(found) is flex.AuxOutput and not (largest and found.max_scores.requires_grad)
    torch.testing.assert_close((out, found), ((scores.softmax(-1) @ v.double()).float(), expected))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_output_has_the_strides_of_the_query(backend, order):
    (q,) = checking.normal(backend, backend.dtypes[0], (3, 4, 5, 8))
    q = q.permute(*order, 3)
    out = exattn.flex_attention(q, q, q)
    assert out.stride() == q.stride()
    torch.testing.assert_close(out, exattn.flex_attention(*[q.contiguous()] * 3))


def test_one_batch_of_keys_serves_all_queries(backend):
    q, k = checking.normal(backend, torch.float32, (3, 2, 40, 16), (1, 2, 50, 16))
    results = []
    for spread in (lambda x: x, lambda x: x.repeat(3, 1, 1, 1)):
        out = exattn.flex_attention(q, spread(k.requires_grad_()), spread(k))
        results.append((out, *torch.autograd.grad(out.square().sum(), k)))
    torch.testing.assert_close(*results)


def test_refusals():
    q, causal = torch.zeros(2, 4, 200, 8), BANDS["causal"]
    block_mask = flex.create_block_mask(causal, None, None, 200, 200, device="cpu")
    for arguments, error, words in (
        ({"query": q[0]}, ValueError, "query has rank 3"),
        ({"key": q.numpy()}, TypeError, "key must be a PyTorch tensor"),
        ({"key": q[:, :2], "value": q[:, :2]}, ValueError, "enable_gqa"),
        ({"query": q[:, :, :100], "block_mask": block_mask}, ValueError, "100 queries and 200 keys"),
        ({"block_mask": flex.create_block_mask(causal, 3, None, 200, 200, device="cpu")}, ValueError, "3 sequences"),
        ({"block_mask": q > 0}, TypeError, "FlexAttention's BlockMask"),
        ({"return_lse": True, "return_aux": flex.AuxRequest()}, ValueError, "return_lse and return_aux"),
        (dict.fromkeys(("query", "key", "value"), q.double()), TypeError, "float64"),
    ):
        with pytest.raises(error, match=words):
            exattn.flex_attention(**{"query": q, "key": q, "value": q} | arguments)


@pytest.mark.unguarded
def test_under_the_compiler(backend):
    torch.compiler.reset()
    compiled = torch.compile(exattn.flex_attention, fullgraph=True, backend="aot_eager")

    def masks_up_to(limit):
        return both_masks(backend, lambda b, h, i, j: (j < limit) | (i >= j))

    check(backend, *masks_up_to(checking.integers(backend, 30)), attention=compiled)
    later = masks_up_to(checking.integers(backend, 256))
    with torch.compiler.set_stance("fail_on_recompile"):
        check(backend, *later, attention=compiled)


@pytest.mark.unguarded
@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("name", ["causal", "dilated", "shifted"])
def test_a_captured_graph(backend, name):
    call, tensors, graph = cases.build(CASE, torch.bfloat16, "cuda"), Tensors("cuda"), torch.cuda.CUDAGraph()
    call.options, shift = {}, checking.integers(backend, 0)
    functions = {"dilated": lambda b, h, i, j: (i - j) % 3 == 0, "shifted": lambda b, h, i, j: (i - j + shift) % 3 == 0}
    attention = through_flex(both_masks(backend, (BANDS | functions)[name])[0])
    score_cases.run(call, "pair", attention=attention, tensors=tensors)
    with torch.cuda.graph(graph):
        results = score_cases.run(call, "pair", attention=attention, tensors=tensors)
    for _ in range(2):
        shift += 1
        tensors.made["pair"].detach().normal_()
        graph.replay()
        checking.assert_same_bits(score_cases.run(call, "pair", attention=attention, tensors=tensors), results)
