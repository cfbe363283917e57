"""Reading a `Plan` into a `Diagram`. A plan knows names, layers and places, but no shapes and no weights."""

from collections.abc import Iterator

from graphmod.diagrams.model import Block, Box, Diagram, Placement, Port, Value
from graphmod.planner.plan import NodePlan, Plan


def placements_of(plan: Plan) -> Iterator[tuple[str, Placement]]:
    return ((node.name, _placement(node)) for node in plan.nodes)


def _placement(node: NodePlan) -> Placement:
    return Placement(node.placement, node.devices, node.rows, node.reason)


def read_plan(plan: Plan, depth: int | None) -> Diagram:
    diagram = Diagram()
    boxes: dict[tuple[str, ...], int] = {}
    closed: dict[str, int] = {}
    latest: dict[str, int] = {}  # The steps that a container makes itself all have its name.
    containers = {
        ".".join(parts[:end]) for parts in (n.name.split(".") for n in plan.nodes) for end in range(len(parts))
    }

    def add_value(name: str, block: int, sources: tuple[int, ...] = ()) -> int:
        latest[name] = len(diagram.values)
        diagram.values.append(Value(block, sources=sources))
        diagram.blocks[block].results += (Port("", latest[name]),)
        return latest[name]

    def box_of(parts: list[str]) -> int | None:
        box = None
        for end in range(1, len(parts) + 1):
            if (key := tuple(parts[:end])) not in boxes:
                boxes[key] = len(diagram.boxes)
                diagram.boxes.append(Box(".".join(key), key[-1], box=box))
            box = boxes[key]
        return box

    made: set[str] = set()
    for node in plan.nodes:
        for name in node.reads:
            if name not in made and name not in latest:
                diagram.blocks.append(Block(name, name, "Input", role="input"))
                add_value(name, len(diagram.blocks) - 1)
        made.add(node.name)

    unread: dict[int, None] = {}
    for node in plan.nodes:
        parts = node.name.split(".") + [node.layer] * (node.name in containers)
        folded = depth is not None and len(parts) > depth + 1
        parts = parts if depth is None else parts[: depth + 1]
        path = ".".join(parts)
        if not folded or path not in closed:
            closed[path] = len(diagram.blocks)
            diagram.blocks.append(Block(path, parts[-1], "" if folded else node.layer, box_of(parts[:-1])))
        block, sources = diagram.blocks[index := closed[path]], tuple(latest[name] for name in node.reads)
        block.placements = tuple(dict.fromkeys([*block.placements, _placement(node)]))
        outside = [value for value in sources if diagram.values[value].block != index]
        block.operands = tuple(dict.fromkeys([*block.operands, *[Port("", value) for value in outside]]))
        for value in sources:
            unread.pop(value, None)
        unread[add_value(node.name, index, sources)] = None

    for place, value in enumerate(unread):
        name = "output" if len(unread) == 1 else f"output {place}"
        diagram.blocks.append(Block(name, name, role="output", operands=(Port("", value),)))
    return diagram
