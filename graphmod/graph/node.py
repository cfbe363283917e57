"""Nodes. A node is one call, so a module can be in any number of them, and building a graph changes none."""

import builtins
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch
from torch import nn

from graphmod import internals, tables
from graphmod.devices import Device, device_name
from graphmod.errors import GraphError
from graphmod.graph import modes
from graphmod.graph.captures import Captures
from graphmod.graph.checks import UNKNOWN, explain, know
from graphmod.graph.sites import look_around, serials
from graphmod.graph.taken import Reading, Taken, assume, note_dtype, take, traced_dtype
from graphmod.ir.labels import Origin, default_name, kind_of
from graphmod.ir.standard import has_in_place_name, is_standard_function
from graphmod.ir.structure import Declared, Formula, Marks, Method, Ref, Site
from graphmod.tables import Leaf, leaves, map_leaves, map_type
from graphmod.tracing.shapes import Mismatch, Spec, spec_of_input

_NO_MARKS = Marks()
_VIEWS = ("getitem", "getattr", "view", "narrow", "select", "transpose", "t", "permute", "detach", "diagonal")


class Node(Leaf):
    """A value in a graph that is being declared. Whatever can be done to a tensor makes another node."""

    __slots__ = (
        "__weakref__",
        "_args",
        "_captured",
        "_depth",
        "_known",
        "_kwargs",
        "_marks",
        "_name",
        "_named",
        "_order",
        "_readings",
        "_site",
        "_target",
        "_token",
        "_written_at",
    )
    __array_priority__, __array_ufunc__ = 1000, None  # NumPy scalars leave their operators to the node.

    def __init__(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site | None, depth: int
    ) -> None:
        self._target, self._args, self._kwargs, self._site = target, args, kwargs, site
        self._depth = depth  # How many module calls were under way.
        self._order = self._token = next(serials)
        self._name: str | None = None
        self._named = False
        self._marks = _NO_MARKS
        self._known: Any = UNKNOWN
        self._written_at: tuple[int, Site | None] | None = None  # An in-place call that was made on it.
        self._readings: list[Reading] = []  # The sizes that were taken from it.
        self._captured: dict[nn.Parameter, tuple[str, nn.Module | None]] = {}  # What its function closes over.

    @property
    def name(self) -> str | None:
        """The name that was given to it, or that it has in the graph where it was looked up."""
        return self._name

    @property
    def spec(self) -> Any:
        """Its `shape` and `dtype`, in a table if it is one, or None if they are unknown."""
        return None if leaves(self._known, Ref) else self._known

    @property
    def shape(self) -> Any:
        """Its sizes. One that is free is a node, and compares as None. An unknown shape is a node as a whole."""
        _refuse_inside_forward([self])
        if not isinstance(self._known, Spec):
            return self._attribute("shape")
        shape = Shape(
            take(Formula("size", (self, dim), size), read=False) if isinstance(size, int) else self.size(dim)
            for dim, size in enumerate(self._known.sizes)
        )
        shape.rank = Formula("ndim", (self,), len(self._known.sizes))
        return shape

    @property
    def dtype(self) -> Any:
        """Its dtype, or a node for it if that is unknown."""
        if not isinstance(self._known, Spec):
            return self._attribute("dtype")
        note_dtype(self)
        return self._known.dtype

    @property
    def ndim(self) -> Any:
        _refuse_inside_forward([self])
        if not isinstance(self._known, Spec):
            return self._attribute("ndim")
        return take(Formula("ndim", (self,), len(self._known.sizes)))

    def dim(self) -> Any:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        """As `shape` or `shape[dim]`."""
        if dim is None:
            return self.shape
        node = apply(Method("size"), self, dim)
        return take(Formula("size", node._args, node._known)) if isinstance(node._known, int) else node

    def annotate(self, name: str | None = None, description: str | None = None, **graphviz_attributes: Any) -> Self:
        """Name or describe the node, or give it Graphviz attributes such as `fillcolor="gold"`. Returns it."""
        if description is not None and not isinstance(description, str):
            raise GraphError(f"a description is a string, not {description!r}.")
        if name is not None:
            if not isinstance(name, str) or not name:
                raise GraphError(f"a name is a string that is not empty, not {name!r}.")
            self._name, self._named = name, True
        attributes = dict(self._marks.attributes) | {key: str(value) for key, value in graphviz_attributes.items()}
        description = self._marks.description if description is None else description
        self._marks = replace(self._marks, description=description, attributes=tuple(attributes.items()))
        return self

    def on(self, device: Device) -> Self:
        """Pin the node: it runs whole on `device`, and its weights live there. Returns it."""
        self._marks = replace(self._marks, device=device_name(device, self._title))
        return self

    def recompute(self, enabled: bool = True) -> Self:
        """Keep none of the activations inside this node, and run it again in backward. Returns it.

        To recompute a sub-graph, make it one node: a nested `Graph` or an `nn.Sequential`.
        """
        self._marks = replace(self._marks, recompute=enabled)
        return self

    def unpack(self, n: int) -> tuple["Node", ...]:
        """The `n` entries of a table, as nodes."""
        if not isinstance(n, int) or n < 1:
            raise GraphError(f"unpack takes the number of entries, which is at least 1, not {n!r}.")
        n = int(n)
        return tuple(apply(tables.entry, self, index, n) for index in range(n))

    def __rshift__(self, module: Callable[..., Any]) -> "Node":
        if isinstance(module, Node | int | torch.Tensor):
            return apply(operator.rshift, self, module)
        return apply(module, self)

    def __getitem__(self, index: Any) -> "Node":
        return apply(operator.getitem, self, index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        known = self._known
        method = callable(getattr(torch.Tensor if isinstance(known, Spec) else known, name, None))
        if name in ("item", "tolist", "numpy", "backward"):
            self._has_no_value(f"`.{name}()`")
        if known is UNKNOWN or method:
            _refuse_inside_forward([self])
            return _Member(getattr, (self, name), {}, look_around()[0], self._depth)
        if hasattr(torch.Tensor if isinstance(known, Spec) else known, name):
            return self._attribute(name)
        raise AttributeError(f"{self._title} is {known!r}, which has no attribute {name!r}.")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Node":
        name = getattr(func, "__name__", "")
        if name == "__setitem__":
            raise GraphError(
                "a node cannot be assigned into a tensor. Use torch.cat or torch.where, or apply a function."
            )
        return apply(
            Method(name) if getattr(torch.Tensor, name, None) is func else func,
            *args,
            **modes.as_written(func, internals.all_keywords(func, kwargs)),
        )

    def __iter__(self) -> Iterator["Node"]:
        if not isinstance(self._known, list | tuple):
            raise GraphError(f"{self._title} is not known to be a table, so it cannot be iterated. Use node.unpack(n).")
        return iter(self.unpack(len(self._known)) if self._known else ())

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise GraphError(f"{self._title} cannot be assigned into. Use torch.where or masked_fill, or apply a function.")

    def __bool__(self) -> NoReturn:
        self._has_no_value("`if`, `while`, `and`, `or`, `not` or `in`")

    def __len__(self) -> int:
        if isinstance(self._known, list | tuple | dict):
            return len(self._known)
        self._has_no_value("`len()`", " For the number of rows, use node.shape[0].")

    def __index__(self) -> NoReturn:
        self._has_no_value("`int()`, `range()` or a slice of a plain tensor", " For that, use torch.narrow.")

    def __float__(self) -> NoReturn:
        self._has_no_value("`float()`")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._has_no_value("NumPy")

    def __hash__(self) -> int:
        return id(self)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # It only points at a place in a graph, which it finds in a copy of that graph too.

    def __repr__(self) -> str:
        return f"<{self._title}{'' if self.spec is None else f': {self.spec!r}'}>"

    @property
    def _title(self) -> str:
        return Origin(self._name or default_name(self._target), self._site).title(self._target)

    def _attribute(self, name: str) -> "Node":
        return apply(getattr, self, name)

    def _has_no_value(self, use: str, hint: str = "") -> NoReturn:
        _refuse_inside_forward([self])
        raise GraphError(
            f"{self._title} has no value until the graph runs, so it cannot be used with {use}.{hint}\n"
            "  Put that code in a function or module, and make it a node: gm.apply(function, node)."
        )

    def _settle(self, *, strict: bool = True) -> Self:
        """Find out what the node's value will look like."""
        if isinstance(self._target, Declared):
            self._known = spec_of_input(self._target) or UNKNOWN
            return self
        args, kwargs = map_leaves(_known, (self._args, self._kwargs))
        try:
            self._known = know(self._target, args, kwargs)
        except Mismatch as error:
            if strict:
                operands = {id(node): node for node in leaves((self._args, self._kwargs), Node)}.values()
                sources = [
                    (each._known, f"{each._name or default_name(each._target)!r} ({each._site})") for each in operands
                ]
                raise explain(self._title, self._target, args, sources, error) from None
        return self


class _Member(Node):
    """`node.name`, which is a method if it is called, and otherwise a field such as `.values` or `.logits`."""

    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Node:
        owner, name = self._args
        return apply(Method(name), owner, *args, **kwargs)


def _known(leaf: Any) -> Any:
    return leaf._known if isinstance(leaf, Node) else leaf.value if isinstance(leaf, Formula) else leaf


def _knowledge(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(_known(size.use() if isinstance(size, Taken) else size) for size in tuple.__iter__(sizes))


class Shape(tuple[Any, ...]):
    """A node's sizes, as in `(batch, 20)`. It equals a tuple that has None for each free size."""

    rank: Formula | None = None  # That of the node, which whatever takes several sizes at once relies on.

    def _plain(self) -> tuple[Any, ...]:
        return tuple(size if isinstance(size, int) else None for size in _knowledge(self))

    def _read(self, index: int, entry: int = 0) -> Any:
        if not isinstance(size := super().__getitem__(index), Taken):
            return size
        formula = size.use()
        if self.rank and index < 0:
            formula = replace(formula, operands=(formula.operands[0], index))
        return take(formula, entry)

    def _rely_on_rank(self) -> None:
        if self.rank:
            assume(self.rank)

    def __iter__(self) -> Iterator[Any]:
        self._rely_on_rank()
        return iter([self._read(index, index) for index in range(super().__len__())])

    def __len__(self) -> int:
        self._rely_on_rank()
        return super().__len__()

    def __add__(self, other: Any) -> Any:
        return (*self, *other) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return (*other, *self) if isinstance(other, tuple) else NotImplemented

    def __reduce__(self) -> Any:
        return Shape, (tuple(super().__iter__()),)

    def numel(self) -> Any:
        return functools.reduce(operator.mul, self, 1)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Shape):
            return _knowledge(self) == _knowledge(other)
        return isinstance(other, tuple) and self._plain() == Shape(other)._plain()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._plain())

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            self._rely_on_rank()
            return Shape(map(self._read, range(super().__len__())[index]))
        return self._read(operator.index(index))

    def __repr__(self) -> str:
        return repr(_knowledge(self))


def _define_operators() -> None:
    def method(function: Callable[..., Any], reflected: bool) -> Callable[..., Node]:
        return lambda node, *other: apply(function, *other, node) if reflected else apply(function, node, *other)

    for name in "add sub mul truediv floordiv mod pow matmul and or xor lshift".split():  # noqa: SIM905
        setattr(Node, f"__r{name}__", method(getattr(operator, f"__{name}__"), True))
        setattr(Node, f"__{name}__", method(getattr(operator, f"__{name}__"), False))
    for name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
        setattr(Node, f"__{name}__", method(getattr(operator, name), False))


_define_operators()


def _refuse_inside_forward(operands: Sequence[Node]) -> tuple[Site | None, int]:
    """A `forward` that ran on nodes would be frozen as it ran then: its branches, its mode and its side effects."""
    site, modules = look_around()
    if len(modules) > (depth := min(node._depth for node in operands)):
        kind = type(modules[depth]).__name__
        raise GraphError(
            f"{kind} was called with a node ({operands[0]._title}), and graphmod does not trace into modules.\n"
            "  Write one of:  node >> module  |  gm.apply(module, node, ...)  |  with gm.declare(): module(node)"
        )
    return site, len(modules)


def _frozen(value: Any) -> Any:
    """A copy of the plain containers in an argument, which the user may go on to change."""
    measured = type(value) is torch.Size and any(isinstance(size, Taken) for size in value)
    kind = tuple if type(value) is Shape or measured else type(value)
    if kind in (list, tuple):
        return kind(map(_frozen, value))
    return {key: _frozen(item) for key, item in value.items()} if kind is dict else value


def _traced(leaf: Any) -> Any:
    return leaf.use() if isinstance(leaf, Taken) else traced_dtype(leaf) if isinstance(leaf, torch.dtype) else leaf


def apply(callable: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Node:
    """A node that calls a module or function. Nodes may sit anywhere in the arguments, inside tables too.

    A module, parameter or tensor among the arguments becomes part of the graph. `Graph` refuses a trainable one that
    a function only refers to, and that the graph does not hold.
    """
    target, args, kwargs = callable, _frozen(args), _frozen(kwargs)
    if isinstance(target, type) and issubclass(target, nn.Module):
        raise GraphError(f"a node calls a module, not its class: write {target.__name__}(...).")
    if not builtins.callable(target) or isinstance(target, Node):
        raise GraphError(f"a node calls a module or a function, and {target!r} is neither.")
    if isinstance(target, functools.partial) and leaves(
        (target.func, target.args, target.keywords), (nn.Module, torch.Tensor)
    ):
        return apply(target.func, *target.args, *args, **target.keywords | kwargs)
    if isinstance(owner := getattr(target, "__self__", None), nn.Module) and not isinstance(target, nn.Module):
        target, args = Method(target.__name__), (owner, *args)
    operands = leaves((args, kwargs), Node)
    if not operands and not leaves((target, args, kwargs), (nn.Module, nn.Parameter)):
        raise GraphError(f"{default_name(target)} was applied to no node. Start from gm.Input(), and pass nodes.")
    if any(tensor.grad_fn for tensor in leaves((args, kwargs), torch.Tensor)):
        raise GraphError(
            f"{default_name(target)} was given a tensor that was computed from a parameter. It would be computed once,"
            " and never follow it.\n  Make that step a node too: gm.apply(torch.exp, parameter) for parameter.exp()."
        )
    if kwargs.get("out") is not None and is_standard_function(target):
        raise GraphError(f"{default_name(target)} cannot write to `out`: a node is a new value.")
    site, depth = _refuse_inside_forward(operands) if operands else (look_around()[0], len(look_around()[1]))
    args, kwargs = modes.following_mode(target, *map_leaves(_traced, (args, kwargs)))
    captured = Captures(target, (args, kwargs)).weights
    node = Node(target, args, kwargs, site, depth)._settle()
    node._captured = captured
    if is_standard_function(target) and (has_in_place_name(target) or kwargs.get("inplace")):
        written = args[0] if args else None
        if isinstance(written, torch.Tensor):
            raise GraphError(
                f"{node._title} would write into a tensor that is no node. Do that in a module of your own."
            )
        while isinstance(written, Node):
            written._written_at = (node._token, site)
            written = written._args[0] if kind_of(written._target) in _VIEWS else None
    return node


def Input(
    shape: int | Sequence[int | None] | None = None,
    *,
    dtype: torch.dtype | None = None,
    name: str | None = None,
    batch_dim: int | str | None = "auto",
) -> Node:
    """An input of a graph.

    `shape` leaves out the batch axis, and has None for a size that may vary. With no shape the input takes any
    value, tables too. `dtype` informs shape inference. `batch_dim` says where the batch is: `"auto"` is axis 0 when
    there is a shape, and is otherwise inferred; None is an input that is never split.
    """
    shape = map_type(Taken, int, _frozen(shape))
    sizes = (shape,) if isinstance(shape, int) else tuple(shape) if isinstance(shape, list | tuple) else shape
    if sizes is not None and not (
        isinstance(sizes, tuple) and all(size is None or (type(size) is int and size >= 0) for size in sizes)
    ):
        raise GraphError(f"an input's shape is a size, or a tuple of sizes with None for a free one, not {shape!r}.")
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise GraphError(f"an input's dtype is a torch.dtype, not {dtype!r}.")
    if type(batch_dim) is not int and batch_dim not in ("auto", None):
        raise GraphError(f"batch_dim is an axis, 'auto' or None, not {batch_dim!r}.")
    if type(batch_dim) is int and sizes is not None and not -len(sizes) - 1 <= batch_dim <= len(sizes):
        raise GraphError(f"batch_dim={batch_dim} is out of range for a batch of shape {sizes}.")
    site, modules = look_around()
    return Node(Declared(sizes, dtype, batch_dim), (), {}, site, len(modules))._settle().annotate(name)


def name_nodes(variables: Mapping[str, Any]) -> None:
    """Name each unnamed node after its variable, unless that starts with `_`: `name_nodes(locals())`."""
    for name, value in list(variables.items()):
        if isinstance(value, Node) and not value._named and not name.startswith("_"):
            value.annotate(name)


def holds_node(value: Any) -> bool:
    """This runs on every call of a layer, so it looks only into plain containers."""
    if isinstance(value, dict):
        return any(holds_node(item) for item in value.values())
    if isinstance(value, (list, tuple)):
        return any(holds_node(item) for item in value)
    return isinstance(value, Node)
