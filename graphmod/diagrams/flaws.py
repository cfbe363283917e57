"""Marking where a run first met a NaN or an infinity, in each pass.

An infinity may be meant, as in an attention mask. So where one comes first, the first NaN after it is marked too.
"""

from collections.abc import Callable, Iterable

from graphmod.diagrams.model import Alarm, Block, Box, Diagram, Part, Port, Reading, blocks_in, walk

# Their backward only hands a gradient on, so they cannot be the ones to spoil it.
_HARMLESS = {
    "add", "sub", "neg", "cat", "stack", "getitem", "chunk", "split", "unbind", "view", "reshape", "flatten", "permute",
    "transpose", "squeeze", "unsqueeze", "contiguous", "clone", "sum", "mean", "relu", "ReLU", "CAddTable", "CSubTable",
    "JoinTable", "Flatten",
}  # fmt: skip

Test = Callable[[str | None], bool]
Finding = tuple[str, list[Part], str]  # The flaw, the parts that may have made it, and a remark.


def mark_flaws(diagram: Diagram) -> None:
    search = _Search(diagram)
    for view, find in [("forward", search.forward), ("backward", search.backward)]:
        first = find(bool)
        later = find(lambda flaw: flaw == "NaN") if first and first[0] != "NaN" else None
        for flaw, parts, remark in filter(None, [first, later]):
            for part in parts:
                others = ", ".join(other.path for other in parts if other is not part)
                text = f"first {flaw} in {view}{remark}" + f": here or in {others}" * bool(others)
                part.alarms += (Alarm(view, text),)


def _flaw(reading: Reading | None) -> str | None:
    return reading.flaw if reading else None


def _may_spoil(block: Block) -> bool:
    return block.role == "output" or (block.step is not None and block.layer.partition("(")[0] not in _HARMLESS)


class _Search:
    def __init__(self, diagram: Diagram) -> None:
        self._values, self._blocks = diagram.values, blocks_in(diagram.parts)
        self._around = {part: box for box in walk(diagram.parts) if isinstance(box, Box) for part in box.parts}

    def forward(self, bad: Test) -> Finding | None:
        for block in self._blocks:
            measured = filter(None, (self._values[value].measurement for value in block.made))
            if flaw := next(filter(bad, (_flaw(each.value) for each in measured)), None):
                part = self._measured(block, lambda part: part.operands)
                weight = next((weight for weight in part.weights if weight.flaw), None)
                return flaw, [part], f", from its {weight.name}" if weight else ""
        return None

    def backward(self, bad: Test) -> Finding | None:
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
        return flaws[key] or "", list(parts)[-4:], ", at its weights" * (key[0] == "weight")

    def _measured(self, part: Part, ports: Callable[[Part], Iterable[Port]]) -> Part:
        """A run does not see inside a recomputed node, and can blame only the whole of it."""
        while part in self._around and not all(self._values[port.value].measurement for port in ports(part)):
            part = self._around[part]
        return part
