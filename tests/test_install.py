"""A wheel, and an install from a git URL, have the same files, which train and draw. Nothing is downloaded."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet", "--no-cache-dir"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
SCRIPT = """
import torch, graphmod as gm
from torch import nn

graph = gm.from_module(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), x := torch.randn(16, 4))
model = gm.parallelize(graph, (x,), devices=["cpu", "cpu"], strategy="pipeline", loss=nn.MSELoss())
optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
for _ in range(20):
    optimizer.zero_grad()
    losses.append(model.step(x, target=x[:, :1]))
    optimizer.step()
assert losses[-1] < losses[0] / 2
gm.draw(model, "model.svg")
print(gm.__file__)
"""


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def files_in(package):
    files = [path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {path.relative_to(package): path.read_bytes() for path in files}


def wheel(source):
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", source / "dist", source)
    return next((source / "dist").glob("graphmod-*-py3-none-any.whl"))


def git_url(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        call("git", *author, *command, cwd=source)
    return f"git+{source.as_uri()}"


def test_an_install_is_whole_and_trains_and_draws(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "graphmod", source / "graphmod", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = files_in(source / "graphmod")
    for package in (git_url, wheel):
        site = tmp_path / package.__name__
        call(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, package(source))
        assert files_in(site / "graphmod") == expected
    printed = call(sys.executable, "-c", SCRIPT, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert Path(printed.strip()).is_relative_to(site) and "Tanh" in (tmp_path / "model.svg").read_text()
