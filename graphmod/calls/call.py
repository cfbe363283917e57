"""The state of one call of a placed graph, and bringing its values to the device that reads them."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from graphmod.calls.randomness import Seed
from graphmod.devices import CPU
from graphmod.ir.codegen import Trail
from graphmod.sharding.decision import Conditions
from graphmod.sharding.shards import Shards
from graphmod.sharding.transfers import transfer
from graphmod.tables import map_leaves, rebuild


@dataclass
class Call:
    conditions: Conditions
    trail: Trail | None = None
    factor: float | torch.Tensor | None = None  # The gradient of the loss, if backward is sure to follow.
    guarded: bool = False  # Settled nodes run under the guard too.
    seed: Seed = field(default_factory=Seed)

    @functools.cached_property
    def sent(self) -> WeakIdKeyDictionary:
        """The copies of each tensor, by device. It goes to each once."""
        return WeakIdKeyDictionary()


def may_be_lengths(tensor: torch.Tensor) -> bool:
    """PyTorch wants the lengths of sequences on the CPU, wherever the sequences are."""
    return tensor.device == CPU and tensor.dim() == 1 and tensor.dtype in (torch.int64, torch.int32)


def _fetch(call: Call | None, device: torch.device | None, keep_lengths: bool, leaf: Any) -> Any:
    if isinstance(leaf, Shards):
        return leaf.whole(device)
    if isinstance(leaf, PackedSequence):
        return rebuild(leaf, [part if part is leaf.batch_sizes else _fetch(call, device, False, part) for part in leaf])
    if not isinstance(leaf, torch.Tensor) or not device or leaf.device == device:
        return leaf
    if keep_lengths and may_be_lengths(leaf):
        return leaf
    copies = call.sent.setdefault(leaf, {}) if call else {}
    if device not in copies:
        copies[device] = transfer(leaf, device)
    return copies[device]


def gather(call: Call | None, value: Any, device: torch.device | None, keep_lengths: bool = False) -> Any:
    """The whole value on `device`. With None, shards go to where their batch came from, and nothing else moves."""
    if type(value) is torch.Tensor and value.device == device:
        return value
    return map_leaves(functools.partial(_fetch, call, device, keep_lengths), value, keep=PackedSequence)
