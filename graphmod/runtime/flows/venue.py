"""Where the workers of one call are: threads of this process, or ranks."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.runtime.call import Call
from graphmod.runtime.flows.post import Port, Post
from graphmod.runtime.flows.routes import ANYWHERE
from graphmod.runtime.randomness import Seed
from graphmod.runtime.shards import forms_of
from graphmod.runtime.whole import tap

Aid = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclass
class Job:
    """A flow, ready to run: `prepare()`, then `work(worker)` for all at once, and then `report()` for all to know."""

    workers: Sequence[int]
    prepare: Callable[[], None]
    work: Callable[[int | None], None]  # With None, it does every worker's part in turn.
    report: Callable[[], dict[Any, Any]] = field(default=dict)


class Venue(abc.ABC):
    """Results land on `device`."""

    def __init__(self, call: Call, devices: tuple[torch.device, ...], post: Post, device: torch.device) -> None:
        self.call, self.devices, self.post, self.device = call, devices, post, device
        self.port = Port(post)  # Its token links all that the caller's thread sends and receives.
        self.seed = Seed()

    def home(self, ref: Ref) -> int:
        """The worker that has a value which is not split."""
        return ANYWHERE

    def forms(self, ref: Ref, value: Any) -> Any:
        return forms_of(value)

    def template(self, value: Any) -> Any:
        """Something nested like the value, with its entries that are not tensors."""
        return value

    def tapped(self, step: Step, value: Any) -> Any:
        """The value of a tap on what is there already."""
        return tap(value)

    def agrees(self, digest: int) -> bool:
        """Whether every worker is about to run the same flow."""
        return True

    def seal(self) -> None:  # noqa: B027 - Only ranks have a use for it.
        """Note that this worker will borrow no more weights in this call."""

    @abc.abstractmethod
    def begin(
        self, operands: dict[Ref, Any], weights: dict[int, list[torch.Tensor]], *, streamed: bool
    ) -> dict[Ref, Any]:
        """Start a split flow, in which each worker will borrow its `weights`. Returns the operands to send."""

    @abc.abstractmethod
    def lend(self, worker: int, originals: list[torch.Tensor]) -> list[torch.Tensor]:
        """A worker's stand-ins for weights and buffers."""

    @abc.abstractmethod
    def perform(self, job: Job) -> dict[Any, Any]:
        """Returns what all have reported. If the job fails anywhere, it raises everywhere."""

    @abc.abstractmethod
    def commit(self, updates: Sequence[tuple[torch.Tensor, int, torch.Tensor | None]]) -> None:
        """Give each buffer the value of a worker's copy, which is None where that worker is not."""

    @abc.abstractmethod
    def summed(self, ref: Ref, loss: torch.Tensor, differentiable: bool, scale: float | None) -> torch.Tensor:
        """Take the sum of the loss's addends. With a `scale`, backward has run, and its results are to be scaled."""

    @abc.abstractmethod
    def run_whole(self, flow: Any, values: dict[Ref, Any]) -> dict[Ref, Any]:
        """Run a `WholeFlow`, and return its outputs."""

    @abc.abstractmethod
    def surroundings(self, step: Step, worker: int, stored: list[torch.Tensor], modes: bool) -> tuple[Aid, list[Any]]:
        """What a whole step is to run within, also when it is recomputed, and stand-ins for its `stored` operands.

        Function `modes` may be used, or not.
        """
