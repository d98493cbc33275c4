"""Replays steps of a real SGLang through its back end's own code, which needs no SGLang, against float64.

tests/engines/record_sglang_steps.py wrote them. The reference knows no pages: it keeps a row for each of the
scheduler's slots.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import reference
from checking import Expected, assert_same_bits, compare, largest_error
from exattn.sglang._layer import attend_to_cache, attend_to_new_tokens, cache_of
from exattn.sglang._step import make_step

RECORD = json.loads(Path(__file__).with_name("sglang_steps.json").read_text())
SLOTS, ROWS, WIDTH, HEADS = 1040, 513, 134, 4
WINDOW = 11  # the recorded model's, which decides what SGLang freed
GRAPH_SEQUENCES, GRAPH_TOKENS = 4, 64
DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Model:
    label: str
    page_size: int
    size: int = 128
    value_size: int = 128
    kv_heads: int = 2
    cache_type: torch.dtype = DTYPE
    scales: tuple = (None, None)
    window: int = -1
    cap: float = 0.0
    has_sinks: bool = False
    is_latent: bool = False
    heads_first: bool = False
    batch_invariant: bool = False
    kind: str = "decoder"

    def __str__(self):
        return self.label

    def runs_on(self, device):
        return True


LATENT = {"size": 576, "value_size": 512, "kv_heads": 1, "is_latent": True}
MODELS = [
    Model("plain", 1),
    Model("window-sinks-cap", 16, 64, 64, window=WINDOW, cap=3.0, has_sinks=True),
    Model("e4m3-heads-first", 16, cache_type=torch.float8_e4m3fn, scales=(0.25, 2.0), heads_first=True),
    Model("e5m2-invariant", 1, cache_type=torch.float8_e5m2, batch_invariant=True),
    Model("latent", 16, **LATENT),
    Model("latent-e4m3", 1, **LATENT, cache_type=torch.float8_e4m3fn, scales=(0.25, 2.0)),
]


def slots_in(runs):
    return torch.tensor([slot for first, count in runs for slot in range(first, first + count)])


def padded(values, length, filling=0):
    return torch.cat([values, values.new_full((length - len(values), *values.shape[1:]), filling)])


class Engine:
    """What SGLang keeps for one layer: its tables, and pools in which all that was never written is NaN."""

    def __init__(self, model, device):
        self.model, self.device = model, device
        k_scale, v_scale = (scale and torch.tensor(scale, device=device) for scale in model.scales)
        self.layer = SimpleNamespace(
            attn_type=SimpleNamespace(value=model.kind),
            scaling=0.9 * model.size**-0.5,
            logit_cap=model.cap,
            sliding_window_size=model.window,
            k_scale=k_scale,
            v_scale=v_scale,
        )
        self.sinks = torch.randn(HEADS).to(device, DTYPE) + 2 if model.has_sinks else None
        self.req_to_token = torch.zeros(ROWS, WIDTH, dtype=torch.int32, device=device)
        self.to_windowed = torch.zeros(SLOTS, dtype=torch.int64, device=device)
        sizes = (model.size, model.value_size)
        rows = (SLOTS // model.page_size, model.kv_heads, model.page_size) if model.heads_first else None
        self.pools = [
            torch.full((*(rows or (SLOTS, model.kv_heads)), size), torch.nan).to(model.cache_type).to(device)
            for size in sizes
        ]
        self.kept = [torch.full((SLOTS, model.kv_heads, size), torch.nan).double() for size in sizes]

    def schedule(self, step):
        """Returns the batch's fields and its q, k and v, on the host."""
        model, tokens, slots = self.model, list(map(slots_in, step["tokens"])), slots_in(step["slots"])
        for n, (row, own) in enumerate(zip(step["rows"], tokens, strict=True)):
            self.req_to_token[row, : len(own)] = own
            if model.window >= 0:
                self.to_windowed[own] = slots_in(step["windowed"][n]).to(self.device)
        q = torch.randn(len(slots), HEADS, model.size).to(DTYPE)
        k, v = (torch.randn(len(slots), *kept.shape[1:]).to(DTYPE) for kept in self.kept)
        v = k[..., : model.value_size] if model.is_latent else v
        for kept, new, scale in zip(self.kept, (k, v), model.scales, strict=True):
            scale = 1 if model.is_latent else scale or 1
            kept[slots] = (new / scale).to(model.cache_type).double() * scale
        fields = {
            "req_pool_indices": torch.tensor(step["rows"]),
            "seq_lens": torch.tensor(list(map(len, tokens))),
            "extend_seq_lens": torch.tensor(step["new"] or [1] * len(tokens), dtype=torch.int32),
            "out_cache_loc": slots,
        }
        return fields | {"q": q, "k": k, "v": v}

    def on_device(self, fields):
        return SimpleNamespace(**{name: value.to(self.device) for name, value in fields.items()})

    def run(self, batch, decodes, longest=None):
        model, is_windowed = self.model, self.model.window >= 0
        translate = self.to_windowed.__getitem__ if is_windowed else None
        step = make_step(
            batch, self.req_to_token, model.page_size, decodes=decodes, longest=longest, to_windowed=translate
        )
        k_pool, v_pool = self.pools
        cache = cache_of(k_pool, None if model.is_latent else v_pool, model.page_size, self.layer, is_windowed)
        out = batch.q.new_full((len(batch.q), HEADS, model.value_size), torch.nan)
        options = {"sinks": self.sinks, "batch_invariant": model.batch_invariant}
        attend_to_cache(self.layer, step, cache, batch.q, batch.k, batch.v, out, **options)
        return out

    def check(self, out, q, counts, keys, values):
        model = self.model
        options = {"causal": model.kind == "decoder", "scale": self.layer.scaling, "softcap": model.cap}
        options["window"] = model.window, model.window

        def textbook(dtype):
            sinks = None if self.sinks is None else self.sinks.to("cpu", dtype)
            sequences = zip(q.split(counts.tolist()), keys, values, strict=True)
            parts = [
                reference.attention(*(x[None].to(dtype) for x in qkv), sinks=sinks, **options) for qkv in sequences
            ]
            return torch.cat([part[0][0] for part in parts])

        exact = textbook(torch.float64)
        compare({"out": out.cpu()}, {"out": Expected(exact, largest_error(textbook(DTYPE), exact), 0.0, DTYPE)})

    def check_step(self, out, step, fields):
        keys, values = ([kept[slots_in(runs)] for runs in step["tokens"]] for kept in self.kept)
        self.check(out[: len(fields["q"])], fields["q"], fields["extend_seq_lens"], keys, values)


def as_in_a_graph(fields, decodes):
    """SGLang pads with request 0 and slot 0. A padding request has one key in decoding, and else none."""
    tokens = GRAPH_SEQUENCES if decodes else GRAPH_TOKENS
    counts = dict.fromkeys(("req_pool_indices", "seq_lens", "extend_seq_lens"), GRAPH_SEQUENCES)
    return {
        name: padded(value, counts.get(name, tokens), int(decodes and name == "seq_lens"))
        for name, value in fields.items()
    }


def test_the_record_has_every_kind_of_step():
    for steps in (RECORD["1"], RECORD["16"]):
        lengths = [[len(slots_in(runs)) for runs in step["tokens"]] for step in steps]
        assert any(step["new"] is None and len(step["rows"]) > 1 for step in steps)
        assert any(step["new"] not in (None, n) and len(n) > 1 for step, n in zip(steps, lengths, strict=True))
        assert any(len(runs) > 1 for step in steps for runs in step["tokens"])
    assert any(step["windowed"] != step["tokens"] for step in RECORD["16"])


@pytest.mark.one_per_device
@pytest.mark.cases(MODELS)
def test_eager_steps(backend, case):
    engine = Engine(case, backend.device)
    for step in RECORD[str(case.page_size)]:
        fields = engine.schedule(step)
        out = engine.run(engine.on_device(fields), step["new"] is None, int(fields["seq_lens"].max()))
        engine.check_step(out, step, fields)


@pytest.mark.unguarded
@pytest.mark.one_per_device
@pytest.mark.cases(MODELS)
def test_two_graphs_serve_every_step(backend, case):
    """Both are captured on padding alone. The CPU has no graphs, and runs on the same buffers."""
    engine, steps = Engine(case, backend.device), RECORD[str(case.page_size)]
    nothing = {name: value[:0] for name, value in Engine(case, "cpu").schedule(steps[0]).items()}

    def capture(decodes):
        batch = engine.on_device(as_in_a_graph(nothing, decodes))
        engine.run(batch, decodes)
        if backend.device == "cpu":
            return batch, lambda: engine.run(batch, decodes)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = engine.run(batch, decodes)
        return batch, lambda: graph.replay() or out

    graphs = {decodes: capture(decodes) for decodes in (True, False)}
    for step in steps:
        fields, decodes = engine.schedule(step), step["new"] is None
        batch, replay = graphs[decodes]
        for name, value in as_in_a_graph(fields, decodes).items():
            getattr(batch, name).copy_(value)
        engine.check_step(replay(), step, fields)


@pytest.mark.one_per_device
@pytest.mark.cases([Model("plain", 1, batch_invariant=True), Model("latent", 16, **LATENT, batch_invariant=True)])
def test_in_deterministic_mode_a_last_token_has_the_same_bits_when_decoded_alone(backend, case):
    engine = Engine(case, backend.device)
    for step in RECORD[str(case.page_size)]:
        fields = engine.schedule(step)
        together = engine.run(engine.on_device(fields), step["new"] is None)
        alone = engine.run(engine.on_device({name: value[-1:] for name, value in fields.items()}), decodes=True)
        assert_same_bits({"out": alone}, {"out": together[-1:]})


@pytest.mark.one_per_device
@pytest.mark.cases([Model("encoder", 1, window=5, kind="encoder_only"), Model("expanded", 1, 192, kv_heads=HEADS)])
def test_whole_prompts(backend, case):
    """An encoder looks both ways, and a latent model attends to its expanded keys without the cache."""
    engine, counts = Engine(case, backend.device), [23, 1, 40]
    tokens = [[[1, 23]], [[24, 1]], [[25, 40]]]
    step = {"rows": [3, 1, 2], "new": counts, "slots": [[1, 64]], "tokens": tokens, "windowed": tokens}
    fields = engine.schedule(step)
    batch = engine.on_device(fields)
    if case.kind == "encoder_only":
        out = engine.run(batch, decodes=False)
    else:
        out = batch.q.new_full((64, HEADS, case.value_size), torch.nan)
        made = make_step(batch, engine.req_to_token, 1, decodes=False)
        attend_to_new_tokens(engine.layer, made, batch.q, batch.k, batch.v, out)
    engine.check_step(out, step, fields)
