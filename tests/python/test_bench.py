"""The benchmarks, at sizes that take a moment."""

import json
import sys
from pathlib import Path

import pytest
import torch

import exattn

sys.path.append(str(Path(__file__).parents[2]))
from bench import __main__ as bench
from bench import (
    cells,
    decoding,
    derivatives,
    engine,
    latent,
    lengths,
    machine,
    models,
    packed_llama,
    peers,
    races,
    reports,
    scores,
    serving,
    sparse,
    swin,
    traffic,
)

pytestmark = [pytest.mark.unguarded]


def run(monkeypatch, main, *arguments):
    monkeypatch.setattr(sys, "argv", ["bench", *map(str, arguments)])
    return main()


def test_a_run_is_saved_and_drawn(monkeypatch, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    from bench import charts

    monkeypatch.setitem(cells.SHAPES, "cpu", [(1, 256, 2, 1, 32, True)])
    monkeypatch.setitem(lengths.SHAPES, "cpu", (2048, 1, 16))
    monkeypatch.setattr(lengths, "SUSTAINED_SECONDS", 0)
    monkeypatch.setattr(machine.Cpu, "memory_bytes", 2**20)
    saved = tmp_path / "run.json"
    assert run(monkeypatch, bench.main, "forward", "length", "--device=cpu", "--rounds=1", "--json", saved) == 0
    assert "of a product" in capsys.readouterr().out
    peaks = json.loads(saved.read_text())["charts"]["length-memory"]["series"]
    assert [[tokens for tokens, _ in peaks[name]] for name in ("standard", "exattn")] == [[1024], [1024, 2048]]

    run(monkeypatch, charts.main, saved, tmp_path / "charts")
    drawn = {path.stem: path.read_text() for path in (tmp_path / "charts").iterdir()}
    assert drawn.keys() == {"forward", "length-time", "length-memory"}
    assert "d32 causal n256 h2/1" in drawn["forward"]


@pytest.fixture
def tiny_cells(monkeypatch):
    for name, value in (("WINDOW", 0), ("bandwidth", 1e9), ("product_rate", 1e9)):
        monkeypatch.setattr(machine.Cpu, name, value)
    monkeypatch.setitem(models.SHORTER, "cpu", 100)
    monkeypatch.setattr(models, "SHAPES", {"plain": (1, 40, 40, 2, 1, 16, 16, True)})
    monkeypatch.setattr(models, "BIASED_SHAPES", {"bias": (300, 20, 2, 16)})
    steps = [
        serving.Step([3000, 1, 400], [9000, 50, 1700], 4, 2, 16, dtype=dtype) for dtype in (None, torch.float8_e4m3fn)
    ]
    monkeypatch.setattr(serving, "STEPS", dict(zip(("mixed", "e4m3"), steps, strict=True)))
    monkeypatch.setitem(latent.KEYS, "cpu", 128)
    monkeypatch.setitem(latent.SHAPES, "cpu", [(2, 2, 4)])
    monkeypatch.setitem(sparse.CHOSEN, "cpu", 20)
    monkeypatch.setitem(sparse.SHAPES, "cpu", [(3, 100, 4)])
    monkeypatch.setitem(scores.SHAPES, "cpu", (2, 100, 2, 16))
    monkeypatch.setitem(derivatives.SHAPES, "cpu", (2, 100, 2, 16))

    def flex(visible, length, device):  # compiling the real one takes a minute
        def call(q, k, v, score):
            b, h, i, j = torch.meshgrid(*map(torch.arange, (len(q), q.shape[2], length, length)), indexing="ij")
            moved = score(torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5, b, h, i, j)
            return torch.einsum("bhqk,bkhd->bqhd", moved.where(visible(b, h, i, j), -torch.inf).softmax(-1), v)

        return call

    monkeypatch.setattr(peers, "flex", flex)


def spoil_the_scale(monkeypatch):
    right = exattn.attention
    monkeypatch.setattr(exattn, "attention", lambda *qkv, **options: right(*qkv, **options | {"scale": 0.3}))


@pytest.mark.parametrize(
    ("group", "count"),
    [("models", 12), ("serving", 2), ("latent", 1), ("sparse", 2), ("scores", 4), ("interpreted", 2)],
)
def test_a_race_has_a_ratio_only_if_a_peer_agrees(monkeypatch, capsys, tiny_cells, group, count):
    assert run(monkeypatch, bench.main, group, "--device=cpu", "--rounds=1") == 0
    assert f"{group}: {count} of {count} cells" in capsys.readouterr().out
    spoil_the_scale(monkeypatch)
    assert run(monkeypatch, bench.main, group, "--device=cpu", "--rounds=1") == 1
    assert f"{group}: 0 of {count} cells" in capsys.readouterr().out


def test_a_summary_names_the_cells_where_a_peer_is_faster():
    ratios = {"won": {"exattn": 8.0}, "lost": {"exattn": 0.5, races.UNORDERED: 1.5}, "wrong": {"exattn": None}}
    assert races.summary("g", ratios).splitlines() == [
        "g: 2 of 3 cells, geometric mean 2.00x, worst 0.50x",
        "    a peer is faster in lost: 0.500x",
        "g-unordered: 1 of 1 cells, geometric mean 1.50x, worst 1.50x",
    ]


@pytest.mark.parametrize("window", [peers.CAUSAL, (3, 0), (4, 4), (50, 50)])
def test_rates_count_the_visible_pairs(window):
    q, k = torch.zeros(1, 9, 1, 8), torch.zeros(1, 20, 1, 8)
    seen = exattn.attention(q, k, k, window=window, return_lse=True)[1].exp().round().sum()
    assert models.pairs(9, 20, window) == peers.in_window(9, 20, window).sum() == seen


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("group", "figure"), [("jvp", "forward passes"), ("hvp", "of its memory")])
def test_derivatives_are_checked_and_timed(monkeypatch, capsys, tiny_cells, group, figure):
    assert run(monkeypatch, bench.main, group, "--device=cpu", "--rounds=1") == 0
    assert figure in capsys.readouterr().out
    spoil_the_scale(monkeypatch)
    with pytest.raises(SystemExit, match="does not agree"):
        run(monkeypatch, bench.main, group, "--device=cpu", "--rounds=1")


def test_a_step_through_the_engines_back_end_is_checked_and_timed(monkeypatch, capsys):
    monkeypatch.setitem(engine.SHAPES, "cpu", (2, 128, 20, 16))
    assert run(monkeypatch, bench.main, "engine", "--device=cpu", "--rounds=1") == 0
    assert capsys.readouterr().out.count("back end") == 5


def test_the_656_bytes_stand_for_their_rows():
    q, pool = torch.randn(2, 1, 4, 576).bfloat16(), torch.randn(2, 64, 1, 576).bfloat16()
    cache = latent.views(latent.in_656_bytes(pool), pool.dtype)
    assert cache["k"].stride(1) == 656
    torch.testing.assert_close(
        exattn.attention(q, **cache), exattn.attention(q, pool, pool[..., :512]), atol=0.05, rtol=0
    )


def test_q8_0_stands_for_its_rows():
    q, k, v = torch.randn(3, 1, 50, 2, 64)
    out = exattn.attention(q, **decoding.in_q8_0("k", k), **decoding.in_q8_0("v", v))
    torch.testing.assert_close(out, exattn.attention(q, k, v), atol=0.03, rtol=0)


@pytest.fixture
def tiny_models(monkeypatch):
    monkeypatch.setitem(swin.SIZES, "cpu", swin.Sizes(images=2, side=56, width=32, depths=(2, 1)))
    monkeypatch.setitem(packed_llama.SIZES, "cpu", packed_llama.Sizes(1, 64, 4, 2, 64, 50, (37, 1, 70, 20)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("group", ["swin", "packed-llama"])
def test_a_training_step_is_checked_and_timed(monkeypatch, tmp_path, capsys, tiny_models, group, dtype):
    saved = tmp_path / "run.json"
    assert run(monkeypatch, bench.main, group, "--device=cpu", "--rounds=1", "--dtype", dtype, "--json", saved) == 0
    assert "loss: exattn" in capsys.readouterr().out
    assert json.loads(saved.read_text())["charts"][f"{group}-time"]["series"].keys() >= {"sdpa", "exattn"}


@pytest.mark.parametrize(
    ("group", "option", "spoil"),
    [
        ("swin", "bias", lambda bias: bias.nan_to_num(neginf=0)),
        ("swin", "bias", lambda bias: bias.detach().lerp(bias, 0.5).where(bias.isfinite(), -torch.inf)),
        ("packed-llama", "cu_seqlens", lambda offsets: offsets[[0, -1]]),
    ],
    ids=["no shift mask", "half the bias gradient", "one document"],
)
def test_a_training_step_that_disagrees_is_not_timed(monkeypatch, tiny_models, group, option, spoil):
    right = exattn.attention
    monkeypatch.setattr(
        exattn, "attention", lambda *qkv, **given: right(*qkv, **given | {option: spoil(given[option])})
    )
    with pytest.raises(SystemExit, match="does not agree"):
        run(monkeypatch, bench.main, group, "--device=cpu", "--rounds=1")


def test_shifted_windows_do_not_reach_around_the_image():
    def attention(q, k, v, bias):
        return exattn.attention(q, k, v, bias=bias)

    x = torch.randn(1, 14, 14, 32, requires_grad=True)
    out = swin.Block(32, 14, shifted=True)(x, attention)
    for (row, column), rows, columns in [((0, 0), (0, 3), (0, 3)), ((5, 12), (3, 10), (10, 14))]:
        expected = torch.zeros(14, 14, dtype=torch.bool)
        expected[slice(*rows), slice(*columns)] = True
        assert torch.equal(torch.autograd.grad(out[0, row, column, 0], x, retain_graph=True)[0][0].any(-1), expected)


@pytest.mark.parametrize("name", ["out", "dq", "dk", "dv"])
def test_sampled_rows_show_a_wrong_one(name):
    *inputs, d_out = torch.randn(4, 1, 300, 2, 16)
    results = reports.both_passes(exattn.attention, [t.clone().requires_grad_() for t in inputs], d_out)
    assert max(lengths.sampled_errors(*inputs, d_out, results).values()) < 1e-4
    results[["out", "dq", "dk", "dv"].index(name)][0, -1 - lengths.MARGIN] *= 1.01
    assert lengths.sampled_errors(*inputs, d_out, results)[name] == pytest.approx(0.01, rel=0.05)


def test_the_profilers_rows_are_summed_for_each_call():
    kernels = [("first", "1,000"), ("second", "20"), (f"at::{traffic.SEPARATOR}(long)", "7"), ("third", "3")]
    rows = [f'"{kernel}","{counter}","{value}"' for kernel, value in kernels for counter in traffic.COUNTERS]
    table = "\n".join(["==PROF== Connected", '"Kernel Name","Metric Name","Metric Value"', *rows])
    assert traffic.bytes_of_calls(table) == [{"memory": 2040, "l2": 2040}, {"memory": 6, "l2": 6}]
