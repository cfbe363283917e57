"""What the loop needs of the place where its workers are: threads of this process, or ranks."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from graphmod.calls.call import Call
from graphmod.calls.replicas import Weights
from graphmod.ir.codegen import Trail
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.passes.region import Region
from graphmod.passes.whole_stages import WholeStage
from graphmod.planner.schedule import Collective, Message, Pass, Transfer
from graphmod.sharding.collectives import Group
from graphmod.sharding.redistribute import ANYWHERE
from graphmod.sharding.shards import specs_of, tap
from graphmod.tables import leaves, refill


class Payload(NamedTuple):
    """What a message carries: tensors, and unless it is a single one, what they were taken out of."""

    wrapping: Any
    tensors: Sequence[Any]
    differentiable: Sequence[bool] = ()
    ready: torch.Event | None = None  # On an accelerator, when the first tensor will have been computed.


class Replan(BaseException):
    """Ranks have laid a region out in different ways. Nothing has been sent, and running it whole suits all."""


class Communicator(abc.ABC):
    """It serves one call."""

    bundles = False  # Whether small messages between two passes are to be packed into one. A rank's batch needs none.
    gather: Callable[[int], Any] | None = None  # For `ShardContext`.

    def __init__(self, call: Call) -> None:
        self.call = call
        self.streamed = False  # The call has run its own backward, and has added the gradients up.

    # Between regions.

    @abc.abstractmethod
    def run(self, region: Region, values: dict[Ref, Any]) -> dict[Ref, Any]:
        """Run a region, and return its outputs. If it fails, the model is as it was before any split step."""

    def streams(self, region: Region) -> bool:
        factor = self.call.factor
        return region.may_stream and factor is not None and not getattr(factor, "requires_grad", False)

    def home(self, ref: Ref) -> int:
        """The worker that has a value which is not split."""
        return ANYWHERE

    def specs(self, ref: Ref, value: Any) -> Any:
        return specs_of(value)

    def template(self, value: Any) -> Any:
        """Something nested like the value, with its entries that are not tensors."""
        return value

    def tapped(self, step: Step, value: Any) -> Any:
        return tap(value)

    # For the loop.

    @abc.abstractmethod
    def send(self, message: Message, payload: Payload, *, gradient: bool = False) -> None:
        """It leaves no later than the transfer that names it."""

    @abc.abstractmethod
    def receive(self, message: Message, *, gradient: bool = False) -> Payload: ...

    @abc.abstractmethod
    def transfer(self, worker: int, transfer: Transfer) -> None: ...

    def collective(self, collective: Collective) -> None:
        raise NotImplementedError

    def differentiate(self, record: Any, *, retain: bool) -> None:
        """Run the backward of the pass that a `Record` is of."""
        record.backward(self, retain=retain)

    def attempt(self, action: Callable[[], None], during: Pass | None = None) -> None:
        """Run a pass, or other work that may fail on one worker alone."""
        action()

    @abc.abstractmethod
    def group(self, during: Pass, workers: tuple[int, ...], worker: int) -> Group: ...

    @abc.abstractmethod
    def weights(self, worker: int, microbatch: int) -> Weights:
        """Each micro-batch has its own copies of the buffers that get updated."""

    @abc.abstractmethod
    def run_whole(self, stage: WholeStage, operands: list[Any], others: dict[Any, Any], trail: Trail | None) -> Any:
        """`others` is what else has come for the stage."""

    def pack(self, message: Message, value: Any) -> Payload:
        tensors = leaves(value, torch.Tensor)
        return Payload(None if isinstance(value, torch.Tensor) else [value], tensors)

    def unpack(self, payload: Payload) -> Any:
        if payload.wrapping is None:
            return payload.tensors[0]
        return refill(payload.wrapping[0], payload.tensors, torch.Tensor)
