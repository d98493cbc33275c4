"""Runs the Python blocks of each page in order. A text block right under one is what it must print."""

import importlib.util
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.unguarded

ROOT = Path(__file__).parents[2]
EXAMPLE = re.compile(r"^```python\n(?P<code>.*?)^```\n(?:\n?```text\n(?P<output>.*?)^```$)?", re.MULTILINE | re.DOTALL)
PYTHON_FENCE = re.compile(r"```+ *py", re.IGNORECASE)
MANUAL = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
PAGES = [page for page in MANUAL if PYTHON_FENCE.search(page.read_text())]


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_print_what_the_page_shows(backend, page, capsys):
    text, namespace = page.read_text(), {}
    examples = list(EXAMPLE.finditer(text))
    assert len(examples) == len(PYTHON_FENCE.findall(text)), "a block is indented, or not fenced as ```python"
    for example in examples:
        if example["code"].startswith("import diffusers") and not importlib.util.find_spec("diffusers"):
            continue  # test_libraries.py reports the skip
        line = text.count("\n", 0, example.start("code"))
        exec(compile("\n" * line + example["code"], page, "exec"), namespace)  # tracebacks then point into the page
        printed = capsys.readouterr().out
        assert example["output"] in (None, printed), f"the block at {page.name}:{line} prints\n{printed}"


def test_every_picture_comes_from_a_call():
    text = (ROOT / "docs" / "options.md").read_text()
    _, *calls = EXAMPLE.finditer(text)
    assert all(call["output"] and "show(exattn.attention(" in call["code"] for call in calls)
    assert len(calls) == text.count("```text") > 0


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in MANUAL:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
