"""Reading a `Plan` into a `Diagram`. A plan knows names, layers and places, but no shapes and no weights."""

from graphmod.diagrams.model import Block, Diagram, Port, Value
from graphmod.planner.plan import NodePlan, Plan


def read_plan(plan: Plan) -> Diagram:
    """What no step reads is taken for an output."""
    return _PlanReader(plan).diagram


class _PlanReader:
    def __init__(self, plan: Plan) -> None:
        self.diagram = Diagram()
        self._values: dict[str, list[int]] = {}
        self._unread: dict[int, None] = {}
        paths = [node.name.split(".") for node in plan.nodes]
        self._containers = {".".join(path[:end]) for path in paths for end in range(len(path))}

        made: set[str] = set()
        for node in plan.nodes:
            for name in node.reads:
                if name not in made and name not in self._values:
                    self._add(name, Block(name, name, "Input", role="input"))
            made.add(node.name)
        for node in plan.nodes:
            self._add_step(node)
        for place, value in enumerate(self._unread):
            name = "output" if len(self._unread) == 1 else f"output {place}"
            self.diagram.parts.append(Block(name, name, role="output", operands=(Port("", value),)))

    def _add_step(self, node: NodePlan) -> None:
        path = f"{node.name}.{node.layer}" if node.name in self._containers else node.name
        operands = tuple(Port("", self._read(name)) for name in node.reads)
        self._add(node.name, Block(path, path, node.layer, operands=operands, step=node.name))

    def _read(self, name: str) -> int:
        """The steps that a container makes itself all have its name, and are read in the order that they were made."""
        value = next((each for each in self._values[name] if each in self._unread), self._values[name][-1])
        self._unread.pop(value, None)
        return value

    def _add(self, name: str, block: Block) -> None:
        self._values.setdefault(name, []).append(value := len(self.diagram.values))
        self._unread[value] = None
        self.diagram.values.append(Value(sources=tuple(port.value for port in block.operands), weighted=True))
        block.made, block.results = (value,), (Port("", value),)
        self.diagram.parts.append(block)
