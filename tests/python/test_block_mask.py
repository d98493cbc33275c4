"""A BlockMask, however it was built, keeps what the dense mask keeps."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention

import exattn
from checking import assert_near, normal
from exattn import BlockMask


def assert_keeps(backend, block_mask, dense):
    """With equal scores and one-hot values, the output shows which keys each row sees."""
    batch, heads, queries, keys = dense.shape
    assert block_mask.shape == dense.shape
    q, k = (torch.zeros(batch, n, heads, 8, dtype=torch.bfloat16, device=backend.device) for n in (queries, keys))
    one_hot = torch.eye(keys, dtype=torch.bfloat16, device=backend.device)[None, :, None].expand(batch, -1, heads, -1)
    outs = [exattn.attention(q, k, v.contiguous(), mask=block_mask) for v in one_hot.split(128, -1)]
    assert_near("mask", torch.cat(outs, -1).transpose(1, 2) != 0, dense)


def neighbours(batch, head, query, key):
    return (abs(query - key) <= 140 + 60 * head) & (key >= 50 * batch)


def dense_of(keeps, batch, heads, queries, keys, device):
    indices = torch.meshgrid(*(torch.arange(n, device=device) for n in (batch, heads, queries, keys)), indexing="ij")
    return keeps(*indices)


def test_from_a_dense_mask(backend):
    dense = dense_of(neighbours, 2, 2, 520, 450, backend.device)
    assert_keeps(backend, BlockMask.from_dense(dense), dense)
    assert_keeps(backend, BlockMask.from_dense(dense[1, 1].mT), dense[1:, 1:].mT)


@pytest.mark.parametrize("indices", ["numpy", "torch"])
def test_from_a_function(backend, indices):
    device = backend.device if indices == "torch" else None
    mask = BlockMask.from_function(neighbours, 520, 450, batch=2, heads=2, device=device)
    assert_keeps(backend, mask.to(backend.device), dense_of(neighbours, 2, 2, 520, 450, backend.device))


def test_a_function_sees_no_index_past_the_end_and_may_broadcast(backend):
    in_use = torch.rand(130, device=backend.device) < 0.5
    mask = BlockMask.from_function(lambda b, h, i, j: in_use[j], 70, 130, device=backend.device)
    assert_keeps(backend, mask, in_use.expand(1, 1, 70, 130))


@pytest.mark.parametrize("size", [(1, 1), (16, 16), (100, 48), (128, 128), (256, 64), (300, 1000)], ids=str)
def test_from_a_table_of_blocks(backend, size):
    table = torch.rand(2, -(-400 // size[0]), -(-530 // size[1])) < 0.5
    table[0, : 256 // size[0]], table[1, :, : 256 // size[1]] = True, False
    table = table.to(backend.device)
    dense = table.repeat_interleave(size[0], 1).repeat_interleave(size[1], 2)[None, :, :400, :530]
    mask = BlockMask.from_blocks(table, size, 400, 530)
    assert_keeps(backend, mask, dense)
    assert mask.density == BlockMask.from_dense(dense).density


@pytest.mark.parametrize("size", [128, 48, (256, 64)], ids=str)
def test_from_flex_attention(backend, size):
    document = (torch.arange(400, device=backend.device) // 290).repeat(2, 1)

    def mask_mod(batch, head, query, key):
        return (document[batch][query] == document[batch][key]) & (key <= query + 9 * head)

    flex = flex_attention.create_block_mask(mask_mod, 2, 2, 400, 380, backend.device, BLOCK_SIZE=size)
    dense = flex_attention.create_mask(mask_mod, 2, 2, 400, 380, backend.device)
    assert_keeps(backend, BlockMask.from_flex(flex), dense)


def test_flex_attention_runs_mask_mod_on_partial_blocks_only(backend):
    def table(*values):
        return torch.tensor(values, dtype=torch.int32, device=backend.device)[None, None]

    partial, full = (table(1, 0), table([1, 0], [1, 1])), (table(1, 1), table([0, 1], [0, 1]))
    flex = flex_attention.BlockMask.from_kv_blocks(*partial, *full, mask_mod=lambda b, h, i, j: j % 2 == h)
    dense = dense_of(lambda b, h, i, j: (j < 128) | ((i < 128) & (j % 2 == h)), 1, 2, 256, 256, backend.device)
    assert_keeps(backend, BlockMask.from_flex(flex, heads=2), dense)


def in_place(batch, head, query, key):
    kept = key <= query
    kept &= key >= 50 * batch
    return kept


@pytest.mark.parametrize(
    ("way", "keeps", "axis"),
    [
        *((way, lambda b, h, i, j: j >= 50 * (b // 2), 0) for way in ("numpy", "torch", "flex")),
        *((way, lambda b, h, i, j: j <= i + h, 1) for way in ("numpy", "torch", "flex")),
        *((way, in_place, 0) for way in ("numpy", "torch")),
        ("numpy", lambda b, h, i, j: j < np.array([200, 200, 10])[b], 0),
        ("numpy", lambda b, h, i, j: j <= i + h if i.min() > 0 or j.max() > 127 else j <= i, 1),
        ("flex", lambda b, h, i, j: j < torch.tensor([200, 200, 10], device=j.device)[b], 0),
    ],
)
def test_a_function_that_reads_an_index_does_not_broadcast_along_it(backend, way, keeps, axis):
    def build(batch, heads):
        if way == "flex":  # its tables hold index 0 alone
            flex = flex_attention.create_block_mask(keeps, None, None, 260, 260, backend.device)
            return BlockMask.from_flex(flex, batch=batch, heads=heads)
        device = backend.device if way == "torch" else None
        return BlockMask.from_function(keeps, 260, 260, batch=batch or 1, heads=heads or 1, device=device)

    def call(mask, batch, heads):
        (q,) = normal(backend, torch.bfloat16, (batch, heads, 260, 8))
        return exattn.attention(q, q, q, mask=mask.to(backend.device), layout="bhsd")

    single, sizes = pickle.loads(pickle.dumps(build(None, None).numpy())), [(3, 1), (1, 3)]
    assert call(single, *sizes[1 - axis]).isfinite().all()
    with pytest.raises(ValueError, match=f"^mask has shape .* build it with {('batch', 'heads')[axis]}=3"):
        call(single, *sizes[axis])
    dense = torch.as_tensor(
        keeps(*(x.numpy() if way == "numpy" else x for x in dense_of(lambda *x: x, *sizes[axis], 260, 260, "cpu")))
    )
    assert_keeps(backend, build(*sizes[axis]).to(backend.device), dense.to(backend.device))


def test_flex_attentions_combined_masks_broadcast():
    both = flex_attention.and_masks(flex_attention.noop_mask, lambda b, h, i, j: j <= i)
    mask, q = (
        BlockMask.from_flex(flex_attention.create_block_mask(both, None, None, 9, 9, "cpu")),
        torch.randn(2, 9, 3, 8),
    )
    torch.testing.assert_close(exattn.attention(q, q, q, mask=mask), exattn.attention(q, q, q, causal=True))
    with pytest.raises(ValueError, match=r"^batch is 3; it must be 2"):
        BlockMask.from_flex(flex_attention.create_block_mask(both, 2, None, 9, 9, "cpu"), batch=3)


def test_only_mixed_tiles_keep_bits():
    mask = BlockMask.from_dense(np.tri(512, dtype=bool))
    assert (mask.density, mask.nbytes) == (10 / 16, 16 * 4 + 4 * 128 * 128 // 8)
    assert BlockMask.from_blocks(np.eye(8, dtype=bool), 256).nbytes == 16 * 16 * 4


def test_it_serves_either_framework_and_survives_pickling():
    q, dense = torch.randn(1, 200, 2, 8), torch.rand(200, 200) < 0.5
    expected = exattn.attention(q, q, q, mask=dense)
    for mask in (BlockMask.from_dense(dense), pickle.loads(pickle.dumps(BlockMask.from_dense(dense.numpy())))):
        for x in (q, q.numpy()):
            assert np.array_equal(exattn.attention(x, x, x, mask=mask), expected)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(queries, keys):
    q, k, dense = torch.ones(1, queries, 1, 8), torch.ones(1, keys, 1, 8), torch.ones(queries, keys, dtype=torch.bool)
    masks = (
        BlockMask.from_dense(dense),
        BlockMask.from_blocks(dense, 1),
        BlockMask.from_function(neighbours, queries, keys),
    )
    for mask in masks:
        assert torch.equal(exattn.attention(q, k, k, mask=mask), torch.zeros_like(q))


@pytest.mark.unguarded
def test_a_window_over_75000_video_tokens_needs_little_memory():
    frames, height, width = 30, 50, 50
    tokens = frames * height * width
    place = np.indices((frames, height, width), np.int8).reshape(3, tokens)

    def near(batch, head, query, key):
        in_time = abs(place[0, query] - place[0, key]) <= 1
        if not in_time.any():
            return in_time
        return in_time & (abs(place[1, query] - place[1, key]) <= 3) & (abs(place[2, query] - place[2, key]) <= 3)

    tracemalloc.start()
    mask = BlockMask.from_function(near, tokens, tokens)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
    q = np.zeros((1, tokens, 1, 8), np.float32)
    seen = np.exp(exattn.attention(q, q, q, mask=mask, return_lse=True)[1]).round()
    along = [
        np.minimum(x, r) + 1 + np.minimum(n - 1 - x, r) for x, n, r in zip(place, (30, 50, 50), (1, 3, 3), strict=True)
    ]
    assert np.array_equal(seen[0, 0], np.prod(along, 0, int))


def test_a_mask_built_for_another_shape_is_refused(backend):
    (q,) = normal(backend, torch.bfloat16, (2, 200, 4, 64))
    for shape in ((199, 200), (200, 256), (3, 200, 200), (3, 1, 200, 200)):
        mask = BlockMask.from_dense(torch.ones(shape, dtype=torch.bool)).to(backend.device)
        with pytest.raises(ValueError, match=r"^mask( is built for|\.tiles has shape)"):
            exattn.attention(q, q, q, mask=mask)


TABLE = np.ones((2, 2), bool)


@pytest.mark.parametrize(
    ("exception", "message", "build"),
    [
        (TypeError, "mask", lambda: BlockMask.from_dense(np.ones((2, 2), np.float32))),
        (ValueError, "mask has rank 1", lambda: BlockMask.from_dense(TABLE[0])),
        (TypeError, "blocks has type", lambda: BlockMask.from_blocks(TABLE.astype(int), 64)),
        (ValueError, "block_size is 0", lambda: BlockMask.from_blocks(TABLE, 0)),
        (ValueError, r"need \(3, 2\)", lambda: BlockMask.from_blocks(TABLE, 64, queries=129)),
        (TypeError, "boolean array", lambda: BlockMask.from_function(lambda b, h, i, j: i - j, 9, 9)),
        (ValueError, "keys is -1", lambda: BlockMask.from_function(neighbours, 9, -1)),
        (TypeError, "queries must be an integer", lambda: BlockMask.from_function(neighbours, 9.0, 9)),
        (ValueError, r"^queries .* 2\^30", lambda: BlockMask.from_function(neighbours, 2**30, 2**30)),
        (ValueError, r"^batch .* 2\^31", lambda: BlockMask.from_function(neighbours, 9, 9, batch=2**30, heads=2**20)),
        (ValueError, r"^queries .* 2\^30", lambda: BlockMask.from_blocks(TABLE, 2**40)),
        (ValueError, r"^keys .* 2\^30", lambda: BlockMask.from_dense(np.broadcast_to(True, (2**29, 2**30)))),
        (TypeError, "FlexAttention", lambda: BlockMask.from_flex(TABLE)),
    ],
)
def test_bad_arguments(exception, message, build):
    with pytest.raises(exception, match=message):
        build()
