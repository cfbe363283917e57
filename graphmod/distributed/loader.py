"""`model.loader`: the same batches under every plan, of which each rank reads only its own rows."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils import data

from graphmod.devices import CPU
from graphmod.distributed import batches
from graphmod.distributed.launch.settings import RandomState
from graphmod.distributed.votes import all_gather_values, barrier, together
from graphmod.distributed.world import World
from graphmod.errors import count, describe
from graphmod.tracing.specs import Partition

_VERSION = 1
Order = list[tuple[Any, int]]  # The index of each sample, and the seed of what it draws.


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % (1 << 32))


@contextmanager
def _borrowed_generators() -> Iterator[None]:
    state = RandomState.capture()
    try:
        yield
    finally:
        state.restore()


def _unchanged(value: Any) -> Any:
    return value


class _Reader(data.Dataset[Any]):
    """Reads one rank's part of a batch. What a sample draws does not depend on who reads it, or shift other draws."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None) -> None:
        self.dataset, self.collate = dataset, collate

    def __getitem__(self, request: tuple[Order, int]) -> Any:
        (order, seed), samples = request, []
        draws = type(self.dataset) is not data.TensorDataset
        with _borrowed_generators():
            for index, own_seed in order:
                if draws:
                    _seed(own_seed)
                samples.append(self.dataset[index])
            if self.collate is None:
                return samples
            _seed(seed)
            return self.collate(samples) if samples else None


class Loader:
    """Batches of a dataset, as `model.loader` returns them. It takes the options of PyTorch's `DataLoader`.

    `batch_size` is that of the whole batch. One seed gives the same batches under every plan. `state_dict` holds the
    position in the epoch, so a loader that is saved in a checkpoint goes on where it stopped.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        world: World | None,
        partition_of: Callable[[int], Partition] | None,
        /,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        generator: torch.Generator | None = None,
        **options: Any,
    ) -> None:
        if isinstance(dataset, data.DataLoader | Loader):
            raise TypeError("model.loader takes a dataset, not a loader. Pass loader.dataset.")
        self._streamed = isinstance(dataset, data.IterableDataset)
        if not self._streamed and not hasattr(dataset, "__getitem__"):
            raise TypeError(f"model.loader takes a dataset, not {describe(dataset)}.")
        if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
            raise ValueError(f"batch_size is the number of rows in a whole batch, at least 1, not {batch_size!r}.")
        if isinstance(getattr(batch_sampler, "sampler", sampler), data.DistributedSampler):
            raise ValueError("model.loader spreads each batch over the ranks itself. Leave out DistributedSampler.")
        if not options.get("in_order", True):
            raise ValueError("model.loader keeps batches in order, so that all ranks have the same one.")
        self.dataset, self.batch_size = dataset, batch_size
        self._world, self._partition_of, self._generator, self._collate = world, partition_of, generator, collate_fn
        self._seed: int | None = None  # That of the epoch under way.
        self._position, self._resuming = 0, False
        self._workers = torch.Generator()
        self._requests: list[tuple[Order, int]] = []
        self._plain = data.DataLoader(  # It checks the options, orders the samples, and reads a stream.
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            collate_fn=collate_fn,
            drop_last=drop_last,
            generator=self._workers,
            **options,
        )
        collate = None if collate_fn and world else collate_fn or data.default_collate
        self._reading = data.DataLoader(
            _Reader(dataset, collate),
            None,
            sampler=self._requests,
            collate_fn=_unchanged,
            generator=self._workers,
            **options,
        )

    def __len__(self) -> int:
        return len(self._plain)

    def __iter__(self) -> Iterator[Any]:
        if not self._resuming or self._seed is None:
            self._seed = self._agree(int(torch.randint(1 << 62, (), generator=self._generator, device=CPU)))
            self._position = 0
        self._resuming = False
        return self._epoch(self._seed, self._position)

    def _agree(self, value: Any) -> Any:
        """Rank 0's value."""
        if self._world is None:
            return value
        barrier(self._world, "going through model.loader")
        return self._world.broadcast_object(value)

    def _together(self) -> AbstractContextManager[None]:
        """A sample that cannot be read is an error on every rank."""
        return together(self._world) if self._world else nullcontext()

    def _epoch(self, seed: int, start: int) -> Iterator[Any]:
        self._workers.manual_seed(seed)
        found = self._stream(seed, start) if self._streamed else self._read(seed, start)
        for self._position, batch in enumerate(found, start + 1):
            yield batch
        self._seed, self._position = None, 0

    def _stream(self, seed: int, start: int) -> Iterator[Any]:
        """A stream cannot be read in parts. Rank 0 reads it, and sends each batch to the others."""
        reads = self._world is None or self._world.rank == 0
        source = iter(self._plain if reads else ())
        for number in itertools.count():
            with self._together(), _borrowed_generators():
                _seed(hash((seed, number)) % (1 << 62))
                found = list(itertools.islice(source, 1))
            if number >= start:
                if not (found := self._agree(found)):
                    return
                yield found[0]

    def _read(self, seed: int, start: int) -> Iterator[Any]:
        world, sampler = self._world, self._plain.batch_sampler
        assert sampler is not None
        with _borrowed_generators():
            _seed(seed)
            indices = self._agree([list(batch) for batch in sampler])
        partitions = {rows: self._partition_of(rows) for rows in set(map(len, indices))} if self._partition_of else {}
        requests = []
        for number, batch in enumerate(indices[start:], start):
            rows = _own_rows(partitions[len(batch)], world) if world else range(len(batch))
            order = [(batch[row], hash((seed, number, row)) % (1 << 62)) for row in rows]
            requests.append((order, hash((seed, number)) % (1 << 62)))
        self._requests[:] = requests
        parts = iter(self._reading)
        for batch, (_, batch_seed) in zip(indices[start:], requests, strict=True):
            with self._together():
                own = next(parts)
            if world is None:
                yield own
            elif self._collate is None:
                yield batches.assemble(own, partitions[len(batch)], world)
            else:
                yield self._collated(own, partitions[len(batch)], batch_seed, world)

    def _collated(self, own: list[Any], partition: Partition, seed: int, world: World) -> Any:
        """A user's function may pad or mix samples, so it is given all of them, with the same seed on every rank."""
        assert self._collate
        shards = batches.in_order(all_gather_values(world, batches.READING, own), partition)
        with _borrowed_generators():
            _seed(seed)
            return self._collate([sample for shard in shards for sample in shard])

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            "data": self._account(),
            "seed": self._seed,
            "position": self._position,
            "generator": None if self._generator is None else self._generator.get_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass over the loader finishes the epoch that was under way."""
        if state.get("version") != _VERSION:
            raise ValueError(f"this is not the state of a loader in format version {_VERSION}.")
        if state["seed"] is not None and state["data"] != self._account():
            raise ValueError(f"the loader stopped in an epoch of {state['data']}, and now has {self._account()}.")
        if self._generator is not None and state["generator"] is not None:
            self._generator.set_state(state["generator"])
        self._seed, self._position, self._resuming = state["seed"], state["position"], True

    def _account(self) -> str:
        samples = count(len(self.dataset), "sample") if hasattr(self.dataset, "__len__") else "a stream"
        return f"{samples} in batches of {self.batch_size}"


def _own_rows(partition: Partition, world: World) -> list[int]:
    ends = itertools.accumulate(partition.sizes)
    shards = zip(partition.workers, partition.sizes, ends, strict=True)
    return [row for rank, size, end in shards if rank == world.rank for row in range(end - size, end)]
