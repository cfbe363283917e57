"""The order of passes where a worker has several chunks of the model, or where backward is split in two.

It is made for workers with equal shares of the work, whose chunks are equal, and for a backward that takes twice as
long as forward. So it depends on nothing that is measured. At every moment each free worker starts the most urgent pass
that is ready, and for which it has room. With two workers and four micro-batches, zero-bubble is:

    worker 0   F0 F1 F2 f0 b0 w0 f1 b1 w1 B0 W0 F3 f2 b2 w2 B1 W1 f3 b3 B2 w3 W2 B3 W3
    worker 1      F0--- F1--- B0--- W0--- F2--- B1--- W1--- F3--- B2--- B3--- W2--- W3---

Worker 0 has the first chunk and the last (in small letters). The two at the tip of the V are one, twice as long.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

FORWARD, BACKWARD, WEIGHTS = range(3)
# What waits for a weight half is each layer's input and its result's gradient: at worst twice what forward had kept.
_WAITING = 2


class Chunk(NamedTuple):
    """Stages of the same workers that run one after another. `needs` are earlier chunks."""

    workers: tuple[int, ...]
    needs: frozenset[int]


class Turn(NamedTuple):
    kind: int
    chunk: int
    microbatch: int


class _Board:
    """Time and memory are in the same unit: a chunk's forward pass takes its `size`, and keeps as much."""

    def __init__(self, chunks: Sequence[Chunk], microbatches: int, split: bool) -> None:
        self.chunks, self.microbatches, self.split = chunks, microbatches, split
        seats: defaultdict[int, list[int]] = defaultdict(list)
        self.readers: list[list[int]] = [[] for _ in chunks]
        for index, chunk in enumerate(chunks):
            for worker in chunk.workers:
                seats[worker].append(index)
            for need in chunk.needs:
                self.readers[need].append(index)
        # Workers with the same chunks do the same, so each is known by its chunks.
        self.hosts = [{tuple(seats[worker]) for worker in chunk.workers} for chunk in chunks]
        self.share = math.lcm(*map(len, seats.values()))
        self.sizes = [self.share // max(map(len, hosts)) for hosts in self.hosts]
        self.ahead = list(self.sizes)  # From the start of a chunk to the end, on the longest way.
        for index in reversed(range(len(chunks))):
            self.ahead[index] += max((self.ahead[reader] for reader in self.readers[index]), default=0)
        self.room = max(self.share, *self.ahead)  # What one-forward-one-backward holds on its first worker.
        self.ends = [index for index, readers in enumerate(self.readers) if not readers]
        self.done = [[0] * len(chunks) for _ in (FORWARD, BACKWARD, WEIGHTS)]

    def ready(self, index: int) -> Iterator[Turn]:
        """The oldest micro-batch can always go on, if need be after some weight halves. So every pass gets its turn."""
        forward, backward, weights = self.done
        batch = forward[index]
        if batch < self.microbatches and all(forward[need] > batch for need in self.chunks[index].needs):
            early = (batch - backward[index]) * self.share >= 2 * self.ahead[index]
            roomy = not early and all(self._fits_forward(index, host) for host in self.hosts[index])
            if roomy or (not self._waits(index) and batch == min(backward)):
                yield Turn(FORWARD, index, batch)
        batch = backward[index]
        # Backward starts after all of a micro-batch's forward, so that the loss is known when a gradient is complete.
        before = [backward[reader] for reader in self.readers[index]] or [forward[end] for end in self.ends]
        if min(before) > batch:
            more = (_WAITING - 1) * self.sizes[index]
            if not self._waits(index) or all(self._held(host) + more <= self.room for host in self.hosts[index]):
                yield Turn(BACKWARD, index, batch)
        if weights[index] < backward[index]:
            yield Turn(WEIGHTS, index, weights[index])

    def urgency(self, turn: Turn) -> tuple[int, int, int]:
        """Forward comes first, as far as there is room. Weight halves fill the gaps."""
        ahead = self.ahead[turn.chunk]
        if not self.split:
            return turn.kind, ahead, turn.microbatch
        return turn.kind, turn.microbatch * self.share + (-ahead if turn.kind == FORWARD else ahead), turn.chunk

    def duration(self, turn: Turn) -> int:
        return self.sizes[turn.chunk] * (2 if turn.kind == BACKWARD and not self.split else 1)

    def finish(self, turn: Turn) -> None:
        self.done[turn.kind][turn.chunk] += 1
        if turn.kind == BACKWARD and not self.split:
            self.done[WEIGHTS][turn.chunk] += 1

    def _held(self, host: tuple[int, ...]) -> int:
        forward, backward, weights = self.done
        return sum(
            self.sizes[at] * (forward[at] - backward[at] + _WAITING * (backward[at] - weights[at])) for at in host
        )

    def _waits(self, index: int) -> bool:
        """Whether a worker of this chunk could make room by running a weight half."""
        _, backward, weights = self.done
        return any(backward[at] > weights[at] for host in self.hosts[index] for at in host)

    def _fits_forward(self, index: int, host: tuple[int, ...]) -> bool:
        """Room is kept for one micro-batch in each later chunk."""
        forward, backward, _ = self.done
        kept = sum(self.sizes[at] for at in host if at > index and forward[at] == backward[at])
        return self._held(host) + self.sizes[index] + kept <= self.room


@functools.lru_cache(maxsize=32)
def order_turns(chunks: tuple[Chunk, ...], microbatches: int, *, split: bool) -> tuple[tuple[Turn, ...], ...]:
    """All turns, in groups that end at the same moment. With `split`, backward leaves the weights for later."""
    board, groups = _Board(chunks, microbatches, split), list[tuple[Turn, ...]]()
    running: defaultdict[int, list[Turn]] = defaultdict(list)  # By the moment at which they end.
    now, busy = 0, set[tuple[int, ...]]()
    while True:
        free = [index for index, hosts in enumerate(board.hosts) if busy.isdisjoint(hosts)]
        for turn in sorted((turn for index in free for turn in board.ready(index)), key=board.urgency):
            if busy.isdisjoint(board.hosts[turn.chunk]):
                busy |= board.hosts[turn.chunk]
                running[now + board.duration(turn)].append(turn)
        if not running:
            return tuple(groups)
        now = min(running)
        groups.append(tuple(running.pop(now)))
        for turn in groups[-1]:
            board.finish(turn)
            busy -= board.hosts[turn.chunk]
