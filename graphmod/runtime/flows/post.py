"""How values get from one worker to another, and their gradients back.

Where autograd cannot see across a transfer, each end is a function of its own. These pass a token along, which makes
backward visit every one of them, in the reverse of forward's order, whether or not a gradient comes.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from graphmod.devices import CPU
from graphmod.runtime.threads import Abandoned
from graphmod.runtime.transfers import move

Likeness = Callable[[], Any]  # Makes a value of the expected form. Only a rehearsal, where nothing arrives, calls it.


class Parcel(NamedTuple):
    """A value with its tensors taken out. With no `wrapping`, it is its one tensor."""

    wrapping: Any
    tensors: Sequence[torch.Tensor | None]
    differentiable: Sequence[bool] = ()


class Post:
    """Between the threads of one process. Each key is used once."""

    def __init__(self) -> None:
        self.failed = False
        self._held: dict[Hashable, Any] = {}
        self._changed = threading.Condition()

    def is_local(self, worker: int) -> bool:
        return True

    def put(self, key: Hashable, receiver: int, value: Any) -> None:
        with self._changed:
            self._held[key] = value
            self._changed.notify_all()

    def take(self, key: Hashable, sender: int, like: Likeness) -> Any:
        with self._changed:
            while key not in self._held:
                if self.failed:
                    raise Abandoned
                self._changed.wait()
            return self._held.pop(key)

    def pack(self, value: Any) -> Parcel:
        return Parcel(None, [value], [value.requires_grad])

    def unpack(self, parcel: Parcel) -> Any:
        return parcel.tensors[0]

    def leave(self, worker: int, *, failed: bool) -> None:
        with self._changed:
            self.failed |= failed
            self._changed.notify_all()

    def reset(self) -> None:
        """Forget a flow that has failed."""
        self.failed = False
        self._held.clear()


def new_token() -> torch.Tensor:
    return torch.empty(0, device=CPU, requires_grad=torch.is_grad_enabled())


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: torch.Tensor, address: Any, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.address, ctx.forms = address, [(each.shape, each.dtype, each.device) for each in tensors]
        return token.detach()

    @staticmethod
    def backward(ctx: Any, _: Any) -> tuple[torch.Tensor | None, ...]:
        post, key, receiver = ctx.address

        def like() -> Parcel:
            return Parcel(None, [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.forms])

        pairs = zip(post.take(("back", key), receiver, like).tensors, ctx.forms, strict=True)
        return None, None, *[None if grad is None else move(grad, device) for grad, (_, _, device) in pairs]


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: torch.Tensor, address: Any, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.address = address
        return token.detach(), *[tensor.detach() for tensor in tensors]

    @staticmethod
    def backward(ctx: Any, _: Any, *grads: torch.Tensor | None) -> tuple[None, None, None]:
        post, key, sender = ctx.address
        post.put(("back", key), sender, Parcel(None, grads))
        return None, None, None


class Port:
    """One worker's end of the post. When `detached`, backward stops at local transfers too, and so can run in parts."""

    def __init__(self, post: Post, token: torch.Tensor | None = None, *, detached: bool = False) -> None:
        self.post, self.token, self.detached = post, token, detached

    def put(self, key: Hashable, receiver: int, value: Any) -> None:
        if not self.detached and self.post.is_local(receiver):
            self.post.put(key, receiver, value)
            return
        parcel = self.post.pack(value)
        tensors: list[Any] = list(parcel.tensors)
        flags = [flag and torch.is_grad_enabled() for flag in parcel.differentiable]
        self.post.put(key, receiver, Parcel(parcel.wrapping, [tensor.detach() for tensor in tensors], flags))
        if any(flags):
            wanted = [tensor for tensor, flag in zip(tensors, flags, strict=True) if flag]
            self.token = _Send.apply(self.token, (self.post, key, receiver), *wanted)

    def take(self, key: Hashable, sender: int, like: Likeness) -> Any:
        if not self.detached and self.post.is_local(sender):
            return self.post.take(key, sender, like)
        parcel: Parcel = self.post.take(key, sender, lambda: self.post.pack(like()))
        tensors = list(parcel.tensors)
        if places := [place for place, flag in enumerate(parcel.differentiable) if flag]:
            self.token, *linked = _Receive.apply(self.token, (self.post, key, sender), [tensors[at] for at in places])
            for place, tensor in zip(places, linked, strict=True):
                tensors[place] = tensor
        return self.post.unpack(parcel._replace(tensors=tensors))
