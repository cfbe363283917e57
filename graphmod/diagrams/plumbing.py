"""Leaving out what a figure does not show: nodes that only hand values on, and an imported model's bookkeeping."""

import dataclasses
import re

from graphmod.diagrams.captions import REARRANGING
from graphmod.diagrams.model import Block, Box, Diagram, Part, Port, blocks_in, summed
from graphmod.diagrams.shorthand import kind_of, operations_of

_TABLES = ("entry", "Input", "Identity", "contiguous", "SelectTable", "NarrowTable", "FlattenTable")
_NOISE = re.compile(r"rand|normal|uniform|bernoulli|multinomial|exponential|poisson")


def without_plumbing(diagram: Diagram, *, declared: bool) -> Diagram:
    """What read such a node reads what that read. Those that the user declared go only with `declared`."""
    sources: dict[int, tuple[Port, ...]] = {}
    returned = {port.value for block in blocks_in(diagram.parts) if block.role == "output" for port in block.operands}

    def rewired(port: Port) -> list[Port]:
        if port.value not in sources:
            return [port]
        found = [
            dataclasses.replace(each, place=port.place, blocked=port.blocked or each.blocked)
            for each in sources[port.value]
        ]
        # Bytes that moved on the way in are shown once, on the first edge that takes its place.
        sources[port.value] = tuple(dataclasses.replace(each, moves=()) for each in sources[port.value])
        return [dataclasses.replace(each, moves=summed([*each.moves, *port.moves])) for each in found[:1]] + found[1:]

    def kept(parts: list[Part]) -> list[Part]:
        found: list[Part] = []
        for part in parts:
            if isinstance(part, Box):
                if inner := kept(part.parts):
                    found.append(dataclasses.replace(part, parts=inner, omitted=len(part.parts) - len(inner)))
            elif isinstance(part, Block):
                own = [(port.value, rewired(port)) for port in part.operands]
                operands = tuple(each for _, ports in own for each in ports)
                if diagram.weights is None:  # In a plan a table is one value, however many of its entries are read.
                    operands = tuple(dict.fromkeys(operands))
                needed = not operands and returned.intersection(part.made)  # An output would be left with no edge.
                if needed or not ((declared or part.imported) and _is_plumbing(diagram, part, operands)):
                    found.append(dataclasses.replace(part, operands=operands))
                    continue
                for value in part.made:
                    passed = diagram.values[value].passed
                    sources[value] = tuple(each for read, ports in own if read == passed for each in ports) or operands
        return found

    parts = kept(diagram.parts)
    return dataclasses.replace(diagram, parts=parts) if sources else diagram


def without_repeated_forms(diagram: Diagram) -> Diagram:
    """A value has no dtype or shape if they are those of all that its node reads."""
    values = list(diagram.values)
    for block in blocks_in(diagram.parts):
        forms = {diagram.values[port.value].form for port in block.operands}
        for value in block.made:
            if forms == {values[value].form}:
                values[value] = dataclasses.replace(values[value], form=None)
    return dataclasses.replace(diagram, values=values)


def _is_plumbing(diagram: Diagram, block: Block, reads: tuple[Port, ...]) -> bool:
    """A node stays if it has weights, a fault or collectives, or if its user has described it."""
    weighted = block.weights and block.operations != ("to",)  # That only reads a weight's dtype.
    if block.role != "call" or weighted or block.alarms or block.moves or block.description or block.attributes:
        return False
    results = [diagram.values[port.value] for port in block.results]
    if kind_of(block) in _TABLES or block.layer == "Dropout(p=0.0)" or (block.step is None and not block.placements):
        return True
    if not block.imported or not kind_of(block).islower():
        return False
    names, operands = operations_of(block), [diagram.values[port.value] for port in reads]
    if any(map(_NOISE.match, names)):
        return False
    masks = all(value.inert for value in (*operands, *results))  # And positions.
    lookup = "getitem" in names and len({value.inert is None for value in operands}) > 1  # By a tensor of indices.
    return masks or not operands or (not lookup and all(name in REARRANGING for name in names))
