"""A process's place in a job that `torchrun` or SLURM's `srun` has started, and its device."""

import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from graphmod.devices import CPU
from graphmod.errors import PlanError


@dataclass(frozen=True)
class Seat:
    rank: int
    size: int
    local_rank: int
    address: str  # Of the job's store.
    port: int
    step: str  # SLURM's job and step, if it has started this process.


def _first_host(nodes: str) -> str:
    """Of a list such as `rack[1-2]-gpu[03-05,09],spare`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def find_seat() -> Seat | None:
    """None where this process is the only one that was started."""
    given = {name: value for name, value in os.environ.items() if value}
    if given.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}:
        rank, size = int(given["RANK"]), int(given["WORLD_SIZE"])
        local_rank = int(given.get("LOCAL_RANK", given.get("SLURM_LOCALID", 0)))
        return Seat(rank, size, local_rank, given["MASTER_ADDR"], int(given["MASTER_PORT"]), "")
    # A batch script has a task's number and the count of tasks too, but no step. A terminal's shell runs in one task.
    step = int(given.get("SLURM_STEP_ID", given.get("SLURM_STEPID", 0)))
    in_step = given.keys() & {"SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"}
    by_hand = "SLURM_PTY_PORT" in given and given.get("SLURM_PROCID") == "0" and os.isatty(0)
    size = int(given.get("SLURM_STEP_NUM_TASKS", given.get("SLURM_NTASKS", 1)))
    if "SLURM_PROCID" not in given or not in_step or not 0 <= step < 0xFFFFFFF0 or by_hand or size == 1:
        return None  # The highest numbers stand for the batch script, and for the shell of `salloc`.
    nodes = given.get("SLURM_STEP_NODELIST", given.get("SLURM_JOB_NODELIST", ""))
    if not (address := given.get("MASTER_ADDR", _first_host(nodes))):
        raise PlanError(
            "srun started this process, but named no nodes.\n  Set MASTER_ADDR to the first task's machine."
        )
    job = int(given.get("SLURM_JOB_ID", given.get("SLURM_JOBID", 0)))
    port = int(given.get("MASTER_PORT", 15000 + (101 * job + step) % 14000))  # Below those that Linux hands out.
    return Seat(int(given["SLURM_PROCID"]), size, int(given.get("SLURM_LOCALID", 0)), address, port, f"{job}.{step}")


def identity(device: torch.device) -> tuple[str, str] | None:
    """What is equal for ranks that have the same accelerator, whatever number each sees it under. None if unknown."""
    if device == CPU:
        return None
    describe = getattr(getattr(torch, device.type, None), "get_device_properties", None)
    uuid = str(getattr(describe(device.index), "uuid", "")) if describe else ""
    if uuid.strip("0-"):
        return socket.gethostname(), uuid
    masks = [
        value for name, value in sorted(os.environ.items()) if name.endswith(("_VISIBLE_DEVICES", "_AFFINITY_MASK"))
    ]
    if masks and "SLURM_PROCID" in os.environ:  # It numbers each task's devices from 0.
        return None
    return socket.gethostname(), f"{device.index} of {masks}"


def check_distinct(identities: Sequence[tuple[str, str] | None], titles: Sequence[str]) -> None:
    owners: dict[tuple[str, str], int] = {}
    for rank, each in enumerate(identities):
        if each and (owner := owners.setdefault(each, rank)) != rank:
            raise PlanError(
                f"launch needs an accelerator of its own for each rank, but {titles[owner]} and {titles[rank]} have "
                "the same one.\n  Start one rank for each: torchrun --nproc-per-node=gpu, or srun --gpus-per-task=1."
            )
