"""The buffers that a region updates. Its steps work on copies, and all holders take the result once the run is over.

Ranks that have made the same update keep their own. The first one's is broadcast where only some holders run the
stage, and under `per_shard_statistics`.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from graphmod import internals
from graphmod.calls.replicas import Weights
from graphmod.distributed.channel import Channel
from graphmod.distributed.register import Register
from graphmod.distributed.sharded_tensor import piece_of
from graphmod.passes.stages import SplitStages
from graphmod.planner.schedule import Collective
from graphmod.runtime.weights import updated_buffers

_ALIGNMENT = 16  # Bytes.


class _Block(NamedTuple):
    """Tensors of any dtypes in one piece of memory. Each counts its own writes."""

    memory: torch.Tensor
    tensors: list[torch.Tensor]

    @staticmethod
    def like(tensors: Sequence[torch.Tensor], device: torch.device) -> "_Block":
        ends = list(itertools.accumulate((-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors), initial=0))
        with torch.inference_mode(False):
            memory = torch.zeros(ends[-1], dtype=torch.uint8, device=device)
            parts = [memory[start : start + each.nbytes] for start, each in zip(ends, tensors, strict=False)]
            return _Block(memory, [a.view(b.dtype).view(b.shape).data for a, b in zip(parts, tensors, strict=True)])


class _Group(NamedTuple):
    tensors: list[torch.Tensor]
    pieces: list[torch.Tensor]  # This rank has each whole, if not as a plain tensor.
    workers: tuple[int, ...]
    broadcast: Collective | None


class BufferUpdates:
    """For one region."""

    def __init__(self, body: SplitStages, register: Register) -> None:
        self.serial, self.world = body.serial, register.world
        differing = {key for call in body.calls if call.decision.asks for key in call.state.updated}
        kinds: dict[tuple[tuple[int, ...], tuple[int, ...], bool], list[torch.Tensor]] = {}
        for key, (tensor, workers) in updated_buffers(body).items():
            holders = register.sharding(tensor).ranks
            sent = len(holders) > 1 and (holders != workers or key in differing)
            kinds.setdefault((workers, holders, sent), []).append(tensor)
        self.broadcasts: list[Collective] = []
        self.groups: list[_Group] = []  # Those that this rank holds.
        for (workers, holders, sent), tensors in kinds.items():
            if sent:
                self.broadcasts.append(Collective(f"broadcast buffer bucket {len(self.broadcasts)}", holders))
            if self.world.rank in holders:
                pieces = list(map(piece_of, tensors))
                self.groups.append(_Group(tensors, pieces, workers, self.broadcasts[-1] if sent else None))
        # A streamed run leaves no backward for later, and so the next can use its copies again.
        self.lasting: dict[int, _Copies] = {}


class _Copies:
    """Those of one micro-batch."""

    def __init__(self, updates: BufferUpdates, others: Weights) -> None:
        self.others = others
        self.blocks = [_Block.like(group.pieces, updates.world.device) for group in updates.groups]
        self.weights = dict(others)
        for group, block in zip(updates.groups, self.blocks, strict=True):
            self.weights.update(zip(map(id, group.tensors), block.tensors, strict=True))


class BufferRun:
    """One run's copies."""

    def __init__(self, updates: BufferUpdates, *, streamed: bool) -> None:
        self._updates, self._spare = updates, updates.lasting if streamed else {}
        self._copies: dict[int, _Copies] = {}

    def beside(self, weights: Weights, microbatch: int) -> Weights:
        if not self._updates.groups:
            return weights
        if microbatch not in self._copies:
            if microbatch not in self._spare or self._spare[microbatch].others is not weights:
                self._spare[microbatch] = _Copies(self._updates, weights)
            copies = self._copies[microbatch] = self._spare[microbatch]
            with torch.no_grad():
                for group, block in zip(self._updates.groups, copies.blocks, strict=True):
                    internals.copy_tensors(block.tensors, group.pieces)
        return self._copies[microbatch].weights

    def commit(self, channel: Channel) -> None:
        """Every shard makes the same updates, so those of the first micro-batch are the whole batch's."""
        copies = self._copies.get(0) or _Copies(self._updates, {})
        for group, block in zip(self._updates.groups, copies.blocks, strict=True):
            if group.broadcast:
                dist.broadcast(block.memory, group.workers[0], channel.data_group(group.broadcast.workers))
            # With no count of writes, since an earlier call may have saved them for backward.
            internals.copy_tensors([tensor.data for tensor in group.pieces], block.tensors)
