"""What all the regions of one lowered module have in common."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from graphmod.calls.protection import Protection
from graphmod.calls.split import ShardCall
from graphmod.calls.unshard import FindHolding
from graphmod.fusion.search import Fuser
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.passes.layout import Placer
from graphmod.replay.state import Replays
from graphmod.sharding.decision import held_tensors
from graphmod.tables import leaves
from graphmod.tracing.entanglement import entangled

Specialise = Callable[[ShardCall], Callable[..., Any] | None]
# For a whole step on a worker: what it lacks of its weights, each as a value with its name and the worker that has it.
Lacking = Callable[[Step, int], list[tuple[Ref, str, int]]]


class Context:
    """With a `rank`, only that worker is in this process, and `specialise` may put another call in place of a shard's.

    `borrowed` are the steps whose weights are copied to them, and `compile` has the options of `torch.compile`.
    """

    def __init__(
        self,
        placer: Placer,
        borrowed: Collection[Ref],
        compile: dict[str, Any] | None,
        replays: Replays | None,
        rank: int | None = None,
        specialise: Specialise = lambda call: None,
        lacking: Lacking = lambda step, worker: [],
        holding: FindHolding = lambda tensor: None,
    ) -> None:
        self.placer, self.borrowed, self.compile = placer, borrowed, compile
        self.replays = replays
        self.obstacles: dict[Step, str] = {}  # Why each of these cannot be replayed, as its part has found.
        self.rank, self.specialise, self.lacking, self.holding = rank, specialise, lacking, holding
        self.lowered, self.names = placer.lowered, placer.lowered.names
        self.steps = {step.ref: step for step in self.lowered.steps}
        self.protection = Protection(self.lowered)
        self.fuser = Fuser(self.lowered)
        self.stored = self.protection.stored
        self.last_read = self.lowered.last_reads()

    @functools.cached_property
    def entangled(self) -> list[list[Step]]:
        return entangled(self.lowered.steps)

    @functools.cached_property
    def weight_bytes(self) -> int:
        held = held_tensors([module for step in self.lowered.steps for module in step.modules])
        tensors = [*held, *leaves([each.read() for each in self.lowered.stored], torch.Tensor)]
        return sum({id(each): each.numel() * each.element_size() for each in tensors}.values())

    def is_here(self, worker: int) -> bool:
        return self.rank in (None, worker)
