"""Steps that real vLLM servers took, run through the layers of exattn.vllm without vLLM, against float64.

Each step runs twice: as it was recorded, and padded in buffers that never move, as for a full CUDA graph. On a GPU the
second is the replay of one graph. tests/engines/record_vllm_steps.py writes the steps.
"""

import itertools
from dataclasses import replace

import pytest
import torch

from engine_steps import RECORDS, REQUESTS, TOKENS, Case, Dense, Latent, replay, unroll
from exattn._latent_queries import joined
from exattn.vllm._step import Step

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]


class Padded:
    """Runs every step in the same buffers. On a GPU it captures them empty, and from then on only replays."""

    def __init__(self, run, first, inputs):
        def room(tensor, rows):
            return tensor.new_zeros(rows, *tensor.shape[1:]) if torch.is_tensor(tensor) else tensor

        rows = (None, REQUESTS + 1, REQUESTS, REQUESTS, TOKENS, REQUESTS, TOKENS)
        self.step = replace(Step(*map(room, vars(first).values(), rows)), num_actual_tokens=TOKENS)
        self.step.slot_mapping.fill_(-1)
        self.run, self.inputs, self.graph = run, [room(tensor, TOKENS) for tensor in inputs], None
        self.out = run(self.step, *self.inputs)
        if self.out.is_cuda:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.out = run(self.step, *self.inputs)

    def __call__(self, step, *inputs):
        paddings = (None, step.num_actual_tokens, 0, -1, -1, 1, -1)
        for buffer, value, padding in zip(vars(self.step).values(), vars(step).values(), paddings, strict=True):
            if torch.is_tensor(value):
                buffer.fill_(padding)[: len(value)] = value
        for buffer, value in zip(self.inputs, inputs, strict=True):
            buffer.fill_(torch.nan if buffer.is_floating_point() else -1)[: len(value)] = value
        if self.graph:
            self.graph.replay()
        else:
            self.out = self.run(self.step, *self.inputs)
        return self.out[: step.num_actual_tokens]


def replay_both_ways(scene):
    first = scene.steps[0]
    replay(scene, eager=scene.engine(), padded=Padded(scene.engine(), first, scene.inputs(first)))


@pytest.mark.cases(
    [
        Case("plain"),
        Case("plain", "fp8", "LBNHC"),
        Case("plain", "fp8_e5m2", "LHBNC", "head_scales"),
        Case("plain", "fp8_per_token_head", "BLHNC", "not_causal"),
        Case("plain", "auto", "BLNHC", "invariant"),
        Case("windowed", "auto", "BHLNC", "scores"),
        Case("windowed", "int8_per_token_head", "LBNHC", "some_causal"),
        Case("windowed", feature="encoder"),
        Case("windowed", feature="clamped_images"),
        Case("windowed", feature="images"),
    ]
)
def test_dense_layers(backend, case):
    replay_both_ways(Dense(case, backend.device))


@pytest.mark.cases(
    [
        Case("latent"),
        Case("latent", "fp8", "BLNHC", "pieces"),
        Case("latent", "fp8_ds_mla"),
        Case("plain", feature="sparse"),
        Case("plain", "fp8_ds_mla", "BLHNC", "sparse"),
    ]
)
def test_latent_layers(backend, case):
    replay_both_ways(Latent(case, backend.device))


def test_the_records_hold_what_is_hard():
    def requests(name):
        for offsets, lengths, table, _ in RECORDS[name]["steps"]:
            yield list(zip((b - a for a, b in itertools.pairwise(offsets)), lengths, map(unroll, table), strict=True))

    for name in ("plain", "windowed", "latent"):
        assert any(128 < count < length for step in requests(name) for count, length, _ in step), "a later chunk"
        assert any(min(step)[0] <= 4 and max(step)[0] > 128 for step in requests(name)), "decoding beside prefill"
    for name in ("plain", "latent"):
        assert any(len({pages[0] for *_, pages in step}) < len(step) for step in requests(name)), "a shared prefix"
    assert any(pages[0] == 0 for step in requests("windowed") for *_, pages in step), "a freed page"
    assert any(len(step) > 1 and 1 < max(step)[0] <= 4 for step in requests("plain")), "drafts"


@pytest.mark.parametrize("rotary", [slice(128, 192), slice(3, 67), slice(128, 133), slice(0, 128, 2), slice(0, 0)])
def test_a_query_is_joined_bit_for_bit_however_its_parts_lie(backend, rotary):
    latent, rest = (torch.randint(-(2**15), 2**15, (3, 5, n), device=backend.device).short() for n in (512, 192))
    parts = latent.transpose(0, 1), rest.transpose(0, 1)[..., rotary]
    assert torch.equal(joined(*(x.view(torch.bfloat16) for x in parts)).view(torch.int16), torch.cat(parts, -1))
