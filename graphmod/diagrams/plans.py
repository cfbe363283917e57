"""Reading a `Plan` into a `Diagram`. A plan knows names, layers and places, but no shapes and no weights."""

from collections.abc import Iterator

from graphmod.diagrams.model import Block, Box, Diagram, Placement, Port, Value
from graphmod.planner.plan import NodePlan, Plan


def placements_of(plan: Plan) -> Iterator[tuple[str, Placement]]:
    return ((node.name, _placement(node)) for node in plan.nodes)


def _placement(node: NodePlan) -> Placement:
    return Placement(node.placement, node.devices, node.rows, node.reason)


def read_plan(plan: Plan, depth: int | None) -> Diagram:
    """Steps are grouped into boxes by their dotted names. What no step reads is taken for an output."""
    return _PlanReader(plan, depth).diagram


class _PlanReader:
    def __init__(self, plan: Plan, depth: int | None) -> None:
        self.diagram, self._depth = Diagram(), depth
        self._boxes: dict[tuple[str, ...], int] = {}
        self._closed: dict[tuple[str, ...], int] = {}
        self._values: dict[str, list[int]] = {}
        self._unread: dict[int, None] = {}
        paths = [node.name.split(".") for node in plan.nodes]
        self._containers = {".".join(path[:end]) for path in paths for end in range(len(path))}

        made: set[str] = set()
        for node in plan.nodes:
            for name in node.reads:
                if name not in made and name not in self._values:
                    self.diagram.blocks.append(Block(name, name, "Input", role="input"))
                    self._add_value(name, len(self.diagram.blocks) - 1, ())
            made.add(node.name)
        for node in plan.nodes:
            self._add_step(node)
        for place, value in enumerate(self._unread):
            name = "output" if len(self._unread) == 1 else f"output {place}"
            self.diagram.blocks.append(Block(name, name, role="output", operands=(Port("", value),)))

    def _add_step(self, node: NodePlan) -> None:
        index, sources = self._block_for(node), tuple(map(self._read, node.reads))
        block = self.diagram.blocks[index]
        block.placements = tuple(dict.fromkeys([*block.placements, _placement(node)]))
        outside = [Port("", value) for value in sources if self.diagram.values[value].block != index]
        block.operands = tuple(dict.fromkeys([*block.operands, *outside]))
        self._add_value(node.name, index, sources)

    def _read(self, name: str) -> int:
        """The steps that a container makes itself all have its name, and are read in the order that they were made."""
        value = next((each for each in self._values[name] if each in self._unread), self._values[name][-1])
        self._unread.pop(value, None)
        return value

    def _add_value(self, name: str, block: int, sources: tuple[int, ...]) -> None:
        self._values.setdefault(name, []).append(value := len(self.diagram.values))
        self._unread[value] = None
        self.diagram.values.append(Value(block, sources=sources, weighted=True))
        self.diagram.blocks[block].results += (Port("", value),)

    def _block_for(self, node: NodePlan) -> int:
        path, blocks = (*node.name.split("."), *[node.layer] * (node.name in self._containers)), self.diagram.blocks
        layer = node.layer
        if self._depth is not None and len(path) > self._depth + 1:
            path, layer = path[: self._depth + 1], ""
            if self._closed.setdefault(path, len(blocks)) < len(blocks):
                return self._closed[path]
        blocks.append(Block(".".join(path), path[-1], layer, self._box_for(path[:-1])))
        return len(blocks) - 1

    def _box_for(self, path: tuple[str, ...]) -> int | None:
        box = None
        for key in [path[:end] for end in range(1, len(path) + 1)]:
            if key not in self._boxes:
                self._boxes[key] = len(self.diagram.boxes)
                self.diagram.boxes.append(Box(".".join(key), key[-1], box=box))
            box = self._boxes[key]
        return box
