import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import graphmod as gm
from graphmod.cli.commands import main
from viz.gallery import lstm_cell

ROOT = Path(__file__).parents[2]
SCRIPT = """
import sys, torch, graphmod as gm
from torch import nn
from helper import WIDTH

assert sys.argv[1:] == []
print("noise")

class Double(nn.Module):
    def forward(self, x):
        return 2 * x

class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 2)

    def forward(self, ids):
        return self.head(self.embed(ids).tanh())

def build():
    x = gm.Input(WIDTH, name="x")
    return gm.Graph(x, (x >> nn.Linear(WIDTH, 8)).annotate("隐藏") >> Double() >> nn.Linear(8, 2))

def sized(width): ...
def broken(): return {}["missing"]

graph, batch, number = build(), (torch.ones(6, WIDTH),), 3
model = gm.parallelize(build(), devices=["cpu", "cpu"])

if __name__ == "__main__":
    raise SystemExit("training began")
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a line in a folder with net.py, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "net.py").write_text(SCRIPT, encoding="utf-8")
    (tmp_path / "helper.py").write_text("WIDTH = 4")

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    yield run
    for name in ("net", "helper"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "line", ["cell.gm out.dot --view both", "cell.gm --view both out.dot", "-o out.dot cell.gm --view both"]
)
def test_a_saved_graph_is_drawn_as_in_python(command, line):
    gm.save(lstm_cell(), "cell.gm")
    assert command(f"draw {line}") == (0, "out.dot\n", "")
    assert Path("out.dot").read_text(encoding="utf-8") == gm.draw(gm.load("cell.gm"), view="both").source


@pytest.mark.parametrize("name", ["graph", "build", "model", "model.module", "model.plan"])
def test_a_script_gives_an_object_or_a_function_and_its_prints_stay_out(command, name):
    status, output, errors = command(f"summary net.py:{name}")
    assert (status, errors) == (0, "noise\n") and output.startswith("node") and "隐藏" in output


def test_the_default_path_replaces_nothing(command):
    assert command("draw net.py:graph")[:2] == (0, "graph.svg\n")
    Path("graph.svg").write_text("mine")
    assert "-o graph.svg" in command("draw net.py:graph")[2] and Path("graph.svg").read_text() == "mine"


def test_a_saved_graph_finds_its_classes_in_a_script(command):
    command("summary net.py:graph")
    gm.save(sys.modules["net"].graph, "net.gm", custom=[sys.modules["net"].Double])
    status, _, errors = command("summary net.gm")
    assert status == 1 and "Double" in errors
    assert "Double" in command("summary net.gm --custom net.py")[1]


def test_a_plan_is_printed_written_and_drawn(command):
    line = (
        "plan net.py:graph --devices 2 --batch 64 --strategy pipeline --microbatches 4 --memory 1.5GiB --loss MSELoss"
    )
    status, output, _ = command(f"{line} --optimizer SGD --autocast bfloat16 -o plan.json")
    plan = gm.Plan.from_json(Path("plan.json").read_bytes())
    assert (status, output) == (0, f"{plan}\n") and "for autocast to bfloat16" in output
    assert (plan.devices, plan.microbatches, plan.forecasts[0].capacity) == (("cuda:0", "cuda:1"), 4, 3 * 2**29)
    assert json.loads(command("plan plan.json --json")[1]) == json.loads(plan.to_json())
    assert command("draw plan.json time.svg --view timeline")[0] == 0 and "peak memory" in Path("time.svg").read_text(
        "utf-8"
    )


def test_planning_options_apply_to_draw_and_summary(command):
    options = "net.py:graph --devices cpu,cpu --strategy data --example net.py:batch"
    assert "cpu #0, cpu #1 (3+3 rows)" in command(f"summary {options}")[1]
    assert command(f"draw {options} a.dot")[0] == 0 and "cpu #1: 3 rows" in Path("a.dot").read_text("utf-8")


def test_an_example_opens_a_plain_module_and_is_run(command):
    assert "float32[5, 7, 2]" in command("summary net.py:Plain --input 5x7:int64")[1]
    assert "head" in command("plan net.py:Plain --input 5x7:int64 --devices 2")[1]
    command("draw net.py:graph a.dot --batch 3 --view backward")
    assert "norm" in Path("a.dot").read_text("utf-8")


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("", 2, "required"),
        ("draw absent.gm", 1, "no file 'absent.gm'"),
        ("draw .", 1, "is a folder"),
        ("draw net.py", 1, "net.py:name. It has: Double, Plain, build"),
        ("draw net.py:grahp", 1, "has no 'grahp'. It has: graph"),
        ("draw net.py:number", 1, "is int, not a Graph"),
        ("draw net.py:sized", 1, "cannot be called without arguments"),
        ("draw net.py:graph a.jpg", 1, "suffix '.jpg' is unknown"),
        ("draw net.py:graph absent/a.svg", 1, "'absent' does not exist"),
        ("draw net.py:graph a.svg b.svg", 2, "unrecognized"),
        ("draw net.py:graph --depth -1", 2, "at least 0"),
        ("summary net.py:graph --input 3x5", 1, "'x'"),
        ("summary net.py:graph --input 3xx", 2, "a shape such as"),
        ("summary net.py:Plain --batch 2", 1, "declared shapes"),
        ("summary net.py:model.plan --devices 2", 1, "takes no example or planning option"),
        ("plan net.py:graph -o net.py", 1, ".json file"),
        ("plan net.py:graph --memory lots", 2, "a size such as"),
        ("plan net.py:graph --memory 10B --devices 2", 1, "10 B"),
        ("plan net.py:graph --devices gpu", 1, "gpu"),
        ("plan net.py:graph --machines 2", 1, "a number of devices"),
        ("plan net.py:graph --ranks", 1, "--ranks goes with a number of devices"),
        ("plan net.py:graph --loss Linear", 2, "a loss of torch.nn"),
    ],
)
def test_mistakes_get_a_clear_error_and_write_nothing(command, line, status, words):
    found, output, errors = command(line)
    assert (found, output) == (status, "") and words in errors and "Traceback" not in errors
    assert sorted(path.name for path in Path().iterdir()) == ["helper.py", "net.py"]


@pytest.mark.parametrize("name", ["a.gm", "a.json"])
def test_a_damaged_file_is_refused(command, name):
    Path(name).write_bytes(b"\xff\x00 not a graph")
    status, _, errors = command(f"summary {name}")
    assert status == 1 and errors.startswith("graphmod: ") and "Traceback" not in errors


def test_the_manuals_commands_run(command):
    lines = re.findall(r"^graphmod (.*)$", (ROOT / "docs/command.md").read_text(encoding="utf-8"), re.MULTILINE)
    gm.save(lstm_cell(), "cell.safetensors")
    assert lines and [command(line)[0] for line in lines] == [0] * len(lines)


def test_an_error_in_the_script_keeps_its_traceback(command):
    status, _, errors = command("summary net.py:broken")
    assert status == 1 and "in broken" in errors and errors.endswith("running net.py failed.\n")


def test_the_console_script_runs_where_only_ascii_can_be_shown(command, monkeypatch):
    module, function = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["graphmod"].split(":")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    assert getattr(sys.modules[module], function) is main
    done = subprocess.run(
        [sys.executable, "-m", "graphmod", "summary", "net.py:graph"], capture_output=True, check=True
    )
    assert b"\\u9690" in done.stdout


def test_sharded_weights_can_be_planned_for_one_machine(command):
    status, output, _ = command("plan net.py:graph --devices 2 --ranks --mesh shard=2 --batch 8 --json")
    plan = gm.Plan.from_json(output)
    assert status == 0 and plan.ranks and any(node.sharding == "gathered" for node in plan.nodes)
