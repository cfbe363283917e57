"""What fusion makes of a list of steps, as data."""

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from graphmod.fusion.forms import slots_of
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref


class Fusion(enum.Enum):
    BATCHED = "one batched operation"
    WIDER = "one wider layer"
    SHARED = "one call of the layer"
    SLICES = "one unbind"


@dataclass(frozen=True, eq=False)
class Group:
    """Steps that run as one operation, each in its own *lane*. Those of a `ragged` one differ in width."""

    steps: tuple[Step, ...]
    ragged: bool = False

    @cached_property
    def refs(self) -> tuple[Ref, ...]:
        return tuple(step.ref for step in self.steps)

    @cached_property
    def columns(self) -> list[tuple[Ref, ...]]:
        """Each operand, in every lane."""
        return list(zip(*map(slots_of, self.steps), strict=True))

    @cached_property
    def shares_module(self) -> bool:
        return all(step.target is self.steps[0].target for step in self.steps)


class Join(NamedTuple):
    """A step that concatenates, stacks or adds up the lanes of a group."""

    step: Step
    group: Group


@dataclass(eq=False)
class Block:
    """Groups of as many lanes, which hand stacked values to each other. They are fused together, or not at all.

    A block of `slices` has one group, whose steps take neighbouring slices of one tensor.
    """

    groups: list[Group]
    joins: list[Join]
    results: list[Ref]
    slices: bool = False
    together: bool = True  # All its results get a gradient or none does. Then autograd needs no help.

    @cached_property
    def steps(self) -> list[Step]:
        """In the order of the graph."""
        steps = [*[step for group in self.groups for step in group.steps], *[join.step for join in self.joins]]
        return sorted(steps, key=lambda step: step.ref.index)

    @cached_property
    def operands(self) -> list[Ref]:
        inside = {step.ref for step in self.steps}
        return list(dict.fromkeys(ref for step in self.steps for ref in step.operands if ref not in inside))

    @property
    def name(self) -> str:
        return f"{self.steps[0].origin.name} to {self.steps[-1].origin.name}"

    @property
    def is_joined(self) -> bool:
        """Whether its one result is a join."""
        return self.results == [join.step.ref for join in self.joins[:1]]

    def kind(self, group: Group) -> Fusion:
        weighted = any(True for module in group.steps[0].modules for _ in module.parameters())
        if self.slices:
            return Fusion.SLICES
        if weighted and group.shares_module:
            return Fusion.SHARED
        return Fusion.WIDER if weighted and len(set(group.columns[0])) == 1 else Fusion.BATCHED
