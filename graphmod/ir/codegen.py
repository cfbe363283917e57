"""Building a `torch.fx` graph from steps, and turning it into a Python function."""

import copy
import keyword
import linecache
import math
import operator
import re
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace, TracebackType
from typing import Any, Self

import torch
from torch import fx

from graphmod import observers
from graphmod.errors import describe
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.tables import Leaf, children, leaves, refill
from graphmod.text import printable

# Each step that ran, with the autograd nodes of its results. It tells in which node a backward pass failed.
Trail = list[tuple[Step, list[Any]]]
_FREEING = re.compile(r";  \w+( = \w+)* = None$", re.MULTILINE)  # How fx ends a line that reads a value last.


def identifier(name: str) -> str:
    """Users' names reach generated code only through this."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:60] or "value"
    return f"n{name}" if name[0].isdigit() else f"{name}_" if keyword.iskeyword(name) or name == "self" else name


def call_with(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def fill(template: Any, *values: Any) -> Any:
    return refill(template, values, Ref)


def _autograd_nodes(value: Any) -> list[Any]:
    if type(value) is tuple and set(map(type, value)) == {torch.Tensor}:
        return [tensor.grad_fn for tensor in value]
    return [tensor.grad_fn for tensor in leaves(value, torch.Tensor)]


class Swappable(Leaf):
    """Something that generated code calls, and that refers to modules itself."""

    def swapping(self, swap: Callable[[Any], Any]) -> Self:
        """The same, on `swap(value)` for each object that it refers to."""
        raise NotImplementedError


class Code(Swappable):
    """A generated function. An error that passes through it gains a note that names the node."""

    def __init__(
        self, graph: fx.Graph, attributes: dict[str, Any], steps: dict[str, tuple[Step, Any]], appendix: str
    ) -> None:
        generated = graph.python_code("self")
        self.graph = graph
        self.source = _FREEING.sub("", generated.src.strip())
        for alias, value in generated.globals.items():
            if alias.startswith("graphmod_"):
                self.source = self.source.replace(f"{alias}(", f"{value.__name__}(")
        self.source += appendix
        self._lines = generated.src.splitlines(keepends=True)
        self._steps = steps
        self._file = f"<graphmod {id(self):x}>"
        linecache.cache[self._file] = (len(generated.src), None, self._lines, self._file)
        weakref.finalize(self, linecache.cache.pop, self._file, None)
        self._globals, self._attributes = generated.globals, SimpleNamespace(**attributes)
        self._variants: dict[tuple[bool, bool], Callable[..., Any]] = {}  # Copies of this share them.
        self.plain = self._variant(False, False).__get__(self._attributes)
        self._original: Code | None = None  # It keeps the lines in `linecache`.

    @property
    def function(self) -> Callable[..., Any]:
        return self._variant(True, False).__get__(self._attributes) if observers.active() else self.plain

    def swapping(self, swap: Callable[[Any], Any]) -> Self:
        other = copy.copy(self)
        other._attributes = SimpleNamespace()
        for name, value in vars(self._attributes).items():
            setattr(other._attributes, name, value.swapping(swap) if isinstance(value, Swappable) else swap(value))
        other.plain, other._original = self._variant(False, False).__get__(other._attributes), self
        return other

    def _variant(self, observed: bool, trailed: bool) -> Callable[..., Any]:
        """The same lines, with more on the call of each step, which is the last line attributed to it.

        An `observed` call is shown to the profiler and `debug`. A `trailed` one is added to a trail, given first.
        """
        if (observed, trailed) in self._variants:
            return self._variants[observed, trailed]
        calls = {name: step for step, name in {step: name for name, (step, _) in self._steps.items()}.items()}
        lines = list(self._lines)
        for place, line in enumerate(lines if observed or trailed else ()):
            if (name := line.strip().partition(" ")[0]) not in calls:
                continue
            freeing = found[0] if (found := _FREEING.search(line)) else ""
            line = line.strip().removesuffix(freeing)
            if trailed:
                nodes = f"[{name}.grad_fn] if isinstance({name}, __Tensor) else __autograd_nodes({name})"
                line += f"; __trail.append((__calls[{name!r}], {nodes}))"
            if observed:
                operands = ", ".join(node.name for node in self._steps[name][1])
                start = f"with __observe({calls[name].origin.name!r}, {calls[name].title!r}, [{operands}]) as __seen"
                line = f"{start}: {line}; __seen.result({name})"
            lines[place] = f"    {line}{freeing}\n"
        if trailed:
            lines = [line.replace("def forward(self, ", "def forward(self, __trail, ", 1) for line in lines]
        scope: dict[str, Any] = self._globals | {
            "__observe": observers.Observation,
            "__Tensor": torch.Tensor,
            "__calls": calls,
        }
        scope["__autograd_nodes"] = _autograd_nodes
        exec(compile("".join(lines), self._file, "exec"), scope)
        return self._variants.setdefault((observed, trailed), scope["forward"])

    def __call__(self, context: Any, *args: Any) -> Any:
        """Run a function whose first argument has a `trail`, or None there."""
        try:
            if context.trail is None:
                return self._variant(observers.active(), False)(self._attributes, context, *args)
            return self._variant(observers.active(), True)(self._attributes, context.trail, context, *args)
        except Exception as error:
            self.blame(error)
            raise

    def culprit(self, error: BaseException) -> tuple[Step, list[Any]] | None:
        """The failing step with its operands, from the traceback, which costs nothing while nothing fails."""
        trace: TracebackType | None = error.__traceback__
        while trace is not None and trace.tb_frame.f_code.co_filename != self._file:
            trace = trace.tb_next
        if trace is None or (found := self._steps.get(self._lines[trace.tb_lineno - 1].split()[0])) is None:
            return None
        return found[0], [trace.tb_frame.f_locals.get(node.name) for node in found[1]]

    def blame(self, error: Exception) -> None:
        if (found := self.culprit(error)) is None:
            return
        step, values = found
        received = ", ".join(describe(value, devices=True) for value in values)
        error.add_note(f"in {step.title}" + (f"\n  received: {received}" if received else ""))


class Builder:
    """Writes one function. Whatever is not a literal reaches the code as an attribute of `self`."""

    def __init__(self, names: dict[Ref, str]) -> None:
        self.graph = fx.Graph()
        self.values: dict[Ref, fx.Node] = {}
        self.names = names
        self._attributes: dict[str, Any] = {}
        self._keys: dict[int, str] = {}
        self._taken: dict[str, int] = {}
        self._steps: dict[str, tuple[Step, Any]] = {}
        self._remarks: list[str] = []
        self._appendix: list[str] = []

    def placeholder(self, name: str) -> fx.Node:
        node = self.graph.placeholder(identifier(name))
        node.target = node.name
        return node

    def input(self, ref: Ref) -> None:
        self.values[ref] = self.placeholder(self.names[ref])

    def parameters(self, context: str, refs: Sequence[Ref]) -> fx.Node:
        """The function takes a `context`, whose node is returned, and then the values of `refs`."""
        node = self.placeholder(context)
        for ref in refs:
            self.input(ref)
        return node

    def attribute(self, value: Any, name: str, path: str = "") -> fx.Node:
        return self.graph.create_node("get_attr", self._key(value, name) + path)

    def argument(self, value: Any, values: dict[Ref, fx.Node] | None = None) -> Any:
        """A step's argument as fx writes it. `values` overrides what some `Ref`s mean."""
        if isinstance(value, Ref):
            return values[value] if values and value in values else self.values[value]
        kind = type(value)
        if kind in (fx.Node, bool, int, str, type(None)) or (kind is float and math.isfinite(value)):
            return value
        if kind is list or kind is tuple:
            return kind([self.argument(item, values) for item in value])
        if kind is dict and all(type(key) in (str, int) for key in value):
            return {key: self.argument(item, values) for key, item in value.items()}
        constant = self.attribute(value, "constant")
        if children(value) is None or not (refs := leaves(value, Ref)):
            return constant
        return self.function(fill, constant, *[self.argument(ref, values) for ref in refs])

    def function(self, function: Callable[..., Any], *args: Any, name: str | None = None) -> fx.Node:
        """Call an importable function. Its arguments are already fx's."""
        return self.graph.create_node("call_function", function, args, name=name and identifier(name))

    def call(
        self, callee: Any, name: str, *args: Any, kwargs: dict[str, Any] | None = None, path: str = "", result: str = ""
    ) -> fx.Node:
        """Call any object, or its method at `path`. Its arguments are already fx's."""
        if kwargs and not all(key.isascii() and key.isidentifier() and not keyword.iskeyword(key) for key in kwargs):
            return self.function(call_with, self.attribute(callee, name, path), list(args), kwargs, name=name)
        target = self._key(callee, name) + path
        return self.graph.create_node("call_module", target, args, kwargs, name=identifier(result or name))

    def unpack(self, node: fx.Node, refs: Sequence[Ref]) -> None:
        """`node` gives the values of `refs`, in order."""
        for place, ref in enumerate(refs):
            self.values[ref] = self.function(operator.getitem, node, place, name=self.names[ref])

    def attribute_to(self, step: Step, node: fx.Node, operands: list[fx.Node] | None = None) -> fx.Node:
        """Blame errors at `node` on `step`."""
        self._steps[node.name] = (step, [self.values[ref] for ref in step.operands] if operands is None else operands)
        return node

    def remark(self, text: str) -> None:
        """Add a comment to the listing."""
        self._remarks.append(f"\n    # {printable(text)}")

    def append(self, name: str, code: Code) -> None:
        """Add a function that this one calls to the listing."""
        self._appendix.append("\n\n" + code.source.replace("def forward", f"def {identifier(name)}", 1))

    def finish(self, outputs: Any) -> Code:
        self.graph.output(self.argument(outputs))
        return Code(self.graph, self._attributes, self._steps, "".join(self._remarks + self._appendix))

    def _key(self, value: Any, name: str) -> str:
        if id(value) not in self._keys:
            key = base = identifier(name)
            while key in self._attributes:
                self._taken[base] = self._taken.get(base, 0) + 1
                key = f"{base}_{self._taken[base]}"
            self._attributes[key] = value
            self._keys[id(value)] = key
        return self._keys[id(value)]
