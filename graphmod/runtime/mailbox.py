"""Messages and collectives between the threads of one process."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from graphmod.sharding.buckets import fan_out
from graphmod.sharding.collectives import Abandoned, Diverged, Group
from graphmod.sharding.transfers import move


class Mailbox:
    """Each key is put once and taken once."""

    def __init__(self) -> None:
        self.failed = False
        self._held: dict[Hashable, Any] = {}
        self._changed = threading.Condition()

    def put(self, key: Hashable, value: Any) -> None:
        with self._changed:
            self._held[key] = value
            self._changed.notify_all()

    def take(self, key: Hashable) -> Any:
        with self._changed:
            while key not in self._held:
                if self.failed:
                    raise Abandoned
                self._changed.wait()
            return self._held.pop(key)

    def fail(self) -> None:
        with self._changed:
            self.failed = True
            self._changed.notify_all()

    def clear(self) -> None:
        self._held.clear()


class ThreadGroup(Group):
    shares_autograd = True

    def __init__(self, mailbox: Mailbox, during: Hashable, workers: tuple[int, ...], worker: int) -> None:
        self._mailbox, self._during, self._worker = mailbox, during, worker
        self.size, self.place = len(workers), workers.index(worker)
        self._subgroups: dict[tuple[int, ...], Group] = {}
        self._rounds = 0

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        parts = self._exchange(fan_out(tensor, self.size))
        if any(part is None or part.shape != tensor.shape for part in parts):
            raise Diverged
        return torch.stack([move(part, tensor.device) for part in parts])

    def swap(self, parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        same = all(part is parts[0] for part in parts)
        found = self._exchange(fan_out(parts[0], self.size) if same else list(parts))
        return [move(part, parts[0].device) for part in found]

    def barrier(self) -> None:
        if any(part is not None for part in self._exchange([None] * self.size)):
            raise Diverged

    def subgroup(self, workers: tuple[int, ...], *, apart: bool = False) -> Group:
        if workers not in self._subgroups:
            self._subgroups[workers] = ThreadGroup(self._mailbox, (self._during, workers), workers, self._worker)
        return self._subgroups[workers]

    def _exchange(self, parts: list[Any]) -> list[Any]:
        self._rounds += 1
        for place, part in enumerate(parts):
            self._mailbox.put((self._during, self._rounds, self.place, place), part)
        return [self._mailbox.take((self._during, self._rounds, place, self.place)) for place in range(self.size)]
