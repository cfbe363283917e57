"""Following one way through one module's `forward`, on real tensors. Its sub-modules are called, not looked into."""

import contextlib
import dataclasses
import enum
import functools
import gc
import operator
import sys
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from graphmod import internals, tables
from graphmod.calls.randomness import MAY_DRAW
from graphmod.importing import glue
from graphmod.importing.captures import Captures
from graphmod.importing.expressions import Argument, CannotOpen, Expression, Pool, Result, Span, choose, picks_of, walk
from graphmod.importing.facts import attribute
from graphmod.importing.frames import raised_at, reraise_if_ours, user_site
from graphmod.importing.hugging_face import without_cache
from graphmod.importing.interception import current
from graphmod.importing.methods import own_tensors
from graphmod.importing.reading import Reader
from graphmod.importing.source import Source
from graphmod.importing.symbols import Integer, Other, Sizes, Symbol, map_values, spelled_out
from graphmod.ir.structure import Held, Method, Site
from graphmod.tables import LITERALS, children, leaves, map_type, rebuild
from graphmod.tracing import calls
from graphmod.tracing.declarations import call_declared, following
from graphmod.tracing.snapshot import Snapshot

_CONSTANTS = (*LITERALS, range, enum.Enum, type, torch.memory_format, torch.layout, types.BuiltinFunctionType)
_RANKS = calls.words("dim ndim ndimension")
_SIZES = calls.words("numel nelement __len__")
_UNCHANGING = calls.words("is_nested is_sparse is_quantized is_meta layout __hash__")
_AUTOGRAD = calls.words("register_hook retain_grad requires_grad_ backward grad grad_fn __set__")
_UNBINDING = (torch.unbind, Method("unbind"))
_OPERATORS = {"__getitem__": operator.getitem, "__setitem__": operator.setitem}
_REFLEXIVE = {operator.eq: True, operator.le: True, operator.ge: True, operator.sub: 0}
_REFLEXIVE |= {operator.ne: False, operator.lt: False, operator.gt: False}


@dataclass
class Call:
    """A call of a sub-module. `sample` holds the real arguments, and `given` their expressions."""

    module: nn.Module
    given: tuple[tuple[Any, ...], dict[str, Any]]
    sample: tuple[tuple[Any, ...], dict[str, Any]]
    site: Site | None
    span: Span | None = None

    def constants(self) -> frozenset[int]:
        """The places, among its tensors and numbers, of the numbers that are the same in every call."""
        pairs = zip(leaves(spelled_out(self.given)), leaves(spelled_out(self.sample)), strict=True)
        given = [each for each, sample in pairs if is_variable(sample)]
        fixed = [place for place, each in enumerate(given) if not isinstance(each, Expression)]
        return frozenset(() if self.given is self.sample else fixed)


@dataclass
class Decision:
    condition: Expression
    outcome: bool
    from_sizes: bool
    forced: bool  # The condition really had the other value.


@dataclass
class Path:
    """One way through a `forward`."""

    sample: Any = None  # The arguments on which it was followed.
    decisions: list[Decision] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    effects: list[Expression] = field(default_factory=list)  # Checks and draws, needed even if nothing reads them.
    output: Any = None
    error: Exception | None = None
    raised_at: Site | None = None  # The error is the code's own `raise` or `assert`.
    reads_ranks: bool = False
    writes_arguments: bool = False


def _portable(func: Any) -> Any:
    """The target under which a graph makes the call that a `TorchFunctionMode` has seen."""
    name = getattr(func, "__name__", "")
    return _OPERATORS.get(name, Method(name)) if getattr(torch.Tensor, name, None) is func else func


def is_variable(leaf: Any) -> bool:
    """Whether an argument may have another value in another call, as opposed to being one of a kind."""
    return isinstance(leaf, torch.Tensor) or type(leaf) in (int, float)


class Tracer(TorchFunctionMode):
    """At its n-th branch the `forward` goes as `script[n]` says, whatever the condition is, and later as it would."""

    def __init__(
        self,
        source: Source,
        module: nn.Module,
        pool: Pool,
        script: Sequence[bool],
        reader: Reader,
        snapshot: Snapshot,
        methods: Mapping[str, Callable[..., Any]],
    ) -> None:
        super().__init__()
        self.path, self.reader = Path(), reader
        self._source, self._module, self._pool, self._script = source, module, pool, script
        self._tensors: dict[int, tuple[torch.Tensor, Expression, int]] = {}  # By id, with the version that is meant.
        self._packed: dict[int, tuple[PackedSequence, Expression]] = {}  # By id. They pass between nodes whole.
        self._held: list[torch.Tensor] = []
        self._repeats = Counter[Hashable]()
        self._clock, self._methods = 0, methods
        self._captures = Captures(source.keys)
        self._span: Span | None = None
        self._spans = 0
        self._lists: set[Expression] = set()  # Those whose length may vary.
        self._outcomes: dict[Expression, bool] = {}
        self._stateful: set[nn.Module] = set()
        self._settings: list[tuple[nn.Module, str]] = []  # The plain attributes that it read.
        self._assigned: set[str] = set()  # Also with the value that was there, which a later call may not find.
        self._snapshot = snapshot
        self._contexts = internals.autocast_depth(), internals.saved_tensor_hooks()
        self._unfixable: str | None = None  # It counts only if the value was not for an error's message.
        self._failure: Exception | None = None  # The latest error of an operation or a sub-module.

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], constants: frozenset[int], *, outermost: bool) -> Path:
        path, count = self.path, iter(range(sys.maxsize))
        path.sample = (args, kwargs)

        def argument(leaf: Any) -> Any:
            if not is_variable(leaf) or (place := next(count)) in constants:
                return leaf
            value = self._source.hollowing.copy(leaf) if isinstance(leaf, torch.Tensor) else leaf
            return self._track(value, self._express(Argument(place), value=value), from_sizes=not outermost)

        args, kwargs = tables.map_leaves(argument, spelled_out((args, kwargs)))
        tensors, nesting = leaves((args, kwargs), torch.Tensor), tables.outline((args, list(kwargs.values())), id)
        versions = list(map(internals.version, tensors))
        derived = {name: vars(self._module)[name] for name in internals.derived_attributes(self._module)}
        try:
            with self.reader.reading(leaves((args, kwargs))), torch.enable_grad(), self, self._listening(self):
                output = self._module(*args, **kwargs)
            path.output = self._expressions(output, "returns")
            self._assign(derived)
        except Exception as error:
            reraise_if_ours(error)
            path.error, path.raised_at = error, None if error is self._failure else raised_at(error)
        finally:
            wrote = self._snapshot.restore()
            self.reader.settle()
        if self.reader.objection and not path.raised_at:
            raise CannotOpen(self.reader.objection)
        if path.error:
            return path
        if self._failure:
            raise CannotOpen(f"catches an error ({type(self._failure).__name__}) that may not arise in another call")
        if self._unfixable:
            raise CannotOpen(self._unfixable)
        if wrote or tables.outline((args, list(kwargs.values())), id) != nesting:
            raise CannotOpen(f"changes {wrote or 'a list or dict among its arguments'}")
        if assigned := self._assigned - derived.keys():
            raise CannotOpen(f"changes the attribute {min(assigned)!r}")
        for tensor in self._held:
            self._expression_of(tensor)
        if shared := [name for module, name in self._settings if module in self._stateful]:
            raise CannotOpen(f"reads {shared[0]!r} of a sub-module that changes its own attributes")
        used = set(walk(leaves([path.output, *[call.given for call in path.calls]], Expression)))
        path.effects = [effect for effect in path.effects if effect not in used]
        path.writes_arguments = list(map(internals.version, tensors)) != versions
        return path

    def _assign(self, derived: dict[str, torch.Tensor]) -> None:
        """A node is to set these attributes, as their hooks do. Here they get their old values back."""
        for name, old in derived.items():
            value = self._expression_of(vars(self._module)[name])
            self._effect(self._express(self._source.setter_of(self._module, name), value))
            vars(self._module)[name] = old

    @contextlib.contextmanager
    def _listening(self, listener: "Tracer | None") -> Iterator[None]:
        outer, current.listener, trace = current.listener, listener, sys.gettrace()
        importing, following.importer = following.importer, listener and listener.call_labelled
        collecting = gc.isenabled()
        gc.disable()  # What a collection calls would seem to be part of the forward.
        sys.settrace(listener.reader.trace if listener else None)
        try:
            yield
        finally:
            current.listener, following.importer = outer, importing
            sys.settrace(trace)
            if collecting:
                gc.enable()

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """Within this, nothing is recorded."""
        with self._listening(None), internals.no_function_modes():
            yield

    def _refuse(self, reason: str) -> NoReturn:
        site = user_site()
        raise CannotOpen(f"{reason} ({site})" if site else reason)

    # From values to expressions, and back.

    def _express(
        self, target: Any, *args: Any, kwargs: dict[str, Any] | None = None, value: Any = None, draws: bool = False
    ) -> Expression:
        kwargs, tensor = kwargs or {}, bool(leaves(value, torch.Tensor))
        self._clock += 1
        new = Expression(target, args, kwargs, tensor, draws, (len(self.path.calls), 0, self._clock), user_site())
        new.span = self._span
        if not tensor or isinstance(target, Held):
            return self._pool.get(new)
        self._repeats[key := Pool.key(target, args, kwargs)] += 1
        return self._pool.get(new, self._repeats[key])

    def _track(self, value: Any, expression: Expression, *, from_sizes: bool = False) -> Any:
        """What the `forward` is given for a value."""
        if isinstance(value, torch.Tensor):
            if type(value) not in (torch.Tensor, nn.Parameter):
                self._refuse(f"works on a {type(value).__name__}")
            if id(value) in self._tensors and self._tensors[id(value)][2] == internals.version(value):
                value = value.detach()  # Dropout returns its operand in one mode, and not in the other.
            self._tensors[id(value)] = (value, expression, internals.version(value))
            return value
        if isinstance(value, torch.Size):
            return Sizes(self._entries(value, expression, from_sizes))
        if children(value) is not None:
            if type(value) is list or expression.target in _UNBINDING:
                self._lists.add(expression)
            value = rebuild(value, self._entries(value, expression, from_sizes))
            if isinstance(value, PackedSequence):
                self._packed[id(value)] = (value, expression)
            return value
        if isinstance(value, (*LITERALS, *internals.TYPE_INFO)):
            kind = Integer if type(value) is int else Other
            symbol = None if value is None else kind(self, expression, value, from_sizes)
            self.reader.made(symbol)
            return symbol
        self._refuse(f"is given a {type(value).__name__}, which a graph cannot look into")

    def _entries(self, table: Any, whole: Expression, from_sizes: bool) -> list[Any]:
        return [
            self._track(item, self._express(pick, whole, *key, value=item), from_sizes=from_sizes)
            for item, (pick, *key) in zip(children(table) or table, picks_of(table), strict=True)
        ]

    def _expression_of(self, tensor: torch.Tensor) -> Expression:
        if (
            id(tensor) not in self._tensors
            and id(tensor) not in self._source.keys
            and id(tensor) in self._captures.found
        ):
            _, version, place = self._captures.found[id(tensor)]
            expression = Expression(place, tensor=True, time=(place.index + 1, 0, 0), site=user_site())
            self._tensors[id(tensor)] = (tensor, self._pool.get(expression), version)
        if id(tensor) not in self._tensors:
            if (key := self._source.keys.get(id(tensor))) is None:
                self._refuse("uses a tensor that is not its argument, its weight or made by a PyTorch call in it")
            self._tensors[id(tensor)] = (tensor, self._express(Held(key), value=tensor), internals.version(tensor))
            self._held.append(tensor)
        _, expression, version = self._tensors[id(tensor)]
        if version != internals.version(tensor):
            self._refuse("uses a tensor after it was changed in place through a view, or by a sub-module")
        return expression

    def _decided(self, leaf: Any) -> Any:
        """After `a > 1 and b`, the comparison may be the value. It is then known."""
        flag = isinstance(leaf, Symbol) and type(leaf._value) is bool
        return self._outcomes.get(leaf._expression, leaf) if flag else leaf

    def _expressions(self, value: Any, verb: str) -> Any:
        def visit(leaf: Any) -> Any:
            if isinstance(leaf := self._decided(leaf), Symbol):
                return leaf._expression
            if isinstance(leaf, torch.Tensor):
                return self._expression_of(leaf)
            if isinstance(leaf, PackedSequence):
                parts = rebuild(leaf, list(map(visit, leaf)))
                return self._packed[id(leaf)][1] if id(leaf) in self._packed else parts
            if verb == "passes" and isinstance(leaf, nn.Module) and id(leaf) in self._source.keys:
                return Held(self._source.keys[id(leaf)])
            plain = isinstance(leaf, types.FunctionType) and not leaf.__closure__
            if not (plain or isinstance(leaf, _CONSTANTS) or type(leaf).__module__ == "numpy"):
                self._refuse(f"{verb} a {type(leaf).__name__}, which a graph cannot look into")
            return leaf

        self.reader.passed(value)
        found = map_values(visit, value, keep=PackedSequence)
        return self._folded(found, verb == "returns") if self._lists and verb != "passes" else found

    def _folded(self, value: Any, returned: bool) -> Any:
        """All the rows of a tensor in their order, as from `list(tensor)`, stay one value, however many they are."""
        if not (items := children(value)):
            return value
        if type(value) in (list, tuple) and isinstance(items[0], Expression) and items[0].target is tables.entry:
            whole = items[0].args[0]
            picks = [(tables.entry, (whole, index, len(items))) for index in range(len(items))]
            complete = [(getattr(each, "target", None), getattr(each, "args", None)) for each in items] == picks
            if complete and whole in self._lists and whole.target in _UNBINDING:
                return self._pool.get(
                    dataclasses.replace(whole, target=glue.rows, args=(whole, type(value) is list), kwargs={})
                )
            if complete and whole in self._lists and returned and type(value) is list:
                return whole
        folded = [self._folded(item, returned) for item in items]
        return rebuild(value, folded) if any(map(operator.is_not, folded, items)) else value

    def _plain(self, value: Any) -> Any:
        return map_values(lambda leaf: leaf._value if isinstance(leaf := self._decided(leaf), Symbol) else leaf, value)

    def _really(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if (internals.autocast_depth(), internals.saved_tensor_hooks()) != self._contexts:
            self._refuse("uses autocast, hooks for saved tensors or an alias of torch.utils.checkpoint")
        if torch.is_inference_mode_enabled() or internals.in_transform() or internals.in_function_forward():
            self._refuse("uses inference mode, torch.func or an alias of an autograd.Function's apply")
        try:
            with torch.no_grad():
                return function(*args, **kwargs)
        except Exception as error:
            self._failure = error
            raise

    def _gradient_as_asked(self, result: Any) -> Any:
        if torch.is_grad_enabled():
            return result
        if isinstance(result, PackedSequence) or any(
            isinstance(each, PackedSequence) for each in children(result) or ()
        ):
            self._refuse("makes a packed sequence under no_grad")
        detach = Method("detach")
        return map_type(
            torch.Tensor,
            lambda each: self._track(each, self._express(detach, self._expression_of(each), value=each)),
            result,
        )

    # What the `forward` does with Python values.

    def compute(self, function: Callable[..., Any], *args: Any) -> Any:
        if current.listener is not self:  # The symbol was kept, as the key of a cache perhaps.
            return function(*self._plain(args))
        if any(isinstance(arg, torch.Tensor) for arg in args):
            return self.call_function(function, args, {})
        with self._aside():
            given = self._expressions(args, "computes with")
            if len(args) == 2 and given[0] is given[1] and isinstance(args[0], int) and function in _REFLEXIVE:
                return _REFLEXIVE[function]
            if function is operator.add and type(args[1]) is int and args[1] == 0 and type(args[0]) is Integer:
                return args[0]
            from_sizes = all(arg._from_sizes for arg in args if isinstance(arg, Symbol))
            return self._track(function(*self._plain(args)), self._express(function, *given), from_sizes=from_sizes)

    def decide(self, symbol: Symbol) -> bool:
        return self._branch(symbol._expression, bool(symbol._value), symbol._from_sizes)

    def _branch(self, condition: Expression, actual: bool, from_sizes: bool) -> bool:
        if condition not in self._outcomes:
            number = len(self.path.decisions)
            self._outcomes[condition] = outcome = self._script[number] if number < len(self._script) else actual
            self.path.decisions.append(Decision(condition, outcome, from_sizes, outcome != actual))
        return self._outcomes[condition]

    def fix(self, symbol: Symbol) -> Any:
        """The plain value, with a check that it is the same in every call. Trials at other sizes test that."""
        if current.listener is not self:
            return symbol._value
        with self._aside():
            if not symbol._from_sizes:
                self._unfixable = f"needs a number, dtype or device as a plain Python value ({user_site()})"
            message = f"needs a size as a plain Python number ({user_site()}), and that was {symbol._value!r}"
            same = self._express(operator.eq, symbol._expression, symbol._value)
            self._effect(self._express(choose, same, None, self._express(glue.unforeseen, message)))
            return symbol._value

    def spell(self, symbol: Symbol) -> Any:
        return symbol._value if self.reader.in_message else self.fix(symbol)

    def _effect(self, expression: Expression) -> None:
        if expression not in self.path.effects:
            self.path.effects.append(expression)

    def read_attribute(self, module: nn.Module, name: str) -> Any:
        if name == "training" and id(module) in self._source.keys:
            with self._aside():
                return self._branch(self._express(self._source.mode_of(module)), attribute(module, name), False)
        if name in vars(module) and not isinstance(vars(module)[name], torch.Tensor):
            self._settings.append((module, name))
        self.reader.attribute(module, name)
        if module is self._module and name in self._methods:
            return functools.partial(self._call_method, self._methods[name])
        return object.__getattribute__(module, name)

    def write_attribute(self, module: nn.Module, name: str) -> None:
        if id(module) in self._source.keys:
            self._assigned.add(name)

    # What it does with tensors.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if current.listener is not self:
            return func(*args, **kwargs or {})
        name, kwargs = calls.name_of(func), internals.all_keywords(func, kwargs)
        with self._aside():
            if name in _RANKS | _UNCHANGING or name.startswith("profiler::") or name == internals.SET_GRAD_MODE:
                self.path.reads_ranks |= name in _RANKS
                return func(*args, **kwargs)
            if name == "__len__" and self.reader.makes_list:
                return func(*args)
            if name in ("shape", "size"):
                return self._sizes(args[0], *args[1:], **kwargs)
            if name == "grad_fn" and internals.is_called_by(checkpoint):  # Torch 2.11 reads it before any call.
                self._refuse("uses an alias of torch.utils.checkpoint")
            if self._asks_for_gradient(func, name, args, kwargs):
                return None if name == "__set__" else args[0]
            if name in _AUTOGRAD:
                self._refuse("assigns to a tensor's attribute" if name == "__set__" else f"uses autograd's {name}")
            if name in ("__repr__", "__format__"):
                if not self.reader.in_message:
                    self._unfixable = f"turns a tensor into text ({user_site()})"
                return "tensor(...)" if self.reader.in_message else func(*args, **kwargs)
            if name in calls.BULK_READS | calls.POINTER_READS:
                self._refuse(f"reads a tensor with {name}")
            if name == "data":  # The same, but writes through it would not be counted.
                result = self._record(Method("detach"), name, args, {})
            elif getattr(func, "__name__", "") == "__get__":
                result = self._record(getattr, name, (args[0], name), {})
            else:
                result = self._record(_portable(func), name, tuple(args), kwargs)
            if name == "__bool__":
                return self._truth(args[0], result)
        return self.fix(result) if name.startswith("__") and isinstance(result, Symbol) else result

    def _asks_for_gradient(self, func: Any, name: str, args: Any, kwargs: Any) -> bool:
        """Models mark a value of their own so that a reentrant checkpoint after it has a gradient. A graph need not."""
        setting = name == "__set__" and getattr(func.__self__, "__name__", "") == "requires_grad"
        if not (setting or name == "requires_grad_") or not all(each is True for each in (*args[1:], *kwargs.values())):
            return False
        return not isinstance(self._expression_of(args[0]).target, Argument | Held)

    def _sizes(self, tensor: torch.Tensor, dim: Any = None) -> Any:
        whole = self._expression_of(tensor)

        def size(dim: Any) -> Integer:
            expression = self._express(Method("size"), whole, self._expressions(dim, "computes with"))
            return Integer(self, expression, tensor.size(self._plain(dim)), True)

        self.path.reads_ranks = True
        if dim is None:
            return Sizes(map(size, range(tensor.dim())))
        return size(dim)

    def _truth(self, tensor: torch.Tensor, result: Symbol) -> bool:
        test = self._expression_of(tensor)
        if test.target == Method("lt") and test.args[0].target is torch.rand and test.args[1] in (0, 0.0):
            return False  # Layer drop that is switched off.
        return self.decide(result)

    def call_function(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._aside():
            return self._record(function, "", args, kwargs)

    def call_labelled(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A function with dimension labels is one operation."""
        target = self._pool.labelled.setdefault(function, functools.partial(call_declared, function, False))
        return self.call_function(functools.update_wrapper(target, function), args, kwargs)

    def _record(self, target: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        *given, keywords = self._expressions((*args, kwargs), "computes with")  # All rows of a tensor stay apart.
        tensors = leaves((args, kwargs), torch.Tensor)
        versions = list(map(internals.version, tensors))
        result = self._really(target, *self._plain((args, kwargs)))
        draws = bool(MAY_DRAW.search(name))
        if written := [each for each, old in zip(tensors, versions, strict=True) if internals.version(each) != old]:
            if any(internals.storage_id(each) == internals.storage_id(written[0]) for each in self._held):
                self._refuse("changes a parameter or buffer in place")
            if not args or written[0] is not args[0] or (result is not None and result is not args[0]):
                self._refuse(f"writes into an operand of {name or 'a function'}")
            if not torch.is_grad_enabled():
                self._refuse("changes a tensor in place under no_grad")
            expression = self._express(glue.on_copy, target, *given, kwargs=keywords, value=args[0], draws=draws)
            self._track(args[0], expression)
            return result
        expression = self._express(target, *given, kwargs=keywords, value=result, draws=draws)
        if result is None or name.startswith("rand"):
            self._effect(expression)
        return self._gradient_as_asked(self._track(result, expression, from_sizes=name in _SIZES))

    def _call_method(self, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._aside():
            if wrote := self._snapshot.restore():
                self._refuse(f"changes {wrote}")
            args = (own_tensors(self._module), *args)
            given, keywords = self._expressions((args, kwargs), "passes")
            args, kwargs = self._plain((args, kwargs))
            result = self._really(target, (self._module.training, *args), kwargs)
            self._snapshot.restore()
            mode = self._express(self._source.mode_of(self._module))
            self._effect(call := self._express(target, mode, *given, kwargs=keywords, value=result, draws=True))
            return self._gradient_as_asked(self._track(result, call))

    def call_checkpointed(self, function: Callable[[], Any], reentrant: bool) -> Any:
        self._spans += 1
        outer, self._span = self._span, self._span or Span(self._spans, reentrant)
        try:
            return function()
        finally:
            self._span = outer

    def _call_inside(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._captures.begin(len(self.path.calls))
        buffers = list(module.buffers()) if self._span else []
        versions, current.inside = list(map(internals.version, buffers)), self._captures.call
        try:
            result = self._really(module, args, kwargs)
        finally:
            current.inside = None
        if stateful := bool(self._snapshot.restore()):
            self._stateful.update(module.modules())
        if self._span:
            tracks = any(getattr(inner, "track_running_stats", False) for inner in module.modules())
            if stateful or tracks or versions != list(map(internals.version, buffers)):
                self._refuse("uses torch.utils.checkpoint on a module with state, which is thus updated twice")
        return result

    def call_module(self, module: nn.Module, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if module is self._module or id(module) not in self._source.keys:
            return plain(module, *args, **kwargs)
        with self._aside():
            if wrote := self._snapshot.restore():
                self._refuse(f"changes {wrote}")
            kwargs = without_cache(module, args, kwargs)
            given, (args, kwargs) = self._expressions((args, kwargs), "passes"), self._plain((args, kwargs))
            sample = map_type(torch.Tensor, self._source.hollowing.copy, (args, kwargs))
            nesting = tables.outline((args, kwargs), id)
            result = self._call_inside(module, args, kwargs)
            if tables.outline((args, kwargs), id) != nesting:
                self._refuse(f"has {type(module).__name__} change a list or dict")
            self.path.calls.append(Call(module, given, sample, user_site(), self._span))
            self._clock = 0
            whole = self._express(Result(len(self.path.calls) - 1), value=result)
            if any(leaf is None for leaf in leaves(result)):
                what = f"the result of {type(module).__name__}"
                self._effect(self._express(glue.expect, whole, glue.sketch(result, False, False), False, what, False))
            return self._gradient_as_asked(self._track(result, whole))
