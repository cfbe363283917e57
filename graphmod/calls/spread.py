"""Weights whose owners are several devices of one process, and which compute as if they were on one.

They are the user's own tensors, with their class swapped. It is swapped back while the engine or a stock optimizer
works, since those keep to each weight's device and need no help.
"""

import contextlib
import functools
import itertools
import operator
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from graphmod import internals
from graphmod.calls.colocation import colocate
from graphmod.sharding.transfers import move
from graphmod.tables import leaves
from graphmod.tracing import calls
from graphmod.tracing.bytecode import names_written
from graphmod.tracing.specs import Ordinary

_Tensor = torch.Tensor
_PLAIN = (_Tensor, nn.Parameter)
_MOVES = {_Tensor.cpu, _Tensor.cuda, _Tensor.xpu}
_DIFFERENTIATE = {_Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_SIMPLE = {int, float, bool, str, type(None), torch.dtype}
_DEVICE = operator.attrgetter("device")
_GRAD: Any = _Tensor.grad


class SpreadTensor(_Tensor, Ordinary):
    """A weight, or what is computed from one. An operation on it first brings its operands to one device.

    What is moved to a named device, or pickled, is a plain tensor.
    """

    @classmethod
    def __torch_function__(cls, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _uncompiled_call(func, kinds, args, kwargs)
        return _call(func, kinds, args, kwargs)

    @property
    def grad(self) -> Any:
        with internals.no_subclass_functions():
            grad = _GRAD.__get__(self)
        if type(grad) is _Tensor:
            grad.__class__ = SpreadTensor
        return grad

    @grad.setter
    def grad(self, grad: Any) -> None:
        with internals.no_subclass_functions():
            _GRAD.__set__(self, move(grad, self.device) if isinstance(grad, _Tensor) else grad)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not args or not isinstance(args[0], str | int | torch.device):
            return super().to(*args, **kwargs)
        with internals.no_subclass_functions():
            device = torch.device(args[0])
            between = device.index is not None and device.type == self.device.type  # Over a link that may be faulty.
            if between and len(args) == 1 and not kwargs:
                return _moved(move, (self, device), {})
            return _moved(_Tensor.to, (self, *args), kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        """Of a tensor on an accelerator this is a copy, and so it cannot be written."""
        with plain([self]):
            array = self.cpu().numpy(force=force)
            array.flags.writeable = self.is_cpu or force
        return array

    def get_device(self) -> int:
        return -1 if internals.is_checking_devices() else super().get_device()

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        with plain([self]):
            return self.register_hook(functools.partial(_hook, hook))

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> Any:
        with plain([self]):
            return self.register_post_accumulate_grad_hook(functools.partial(_hook, hook))

    def __repr__(self) -> str:  # type: ignore[override]
        with plain([self]):
            return repr(self)

    def __format__(self, spec: str) -> str:
        with plain([self]):
            return format(self, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with plain([self]):
            return self.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        with plain([self]):
            twin = self.__deepcopy__(memo)
        make_spread([twin])
        return twin


def make_spread(tensors: Iterable[Any]) -> None:
    """Change the class of those that are plain."""
    for tensor in tensors:
        if (kind := type(tensor)) in _PLAIN:
            tensor.__class__ = SpreadTensor
            if kind is nn.Parameter:
                tensor.__dict__[internals.IS_PARAMETER] = True


def make_plain(tensors: Iterable[Any]) -> list[Any]:
    """Change the class of those that are spread, and return them."""
    changed = []
    for tensor in tensors:
        if type(tensor) is SpreadTensor:
            kind: Any = nn.Parameter if tensor.__dict__.pop(internals.IS_PARAMETER, False) else _Tensor
            tensor.__class__ = kind
            changed.append(tensor)
    return changed


@contextlib.contextmanager
def plain(tensors: Iterable[Any]) -> Iterator[None]:
    changed = make_plain(tensors)
    try:
        yield
    finally:
        make_spread(changed)


def with_gradients(weights: list[Any]) -> Iterator[Any]:
    """For `plain`. Each gradient is looked up once its weight has been changed, which is quicker."""
    return itertools.chain(weights, (weight.grad for weight in weights if weight.is_leaf))


def _hook(hook: Callable[..., Any], tensor: _Tensor) -> Any:
    """Backward shows a hook plain tensors, and wants a gradient back on the same device."""
    lent = [tensor] if type(tensor) in _PLAIN else []
    make_spread(lent)
    try:
        result = hook(tensor)
    finally:
        make_plain(lent)
    return None if result is None else move(result, tensor.device)


def _meeting_place(tensors: list[_Tensor]) -> torch.device:
    """A weight stays where it is. Otherwise the user's own tensors do, such as a loss, unless they are on the host."""
    return min(
        tensors, key=lambda each: (not isinstance(each, nn.Parameter), each.is_cpu, type(each) is SpreadTensor)
    ).device


def _call(func: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
    foreign = len(kinds) > 1 and any(kind not in (SpreadTensor, *_PLAIN) for kind in kinds)
    if foreign and not all(issubclass(kind, _Tensor) for kind in kinds):
        return NotImplemented
    kwargs, tensors = internals.all_keywords(func, kwargs), list[_Tensor]()
    for each in (*args, *kwargs.values()):
        if type(each) is SpreadTensor:
            tensors.append(each)
        elif type(each) is list and set(map(type, each)) <= {SpreadTensor, *_PLAIN}:
            tensors += each
        elif type(each) not in _SIMPLE:
            tensors += leaves(each, _Tensor)
    # These run other code, for which subclasses must stay switched on.
    reenters = foreign or func in _DIFFERENTIATE
    with internals.no_subclass_functions():
        if func in _MOVES or kwargs.get("device") is not None:
            return _moved(func, args, kwargs)
        if len(tensors) > 1 and len(set(map(_DEVICE, tensors))) > 1:
            name = calls.name_of(func)
            anchors = [id(tensors[0])] if name == "__set__" else ()
            args, kwargs = colocate(func, name, args, kwargs, _meeting_place(tensors), anchors)
        result = None if reenters else func(*args, **kwargs)
    if reenters:
        with plain(tensors):
            result = func(*args, **kwargs)
    if type(result) is _Tensor or isinstance(result, list | tuple):
        given = set(map(id, tensors))
        for each in [result] if type(result) is _Tensor else result:
            if type(each) is _Tensor and id(each) not in given:
                each.__class__ = SpreadTensor
    return result


def _moved(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if internals.is_moving_module():  # `module.to(device)` ends the spreading.
        make_plain(args[:1])
    return func(*args, **kwargs)


_uncompiled_call = internals.never_compiled(_call)


class _Steps(threading.local):
    """Lets an optimizer of PyTorch's own, which updates each weight by itself, see plain tensors in its `step`."""

    changed: Any = ()

    @staticmethod
    def _serves(optimizer: torch.optim.Optimizer) -> bool:
        stock = type(optimizer).step.__module__.startswith("torch.optim.")
        return stock and not isinstance(optimizer, torch.optim.LBFGS) and not torch.compiler.is_compiling()

    def before(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._serves(optimizer):
            return None
        self.finish()
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if SpreadTensor not in map(type, weights) or internals.has_step_hooks(optimizer):
            return None
        if (closure := args[1] if len(args) > 1 else kwargs.get("closure")) is None:
            self.changed = make_plain(with_gradients(weights))
            return None

        def closure_first() -> Any:
            loss = closure()
            self.changed = make_plain(with_gradients(weights))
            return loss

        return args[:1], kwargs | {"closure": closure_first}

    def after(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._serves(optimizer):
            self.finish()

    def finish(self) -> None:
        make_spread(self.changed)
        self.changed = ()


@functools.cache
def _tell_pytorch() -> None:
    internals.allow_foreach(SpreadTensor)
    steps = _Steps()
    register_optimizer_step_pre_hook(steps.before)
    register_optimizer_step_post_hook(steps.after)


@functools.lru_cache(maxsize=1024)
def _assigned_names(kind: type) -> frozenset[str]:
    """The attributes that a module of the user's may set as it runs, such as an auxiliary loss."""
    bases = [base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "graphmod."))]
    methods = [each for base in bases for name, each in vars(base).items() if name != "__init__"]
    return frozenset().union(*[names_written(each.__code__) for each in methods if type(each) is types.FunctionType])


class Spreading:
    """Within `with`, a module's tensors are plain. If it is `spread`, those that it has gained then join the others."""

    def __init__(self, module: nn.Module, *, spread: bool) -> None:
        self._module, self._spread = module, spread
        self._lock, self._depth = threading.Lock(), 0
        self._changed: list[Any] = []
        self._members: list[Any] | None = None
        self._children: list[Any] = []

    def _survey(self) -> None:
        modules = list(self._module.modules())
        self._children = [internals.children_of(module).values() for module in modules]
        self._members = list(itertools.chain.from_iterable(self._children))
        self._tables = [table.values() for module in modules for table in internals.tensor_tables(module)]
        kinds: list[Any] = list(map(type, modules))
        pairs = zip(modules, map(_assigned_names, kinds), strict=True)
        self._attributes = [(vars(module), name) for module, names in pairs for name in names]

    def _tensors(self) -> list[Any]:
        return [*itertools.chain.from_iterable(self._tables), *[state.get(name) for state, name in self._attributes]]

    def __enter__(self) -> None:
        with self._lock:
            self._depth += 1
            if self._depth == 1 and (self._spread or _tell_pytorch.cache_info().currsize):  # Else none can be spread.
                if list(itertools.chain.from_iterable(self._children)) != self._members:
                    self._survey()
                self._changed = make_plain(self._tensors())

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth == 0:
                make_spread(self._changed)
                self._changed = []
                if self._spread and not internals.in_transform():
                    self._join()

    def _join(self) -> None:
        """Make the module's tensors spread, unless the user has since moved them all to one device."""
        tensors = self._tensors()
        if set(map(type, tensors)).isdisjoint(_PLAIN):
            return
        with internals.no_subclass_functions():
            weights = itertools.chain.from_iterable(self._tables)
            apart = len({each.device for each in weights if each is not None}) > 1
        if apart:
            _tell_pytorch()
            make_spread(tensors)
