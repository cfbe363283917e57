"""`make gpu` has to work at the first try on a borrowed machine, so all of it that can run on a CPU runs here."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu.__main__ import main

ROOT = Path(__file__).parents[1]


def python(*arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)


def tables(text):
    """The rows of each Markdown table, as dicts keyed by its header."""
    found = []
    for block in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in block.splitlines())
        found.append([dict(zip(header, row, strict=True)) for row in rows])
    return found


def test_the_dry_run_passes_every_part_and_prints_the_table():
    result = python("-m", "benchmarks.gpu", "--dry-run")
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"torch {torch.__version__}" in result.stdout
    for case in ("single", "data", "model", "pipeline", "auto", "BatchNorm", "tied weights", "sharded weights"):
        assert re.search(rf"{case}.* \.\.\.\n +holds", result.stdout), case
    decisions, figures = tables(result.stdout)
    assert [row["Result"] for row in decisions] == ["passed"] * 10
    assert decisions[0]["Details"] == "1 passed"
    for model in ("ResNet-50", "GPT"):
        for setting, theirs, ours in [
            ("2 ranks", "DDP", ["data", "data"]),
            ("one device", "Plain PyTorch", ["single"]),
            ("2 workers", "`nn.DataParallel`", ["data", "data"]),
        ]:
            first, *others = (row for row in figures if row["Model"] == f"{model}, {setting}")
            assert first["Run by"] == theirs and first["Over the first (quartiles)"].startswith("1.00")
            assert [row["Run by"].split('"')[1] for row in others] == ours
    replayed = [row["Model"] for row in figures if row["Run by"] == "`replay=True`"]
    assert replayed == [name + rival for rival in ("", ", against the compiler") for name in ("inception", "CharRNN")]
    assert all(float(row["Step, ms"]) > 0 for row in figures)


TROUBLE = """
import sys, time
from benchmarks.gpu import __main__ as script
from benchmarks.gpu.parts import Part

def hang(context):
    context.report("model", "way", "1.0", "-", "-", "-")
    time.sleep(600)

def crash(context):
    if context.rank == 1:
        raise ValueError("planted")
    time.sleep(600)

def work(context):
    return "fine"

script.prepare_to_fork = lambda: None
script.list_parts = lambda gpus: {"speed": [
    Part("hang", "__main__:hang", 2),
    Part("crash", "__main__:crash", 60, ranks=2),
    Part("lack", "__main__:work", 60, needs=("a_package_that_is_absent",)),
    Part("work", "__main__:work", 60),
]}
sys.exit(script.main())
"""


def test_a_hang_a_crash_and_a_missing_package_are_reported_and_stop_no_other_part():
    result = python("-c", TROUBLE, "--dry-run", "speed")
    assert result.returncode == 1
    decisions, figures = tables(result.stdout)
    assert [tuple(row.values()) for row in decisions] == [
        ("hang", "FAILED", "hung, or too slow: stopped after 2 s"),
        ("crash", "FAILED", "rank 1 ended with status 1"),
        ("lack", "FAILED", "not run, since this Python lacks a_package_that_is_absent"),
        ("work", "passed", "fine"),
    ]
    assert [row["Run by"] for row in figures] == ["way"]
    assert " in hang\n" in result.stderr and "ValueError: planted" in result.stderr


def test_without_a_gpu_it_refuses_and_names_the_dry_run(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu"])
    with pytest.raises(SystemExit) as raised:
        main()
    assert raised.value.code == 2
    assert re.search("needs a CUDA GPU.*--dry-run", capsys.readouterr().err, re.DOTALL)
