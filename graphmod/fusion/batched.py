"""A block made ready for values of given shapes: what is stacked, each group's call, and what is taken apart again."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graphmod import internals
from graphmod.fusion import forms
from graphmod.fusion.blocks import Block, Group
from graphmod.fusion.reach import differentiated
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.tables import leaves
from graphmod.tracing.specs import memory_order

Order = tuple[int, ...] | None


class Unfit(Exception):
    """The block cannot be fused for these values."""


class Pack(NamedTuple):
    """The inputs at some places as one value: the input itself if there is one, else stacked, or joined by `sizes`.

    A lane's part of the gradient may become its `grad`. So unless that is `fresh`, it is copied: it may be broadcast
    over the lanes, or be another value's gradient too.
    """

    places: tuple[int, ...]
    sizes: tuple[int, ...] = ()
    fresh: bool = False

    def join(self, inputs: Sequence[Any]) -> Any:
        if len(self.places) == 1:
            return inputs[self.places[0]]
        tensors = list(map(inputs.__getitem__, self.places))
        if self.sizes:
            return torch.cat(tensors)
        if self.fresh:  # The view's backward lays all the gradients out as the weights are, at once.
            return torch.cat(tensors).view(len(tensors), *tensors[0].shape)
        stacked = torch.stack(tensors)
        if stacked.requires_grad:
            stacked.register_hook(_own)
        return stacked

    def split(self, grad: Tensor) -> Sequence[Tensor]:
        if len(self.places) == 1:
            return [grad]
        return self.lanes(grad.contiguous() if self.fresh else _copy(grad, None))

    def lanes(self, value: Tensor) -> Sequence[Tensor]:
        return value.split(self.sizes) if self.sizes else value.unbind()


def _own(grad: Tensor | None) -> Tensor | None:
    return None if grad is None else _copy(grad, None)


class _Call(NamedTuple):
    group: Group
    form: forms.Form
    sources: list[Pack | Group]
    stacked: list[bool]


class Outlet(NamedTuple):
    """A value of which the `lanes` are results, laid out in `order`. Without lanes it is one result."""

    source: Group | Step
    order: Order
    lanes: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()  # The lanes' widths along `dim`, where they differ.
    dim: int = 0

    def split(self, value: Tensor) -> Sequence[Tensor]:
        if not self.lanes:
            return [value]
        parts = value.split(self.sizes, self.dim) if self.sizes else value.unbind()
        return [parts[lane] for lane in self.lanes]

    def join(self, grads: Sequence[Tensor | None], value: Tensor) -> Tensor:
        """The gradient of the value. Lanes that have none count as zeros."""
        parts: list[Any] = list(grads)
        if not self.lanes:
            return parts[0]
        if len(parts) < len(self.sizes or value) or any(grad is None for grad in grads):
            zeros = torch.zeros_like(value)
            parts = list(zeros.split(self.sizes, self.dim) if self.sizes else zeros.unbind())
            for lane, grad in zip(self.lanes, grads, strict=True):
                parts[lane] = parts[lane] if grad is None else grad
        return torch.cat(parts, self.dim) if self.sizes else torch.stack(parts)


def _copy(tensor: Tensor, order: Order) -> Tensor:
    if order is None:
        return tensor.clone(memory_format=torch.contiguous_format)
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _facts(value: Any) -> Any:
    return (value.shape, value.stride(), value.dtype, value.device) if isinstance(value, Tensor) else Unfit()


class Batched:
    """Its inputs are the block's operands, then `weights`, and then the masks of its dropout.

    `weights` gives the places of each step's among the inputs, and `targets` what each step calls. It is made by a
    trial of one lane on zeros, which tells each value's size and layout.
    """

    def __init__(
        self, block: Block, targets: dict[Step, Any], weights: dict[Step, list[int]], inputs: Sequence[Any]
    ) -> None:
        self.block, self._weights, self._targets = block, dict(weights), targets
        self._operands = {ref: place for place, ref in enumerate(block.operands)}
        self._lanes = len(block.groups[0].steps)
        self._calls: list[_Call] = []
        self._masks: list[tuple[Step, Group]] = []
        self._updated: list[Pack] = []
        self._count = len(inputs)
        self._joins = {join.step: self._join_of(join.step) for join in block.joins}
        blanks = [
            torch.zeros_like(each) if isinstance(each, Tensor) else each for each in inputs[: len(block.operands)]
        ]
        self._blanks = [*blanks, *inputs[len(blanks) :]]
        self._samples: dict[Ref, Any] = dict(zip(block.operands, blanks, strict=True))
        self._forms: dict[Step, forms.Form] = {}
        for group in block.groups:
            self._add(group, inputs)
        self._masks.sort(key=lambda pair: pair[0].ref.index)
        self._number_masks()
        for step, group in block.joins:
            self._samples[step.ref] = self._lane_join(step, [self._samples[ref] for ref in group.refs])
        self.packs = list(
            dict.fromkeys(each for call in self._calls for each in call.sources if isinstance(each, Pack))
        )
        self.outlets, self.results = self._outlets()
        self.sizes = {ref: sum(each.nbytes for each in leaves(value, Tensor)) for ref, value in self._samples.items()}
        # Either the weights' gradients are transposed, or what enters and leaves the block.
        weight_bytes = sum(inputs[place].nbytes for pack in self.packs if pack.fresh for place in pack.places)
        edge_bytes = sum(self.sizes[ref] for ref in (*block.operands, *block.results))
        self._features_first = weight_bytes > edge_bytes and all(call.form.keeps_layout for call in self._calls)
        self._orders = [outlet.order for outlet in self.outlets for _ in outlet.lanes or [0]]
        trained = {place for place, each in enumerate(inputs) if getattr(each, "requires_grad", False)}
        self.trained_packs = [not trained.isdisjoint(pack.places) for pack in self.packs]
        self.sources = self._sources(trained)
        self.trained_results = sum(map(bool, self.sources))
        self._likes = {
            group: functools.partial(
                _ones, self._samples[group.refs[0]].to("meta"), self._samples[group.refs[0]].device
            )
            for _, group in self._masks
        }

    def confirm(self) -> None:
        """End the trial: the fused calls must give what the lanes' own do, but for the numbers."""
        inputs = [*self._blanks, *[self._likes[group]() for _, group in self._masks]]
        found = self.unpack(self.compute(self.pack(inputs)))
        for ref, value in zip(self.results, found, strict=True):
            sample = self._samples[ref]
            if (value.shape, value.dtype, value.device) != (sample.shape, sample.dtype, sample.device):
                raise Unfit
        del self._blanks, self._samples

    def with_masks(self, inputs: list[Any]) -> list[Any]:
        """They are drawn in the order of the graph, so each has the numbers that it would have had."""
        ones = {group: make() for group, make in self._likes.items()}
        return inputs + [self._forms[step].masks(ones[group]) for step, group in self._masks]  # type: ignore[attr-defined]

    def pack(self, inputs: Sequence[Any]) -> list[Any]:
        return [pack.join(inputs) for pack in self.packs]

    def compute(self, packed: Sequence[Any]) -> list[Tensor]:
        """The value of each outlet."""
        values: dict[Any, Any] = dict(zip(self.packs, packed, strict=True))
        for group, form, sources, stacked in self._calls:
            given = list(map(values.__getitem__, sources))
            if group.ragged:
                values[group] = form.one(*given)
            else:
                values[group] = form.many(self._lanes, given, stacked, self._features_first)
        for step, group in self.block.joins:
            values[step] = forms.joined(values[group], *self._joins[step])
        return [values[outlet.source] for outlet in self.outlets]

    def unpack(self, values: Sequence[Tensor]) -> list[Tensor]:
        """The `results`."""
        if self.block.is_joined and self.outlets[0].order is None and values[0].is_contiguous():
            return [values[0]]
        pairs = zip(self.parts(values), self.sources, strict=True)
        return self.copies([part if sources else part.detach() for part, sources in pairs])

    def parts(self, values: Sequence[Tensor]) -> list[Tensor]:
        """A view for each result."""
        return [part for outlet, value in zip(self.outlets, values, strict=True) for part in outlet.split(value)]

    def copies(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Each has memory of its own, laid out as its node would have, so it may be kept, viewed or written to."""
        return list(map(_copy, parts, self._orders))

    def commit(self, inputs: Sequence[Any], packed: Sequence[Any]) -> None:
        """Give each lane its running statistics. As in BatchNorm's own kernel, that counts as no write."""
        if self._updated:
            sources = [lane for pack in self._updated for lane in packed[self.packs.index(pack)].unbind()]
            internals.copy_tensors([inputs[at].data for pack in self._updated for at in pack.places], sources)

    def one_lane(self, result: Ref, read: Callable[[int], Any]) -> Tensor:
        """As the steps themselves compute it. `read` gives the input at a place."""
        needed = {result}
        for step in reversed(self.block.steps):
            if step.ref in needed:
                needed.update(step.operands)
        values = {ref: read(place) for ref, place in self._operands.items() if ref in needed}
        for step in self.block.steps:
            if step.ref in needed:
                given = [values[ref] for ref in forms.slots_of(step)]
                if step in self._joins:
                    values[step.ref] = self._lane_join(step, given)
                else:
                    values[step.ref] = self._forms[step].one(*given, *map(read, self._weights[step]))
        return values[result]

    def has_tied_statistics(self, inputs: Sequence[Any]) -> bool:
        statistics = [id(inputs[place]) for pack in self._updated for place in pack.places]
        return len(set(statistics)) < len(statistics)

    def _join_of(self, step: Step) -> tuple[str, int]:
        kind, dim = forms.join_of(step) or ("", 0)
        return kind, vars(self._targets[step]).get("dim", dim) if isinstance(step.target, nn.Module) else dim

    def _lane_join(self, step: Step, values: list[Tensor]) -> Tensor:
        kind, dim = self._joins[step]
        if kind == "sum":
            return functools.reduce(torch.add, values)
        return torch.cat(values, dim) if kind == "cat" else torch.stack(values, dim)

    def _add(self, group: Group, inputs: Sequence[Any]) -> None:
        first, earlier = group.steps[0], {call.group.refs: call.group for call in self._calls}
        self._check_settings(group)
        form = forms.form_of(first, self._targets[first])
        self._forms.update(dict.fromkeys(group.steps, form))
        sources: list[Pack | Group] = []
        for column in group.columns:
            places = () if column in earlier else tuple(self._operands[ref] for ref in column)
            sources.append(earlier.get(column) or self._pack(places, inputs, shared=len(set(places)) == 1))
        for places in zip(*[self._weights[step] for step in group.steps], strict=True):
            if group.ragged:
                sources.append(Pack(places, tuple(len(inputs[place]) for place in places), fresh=True))
            else:
                fresh = form.has_fresh_gradients and inputs[places[0]].dim() > 0
                sources.append(self._pack(places, inputs, shared=group.shares_module)._replace(fresh=fresh))
        if isinstance(form, forms.BatchNorm) and form.updates:
            self._updated += sources[-3:]  # type: ignore[arg-type]
        self._calls.append(
            _Call(group, form, sources, [isinstance(each, Group) or len(each.places) > 1 for each in sources])
        )
        draws = isinstance(form, forms.Dropout) and form.draws
        self._masks += [(step, group) for step in group.steps if draws]
        for step in group.steps:
            if step is first or group.ragged:
                given = [self._samples[ref] for ref in forms.slots_of(step)]
                sample = form.one(*given, *[inputs[place] for place in self._weights[step]], *given[:draws])
            self._samples[step.ref] = sample

    def _check_settings(self, group: Group) -> None:
        modules = [self._targets[step] for step in group.steps if isinstance(step.target, nn.Module)]
        names = forms.setting_names(modules[0]) if modules else []
        kinds = {
            repr([vars(each)[name] for name in names if not (group.ragged and name in forms.WIDTHS)])
            for each in modules
        }
        if len(kinds) > 1:
            raise Unfit

    @staticmethod
    def _pack(places: tuple[int, ...], inputs: Sequence[Any], *, shared: bool) -> Pack:
        if not shared and any(_facts(inputs[place]) != _facts(inputs[places[0]]) for place in places):
            raise Unfit
        return Pack(places[:1] if shared else places)

    def _number_masks(self) -> None:
        for place, (step, _) in enumerate(self._masks, self._count):
            self._weights[step] = [place]
        for call in self._calls:
            if isinstance(call.form, forms.Dropout) and call.form.draws:
                call.sources.append(Pack(tuple(self._weights[step][0] for step in call.group.steps)))
                call.stacked.append(True)

    def _outlets(self) -> tuple[list[Outlet], list[Ref]]:
        wanted, outlets, results = set(self.block.results), [], []
        if not all(isinstance(self._samples[ref], Tensor) for ref in wanted):
            raise Unfit
        for group in self.block.groups:
            if lanes := tuple(lane for lane, ref in enumerate(group.refs) if ref in wanted):
                samples, step = [self._samples[ref] for ref in group.refs], group.steps[0]
                dim = -1 - len(getattr(step.target, "kernel_size", ())) if group.ragged else 0
                sizes = tuple(each.shape[dim] for each in samples) if group.ragged else ()
                outlets.append(Outlet(group, memory_order(max(samples, key=Tensor.numel)), lanes, sizes, dim))
                results += [group.refs[lane] for lane in lanes]
        for step, _ in self.block.joins:
            if step.ref in wanted:
                outlets.append(Outlet(step, memory_order(self._samples[step.ref])))
                results.append(step.ref)
        return outlets, results

    def _sources(self, trained: set[int]) -> list[list[int]]:
        """For each of the `results`, the places of the inputs to which it passes a gradient."""
        found = {ref: trained & {place} for ref, place in self._operands.items()}
        for step in self.block.steps:
            own = trained.intersection(self._weights.get(step, ()))
            found[step.ref] = own.union(*[found[ref] for ref in differentiated(step)])
        return [sorted(found[ref]) for ref in self.results]


def _ones(like: Tensor, device: torch.device) -> Tensor:
    return torch.ones_like(like, device=device)
