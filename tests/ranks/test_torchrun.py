"""One script under `python` and `torchrun`, and on two agents that stand for two machines."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.ranks.support import assert_gone, free_port
from tests.support import assert_close

SCRIPT = """
import os, pathlib, signal, sys, time
import torch, torch.distributed as dist
from torch import nn
import graphmod as gm

folder, fault = pathlib.Path(sys.argv[1]), sys.argv[2]

def train():
    (folder / f"pid-{os.getpid()}").touch()
    torch.manual_seed(0)
    graph = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)).double()
    dataset = torch.utils.data.TensorDataset(torch.randn(14, 3).double(), torch.randint(2, (14,)))
    options = {"devices": "cpu"} if fault == "plain" else {"strategy": "data"}
    model = gm.parallelize(graph, (dataset[:5][0],), costs="estimate", loss=nn.CrossEntropyLoss(), **options)
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.1, 0.9), model.loader(dataset, 5, shuffle=True)
    start = 0
    if (folder / "run").exists():
        start = gm.load_checkpoint(folder / "run", model, optimizer, loader=loader)["epoch"]
        print("resumed in epoch", start, flush=True)
    for epoch in range(start, 3):
        for x, y in loader:
            optimizer.zero_grad()
            model.step(x, target=y)
            optimizer.step()
            gm.save_checkpoint(folder / "run", model, optimizer, loader=loader, epoch=epoch)
            if fault == "kill" and epoch == 1 and not start and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
    return dist.get_world_size() if dist.is_initialized() else 0, gm.gather_state_dict(model)

def fail():
    (folder / f"pid-{os.getpid()}").touch()
    dist.barrier()
    if dist.get_rank() == 1:
        raise ValueError("a bad sample")
    time.sleep(600)

if fault == "raise":
    assert gm.launch(dist.get_rank, devices="cpu") == 0
    gm.launch(fail, devices="cpu")
result = train() if fault == "plain" else gm.launch(train, devices=["cpu", "cpu"])
torch.save(result, folder / f"result-{os.environ.get('RANK')}")
"""


def run_all(folder, fault, *commands):
    """Run the script under each command at once, and give each one's exit status and output."""
    folder.mkdir(exist_ok=True)
    (script := folder / "script.py").write_text(SCRIPT)
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    logs, processes = [folder / f"log-{index}" for index in range(len(commands))], []
    with contextlib.ExitStack() as stack:
        for command, log in zip(commands, logs, strict=True):
            line = [sys.executable, *command, script, folder, fault]
            output = stack.enter_context(log.open("w"))
            processes.append(subprocess.Popen(line, stdout=output, stderr=output, env=os.environ | variables))
            stack.callback(processes[-1].terminate)
        codes = [process.wait(240) for process in processes]
    assert_gone(started(folder))
    return list(zip(codes, map(Path.read_text, logs), strict=True))


def started(folder):
    return [int(path.name.removeprefix("pid-")) for path in folder.glob("pid-*")]


def two_agents(restarts):
    common = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --max-restarts {restarts} --local-addr 127.0.0.1"
    meeting = f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()} --rdzv-id job"
    return [f"{common} {meeting} --rdzv-conf is_host={host}".split() for host in (1, 0)]


def run_here(folder, fault, monkeypatch):
    folder.mkdir()
    monkeypatch.setattr(sys, "argv", ["script.py", str(folder), fault])
    exec(SCRIPT, {"__name__": "__main__"})
    return torch.load(folder / "result-None")


@pytest.mark.long
def test_two_machines_restart_from_a_checkpoint_after_a_rank_is_killed(tmp_path, monkeypatch):
    results = run_all(folder := tmp_path / "agents", "kill", *two_agents(restarts=2))
    for code, printed in results:
        assert code == 0 and "resumed in epoch 1" in printed, printed
    assert any(re.search("The first cause: rank 1 of 2 .* was killed", printed) for _, printed in results)
    assert len(started(folder)) == 4  # Two ranks, twice: launch started none of its own.
    expected = run_here(tmp_path / "plain", "plain", monkeypatch)[1]
    for size, state in (*map(torch.load, folder.glob("result-[01]")), run_here(tmp_path / "python", "", monkeypatch)):
        assert size == 2
        assert_close(dict(state), dict(expected))


def test_an_error_on_one_machine_stops_the_other_with_its_cause(tmp_path):
    for code, printed in run_all(tmp_path, "raise", *two_agents(restarts=0)):
        assert code != 0 and "rank 1 of 2" in printed and "raised ValueError: a bad sample" in printed, printed
    assert len(started(tmp_path)) == 2
