"""Values for tensors that are stored in files or were declared on the meta device. Each rank makes just its share.

Initial values come from the modules' initialisers, and one seed gives the same under every plan. One that only fills
its tensors is recorded. Any other is really run, with the tensors that it reaches whole on the host for the moment.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from graphmod import internals
from graphmod.devices import CPU
from graphmod.distributed import fills
from graphmod.distributed.slots import Slots, find_slots, replaced
from graphmod.errors import PlanError
from graphmod.pretrained.initialisers import Initialiser, constructed, initialisers, mark_initialised
from graphmod.pretrained.stored import Stored
from graphmod.sharding.holdings import Share
from graphmod.tables import leaves

Write = Callable[[torch.Tensor, Share], Any]  # Writes over a share of a tensor's values, or over some of its rows.


def _like(slots: Slots) -> torch.Tensor:
    return torch.empty_like(slots.tensor.detach(), device="meta")


class _Touches(TorchFunctionMode):
    def __init__(self) -> None:
        self.seen: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.update(map(id, leaves((args, kwargs), torch.Tensor)))
        return function(*args, **(kwargs or {}))


@dataclass(eq=False)
class _Task:
    initialiser: Initialiser
    inside: list[Slots]
    owned: set[Slots]  # Those that it is to set. A tied tensor belongs to the first module that has it.
    reached: list[Slots]
    fills: "list[fills.Fill] | None" = None  # None if it must really be run.

    @contextlib.contextmanager
    def on_meta(self) -> Iterator[dict[Slots, torch.Tensor]]:
        """Keep the initialiser from the module's own tensors."""
        standins = {slots: slots.dressed(_like(slots)) for slots in self.inside}
        for slots in standins.keys() - self.owned:
            mark_initialised(standins[slots])
        with replaced(standins.items()):
            yield standins

    def study(self) -> None:
        if self.initialiser.narrow:
            with self.on_meta() as standins, contextlib.suppress(Exception):  # If it needs values, it may reach any.
                with _Touches() as touches:
                    self.initialiser.run()
                untouched = {id(each) for each in standins.values()} - touches.seen
                self.reached = [slots for slots in self.inside if id(slots.get()) not in untouched]
        self.owned &= set(self.reached)
        if self.owned and not self.initialiser.base:
            with self.on_meta():
                self.fills = fills.record(self.initialiser.run, self.reached)

    def really_run(self, writes: Mapping[Slots, list[Write]]) -> Iterator[tuple[Slots, torch.Tensor | None]]:
        """The tensors that it changes, with None for one that it leaves without values."""
        given = {slots: slots.dressed(_written(_blank(slots), Share(), writes[slots])) for slots in self.reached}
        versions = {slots: internals.version(each) for slots, each in given.items()}
        for slots in given.keys() - self.owned:
            mark_initialised(given[slots])
        with self.on_meta(), replaced(given.items()):
            self.initialiser.run()
            values = {slots: slots.get() for slots in self.owned}
        for slots, value in values.items():
            if value is None or value.is_meta or value.shape != slots.tensor.shape or value.isnan().any():
                yield slots, None
            elif value is not given[slots] or internals.version(value) != versions[slots] or not _is_blank(value):
                yield slots, value.detach()


def _tasks(root: nn.Module, tensors: Sequence[Slots], wanted: Mapping[Slots, Any], stored: Stored) -> Iterator[_Task]:
    held: dict[nn.Module, list[Slots]] = {}
    for slots in tensors:
        for holder, _ in slots.places:
            held.setdefault(holder, []).append(slots)
    for initialiser in initialisers(root):
        modules = dict.fromkeys(initialiser.module.modules())
        inside = list(dict.fromkeys(slots for each in modules for slots in held.get(each, ())))
        owned = {slots for slots in inside if slots in wanted and slots.places[0][0] in modules}
        base = set(map(id, initialiser.base))
        owned = {slots for slots in owned if slots.tensor not in stored or id(slots.tensor) in base}
        if owned:
            (task := _Task(initialiser, inside, owned, inside)).study()
            if task.owned:
                yield task


def _mark(tensor: torch.Tensor) -> float:
    """A value that shows whether anything has been written over it."""
    return math.nan if tensor.is_floating_point() or tensor.is_complex() else 113


def _blank(slots: Slots) -> torch.Tensor:
    return torch.full(slots.tensor.shape, _mark(slots.tensor), dtype=slots.tensor.dtype, device=CPU)


def _is_blank(value: torch.Tensor) -> bool:
    return bool((value == value.new_full((), _mark(value))).all())


def _written(data: torch.Tensor, share: Share, writes: Sequence[Write]) -> torch.Tensor:
    for write in writes:
        write(data, share)
    return data


def _copy(values: torch.Tensor, data: torch.Tensor, share: Share) -> None:
    """`values` are the whole tensor's, or already the share's."""
    data.copy_(values if values.shape == data.shape else share.of(values))


def _read(stored: Stored, slots: Slots, data: torch.Tensor, share: Share) -> None:
    stored.read(slots.tensor, data, share)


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


def initial_values(
    root: nn.Module,
    tensors: Sequence[Slots],
    shares: Mapping[Slots, Share | None],
    stored: Stored,
    seed: int,
    devices: Mapping[Slots, torch.device],
) -> dict[Slots, torch.Tensor]:
    """This rank's share of each tensor in `shares`. The module stays as it is."""
    writes: dict[Slots, list[Write]] = {
        slots: [functools.partial(_read, stored, slots)] if slots.tensor in stored else [] for slots in tensors
    }
    done = {slots for slots in shares if writes[slots] or not slots.tensor.numel()}
    with _borrowed_generator():
        tasks = list(_tasks(root, tensors, shares, stored))
        last_reader = {slots: task for task in tasks if task.fills is None for slots in task.reached}
        for number, task in enumerate(tasks):
            for place, fill in enumerate(task.fills or ()):
                if fill.slots in task.owned:
                    if len(fill.rows) == fills.row_count(fill.slots.tensor):
                        done.add(fill.slots)
                        writes[fill.slots] = []
                    writes[fill.slots].append(functools.partial(fill.apply, seed=hash((seed, number, place))))
            if task.fills is None:
                torch.default_generator.manual_seed(hash((seed, number)))
                for slots, values in task.really_run(writes):
                    if values is None:
                        done.discard(slots)
                        continue
                    if last_reader[slots] is task:
                        share = shares[slots]
                        values = share.of(values).to(devices[slots], copy=True) if share else torch.empty(0)
                    done.add(slots)
                    writes[slots] = [functools.partial(_copy, values)]
        missing = {id(slots.tensor): slots for slots in shares if slots not in done}
        torch.default_generator.manual_seed(seed)
        for key, values in constructed(root, missing).items() if missing else ():
            writes[missing.pop(key)] = [functools.partial(_copy, values)]
        if missing:
            raise _refusal(next(iter(missing.values())))
        return {
            slots: _written(torch.empty_like(share.of(_like(slots)), device=devices[slots]), share, writes.pop(slots))
            for slots, share in shares.items()
            if share
        }


def seed_for(tensors: Sequence[Slots], stored: Stored) -> int:
    """Loading alone leaves the generator as it was."""
    return 0 if all(slots.tensor in stored for slots in tensors) else int(torch.randint(1 << 62, (), device=CPU))


def materialise(
    module: nn.Module, stored: Stored | None = None, owners: Sequence[tuple[nn.Module, torch.device]] = ()
) -> None:
    """Give every tensor that is stored or on the meta device its values, in this one process."""
    tensors, stored, homes = find_slots(module), stored or Stored(module), dict(owners)
    if shares := {slots: Share() for slots in tensors if slots.tensor.is_meta or slots.tensor in stored}:
        devices = {slots: homes.get(slots.places[0][0], CPU) if slots.tensor.is_meta else CPU for slots in shares}
        with torch.inference_mode(False), torch.no_grad():
            seed = seed_for(list(shares), stored)
            for slots, value in initial_values(module, tensors, shares, stored, seed, devices).items():
                if slots.tensor.is_meta:
                    slots.fill(value)
                else:
                    slots.tensor.copy_(value)
