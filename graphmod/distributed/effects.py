"""What whole nodes do to Python state on one rank, and doing the same on the others.

A counter, a cache, an activation that a hook keeps: all ranks then see what one process would. Every rank takes a
snapshot of the same code, so a thing is known everywhere by its name and its number among those of that name.
"""

import contextlib
import pickle
import types
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from graphmod import internals
from graphmod.devices import CPU
from graphmod.distributed import packing
from graphmod.distributed.drift import words_of
from graphmod.errors import GraphError
from graphmod.ir.steps import Step
from graphmod.tables import leaves, rebuild
from graphmod.tracing.saved import Layout, Saved, as_dict, is_same
from graphmod.tracing.snapshot import PARAMETRIZATIONS, Snapshot
from graphmod.tracing.specs import has_values, is_dense

Address = tuple[str, int]
_COMPARED = 1 << 16  # Elements, up to which every byte of a tensor is compared.
_MODULE, _TENSOR = "a module", "the tensor "


def snapshot_of(steps: Iterable[Step]) -> Snapshot:
    return Snapshot(leaves([(step.target, step.args, step.kwargs) for step in steps]))


def state_of(tensor: torch.Tensor) -> Any:
    """Differs once the tensor is changed. A weight may be too large to copy, and no version counts `.data` writes."""
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        return None
    if tensor.numel() <= _COMPARED:
        flat = tensor.to(CPU, copy=True).resolve_conj().flatten().contiguous()  # NumPy pins the size of what it sees.
        return tensor.shape, tensor.dtype, flat.view(torch.uint8).numpy().tobytes()
    words = words_of(tensor)  # Summed as they are, which takes no memory.
    sums = [part.sum(dtype=words.dtype).item() for part in (words, words[1::2], words[: len(words) // 3])]
    return tensor.shape, tensor.dtype, tensor.data_ptr(), sums


def _mark(tensor: torch.Tensor, touched: bool) -> Any:
    """As `state_of`. A large tensor that no node has `touched` may be a whole dataset, and is not read."""
    if touched or tensor.numel() <= _COMPARED or tensor.is_inference():
        return state_of(tensor), tensor.grad_fn
    return (tensor.data_ptr(), internals.version(tensor)), tensor.grad_fn


class _Change(NamedTuple):
    """Of a mapping: the keys that go, and the entries that come. Of all else: whether it `keeps` what it had."""

    removed: list[Any]
    added: list[Any]
    keeps: bool = True

    def applied(self, layout: Layout, items: list[Any]) -> list[Any]:
        if layout is not Layout.MAPPING:
            return [*items, *self.added] if self.keeps else list(self.added)
        kept = {key: value for key, value in as_dict(items).items() if key not in self.removed}
        return [part for pair in (kept | as_dict(self.added)).items() for part in pair]


class EffectReport(NamedTuple):
    """One rank's. `changes` are pickled, each with its turn and address, and name tensors that are to follow."""

    names: Counter[str]
    changes: list[tuple[int, Address, bytes]]
    tensors: int


class _Unresolved(Exception):
    pass


class Effects:
    """Of one run of a whole region. The model's own tensors, which `is_placed` tells, are the register's business."""

    def __init__(self, steps: Sequence[Step], is_placed: Callable[[Any], bool], clock: int) -> None:
        snapshot, self._is_placed, self._clock = snapshot_of(steps).with_generators(), is_placed, clock
        self._entries, self._names = snapshot.entries, Counter[str]()
        self.tensors = {id(each): each for _, each in snapshot.tensors if not is_placed(each)}
        named: list[tuple[str, Any]] = [(entry.name, entry) for entry in snapshot.entries]
        named += [(_TENSOR + name, tensor) for name, tensor in snapshot.tensors]
        self._things: dict[Address, Any] = {}
        for name, thing in [*named, *[(_MODULE, module) for module in snapshot.modules]]:
            self._things[name, self._names[name]] = thing
            self._names[name] += 1
        self._addresses = {id(thing): address for address, thing in self._things.items()}
        self._first = {entry: entry.items for entry in snapshot.entries}
        self._marks: dict[int, Any] | None = None
        self._own: list[tuple[int, Any, Any]] = []  # Each change with its turn, and the entry or tensor that it is of.
        self._read: set[int] = set()
        self._outgoing: list[torch.Tensor] = []
        self._touched: list[tuple[Saved, list[Any]]] = []  # With the items that it has gained.

    def address(self, tensor: torch.Tensor) -> Address:
        return self._addresses[id(tensor)]

    def find(self, address: Address, reports: Sequence[EffectReport]) -> Any:
        """All ranks get the same error."""
        if len({each.names[address[0]] for each in reports}) > 1:
            raise GraphError(
                f"{address[0]} takes part in a gradient, and is not alike on all ranks.\n"
                "  Run the code that sets it up, such as registering a hook, on every rank."
            )
        return self._things[address]

    def begin_stage(self) -> None:
        if self._marks is None:
            readable = [each for each in self.tensors.values() if is_dense(each) and has_values(each)]
            self._marks = {id(each): _mark(each, False) for each in readable}

    def touch(self, tensor: torch.Tensor) -> None:
        """A node is about to use it, and may write where no count shows it."""
        key = id(tensor)
        if self._marks and key in self._marks and key not in self._read and not isinstance(tensor, nn.Parameter):
            self._read.add(key)
            self._marks[key] = state_of(tensor), self._marks[key][1]

    def end_stage(self, turn: int) -> None:
        assert self._marks is not None
        renewed = set()  # What has gained a history in place is a new tensor to the other ranks.
        for key, before in self._marks.items():
            self._marks[key] = now = _mark(tensor := self.tensors[key], key in self._read)
            if now[1] is not before[1] and now[1] is not None:
                renewed.add(key)
            if now[0] != before[0]:
                self._own.append((turn, tensor, tensor.detach()))
        for entry in self._entries:
            if entry.name == PARAMETRIZATIONS:  # Its keys are one process's. Each rank computes its own again.
                entry.write(entry.items)
            elif entry.changed() or (renewed and not renewed.isdisjoint(map(id, entry.items))):
                old, entry.items = entry.items, entry.read()
                self._own.append((turn, entry, self._difference(entry, old, renewed)))
        for key in renewed:
            self.tensors.pop(key), self._marks.pop(key)

    def report(self) -> EffectReport:
        """If some change cannot be sent, as a new hook cannot, the flags that go with it stay here too."""
        packed = [(turn, self._addresses[id(thing)], self._pack(thing, change)) for turn, thing, change in self._own]
        whole = all(each for *_, each in packed)
        changes = [(turn, address, each[0]) for turn, address, each in packed if each and (whole or each[1])]
        return EffectReport(self._names, changes, len(self._outgoing))

    def kept(self) -> list[Any]:
        return [change for _, _, change in self._own]

    @property
    def outgoing(self) -> list[torch.Tensor]:
        return [each if self.is_fresh(each) else each.detach() for each in self._outgoing]

    def is_fresh(self, tensor: torch.Tensor) -> bool:
        """Whether the present call has computed it with a history."""
        return tensor.grad_fn is not None and not internals.is_older(tensor.grad_fn, self._clock)

    def apply(self, reports: Sequence[EffectReport], tensors: Mapping[int, list[torch.Tensor]], rank: int) -> None:
        """Make the other ranks' changes here, in their turn among this rank's own."""
        theirs: list[tuple[int, Any, Any]] = []
        for other, report in enumerate(reports):
            for turn, address, data in report.changes if other != rank else ():
                with contextlib.suppress(_Unresolved):  # What only that rank has, such as its log, stays there.
                    thing = self._resolve(address, report)
                    theirs.append((turn, thing, self._unpack(data, report, tensors.get(other, []))))
        foreign, latest = {id(thing) for _, thing, _ in theirs}, dict[Saved, list[Any]]()
        for _, thing, change in sorted([*self._own, *theirs], key=lambda each: each[0]):
            if isinstance(thing, Saved) and change:
                self._touched.append((thing, change.added))
                if id(thing) in foreign:
                    latest[thing] = change.applied(thing.layout, latest.get(thing, self._first[thing]))
            elif isinstance(thing, torch.Tensor) and id(thing) in foreign:
                _overwrite(thing, change)
        for entry, items in latest.items():
            entry.write(items)

    def relink(self, linked: Mapping[int, torch.Tensor]) -> None:
        """Put other tensors in the place of those that were kept, by their ids."""
        seen: dict[int, Any] = {}
        for entry, added in self._touched:
            new, items = set(map(id, added)), entry.read()
            swapped = [_swapped(item, linked, seen) if id(item) in new else item for item in items]
            if any(a is not b for a, b in zip(swapped, items, strict=True)):
                entry.write(swapped)

    def _difference(self, entry: Saved, old: list[Any], renewed: set[int]) -> _Change | None:
        def stays(before: Any, now: Any) -> bool:
            return (is_same(before, now) and id(now) not in renewed) or self._is_placed(before)

        if entry.layout is Layout.PRIVATE:
            return None
        if entry.layout is Layout.MAPPING:
            before, now = as_dict(old), as_dict(entry.items)
            added = [pair for pair in now.items() if pair[0] not in before or not stays(before[pair[0]], pair[1])]
            return _Change([key for key in before if key not in now], [part for pair in added for part in pair])
        grown = entry.layout is Layout.COLLECTION and len(old) < len(entry.items) and all(map(stays, old, entry.items))
        return _Change([], entry.items[len(old) :]) if grown else _Change([], entry.items, keeps=False)

    def _pack(self, thing: Any, change: Any) -> tuple[bytes, bool] | None:
        """With whether it holds a tensor. None if it holds anything but data."""
        tensors: list[torch.Tensor] = []

        def reference(item: Any) -> Any:
            if isinstance(item, nn.Module) or id(item) in self.tensors or self._is_placed(item):
                return self._addresses[id(item)]
            if not isinstance(item, torch.Tensor):
                return None
            if item.is_leaf and item.requires_grad:
                raise TypeError
            tensors.append(item)
            if not any(item is each for each in self._outgoing):
                self._outgoing.append(item)
            return next(place for place, each in enumerate(self._outgoing) if each is item)

        try:
            data = packing.dumps_with(change, reference)
        except (pickle.PicklingError, AttributeError, KeyError, TypeError, RuntimeError, ValueError):
            if kept := [each for each in leaves(change, torch.Tensor) if self.is_fresh(each)]:
                raise GraphError(
                    f"a node keeps a tensor of shape {list(kept[0].shape)} in {thing.name}, beside something that"
                    " cannot be sent to the other ranks.\n  Keep it in a list of its own, or return it."
                ) from None
            return None
        return None if change is None else (data, bool(tensors))

    def _unpack(self, data: bytes, report: EffectReport, tensors: list[torch.Tensor]) -> Any:
        def resolve(reference: Any) -> Any:
            return tensors[reference] if isinstance(reference, int) else self._resolve(reference, report)

        return packing.loads_with(data, resolve)

    def _resolve(self, address: Address, report: EffectReport) -> Any:
        if report.names[address[0]] != self._names[address[0]]:
            raise _Unresolved
        return self._things[address]


def _overwrite(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if (tensor.shape, tensor.dtype) == (value.shape, value.dtype):
        tensor.data.copy_(value)
    else:
        tensor.data = value.to(tensor.device)


def _swapped(value: Any, linked: Mapping[int, torch.Tensor], seen: dict[int, Any]) -> Any:
    """Containers and objects are changed in place, since others may refer to them."""
    if isinstance(value, torch.Tensor):
        return linked.get(id(value), value)
    if isinstance(value, tuple):
        items = [_swapped(item, linked, seen) for item in value]
        return rebuild(value, items) if any(a is not b for a, b in zip(items, value, strict=True)) else value
    if id(value) in seen or isinstance(value, nn.Module | type | types.ModuleType | types.FunctionType):
        return value
    seen[id(value)] = value
    if isinstance(value, list | dict):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            if (item := _swapped(value[key], linked, seen)) is not value[key]:
                value[key] = item
    if hasattr(value, "__dict__"):
        _swapped(vars(value), linked, seen)
    return value
