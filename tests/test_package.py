"""The package as a whole: its names, its imports and its manual."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import graphmod as gm

ROOT = Path(__file__).parent.parent
# Each may import only those before it.
PACKAGES = "ir planner analysis runtime ranks costs graph layers importing parallel storage diagrams cli"
ORDER = ["", *PACKAGES.split()]
NAMES = """
    Input Node apply declare name_nodes Graph DataParallelTable GraphError PlanError plan Plan parallelize ParallelModel
    launch Run verify rowwise per_shard_statistics draw debug summary save load NarrowTable SelectTable JoinTable
    SplitTable FlattenTable ConcatTable ParallelTable MapTable CAddTable CSubTable CMulTable CDivTable CMaxTable
    CMinTable MixtureTable DotProduct CosineDistance PairwiseDistance MM MV Narrow Select Concat DepthConcat Parallel
    from_module
    gather_state_dict save_checkpoint load_checkpoint
    Hardware
"""


def test_the_public_names_are_exactly_these():
    assert sorted(gm.__all__) == sorted(NAMES.split())
    assert all(getattr(gm, name).__doc__ for name in gm.__all__)


def test_imports_run_one_way():
    def rank(parts):
        return ORDER.index(parts[1]) if len(parts) > 1 and parts[1] in ORDER else 0

    for path in set((ROOT / "graphmod").rglob("*.py")) - set((ROOT / "graphmod").glob("__*__.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("graphmod"):
                assert rank(node.module.split(".")) <= rank(path.relative_to(ROOT).parts), (path, node.module)


def test_importing_patches_nothing_and_loads_no_drawing_library():
    script = """
import sys, torch
before = dict(vars(torch.nn.Module)), dict(vars(torch.Tensor))
import graphmod
assert before == (dict(vars(torch.nn.Module)), dict(vars(torch.Tensor)))
assert not {"graphviz", "pygraphviz"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


@pytest.mark.parametrize("page", ["README.md", "docs/declaring.md", "docs/training.md", "docs/promise.md"])
def test_the_manuals_code_runs(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks), page, "exec"), scope := {"__name__": "__main__"})
    assert isinstance(scope["graph"], gm.Graph)


def test_the_demo_learns_digits_and_draws_both_passes(tmp_path):
    command = [sys.executable, "-m", "examples.digits", "--epochs", "6", "--output", tmp_path]
    printed = subprocess.run(command, check=True, cwd=ROOT, capture_output=True, text=True).stdout
    assert float(re.search(r"digits: ([\d.]+)%", printed)[1]) >= 97
    assert float(re.search(r"float64: (\S+)", printed)[1]) < 1e-9
    assert "split" in printed and "gradInput" in (tmp_path / "backward.svg").read_text()
    assert "strokes" in (tmp_path / "forward.svg").read_text()
