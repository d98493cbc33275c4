"""docs/python-reference.md has every public name of the package, with its present signature, and no other."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import exattn

pytestmark = pytest.mark.unguarded

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "python-reference.md").read_text()


def rows_of_the_page():
    """A section's heading names the owner of its rows."""
    for owner, section in re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL):
        yield from (f"{owner}.{entry}" for entry in re.findall(r"^\| `([^`]+)` \| \S.* \|$", section, re.MULTILINE))


def with_signature(name):
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])
    return name + str(bare).replace("'", '"')


def test_the_page_is_complete(monkeypatch):
    for package in ("jax", "transformers"):
        pytest.importorskip(package)
    monkeypatch.syspath_prepend(ROOT / "tests" / "interface")
    from python_interface import python_facts

    kinds = {name: fact.split()[0] for name, fact in python_facts(exattn).items() if "(" not in name}
    expected = {s.name.replace("exattn::", "torch.ops.exattn.") for s in torch._C._jit_get_all_schemas()}
    expected = {name for name in expected if name.startswith("torch.ops.exattn.")}
    for name, kind in kinds.items():
        if kind not in ("module", "from"):  # what a package only hands on stands under the module that defines it
            expected.add(with_signature(name) if kind in ("function", "class") else name)
    assert sorted(rows_of_the_page()) == sorted(expected)
    assert not [name for name, kind in kinds.items() if kind == "module" and name not in PAGE]
