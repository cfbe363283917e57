"""Reading a `Plan` into a `Diagram`. A plan knows names, layers, shapes and places, but no weights."""

import re
from collections import Counter

import torch

from graphmod.devices import CPU
from graphmod.diagrams.model import Block, Diagram, Port, Value
from graphmod.planner.plan import NodePlan, Plan
from graphmod.tracing.specs import TensorSpec

_FORM = re.compile(r"(\w+)\[([\d, ]*)\]")


def read_plan(plan: Plan) -> Diagram:
    return _PlanReader(plan).diagram


def _forms(text: str) -> list[TensorSpec]:
    found = [(getattr(torch, dtype, None), re.findall(r"\d+", sizes)) for dtype, sizes in _FORM.findall(text)]
    return [TensorSpec(tuple(map(int, sizes)), dtype, CPU) for dtype, sizes in found if isinstance(dtype, torch.dtype)]


def example_of(plan: Plan) -> dict[str, TensorSpec]:
    """By name, the inputs and steps that give one tensor for the plan's example."""
    uses = Counter(name for name, _, _ in plan.values)
    return {name: forms[0] for name, text, _ in plan.values if uses[name] == 1 and len(forms := _forms(text)) == 1}


def _inert(text: str) -> str | None:
    dtypes = {form.dtype for form in _forms(text)}
    if not dtypes or any(each.is_floating_point or each.is_complex for each in dtypes):
        return None
    return "boolean" if dtypes == {torch.bool} else "integer"


class _PlanReader:
    def __init__(self, plan: Plan) -> None:
        self.diagram = Diagram()
        self._values: dict[str, list[int]] = {}
        self._unread: dict[int, None] = {}
        self._facts: dict[str, list[tuple[str, bool]]] = {}
        for name, text, needs_grad in reversed(plan.values):
            self._facts.setdefault(name, []).append((text, needs_grad))
        self._training = any(needs_grad for _, _, needs_grad in plan.values)
        self._trained: set[int] = set()
        self._imported = plan.opened is not None or any(node.name.endswith(".check") for node in plan.nodes)
        paths = [node.name.split(".") for node in plan.nodes]
        self._containers = {".".join(path[:end]) for path in paths for end in range(len(path))}

        made: set[str] = set()
        for node in plan.nodes:
            for name in node.reads:
                if name not in made and name not in self._values:
                    self._add(name, Block(name, name, "Input", role="input"))
            made.add(node.name)
        read = {name for node in plan.nodes for name in node.reads}
        for node in plan.nodes:
            if node.name in read or (node.layer, node.name.rpartition(".")[2]) != ("check", "check"):
                self._add_step(node)  # An imported graph's checks of its inputs are not drawn.
        outputs = [self._values[name][-1] for name in plan.outputs if name in self._values] or list(self._unread)
        for place, value in enumerate(outputs):
            name = "output" if len(outputs) == 1 else f"output {place}"
            self.diagram.parts.append(Block(name, name, role="output", operands=(Port("", value),)))

    def _add_step(self, node: NodePlan) -> None:
        path = f"{node.name}.{node.layer}" if node.name in self._containers else node.name
        operands = tuple(Port("", self._read(name)) for name in node.reads)
        self._add(node.name, Block(path, path, node.layer, operands=operands, step=node.name, imported=self._imported))

    def _read(self, name: str) -> int:
        """The steps that a container makes itself all have its name, and are read in the order that they were made."""
        value = next((each for each in self._values[name] if each in self._unread), self._values[name][-1])
        self._unread.pop(value, None)
        return value

    def _add(self, name: str, block: Block) -> None:
        self._values.setdefault(name, []).append(value := len(self.diagram.values))
        self._unread[value] = None
        text, needs_grad = self._facts[name].pop() if self._facts.get(name) else ("", False)
        sources = tuple(port.value for port in block.operands)
        self._trained.update([value] * needs_grad)
        if block.layer == "detach" or (text and not needs_grad and self._trained.intersection(sources)):
            sources = ()
        weighted = block.layer != "detach" and (needs_grad or not (text and self._training))
        self.diagram.values.append(Value(text or None, _inert(text), sources, weighted))
        block.made, block.results = (value,), (Port("", value),)
        self.diagram.parts.append(block)
