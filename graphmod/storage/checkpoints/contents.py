"""What a user passes to be saved or loaded, sorted by how it is stored."""

import contextlib
import io
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from graphmod.errors import GraphError, describe
from graphmod.parallel.model import ParallelModel
from graphmod.storage.checkpoints import generators
from graphmod.storage.checkpoints.optimizers import OptimizerState
from graphmod.storage.checkpoints.team import Team
from graphmod.storage.checkpoints.weights import Weights
from graphmod.storage.limits import Refusal
from graphmod.tables import map_type
from graphmod.tracing.loss_weights import loss_weights

VALUES = "values.pt"
LOSS = "plan's loss"  # The name of its weights, which no keyword has.


def find_path(path: Any, user: str, rest: str = "the model and the optimizer") -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{user} takes a path, then {rest}, not {describe(path)} first.")
    if not os.fspath(path):
        raise ValueError(f"{user} was given an empty path.")
    return Path(os.path.realpath(os.path.expanduser(path)))


@contextlib.contextmanager
def refusals(start: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise GraphError(f"{start}: {refusal}") from None


def decode(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def encode(value: Any) -> bytes:
    torch.save(map_type(np.generic, lambda number: number.item(), value), file := io.BytesIO())
    return file.getvalue()


def plain(value: Any, name: str) -> Any:
    """The value as loading will give it back, which is known to work before anything is written."""
    try:
        return decode(encode(value))
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise Refusal(
            f"{name} holds something that only code could rebuild.\n"
            "  A checkpoint keeps tensors, numbers, strings and tables, and objects whose state_dict has only those."
        ) from error


class Contents:
    def __init__(self, user: str, model: nn.Module, optimizer: Any, extras: dict[str, Any]) -> None:
        if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"{user} takes an optimizer after the model, not {describe(optimizer)}. Name the others.")
        given = ({} if optimizer is None else {"optimizer": optimizer}) | extras
        self.modules = {"model": Weights(model, user)}
        self.modules |= {name: Weights(each, user) for name, each in given.items() if isinstance(each, nn.Module)}
        if isinstance(model, ParallelModel) and (weights := loss_weights(model.plan.loss, model)) is not None:
            self.modules[LOSS] = Weights(weights, user)
        self.team = Team(next((each.world for each in self.modules.values() if each.world), None), f"in {user}")
        self.devices = generators.accelerators_of(model, self.modules["model"].world)
        self._optimizers = {name: each for name, each in given.items() if isinstance(each, torch.optim.Optimizer)}
        rest = {name: each for name, each in given.items() if name not in self.modules | self._optimizers}
        self.stateful = {name: each for name, each in rest.items() if _is_stateful(each)}
        self.values = {name: each for name, each in rest.items() if name not in self.stateful}

    def optimizers(self) -> dict[str, OptimizerState]:
        given = self._optimizers.items()
        return {name: OptimizerState(name, each, self.modules, self.team.rank) for name, each in given}


def _is_stateful(value: Any) -> bool:
    return isinstance(value, torch.Generator) or (hasattr(value, "state_dict") and hasattr(value, "load_state_dict"))


def state_of(value: Any) -> Any:
    return value.get_state() if isinstance(value, torch.Generator) else value.state_dict()


def set_state(value: Any, state: Any) -> None:
    (value.set_state if isinstance(value, torch.Generator) else value.load_state_dict)(state)
