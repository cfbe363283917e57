"""The manual's page on processes."""

import re
from pathlib import Path


def test_its_code_runs(tmp_path, monkeypatch):
    page = Path(__file__).parents[2] / "docs" / "processes.md"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAPHMOD_CACHE", str(tmp_path / "cache"))
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    exec(compile(code, page.name, "exec"), {"__name__": "__main__"})
    assert (tmp_path / "run" / "graphmod-checkpoint.json").exists()
