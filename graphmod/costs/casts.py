"""Making a call on stand-ins with the casts that autocast would add on the real device.

The call is first made on fake tensors of that device, where autocast does act, to see which operators it leads to.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from graphmod import internals
from graphmod.devices import CPU
from graphmod.tables import Leaf, leaves, map_leaves, map_type, refill
from graphmod.tracing.autocast import call_key, cast_to, casting, fake_like, faking
from graphmod.tracing.kernels import META

Cast = Callable[[torch.Tensor, torch.dtype], torch.Tensor]
_casts: dict[Hashable, dict[int, torch.dtype] | None] = {}


@dataclass(frozen=True, slots=True)
class _Value(Leaf):
    """The call's tensors are numbered first, and then each operator's results."""

    number: int


class _Operator(NamedTuple):
    function: Any
    arguments: Any
    dtypes: list[torch.dtype]


class _Recording(internals.TorchDispatchMode):
    def __init__(self, given: list[torch.Tensor], device: torch.device) -> None:
        super().__init__()
        self.tensors, self.device = list(given), device
        self.operators: list[_Operator] = []
        self.result: Any = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import the compiler, which takes seconds.

    def numbered(self, value: Any) -> Any:
        numbers = {id(tensor): number for number, tensor in enumerate(self.tensors)}
        return map_type(torch.Tensor, lambda tensor: _Value(numbers[id(tensor)]), value)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if made := leaves(result, torch.Tensor):
            self.operators.append(_Operator(func, self.numbered((args, kwargs or {})), [each.dtype for each in made]))
            self.tensors += made
        return result

    def work(self, start: int = 0) -> list[Any]:
        return [(each.function, each.dtypes) for each in self.operators[start:]]


def _record(
    func: Any, arguments: Any, device: torch.device, dtype: torch.dtype | None, casts: dict[int, torch.dtype]
) -> _Recording | None:
    """None if the call fails. The tensors in `casts`, by their number, are given in those dtypes."""
    try:
        with faking(), casting(device.type, dtype):
            given = [fake_like(each, device) for each in leaves(arguments, torch.Tensor)]
            given = [each.to(casts[at]) if at in casts else each for at, each in enumerate(given)]
            args, kwargs = refill(arguments, given, torch.Tensor)
            with _Recording(given, device) as recording:
                result = func(*args, **kwargs)
            recording.result = recording.numbered(result)
    except (RuntimeError, TypeError, ValueError, AssertionError, LookupError, ImportError):
        return None
    return recording


def _operand_casts(func: Any, arguments: Any, mixed: _Recording) -> dict[int, torch.dtype] | None:
    """The dtypes that operands are cast to, by their number; or None if autocast does more than that."""
    count, casts = len(leaves(arguments, torch.Tensor)), dict[int, torch.dtype]()
    for operator in mixed.operators:
        if operator.function is not internals.CAST or (number := operator.arguments[0][0].number) >= count:
            break
        casts[number] = operator.dtypes[0]
    for each in [{}, casts] if casts else [casts]:
        if (plain := _record(func, arguments, mixed.device, None, each)) and plain.work() == mixed.work(len(each)):
            return each
    return None


def _replay(recording: _Recording, given: list[torch.Tensor], cast: Cast) -> Any:
    last_uses = {each.number: at for at, op in enumerate(recording.operators) for each in leaves(op.arguments, _Value)}
    last_uses |= {each.number: -1 for each in leaves(recording.result, _Value)}
    values: list[Any] = list(given)

    def resolve(leaf: Any) -> Any:
        return values[leaf.number] if isinstance(leaf, _Value) else META if isinstance(leaf, torch.device) else leaf

    def run(operator: _Operator) -> list[torch.Tensor]:
        args, kwargs = map_leaves(resolve, operator.arguments)
        if operator.function is internals.CAST and args[0].dtype != operator.dtypes[0]:
            return [cast(args[0], operator.dtypes[0])]
        return leaves(operator.function(*args, **kwargs), torch.Tensor)

    for at, operator in enumerate(recording.operators):
        values += run(operator)
        values[:] = [each if last_uses.get(number, at) != at else None for number, each in enumerate(values)]
    return map_leaves(resolve, recording.result)


def call_with_casts(func: Any, arguments: Any, device: torch.device, cast: Cast, call: Callable[..., Any]) -> Any:
    """Under this thread's autocast. `call(args, kwargs)` makes the plain call, and `cast` each cast."""
    dtype, given = cast_to(device.type), leaves(arguments, torch.Tensor)
    if dtype is None or not any(each.is_floating_point() for each in given):
        return call(*arguments)
    if (casts := _casts.get(key := call_key(func, arguments, device))) is None:
        # Where the device's kernel has no fake one, the CPU's autocast is the best guess.
        if not (mixed := _record(func, arguments, device, dtype, {}) or _record(func, arguments, CPU, dtype, {})):
            return call(*arguments)
        if key in _casts or (casts := _casts.setdefault(key, _operand_casts(func, arguments, mixed))) is None:
            return _replay(mixed, given, cast)  # As for cross-entropy, which casts between its softmax and its sum.
    given = [cast(each, casts[at]) if at in casts else each for at, each in enumerate(given)]
    return call(*refill(arguments, given, torch.Tensor))
