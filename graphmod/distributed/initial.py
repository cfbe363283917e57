"""Initial values for tensors that were declared on the meta device. One seed gives the same values under every plan.

They come from each module's `reset_parameters`, children first. One that only fills its tensors is recorded, and each
rank makes just its share. Any other is really run, with that module's tensors whole on the host for the moment.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.devices import CPU
from graphmod.distributed import fills
from graphmod.distributed.slots import Slots, find_slots, replaced
from graphmod.distributed.traffic import Share
from graphmod.errors import PlanError


@dataclass(eq=False)
class _Initialiser:
    run: Callable[[], Any]
    inside: set[nn.Module]
    module: nn.Module
    reached: list[Slots]
    owned: set[Slots]  # A tied tensor belongs to the first module that has it.


def _children_first(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    if module not in seen:
        seen.add(module)
        for child in module.children():
            yield from _children_first(child, seen)
        yield module


def _initialisers(root: nn.Module, tensors: Sequence[Slots], empty: Mapping[Slots, Any]) -> Iterator[_Initialiser]:
    held: dict[nn.Module, list[Slots]] = {}
    for slots in tensors:
        for holder, _ in slots.places:
            held.setdefault(holder, []).append(slots)
    for module in _children_first(root, set()):
        if run := internals.initialiser_of(module):
            inside = list(module.modules())
            reached = list(dict.fromkeys(slots for each in inside for slots in held.get(each, ())))
            if owned := {slots for slots in reached if slots in empty and slots.places[0][0] in inside}:
                yield _Initialiser(run, set(inside), module, reached, owned)


def _blank(slots: Slots) -> torch.Tensor:
    """A value that shows whether anything has been written over it."""
    tensor = slots.tensor
    mark = math.nan if tensor.is_floating_point() or tensor.is_complex() else 113
    return torch.full(tensor.shape, mark, dtype=tensor.dtype, device=CPU)


def _really_run(initialisers: Sequence[_Initialiser]) -> Iterator[tuple[Slots, torch.Tensor]]:
    """Run a module's initialiser, the last one, after those of its children. Gives the tensors that they set."""
    outer = initialisers[-1]
    blanks = {slots: slots.dressed(_blank(slots)) for slots in outer.reached}
    with replaced(blanks.items()):
        for each in initialisers:
            with replaced((slots, slots.dressed(_blank(slots))) for slots in each.reached if slots not in each.owned):
                each.run()
        values = {slots: slots.get() for slots in outer.reached if slots in outer.owned}
    for slots, value in values.items():
        if value is None or value.is_meta or value.shape != slots.tensor.shape or value.isnan().any():
            continue
        if value is not blanks[slots] or internals.version(value) or not torch.equal(value, _blank(slots)):
            yield slots, value.detach()


def _refusal(slots: Slots) -> PlanError:
    return PlanError(
        f"{slots.names[0]!r} was declared on the meta device, and nothing gives it initial values.\n"
        f"  Set all of it in a reset_parameters method of {type(slots.places[0][0]).__name__}, "
        "or declare that module outside torch.device('meta')."
    )


@contextlib.contextmanager
def _borrowed_generator() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.no_grad(), CPU:
        yield


def draw_seed() -> int:
    return int(torch.randint(1 << 62, (), device=CPU))


def initial_values(
    root: nn.Module, tensors: Sequence[Slots], shares: Mapping[Slots, Share | None], seed: int, device: torch.device
) -> dict[Slots, torch.Tensor]:
    """This rank's share of each tensor in `shares`. The module stays as it is."""
    with _borrowed_generator():
        initialisers = list(_initialisers(root, tensors, shares))
        recorded = {each: fills.record(each.run, each.reached) for each in initialisers}
        groups: dict[_Initialiser, list[_Initialiser]] = {}  # What is really run takes its children with it.
        for outer in reversed(initialisers):
            if outer in recorded and recorded[outer] is None:
                groups[outer] = [each for each in initialisers if each.module in outer.inside]
                recorded = {each: found for each, found in recorded.items() if each not in groups[outer]}
        values = {
            slots: torch.empty_like(share.of(slots.tensor.detach()), device=device)
            for slots, share in shares.items()
            if share
        }
        done = {slots for slots in shares if not slots.tensor.numel()}
        for number, each in enumerate(initialisers):
            if each in groups:
                torch.default_generator.manual_seed(hash((seed, number)))
                for slots, whole in _really_run(groups[each]):
                    done.add(slots)
                    if share := shares[slots]:
                        values[slots].copy_(share.of(whole))
            for place, fill in enumerate(recorded.get(each) or ()):
                if fill.slots in each.owned:
                    if len(fill.rows) == fills.row_count(fill.slots.tensor):
                        done.add(fill.slots)
                    if share := shares[fill.slots]:
                        fill.apply(values[fill.slots], share, hash((seed, number, place)))
    if missing := [slots for slots in shares if slots not in done]:
        raise _refusal(missing[0])
    return values


def materialise(module: nn.Module) -> None:
    """Give every tensor on the meta device its initial values, on the host of this one process."""
    tensors = find_slots(module)
    if shares := {slots: Share() for slots in tensors if slots.tensor.is_meta}:
        with torch.inference_mode(False):
            for slots, value in initial_values(module, tensors, shares, draw_seed(), CPU).items():
                slots.fill(value)
