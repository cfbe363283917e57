"""The operations between an imported model's modules, as data, and the Python function that is written from them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any

import torch

from graphmod.ir.structure import Composite, Method, Ref
from graphmod.tables import LITERALS, Leaf, children, leaves, outline, rebuild

_BINARY = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "and_": "&",
    "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==",
    "ne": "!=",
}  # fmt: skip
_SPELLINGS = {name: f"{{}} {sign} {{}}" for name, sign in _BINARY.items()} | {"getitem": "{}[{}]", "neg": "-{}"}
_DEEPEST = 50  # Python refuses 100 levels of indentation.


@dataclass(frozen=True, slots=True)
class Operation(Leaf):
    """Puts the result of a call in the place `result`. `Ref`s in the arguments read other places."""

    result: int
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Block(Leaf):
    lines: tuple["Operation | Branch", ...]
    value: Any

    def operations(self) -> Iterator[Operation]:
        """Those of every branch."""
        for line in self.lines:
            yield from (
                [line] if isinstance(line, Operation) else (*line.if_true.operations(), *line.if_false.operations())
            )


@dataclass(frozen=True, slots=True)
class Branch(Leaf):
    result: int
    condition: Ref
    if_true: Block
    if_false: Block


def _reads(part: Operation | Branch | Block) -> set[int]:
    """The places that it reads and does not fill itself."""
    if isinstance(part, Operation):
        return {ref.index for ref in leaves((part.args, part.kwargs), Ref)}
    if isinstance(part, Branch):
        return {part.condition.index} | _reads(part.if_true) | _reads(part.if_false)
    read = {ref.index for ref in leaves(part.value, Ref)}.union(*map(_reads, part.lines))
    return read - {line.result for line in part.lines}


def outline_of(part: Any) -> Any:
    """Equal for blocks that do the same."""
    if isinstance(part, Operation | Branch | Block):
        return type(part), outline([getattr(part, each.name) for each in fields(part)], outline_of)
    if isinstance(part, LITERALS):
        return type(part), repr(part)
    return part if isinstance(part, Ref | Method) else id(part)


def _variables(places: Iterable[int]) -> str:
    return ", ".join(f"v{place}" for place in sorted(places))


def _is_tensor_attribute(name: Any) -> bool:
    return type(name) is str and name.isidentifier() and hasattr(torch.Tensor, name)


class _Writer:
    """The only names in the source are its own and `Tensor`'s attributes. All else is reached through `globals`."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self.globals: dict[str, Any] = {}

    def define(self, name: str, block: Block, places: Iterable[int]) -> None:
        body = self._block(block, "return ", 1)
        self.definitions.append("\n".join([f"def {name}({_variables(places)}):", *body]))

    def _block(self, block: Block, ending: str, depth: int) -> list[str]:
        """`ending` takes the block's value. Other values are freed after their last use, as temporaries would be."""
        indent, source = "    " * depth, []
        last = {place: line.result for line in block.lines for place in {line.result} | _reads(line)}
        kept = {ref.index for ref in leaves(block.value, Ref)}
        expiring: dict[int, list[int]] = {}
        for line in block.lines:
            if line.result not in kept:
                expiring.setdefault(last[line.result], []).append(line.result)
        for line in block.lines:
            if isinstance(line, Operation):
                source.append(f"{indent}v{line.result} = {self._call(line)}")
            elif depth < _DEEPEST:
                sides = [self._block(side, f"v{line.result} = ", depth + 1) for side in (line.if_true, line.if_false)]
                source += [f"{indent}if v{line.condition.index}:", *sides[0], f"{indent}else:", *sides[1]]
            else:
                self.define(name := f"branch{line.result}", Block((line,), Ref(line.result)), _reads(line))
                source.append(f"{indent}v{line.result} = {name}({_variables(_reads(line))})")
            if line.result in expiring:
                source.append(f"{indent}del {_variables(expiring[line.result])}")
        return [*source, f"{indent}{ending}{self._value(block.value)}"]

    def _call(self, operation: Operation) -> str:
        target, args, kwargs = operation.target, operation.args, operation.kwargs
        if target is getattr and len(args) == 2 and _is_tensor_attribute(args[1]):
            return f"{self._value(args[0])}.{args[1]}"
        given = list(map(self._value, args))
        if getattr(target, "__module__", None) == "_operator" and target.__name__ in _SPELLINGS:
            return _SPELLINGS[target.__name__].format(*given)
        if kwargs:
            given.append(f"**{self._value(kwargs)}")
        if isinstance(target, Method) and _is_tensor_attribute(target.name):
            return f"{given[0]}.{target.name}({', '.join(given[1:])})"
        return f"{self._constant(target)}({', '.join(given)})"

    def _value(self, value: Any) -> str:
        if isinstance(value, Ref):
            return f"v{value.index}"
        if not leaves(value, Ref):
            return self._constant(value)
        items = list(map(self._value, children(value) or ()))
        if type(value) is dict:
            items = [f"{self._constant(key)}: {item}" for key, item in zip(value, items, strict=True)]
        listed = ", ".join(items)
        plain = {tuple: f"({listed},)", list: f"[{listed}]", dict: f"{{{listed}}}", slice: f"slice({listed})"}
        return plain.get(type(value)) or f"{self._constant(rebuild)}({self._constant(value)}, [{listed}])"

    def _constant(self, value: Any) -> str:
        self.globals[name := f"c{len(self.globals)}"] = value
        return name


def write_function(block: Block) -> Callable[..., Any]:
    """The function that computes an outermost block's value from its operands, which have the first places."""
    writer = _Writer()
    writer.define("glue", block, range(block.lines[0].result))
    # Each is compiled anew, since torch.compile keeps its results by code object, whatever the globals are.
    exec(compile("\n".join(writer.definitions), Composite.FILE, "exec"), writer.globals)
    return writer.globals.pop("glue")
