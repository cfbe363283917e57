"""Finding out which values get a gradient, and why others do not.

A gradient passes along an edge if the value depends on something that wants one (an input or a weight), and an output
depends on the value, both by way of differentiable calls. What a run measured overrules what is inferred.
"""

import dataclasses

from graphmod.diagrams.model import Block, Diagram, Port, Value, blocks_in, makers_in


def trace_gradients(diagram: Diagram) -> None:
    """Set each value's `reached` and each operand's `blocked`."""
    flow = _Flow(diagram)
    for block in blocks_in(diagram.parts):
        block.operands = tuple(
            _blocked(port, "size only" if port.measured else flow.why_blocked(block, port.value))
            for port in block.operands
        )


def _blocked(port: Port, why: str | None) -> Port:
    if why is None:
        return port
    moves = tuple(dataclasses.replace(move, one_way=move.nbytes) for move in port.moves)
    return dataclasses.replace(port, blocked=why, moves=moves)


class _Flow:
    def __init__(self, diagram: Diagram) -> None:
        self._values, makers = diagram.values, makers_in(diagram.parts)
        self._causes: dict[int, str] = {}  # For each value that wants no gradient, why not.
        self._senders: set[tuple[Block, int]] = set()  # A block, and a value that it gives a gradient to.
        for index in sorted(makers):
            if not self._wants(value := self._values[index], makers[index]):
                self._causes[index] = value.inert or self._cause(makers[index])
        for block in blocks_in(diagram.parts):
            if block.role == "output":
                self._send(block, block.operands[0].value)
        for index in sorted(makers, reverse=True):
            value = self._values[index]
            if diagram.differentiated and value.measurement:
                value.reached = value.measurement.grad is not None
            for source in value.sources if value.reached else ():
                self._send(makers[index], source)

    def why_blocked(self, reader: Block, value: int) -> str | None:
        if (reader, value) in self._senders and self._values[value].reached:
            return None
        if value in self._causes:
            return self._causes[value]
        results = [self._values[port.value] for port in reader.results]
        if results and all(result.inert for result in results):
            return f"result is {results[0].inert}"
        cut = all(port.value in self._causes for port in reader.results)
        return "detached" if results and (cut or any(result.reached for result in results)) else "none arrives"

    def _wants(self, value: Value, maker: Block) -> bool:
        if value.measurement and value.measurement.requires_grad is not None:
            return value.measurement.requires_grad
        inherits = any(each not in self._causes for each in value.sources)
        return not value.inert and (maker.role == "input" or value.weighted or inherits)

    def _cause(self, block: Block) -> str:
        """Why a block's floating result wants no gradient: it cut one off, or there was none to begin with."""
        causes = [self._causes.get(port.value) for port in block.operands]
        if not all(causes) or not all(weight.frozen for weight in block.weights):
            return "detached"
        if block.weights or "frozen" in causes:
            return "frozen"
        return next((cause for cause in causes if cause and cause != "not a tensor"), "constant")

    def _send(self, block: Block, value: int) -> None:
        if value not in self._causes:
            self._values[value].reached = True
            self._senders.add((block, value))
