"""Marking where a run first met a NaN or an infinity, in each pass.

An infinity may be meant, as in an attention mask. So where one comes first, the first NaN after it is marked too.
Marks are ranked: causes, then what follows from them, and last an infinity that led to no other mark.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from graphmod.diagrams.model import Alarm, Block, Box, Diagram, Part, Port, Reading, blocks_in, walk

# Their backward only hands a gradient on, so they cannot be the ones to spoil it.
_HARMLESS = {
    "add", "sub", "neg", "cat", "stack", "getitem", "chunk", "split", "unbind", "view", "reshape", "flatten", "permute",
    "transpose", "squeeze", "unsqueeze", "contiguous", "clone", "sum", "mean", "relu", "ReLU", "CAddTable", "CSubTable",
    "JoinTable", "Flatten",
}  # fmt: skip

Test = Callable[[str | None], bool]
_CAUSE, _CONSEQUENCE, _PERHAPS_MEANT = range(3)


@dataclass
class _Finding:
    view: str
    flaw: str
    parts: list[Part]  # Those that may have made it.
    remark: str
    rank: int = _CAUSE


def mark_flaws(diagram: Diagram) -> None:
    search = _Search(diagram)
    forward, backward = _first(search.forward), _first(search.backward)
    if forward and forward[0].flaw != "NaN":
        forward[0].rank = _PERHAPS_MEANT
    for later in [*forward[1:], *backward]:
        if cause := next((each for each in reversed(forward) if search.leads_to(each, later)), None):
            cause.rank = _CAUSE if cause.rank == _PERHAPS_MEANT else cause.rank
            later.rank = _CONSEQUENCE
            if later.view != cause.view and later.parts != cause.parts:
                later.remark += f", after the {cause.flaw} in forward at {cause.parts[0].path}"
    for found in [*forward, *backward]:
        for part in found.parts:
            others = ", ".join(other.path for other in found.parts if other is not part)
            text = f"first {found.flaw} in {found.view}{found.remark}" + f": here or in {others}" * bool(others)
            part.alarms += (Alarm(found.view, text, found.rank),)


def _first(find: Callable[[Test], _Finding | None]) -> list[_Finding]:
    first = find(bool)
    later = find(lambda flaw: flaw == "NaN") if first and first.flaw != "NaN" else None
    return list(filter(None, [first, later]))


def _flaw(reading: Reading | None) -> str | None:
    return reading.flaw if reading else None


def _may_spoil(block: Block) -> bool:
    return block.role == "output" or (block.step is not None and block.layer.partition("(")[0] not in _HARMLESS)


class _Search:
    def __init__(self, diagram: Diagram) -> None:
        self._values, self._blocks = diagram.values, blocks_in(diagram.parts)
        self._around = {part: box for box in walk(diagram.parts) if isinstance(box, Box) for part in box.parts}

    def forward(self, bad: Test) -> _Finding | None:
        for block in self._blocks:
            measured = filter(None, (self._values[value].measurement for value in block.made))
            if flaw := next(filter(bad, (_flaw(each.value) for each in measured)), None):
                part = self._measured(block, lambda part: part.operands)
                weight = next((weight for weight in part.weights if weight.flaw), None)
                return _Finding("forward", flaw, [part], f", from its {weight.name}" if weight else "")
        return None

    def backward(self, bad: Test) -> _Finding | None:
        """A run knows a gradient's sum and not its terms, so any that gave a term may be the cause."""
        givers: dict[tuple[str, int], list[Block]] = {}
        flaws: dict[tuple[str, int], str | None] = {}
        for block in self._blocks:
            for port in block.operands:
                if not port.blocked and (measured := self._values[port.value].measurement):
                    givers.setdefault(("value", port.value), []).append(block)
                    flaws["value", port.value] = _flaw(measured.grad)
            for weight in block.weights:
                givers.setdefault(("weight", weight.key), []).append(block)
                flaws["weight", weight.key] = _flaw(weight.grad)

        def receives(block: Block) -> bool:
            measured = filter(None, (self._values[port.value].measurement for port in block.results))
            return any(bad(_flaw(each.grad)) for each in measured)

        turn = {block: place for place, block in enumerate(self._blocks)}
        spoiled = [key for key, flaw in flaws.items() if bad(flaw) and not any(map(receives, givers[key]))]
        if not spoiled:
            return None
        key = max(spoiled, key=lambda key: (turn[givers[key][0]], key[0] == "value"))
        suspects = [block for block in givers[key] if _may_spoil(block)] or givers[key]
        parts = dict.fromkeys(self._measured(block, lambda part: part.results) for block in suspects)
        return _Finding("backward", flaws[key] or "", list(parts)[-4:], ", at its weights" * (key[0] == "weight"))

    def leads_to(self, cause: _Finding, later: _Finding) -> bool:
        """Whether a flaw of the forward pass, by way of flawed values alone, reaches a node that is blamed later."""
        if cause is later or (later.view == "forward" and later.remark):  # It has a flawed weight of its own.
            return False
        reached = set(blocks_in(cause.parts))
        spoiled: set[int] = set()
        for block in self._blocks:
            if block in reached or any(port.value in spoiled for port in block.operands):
                reached.add(block)
                for value in block.made:
                    if (measured := self._values[value].measurement) is None or _flaw(measured.value):
                        spoiled.add(value)
        return not reached.isdisjoint(blocks_in(later.parts))

    def _measured(self, part: Part, ports: Callable[[Part], Iterable[Port]]) -> Part:
        """A run does not see inside a recomputed node, and can blame only the whole of it."""
        while part in self._around and not all(self._values[port.value].measurement for port in ports(part)):
            part = self._around[part]
        return part
