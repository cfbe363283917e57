"""`Plan`: where a graph's weights live and its nodes run, and why."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from graphmod.errors import PlanError
from graphmod.text import columns, format_bytes

FORMAT, VERSION = "graphmod plan", 1
STRATEGIES = ("single", "data", "model", "pipeline", "mixed")
SHARDINGS = ("columns", "rows", "gathered")
PLACEMENTS = ("split", "copied", "whole", "undecided")


@dataclass(frozen=True)
class NodePlan:
    """Where one node, or one layer of an opened container, runs for the example.

    `placement` is `"split"`, with `rows` on each of `devices`; `"copied"`, where each of them computes all of it;
    `"whole"`, on one device; or `"undecided"` until a call shows its input.
    """

    name: str
    layer: str
    placement: str
    devices: tuple[str, ...] = ()
    rows: tuple[int, ...] = ()
    reason: str | None = None
    reads: tuple[str, ...] = ()  # The names of the nodes and inputs whose values it takes.
    workers: tuple[int, ...] = ()  # Those that share it, as places in the plan's `devices`, in rising order.
    span: int | None = None  # Nodes of one span keep no activations, and run again together in backward.
    sharding: str | None = None  # How its workers divide its weights, across ranks.


@dataclass(frozen=True)
class Plan:
    """What `plan` returns. Print it to see where each node runs.

    `owners` gives the device of each module that holds tensors, by its path. `nodes` is an account of the example:
    a call with other shapes, or in another mode, is analysed anew.
    """

    strategy: str
    devices: tuple[str, ...]
    nodes: tuple[NodePlan, ...]
    owners: tuple[tuple[str, str], ...]
    owned_bytes: tuple[tuple[str, int], ...]  # Of weights, gradients and optimizer state, on each device.
    reason: str | None = None  # Why "auto" chose the strategy.
    loss: Callable[..., Any] | None = field(default=None, compare=False, repr=False)
    microbatches: int = 1
    ranks: bool = False  # Each worker is a process.

    @property
    def scheduled(self) -> bool:
        """Whether nodes run on their `workers`. Otherwise a call splits what it can, and the rest follows weights."""
        spans = any(node.span is not None for node in self.nodes)
        return self.ranks or self.strategy not in ("single", "data") or self.microbatches > 1 or spans

    def __str__(self) -> str:
        rows = [("node", "layer", "runs", "on", "rows", "because it")]
        for node in self.nodes:
            where = "all" if node.devices == self.devices and len(self.devices) > 1 else ", ".join(node.devices)
            shards = "+".join(map(str, node.rows))
            rows.append((node.name, node.layer, node.placement, where, shards, node.reason or ""))
        if not any(row[-1] for row in rows[1:]):
            rows = [row[:-1] for row in rows]  # type: ignore[misc]
        owned = ", ".join(f"{device} {format_bytes(size)}" for device, size in self.owned_bytes)
        head = f'Plan: strategy "{self.strategy}" on {", ".join(self.devices)}' + (
            f", as {self.reason}" if self.reason else ""
        )
        return f"{head}\n\n{columns(rows)}\n\nWeights, gradients and optimizer state: {owned}"

    def to_json(self) -> str:
        """The plan as text, without its loss."""
        fields = dataclasses.asdict(dataclasses.replace(self, loss=None))
        del fields["loss"]
        return json.dumps({"format": FORMAT, "version": VERSION, **fields}, indent=1, ensure_ascii=False)

    @staticmethod
    def from_json(text: str | bytes) -> "Plan":
        """The inverse of `to_json`. Give the loss to `parallelize` again."""
        try:
            data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except (ValueError, RecursionError) as error:
            raise PlanError(f"this plan is not valid JSON: {error}") from None
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise PlanError("this is not a graphmod plan.")
        if data.get("version") != VERSION:
            raise PlanError(f"this plan has format version {data.get('version')!r}, and this graphmod reads {VERSION}.")
        try:
            return _read(data)
        except (KeyError, TypeError, ValueError) as error:
            raise PlanError(f"this plan is damaged: {'it lacks ' * isinstance(error, KeyError)}{error}") from None


def _typed(value: Any, kind: Any, among: Any = None) -> Any:
    if not isinstance(value, kind) or (among is not None and value not in among):
        raise ValueError(f"it has {value!r} where that makes no sense")
    return value


def _read(data: dict[str, Any]) -> Plan:
    def each(values: Any, kind: Any, among: Any = None) -> tuple[Any, ...]:
        return tuple(_typed(value, kind, among) for value in _typed(values, list))

    if not (devices := each(data["devices"], str)):
        raise ValueError("it has no devices")
    nodes = tuple(
        NodePlan(
            _typed(node["name"], str),
            _typed(node["layer"], str),
            _typed(node["placement"], str, PLACEMENTS),
            each(node["devices"], str, devices),
            each(node["rows"], int),
            _typed(node["reason"], str | None),
            each(node["reads"], str),
        )
        for node in each(data["nodes"], dict)
    )
    owners = tuple((_typed(path, str), _typed(device, str, devices)) for path, device in each(data["owners"], list))
    owned = tuple((_typed(device, str, devices), _typed(size, int)) for device, size in each(data["owned_bytes"], list))
    return Plan(
        _typed(data["strategy"], str, STRATEGIES), devices, nodes, owners, owned, _typed(data["reason"], str | None)
    )
