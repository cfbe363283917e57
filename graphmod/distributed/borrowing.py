"""Running a whole step on one rank, on the user's own modules, with stand-ins for the tensors that others hold too."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from graphmod import internals
from graphmod.calls.randomness import RandomStream, Seed
from graphmod.ir.steps import Step
from graphmod.sharding.decision import holder, tensor_places
from graphmod.tables import map_type
from graphmod.tracing import calls


class Redirect(TorchFunctionMode):
    """Code that reaches a tensor through a closure, as a penalty in a loss does, gets the stand-in too."""

    def __init__(self, known: dict[int, torch.Tensor], find: Callable[[torch.Tensor], torch.Tensor] | None) -> None:
        super().__init__()
        self._known, self._find = known, find
        self._lent = set(map(id, known.values()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = internals.all_keywords(func, kwargs), calls.name_of(func)
        if calls.is_metadata(name):
            return func(*args, **kwargs)
        given, kwargs = map_type(torch.Tensor, self._stand_in, (tuple(args), kwargs))
        if name == "__set__" and given[0].grad_fn and given[0] is not args[0]:  # As `temperature.data = ...`.
            func(args[0], *given[1:])
        result = func(*given, **kwargs)
        if calls.is_in_place(func) and result is given[0] and args[0].is_leaf:
            return args[0]  # `weight += 1` must not put the stand-in into the user's variable.
        return result

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        key = id(tensor)
        if key not in self._known and key not in self._lent and self._find:
            found = self._find(tensor)
            if found is not tensor:
                self._known[key] = found
                self._lent.add(id(found))
        return self._known.get(key, tensor)


@contextlib.contextmanager
def standing_in(step: Step, stand_ins: dict[int, torch.Tensor]) -> Iterator[None]:
    """What the step puts in a stand-in's place is noted in `stand_ins`."""
    places = (
        [(module, holder(module, table), name) for module, table, name in tensor_places(step.modules)]
        if stand_ins
        else []
    )
    swapped = [(module, held, name, held[name]) for module, held, name in places if id(held[name]) in stand_ins]

    def put(module: nn.Module, held: dict[str, Any], name: str, tensor: torch.Tensor) -> None:
        held[name] = tensor
        if isinstance(module, nn.RNNBase):
            internals.forget_rnn_weights(module)

    try:
        for module, held, name, own in swapped:
            put(module, held, name, stand_ins[id(own)])
        yield
    finally:
        for module, held, name, own in swapped:
            stand_ins[id(own)] = held[name]
            put(module, held, name, own)


@contextlib.contextmanager
def own_numbers(seed: Seed, device: torch.device, step: Step, drew: list[bool], leads: bool) -> Iterator[None]:
    """Keep the generators as they are on other ranks, since the user's code may draw the next batch from them.

    Only the rank that `leads` a region draws from Python's and NumPy's own, whose state the others then take over.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, seed, "used", seed.used)  # Only `drew` tells whether the step has used it.
        stack.enter_context(RandomStream(seed, device, step.ref.index))
        states: list[Callable[[], Any]] = [lambda: torch.get_rng_state().numpy().tobytes()]
        if device.type != "cpu":
            states.append(lambda: torch.get_device_module(device).get_rng_state(device).numpy().tobytes())
        if not step.is_standard() and not leads:
            stack.callback(random.setstate, random.getstate())
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            random.seed(number := torch.initial_seed())
            numpy.random.seed(number % (1 << 32))
            states += [random.getstate, lambda: numpy.random.get_state()[2]]  # type: ignore[index]
        before = [state() for state in states]
        yield
        drew.append(before != [state() for state in states])
