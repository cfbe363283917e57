"""Messages between ranks, on `torch.distributed`'s point-to-point calls.

A message is a header, which says what follows, and then its tensors. Between two ranks messages arrive in the order
in which they were sent. Sending never waits. Headers go through the host, so reading one does not wait for a GPU.
"""

import collections
import pickle
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from graphmod.analysis.forms import is_dense, memory_order
from graphmod.devices import CPU
from graphmod.ranks.packing import dumps
from graphmod.ranks.world import World
from graphmod.runtime.flows.post import Parcel

_ROOM = 512  # Bytes in a header. One that needs more is followed by the rest.
_LENGTH = 8
_FEW = 8  # Up to this many ranks tell each other directly, which is quicker than a collective and its thread.
_ROLL_CALL = 1  # Its tag.


class _Dense(NamedTuple):
    """A tensor that follows the header, with its dimensions in the order of its memory."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...] | None
    on_host: bool


def _bytes(data: bytes | bytearray) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _framed(data: bytes) -> torch.Tensor:
    return _bytes((len(data).to_bytes(_LENGTH, "little") + data[: _ROOM - _LENGTH]).ljust(_ROOM, b"\0"))


def _unframed(frame: bytes) -> tuple[bytes, int]:
    """What is in the frame, and how many bytes did not fit."""
    size = int.from_bytes(frame[:_LENGTH], "little")
    return frame[_LENGTH : _LENGTH + size], max(0, size - (_ROOM - _LENGTH))


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """Every backend can send bytes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _room(*size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=CPU)


class Wire:
    """One for each job. All ranks make it together."""

    def __init__(self, world: World) -> None:
        self.rank, self.size, self._device, self.rehearsal = world.rank, world.size, world.device, world.rehearsal
        self._host = world.group(world.ranks, "control of calls")
        # NCCL runs one group's sends and receives in turn, so each direction needs a group, or both could wait.
        self._ways = [world.group(world.ranks, way) for way in ("up", "down")]
        self._connected: set[tuple[int, int]] = set()  # Senders and receivers.
        self._wanted: set[tuple[int, int]] = set()
        self._sent, self._received = collections.Counter[int](), collections.Counter[int]()
        self._pending: dict[int, collections.deque[tuple[int, Any, torch.Tensor]]] = {}
        self.unfinished: Any = None  # The session of a backward pass that has begun, and not ended.

    def send(self, receiver: int, key: str | None, parcel: Parcel) -> None:
        """With no key, it says that this rank has given up."""
        if self.rehearsal:
            return
        forms: list[Any] = []
        bodies: list[tuple[torch.Tensor, Any]] = []
        for tensor in parcel.tensors:
            if tensor is None or not is_dense(tensor):
                forms.append(None if tensor is None else (tensor.detach().to(CPU), tensor.device == CPU))
                continue
            order, on_host = memory_order(tensor), tensor.device == CPU != self._device
            group = self._group(on_host, self.rank, receiver)
            body = tensor.detach().resolve_conj().resolve_neg().to(CPU if group is self._host else self._device)
            body = (body.permute(order) if order else body).contiguous()
            forms.append(_Dense(tuple(body.shape), body.dtype, order, on_host))
            bodies += [(_flat(body), group)] if body.numel() else []
        header = dumps((key, self._received[receiver], parcel.wrapping, forms, list(parcel.differentiable)))
        rest = [_bytes(header[_ROOM - _LENGTH :])] if len(header) > _ROOM - _LENGTH else []
        self._sent[receiver] += 1
        pending = self._pending.setdefault(receiver, collections.deque())
        for body, group in [*[(each, self._host) for each in (_framed(header), *rest)], *bodies]:
            pending.append((self._sent[receiver], dist.isend(body, receiver, group), body))

    def receive(self, sender: int) -> tuple[str | None, Parcel]:
        header, missing = _unframed(self._into(_room(_ROOM), sender, self._host).numpy().tobytes())
        if missing:
            header += self._into(_room(missing), sender, self._host).numpy().tobytes()
        key, arrived, wrapping, forms, differentiable = pickle.loads(header)
        tensors = [None if form is None else self._tensor(form, sender) for form in forms]
        self._received[sender] += 1
        self._release(sender, arrived)
        return key, Parcel(wrapping, tensors, differentiable)

    def settle(self) -> None:
        """Wait until all that was sent has been received."""
        for receiver in self._pending:
            self._release(receiver, self._sent[receiver])

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value. A small one takes a single round."""
        if self.rehearsal:
            return [value] * self.size
        frames, own = _room(self.size, _ROOM), _framed(data := dumps(value))
        if self.size > _FEW:
            dist.all_gather(list(frames), own, self._host)
        else:
            frames[self.rank], others = own, [rank for rank in range(self.size) if rank != self.rank]
            works = [dist.irecv(frames[rank], rank, self._host, _ROLL_CALL) for rank in others]
            for work in [*[dist.isend(own, rank, self._host, _ROLL_CALL) for rank in others], *works]:
                assert work
                work.wait()
        found = [_unframed(frame.tobytes()) for frame in frames.numpy()]
        if any(missing for _, missing in found):
            dist.all_gather_object(whole := [data] * self.size, data, self._host)
            return list(map(pickle.loads, whole))
        return [pickle.loads(each) for each, _ in found]

    def connect(self) -> None:
        """Open the direct links that the calls so far have wanted. Nothing may be under way.

        The first use of a link makes NCCL wait for the other end, so all ranks open theirs here, in one order.
        """
        for sender, receiver in sorted(self._wanted):
            probe, group = torch.zeros(1, device=self._device), self._ways[sender > receiver]
            dist.send(probe, receiver, group) if sender == self.rank else dist.recv(probe, sender, group)
        self._connected |= self._wanted
        self._wanted.clear()

    def _group(self, on_host: bool, sender: int, receiver: int) -> Any:
        """Until two ranks have a direct link, they send through the host."""
        if not on_host and (sender, receiver) in self._connected:
            return self._ways[sender > receiver]
        self._wanted |= set() if on_host else {(sender, receiver)}
        return self._host

    @staticmethod
    def _into(room: torch.Tensor, sender: int, group: Any) -> torch.Tensor:
        if room.numel():
            dist.recv(_flat(room), sender, group)
        return room

    def _tensor(self, form: Any, sender: int) -> torch.Tensor:
        if not isinstance(form, _Dense):
            return form[0] if form[1] else form[0].to(self._device)
        group = self._group(form.on_host, sender, self.rank)
        room = torch.empty(form.shape, dtype=form.dtype, device=CPU if group is self._host else self._device)
        body = self._into(room, sender, group).to(CPU if form.on_host else self._device)
        return body.permute([form.order.index(dim) for dim in range(body.dim())]) if form.order else body

    def _release(self, receiver: int, arrived: int) -> None:
        """Each header says how many messages its sender has read, whose tensors need be kept no longer."""
        pending = self._pending.get(receiver, collections.deque())
        while pending and pending[0][0] <= arrived:
            pending.popleft()[1].wait()


_wires: weakref.WeakKeyDictionary[World, Wire] = weakref.WeakKeyDictionary()


def wire_of(world: World) -> Wire:
    if world not in _wires:
        _wires[world] = Wire(world)
    return _wires[world]
