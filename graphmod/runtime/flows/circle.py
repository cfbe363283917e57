"""The shards of one micro-batch, where they swap values within a step."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from graphmod.analysis.forms import Cut
from graphmod.runtime.flows.post import Port
from graphmod.runtime.transfers import broadcast, move


class Circle:
    """One shard's view. `workers` are those of all the shards, among which this one is at `place`."""

    def __init__(self, port: Port, key: Hashable, workers: Sequence[int], place: int) -> None:
        self.port, self.workers, self.place = port, workers, place
        self._key, self._rounds = key, 0

    @property
    def failed(self) -> bool:
        return self.port.post.failed

    def aside(self) -> "Circle":
        """The same shards, for swaps in backward. It has no token, which would lead back to the autograd graph."""
        self._rounds += 1
        return Circle(Port(self.port.post), (self._key, self._rounds), self.workers, self.place)

    def swap(self, parts: Sequence[Any], likes: Sequence[Any] | None = None) -> list[Any]:
        """Give each shard its part, and return the part from each. Gradients go back the same way.

        `likes` are the shapes that are expected, where those differ from that of this shard's own part.
        """
        self._rounds += 1
        own = parts[self.place]
        for place, worker in enumerate(self.workers):
            if place != self.place:
                self.port.put((self._key, self._rounds, self.place, place), worker, parts[place])

        def take(place: int) -> Any:
            def like() -> Any:
                return own.new_zeros(likes[place]).requires_grad_(own.requires_grad) if likes else own

            return self.port.take((self._key, self._rounds, place, self.place), self.workers[place], like)

        return [own if place == self.place else take(place) for place in range(len(self.workers))]

    def exchange(self, worker: int, value: Any) -> list[Any]:
        return self.swap([value] * len(self.workers))

    def share(self, worker: int, tensor: torch.Tensor, number: int, cut: Cut) -> list[tuple[torch.Tensor, int]] | None:
        copies = broadcast(tensor, [tensor.device] * len(self.workers))
        posts = self.swap([(copy, number) for copy in copies])
        return [(move(copy, tensor.device), count) for copy, count in posts] if all(posts) else None
