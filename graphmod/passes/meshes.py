"""From a plan's nodes to the meshes of the steps that a call really has."""

from collections.abc import Sequence

from graphmod.ir.steps import Kind, Lowered, Step
from graphmod.ir.structure import Ref
from graphmod.planner.plan import NodePlan
from graphmod.planner.schedule import Mesh


def _outer_names(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts) - 1, 0, -1)]


class Meshes:
    """A call may have other steps than the example had: a hook closes a container, and a table has other entries."""

    def __init__(self, nodes: Sequence[NodePlan], lowered: Lowered) -> None:
        self._named = {node.name: node for node in reversed(nodes)}
        self._within = {outer: node for node in reversed(nodes) for outer in _outer_names(node.name)}
        self.of: dict[Ref, Mesh] = {}
        self.shardings: dict[Ref, str] = {}
        self.shards: dict[Ref, int | None] = {}
        first = (nodes[0].workers if nodes else ()) or (0,)
        for step in lowered.steps:
            if step.kind is Kind.CALL and (node := self._node(step.origin.name)):
                if node.sharding:
                    self.shardings[step.ref], self.shards[step.ref] = node.sharding, node.shards
                once = node.sharding not in (None, "experts", "gathered") or self._may_grow_a_table(step, lowered)
                self.of[step.ref] = Mesh(node.workers or first, None if once else node.span)
                continue
            made = [ref for ref in step.operands if ref in self.of]
            mesh = self.of[max(made, key=lambda ref: ref.index)] if made else Mesh(first)
            self.of[step.ref] = Mesh(mesh.workers)

    def _node(self, name: str) -> NodePlan | None:
        around = (self._named[outer] for outer in _outer_names(name) if outer in self._named)
        return self._named.get(name) or self._within.get(name) or next(around, None)

    @staticmethod
    def _may_grow_a_table(step: Step, lowered: Lowered) -> bool:
        """Running it again would add to its caller's cache twice."""
        return any(ref in lowered.parts for ref in step.operands)
