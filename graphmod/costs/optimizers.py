"""What an optimizer costs, found by letting it take steps on a few small weights of its own."""

import contextlib
import functools
import inspect
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from graphmod.costs.meter import Meter, Operation
from graphmod.devices import CPU

_SHAPE = (64, 64)
_BYTES = 4 * 64 * 64


@dataclass(frozen=True)
class Appetite:
    """In multiples of the weights' bytes. The defaults are Adam's, for an optimizer that cannot be tried."""

    state: float = 2.0
    scratch: tuple[float, float] = (0.0, 1.0)  # Times the largest weight, and times all of them.
    touched: float = 20.0  # Read and written in a step.
    calls: float = 8.0  # Operators, for each weight.


def make_optimizer(optimizer: Any, weights: list[nn.Parameter], *, foreach: bool = False) -> Any:
    """With a learning rate, unless it has one already."""
    options: dict[str, Any] = {} if "lr" in getattr(optimizer, "keywords", {}) else {"lr": 1e-3}
    with contextlib.suppress(TypeError, ValueError):
        known = inspect.signature(optimizer).parameters
        options = options if "lr" in known or any(each.kind is each.VAR_KEYWORD for each in known.values()) else {}
        if foreach and all(
            name in known and known[name].default is None for name in ("foreach", "fused") if name in known
        ):
            options |= {"foreach": True} if "foreach" in known else {}
    return optimizer(weights, **options)


def _trial(optimizer: Any, count: int, foreach: bool) -> tuple[float, float, Counter[Operation]]:
    """The state, and of a second step the temporaries and the operations."""
    weights = [nn.Parameter(torch.ones(_SHAPE, dtype=torch.float32, device=CPU)) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    (instance := make_optimizer(optimizer, weights, foreach=foreach)).step()
    with Meter() as meter:
        instance.step()
    state = sum(value.nbytes for value in instance.state[weights[0]].values() if isinstance(value, torch.Tensor))
    return state / _BYTES, meter.peak / _BYTES, meter.operations


def appetite(optimizer: Any, kind: str) -> Appetite:
    """On devices of one `kind`. On an accelerator, PyTorch's optimizers update all weights at once."""
    if optimizer is None:
        return Appetite(0.0, (0.0, 0.0), 0.0, 0.0)
    return (_cached_appetite if isinstance(optimizer, type) else _appetite)(optimizer, kind != "cpu")


def _appetite(optimizer: Any, foreach: bool) -> Appetite:
    with (
        contextlib.suppress(Exception),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng([]),
        torch.inference_mode(False),
    ):
        (_, few, _), (state, many, operations) = _trial(optimizer, 2, foreach), _trial(optimizer, 4, foreach)
        each = max(0.0, (many - few) / 2)
        touched = sum(operation.touched * number for operation, number in operations.items()) / (4 * _BYTES)
        scratch = (round(max(0.0, few - 2 * each), 1), round(each, 1))
        return Appetite(round(state, 2), scratch, touched, operations.total() / 4)
    return Appetite()


_cached_appetite = functools.lru_cache(maxsize=16)(_appetite)
