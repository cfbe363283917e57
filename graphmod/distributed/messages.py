"""Sends and receives between ranks. Each transfer of a program is one `batch_isend_irecv`.

Both ends know the shape of a message of rows. Its dtype, and whether a gradient comes at all, is a *code*, which a
checked run sends ahead on the host and a steady run remembers. Only a value of a whole region carries a header.
"""

import collections
import pickle
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from graphmod.devices import CPU
from graphmod.distributed import packing
from graphmod.distributed.channel import Channel
from graphmod.distributed.packing import Dense, Header
from graphmod.planner.schedule import Message, Transfer
from graphmod.runtime.communicator import Payload
from graphmod.sharding.collectives import Abandoned
from graphmod.sharding.redistribute import Rows
from graphmod.sharding.transfers import move

_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}
_ABSENT, _FAILED = -1, -2
_AHEAD = 2  # Batches of sends that may be under way. Until one has arrived, its tensors take up memory.


class _End(NamedTuple):
    message: Message
    gradient: bool

    @property
    def sender(self) -> int:
        return self.message.receiver if self.gradient else self.message.sender

    @property
    def receiver(self) -> int:
        return self.message.sender if self.gradient else self.message.receiver


class _Batch:
    def __init__(self) -> None:
        self.works: list[Any] = []
        self.tensors: list[torch.Tensor] = []

    def wait(self) -> None:
        """On NCCL this orders the streams, and the host goes on."""
        while self.works:
            self.works.pop().wait()
        self.tensors.clear()


def _code(dtype: torch.dtype, differentiable: bool) -> int:
    return 2 * _NUMBERS[dtype] + differentiable


class Messages:
    """Those of one region. `scope` tells its codes from those of other regions."""

    def __init__(self, channel: Channel, scope: int) -> None:
        self._channel, self._world, self._scope = channel, channel.world, scope
        self.known: Mapping[Hashable, int] = {}  # The codes of all ranks, in a steady run.
        self.sent: dict[Hashable, int] = {}  # This rank's, in a checked one.
        self._held: dict[tuple[Message, bool], tuple[Payload | None, _Batch | None]] = {}
        self._deferred: collections.deque[tuple[list[_End], list[_End]]] = collections.deque()
        self._sending: collections.deque[_Batch] = collections.deque()
        self._receiving: list[_Batch] = []
        self.broken = False  # A transfer has failed half-way, so this rank cannot go through the remaining ones.

    def put(self, message: Message, payload: Payload, gradient: bool) -> None:
        leaves_rank = isinstance(message, Rows) and not gradient and message.sender != message.receiver
        present = bool(payload.tensors) and payload.tensors[0] is not None
        if leaves_rank and present and (found := payload.tensors[0].shape) != (proved := message.shape):  # type: ignore[attr-defined]
            raise RuntimeError(f"{message.name!r} has the shape {list(found)}, where {list(proved)} was proved.")
        self._held[message, gradient] = payload, None

    def take(self, message: Message, gradient: bool) -> Payload:
        try:
            while (message, gradient) not in self._held:
                self._post(*self._deferred.popleft())
            payload, batch = self._held.pop((message, gradient))
            if batch:
                batch.wait()
        except Exception:
            self.broken = True
            raise
        if payload is None:
            raise Abandoned
        return payload

    def transfer(self, transfer: Transfer) -> None:
        """In a checked run, a rank that only receives does not wait for the codes until it has to."""
        self._channel.open()
        self._channel.note_message()
        ends = [*[_End(each, False) for each in transfer.values], *[_End(each, True) for each in transfer.gradients]]
        outgoing = [end for end in ends if end.sender == self._world.rank]
        self._deferred.append((outgoing, [end for end in ends if end.receiver == self._world.rank]))
        if outgoing or not self._channel.checked:
            self.flush()

    def flush(self) -> None:
        """Post every transfer so far. This comes before any other communication."""
        while self._deferred:
            self._post(*self._deferred.popleft())

    def finish(self) -> None:
        self.flush()
        for batch in [*self._sending, *self._receiving]:
            batch.wait()
        self._sending.clear()
        self._receiving.clear()
        self._held.clear()

    def _post(self, outgoing: list[_End], incoming: list[_End]) -> None:
        batch, world = _Batch(), self._world
        payloads = [self._held.pop(end, (None, None))[0] for end in outgoing]  # None if this rank has failed.
        leaving = [self._describe(end, payload) for end, payload in zip(outgoing, payloads, strict=True)]
        if self._channel.checked:
            self._send_ahead(outgoing, leaving, batch)
            coming = self._receive_ahead(incoming)
        else:
            self._check_steady(outgoing, leaving)
            coming = [self._expected(end) for end in incoming]
        operations = []
        for end, payload, described in zip(outgoing, payloads, leaving, strict=True):
            if payload is not None and (header := self._header(end, described)):
                operations += self._operations(dist.isend, end.receiver, header, payload, batch)
        for end, described in zip(incoming, coming, strict=True):
            room = packing.room_for(header, world.device) if (header := self._header(end, described)) else None
            self._held[end] = room, batch
            if header and room:
                operations += self._operations(dist.irecv, end.sender, header, room, batch)
        if operations:
            batch.works += dist.batch_isend_irecv(operations)
        (self._sending if outgoing else self._receiving).append(batch)
        if len(self._sending) > _AHEAD:
            self._sending.popleft().wait()

    def _operations(self, kind: Any, peer: int, header: Header, payload: Payload, batch: _Batch) -> list[dist.P2POp]:
        """What is on the host of an accelerator's rank stays there, and is posted at once."""
        world, operations = self._world, []
        for described, tensor in zip(header.tensors, payload.tensors, strict=False):
            if isinstance(described, Dense) and tensor.numel():
                if described.on_host and world.device != CPU:
                    batch.tensors.append(data := described.bytes_of(tensor))
                    batch.works.append(kind(data, peer, world.control))
                else:
                    batch.tensors.append(data := move(described.bytes_of(tensor), world.device))
                    operations.append(dist.P2POp(kind, data, peer))
        return operations

    def _key(self, end: _End) -> Hashable:
        assert isinstance(end.message, Rows)
        return self._scope, end.message.key, end.gradient

    def _describe(self, end: _End, payload: Payload | None) -> int | Header:
        if payload is None:
            return _FAILED
        if not isinstance(end.message, Rows):
            return packing.header_of(payload)
        if not payload.tensors or (tensor := payload.tensors[0]) is None:
            return _ABSENT
        if tensor.layout is not torch.strided:
            payload.tensors[0] = tensor.to_dense()  # type: ignore[index]
        return _code(tensor.dtype, any(payload.differentiable))

    def _header(self, end: _End, described: int | Header) -> Header | None:
        if isinstance(described, Header):
            return described
        if described < 0:
            return None if described == _FAILED else Header(None, [None], [])
        assert isinstance(end.message, Rows)
        dense = Dense(end.message.shape, _DTYPES[described // 2], end.message.order)
        return Header(None, [dense], [bool(described % 2)])

    def _expected(self, end: _End) -> int:
        """As the latest checked run found it, or else as the proof has it."""
        if not isinstance(end.message, Rows):
            return _FAILED
        spec = end.message.spec
        proved = _code(spec.dtype, spec.requires_grad and not end.gradient)
        return self.known.get(self._key(end), _ABSENT if end.gradient and not spec.requires_grad else proved)

    def _check_steady(self, outgoing: list[_End], leaving: Sequence[int | Header]) -> None:
        for end, described in zip(outgoing, leaving, strict=True):
            if described != self._expected(end):
                what = f"the gradient of {end.message.name!r}" if end.gradient else repr(end.message.name)
                raise RuntimeError(f"{what} is not of the kind that it was in an earlier call of the same program.")

    def _send_ahead(self, outgoing: list[_End], leaving: Sequence[int | Header], batch: _Batch) -> None:
        """To each peer a code for each message, or the length of its header, and then those headers."""
        by_peer: dict[int, tuple[list[int], bytearray]] = {}
        for end, described in zip(outgoing, leaving, strict=True):
            numbers, headers = by_peer.setdefault(end.receiver, ([], bytearray()))
            if isinstance(described, Header):
                headers += (data := packing.dumps(described))
                numbers.append(len(data))
            else:
                numbers.append(described)
                if described != _FAILED:
                    self.sent[self._key(end)] = described
        for peer, (numbers, headers) in by_peer.items():
            tensors = [torch.tensor(numbers, device=CPU)]
            if headers:
                tensors.append(torch.frombuffer(headers, dtype=torch.uint8))
            batch.tensors += tensors
            batch.works += [dist.isend(tensor, peer, self._world.control) for tensor in tensors]

    def _receive_ahead(self, incoming: list[_End]) -> list[int | Header]:
        found: dict[_End, int | Header] = {}
        for peer in dict.fromkeys(end.sender for end in incoming):
            ends = [end for end in incoming if end.sender == peer]
            numbers = torch.tensor([self._expected(end) for end in ends], device=CPU)
            dist.recv(numbers, peer, self._world.control)
            found.update(zip(ends, numbers.tolist(), strict=True))
            lengths = {
                end: length
                for end, length in zip(ends, numbers.tolist(), strict=True)
                if not isinstance(end.message, Rows) and length != _FAILED
            }
            if lengths:
                data = torch.empty(sum(lengths.values()), dtype=torch.uint8, device=CPU)
                dist.recv(data, peer, self._world.control)
                for end, part in zip(lengths, data.split(list(lengths.values())), strict=True):
                    found[end] = pickle.loads(part.numpy().tobytes())
        return [found[end] for end in incoming]
