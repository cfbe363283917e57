"""Jobs whose processes somebody else starts, here with the variables that `srun` and `torchrun` would set."""

import datetime
import multiprocessing
import os
import re
import signal
import sys
import time
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import graphmod as gm
from graphmod.distributed.launch import entry, joining, parcels
from graphmod.distributed.launch.seats import find_seat
from graphmod.distributed.world import current_world
from tests.ranks.support import assert_gone, free_port, on_ranks

STEP = {"SLURM_JOB_ID": "4711", "SLURM_STEP_ID": "0", "SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NTASKS": "16"}
STEP |= {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NODELIST": "gpu[03-05,09],spare"}


def _task(script, variables, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
    print("result:", parcels.unpack(script, "cpu")[0](), file=sys.stderr)


def srun(size, script, folder):
    """Each task's exit status and output. The tasks are forks of one process that has imported PyTorch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    common = STEP | {"SLURM_STEP_NUM_TASKS": str(size), "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    common["MASTER_PORT"] = str(free_port())
    logs, tasks = [folder / f"log-{rank}" for rank in range(size)], []
    try:
        for rank, log in enumerate(logs):
            variables = common | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)}
            tasks.append(context.Process(target=_task, args=(parcels.pack(script)[0], variables, log)))
            tasks[-1].start()
        assert_gone([task.pid for task in tasks], 90)
    finally:
        for task in tasks:
            task.kill()
            task.join()
    return [(task.exitcode, log.read_text()) for task, log in zip(tasks, logs, strict=True)]


def seat_with(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", variables)
    return find_seat()


def test_a_tasks_place_follows_from_slurms_variables(monkeypatch):
    seat = seat_with(monkeypatch, STEP)
    assert (seat.rank, seat.size, seat.local_rank, seat.address) == (5, 8, 1, "gpu03")
    for nodes, first in {"a,b[1-2]": "a", "rack[1-2]-n[007,009]": "rack1-n007", "n[9-12].lab": "n9.lab"}.items():
        assert seat_with(monkeypatch, STEP | {"SLURM_STEP_NODELIST": nodes}).address == first
    others = [seat_with(monkeypatch, STEP | each) for each in ({"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "4712"})]
    assert len({each.port for each in [seat, *others]}) == 3
    chosen = {"MASTER_ADDR": "head", "MASTER_PORT": "1234"}
    seat = seat_with(monkeypatch, STEP | chosen)
    assert (seat.rank, seat.address, seat.port) == (5, "head", 1234)
    seat = seat_with(monkeypatch, STEP | chosen | {"RANK": "22", "WORLD_SIZE": "32", "LOCAL_RANK": "2"})
    assert (seat.rank, seat.size, seat.local_rank) == (22, 32, 2)  # Each task runs torchrun.


def test_a_lone_process_in_an_allocation_starts_its_own_ranks(monkeypatch):
    batch = {"SLURM_JOB_ID": "4711", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_NODELIST": "gpu[1-2]"}
    shell = batch | {"SLURM_STEP_ID": "4294967290"}
    for variables in (batch, batch | {"MASTER_ADDR": "gpu1", "MASTER_PORT": "1"}, shell):
        assert seat_with(monkeypatch, variables) is None
    assert seat_with(monkeypatch, STEP | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}) is None


def test_tasks_join_one_job_as_often_as_they_launch(tmp_path):
    def total():
        dist.all_reduce(number := torch.tensor(int(os.environ["RANK"]) + 1))
        return int(number), os.environ["LOCAL_WORLD_SIZE"]

    for code, printed in srun(3, lambda: [gm.launch(total, devices="cpu") for _ in range(2)], tmp_path):
        assert code == 0 and "result: [(6, '3'), (6, '3')]" in printed, printed


@pytest.mark.parametrize(("how", "stalled"), [("stop", 0), ("sleep", 2)])
@pytest.mark.long
def test_every_task_names_the_one_that_stalls_and_ends(how, stalled, tmp_path):
    def train():
        children = [path.read_text() for path in Path("/proc/self/task").glob("*/children")]
        (tmp_path / f"children-{dist.get_rank()}").write_text(" ".join(children))
        dist.barrier()
        if dist.get_rank() == stalled:
            if how == "stop":
                os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(600)
        dist.barrier()

    account = "stopped by a signal" if how == "stop" else r"timeout of 1 s. It is at:\n.* in train\n +time.sleep\(600\)"
    for code, printed in srun(3, lambda: gm.launch(train, devices="cpu", timeout=1), tmp_path):
        assert code == 1 and re.search(rf"rank {stalled} of 3 \(cpu of .*\) stalled: .*{account}", printed), printed
    assert_gone([int(pid) for path in tmp_path.glob("children-*") for pid in path.read_text().split()])


@pytest.mark.parametrize("uuids", ["ab", "aa", "00"])
def test_tasks_that_each_see_one_gpu_are_refused_only_if_it_is_the_same(uuids, tmp_path):
    def script():
        enter, gpu, entered = joining.enter_group, torch.device("cuda:0"), []

        def enter_on_the_cpu(backend, store, rank, size, device, timeout):
            entered.append(str(device))
            enter("gloo", store, rank, size, torch.device("cpu"), timeout)

        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(uuid=uuids[int(os.environ["SLURM_PROCID"])])
        entry.find_devices, joining.choose_backend, joining.enter_group = lambda *_: (gpu,), str, enter_on_the_cpu
        return gm.launch(dist.get_world_size), entered

    for _, printed in srun(2, script, tmp_path):
        expected = r"rank 0 of 2 .* and rank 1 of 2 .* have the same one" if uuids == "aa" else r"\(2, \['cuda:0'\]\)"
        assert re.search(expected, printed), printed


def test_the_timeout_reaches_graphmods_groups_beside_a_ready_one():
    def timeouts():
        world = current_world()
        gm.launch(lambda: None, timeout=datetime.timedelta(seconds=77))
        groups = [world.control, world.group([0, 1], "data"), world.group([0, 2], "control")]
        found = [each._get_backend(torch.device("cpu")).options._timeout for each in groups if dist.get_rank() == 0]
        gm.launch(lambda: None, timeout=1800)
        return [each.total_seconds() for each in found]

    assert on_ranks(3, timeouts)[0] == [77] * 3


@pytest.mark.parametrize("ask", ["launch", "parallelize"])
def test_a_ready_gloo_group_trains_on_the_cpu_only_if_asked(ask, devices):
    layer, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for attempt in (gm.parallelize, gm.plan, lambda net, _: gm.launch(net, x)):
            with pytest.raises(gm.PlanError, match="To train on the CPU, pass devices='cpu'"):
                attempt(layer, (x,))
        if ask == "launch":
            found = gm.launch(lambda: gm.parallelize(layer, (x,))(x), devices="cpu")
        else:
            found = gm.parallelize(layer, (x,), devices="cpu")(x)
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(found, layer(x))
