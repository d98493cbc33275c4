"""What the ring does beyond giving the right numbers: its balance, its blocks, its transfers and its memory."""

import itertools
import random
import runpy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import exattn
from distributed_ranks import groups, running
from exattn.distributed import attention, shard
from exattn.distributed._arguments import Options
from exattn.distributed._blocks import blocks_between, fused
from exattn.distributed._peers import Peers, Transfer
from exattn.distributed._sharding import Sharding
from test_docs import ROOT


@pytest.fixture(scope="module", params=groups(4))
def ranks(request):
    yield from running(*request.param)


def positions(sharding, rank):
    return sharding.take(torch.arange(sharding.length), 0, rank)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_shards_hold_each_token_once_and_equal_causal_work(size):
    for length in range(100):
        sharding = Sharding(length, size)
        shards = [positions(sharding, rank) for rank in range(size)]
        assert sharding.join(shards, 0).tolist() == list(range(length))
        assert [len(shard) for shard in shards] == [sharding.size(rank) for rank in range(size)]
        pairs = [int((shard + 1).sum()) for shard in shards]
        assert max(pairs) - min(pairs) <= (0 if length % (2 * size) == 0 else length)  # one row's


def test_the_manual_shows_the_owners():
    owners = Sharding(14, 3).join([torch.full((size,), rank) for rank, size in enumerate((5, 5, 4))], 0)
    assert "\n" + " ".join(map(str, owners.tolist())) + "\n" in (ROOT / "docs" / "distributed.md").read_text()


def test_blocks_hold_each_visible_pair_once_and_no_idle_row_or_key():
    choices = random.Random(0)
    for _ in range(300):
        size, rows, is_packed = choices.randint(1, 6), choices.randint(0, 50), choices.random() < 0.5
        queries, keys = Sharding(rows, size), Sharding(rows if is_packed else choices.randint(0, 50), size)
        left, right = (choices.choice([None, 0, choices.randint(0, 30)]) for _ in range(2))
        bounds = sorted(choices.choices(range(rows + 1), k=choices.randint(1, 7))) if is_packed else None
        i, j = torch.arange(rows)[:, None], torch.arange(keys.length)
        ahead = j - (i + keys.length - rows)
        visible = (ahead >= (-99 if left is None else -left)) & (ahead <= (99 if right is None else right))
        if is_packed:
            of_row, of_key = (torch.bucketize(x, torch.tensor(bounds), right=True) for x in (i, j))
            visible &= (of_row == of_key) & (of_row > 0) & (of_row < len(bounds))
        covered, options = (
            torch.zeros(visible.shape, dtype=torch.int32),
            Options(1, 1, left, right, bounds, None, None, {}),
        )
        for query_rank, key_rank in itertools.product(range(size), repeat=2):
            for block in fused(blocks_between(queries, query_rank, keys, key_rank, options)):
                pairs = positions(queries, query_rank)[block.rows, None], positions(keys, key_rank)[block.keys]
                covered[pairs] += 1
                assert visible[pairs].any(0).all() and visible[pairs].any(1).all()
                assert block.offset is not None or visible[pairs].all()
        assert (covered[visible] == 1).all()


def events_of_a_call(options, device):
    """For each pass: kernel calls, waits, and batches as lists of (sender, receiver, shape, type)."""
    events, rank = [], dist.get_rank()

    def noting(owner, name, note):
        original = getattr(owner, name)

        def noted(*arguments, **keywords):
            events.append(note(*arguments))
            return original(*arguments, **keywords)

        return mock.patch.object(owner, name, noted)

    def add_messages(batch):
        for op in batch:
            assert op.tensor.is_contiguous() and (op.tensor.is_cpu or dist.get_backend() != "gloo")
            ends = (rank, op.peer) if op.op is dist.isend else (op.peer, rank)
            events[-1].append((*ends, tuple(op.tensor.shape), op.tensor.dtype))
        return post(batch)

    post = dist.batch_isend_irecv
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    x = torch.ones(1, 128, 4, 16, dtype=torch.bfloat16, device=device)
    x = shard(x[0] if "cu_seqlens" in options else x, -3).requires_grad_()
    with (
        noting(exattn, "attention", lambda: "kernel"),
        noting(exattn, "backward", lambda: "kernel"),
        noting(Transfer, "wait", lambda _: "wait"),
        noting(Peers, "start", lambda *_: []),
        mock.patch.object(dist, "batch_isend_irecv", add_messages),
    ):
        out = attention(x, x, x, **options)
        forward = len(events)
        out.sum().backward()
    return events[:forward], events[forward:]


def batches(events):
    return [event for event in events if isinstance(event, list)]


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"window": (20, 3)}, {"cu_seqlens": torch.tensor([0, 9, 70, 120])}, {"method": "ulysses"}],
    ids=str,
)
def test_every_batch_meets_the_same_batch_on_its_peers(ranks, options):
    """NCCL runs batches one after the other and has no tags, so anything else would hang or mix tensors up."""
    logs = [batches(forward + backward) for forward, backward in ranks.run(events_of_a_call, options, ranks.device)]
    assert any(map(any, logs))
    for together in zip(*logs, strict=True):
        for ends in itertools.permutations(range(ranks.size), 2):
            sent, received = ([message for message in together[rank] if message[:2] == ends] for rank in ends)
            assert sent == received


@pytest.mark.parametrize("causal", [False, True])
def test_a_kernel_runs_between_the_start_of_each_transfer_and_the_wait_for_it(ranks, causal):
    for forward, backward in ranks.run(events_of_a_call, {"causal": causal}, ranks.device):
        for events, transfers in ((forward, ranks.size - 1), (backward, ranks.size + 1)):
            following = [after for event, after in itertools.pairwise(events) if isinstance(event, list) and event]
            assert following == ["kernel"] * transfers


def test_what_no_row_sees_is_neither_sent_nor_read(ranks):
    def received_and_kernels(**options):
        for rank, (forward, _) in enumerate(ranks.run(events_of_a_call, options, ranks.device)):
            tokens = sum(shape[1] for _, to, shape, _ in itertools.chain(*batches(forward)) if to == rank)
            yield tokens // 2, forward.count("kernel")  # keys and values

    assert list(received_and_kernels()) == [(96, 4)] * 4
    assert list(received_and_kernels(causal=True)) == [(96, 6), (80, 6), (64, 6), (48, 6)]
    assert list(received_and_kernels(window=(5, 0))) == [(5, 3), (10, 4), (10, 4), (5, 4)]
    assert list(received_and_kernels(cu_seqlens=torch.arange(0, 129, 8))) == [(0, 2)] * 4


def peaks_with_one_shard_size(method, device):
    """In sizes of q's shard, on four ranks, where the ring's buffers are first all in use, and on all."""
    peak_bytes = runpy.run_path(str(ROOT / "examples" / "train_gpt.py"))["peak_bytes"]
    q, k, v = (torch.ones(8, 64, 12, 64, dtype=torch.bfloat16, device=device, requires_grad=True) for _ in range(3))

    def peak(group):
        def step():
            torch.autograd.grad(attention(q, k, v, method=method, group=group), (q, k, v), q)

        step()  # the CPU keeps its workspace
        return peak_bytes(step, device) / q.nbytes

    four = dist.new_group([0, 1, 2, 3])
    return peak(four) if dist.get_rank() < 4 else 0, peak(None)


@pytest.mark.parametrize("ranks", groups(6), indirect=True)
@pytest.mark.parametrize(("method", "shards"), [("ring", 26), ("ulysses", 14)])
def test_memory_follows_the_shard_and_not_the_sequence(ranks, method, shards):
    four, six = map(max, zip(*ranks.run(peaks_with_one_shard_size, method, ranks.device), strict=True))
    assert six < 1.05 * four
    assert ranks.device == "cuda" or round(six) == shards  # the manual's figures; a GPU adds its workspace
