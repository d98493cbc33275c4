"""What exattn.sglang refuses, as far as that shows without SGLang. tests/engines/ gives it SGLang's own objects."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from exattn.sglang import _refusals

pytestmark = pytest.mark.unguarded


def test_the_plugin_imports_neither_sglang_nor_pytorch():
    program = "import sys, exattn.sglang; sys.exit(bool({'sglang', 'torch'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("release", ["0.5.23", "1.0.0", "1.1.1", "11.0.1", "2.0.1", "0.0.0.dev0"])
def test_another_release_is_named(release):
    with pytest.raises(NotImplementedError, match=f"^exattn cannot serve SGLang {release}, only 1.0.1 and later"):
        _refusals.check_release(release)


def test_later_patches_are_served():
    assert all(map(_refusals.is_served, ["1.0.1", "1.0.1.post1", "1.0.12"]))


def test_an_unknown_argument_is_refused_unless_it_is_off():
    _refusals.check_arguments({"score_mod": None, "return_lse": False})
    with pytest.raises(NotImplementedError, match="passes rel_bias to its attention"):
        _refusals.check_arguments({"score_mod": None, "rel_bias": 0})


@pytest.mark.parametrize(
    ("graph", "eight_bits", "backends", "reason"),
    [("full", False, ("exattn", "exattn"), "prefill full"), ("breakable", True, ("fa3", "exattn"), "second back end")],
)
def test_latent_models(graph, eight_bits, backends, reason):
    def settings(backend):
        return SimpleNamespace(cuda_graph_config=SimpleNamespace(prefill=SimpleNamespace(backend=backend)))

    _refusals.check_latent(settings("breakable"), True, ("exattn", "exattn"))
    _refusals.check_latent(settings("breakable"), False, ("fa3", "exattn"))
    with pytest.raises(NotImplementedError, match=reason):
        _refusals.check_latent(settings(graph), eight_bits, backends)
