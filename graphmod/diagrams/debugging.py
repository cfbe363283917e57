"""`debug`: a diagram of where a call failed."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from torch import nn

from graphmod import observers
from graphmod.diagrams import rendering, subjects
from graphmod.diagrams.drawing import Drawing
from graphmod.diagrams.model import Alarm, Block, Diagram, Part, blocks_in, walk
from graphmod.ir.lowering import Openable

_BACKWARD = "in the backward pass"
_LOSS = re.compile(r"node 'loss_*' \(")  # A plan's loss is not drawn, so the output that it takes stands for it.
_LONGEST = 200  # Of an error's words in the picture.


@contextlib.contextmanager
def debug(module: nn.Module, path: str | os.PathLike[str], *, check_finite: bool = False) -> Iterator[None]:
    """If a node of `module` fails inside this block, forward or backward, draw it in red to `path`.

    `module` is a graph, a model from `parallelize`, or a module that holds graphs. The error keeps its type, and gains
    a note with the diagram's path. With `check_finite`, the first result or gradient that holds a NaN or an infinity
    raises `FloatingPointError`. It watches all threads, and calls are slower meanwhile.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"debug takes a Graph, a model or another module, not {type(module).__name__}.")
    rendering.format_of(path := Path(path).absolute())
    observers.debuggers.append(debugger := observers.Debugger(check_finite))
    try:
        try:
            yield
        finally:
            observers.debuggers.remove(debugger)
    except Exception as error:
        if debugger.unfinished and not any(_BACKWARD in note for note in getattr(error, "__notes__", ())):
            error.add_note(f"{_BACKWARD} of {' or '.join(debugger.unfinished.values())}")
        try:
            if drawing := _drawing(module, error):
                drawing.save(path)
                error.add_note(f"The diagram {str(path)!r} shows the failing node in red.")
        except Exception as problem:  # The first error is the one that matters.
            error.add_note(f"The diagram {str(path)!r} could not be written: {problem}")
        raise


def _drawing(module: nn.Module, error: Exception) -> Drawing | None:
    """Of the outermost graph that has a node which the error names."""
    notes = [*getattr(error, "__notes__", ()), str(error)]
    view = "backward" if any(_BACKWARD in note for note in notes) else "forward"
    words = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
    alarm = Alarm(view, words if len(words) <= _LONGEST else words[: _LONGEST - 1] + "…")
    for subject in dict.fromkeys([module, *[inner for inner in module.modules() if isinstance(inner, Openable)]]):
        diagram = subjects.read(subject, None, gradients=True)
        parts = _named(diagram, notes)
        if not parts and subject is module and subjects.plan_of(module) and any(map(_LOSS.search, notes)):
            parts = [block for block in blocks_in(diagram.parts) if block.role == "output"]
        if parts:
            for part in parts:
                part.alarms += (alarm,)
            return Drawing(diagram, subjects.plan_of(subject), view, fold=True)
    return None


def _named(diagram: Diagram, notes: list[str]) -> list[Part]:
    """Errors say `node 'name' (layer, file:line)`. The line tells apart graphs whose nodes have the same names."""
    lines = [line for note in notes for line in note.splitlines()]
    found = []
    for part in walk(diagram.parts):
        title = f"node {(part.step if isinstance(part, Block) and part.step else part.path)!r} ("
        if any(title in line and (not part.site or f", {part.site})" in line.partition(title)[2]) for line in lines):
            found.append(part)
    # A container's own steps have its name, and then they are meant.
    return [part for part in found if isinstance(part, Block)] or found
