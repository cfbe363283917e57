"""Noticing that ranks were given different values for the same call, or hold different weights.

The host never waits for a device to do so.
"""

import collections
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from graphmod import internals
from graphmod.devices import CPU
from graphmod.distributed.drift import MODULUS, Drift
from graphmod.errors import PlanError
from graphmod.sharding.transfers import ready_event

SLOTS = 6  # Further inputs share them.
_SAMPLE = 1024  # Elements of each input that are compared.
_REMEMBERED = 16  # Calls.
_CURES = (
    "What is computed around the model must be the same on every rank: use the whole batch, and one seed.",
    "A plain tensor means the whole batch, the same on every rank: seed the ranks alike, leave out DistributedSampler,"
    " or use model.loader.",
)
Named = Sequence[tuple[str, torch.Tensor | float]]


@functools.lru_cache(maxsize=256)
def _weights(length: int, device: torch.device) -> torch.Tensor:
    return torch.arange(length, dtype=torch.float64, device=device).sin().add(2)


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """A weighted sum of some elements, and the size of its terms. Inputs may differ between ranks by rounding."""
    sample = (tensor.detach() if tensor.requires_grad else tensor).reshape(-1)
    if (length := tensor.numel()) > _SAMPLE:
        sample = sample[:: (length // _SAMPLE) | 1]
    weights = _weights(sample.numel(), tensor.device)
    if not (sample.is_floating_point() or sample.is_complex()):
        return weights.dot(sample.double())
    terms = (sample.real + sample.imag if sample.is_complex() else sample).nan_to_num(0, 0, 0) * weights
    return torch.stack([terms.sum(), torch.linalg.vector_norm(terms)])


def _listed(sums: torch.Tensor) -> list[float]:
    return sums.tolist() if sums.dim() else [sums.item()]


def _is_comparable(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


class _Pending(NamedTuple):
    number: int
    sums: list[list[float] | torch.Tensor]  # A tensor is being copied to the host.
    events: list[torch.Event]


class Checksums:
    """Of the calls of one model, which all ranks number alike."""

    def __init__(self, drift: Drift) -> None:
        self._drift, self._number, self._turn = drift, 0, 0
        self._totals: dict[int, list[tuple[float, float]]] = {}  # For each call, the checksums of the weights so far.
        self._pending: collections.deque[_Pending] = collections.deque(maxlen=_REMEMBERED)
        self._names: dict[int, list[str]] = {}
        self._seen: dict[int, tuple[int, list[float]]] = {}  # For each call, the first rank heard from and its numbers.

    def take(self, values: Named, *, now: bool, weights: bool) -> list[float]:
        """The numbers for a vote. Unless they are wanted `now`, those of an accelerator go with a later call's vote."""
        self._number += 1
        self._names[self._number] = [name for name, _ in values]
        self._names.pop(self._number - 2 * _REMEMBERED, None)
        self._seen.pop(self._number - 2 * _REMEMBERED, None)
        self._totals.pop(self._number - 2 * _REMEMBERED, None)
        self._turn += weights
        own = _Pending(self._number, [], [])
        with internals.no_function_modes():
            for value in [*(self._drift.checksums(self._turn) if weights else (0, 0)), *[value for _, value in values]]:
                if not isinstance(value, torch.Tensor):
                    own.sums.append([value, abs(value)])
                elif not _is_comparable(value):
                    own.sums.append([0.0])
                elif now or value.is_cpu:
                    own.sums.append(_listed(_checksum(value)))
                else:
                    own.sums.append(_checksum(value).to(CPU, non_blocking=True))
                    own.events.append(ready_event(value))  # type: ignore[arg-type]
        if not own.events:
            return self._numbers(own)
        ready = self._pending and all(event.query() for event in self._pending[0].events)
        numbers = self._numbers(self._pending.popleft()) if ready else []
        self._pending.append(own)
        return numbers

    def compare(self, votes: Sequence[Sequence[float]]) -> None:
        """Raise if two ranks have had different values for a call. All ranks see the same votes, and so all raise."""
        drifted = False
        for rank, vote in enumerate(votes):
            number, everyones, partial, *numbers = vote[: 3 + 2 * SLOTS]
            if number:
                (total := self._totals.setdefault(int(number), [])).append((everyones, partial))
                if len(total) == len(votes):
                    common, others = zip(*total, strict=True)
                    drifted |= len(set(common)) > 1 or sum(others) % MODULUS != 0
            first, expected = self._seen.setdefault(int(number), (rank, numbers)) if number else (rank, numbers)
            for slot in range(SLOTS) if numbers != expected else ():
                one, size, other = expected[2 * slot], expected[2 * slot + 1], numbers[2 * slot]
                if not math.isclose(one, other, rel_tol=1e-12, abs_tol=1e-4 * size):
                    names = " or ".join(self._names.get(int(number), [])[slot::SLOTS]) or "an input"
                    when = "have" if number == self._number else "had, in an earlier call,"
                    cure = _CURES[names.startswith("input")]
                    raise PlanError(f"ranks {first} and {rank} {when} different values for {names}.\n  {cure}")
        if drifted:
            self._drift.compare()

    def restart(self) -> None:
        """After an error, at which ranks may have counted different numbers of calls."""
        self._number = self._turn = 0
        self._totals.clear()
        self._pending.clear()
        self._seen.clear()

    @staticmethod
    def _numbers(pending: _Pending) -> list[float]:
        numbers = [0.0] * (2 * SLOTS)
        everyones, partial, *sums = [_listed(each) if isinstance(each, torch.Tensor) else each for each in pending.sums]
        for place, each in enumerate(sums):
            for offset, number in enumerate(each):
                numbers[2 * (place % SLOTS) + offset] += number * (1 + place // SLOTS)
        return [pending.number, everyones[0], partial[0], *numbers]
