"""The state of one call of a placed graph, and the workers that outlast it."""

import functools
import threading
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from graphmod.analysis.forms import Cut
from graphmod.analysis.verdict import Conditions
from graphmod.devices import CPU
from graphmod.ir.steps import Step
from graphmod.runtime.replicas import Replicas
from graphmod.runtime.shards import Shards
from graphmod.runtime.threads import Crew
from graphmod.runtime.transfers import move
from graphmod.tables import leaves, map_leaves, rebuild

# Each step that ran, with the autograd nodes of its results.
Trail = list[tuple[Step, list[Any]]]


class Team:
    """The threads and replicas of one model."""

    def __init__(self, compile: dict[str, Any] | None = None) -> None:
        self.compile = compile  # The options of `torch.compile`, if each worker's share is to be compiled.
        self.crew = Crew()
        self.lock = threading.RLock()  # Two callers must not lend weights to one replica.
        self.warned: set[str] = set()  # The tables that have been reported as idle.
        self._replicas: dict[tuple[int, torch.device], Replicas] = {}

    def replicas(self, cut: Cut, only: int | None = None) -> dict[int, Replicas]:
        """Those of each worker of a cut, or of `only` one."""
        seats = dict(zip(cut.workers, cut.devices, strict=True)).items()
        return {seat[0]: self._replicas.setdefault(seat, Replicas()) for seat in seats if only in (None, seat[0])}


@dataclass
class Call:
    team: Team
    conditions: Conditions
    trail: Trail | None = None
    factor: float | torch.Tensor | None = None  # The gradient of the loss, if backward is sure to follow.
    sent: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)  # A tensor goes to each device once.


def mark_trail(trail: Trail | None, step: Step, result: Any) -> None:
    if trail is not None:
        trail.append((step, [tensor.grad_fn for tensor in leaves(result, torch.Tensor)]))


def may_be_lengths(tensor: torch.Tensor) -> bool:
    """PyTorch wants the lengths of sequences on the CPU, wherever the sequences are."""
    return tensor.device == CPU and tensor.dim() == 1 and tensor.dtype in (torch.int64, torch.int32)


def _fetch(call: Call | None, device: torch.device | None, keep_lengths: bool, leaf: Any) -> Any:
    if isinstance(leaf, Shards):
        return leaf.whole(device)
    if isinstance(leaf, PackedSequence):
        return rebuild(leaf, [part if part is leaf.batch_sizes else _fetch(call, device, False, part) for part in leaf])
    if (
        not isinstance(leaf, torch.Tensor)
        or not device
        or leaf.device == device
        or (keep_lengths and may_be_lengths(leaf))
    ):
        return leaf
    copies = call.sent.setdefault(leaf, {}) if call else {}
    if device not in copies:
        copies[device] = move(leaf, device)
    return copies[device]


def gather(call: Call | None, value: Any, device: torch.device | None, keep_lengths: bool = False) -> Any:
    """The whole value on `device`. With None, shards go to where their batch came from, and nothing else moves."""
    return map_leaves(functools.partial(_fetch, call, device, keep_lengths), value, keep=PackedSequence)


def send(call: Call, value: Any, device: torch.device, keep_lengths: bool = False) -> Any:
    """How generated code spells `gather` for a value that was never split."""
    return gather(call, value, device, keep_lengths)
