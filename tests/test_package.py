"""The package as a whole: its names, its imports and its manual."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import graphmod as gm
from docs import reference

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
# Each may import only those before it.
PACKAGES = """
    ir planner tracing analysis sharding calls fusion replay passes runtime pretrained distributed costs
    graph layers importing parallel storage trainers lightning transformers diagrams cli
"""
ORDER = ["", *PACKAGES.split()]


def test_imports_run_one_way():
    def rank(parts):
        return ORDER.index(parts[1]) if len(parts) > 1 and parts[1] in ORDER else 0

    for path in set((ROOT / "graphmod").rglob("*.py")) - set((ROOT / "graphmod").glob("__*__.py")):
        place = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("graphmod"):
                assert rank(node.module.split(".")) <= rank(place), (path, node.module)


def test_importing_patches_nothing_and_loads_no_optional_library():
    script = """
import sys, torch
before = dict(vars(torch.nn.Module)), dict(vars(torch.Tensor))
import graphmod
assert before == (dict(vars(torch.nn.Module)), dict(vars(torch.Tensor)))
assert not {"graphviz", "pygraphviz", "lightning", "pytorch_lightning", "peft", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def test_the_public_names_and_signatures_are_exactly_these():
    """Add to the file when adding to the API. A line that is there must go on working."""
    spellings = [spelling for _, spelling, _ in reference.entries()]
    assert spellings == (ROOT / "tests/signatures.txt").read_text().splitlines()
    assert sorted(gm.__all__) == sorted(name for each in spellings if "." not in (name := each.partition("(")[0]))
    assert all(getattr(gm, name).__doc__ for name in gm.__all__)


def test_the_reference_is_up_to_date():
    assert (ROOT / "docs/api.md").read_text() == reference.page(), "run python docs/reference.py"


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in (ROOT / page).read_text()])
def test_the_manuals_code_runs(page, tmp_path, monkeypatch):
    """A page's blocks are one script, with assertions of its own."""
    script = tmp_path / "page.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES)
def test_the_manuals_links_lead_somewhere(page):
    for target, heading in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`]*`", "", (ROOT / page).read_text())
    ):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], heading


def test_the_demo_learns_digits_and_draws_both_passes(tmp_path):
    command = [sys.executable, "-m", "examples.digits", "--epochs", "6", "--output", tmp_path]
    printed = subprocess.run(command, check=True, cwd=ROOT, capture_output=True, text=True).stdout
    assert float(re.search(r"digits: ([\d.]+)%", printed)[1]) >= 97
    assert float(re.search(r"float64: (\S+)", printed)[1]) < 1e-9
    assert "split" in printed and "gradInput" in (tmp_path / "backward.svg").read_text()
    assert "strokes" in (tmp_path / "forward.svg").read_text()
