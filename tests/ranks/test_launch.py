"""Starting and stopping a job on one machine."""

import ctypes
import importlib.util
import io
import linecache
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import graphmod as gm
from graphmod.distributed import packing
from graphmod.distributed.launch.backends import choose_backend
from graphmod.distributed.launch.failures import Failure
from graphmod.distributed.launch.settings import Settings
from graphmod.distributed.world import current_world
from tests.ranks.support import assert_gone, on_ranks, wait_for

TWO = ["cpu", "cpu"]
CELL = """
class Doubler(torch.nn.Linear):
    def forward(self, x):
        return FACTOR * super().forward(x)

def train(x):
    layer, total = Doubler(2, 1), torch.tensor(torch.distributed.get_rank() + 1)
    torch.distributed.all_reduce(total)
    print("printed by a rank")
    return layer, layer(x).detach(), int(total), traceback.extract_stack()[-1].line

result = gm.launch(train, torch.ones(2), devices=["cpu", "cpu"])
"""


@pytest.mark.long
def test_a_notebook_cell_runs_twice(float64, monkeypatch):
    scope = {"__name__": "__main__"}
    exec("import torch, traceback, graphmod as gm", scope)
    monkeypatch.setitem(linecache.cache, "<cell>-1", (len(CELL), None, CELL.splitlines(True), "<cell>-1"))
    results = []
    for scope["FACTOR"] in (2, 3):
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile(CELL, "<cell>-1", "exec"), scope)
        layer, output, total, line = scope["result"]
        assert type(layer) is scope["Doubler"] and layer.forward.__globals__ is scope
        assert output.dtype == torch.float64 and torch.equal(output, layer(torch.ones(2)))
        assert total == 3 and line.startswith("return layer") and printed.getvalue().count("printed by a rank") == 2
        results.append(layer.weight)
    torch.manual_seed(0)  # As if each call had run here.
    torch.testing.assert_close(results, [torch.nn.Linear(2, 1).weight for _ in results], rtol=0, atol=0)
    assert not dist.is_initialized()


def listening_addresses():
    sockets = {os.readlink(each) for each in Path("/proc/self/fd").iterdir() if each.is_symlink()}
    tables = [path.read_text() for name in ("tcp", "tcp6") if (path := Path("/proc/self/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


@pytest.mark.long
def test_two_jobs_run_at_once_and_listen_on_loopback_only(tmp_path, monkeypatch):
    def meet(job):
        (tmp_path / f"job-{job}").touch()
        wait_for(lambda: len(list(tmp_path.iterdir())) == 2)
        dist.all_reduce(total := torch.tensor(job))
        return int(total), listening_addresses()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda job: gm.launch(meet, job, devices=TWO), (1, 10)))
    assert [total for total, _ in results] == [2, 20]
    for _, addresses in results:
        assert addresses and set(addresses) <= {"0100007F", "00000000000000000000000001000000"}


def all_started(folder):
    """Leave the ids of this rank, its parent and a process of its own, such as a loader's worker."""
    helper = subprocess.Popen(["sleep", "600"])
    (folder / f"pids-{dist.get_rank()}").write_text(f"{os.getpid()} {os.getppid()} {helper.pid}")
    dist.barrier()
    (folder / "started").touch()


def assert_job_gone(folder):
    assert_gone([int(pid) for path in folder.glob("pids-*") for pid in path.read_text().split()])


class Picky(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.first = first


def test_an_error_stops_every_rank_and_is_raised_as_itself(tmp_path):
    def fail():
        all_started(tmp_path)
        if dist.get_rank() == 2:
            error = Picky("this", "that")
            error.add_note("in node 'left'")
            raise error
        dist.barrier() if dist.get_rank() else time.sleep(600)

    with pytest.raises(Picky, match="this and that\nin node 'left'\non rank 2 of 3") as caught:
        gm.launch(fail, devices=["cpu"] * 3)
    assert caught.value.first == "this" and "raise error" in str(caught.value.__cause__)
    assert_job_gone(tmp_path)


def test_an_error_that_cannot_be_pickled_keeps_its_type_and_text():
    error = torch.OutOfMemoryError("no room")
    error.lock = threading.Lock()
    again = Failure.of(error, "rank 1", []).error([])
    assert type(again) is torch.OutOfMemoryError and str(again) == "no room" and again.__notes__ == ["on rank 1"]


def test_a_killed_rank_is_the_cause_and_not_those_who_lost_it(tmp_path):
    def die():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        all_started(tmp_path)
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier() if dist.get_rank() == 0 else time.sleep(600)

    with pytest.raises(RuntimeError, match=r"rank 1 of 3 \(cpu of .*\) was killed by SIGKILL"):
        gm.launch(die, devices=["cpu"] * 3)
    assert_job_gone(tmp_path)


def test_a_rank_that_returns_early_is_named():
    with pytest.raises(RuntimeError, match="had already returned on rank 1"):
        gm.launch(lambda: dist.get_rank() or dist.all_reduce(torch.ones(1)), devices=TWO)


@pytest.mark.long
def test_the_rank_that_stalls_is_named_and_not_one_that_waits_for_it(tmp_path):
    def stall():
        all_started(tmp_path)
        rank, control = dist.get_rank(), current_world().control
        if rank == 0:
            ctypes.PyDLL(None).sleep(1)  # Busy for less than the timeout, and no other thread can run.
        dist.barrier()
        (tmp_path / "survived").touch()
        while rank == 2:
            threading.Event().wait(600)
        time.sleep(1.8 * rank)  # So rank 1 is still waiting when rank 0 gives up.
        dist.recv(torch.zeros(1), rank + 1, None if rank else control)

    with pytest.raises(RuntimeError, match=r"^rank 2 of 3 .* stalled: .* 2 s. It is at:\n.* in stall") as caught:
        gm.launch(stall, devices=["cpu"] * 3, timeout=2)
    assert "rank 1" not in str(caught.value) and (tmp_path / "survived").exists()
    assert_job_gone(tmp_path)


@pytest.mark.long
def test_a_stopped_rank_is_named_though_nobody_times_out(tmp_path):
    def stop():
        all_started(tmp_path)
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(600)

    with pytest.raises(RuntimeError, match=r"^rank 1 of 2 .* stalled: it was stopped by a signal"):
        gm.launch(stop, devices=TWO, timeout=1.5)
    assert_job_gone(tmp_path)


def test_running_out_of_memory_in_a_receive_ends_the_job_at_once():
    def no_room(*_):
        raise torch.OutOfMemoryError("no room")

    def train():
        net, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), torch.randn(4, 4)
        model = gm.parallelize(net, (x,), strategy="pipeline", microbatches=2, costs="estimate")
        if dist.get_rank() == 1:
            packing.room_for = no_room
        model(x)

    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)no room.*on rank 1 of 2"):
        gm.launch(train, devices=TWO)


SCRIPT = """
import pathlib, sys, time
import graphmod as gm
from graphmod.distributed.launch.settings import Settings
from tests.ranks.test_launch import all_started

print("the script runs")

def wait():
    try:
        all_started(folder)
        time.sleep(600)
    finally:
        (folder / "cleaned").touch()

folder = pathlib.Path(sys.argv[1])
try:
    gm.launch(wait, devices=["cpu", "cpu"])
except KeyboardInterrupt:
    print("the next call gives", gm.launch(lambda: 7, devices="cpu"))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.long
def test_interrupting_or_killing_a_script_leaves_nothing(number, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    (temporary := tmp_path / "temporary").mkdir()
    variables = os.environ | {"TMPDIR": str(temporary)}
    process = subprocess.Popen(
        [sys.executable, "-u", script, tmp_path],
        stdout=subprocess.PIPE,
        text=True,
        env=variables,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job would ignore it.
    )
    try:
        wait_for((tmp_path / "started").exists)
        process.send_signal(number)
        printed = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    assert_job_gone(tmp_path)
    assert printed.count("the script runs") == 1 and not list(temporary.glob("graphmod*"))
    if number == signal.SIGINT:
        assert "the next call gives 7" in printed and (tmp_path / "cleaned").exists()


def test_tensors_from_an_accelerator_arrive_on_each_ranks_own_device(devices):
    def job(layer, rows):
        assert layer.weight.device.type == rows.device.type == "cpu"
        return layer(rows).detach()

    layer, rows = torch.nn.Linear(3, 2), torch.randn(4, 3)
    expected = layer(rows).detach()
    found = gm.launch(job, layer.to(devices[0]), rows.to(devices[-1]), devices="cpu")
    torch.testing.assert_close(found, expected)


def test_inside_a_job_launch_starts_nothing():
    results = on_ranks(2, lambda: (os.getpid(), gm.launch(os.getpid, devices=TWO)))
    assert [shared for _, shared in results] == [results[0][0]] * 2


def test_a_function_from_a_module_that_ranks_cannot_import_is_sent_whole(tmp_path, monkeypatch):
    (tmp_path / "by_path.py").write_text("LIMIT = 3\ndef limit(): return LIMIT")
    spec = importlib.util.spec_from_file_location("by_path", tmp_path / "by_path.py")
    monkeypatch.setitem(sys.modules, "by_path", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert on_ranks(2, module.limit) == [3, 3]


def test_a_scripts_functions_can_be_compiled_on_a_rank():
    scope = {"__name__": "__main__", "torch": torch, "SCALE": 2}
    exec("def scaled(x): return SCALE * x", scope)

    def compiled(function):
        traced = torch.compile(lambda x: function(x) + 1, backend="eager", fullgraph=True)
        first, function.__globals__["SCALE"] = traced(torch.ones(())).item(), 5
        return first, traced(torch.ones(())).item()

    assert on_ranks(2, compiled, scope["scaled"]) == [(3, 6)] * 2


def test_mistakes_are_refused_before_anything_starts():
    with pytest.raises(TypeError, match=r"not launch\(train\(x\)\)"):
        gm.launch(None)
    with pytest.raises(gm.PlanError, match="'cuda:99', which does not exist"):
        gm.launch(print, devices=["cpu", "cuda:99"])
    with pytest.raises(gm.PlanError, match="empty list"):
        gm.launch(print, devices=[])
    for timeout in (0, -1, "5", True, float("nan")):
        with pytest.raises(gm.PlanError, match="positive number of seconds or a timedelta"):
            gm.launch(print, timeout=timeout)
    with pytest.raises(TypeError, match="Make what cannot be pickled inside the function"):
        gm.launch(print, threading.Lock(), devices=TWO)
    for names, reason in ((["cuda:0", "cpu"], "of one kind"), (["cuda:0", "cuda:0"], "of its own for each rank")):
        with pytest.raises(gm.PlanError, match=reason):
            choose_backend([torch.device(name) for name in names])


def test_backend_flags_reach_the_ranks_whose_function_may_set_more(request):
    backends = torch.backends
    request.addfinalizer(Settings.capture().apply)
    backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def flags():
        torch.backends.cudnn.benchmark = True
        with torch.backends.cudnn.flags(enabled=False):
            pass
        reduction = backends.cuda.matmul.allow_bf16_reduced_precision_reduction
        return backends.cudnn.benchmark, backends.cudnn.allow_tf32, reduction, backends.cuda.flash_sdp_enabled()

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert gm.launch(flags, devices=["cpu"]) == (True, False, False, False)
