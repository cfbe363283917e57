"""Layers whose experts live on different ranks, to which the tokens travel.

    all-to-all of counts -> all-to-all of tokens -> this rank's experts -> all-to-all of results -> weighted sum

Backward makes the last two all-to-alls in reverse. No expert has a capacity, so the host has to read the counts.
"""

import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from graphmod.calls.guard import Guard
from graphmod.calls.shard import ShardContext
from graphmod.calls.split import ShardCall, recomputed_shard
from graphmod.calls.unshard import FindHolding
from graphmod.devices import CPU
from graphmod.errors import GraphError
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.planner.schedule import even_sizes
from graphmod.sharding.collectives import Group, exchange
from graphmod.sharding.decision import Conditions, held_tensors, predict
from graphmod.sharding.holdings import Ranks, Sharding
from graphmod.tables import map_type
from graphmod.tracing import experts
from graphmod.tracing.experts import ExpertList, Routing
from graphmod.tracing.specs import spec_of


@dataclasses.dataclass(frozen=True)
class ExpertLayout:
    """Each run of `shards` neighbouring `workers` holds a layer's experts once, in order and as evenly as possible."""

    layer: Any
    workers: Ranks
    shards: int

    @staticmethod
    def of(step: Step, sharding: str | None, workers: Ranks, shards: int | None) -> "ExpertLayout | None":
        shards = shards or len(workers)
        possible = sharding == "experts" and shards > 1 and experts.number_of_experts(step)
        return ExpertLayout(step.target, workers, shards) if possible else None

    @property
    def copies(self) -> tuple[Ranks, ...]:
        return Sharding(self.workers, shards=self.shards).copies

    def ranges(self) -> list[range]:
        """The experts of each shard."""
        number = len(self.layer) if isinstance(self.layer, ExpertList) else self.layer.num_experts
        bounds = itertools.accumulate(even_sizes(number, self.shards), initial=0)
        return list(itertools.starmap(range, itertools.pairwise(bounds)))

    def needs(self) -> list[tuple[Tensor, Sharding]]:
        """How each tensor of the layer is used. One that experts share is there several times."""
        if isinstance(self.layer, ExpertList):
            return [
                (tensor, Sharding(self.workers[shard :: self.shards]))
                for shard, own in enumerate(self.ranges())
                for tensor in held_tensors([self.layer[number] for number in own])
            ]
        stacked = set(map(id, experts.stacked_weights(self.layer)))
        return [
            (tensor, Sharding.of(self.workers, 0 if id(tensor) in stacked else None, self.shards))
            for tensor in held_tensors([self.layer])
        ]

    def is_placed(self, find: FindHolding) -> bool:
        """Weights that other nodes use too may be laid out in another way."""
        for tensor, needed in self.needs():
            held = holding.sharding if (holding := find(tensor)) else Sharding(self.workers)
            if (held.dim, held.shards, held.degree) != (needed.dim, needed.shards, 1) or not held.suits(needed.ranks):
                return False
        return True


class _Tied(torch.autograd.Function):
    """The same values, whose backward gives zeros to `others`.

    A rank whose experts got no token, or ignore their input, must still come to the collectives of backward.
    """

    @staticmethod
    def forward(ctx: Any, title: str, tensor: Tensor, *others: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.title, ctx.kinds = title, [(each.shape, each.dtype, each.device) for each in others]
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # Which ranks a second backward would reach depends on the data.
            raise GraphError(
                f"create_graph=True cannot go through {ctx.title}, whose experts are on different ranks.\n"
                "  Plan with strategy='data' or 'pipeline', or set that node's `sharding` to None in the plan."
            )
        zeros = [
            torch.zeros((), dtype=dtype, device=device).expand(shape) if needed and grad is not None else None
            for (shape, dtype, device), needed in zip(ctx.kinds, ctx.needs_input_grad[2:], strict=True)
        ]
        return None, grad, *zeros


def _exchange_rows(rows: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
    width = rows.shape[1:].numel()
    flat = exchange(rows.reshape(-1), [each * width for each in sent], [each * width for each in received], group)
    return flat.view(sum(received), *rows.shape[1:])


def call_with_piece(layer: Any, number: int, *operands: Tensor) -> Tensor:
    """The own code of Hugging Face's layer, whose stacked weights are at present those of a `number` of experts."""
    local = object.__new__(type(layer))
    vars(local).update(vars(layer), num_experts=number)
    return type(layer).forward(local, *operands)


class ExpertCall:
    """What takes the place of a shard's call."""

    def __init__(self, call: ShardCall, layout: ExpertLayout, rank: int) -> None:
        self._call, self._step, self._layer = call, call.step, layout.layer
        copy, place = divmod(layout.workers.index(rank) if rank in layout.workers else 0, layout.shards)
        self._peers, self._ranges = layout.copies[copy], layout.ranges()
        self._own, self._number = self._ranges[place], self._ranges[-1].stop
        self._listed = isinstance(self._layer, ExpertList)
        self._arguments = experts.operands_of(self._layer, call.step.args, call.step.kwargs)
        self._shapes: dict[torch.Size, tuple[int, ...]] = {}

    def __call__(self, shard: ShardContext, *operands: Any) -> Tensor:
        if self._step.recompute and not shard.checkpointed and torch.is_grad_enabled():
            return recomputed_shard(self._step, self._call.state, self, shard, *operands)
        values = dict(zip(self._step.operands, operands, strict=True))
        x, indices, weights = map_type(Ref, values.__getitem__, self._arguments)
        tokens, choices, weights = experts.flat_operands(x, indices, weights)
        group, routing = shard.group.subgroup(self._peers), Routing(choices, self._number)
        sent, counts = self._exchange_counts(routing, choices, group)
        received, rows = list(map(sum, counts)), routing.rows(tokens)
        skipped = routing.total - sum(sent)
        rows = _exchange_rows(rows[:-skipped] if skipped else rows, sent, received, group)
        dtype = experts.result_dtype(tokens, weights)
        shape = self._result_shape(values, tokens, indices)
        if not len(rows):
            results = rows.new_empty((0, *shape), dtype=dtype)
        elif self._listed:
            results = self._run_listed(shard, rows, counts, dtype, shape)
        else:
            results = self._run_stacked(shard, rows, counts, weights.dtype)
        results = _exchange_rows(self._tied(shard, results, rows), received, sent, group)
        mixed = routing.mix(functional.pad(results, (0, 0, 0, skipped)) if skipped else results, weights)
        return mixed.view(*indices.shape[:-1], *shape)

    def _exchange_counts(self, routing: Routing, choices: Tensor, group: Group) -> tuple[list[int], list[list[int]]]:
        """The rows that go to each rank, and those that come from each for each of this rank's experts."""
        width = len(self._own)
        theirs = group.all_to_all(routing.counts, list(map(len, self._ranges)), [width] * group.size)
        # Hugging Face takes the index after the last to mean no expert.
        none = (choices == self._number).sum() * (not self._listed)
        *both, skipped = torch.cat([routing.counts, theirs, none[None]]).tolist()
        own, others = both[: self._number], both[self._number :]
        experts.check_counts([*own, skipped], routing.total, self._number)
        sent = [sum(own[each.start : each.stop]) for each in self._ranges]
        return sent, [others[place * width : (place + 1) * width] for place in range(group.size)]

    def _result_shape(self, values: dict[Ref, Any], tokens: Tensor, indices: Tensor) -> tuple[int, ...]:
        """Of one token. A rank that has computed nothing must know it too."""
        if not self._listed:
            return tokens.shape[1:]
        if tokens.shape[1:] not in self._shapes:
            found = predict(self._step, map_type(Tensor, spec_of, values), tokens.device, Conditions(grad=False))
            found = self._call.decision.outputs if found is NotImplemented else found
            self._shapes[tokens.shape[1:]] = found.shape[indices.dim() - 1 :]
        return self._shapes[tokens.shape[1:]]

    def _run_listed(
        self, shard: ShardContext, rows: Tensor, counts: list[list[int]], dtype: torch.dtype, shape: tuple[int, ...]
    ) -> Tensor:
        """Rows come by rank and then by expert. Each expert is called once, on those of all ranks."""
        layer: Any = shard.replica.of(self._layer)
        parts, width = rows.split([count for each in counts for count in each]), len(self._own)
        columns = list(zip(*counts, strict=True))
        given = {number: torch.cat(parts[at::width]) for at, number in enumerate(self._own) if any(columns[at])}
        unit = next(line for line in next(iter(self._call.decision.scripts.values())) if line.experts)
        results = Guard(shard, self._step, []).run_experts(unit, lambda: layer._results(given, dtype))
        parts = results.view(len(rows), *shape).split([count for each in columns for count in each])
        return torch.cat([part for place in range(len(counts)) for part in parts[place :: len(counts)]])

    def _run_stacked(self, shard: ShardContext, rows: Tensor, counts: list[list[int]], dtype: torch.dtype) -> Tensor:
        """Each row is a token that has chosen one expert, with a weight of 1."""
        numbers = torch.arange(len(self._own), device=CPU).repeat(len(counts))
        indices = numbers.repeat_interleave(torch.tensor(counts, device=CPU).flatten()).to(rows.device)[:, None]
        ones = torch.ones_like(indices, dtype=dtype)
        return call_with_piece(shard.replica.of(self._layer), len(self._own), rows, indices, ones)

    def _tied(self, shard: ShardContext, results: Tensor, rows: Tensor) -> Tensor:
        """They need a gradient on every rank or on none. Stacked weights get one even if no token has come."""
        trained = [each for each in self._call.state.tensors if each.requires_grad]
        if not torch.is_grad_enabled() or not (trained or rows.requires_grad):
            return results
        idle = [] if self._listed or len(rows) else [shard.weights[id(each)] for each in trained]
        return _Tied.apply(self._step.title, results, rows, torch.empty(0, device=CPU, requires_grad=True), *idle)
